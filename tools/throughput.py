"""What the other commands cost: SFT, evaluation, and the start on a large data set.

    python tools/throughput.py MODEL_FOLDER gsm8k_train.jsonl gsm8k_test.jsonl

MODEL_FOLDER is a trained model, since evaluation depends on how long its answers are. Prints one
JSON line.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from ds_latent.common import files
from ds_latent.common.environment import library_defaults
from ds_latent.data.problems import read_problems
from ds_latent.runs.run_folder import read_lines

BATCH, SFT_STEPS, LARGE_ROWS = 32, 3, 400_000


def sft(model: Path, data: Path, run: Path, steps: int) -> tuple[float, list[float]]:
    """The seconds until the first step began, and those of each step."""
    settings = {"model.path": model, "data.train": data, "run.dir": run, "train.steps": 10**6}
    settings |= {"train.batch_size": BATCH, "eval.max_problems": 1}
    words = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    env = os.environ | {"DS_LATENT_CACHE": str(run.parent / "cache")}
    started, first = time.perf_counter(), 0.0
    command = [sys.executable, "-m", "ds_latent", "sft", *words]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as job:
        while not first or len(read_lines(run / "metrics.jsonl")) < steps:
            if job.poll() is not None:
                sys.exit("the run ended early")
            # Step 0's evaluation is the last thing before the first step.
            if not first and read_lines(run / "eval.jsonl"):
                first = time.perf_counter() - started
            time.sleep(0.05)
        job.kill()
    return first, [line["perf/seconds"] for line in read_lines(run / "metrics.jsonl")]


def evaluation(model: Path, data: Path, singly: int) -> dict[str, float]:
    from ds_latent import LatentReasoner

    reasoner = LatentReasoner.from_pretrained(model)
    questions = [problem.question for problem in read_problems(data)]
    started = time.perf_counter()
    reasoner.generate(questions)
    batched = time.perf_counter() - started
    for question in questions[:singly]:
        reasoner.generate(question)
    single = (time.perf_counter() - started - batched) / len(questions[:singly])
    return {
        "eval_problems": len(questions),
        "eval_seconds": batched,
        "eval_speedup": single * len(questions) / batched,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("model", "train", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--singly", type=int, default=50, help="problems to answer one at a time")
    args = parser.parse_args()
    os.environ.update(library_defaults())

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _, seconds = sft(args.model, args.train, folder / "sft", 1 + SFT_STEPS)
        report = {"sft_examples_per_second": BATCH / median(seconds[1:])}
        rows = islice(cycle(read_lines(args.train)), LARGE_ROWS)
        files.write_text(folder / "large.jsonl", files.json_lines(rows))
        for state in ("cold", "cached"):
            waited, _ = sft(args.model, folder / "large.jsonl", folder / state, 0)
            report[f"first_step_seconds_{state}"] = waited
    report |= evaluation(args.model, args.test, args.singly)
    print(json.dumps({key: round(value, 2) for key, value in report.items()}))


if __name__ == "__main__":
    main()
