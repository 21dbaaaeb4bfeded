"""Refuse problems that do not fit the model, before training meets them.

Measuring tokenises all the data, so the result is cached.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress

from ds_latent.common import files
from ds_latent.common.environment import cache_folder
from ds_latent.data.problems import Problem
from ds_latent.methods.examples import text_after_thoughts
from ds_latent.model.spec import ModelSpec
from ds_latent.trainer.inputs import Inputs

_ROWS_AT_ONCE = 4096


def check_lengths(inputs: Inputs, spec: ModelSpec) -> None:
    """`spec` is at the last stage that the run reaches."""
    spec.check_fit([p.origin for p in inputs.train], training_lengths(inputs, spec))
    spec.check_questions([p.origin for p in inputs.val], [p.question for p in inputs.val])


def training_lengths(inputs: Inputs, spec: ModelSpec) -> list[int]:
    """The most positions that each training problem can take."""
    settings = spec.settings
    worked = inputs.command == "sft"
    has_steps = worked and settings.max_thoughts > 0
    tokenizer = spec.policy.tokenizer
    recipe = [inputs.fingerprints["data.train"], worked, settings.template, settings.is_chat]
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    recipe += [has_steps, type(tokenizer).__name__, rules]
    name = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    cache = cache_folder() / f"{name}.json"
    try:
        counts = json.loads(cache.read_bytes())
    except (OSError, ValueError):
        counts = _count_tokens(inputs.train, spec, worked, has_steps)
        # A read-only home only costs time.
        with suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(cache, json.dumps(counts))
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
