"""Parts: the pieces of a method that one file can replace. Three of them belong to the model."""

import copy
import inspect
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

from torch import Tensor, nn

from ds_latent.common.errors import UserError
from ds_latent.common.user_code import load, own_name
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
        """As JSON data. What JSON cannot hold is recorded by its type alone."""
        arguments, keywords = vars(self)["_arguments"]
        signature = inspect.signature(type(self).__init__)
        bound = signature.bind(self, *arguments, **keywords)
        bound.apply_defaults()
        named = {
            name: value
            for name, value in list(bound.arguments.items())[1:]
            if signature.parameters[name].kind is not inspect.Parameter.VAR_KEYWORD
        }
        return json.loads(json.dumps(named | keywords, default=lambda v: f"<{type(v).__name__}>"))

    def record(self) -> PartRecord:
        kind = type(self)
        if kind.__module__.startswith("ds_latent."):
            return PartRecord(kind.__name__, self.options())
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        source = Path(file).name if file else kind.__module__
        return PartRecord(f"{source}:{kind.__name__}", self.options())

    def built(self, width: int) -> Self:
        """A copy with its weights, so that the user's own object stays as it is."""
        return build_part(copy.deepcopy(self), width)


P = TypeVar("P", bound=Part)


def build_part(part: P, width: int) -> P:
    """In place."""
    part.build(width)
    # DeepSpeed's checkpoints leave frozen parameters out, and keep buffers.
    for module in part.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if not weight.requires_grad:
                delattr(module, name)
                module.register_buffer(name, weight.data)
    return part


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


def make_part(name: str, options: Mapping[str, Any], role: str) -> Any:
    """The object of that name, or an instance of the class of that name."""
    if not isinstance(found := load(name, role), type):
        return found
    try:
        inspect.signature(found.__init__).bind(None, **options)  # type: ignore[misc]
    except TypeError as error:
        raise UserError(f"{role} {name} does not take its options: {error}") from None
    return found(**options)


def require_parts(
    model: object,
    recorded: Mapping[str, PartRecord],
    given: Iterable[Any],
    others_may_use: bool = False,
) -> dict[str, Part]:
    """The parts that a model was trained with, by kind, from what the user gave.

    A class or a name is made with the recorded options. One that it lacks is refused,
    unless other models may use it.
    """
    offered = [load(item, "the part") if isinstance(item, str) else item for item in given]
    by_name = {(p if isinstance(p, type) else type(p)).__name__: p for p in offered}
    parts = {}
    for kind, record in recorded.items():
        part = by_name.pop(own_name(record.name), None)
        if kind not in MODEL_KINDS:
            continue
        if (part := part or built_in_part(record.name)) is None:
            raise missing_part(model, kind, record, "--part (`parts=[...]` in Python)")
        part = part(**record.options) if isinstance(part, type) else part
        if getattr(part, "kind", None) != kind or part.options() != record.options:
            raise UserError(f"{model} was trained with the {_describe(kind, record)}, not this one")
        parts[kind] = part
    if by_name and not others_may_use:
        raise UserError(f"{model} was trained with no part named {min(by_name)}; leave it out")
    return parts


def missing_part(model: object, kind: str, record: PartRecord, setting: str) -> UserError:
    return UserError(
        f"{model} needs the {_describe(kind, record)}, and a model folder never imports code by "
        f"itself. Give it with {setting}."
    )


def _describe(kind: str, record: PartRecord) -> str:
    options = ", ".join(f"{name}={value!r}" for name, value in record.options.items())
    return f"{kind.replace('_', ' ')} {record.name}" + f" ({options})" * bool(options)


def built_in_part(name: str) -> type[Part] | None:
    kinds: list[Any] = [*Latent.__subclasses__(), *StopRule.__subclasses__()]
    ours = (kind for kind in kinds if kind.__module__.startswith("ds_latent."))
    return next((kind for kind in ours if kind.__name__ == name), None)
