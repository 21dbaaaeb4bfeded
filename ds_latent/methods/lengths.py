"""Refuse problems that do not fit the model, before training meets them.

Measuring tokenises all the data, so the result is cached.
"""

import math
from collections.abc import Sequence

from ds_latent.common.errors import UserError
from ds_latent.data.problems import Problem
from ds_latent.methods.examples import divide_steps, text_after_thoughts
from ds_latent.model.explainer import FIRST_POSITION
from ds_latent.model.spec import ModelSpec
from ds_latent.trainer.cache import cached
from ds_latent.trainer.inputs import Inputs

_ROWS_AT_ONCE = 4096


def check_lengths(inputs: Inputs, spec: ModelSpec) -> None:
    """`spec` is at the last stage that the run reaches."""
    spec.check_fit([p.origin for p in inputs.train], training_lengths(inputs, spec))
    spec.check_questions([p.origin for p in inputs.val], [p.question for p in inputs.val])
    _check_explanations(inputs, spec)


def training_lengths(inputs: Inputs, spec: ModelSpec) -> list[int]:
    """The most positions that each training problem can take."""
    settings = spec.settings
    worked = inputs.command == "sft"
    has_steps = worked and settings.max_thoughts > 0
    recipe = [inputs.fingerprints["data.train"], worked, has_steps, spec.policy.rules]
    recipe += [settings.template, settings.is_chat, settings.wraps_prompt]
    counts = cached(recipe, lambda: _count_tokens(inputs.train, spec, worked, has_steps))
    after = settings.per_thought * settings.stage if worked else spec.rollout_length
    return [count + after for count in counts]


def _count_tokens(
    problems: Sequence[Problem], spec: ModelSpec, worked: bool, has_steps: bool
) -> list[int]:
    counts: list[int] = []
    for start in range(0, len(problems), _ROWS_AT_ONCE):
        part = problems[start : start + _ROWS_AT_ONCE]
        lengths = [len(ids) for ids in spec.prompts([problem.question for problem in part])]
        if worked:
            texts = [text_after_thoughts(has_steps * (p.steps or ()), p.answer) for p in part]
            targets = spec.policy.encode_targets(texts)
            lengths = [n + len(ids) for n, ids in zip(lengths, targets, strict=True)]
        counts += lengths
    return counts


def _check_explanations(inputs: Inputs, spec: ModelSpec) -> None:
    """The explainer may have fewer positions than the policy."""
    lm_spec, settings = spec.explainer, spec.settings
    if not (inputs.needs_explainer and lm_spec and lm_spec.context):
        return
    # Its last token is written and never read.
    room = lm_spec.context - FIRST_POSITION - settings.per_thought + 1
    if settings.max_explanation_tokens > room:
        raise UserError(f"prompt.max_explanation_tokens: the explainer has room for {room} tokens")
    if inputs.command != "sft" or lm_spec.context >= (spec.policy.context or math.inf):
        return
    for problem in inputs.train:
        thoughts, _ = divide_steps(problem.steps or (), settings)
        if (longest := max(map(len, lm_spec.encode_targets(thoughts)), default=0)) > room:
            raise UserError(
                f"{problem.origin}: a thought stands for {longest} tokens, and the explainer has "
                f"room for {room}. Shorten or remove it."
            )
