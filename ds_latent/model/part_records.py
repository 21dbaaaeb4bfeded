"""Make parts from their names, and find those that a model folder's records ask for."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ds_latent.common.errors import UserError
from ds_latent.common.user_code import load, own_name
from ds_latent.model.codes import CodeHead
from ds_latent.model.latents import GaussianHead, HiddenState, ProjectionHead
from ds_latent.model.loops import Jacobi
from ds_latent.model.parts import MODEL_KINDS, Part, as_json
from ds_latent.model.settings import PartRecord
from ds_latent.model.soft_tokens import SoftTokens
from ds_latent.model.stop_rules import FixedCount, StopHead

_LATENTS = (GaussianHead, HiddenState, ProjectionHead, CodeHead, SoftTokens)
BUILT_IN_PARTS: dict[str, type[Part]] = {
    kind.__name__: kind for kind in (*_LATENTS, StopHead, FixedCount, Jacobi)
}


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

    A class or a name is made with the recorded options. One that the model lacks is refused,
    unless other models may use it.
    """
    offered = [load(item, "the part") if isinstance(item, str) else item for item in given]
    by_name = {(p if isinstance(p, type) else type(p)).__name__: p for p in offered}
    parts = {}
    for kind, record in recorded.items():
        part = by_name.pop(own_name(record.name), None)
        if kind not in MODEL_KINDS:
            continue
        if (part := part or BUILT_IN_PARTS.get(record.name)) is None:
            raise missing_part(model, kind, record, "--part (`parts=[...]` in Python)")
        part = _remade(part, record) if isinstance(part, type) else part
        if getattr(part, "kind", None) != kind or not record.describes(part.record()):
            raise UserError(
                f"{model} was trained with the {_describe(kind, record)}, not this one. Give an "
                "object that is made and set as it was then."
            )
        parts[kind] = part
    if by_name and not others_may_use:
        raise UserError(f"{model} was trained with no part named {min(by_name)}; leave it out")
    return parts


def missing_part(model: object, kind: str, record: PartRecord, setting: str) -> UserError:
    return UserError(
        f"{model} needs the {_describe(kind, record)}, and a model folder never imports code by "
        f"itself. Give it with {setting}."
    )


def _remade(kind: type, record: PartRecord) -> Any:
    """None if the options, of which JSON kept what it could, do not make one."""
    parameters = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    defaults = {name: as_json(parameter.default) for name, parameter in parameters.items()}
    with suppress(Exception):
        return kind(
            **{k: v for k, v in record.options.items() if k not in defaults or v != defaults[k]}
        )
    return None


def _describe(kind: str, record: PartRecord) -> str:
    facts = {name: repr(value) for name, value in record.options.items()} | record.attributes
    listed = ", ".join(f"{name}={value}" for name, value in facts.items())
    return f"{kind.replace('_', ' ')} {record.name}" + f" ({listed})" * bool(facts)
