"""Stretching: make short problems look like the beginnings of longer ones.

From short problems alone, a model learns to find a step's numbers by their distance from the
question's end or from the thought, and neither holds in a longer problem. So a random gap goes
between question and thoughts, and half of the questions get the tail of another. Only the place
counted from the question's start is then left to go by. A question with a tail also teaches the
model to begin another thought where text is left over.
"""

from collections.abc import Sequence
from dataclasses import replace

from ds_latent.common.errors import UserError
from ds_latent.model.noise import Purpose, noise_key
from ds_latent.model.soft_tokens import SoftTokens
from ds_latent.model.spec import ModelSpec
from ds_latent.model.text import shared_start
from ds_latent.trainer.terms import Example

_WIDEST_GAP = 12
_DRAWS = Purpose.GAP, Purpose.TAIL, Purpose.TAIL_START


def require_stretchable(spec: ModelSpec, setting: str) -> None:
    if not isinstance(spec.latent, SoftTokens) or not spec.stops_early or "loop" in spec.parts:
        raise UserError(
            f"{setting} needs soft tokens, a stop head and no other loop, as "
            "`sft --method packed-tokens` gives them"
        )


def stretch(examples: Sequence[Example], spec: ModelSpec, seed: int, step: int) -> list[Example]:
    """An example that would no longer fit the model stays as it is."""
    questions = spec.policy.encode_targets([example.problem.question for example in examples])
    # What follows the question is what two prompts end alike in.
    closing = shared_start(*(prompt[::-1] for prompt in spec.prompts(["1", "2"])))
    stretched = []
    for place, example in enumerate(examples):
        gap, coin, cut = (noise_key(seed, step, place, sample) for sample in _DRAWS)
        own = replace(example.trajectory, gap=gap % (_WIDEST_GAP + 1))
        other = questions[place - 1][:-1]
        if goes_on := bool(coin % 2 and own.n_thoughts and other):
            end, tail = len(own.prompt) - closing, other[cut % len(other) :]
            own = replace(own, prompt=own.prompt[:end] + tail + own.prompt[end:])
        load, context = own.load(spec.settings.per_thought), spec.policy.context
        fits = not context or load.prompt + own.gap + load.own + len(example.aside) <= context
        stretched.append(replace(example, trajectory=own, goes_on=goes_on) if fits else example)
    return stretched
