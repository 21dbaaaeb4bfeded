"""Run variants and seeds through the real trainer; write a table and learning curves.

    python tools/compare.py screen confirm [--out runs/compare] [--json]

tools/comparison/studies.yaml defines the studies. Stop it at any time: the same command continues.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import yaml
from comparison.display import Line, plot, table
from comparison.runner import Runner, Trial, best_of, command_line, line_of, running
from comparison.tasks import TASKS, Settings, base_settings, set_up

from ds_latent.common import files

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


@dataclass
class Comparison:
    runner: Runner

    def run(self, study: Study) -> list[Line]:
        for task in study.tasks:
            set_up(self.runner.out, task)
        if study.command == "rl":
            if any(TASKS[task].overthinks for task in study.tasks):
                set_up(self.runner.out, "demo")
                self.runner.finish([self.start("demo")])
            self.runner.finish([self.start(task) for task in study.tasks])
        pairs = list(product(study.tasks, study.variants))
        searches = [
            [self.trial(study, *pair, study.seeds[0], lr) for lr in study.lrs] for pair in pairs
        ]
        self.runner.finish([trial for search in searches for trial in search])
        chosen = []
        for pair, search in zip(pairs, searches, strict=True):
            lr = best_of(search).settings["train.lr"] if search else None
            chosen.append([self.trial(study, *pair, seed, lr) for seed in study.seeds])
        self.runner.finish([trial for trials in chosen for trial in trials])
        lines = []
        for (task, variant), trials in zip(pairs, chosen, strict=True):
            if study.command == "rl" and variant == next(iter(study.variants)):
                before = line_of(task, "before RL", [self.start(task)], study.split)
                lines.append(before | {"lr": None, "seconds": None, "curves": []})
            lines.append(line_of(task, variant, trials, study.split))
        return lines

    def start(self, task: str) -> Trial:
        return Trial(
            "sft", base_settings(self.runner.out, task, "sft"), self.runner.out / task / "sft"
        )

    def trial(self, study: Study, task: str, variant: str, seed: int, lr: float | None) -> Trial:
        settings = base_settings(self.runner.out, task, study.command) | study.settings
        settings |= study.variants[variant] | {"run.seed": seed} | ({"train.lr": lr} if lr else {})
        return self.runner.trial(task, study.command, settings)


def main() -> None:
    parser = command_line(__doc__, "runs/compare")
    parser.add_argument("names", nargs="*", metavar="STUDY", help="default: all")
    parser.add_argument("--studies", type=Path, default=STUDIES, help="a file of your own")
    args = parser.parse_args()
    studies = {name: Study(**s) for name, s in yaml.safe_load(args.studies.read_bytes()).items()}
    if unknown := set(args.names) - studies.keys():
        parser.error(f"no study is named {min(unknown)}; there are {', '.join(studies)}")
    results = {}
    with running(args) as runner:
        for name in args.names or studies:
            results[name] = lines = Comparison(runner).run(studies[name])
            text = f"{name}, on {studies[name].split} problems\n\n{table(lines)}\n"
            files.write_text(args.out / f"{name}.md", text)
            plot(lines, args.out / f"{name}.png")
            print(text, file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
