"""Whole commands, from the shell's point of view."""

import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path

from ds_latent.common import files
from ds_latent.runs.run_folder import read_lines

LARGE_ROWS = 400_000
PROGRAM = sys.executable, "-m", "ds_latent"


def flags(settings: dict) -> list[str]:
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def write_variants(questions: Path, count: int, file: Path) -> Path:
    """So many problems, no two alike."""
    rows = enumerate(islice(cycle(read_lines(questions)), count))
    variants = (row | {"question": f"{row['question']} ({n})"} for n, row in rows)
    files.write_text(file, files.json_lines(variants))
    return file


def first_step(model: str, questions: Path, scratch: Path) -> dict[str, float]:
    """The seconds from the command until the first step begins, with nothing cached."""
    data, run = write_variants(questions, LARGE_ROWS, scratch / "large.jsonl"), scratch / "large"
    settings = {"model.path": model, "data.train": data, "run.dir": run, "train.steps": 10**6}
    env = os.environ | {"DS_LATENT_CACHE": str(scratch / "cache")}
    command = [*PROGRAM, "sft", *flags(settings | {"eval.max_problems": 1})]
    started = time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as job:
        # Step 0's evaluation is the last thing before the first step.
        while not read_lines(run / "eval.jsonl"):
            if job.poll() is not None:
                sys.exit("the run ended early")
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        job.kill()
    return {"rows": LARGE_ROWS, "seconds": seconds}


def other_commands(scratch: Path, times: int) -> dict[str, float]:
    """Each one's seconds, on `arithmetic` with so many times the problems and steps."""
    task, sft, rl = (scratch / f"{name}-{times}" for name in ("task", "sft", "rl"))
    env, seconds = os.environ | {"DS_LATENT_CACHE": str(scratch / "cache")}, {}

    def run(name: str, *words: object) -> None:
        started = time.perf_counter()
        subprocess.run([*PROGRAM, *map(str, words)], env=env, check=True, capture_output=True)
        seconds[name] = time.perf_counter() - started

    run("task", "task", "arithmetic", task)
    train = write_variants(task / "sft.jsonl", 20_000 * times, task / "train.jsonl")
    test = write_variants(task / "test.jsonl", 500 * times, task / "many.jsonl")
    common = {"data.train": train, "prompt.max_answer_tokens": 6, "eval.max_problems": 16}
    settings = flags(
        common | {"model.path": task / "model", "run.dir": sft, "train.steps": 30 * times}
    )
    run("dry-run", "sft", *settings, "--dry-run")
    run("prepare", "prepare", *settings)
    run("check", "check", *settings)
    run("sft", "sft", *settings, "--train.lr", 3e-3)
    run(
        "rl",
        "rl",
        *flags(common | {"model.path": sft / "model", "run.dir": rl, "train.steps": 5 * times}),
    )
    run("export", "export", rl, task / "exported")
    run("report", "report", rl)
    run("generate", "generate", rl / "model", "+".join("12" * times))
    run("eval", "eval", rl / "model", "--data", test)
    run("probe", "probe", rl / "model", "--data", test)
    return seconds
