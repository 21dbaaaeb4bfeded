"""Measure a model on sets of problems. Bad input is refused before a model loads."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from ds_latent.api.arguments import Data, is_source
from ds_latent.common import files, progress
from ds_latent.common.environment import library_defaults, variables
from ds_latent.common.errors import SharedError, UserError
from ds_latent.common.user_code import Given, temporary_imports
from ds_latent.config.schema import Columns, EngineConfig, EvalSet, as_list
from ds_latent.data.problems import Problem, fingerprint, problems_from_rows, read_problems
from ds_latent.distributed.launchers import rank_hint
from ds_latent.evaluation.rows import Row
from ds_latent.evaluation.suite import Suite
from ds_latent.rewards.grading import Grader
from ds_latent.runs.outputs import claim_output

if TYPE_CHECKING:
    from ds_latent.distributed.world import World
    from ds_latent.model.reasoner import LatentReasoner

    Model = str | PathLike[str] | LatentReasoner

T = TypeVar("T")


class Scores(dict[str, Any]):
    """What `ds-latent eval --json` prints."""

    rows: list[Row]
    """What `--out` writes: one for each model, set, problem and sample."""


def evaluate(
    model: "Model",
    data: Data | Mapping[str, Data | EvalSet],
    *,
    columns: Mapping[str, str | None] | None = None,
    matcher: Callable[[str, str], Any] | str | None = None,
    parts: Iterable[Any] = (),
    samples: int = 1,
    temperature: float | None = None,
    seed: int = 0,
    max_thoughts: int | None = None,
    against: "Model | None" = None,
    token_budget: int | None = None,
    out: str | PathLike[str] | None = None,
    explain: bool = True,
    all_ranks: bool = False,
) -> Scores:
    """Evaluate a model folder, a hub name or a `LatentReasoner`.

    `data` is a list of dicts, a `datasets.Dataset`, a source as `data.train` takes it, or a dict
    of those by name. The other arguments are the options of `ds-latent eval`. With `all_ranks`,
    every rank of a launcher must call this, and they share the work.
    """
    with _measuring(model, all_ranks) as ranks:
        sets = dict(data) if isinstance(data, Mapping) else {_name_of(data): data}
        if not sets:
            raise UserError("there are no problems to evaluate on")
        with progress.working("Reading the data"):
            problems = ranks.each(
                lambda: {k: _read(k, found, columns) for k, found in sets.items()}
            )
        target = ranks.each(
            lambda: _claim(Path(out), sets.values()) if out and ranks.writes else None
        )
        grader = ranks.each(lambda: _grader(matcher))
        models = [model] if against is None else [model, against]
        if temperature is None and isinstance(samples, int) and samples > 1:
            temperature = 1.0
        options = temperature, seed, samples, max_thoughts, explain
        ranks.require_same(models, problems.values(), options)
        loaders = ranks.each(lambda: _loaders(models, as_list(parts), grader, token_budget, ranks))
        suite = Suite(problems, grader, *options)
        rows = [suite.answer(ranks.each(load), name) for name, load in loaders]
        with progress.working("Summing up"):
            scores = Scores(suite.report(*rows))
    scores.rows = [row for own in rows for row in own]
    if target:
        files.write_text(target, files.json_lines(scores.rows))
    return scores


def probe(
    model: "Model",
    data: Data,
    *,
    columns: Mapping[str, str | None] | None = None,
    matcher: Callable[[str, str], Any] | str | None = None,
    parts: Iterable[Any] = (),
    seed: int = 0,
    token_budget: int | None = None,
    all_ranks: bool = False,
) -> Row:
    """Test whether a model uses its latents. Returns what `ds-latent probe --json` prints.

    The arguments are those of `evaluate`, for one set of problems.
    """
    with _measuring(model, all_ranks, needs_latents=True) as ranks:
        with progress.working("Reading the data"):
            problems = ranks.each(lambda: _read(_name_of(data), data, columns))
        grader = ranks.each(lambda: _grader(matcher))
        ranks.require_same([model], [problems], seed)
        ((_, load),) = ranks.each(
            lambda: _loaders([model], as_list(parts), grader, token_budget, ranks)
        )
        from ds_latent.evaluation.probe import Probe

        return Probe(ranks.each(load), problems, grader, seed).report()


@dataclass(frozen=True)
class _Ranks:
    """Those that share the work. Without a world, this process does it alone."""

    world: "World | None"
    needs_latents: bool

    @property
    def writes(self) -> bool:
        return self.world.is_first if self.world else rank_hint() == 0

    def each(self, action: Callable[[], T]) -> T:
        return self.world.each(action) if self.world else action()

    def require_same(
        self, models: "list[Model]", sets: Iterable[list[Problem]], options: object
    ) -> None:
        if self.world:
            names = [str(model) for model in models if isinstance(model, str | PathLike)]
            work = names, list(map(fingerprint, sets)), options
            if any(found != work for found in self.world.gather(work)):
                raise SharedError(
                    "the ranks share one evaluation, but their models, data or options differ"
                )


@contextmanager
def _measuring(
    model: "Model | None", all_ranks: bool, needs_latents: bool = False
) -> Iterator[_Ranks]:
    if model is None:
        raise UserError("there is no model to evaluate; a run that was stopped short has none")

    def say(line: str) -> None:
        if not (all_ranks and rank_hint()):
            print(line, file=sys.stderr, flush=True)

    with variables(library_defaults()), temporary_imports(), progress.reporting(say):
        if not all_ranks:
            yield _Ranks(None, needs_latents)
            return
        from ds_latent.distributed.world import joined

        with joined(EngineConfig().start_seconds) as world:
            yield _Ranks(world, needs_latents)


def _grader(matcher: Callable[[str, str], Any] | str | None) -> Grader:
    return Grader(matcher if isinstance(matcher, str | None) else Given.of(matcher))


def _name_of(data: Any) -> str:
    return Path(as_list(data)[0]).stem if is_source(data) else "data"


def _read(name: str, data: Any, columns: Mapping[str, str | None] | None) -> list[Problem]:
    if isinstance(data, EvalSet):
        return read_problems(data.data, columns=data.columns, setting=f"sets.{name}.columns")
    try:
        layout = Columns.model_validate(columns or {})
    except ValidationError:
        raise UserError('columns should name columns, as in {"question": "NAME"}') from None
    if is_source(data):
        return read_problems(
            [Path(source).expanduser() for source in as_list(data)], columns=layout
        )
    return problems_from_rows(data, columns=layout, name=name, setting="columns")


def _claim(out: Path, sets: Iterable[Any]) -> Path:
    def holds_rows(start: bytes) -> bool:
        with suppress(ValueError, AttributeError, RecursionError):
            return json.loads(start.partition(b"\n")[0]).keys() >= {"index", "gold", "n_latents"}
        return False

    found = (one.data if isinstance(one, EvalSet) else one for one in sets)
    sources = [Path(source) for one in found if is_source(one) for source in as_list(one)]
    return claim_output(out, "an earlier evaluation's rows", holds_rows, sources)


def _loaders(
    models: "list[Model]",
    parts: list[Any],
    grader: Grader,
    token_budget: int | None,
    ranks: _Ranks,
) -> list[tuple[str, Callable[[], "LatentReasoner"]]]:
    """Each model's name, and a function that loads it, so that one is in memory at a time."""
    with progress.working("Loading torch and transformers"):
        from ds_latent.evaluation.spread import SpreadReasoner
        from ds_latent.model.io.folder import fetch, read_settings
        from ds_latent.model.part_records import require_parts
        from ds_latent.model.reasoner import LatentReasoner

    def load(model: "Model", own: Iterable[Any]) -> LatentReasoner:
        world = ranks.world
        if not isinstance(model, LatentReasoner):
            model = LatentReasoner.from_pretrained(model, world.device if world else None, own)
        alone = LatentReasoner(model.spec, model.policy, model.explainer)
        sharing = SpreadReasoner(alone, world, ranks.needs_latents) if world else alone
        sharing.token_budget = token_budget or model.token_budget
        return sharing

    loaders: list[tuple[str, Callable[[], LatentReasoner]]] = []
    for place, model in enumerate(models):
        if isinstance(model, LatentReasoner):
            name, settings, own = ("model", "against")[place], model.spec.settings, {}
        else:
            name, settings = str(model), read_settings(fetch(Path(model)))
            own = require_parts(name, settings.parts, parts, others_may_use=len(models) > 1)
        grader.require_choice(name, settings.matcher, "--matcher (`matcher=` in Python)")
        loaders.append((name, partial(load, model, own.values())))
    return loaders
