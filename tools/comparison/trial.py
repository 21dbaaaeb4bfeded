"""One run of the real trainer, in a worker of one thread, and what it reached."""

import io
import json
import shutil
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from comparison.tasks import Settings
from ds_latent import LatentReasoner, train
from ds_latent.common import files
from ds_latent.data.problems import read_problems
from ds_latent.evaluation.probe import Probe
from ds_latent.evaluation.rows import summarise
from ds_latent.parts import Callback, State
from ds_latent.rewards.grading import Grader
from ds_latent.runs.run_folder import RunFolder, read_lines


class ProcessorClock(Callback):
    """The processor time of each step, which other work on the machine does not count into."""

    def __init__(self) -> None:
        self.steps: list[float] = []

    def on_step(self, state: State, metrics: dict[str, Any]) -> None:
        self.steps.append(time.process_time() - self.since)
        self.restart()

    def restart(self, *_: object) -> None:
        self.since = time.process_time()

    on_start = on_evaluation = on_save = restart

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]


class StopAt(Callback):
    """Ends a run on the way to its target, whose schedule it keeps."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step(self, state: State, metrics: dict[str, Any]) -> None:
        if state.step >= self.step:
            state.stop(f"reaching step {self.step}")

    def on_start(self, state: State) -> None:
        self.on_step(state, {})


def run_trial(command: str, settings: Settings, result: Path, splits: tuple[str, ...]) -> None:
    """Trains if it must, and adds the splits that `result` lacks."""
    run = RunFolder(result.parent)
    if not result.exists():
        clock = ProcessorClock()
        # The run's own log has its lines.
        with redirect_stdout(io.StringIO()):
            train(command, settings | {"run.dir": run.path}, callbacks=[clock])
        curve = [(line["step"], line["accuracy"]) for line in read_lines(run.evaluations)]
        files.write_text(result, json.dumps({"step_seconds": clock.steps, "curve": curve}))
        # Those of a pretrained model would fill the disk.
        for unneeded in ("checkpoints", *["model"] * (not splits)):
            shutil.rmtree(run.path / unneeded)
    found = json.loads(result.read_bytes())
    for split in set(splits) - found.keys():
        problems = Path(settings["data.train"]).with_name(f"{split}.jsonl")
        found[split] = _measure(run.model, problems) | {"seconds": sum(found["step_seconds"])}
        files.write_text(result, json.dumps(found))


def _measure(model: Path, problems: Path) -> dict[str, Any]:
    probe = Probe(LatentReasoner.from_pretrained(model), read_problems(problems), Grader(), seed=0)
    summary = summarise(probe.rows)
    return summary | {
        "follows_latents": probe.transplant()["latents"],
        "positions": summary["n_latents"] + summary["n_tokens"],
    }
