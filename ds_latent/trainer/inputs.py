"""What a run is made of besides its model: the config, the data and the parts."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, TypeVar, get_args

import torch
from torch import nn

from ds_latent.common.code_digest import code_digest, named_digest
from ds_latent.common.errors import UserError
from ds_latent.common.user_code import own_name
from ds_latent.config.schema import BUILT_IN, UNUSED_SECTIONS, Command, Config, PartConfig
from ds_latent.data.schedule import Schedule
from ds_latent.data.training_data import TrainingData
from ds_latent.model.part_records import make_part
from ds_latent.model.parts import Latent, Loop, Part, StopRule, build_part
from ds_latent.model.settings import PartRecord
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.callbacks import Callback
from ds_latent.trainer.method import Method
from ds_latent.trainer.terms import LossTerm, Unit

T = TypeVar("T")


@dataclass(frozen=True)
class Inputs:
    command: Command
    config: Config
    """As it was given. `Start.config` has the defaults filled in."""
    data: TrainingData
    grader: Grader
    blank_method: Method
    """Neither configured nor built."""
    model_parts: Mapping[str, Part]
    losses: Mapping[str, LossTerm]
    callbacks: list[Callback]

    @property
    def order(self) -> Schedule:
        return Schedule(self.config.run.seed, len(self.data.train), self.config.train.batch_size)

    @property
    def target(self) -> int:
        return self.order.target(self.config.train)

    @cached_property
    def method(self) -> Method:
        """Without weights, for all that is decided before they load."""
        return self.new_method()

    def new_method(self, width: int | None = None) -> Method:
        method = copy.deepcopy(self.blank_method)
        method.losses = nn.ModuleDict(
            {name: term.built(width) if width else term for name, term in self.losses.items()}
        )
        method.configure(self.config, self.data, self.grader)
        return build_part(method, width) if width else method

    @property
    def records(self) -> dict[str, PartRecord]:
        """Of the parts that the user gave."""
        return {key: part.record() for key, part in self._given_parts.items()}

    @cached_property
    def facts(self) -> dict[str, Any]:
        """With the config, all that a resume must find unchanged."""
        reward, code = self.config.reward, {}
        for key, part in self._given_parts.items():
            code[f"the part {type(part).__name__} ({key})"] = code_digest(type(part))
        named = [("the matcher", reward.matcher)] if reward.matcher not in (None, BUILT_IN) else []
        if "reward" not in UNUSED_SECTIONS[self.command]:
            named += [("the reward function", function.name) for function in reward.functions]
        for role, name in named:
            code[f"{role} {own_name(name or '')}"] = named_digest(name or "")
        parts = {k: asdict(r) | {"name": own_name(r.name)} for k, r in self.records.items()}
        return {"data": self.data.fingerprints, "parts": parts, "code": code}

    @property
    def _given_parts(self) -> dict[str, Part]:
        method = {"method": self.blank_method} if self.config.parts.method else {}
        return {**self.model_parts, **self.losses, **method}


def make_inputs(command: Command, config: Config, data: TrainingData, usual: Method) -> Inputs:
    """`usual` is the method that the command runs unless the config names another."""
    # For parts that create their weights in their constructors.
    torch.manual_seed(config.run.seed)
    given = config.parts
    chosen = ((given.latent, Latent), (given.stop_rule, StopRule), (given.loop, Loop))
    model_parts: dict[str, Part] = {
        base.kind: _make(part, base, base.kind) for part, base in chosen if part
    }
    losses: dict[str, LossTerm] = {}
    for term in (_make(part, LossTerm, "losses") for part in given.losses):
        if term.name in losses or not (term.name.isidentifier() and term.name.endswith("_loss")):
            raise UserError(f"parts.losses: {term.name!r} should be a unique name ending in _loss")
        if term.unit not in get_args(Unit):
            raise UserError(f"parts.losses: {term.name}'s unit should be one of {get_args(Unit)}")
        losses[term.name] = term
    method = _make(given.method, Method, "method") if given.method else usual
    if (own := getattr(method, "command", None)) != command:
        name = type(method).__name__
        raise UserError(f"parts.method: the `command` of {name} is {own!r}, not {command!r}")
    callbacks = [_make(part, Callback, "callbacks") for part in given.callbacks]
    grader = Grader(config.reward.matcher)
    inputs = Inputs(command, config, data, grader, method, model_parts, losses, callbacks)
    # Now, while a refusal costs no model, and before a file can be edited behind its module.
    _ = inputs.method, inputs.facts
    return inputs


def _make(part: PartConfig, base: type[T], key: str) -> T:
    made = make_part(part.name, part.options, f"parts.{key}:")
    if not isinstance(made, base):
        raise UserError(f"parts.{key}: {part.name} is no ds_latent.parts.{base.__name__}")
    return made
