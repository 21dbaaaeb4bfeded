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
from ds_latent.config.schema import QUESTION
from ds_latent.model.noise import noise_key
from ds_latent.model.soft_tokens import SoftTokens
from ds_latent.model.spec import ModelSpec
from ds_latent.trainer.terms import Example

_WIDEST_GAP = 12


def require_stretchable(spec: ModelSpec, setting: str) -> None:
    if not isinstance(spec.latent, SoftTokens) or not spec.stops_early or "loop" in spec.parts:
        raise UserError(
            f"{setting} needs soft tokens, a stop head and no other loop, as "
            "`sft --method packed-tokens` gives them"
        )


def stretch(examples: Sequence[Example], spec: ModelSpec, seed: int, step: int) -> list[Example]:
    """An example that would no longer fit the model stays as it is."""
    texts = [spec.settings.template.partition(QUESTION)[2], *(e.problem.question for e in examples)]
    closing, *questions = spec.policy.encode_targets(texts)
    stretched = []
    for place, example in enumerate(examples):
        gap, coin, cut = (noise_key(seed, step, place, sample) for sample in (-4, -5, -6))
        own = replace(example.trajectory, gap=gap % (_WIDEST_GAP + 1))
        other = questions[place - 1][:-1]
        if goes_on := bool(coin % 2 and own.n_thoughts and other):
            # The EOS in `closing` counts for the marker that ends a prompt.
            end, tail = len(own.prompt) - len(closing), other[cut % len(other) :]
            own = replace(own, prompt=own.prompt[:end] + tail + own.prompt[end:])
        load, context = own.load(spec.settings.per_thought), spec.policy.context
        fits = not context or load.prompt + own.gap + load.own + len(example.aside) <= context
        stretched.append(replace(example, trajectory=own, goes_on=goes_on) if fits else example)
    return stretched
