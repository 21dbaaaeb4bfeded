"""Every preset on the same data, model and processor time; one table and one plot.

    python tools/league.py [arithmetic polynomial words] [--methods NAME ...] [--out runs/league]

A short run times each method, and that sets its number of steps. Each tries the same learning
rates, and the best on validation problems is reported on test problems. Only the best four go on to
`words`, beside text. Stop it at any time: the same command continues.
"""

import json
import sys
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from comparison.display import Line, plot_bars, table
from comparison.runner import Runner, Trial, best_of, command_line, line_of, running
from comparison.tasks import Settings

from ds_latent.common import files
from ds_latent.config.loading import flat_settings
from ds_latent.config.presets import PRESETS
from ds_latent.runs.run_folder import RunFolder, read_lines
from ds_latent.tasks.catalog import make_task, write_task

MEASURES = "accuracy", "follows_latents", "positions", "seconds"
TEXT, FINALISTS, SEEDS = "cot", 4, (0, 1, 2)
# Their thoughts do not stand for steps, and keep their published number.
OWN_COUNT = "codi", "codi-sim-cot", "pccot", "pause"
WITHOUT_THOUGHTS = "no-cot", TEXT, "codi-no-latents"
_TIMED_STEPS, _SLOW_STEPS = 30, 3


@dataclass(frozen=True)
class Arena:
    options: dict[str, int]
    """Of `ds-latent task`."""
    longest_chain: int
    seconds: float
    """Of one core, for each run."""
    lrs: tuple[float, ...]
    leaders: int
    """So many methods get three seeds."""
    settings: Settings
    search_steps: int | None = None
    """Where whole runs cost too much, runs of so many steps try the rates. The lowest loss on
    their last third wins, whose problems the model had not seen."""


ARENAS = {
    "arithmetic": Arena({}, 5, 90, (1e-3, 3e-3), 3, {"train.batch_size": 64}),
    "polynomial": Arena(
        {"length": 4, "modulus": 23},
        4,
        70,
        (1e-3, 3e-3),
        3,
        {"train.batch_size": 128, "latent.per_thought": 1},
    ),
    "words": Arena(
        {},
        4,
        900,
        (2e-4, 5e-4),
        1,
        {
            "model.path": "distilbert/distilgpt2",
            "train.batch_size": 16,
            "engine.precision": "auto",
            "sft.stretch": True,
        },
        search_steps=54,
    ),
}


@dataclass(frozen=True)
class League:
    runner: Runner
    arenas: dict[str, Arena]

    def play(self, task: str, methods: list[str]) -> list[Line]:
        """From the best to the worst."""
        chosen = self.search(task, methods)
        ranked = sorted(methods, key=lambda method: _merit(chosen[method]), reverse=True)
        trials = {}
        for place, method in enumerate(ranked):
            seeds = SEEDS if place < self.arenas[task].leaders else SEEDS[:1]
            seeded = (chosen[method].settings | {"run.seed": seed} for seed in seeds)
            trials[method] = [self.runner.trial(task, "sft", settings) for settings in seeded]
        self.runner.finish([trial for own in trials.values() for trial in own])
        return [line_of(task, method, own, "test") for method, own in trials.items()]

    def finalists(self) -> list[str]:
        """Text, and the methods with thoughts that did best on the two small tasks together."""
        thinkers = [method for method in PRESETS if method not in (*WITHOUT_THOUGHTS, "pause")]
        small = [self.search(task, thinkers) for task in ("arithmetic", "polynomial")]

        def merit(method: str) -> list[float]:
            return list(map(fmean, zip(*(_merit(chosen[method]) for chosen in small), strict=True)))

        return [TEXT, *sorted(thinkers, key=merit, reverse=True)[:FINALISTS]]

    def search(self, task: str, methods: list[str]) -> dict[str, Trial]:
        """Each method's run at its best learning rate."""
        arena, data = self.arenas[task], self.runner.out / task / "data"
        if not data.exists():
            write_task(make_task(task, 0, arena.options), data)
        # The stages share any run evenly, so a short one has the long one's mix of costs.
        changes: list[Settings] = [{"train.steps": _SLOW_STEPS + _TIMED_STEPS}]
        if arena.search_steps:
            changes = [{"train.steps": arena.search_steps, "train.lr": lr} for lr in arena.lrs]
        briefs = {
            method: [
                self.runner.trial(task, "sft", self.settings(task, method) | change, splits=())
                for change in changes
            ]
            for method in methods
        }
        self.runner.finish([trial for own in briefs.values() for trial in own])
        searches = {}
        for method, own in briefs.items():
            cost = fmean(t for trial in own for t in trial.result["step_seconds"][_SLOW_STEPS:])
            steps = max(1, round(arena.seconds / cost))
            timed = self.settings(task, method) | {"train.steps": steps, "eval.every": steps}
            lrs = [min(own, key=_late_loss).settings["train.lr"]] if own[1:] else arena.lrs
            searches[method] = [
                self.runner.trial(task, "sft", timed | {"train.lr": lr}, splits=("val",))
                for lr in lrs
            ]
        self.runner.finish([trial for search in searches.values() for trial in search])
        return {method: best_of(search) for method, search in searches.items()}

    def settings(self, task: str, method: str) -> Settings:
        arena, data = self.arenas[task], self.runner.out / task / "data"
        settings: dict[str, Any] = {
            "sft.method": method,
            "model.path": f"{data}/model",
            "data.train": f"{data}/sft.jsonl",
            "data.val": f"{data}/val.jsonl",
            "run.seed": SEEDS[0],
            "train.warmup_steps": 20,
            "eval.max_problems": 1,
            "prompt.max_answer_tokens": 8 * arena.longest_chain + 4,
            "prompt.max_explanation_tokens": 10,
            "engine.precision": "fp32",
            "engine.token_budget": 16384,
        }
        if method not in (*OWN_COUNT, *WITHOUT_THOUGHTS):
            settings["latent.max_thoughts"] = arena.longest_chain
        if flat_settings(PRESETS[method]).get("sft.explainer_weight") != 0:
            settings["model.explainer_layers"] = 1
        if (task, method) == ("polynomial", "forced-codes"):
            settings["parts.latent"] = {"name": "ds_latent.parts:CodeHead", "numbered": True}
        return settings | arena.settings


def _late_loss(trial: Trial) -> float:
    losses = [line["loss"] for line in read_lines(RunFolder(trial.folder).metrics)]
    return fmean(losses[2 * len(losses) // 3 :])


def _merit(trial: Trial) -> tuple[float, float]:
    on_validation = trial.result["val"]
    return on_validation["accuracy"], on_validation["follows_latents"] or 0


def main() -> None:
    parser = command_line(__doc__, "runs/league")
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"default: {', '.join(ARENAS)}")
    parser.add_argument("--methods", nargs="+", choices=list(PRESETS), metavar="NAME")
    parser.add_argument("--seconds", type=float, help="for each run, in place of the task's own")
    parser.add_argument("--lrs", type=float, nargs="+", metavar="LR", help="likewise")
    parser.add_argument("--leaders", type=int, help="how many methods get three seeds")
    args = parser.parse_args()
    if unknown := set(args.tasks) - ARENAS.keys():
        parser.error(f"no task is named {min(unknown)}; there are {', '.join(ARENAS)}")
    given = {
        key: value
        for key in ("seconds", "lrs", "leaders")
        if (value := getattr(args, key)) is not None
    }
    tasks, record = args.tasks or list(ARENAS), args.out / "league.json"
    # The table keeps what earlier commands played of the other tasks.
    played = json.loads(record.read_bytes()) if record.exists() else {}
    with running(args) as runner:
        league = League(runner, ARENAS | {task: replace(ARENAS[task], **given) for task in tasks})
        for task in tasks:
            methods = args.methods or (league.finalists() if task == "words" else list(PRESETS))
            played[task] = league.play(task, methods)
            lines = [line for name in ARENAS for line in played.get(name, ())]
            files.write_text(record, json.dumps(played))
            files.write_text(args.out / "league.md", table(lines, MEASURES) + "\n")
            plot_bars(lines, MEASURES, args.out / "league.png")
    print(table(lines, MEASURES), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(lines))


if __name__ == "__main__":
    main()
