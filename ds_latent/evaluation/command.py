"""`ds-latent eval`: from its arguments to a table. Bad input is refused before a model loads."""

import json
from argparse import Namespace
from pathlib import Path

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.config.loading import load_eval_sets
from ds_latent.config.schema import Columns, EvalSet
from ds_latent.data.problems import read_problems
from ds_latent.evaluation.table import render
from ds_latent.rewards.grading import Grader


def evaluate(arguments: Namespace) -> int:
    sets, out = _named_sets(arguments), arguments.out
    problems = {
        name: read_problems(found.data, columns=found.columns, setting=setting)
        for name, (found, setting) in sets.items()
    }
    inputs = [path for path in (arguments.config, *(s.data for s, _ in sets.values())) if path]
    if (
        out
        and out.exists()
        and (out.is_dir() or any(p.exists() and out.samefile(p) for p in inputs))
    ):
        raise UserError(f"--out {out} is a folder or the data itself; name a new file")
    grader = Grader(arguments.matcher)
    from ds_latent.evaluation.suite import Suite
    from ds_latent.model.io.folder import fetch, read_spec

    if arguments.against:
        read_spec(fetch(arguments.against))
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    temperature = arguments.temperature
    if temperature is None and arguments.samples > 1:
        temperature = 1.0
    sampling = temperature, arguments.seed, arguments.samples
    suite = Suite(problems, grader, *sampling, arguments.token_budget)
    rows = suite.answer(arguments.model)
    rival = suite.answer(arguments.against) if arguments.against else []
    if out:
        files.write_text(out, files.json_lines(rows + rival))
    report = suite.report(rows, rival)
    print(json.dumps(report) if arguments.json else render(report))
    return 0


def _named_sets(arguments: Namespace) -> dict[str, tuple[EvalSet, str]]:
    """Each with the setting that names its columns."""
    listed = load_eval_sets(arguments.config) if arguments.config else {}
    sets = {name: (found, f"sets.{name}.columns") for name, found in listed.items()}
    given = {role: getattr(arguments, f"data.columns.{role}") for role in ("question", "answer")}
    if any(given.values()) and not arguments.data:
        raise UserError("--data.columns applies to --data; a set in --config has its own `columns`")
    for word in arguments.data:
        name, is_named, source = word.partition("=")
        if not is_named or Path(word).exists():
            name, source = Path(word).stem, word
        if name in sets:
            raise UserError(f"two sets are named {name}; write --data NAME=FILE to tell them apart")
        sets[name] = EvalSet(data=Path(source), columns=Columns(**given)), "--data.columns"
    if not sets:
        raise UserError("name the problems with --data FILE, or with --config FILE")
    return sets
