"""Run variants and seeds through the real trainer; write a table and learning curves.

    python tools/compare.py screen confirm [--out runs/compare] [--json]

tools/comparison/studies.yaml defines the studies. Stop it at any time: the same command continues.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from comparison.display import MEASURES, Line, plot, spread, table
from comparison.tasks import TASKS, Settings, base_settings, set_up

from ds_latent.common import files
from ds_latent.common.environment import library_defaults
from ds_latent.common.errors import EXIT_INTERRUPTED, UserError

STUDIES = Path(__file__).parent / "comparison/studies.yaml"


@dataclass(frozen=True)
class Study:
    tasks: list[str]
    variants: dict[str, Settings]
    command: str = "rl"
    settings: Settings = field(default_factory=dict)
    seeds: Sequence[int] = (0,)
    lrs: Sequence[float] = ()
    """Each variant takes the one that does best on validation with the first seed."""
    split: str = "test"


@dataclass(frozen=True)
class Trial:
    command: str
    settings: Settings
    folder: Path

    @property
    def file(self) -> Path:
        return self.folder / "result.json"

    @property
    def result(self) -> dict[str, Any]:
        return json.loads(self.file.read_bytes())


@dataclass
class Comparison:
    out: Path
    workers: Executor

    def run(self, study: Study) -> list[Line]:
        for task in study.tasks:
            set_up(self.out, task)
        if study.command == "rl":
            if any(TASKS[task].overthinks for task in study.tasks):
                set_up(self.out, "demo")
                self.finish([self.start("demo")])
            self.finish([self.start(task) for task in study.tasks])
        pairs = list(product(study.tasks, study.variants))
        searches = [
            [self.trial(study, *pair, study.seeds[0], lr) for lr in study.lrs] for pair in pairs
        ]
        self.finish([trial for search in searches for trial in search])
        chosen = []
        for pair, search in zip(pairs, searches, strict=True):
            best = max(search, key=lambda trial: trial.result["val"]["accuracy"], default=None)
            lr = best.settings["train.lr"] if best else None
            chosen.append([self.trial(study, *pair, seed, lr) for seed in study.seeds])
        self.finish([trial for trials in chosen for trial in trials])
        lines = []
        for (task, variant), trials in zip(pairs, chosen, strict=True):
            if study.command == "rl" and variant == next(iter(study.variants)):
                before = _line(task, "before RL", [self.start(task)], study.split)
                lines.append(before | {"lr": None, "seconds": None, "curves": []})
            lines.append(_line(task, variant, trials, study.split))
        return lines

    def start(self, task: str) -> Trial:
        return Trial("sft", base_settings(self.out, task, "sft"), self.out / task / "sft")

    def trial(self, study: Study, task: str, variant: str, seed: int, lr: float | None) -> Trial:
        settings = base_settings(self.out, task, study.command) | study.settings
        settings |= study.variants[variant] | {"run.seed": seed} | ({"train.lr": lr} if lr else {})
        # Named by its settings, so that studies share runs and an edited one reuses none wrongly.
        recipe = json.dumps(settings, sort_keys=True).replace(str(self.out), "")
        name = f"{study.command}-{hashlib.sha256(recipe.encode()).hexdigest()[:10]}"
        return Trial(study.command, settings, self.out / task / name)

    def finish(self, trials: list[Trial]) -> None:
        due = list({trial.folder: trial for trial in trials if not trial.file.exists()}.values())
        for number, trial in enumerate(self.workers.map(_work, due), 1):
            accuracy = f"validation accuracy {trial.result['val']['accuracy']:.1%}"
            print(f"{number}/{len(due)} {trial.folder}: {accuracy}", file=sys.stderr, flush=True)


def _work(trial: Trial) -> Trial:
    from comparison.trial import run_trial

    run_trial(trial.command, trial.settings, trial.file)
    return trial


def _line(task: str, variant: str, trials: list[Trial], split: str) -> Line:
    results = [trial.result for trial in trials]
    return {
        "task": task,
        "variant": variant,
        "split": split,
        "lr": trials[0].settings["train.lr"],
        **{key: spread([result[split][key] for result in results]) for key in MEASURES},
        "curves": [result["curve"] for result in results],
        "runs": [str(trial.folder) for trial in trials],
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="STUDY", help="default: all")
    parser.add_argument("--studies", type=Path, default=STUDIES, help="a file of your own")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, of one thread each")
    parser.add_argument("--json", action="store_true", help="print the tables as data")
    args = parser.parse_args()
    studies = {name: Study(**s) for name, s in yaml.safe_load(args.studies.read_bytes()).items()}
    if unknown := set(args.names) - studies.keys():
        parser.error(f"no study is named {min(unknown)}; there are {', '.join(studies)}")

    os.environ.update(library_defaults() | {"OMP_NUM_THREADS": "1"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workers = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"))
    comparison, results = Comparison(args.out.resolve(), workers), {}
    try:
        for name in args.names or studies:
            results[name] = lines = comparison.run(studies[name])
            text = f"{name}, on {studies[name].split} problems\n\n{table(lines)}\n"
            files.write_text(args.out / f"{name}.md", text)
            plot(lines, args.out / f"{name}.png")
            print(text, file=sys.stderr if args.json else sys.stdout, flush=True)
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command continues.", file=sys.stderr)
        return EXIT_INTERRUPTED
    finally:
        # A run resumes from its last checkpoint, however it ended.
        for worker in multiprocessing.active_children():
            worker.kill()
        workers.shutdown(cancel_futures=True)
    if args.json:
        print(json.dumps(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
