"""Refuse problems that do not fit the model, before training meets them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ds_latent.common import progress
from ds_latent.common.cache import cached
from ds_latent.common.errors import UserError
from ds_latent.data.outputs import worked
from ds_latent.data.problems import Problem
from ds_latent.data.training_data import TrainingData
from ds_latent.model.explainer import FIRST_POSITION
from ds_latent.model.spec import ModelSpec

_ROWS_AT_ONCE = _ALWAYS_MEASURED = 4096
_MARKS = 16
"""More than the tokens that a problem gets beside its own text and the template's."""
_TOKENS_PER_WIDE_BYTE = 8
"""A tokenizer may decompose a character before it falls back on bytes."""


def longest_problems(data: TrainingData, spec: ModelSpec) -> TrainingData:
    """Those worth tokenising: the longest in letters, and all that might not fit the model.

    An ASCII letter is one token at most, so most rows of a large data set surely fit.
    """
    if len(data.train) <= _ALWAYS_MEASURED:
        return data
    bounds = np.array([_most_tokens(p.question + worked(p)) for p in data.train])
    beside = _most_tokens(spec.settings.template) + spec.rollout_length + _MARKS
    is_doubtful = bounds + beside > (spec.policy.context or math.inf)
    is_doubtful[bounds.argsort(stable=True)[-_ALWAYS_MEASURED:]] = True
    chosen = [data.train[row] for row in is_doubtful.nonzero()[0].tolist()]
    return replace(data, train=chosen, val=[])


def _most_tokens(text: str) -> int:
    return len(text) + _TOKENS_PER_WIDE_BYTE * (len(text.encode()) - len(text))


def token_counts(
    data: TrainingData, spec: ModelSpec, text_of: Callable[[Problem], str] | None = None
) -> list[int]:
    """The tokens of each training problem's prompt and, with `text_of`, of what follows it.

    That may take long, so the result is cached under the function's name.
    """

    def count() -> list[int]:
        counts: list[int] = []
        with progress.working("Measuring the problems", len(data.train)) as task:
            for start in range(0, len(data.train), _ROWS_AT_ONCE):
                part = data.train[start : start + _ROWS_AT_ONCE]
                lengths = [len(ids) for ids in spec.prompts([p.question for p in part])]
                if text_of:
                    targets = spec.policy.encode_targets([text_of(p) for p in part])
                    lengths = [n + len(ids) for n, ids in zip(lengths, targets, strict=True)]
                counts += lengths
                task.done += len(part)
        return counts

    settings = spec.settings
    recipe = [data.fingerprints["data.train"], text_of and text_of.__name__, spec.policy.rules]
    return cached([*recipe, settings.template, settings.is_chat, settings.wraps_prompt], count)


def explanation_room(spec: ModelSpec) -> int | None:
    """The most tokens that the explainer can write after a thought, if it has a limit."""
    if not (spec.explainer and spec.explainer.context):
        return None
    # Its last token is written and never read.
    room = spec.explainer.context - FIRST_POSITION - spec.settings.per_thought + 1
    if spec.settings.max_explanation_tokens > room:
        raise UserError(f"prompt.max_explanation_tokens: the explainer has room for {room} tokens")
    return room
