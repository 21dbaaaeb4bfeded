"""Every job beside its peer, on one workload in one run.

    python tools/benchmark.py openai-community/gpt2 gsm8k_train.jsonl --test gsm8k_test.jsonl --json
    python tools/benchmark.py random-1b random --prompts 16 --only rl sft-default
    python tools/benchmark.py random-narrow random --only launches --baseline OTHER_CHECKOUT

Each measurement has a process of its own, and both sides get the same allocator settings.
`random-1b` has Llama-3.2-1B's shape and random weights, `random-narrow` has its layers at a width
of 32, and `random` are problems of random words.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from speed.commands import first_step, other_commands
from speed.random_inputs import MODELS, write_random_model, write_random_problems

from ds_latent.common.environment import library_defaults
from ds_latent.config.presets import DEFAULT_PRESET

TOOLS = Path(__file__).parent
SCORE = ["--rl.latent_gradient", "score"]
FP32, BF16 = (["--engine.precision", name] for name in ("fp32", "bf16"))
SFT = {"default": DEFAULT_PRESET} | {name: name for name in ("coconut", "codi", "pccot", "cot")}
JOBS = ["rl", *(f"sft-{name}" for name in SFT), "eval", "generate"]
EXTRAS = [
    "launches",
    "profile",
    "scale",
    "ranks",
    "skew",
    "memory",
    "planning",
    "start",
    "commands",
]
EVALUATED, ASKED_SINGLY, TURNS = 1319, 8, 3
# What a run has glibc do by itself.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**62), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# The yardstick's file stays as it is; a larger batch is set from outside.
YARDSTICK = """
import json, sys, torch, plain_step as p
times = int(sys.argv.pop(1)) // p.PROMPTS
for name in ("PROMPTS", "UPDATES", "ROWS", "THOUGHTS"):
    setattr(p, name, times * getattr(p, name))
p.main()
print(json.dumps({"gpu_mib": torch.cuda.max_memory_allocated() // 2**20}))
"""
MACHINE = """
import json, torch
from ds_latent.distributed.zero import has_fast_bf16
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
threads = f"{torch.get_num_threads()} threads"
name = torch.cuda.get_device_name() if device.type == "cuda" else threads
print(json.dumps({"device": device.type, "name": name, "bf16": has_fast_bf16(device)}))
"""

Report = dict[str, Any]


def measure(*words: object, env: dict[str, str] | None = None) -> Report:
    """The JSON lines that a Python process prints, merged."""
    command = [sys.executable, *map(str, words)]
    env = ALLOCATOR | library_defaults() | (env or {})
    done = subprocess.run(command, cwd=TOOLS, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    found = (json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"'))
    report = {key: value for line in found for key, value in line.items()}
    # At once, so that a benchmark that is cut short loses no figure.
    print(f"  {json.dumps(report)}", file=sys.stderr, flush=True)
    return report


@dataclass
class Benchmark:
    model: str
    questions: Path
    test: Path
    prompts: int
    batch: int
    repeat: int
    scratch: Path
    baseline: Path | None = None
    checkout: Path | None = None
    """Whose ds_latent to measure, if not the installed one."""

    def run(self, job: str) -> Report:
        kind, _, method = job.partition("-")
        found = self.sft(SFT[method]) if method else getattr(self, kind)()
        return found if job == "rl" else {job.replace("-", "_"): found}

    def step(
        self,
        module: str,
        prompts: int,
        *options: object,
        ranks: int = 1,
        threads: int | None = None,
    ) -> Report:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks > 1 else []
        env = {"OMP_NUM_THREADS": threads, "PYTHONPATH": self.checkout}
        words = self.model, self.questions, "--prompts", prompts, "--repeat", self.repeat, *options
        given = {name: str(value) for name, value in env.items() if value}
        return measure(*launcher, "-m", f"speed.{module}", *words, env=given)

    def product(self, *options: object, **layout: int) -> Report:
        return self.step("rl_step", self.prompts, *options, **layout)

    def sft(self, method: str) -> Report:
        peer = self.step("plain_sft", self.batch, "--method", method)
        ours = partial(self.step, "sft_step", self.batch, "--method", method)
        report = beside(peer, ours(*FP32))
        if peer["device"] == "cuda":
            report["speedup_bf16"] = peer["seconds"] / ours(*BF16)["seconds"]
        return report

    def eval(self) -> Report:
        side = partial(replace(self, questions=self.test).step, "answering", EVALUATED)
        return beside(side("--peer"), side())

    def generate(self) -> Report:
        side = partial(
            replace(self, questions=self.test).step, "answering", ASKED_SINGLY, "--singly"
        )
        return beside(side("--peer"), side())

    def launches(self) -> Report:
        """Short steps, in turns with the baseline if there is one."""
        jobs = {
            "rl": ("rl_step", self.prompts, *FP32),
            "sft_default": ("sft_step", self.batch, "--method", DEFAULT_PRESET, *FP32),
            "sft_coconut": ("sft_step", self.batch, "--method", "coconut", *FP32),
            "generate": ("answering", ASKED_SINGLY, "--singly"),
        }
        sides = [replace(self, checkout=own) for own in dict.fromkeys([self.baseline, None])]
        report = {}
        for name, words in jobs.items():
            turns = [[side.step(*words, threads=1) for side in sides] for _ in range(TURNS)]
            *before, ours = (
                {
                    key: median(r[key] for r in own)
                    for key in ("seconds", "operators")
                    if key in own[0]
                }
                for own in zip(*turns, strict=True)
            )
            report[name] = beside(*before, ours) if before else ours
        return report

    def planning(self) -> Report:
        return measure("-m", "speed.planning")

    def start(self) -> Report:
        return first_step(self.model, self.questions, self.scratch)

    def commands(self) -> Report:
        return {"small": other_commands(self.scratch, 1), "large": other_commands(self.scratch, 10)}

    def rl(self) -> Report:
        machine = measure("-c", MACHINE)
        options = "--device", machine["device"], "--repeat", self.repeat
        plain = measure("-c", YARDSTICK, self.prompts, self.model, self.questions, *options)
        steps = {"score": self.product(*SCORE, *FP32), "default": self.product(*FP32)}
        if machine["bf16"]:
            steps["bf16"] = self.product(*SCORE, *BF16)
        gains = {k: plain["plain_seconds"]["total"] / step["seconds"] for k, step in steps.items()}
        plain_memory = plain["gpu_mib"] or plain["peak_rss_mib"]
        return {
            "machine": machine,
            "speedup": gains["score"],
            "speedup_default": gains["default"],
            "speedup_bf16": gains.get("bf16"),
            "floor_ratio": steps["score"]["seconds"] / plain["floor_seconds"],
            "memory_ratio": steps["score"]["peak_memory_mib"] / plain_memory,
            "yardstick": plain["plain_seconds"] | {"peak_memory_mib": plain_memory},
            "floor_seconds": plain["floor_seconds"],
            **steps,
        }

    def profile(self) -> Report:
        """Where a step's time goes, by kind of kernel."""
        return {
            "score": self.product(*SCORE, *FP32, "--profile"),
            "default": self.product(*FP32, "--profile"),
        }

    def scale(self) -> Report:
        """Ten times the prompts: in ten times the updates, and in two updates on small budgets."""
        more = *SCORE, *FP32, "--prompts", 10 * self.prompts
        budgets = "--engine.token_budget", 300, "--engine.decode_token_budget", 2048
        small, large = self.product(*SCORE, *FP32), self.product(*more)
        bounded = self.product(*more, *budgets, "--rl.updates_per_step", 2)
        return {
            name: {key: step[key] / small[key] for key in ("seconds", "peak_memory_mib")}
            for name, step in (("default_budgets", large), ("small_budgets", bounded))
        }

    def ranks(self) -> Report:
        """Two ranks' throughput over twice one rank's, on 16 prompts and a thread each."""
        report = {}
        for updates in (1, 8):
            options = *SCORE, *FP32, "--prompts", 16, "--rl.updates_per_step", updates
            one, two = (self.product(*options, ranks=n, threads=1) for n in (1, 2))
            efficiency = one["seconds"] / two["seconds"] / 2
            report[f"updates_{updates}"] = {"efficiency": efficiency, "one": one, "two": two}
        return report

    def skew(self) -> Report:
        """The busiest of two ranks' load over the mean."""
        options = *SCORE, *FP32, "--skewed", "--rl.updates_per_step", 1, "--rl.balance"
        return {
            f"balance_{state}": self.product(*options, state, ranks=2, threads=1)["imbalance"]
            for state in ("on", "off")
        }

    def memory(self) -> Report:
        """The larger of two ranks' peaks, by ZeRO stage."""
        stages = {f"stage_{n}": ["--engine.zero_stage", n] for n in range(4)}
        return {
            name: self.product(*SCORE, *FP32, *options, ranks=2, threads=1)["peak_memory_mib"]
            for name, options in stages.items()
        }


def beside(peer: Report, ours: Report) -> Report:
    return {"speedup": peer["seconds"] / ours["seconds"], "peer": peer, "ours": ours}


def show(report: Report, indent: str = "") -> None:
    for key, value in report.items():
        if isinstance(value, dict):
            print(f"{indent}{key}")
            show(value, indent + "  ")
        else:
            print(f"{indent}{key}: {round(value, 3) if isinstance(value, float) else value}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("questions", help="the GSM8K training set, as JSON Lines")
    add = parser.add_argument
    add("--test", type=Path, help="the problems for eval and generate; default: QUESTIONS")
    add("--json", action="store_true", help="print one object")
    add(
        "--prompts", type=int, default=4, choices=range(4, 65, 4), metavar="N", help="in an RL step"
    )
    add("--batch", type=int, default=16, metavar="N", help="problems in an SFT step")
    add("--repeat", type=int, default=3, help="timed steps, after one warm-up")
    add("--only", nargs="+", choices=JOBS + EXTRAS, default=JOBS, help=f"default: up to {JOBS[-1]}")
    add("--baseline", type=Path, help="another checkout, for `launches` to compare with")
    args = parser.parse_args()
    if min(args.batch, args.repeat) < 1:
        parser.error("--batch and --repeat should be 1 or more")
    if args.baseline and not (args.baseline / "ds_latent").is_dir():
        parser.error(f"{args.baseline} is no checkout of ds-latent")

    with tempfile.TemporaryDirectory() as folder:
        model, questions, scratch = args.model, Path(args.questions).resolve(), Path(folder)
        if model in MODELS:
            # Libraries greet on standard output.
            with redirect_stdout(sys.stderr):
                write_random_model(args.model, Path(model := f"{scratch}/model"))
        elif Path(model).exists():
            model = str(Path(model).resolve())
        if args.questions == "random":
            write_random_problems(questions := scratch / "questions.jsonl")
        test, baseline = (
            (args.test or questions).resolve(),
            args.baseline and args.baseline.resolve(),
        )
        if missing := [file for file in (questions, test) if not file.is_file()]:
            parser.error(f"there is no file {missing[0]}")
        sizes = args.prompts, args.batch, args.repeat
        benchmark = Benchmark(model, questions, test, *sizes, scratch, baseline)
        report = {"model": args.model}
        for job in args.only:
            print(f"Measuring {job}", file=sys.stderr, flush=True)
            report |= benchmark.run(job)
    if args.json:
        print(json.dumps(report))
    else:
        show(report)


if __name__ == "__main__":
    main()
