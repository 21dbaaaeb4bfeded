"""Load users' reward functions, call them, and check what they return."""

import importlib
import importlib.util
import inspect
import json
import math
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ds_latent.common.errors import UserError
from ds_latent.config.schema import RewardFunctionConfig

ARGUMENTS = ("prompts", "completions", "completion_ids", "thoughts", "answer")


@dataclass(frozen=True)
class Result:
    score: float | None
    """None where the function does not apply."""
    extras: dict[str, Any]


class RewardFunction:
    def __init__(self, config: RewardFunctionConfig, columns: Collection[str]) -> None:
        self.source, self.weight = config.name, config.weight
        self.name = config.name.rpartition(":")[2]
        self._function = load_function(config.name, self.error)
        signature = inspect.signature(self._function)
        takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        offered = [*ARGUMENTS, *columns]
        self.arguments = [name for name in offered if takes_all or name in signature.parameters]
        self.reads_thoughts = "thoughts" in self.arguments
        if hidden := set(columns) & set(ARGUMENTS):
            raise self.error(f"gets `{min(hidden)}` from the trainer: rename that data column")
        try:
            signature.bind(**dict.fromkeys(self.arguments))
        except TypeError as error:
            raise self.error(f"is called with {', '.join(offered)}, but is {error}") from None

    def __call__(self, lists: Mapping[str, list[Any]]) -> list[Result]:
        count = len(lists["completions"])
        try:
            # A copy, so that a function that edits its arguments changes no record.
            returned = self._function(**_plain({name: lists[name] for name in self.arguments}))
        except (Exception, SystemExit) as error:
            raise self.error(describe_raised(error)) from None
        try:
            results = _plain(returned)
        except (TypeError, ValueError) as error:
            raise self.error(f"returned what JSON cannot hold: {error}") from None
        if not isinstance(results, list):
            raise self.error(f"returned {results!r:.60}, not a list with a result per rollout")
        if len(results) != count:
            raise self.error(f"returned {len(results)} results for {count} rollouts")
        return [self._result(*pair) for pair in zip(results, lists["prompts"], strict=True)]

    def error(self, complaint: str) -> UserError:
        return UserError(f"the reward function {self.source} {complaint}")

    def _result(self, returned: Any, question: str) -> Result:
        extras = dict(returned) if isinstance(returned, dict) else {"score": returned}
        if "score" not in extras:
            raise self.error(f"returned a dict without `score` (it has {list(extras)})")
        score = extras.pop("score")
        if score is not None and not (isinstance(score, int | float) and math.isfinite(score)):
            shown = json.dumps(score)
            raise self.error(f"returned {shown:.60}, not a finite number, for {question!r:.80}")
        # Strict JSON has no NaN or infinity; an extra that is one becomes null.
        extras = json.loads(json.dumps(extras), parse_constant=lambda _: None)
        return Result(None if score is None else float(score), extras)


def load_function(name: str, error: Callable[[str], UserError]) -> Callable[..., Any]:
    location, _, attribute = name.rpartition(":")
    if not location:
        raise error("should be `file.py:name` or `module:name`")
    try:
        inspect.signature(function := getattr(_import(location), attribute))
    except (Exception, SystemExit) as cause:
        raise error(f"cannot be loaded: {type(cause).__name__}: {cause}") from None
    return function


def describe_raised(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _plain(value: Any) -> Any:
    """A deep copy in JSON's types; NumPy and tensor values become numbers and lists."""

    def convert(item: Any) -> Any:
        if not hasattr(item, "tolist"):
            raise TypeError(f"a {type(item).__name__}")
        return item.tolist()

    return json.loads(json.dumps(value, default=convert))


@cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"ds_latent_reward_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As for a script: the file may import its neighbours.
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def _import(location: str) -> ModuleType:
    if location.endswith(".py"):
        return _import_file(Path(location).resolve())
    # `python -m` looks in the working folder and the `ds-latent` script does not.
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(location)
