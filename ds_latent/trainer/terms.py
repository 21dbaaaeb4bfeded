"""Loss terms, and their exact means over an update that is spread over ranks and micro-batches."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ds_latent.common.balance import Load
from ds_latent.common.errors import UserError
from ds_latent.data.problems import Problem
from ds_latent.distributed.world import World
from ds_latent.model.kernels.indices import integers, take
from ds_latent.model.parts import Part
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.replay import Replay, text_log_probs
from ds_latent.model.settings import RolloutLimits
from ds_latent.model.trajectory import Trajectory
from ds_latent.trainer.microbatches import MicroBatch

Unit = Literal["example", "thought", "latent", "decision", "token"]


@dataclass(frozen=True)
class Example:
    """One row of an update: a worked problem at the present stage, or a rollout."""

    problem: Problem
    trajectory: Trajectory
    limits: RolloutLimits
    thoughts: Sequence[str]
    """A text for each thought: the step that it stands for, or the explainer's reading of it.
    Empty where there is none."""
    explanations: Sequence[list[int]] = field(default_factory=list)
    """The explainer's target tokens for each thought, where it is trained. A thought with none has
    no loss."""
    advantage: float = 0.0
    continuations: Sequence[Trajectory] = ()
    """Texts to score in a second pass, each after its own prompt and this one's first thoughts."""
    aside: Sequence[int] = ()
    """A text to score in the same pass, straight after the prompt and with no thoughts. Its first
    token is only fed."""

    def count(self, unit: Unit) -> int:
        trajectory = self.trajectory
        return {
            "example": 1,
            "thought": trajectory.n_thoughts,
            "latent": trajectory.n_thoughts * self.limits.per_thought,
            "decision": trajectory.n_decisions(self.limits),
            "token": len(trajectory.tokens),
        }[unit]

    def load(self) -> Load:
        per_thought = self.limits.per_thought
        load = self.trajectory.load(per_thought)
        explained = sum(per_thought + len(tokens) - 1 for tokens in self.explanations)
        continued = sum(other.load(per_thought).own for other in self.continuations)
        return load._replace(own=load.own + explained + continued + len(self.aside))


@dataclass(frozen=True)
class Batch:
    """A micro-batch after its forward pass, as a loss term gets it."""

    examples: Sequence[Example]
    replay: Replay
    reasoner: LatentReasoner
    step: int

    @property
    def latents(self) -> Tensor:
        """Those that were fed: [thoughts, latents in a thought, width], in the model's type."""
        fed = take(self.replay.latents, self.replay.is_fed).to(self.reasoner.policy.lm.dtype)
        return fed.unflatten(0, (-1, self.reasoner.spec.settings.per_thought))

    def first_thoughts(self, counts: Sequence[Sequence[int]]) -> Tensor:
        """Like `latents`: for each example and each of its `counts`, so many of its thoughts."""
        starts = accumulate((e.trajectory.n_thoughts for e in self.examples), initial=0)
        runs = zip(starts, counts, strict=False)
        rows = (row for start, own in runs for count in own for row in range(start, start + count))
        return take(self.latents, integers(rows))

    def continuation_log_probs(self) -> Tensor:
        """[tokens] of all examples' continuations, with gradients through the latents."""
        each = [example.continuations for example in self.examples]
        fed = self.first_thoughts([[one.n_thoughts for one in own] for own in each]).flatten(0, 1)
        policy, limits = self.reasoner.policy, self.reasoner.spec.limits
        return text_log_probs(policy, limits, list(chain(*each)), fed)


class LossTerm(Part):
    """One named, weighted mean in the loss."""

    kind = "losses"
    unit: ClassVar[Unit] = "example"
    """What the term has a value for."""
    weight = 1.0

    def __init__(self, weight: float | None = None) -> None:
        super().__init__()
        self.weight = self.weight if weight is None else weight

    @property
    def name(self) -> str:
        """Its key in the metrics: `Sparsity` and `SparsityLoss` are both `sparsity_loss`."""
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()
        return words.removesuffix("_loss") + "_loss"

    def count(self, example: Example) -> int:
        """How many values `forward` gives for this example. Override it to leave some out."""
        return example.count(self.unit)

    def forward(self, batch: Batch) -> Tensor:
        """[values]: those of the first example, then those of the second, and so on."""
        raise NotImplementedError


def micro_examples(examples: Sequence[Example], micro: MicroBatch) -> list[Example]:
    """A micro-batch's examples, and then its filler, which looks like one of the update's."""
    own = [examples[row] for row in micro.rows]
    if filler := micro.filler:
        like = next(e for e in examples if e.trajectory.n_thoughts == filler.n_thoughts)
        explanations = [[0]] * len(like.explanations)
        own.append(Example(like.problem, filler, like.limits, like.thoughts, explanations))
    return own


class Means:
    """Each term's sum is divided by its count in the whole update, so the layout cannot matter."""

    def __init__(
        self, terms: Mapping[str, LossTerm | None], examples: Sequence[Example], world: World
    ) -> None:
        """`examples` are those of all ranks. None stands for a term that this model lacks."""
        self._terms, self._world = terms, world
        weights = [float(term.weight) if term else 0.0 for term in terms.values()]
        counts = [sum(map(term.count, examples)) if term else 0 for term in terms.values()]
        self._weights = torch.tensor(weights, device=world.device)
        self._counts = self._weights.new_tensor(counts).clamp(min=1)
        self._means = torch.zeros_like(self._weights)

    def loss(self, batch: Batch, real: int) -> Tensor:
        """The batch's share of the weighted sum. Examples after the first `real` are fillers."""
        nothing = self._weights.new_zeros(())
        sums = [_sum(term, batch, real) if term else nothing for term in self._terms.values()]
        means = torch.stack(sums) / self._counts
        self._means += means.detach()
        return means @ self._weights

    def metrics(self) -> dict[str, float | None]:
        """`loss` and each term's mean, over all ranks."""
        means = torch.tensor(self._world.gather(self._means.tolist())).sum(0)
        metrics: dict[str, float | None] = {"loss": float(means @ self._weights.cpu())}
        for (name, term), value in zip(self._terms.items(), means.tolist(), strict=True):
            metrics[name] = value if term else None
        return metrics


def _sum(term: LossTerm, batch: Batch, real: int) -> Tensor:
    values, counts = term(batch), [term.count(example) for example in batch.examples]
    if getattr(values, "shape", None) != (sum(counts),):
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"{values!r:.40}"
        raise UserError(
            f"the loss term {type(term).__name__} returned {found}, but its count says "
            f"[{sum(counts)}]: one value for each {term.unit}, and not their mean"
        )
    return values[: sum(counts[:real])].float().sum()
