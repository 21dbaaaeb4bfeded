"""One run of the real trainer, in a worker of one thread, and what it reached."""

import json
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from typing import Any

from comparison.ideas import IDEAS
from comparison.tasks import Settings
from ds_latent.common import files
from ds_latent.common.averages import mean
from ds_latent.config.loading import load_config
from ds_latent.config.schema import Command
from ds_latent.data.problems import read_problems
from ds_latent.distributed.launchers import Placement
from ds_latent.distributed.signals import StopRequest
from ds_latent.distributed.world import World
from ds_latent.evaluation.rows import summarise
from ds_latent.evaluation.suite import Suite
from ds_latent.rewards.grading import Grader
from ds_latent.runs.console import Console
from ds_latent.runs.run_folder import RunFolder, read_lines
from ds_latent.trainer.inputs import read_inputs
from ds_latent.trainer.loop import Loop
from ds_latent.trainer.run import Run


def run_trial(command: Command, settings: Settings, result: Path) -> None:
    ours = {key: value for key, value in settings.items() if key not in IDEAS}
    config = load_config(command, None, ours | {"run.dir": result.parent})
    with ExitStack() as stack:
        for key in settings.keys() & IDEAS.keys():
            stack.enter_context(IDEAS[key](settings[key]))
        run = Run(_world(), read_inputs(command, config), Console(speaks=False))
        Loop(stack.enter_context(closing(run)), StopRequest(None)).train()
    files.write_text(result, json.dumps(_measure(run.folder, config.data.train.parent)))


@cache
def _world() -> World:
    return World(Placement("compare", rank=0, size=1, local_rank=0), start_seconds=120)


def _measure(run: RunFolder, data: Path) -> dict[str, Any]:
    sets = {split: read_problems(data / f"{split}.jsonl") for split in ("val", "test")}
    rows, steps = Suite(sets, Grader()).answer(run.model), read_lines(run.metrics)
    result: dict[str, Any] = {}
    for split, problems in sets.items():
        own = [row for row in rows if row["set"] == split]
        result[split] = summary = summarise(own)
        summary["positions"] = summary["n_latents"] + summary["n_tokens"]
        summary["seconds"] = sum(line["perf/seconds"] for line in steps)
        # A true equation can still be beside the point.
        summary["worked_steps"] = mean(
            row["thoughts"][place : place + 1] == [step]
            for row, problem in zip(own, problems, strict=True)
            for place, step in enumerate(problem.steps if row["thoughts"] is not None else ())
        )
    curve = [(line["step"], line["accuracy"]) for line in read_lines(run.evaluations)]
    return result | {"curve": curve}
