"""The policy: a causal LM with a latent, a stop rule and, perhaps, a loop of its own."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_latent.common.errors import UserError
from ds_latent.model.kernels.head import Picks, Top, capped
from ds_latent.model.kernels.indices import send
from ds_latent.model.kernels.linear import open_pool, tune_linear_layers
from ds_latent.model.latents import Point

if TYPE_CHECKING:
    from ds_latent.model.spec import ModelSpec

ATTRIBUTES = {"latent": "latent_head", "stop_rule": "stop_head", "loop": "loop"}
"""Where each kind of part sits. Stored weights are named after these."""


class Policy(nn.Module):
    def __init__(self, lm: PreTrainedModel, spec: "ModelSpec") -> None:
        super().__init__()
        self.width, self.has_density = width_of(lm), spec.has_density
        self.lm = lm
        self.latent_head = spec.latent.built(self.width)
        self.stop_head = spec.stop_rule.built(self.width)
        self.loop = spec.parts["loop"].built(self.width) if "loop" in spec.parts else None
        tune_linear_layers(self.latent_head)

    @property
    def parts(self) -> list[nn.Module]:
        return [part for part in self.children() if part is not self.lm]

    def embed(self, tokens: Tensor) -> Tensor:
        return embed(self.lm, tokens)

    def next_latent(self, hidden: Tensor) -> Any:
        """The `Distribution` that follows `hidden`, [rows, width].

        In fp32 whatever the model's type: a density summed over the width needs that.
        """
        found = self.latent_head(hidden, self.lm)
        found = Point(found) if isinstance(found, Tensor) else found
        if not hasattr(found, "_fields") or getattr(found.mean, "shape", None) != hidden.shape:
            raise UserError(
                f"the latent {type(self.latent_head).__name__} should return a tensor of shape "
                f"{list(hidden.shape)}, or a NamedTuple with such a `mean`"
            )
        return type(found)(*(f.float() if f.is_floating_point() else f for f in found))

    def stop_log_probs(self, latents: Tensor, thought: Tensor, temperature: float) -> Tensor:
        """[rows, 2], from `latents` [rows, width] and the number of thoughts before each."""
        logits = self.stop_head(latents.to(self.lm.dtype), send(thought, latents.device))
        if logits.shape != (len(latents), 2):
            name, shape = type(self.stop_head).__name__, list(logits.shape)
            raise UserError(f"the stop rule {name} returned shape {shape}, not [rows, 2]")
        return (logits.float() / temperature).log_softmax(-1)


def width_of(lm: PreTrainedModel) -> int:
    return lm.get_input_embeddings().embedding_dim


def embed(lm: PreTrainedModel, tokens: Tensor) -> Tensor:
    table, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    if table.weight is head.weight:
        # Autograd sums the two gradients in place only if the head's comes after the lookup's.
        open_pool(head)
    return table(send(tokens, lm.device))


def logits_of(lm: PreTrainedModel, hidden: Tensor) -> Tensor:
    return capped(lm.get_output_embeddings()(hidden).float(), _cap_of(lm))


def target_log_probs(
    lm: PreTrainedModel,
    hidden: Tensor,
    targets: Tensor,
    temperature: float = 1.0,
    rows: Tensor | None = None,
) -> Tensor:
    """[targets], each after its row of `hidden`, in memory that the vocabulary does not multiply.

    `targets` and `rows` are on the host.
    """
    rows = torch.arange(len(targets)) if rows is None else rows
    return lm.get_output_embeddings()(hidden, wanted=Picks(rows, targets, temperature, _cap_of(lm)))


def top_logits(lm: PreTrainedModel, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` largest logits and their tokens, likewise."""
    return lm.get_output_embeddings()(hidden, wanted=Top(count, _cap_of(lm)))


def token_log_probs(lm: PreTrainedModel, hidden: Tensor, temperature: float = 1.0) -> Tensor:
    logits = logits_of(lm, hidden)
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def pick(log_probs: Tensor, choices: Tensor) -> Tensor:
    return log_probs.gather(1, send(choices, log_probs.device)[:, None]).squeeze(1)


def _cap_of(lm: PreTrainedModel) -> float | None:
    return getattr(lm.config, "final_logit_softcapping", None)
