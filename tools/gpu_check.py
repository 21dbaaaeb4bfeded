"""Does ds-latent work on this GPU, and how fast? One table, with no network.

    python tools/gpu_check.py [--out runs/gpu-check]

Every check has a time limit, so that all end within eight minutes, and none ends another. Without a
GPU the same checks run on the processor, on a narrow model.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from speed.commands import flags

from ds_latent.common import files
from ds_latent.common.tables import markdown_table
from ds_latent.runs.run_folder import RunFolder, read_lines

ROOT = Path(__file__).parents[1]
# In seconds. The first checks share the GPU, and each benchmark has it to itself.
FIRST_LIMIT, BENCHMARK_LIMITS = 120, {"rl": 170, "sft-default": 90, "sft-coconut": 90}
PROCESSOR_PATIENCE = 3
LEARNING_STEPS, LEAST_ACCURACY, MOST_ROUNDING = 500, 0.5, 0.05
DEVICE = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
WRITE_MODEL = """
import sys
sys.path.insert(0, sys.argv[1])
from speed.random_inputs import write_random_model
write_random_model(*sys.argv[2:])
"""

Verdict = tuple[str, str]
"""Passed, failed or skipped, and what was found."""


class Check:
    """Runs Python processes within one time limit, and keeps their output in a log."""

    def __init__(self, log: Path, seconds: float) -> None:
        self.log, self.deadline = log, time.monotonic() + seconds
        log.write_text("")

    def python(self, *words: object, may_fail: bool = False) -> str:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
        with self.log.open("a") as errors, tempfile.TemporaryFile("w+") as output:
            command = [sys.executable, *map(str, words)]
            job = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=output, stderr=errors, process_group=0
            )
            try:
                status = job.wait(self.deadline - time.monotonic())
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
                output.seek(0)
                errors.write(printed := output.read())
        if status and not may_fail:
            raise RuntimeError(self.log.read_text().strip().rpartition("\n")[2])
        return printed


def cuda_tests(workers: int, check: Check) -> Verdict:
    words = "-m", "pytest", "-q", "-n", workers, "-p", "no:cacheprovider", "tests/e2e/test_cuda.py"
    summary = check.python(*words, may_fail=True).strip().rpartition("\n")[2].partition(" in ")[0]
    if re.fullmatch(r"\d+ skipped", summary):
        return "skipped", summary
    return _verdict("passed" in summary and not re.search("failed|error", summary), summary)


def train(check: Check, folder: Path, precision: str, steps: int) -> RunFolder:
    """The default method on `arithmetic`."""
    task, run = folder / f"task-{precision}-{steps}", folder / f"run-{precision}-{steps}"
    check.python("-m", "ds_latent", "task", "arithmetic", task, "--length", 3)
    settings = {"model.path": task / "model", "data.train": task / "sft.jsonl", "run.dir": run}
    settings |= {"data.val": task / "val.jsonl", "train.steps": steps, "eval.every": steps}
    settings |= {"train.batch_size": 64, "train.lr": 3e-3, "train.warmup_steps": 20}
    settings |= {"engine.precision": precision, "latent.max_thoughts": 3}
    check.python("-m", "ds_latent", "sft", *flags(settings), "--prompt.max_answer_tokens", 4)
    return RunFolder(run)


def precisions(folder: Path, check: Check) -> Verdict:
    exact, rounded = (read_lines(train(check, folder, p, 3).metrics) for p in ("fp32", "bf16"))
    pairs = zip(exact, rounded, strict=True)
    gap = max(abs(b[key] / a[key] - 1) for a, b in pairs for key in ("loss", "grad_norm"))
    return _verdict(gap < MOST_ROUNDING, f"losses and gradient norms within {gap:.2%}")


def learning(folder: Path, check: Check) -> Verdict:
    first, last = read_lines(train(check, folder, "auto", LEARNING_STEPS).evaluations)
    found = f"accuracy from {first['accuracy']:.1%} to {last['accuracy']:.1%}"
    return _verdict(last["accuracy"] > LEAST_ACCURACY, f"{found} in {LEARNING_STEPS} steps")


def benchmark(job: str, words: list[object], check: Check) -> Verdict:
    report = json.loads(check.python("tools/benchmark.py", *words, "--only", job, "--json"))
    own = report.get(job.replace("-", "_"), report)
    seconds = own["default" if job == "rl" else "ours"]["seconds"]
    gains = (f"{key} {gain:.1f}" for key, gain in own.items() if key.startswith("speedup") and gain)
    return "passed", f"{seconds:.3f} s a step in fp32; {', '.join(gains)}"


def random_model(name: str, folder: Path, check: Check) -> Verdict:
    check.python("-c", WRITE_MODEL, ROOT / "tools", name, folder)
    return "passed", name


def _verdict(holds: bool, found: str) -> Verdict:
    return "passed" if holds else "FAILED", found


def attempt(out: Path, name: str, action: Callable[[Check], Verdict], seconds: float) -> dict:
    started = time.monotonic()
    try:
        result, found = action(Check(out / f"{name.replace(' ', '-')}.log", seconds))
    except subprocess.TimeoutExpired:
        result, found = "FAILED", f"not done in {seconds:.0f} s"
    except Exception as error:  # The other checks must go on.
        result, found = "FAILED", f"{error!s:.200}"
    spent = f"{time.monotonic() - started:.0f}"
    print(f"{name}: {result}", file=sys.stderr, flush=True)
    return {"check": name, "result": result, "found": found, "seconds": spent}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--out", type=Path, default=Path("runs/gpu-check"), help="for the table and logs"
    )
    (out := parser.parse_args().out).mkdir(parents=True, exist_ok=True)
    gpu = subprocess.run(
        [sys.executable, "-c", DEVICE], capture_output=True, text=True
    ).stdout.strip()
    patience = 1 if gpu else PROCESSOR_PATIENCE
    sizes = ["--prompts", 16, "--batch", 32] if gpu else []
    name = "random-1b" if gpu else "random-narrow"
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4 if gpu else 1) as pool:
        # A check that is killed cannot clean up after itself.
        os.environ["TMPDIR"], folder = scratch, Path(scratch)
        first = {
            "CUDA tests": partial(cuda_tests, 6 if gpu else 0),
            "bf16 against fp32": partial(precisions, folder),
            "learning": partial(learning, folder),
            "random model": partial(random_model, name, folder / name),
        }
        rows = list(
            pool.map(lambda pair: attempt(out, *pair, patience * FIRST_LIMIT), first.items())
        )
        words = [folder / name, "random", "--repeat", 2, *sizes]
        for job, seconds in BENCHMARK_LIMITS.items():
            rows.append(attempt(out, job, partial(benchmark, job, words), patience * seconds))
    heading = f"On {gpu or 'the processor, as there is no GPU'}:"
    table = f"{heading}\n\n{markdown_table(rows)}\n"
    files.write_text(out / "table.md", table)
    print(f"{table}\nThe table and each check's log are in {out}")
    sys.exit(any(row["result"] == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
