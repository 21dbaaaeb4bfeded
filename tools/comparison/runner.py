"""Runs of the real trainer in worker processes, kept under their settings so that none repeats."""

import argparse
import hashlib
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from comparison.display import MEASURES, Line, spread
from comparison.tasks import Settings
from ds_latent.common.environment import library_defaults
from ds_latent.common.errors import EXIT_INTERRUPTED, UserError
from ds_latent.config.loading import flat_settings
from ds_latent.config.presets import PRESETS

SPLITS = "val", "test"


@dataclass(frozen=True)
class Trial:
    command: str
    settings: Settings
    folder: Path
    splits: tuple[str, ...] = SPLITS
    """Those that it is scored on. With none, it is only timed."""

    @property
    def file(self) -> Path:
        return self.folder / "result.json"

    @property
    def result(self) -> dict[str, Any]:
        return json.loads(self.file.read_bytes())

    @property
    def is_done(self) -> bool:
        return self.file.exists() and self.result.keys() >= set(self.splits)


@dataclass(frozen=True)
class Runner:
    out: Path
    workers: Executor

    def trial(
        self, task: str, command: str, settings: Settings, splits: tuple[str, ...] = SPLITS
    ) -> Trial:
        in_full = flat_settings(PRESETS.get(settings.get("sft.method"))) | settings
        # Named by its settings, so that studies share runs and an edited one reuses none wrongly.
        recipe = json.dumps(in_full, sort_keys=True).replace(str(self.out), "")
        name = f"{command}-{hashlib.sha256(recipe.encode()).hexdigest()[:10]}"
        return Trial(command, settings, self.out / task / name, splits)

    def finish(self, trials: list[Trial]) -> None:
        due = list({trial.folder: trial for trial in trials if not trial.is_done}.values())
        for number, trial in enumerate(self.workers.map(_work, due), 1):
            found = "timed"
            if trial.splits:
                found = f"validation accuracy {trial.result['val']['accuracy']:.1%}"
            print(f"{number}/{len(due)} {trial.folder}: {found}", file=sys.stderr, flush=True)


def command_line(description: str | None, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path(out), help=f"default: {out}")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, of one thread each")
    parser.add_argument("--json", action="store_true", help="print the results as data")
    return parser


@contextmanager
def running(arguments: argparse.Namespace) -> Iterator[Runner]:
    """Ends the program on bad input and on a signal."""
    os.environ.update(library_defaults() | {"OMP_NUM_THREADS": "1"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workers = ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"))
    try:
        yield Runner(arguments.out.resolve(), workers)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command continues.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    finally:
        # A run resumes from its last checkpoint, however it ended.
        for worker in multiprocessing.active_children():
            worker.kill()
        workers.shutdown(cancel_futures=True)


def best_of(trials: list[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.result["val"]["accuracy"])


def line_of(task: str, variant: str, trials: list[Trial], split: str) -> Line:
    results = [trial.result for trial in trials]
    return {
        "task": task,
        "variant": variant,
        "split": split,
        "lr": trials[0].settings.get("train.lr"),
        **{key: spread([result[split][key] for result in results]) for key in MEASURES},
        "curves": [result["curve"] for result in results],
        "runs": [str(trial.folder) for trial in trials],
    }


def _work(trial: Trial) -> Trial:
    from comparison.trial import run_trial

    run_trial(trial.command, trial.settings, trial.file, trial.splits)
    return trial
