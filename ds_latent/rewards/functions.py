"""Call users' reward functions, and check what they return."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ds_latent.common.files import strict_json
from ds_latent.common.user_code import Function, own_name
from ds_latent.config.schema import RewardFunctionConfig

ARGUMENTS = ("prompts", "completions", "completion_ids", "thoughts", "answer")
LATENTS = "latents"
"""Given only to a function that names it, unless the data has a column of that name."""


@dataclass(frozen=True)
class Result:
    score: float | None
    """None where the function does not apply."""
    extras: dict[str, Any]


class RewardFunction:
    def __init__(self, config: RewardFunctionConfig, columns: Collection[str]) -> None:
        self.name, self.weight = own_name(config.name), config.weight
        self.function = Function(config.name, "the reward function")
        self.error, signature = self.function.error, self.function.signature
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        offered = [*ARGUMENTS, *columns]
        self.arguments = [name for name in offered if takes_all or name in signature.parameters]
        self.reads_thoughts = "thoughts" in self.arguments
        self.reads_latents = LATENTS in signature.parameters and LATENTS not in columns
        if hidden := set(columns) & set(ARGUMENTS):
            raise self.error(f"gets `{min(hidden)}` from the trainer: rename that data column")
        try:
            signature.bind(**dict.fromkeys(self.arguments + [LATENTS] * self.reads_latents))
        except TypeError as error:
            raise self.error(f"is called with {', '.join(offered)}, but is {error}") from None

    def __call__(self, lists: Mapping[str, list[Any]]) -> list[Result]:
        count = len(lists["completions"])
        # Copies, so that a function that edits its arguments changes no record.
        arguments = _plain({name: lists[name] for name in self.arguments})
        if self.reads_latents:
            arguments[LATENTS] = [latents.clone() for latents in lists[LATENTS]]
        returned = self.function(**arguments)
        try:
            results = _plain(returned)
        except (TypeError, ValueError) as error:
            raise self.error(f"returned what JSON cannot hold: {error}") from None
        if not isinstance(results, list):
            raise self.error(f"returned {results!r:.60}, not a list with a result per rollout")
        if len(results) != count:
            raise self.error(f"returned {len(results)} results for {count} rollouts")
        return [self._result(*pair) for pair in zip(results, lists["prompts"], strict=True)]

    def _result(self, returned: Any, question: str) -> Result:
        extras = dict(returned) if isinstance(returned, dict) else {"score": returned}
        if "score" not in extras:
            raise self.error(f"returned a dict without `score` (it has {list(extras)})")
        score = extras.pop("score")
        if score is not None and not (isinstance(score, int | float) and math.isfinite(score)):
            shown = json.dumps(score)
            raise self.error(f"returned {shown:.60}, not a finite number, for {question!r:.80}")
        return Result(None if score is None else float(score), strict_json(extras))


def _plain(value: Any) -> Any:
    """A deep copy in JSON's types; NumPy and tensor values become numbers and lists."""

    def convert(item: Any) -> Any:
        if not hasattr(item, "tolist"):
            raise TypeError(f"a {type(item).__name__}")
        return item.tolist()

    return json.loads(json.dumps(value, default=convert))
