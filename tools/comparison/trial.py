"""One run of the real trainer, in a worker of one thread, and what it reached."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from comparison.tasks import Settings
from ds_latent import LatentReasoner, evaluate, train
from ds_latent.common import files
from ds_latent.data.problems import read_problems
from ds_latent.evaluation.probe import Probe
from ds_latent.rewards.grading import Grader
from ds_latent.runs.run_folder import RunFolder, read_lines


def run_trial(command: str, settings: Settings, result: Path) -> None:
    # The run's own log has its lines.
    with redirect_stdout(io.StringIO()):
        run = train(command, settings | {"run.dir": result.parent}).run
    data = Path(settings["data.train"]).parent
    files.write_text(result, json.dumps(_measure(RunFolder(run), data)))


def _measure(run: RunFolder, data: Path) -> dict[str, Any]:
    scores = evaluate(run.model, {split: data / f"{split}.jsonl" for split in ("val", "test")})
    seconds = sum(line["perf/seconds"] for line in read_lines(run.metrics))
    reasoner = LatentReasoner.from_pretrained(run.model)
    for split, summary in scores["sets"].items():
        probe = Probe(reasoner, read_problems(data / f"{split}.jsonl"), Grader(), seed=0)
        summary["follows_latents"] = probe.transplant()["latents"]
        summary["positions"] = summary["n_latents"] + summary["n_tokens"]
        summary["seconds"] = seconds
    curve = [(line["step"], line["accuracy"]) for line in read_lines(run.evaluations)]
    return scores["sets"] | {"curve": curve}
