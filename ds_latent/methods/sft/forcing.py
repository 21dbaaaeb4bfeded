"""Forced codes: feed each worked step's code in one pass, and learn to predict the next one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from torch import Tensor

from ds_latent.common.errors import UserError
from ds_latent.data.problems import Problem
from ds_latent.model.codes import CodedLatent, Share, deal
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.replay import Forcing
from ds_latent.model.soft_tokens import SoftTokens
from ds_latent.model.spec import ModelSpec
from ds_latent.trainer.terms import Batch, Example, LossTerm

# Shares of the steps.
_FITTING, _CROWDED = 0.95, 0.1
_MOST_LATENTS = 16


def force_codes(examples: Sequence[Example], reasoner: LatentReasoner) -> Forcing:
    head = cast(CodedLatent, reasoner.policy.latent_head)
    return Forcing(head.codes(shares_of(examples, reasoner.spec), reasoner.policy.lm), head.redraws)


def require_codes(spec: ModelSpec, setting: str) -> None:
    if "loop" in spec.parts:
        raise UserError(f"{setting} feeds latents one by one; leave parts.loop out")
    if not isinstance(spec.latent, CodedLatent):
        raise UserError(
            f"{setting} needs a latent with codes, and this model has "
            f"{type(spec.latent).__name__}. The presets packed-tokens and forced-codes have one."
        )


def shares_of(examples: Sequence[Example], spec: ModelSpec) -> list[Share]:
    """What each drawn latent stands for."""
    limits, eos = spec.limits, spec.policy.eos[0]
    texts = list({text for example in examples for text in example.thoughts})
    targets = dict(zip(texts, spec.policy.encode_targets(texts), strict=True))
    shares = []
    for example in examples:
        for number, text in enumerate(example.thoughts):
            shares += [
                Share(own, number, eos) for own in deal(targets[text][:-1], limits.per_thought)
            ]
        shares += [Share([], None, eos)] * (len(example.thoughts) < limits.thought_limit)
    return shares


def with_room_for_steps(spec: ModelSpec, problems: Sequence[Problem]) -> ModelSpec:
    """With so many latents in a thought that nearly all steps fit, if they are packed tokens."""
    steps = [step for problem in problems for step in problem.steps or ()]
    if not (steps and (places := _places(spec))):
        return spec
    lengths = sorted(len(tokens) - 1 for tokens in spec.policy.encode_targets(steps))
    needed = min(math.ceil(lengths[int(_FITTING * len(lengths))] / places), _MOST_LATENTS)
    per_thought = max(needed, spec.settings.per_thought)
    return replace(spec, settings=replace(spec.settings, per_thought=per_thought))


def crowding(examples: Sequence[Example], spec: ModelSpec) -> Iterator[str]:
    """A warning, if many steps have more tokens than packed tokens have places."""
    if room := _places(spec) * spec.settings.per_thought:
        steps = spec.policy.encode_targets([text for e in examples for text in e.thoughts])
        long = [len(tokens) - 1 for tokens in steps if len(tokens) - 1 > room]
        if len(long) > _CROWDED * len(steps):
            yield (
                f"Warning: {len(long)} of {len(steps)} thoughts stand for more tokens, up to "
                f"{max(long)}, than their {room} places, and lose some of their order. "
                "Raise latent.per_thought; or latent.max_thoughts, if the last thought has to "
                "stand for several steps."
            )


def _places(spec: ModelSpec) -> int:
    """Of a packed latent, and 0 for any other. With one place, a mixture is what is meant."""
    return head.places if isinstance(head := spec.latent, SoftTokens) and head.spells else 0


class CodeLoss(LossTerm):
    """How far each latent is from its code, by the latent's own measure."""

    unit = "latent"

    def count(self, example: Example) -> int:
        return example.trajectory.n_drawn(example.limits)

    def forward(self, batch: Batch) -> Tensor:
        policy, shares = batch.reasoner.policy, shares_of(batch.examples, batch.reasoner.spec)
        return cast(CodedLatent, policy.latent_head).misses(batch.replay, shares, policy.lm)
