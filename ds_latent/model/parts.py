"""Parts: the pieces of a method that one file can replace. Three of them belong to the model."""

import ast
import copy
import inspect
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

from torch import Tensor, nn

from ds_latent.common.errors import UserError
from ds_latent.model.settings import PartRecord

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ds_latent.model.thinking import Thinking

MODEL_KINDS = ("latent", "stop_rule", "loop")


class Part(nn.Module):
    """A module that a run copies, builds, trains, saves and exports.

    The arguments of its constructor are its options, which runs and model folders record.
    """

    kind: ClassVar[str]
    """Its key in the `parts` section of the settings."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        part = super().__new__(cls)
        vars(part)["_arguments"] = arguments, keywords
        return part

    def __init__(self) -> None:
        super().__init__()

    def build(self, width: int) -> None:
        """Create the weights that depend on the policy's width. Seeded by run.seed."""

    def options(self) -> dict[str, Any]:
        """As JSON data. What JSON cannot hold is recorded by its name or type alone."""
        arguments, keywords = vars(self)["_arguments"]
        signature = inspect.signature(type(self).__init__)
        bound = signature.bind(self, *arguments, **keywords)
        bound.apply_defaults()
        named = {
            name: value
            for name, value in list(bound.arguments.items())[1:]
            if signature.parameters[name].kind is not inspect.Parameter.VAR_KEYWORD
        }
        return as_json(named | keywords)

    def record(self) -> PartRecord:
        kind, name = type(self), type(self).__name__
        if not kind.__module__.startswith("ds_latent."):
            file = getattr(sys.modules.get(kind.__module__), "__file__", None)
            name = f"{Path(file).name if file else kind.__module__}:{name}"
        own = {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "training"}
        return PartRecord(name, self.options(), {k: _as_text(v) for k, v in own.items()})

    def built(self, width: int) -> Self:
        """A copy with its weights, so that the user's own object stays as it is."""
        return build_part(copy.deepcopy(self), width)


P = TypeVar("P", bound=Part)


def build_part(part: P, width: int) -> P:
    """In place."""
    part.build(width)
    for module in part.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            raise UserError(
                f"{type(part).__name__} has a batch norm, whose result would depend on how rows "
                "are spread over ranks and micro-batches. Use a LayerNorm."
            )
        # DeepSpeed's checkpoints leave frozen parameters out, and keep buffers.
        for name, weight in list(module.named_parameters(recurse=False)):
            if not weight.requires_grad:
                delattr(module, name)
                module.register_buffer(name, weight.data)
                vars(module).setdefault("_frozen", set()).add(name)
    return part


def changing_buffers(part: nn.Module) -> list[Tensor]:
    """Without the frozen parameters that `build_part` turned into buffers."""
    return [
        buffer
        for module in part.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in vars(module).get("_frozen", ())
    ]


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_label, skipkeys=True))


def _as_text(value: Any) -> str:
    """The same in every process, which a repr with an address is not."""
    try:
        text = repr(value)
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _label(value)
    return repr(sorted(value, key=repr)) if isinstance(value, set) else text


def _label(value: Any) -> str:
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


class Distribution(Protocol):
    """Where the next latent comes from: a NamedTuple of tensors with a row for each latent."""

    @property
    def mean(self) -> Tensor:
        """[rows, width]: the latent when nothing is sampled."""

    def sample(self, noise: Tensor) -> Tensor:
        """[rows, width], from standard normal noise of that shape."""


class Latent(Part):
    """What a hidden state becomes before it is fed back."""

    kind = "latent"
    has_density: ClassVar[bool] = False
    """`forward` returns a `Gaussian`, or something with its methods. KL terms and the `score`
    estimator need that."""

    @property
    def spells(self) -> bool:
        """Whether its distribution has `spelling(noise)`, [rows, places]: the tokens that each
        latent stands for, padded with EOS. A model without an explainer reads thoughts by that."""
        return False

    def forward(self, hidden: Tensor, lm: "PreTrainedModel") -> Tensor | Distribution:
        """From `hidden`, [rows, width]: the latents in that shape, or their distribution."""
        raise NotImplementedError


class StopRule(Part):
    """How long the model thinks. It judges the first latent of each thought."""

    kind = "stop_rule"
    stops_early: ClassVar[bool] = True
    """Otherwise SFT pads every problem to the thought limit, and has no stop loss."""

    def forward(self, latents: Tensor, thought: Tensor) -> Tensor:
        """Logits [rows, 2] of going on and of stopping, from `latents` [rows, width] and the
        number of thoughts before each, [rows]."""
        raise NotImplementedError


class Loop(Part):
    """In which order latents are computed. Without one, each waits for the one before."""

    kind = "loop"

    def forward(self, thinking: "Thinking") -> Tensor:
        """All latents up to the thought limit, [rows, slots, width]. The stop rule then decides
        how many of them are fed."""
        raise NotImplementedError
