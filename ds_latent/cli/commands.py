"""What each command does. Each imports what it needs when it runs."""

import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ds_latent.cli.spawn import follow_spawner, spawn
from ds_latent.common import progress
from ds_latent.common.errors import (
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    Interrupted,
    UserError,
    complain,
    exit_now,
)
from ds_latent.config.loading import Layer, load_config, load_eval_sets, parse_override
from ds_latent.config.schema import COLUMN_SETTINGS, SETTINGS, Command
from ds_latent.distributed.launchers import rank_hint, size_hint
from ds_latent.distributed.signals import stop_signals
from ds_latent.runs.outputs import claim_model_folder
from ds_latent.tasks.catalog import OPTIONS, make_task, write_task


def train(arguments: Namespace) -> int:
    command, settings = _settings(arguments)
    if not arguments.dry_run and (status := _spawn_ranks(arguments)) is not None:
        return status
    from ds_latent.api import training

    if arguments.dry_run:
        training.dry_run(command, settings)
        return 0
    # Both mean that the run has saved and said why it stopped.
    with suppress(Interrupted, KeyboardInterrupt):
        if training.train(command, settings).model:
            return 0
    return EXIT_INTERRUPTED


def check(arguments: Namespace) -> int:
    command, settings = _settings(arguments)
    if (status := _spawn_ranks(arguments)) is not None:
        return status
    from ds_latent.api import training

    return 0 if training.check(command, settings) else EXIT_INTERRUPTED


def prepare(arguments: Namespace) -> int:
    from ds_latent.api import training

    training.prepare(*_settings(arguments))
    return 0


def evaluate(arguments: Namespace) -> int:
    from ds_latent.api import evaluation
    from ds_latent.evaluation.table import render

    if any(_columns(arguments).values()) and not arguments.data:
        raise UserError("--data.columns applies to --data; a set in --config has its own `columns`")
    sets, names = _named_sets(arguments), "samples temperature max_thoughts against out explain"
    options = {name: getattr(arguments, name) for name in names.split()}
    return _measure(arguments, partial(evaluation.evaluate, data=sets, **options), render)


def probe(arguments: Namespace) -> int:
    from ds_latent.api import evaluation
    from ds_latent.evaluation.table import render_probe

    return _measure(arguments, partial(evaluation.probe, data=arguments.data), render_probe)


def _measure(
    arguments: Namespace, measure: Callable[..., Any], render: Callable[[Any], str]
) -> int:
    if (status := _spawn_ranks(arguments, saves=False)) is not None:
        return status
    names = "matcher", "parts", "seed", "token_budget"
    options = {name: getattr(arguments, name) for name in names}
    all_ranks = size_hint() > 1
    found = measure(arguments.model, columns=_columns(arguments), all_ranks=all_ranks, **options)
    if not (all_ranks and rank_hint()):
        print(json.dumps(found) if arguments.json else render(found))
    return 0


def task(arguments: Namespace) -> int:
    out = claim_model_folder(arguments.out)
    given = {name: getattr(arguments, name) for name in OPTIONS if name in arguments}
    with _progress(), progress.working(f"Writing {out}", routine=True):
        made = make_task(arguments.name, arguments.seed, given)
        write_task(made, out, arguments.seed)
    sizes = ", ".join(f"{len(rows)} in {name}.jsonl" for name, rows in made.splits.items())
    print(f"Wrote {out}: {sizes}, and an untrained model in {out / 'model'}")
    return 0


def generate(arguments: Namespace) -> int:
    with _progress(), progress.working("Loading torch and transformers", routine=True):
        from ds_latent.model.reasoner import LatentReasoner

        reasoner = LatentReasoner.from_pretrained(arguments.model, parts=arguments.parts)
        options = {
            name: getattr(arguments, name) for name in ("temperature", "seed", "max_thoughts")
        }
        (result,) = reasoner.generate(arguments.question, **options)
    for number, thought in enumerate(result.thoughts or (), 1):
        print(f"thought {number}: {thought}")
    if result.truncated_thoughts:
        print(f"({result.truncated_thoughts} of them cut at prompt.max_explanation_tokens)")
    print(f"output: {result.output}")
    cut = " (the output reached prompt.max_answer_tokens)" * result.truncated
    print(f"answer: {result.answer or 'none, as the output has no single ###'}{cut}")
    return 0


def export(arguments: Namespace) -> int:
    out = claim_model_folder(arguments.out)
    with _progress(), progress.working(f"Reading {arguments.source}", routine=True):
        from ds_latent.runs.export import export_checkpoint, find_checkpoint

        checkpoint = find_checkpoint(arguments.source, arguments.best, warn=print)
        export_checkpoint(checkpoint, out, explainer=not arguments.no_explainer, card=True)
    print(f"Exported {checkpoint.folder} to {out}")
    return 0


def import_(arguments: Namespace) -> int:
    out, a = claim_model_folder(arguments.out), arguments
    with _progress(), progress.working(f"Importing {a.file}", routine=True):
        from ds_latent.model.io.published import import_published

        import_published(a.file, a.base, a.per_thought, a.max_thoughts).save_pretrained(out)
    print(f"Imported {a.file} to {out}")
    return 0


def report(arguments: Namespace) -> int:
    from ds_latent.report.page import write_overlay, write_report

    first, *others = arguments.folders
    if others and arguments.steps:
        raise UserError("--steps picks rollouts, which only the report of one run shows")
    with _progress(), progress.working("Reading the runs" if others else f"Reading {first}"):
        if others:
            written = write_overlay(arguments.folders, arguments.out)
        else:
            written = write_report(first, arguments.steps, arguments.out)
    print(f"Wrote {written}")
    return 0


def harness(arguments: Namespace) -> int:
    if not find_spec("lm_eval"):
        raise UserError('lm-evaluation-harness is not installed: pip install ".[lm-eval]"')
    from ds_latent.harness import run_harness

    run_harness(arguments.passed_on)
    return 0


def init(_: Namespace) -> int:
    from ds_latent.cli.init import copy_templates

    for line in copy_templates(Path()):
        print(line)
    return 0


def demo(arguments: Namespace) -> int:
    from ds_latent.cli.demo import run_demo

    return run_demo(arguments.out)


def _progress() -> AbstractContextManager[None]:
    return progress.reporting(partial(print, file=sys.stderr, flush=True))


def _settings(arguments: Namespace) -> tuple[Command, list[Layer]]:
    """Checked here, so that no rank is started for bad ones."""
    typed = vars(arguments).keys() & {*SETTINGS, *COLUMN_SETTINGS}
    given = {key: parse_override(key, getattr(arguments, key)) for key in sorted(typed)}
    command, layers = getattr(arguments, "training", arguments.command), [*arguments.config, given]
    config = load_config(command or "sft", *layers)
    is_trained = (Path(config.model.path) / "ds_latent.json").is_file()
    return command or ("rl" if is_trained and not config.sft.method else "sft"), layers


def _spawn_ranks(arguments: Namespace, saves: bool = True) -> int | None:
    """The job's exit status under --nproc. None if this process is itself a rank.

    A command that `saves` answers a signal in its own time.
    """
    if not (is_spawned := follow_spawner()) and arguments.nproc:
        if "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            raise UserError("--nproc starts its own ranks; leave it out under another launcher")
        return spawn(arguments.words, arguments.nproc)
    if is_spawned and not saves:
        _on_stop_signals(_leave)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    elif arguments.owns_process and saves:
        # A request to stop waits for the run to listen, and one after its end changes nothing.
        signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        _on_stop_signals(lambda *_: None)
    return None


def _on_stop_signals(handler: Callable[..., None]) -> None:
    for number in stop_signals():
        signal.signal(number, handler)


def _leave(*_: object) -> None:
    # The spawner passes a terminal's Ctrl-C on, so a second signal may be waiting.
    _on_stop_signals(lambda *_: None)
    if rank_hint() == 0:
        complain("interrupted")
    exit_now(EXIT_FAILED)


def _columns(arguments: Namespace) -> dict[str, str | None]:
    return {role: getattr(arguments, f"data.columns.{role}") for role in ("question", "answer")}


def _named_sets(arguments: Namespace) -> dict[str, Any]:
    named: list[tuple[str, Any]] = [
        item for file in arguments.config for item in load_eval_sets(file).items()
    ]
    for word in arguments.data:
        name, is_named, source = word.partition("=")
        named.append(
            (name, source) if is_named and not Path(word).exists() else (Path(word).stem, word)
        )
    names = [name for name, _ in named]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two sets are named {twice[0]}; write --data NAME=FILE to tell them apart")
    if not named:
        raise UserError("name the problems with --data FILE, or with --config FILE")
    return dict(named)
