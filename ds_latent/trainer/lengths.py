"""Refuse problems that do not fit the model, before training meets them."""

from collections.abc import Callable

from ds_latent.common import progress
from ds_latent.common.cache import cached
from ds_latent.common.errors import UserError
from ds_latent.data.problems import Problem
from ds_latent.data.training_data import TrainingData
from ds_latent.model.explainer import FIRST_POSITION
from ds_latent.model.spec import ModelSpec

_ROWS_AT_ONCE = 4096


def token_counts(
    data: TrainingData, spec: ModelSpec, text_of: Callable[[Problem], str] | None = None
) -> list[int]:
    """The tokens of each training problem's prompt and, with `text_of`, of what follows it.

    This tokenises all the data, so the result is cached under the function's name.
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
