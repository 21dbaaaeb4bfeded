"""The product's RL step against the published procedure, on one workload in one run.

    python tools/benchmark.py openai-community/gpt2 gsm8k_train.jsonl [--json] [--only scale ranks]
    python tools/benchmark.py random-1b random --prompts 16

Each measurement has a process of its own, so that its peak memory is its own. `random-1b` is a
model of Llama-3.2-1B's shape with random weights, and `random` are questions of random tokens.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds_latent.common import files
from ds_latent.common.environment import library_defaults

TOOLS = Path(__file__).parent
SCORE = ["--rl.latent_gradient", "score"]
FP32 = ["--engine.precision", "fp32"]
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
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
    done = subprocess.run(command, cwd=TOOLS, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    found = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    return {key: value for line in found for key, value in line.items()}


@dataclass
class Benchmark:
    model: str
    questions: Path
    prompts: int
    repeat: int

    def product(self, *options: object, ranks: int = 1, threads: int | None = None) -> Report:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks > 1 else []
        env = library_defaults() | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        sizes = "--prompts", self.prompts, "--repeat", self.repeat
        step = "forced_step.py", self.model, self.questions, *sizes, *options
        return measure(*launcher, *step, env=env)

    def speedups(self) -> Report:
        machine = measure("-c", MACHINE)
        options = "--device", machine["device"], "--repeat", self.repeat
        plain = measure("-c", YARDSTICK, self.prompts, self.model, self.questions, *options)
        steps = {"score": self.product(*SCORE, *FP32), "default": self.product(*FP32)}
        if machine["bf16"]:
            steps["bf16"] = self.product(*SCORE, "--engine.precision", "bf16")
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


def write_random_model(folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ["<end>", "<<", *(f"w{n}" for n in range(2, LLAMA_1B["vocab_size"] - 2)), "###", "1"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    config = LlamaConfig(**LLAMA_1B, bos_token_id=None, eos_token_id=0)
    LlamaForCausalLM(config).save_pretrained(folder)


def write_random_questions(file: Path) -> None:
    rng = random.Random(0)
    lengths = [rng.randint(30, 80) for _ in range(1000)]
    questions = (" ".join(f"w{rng.randrange(2, 100000)}" for _ in range(n)) for n in lengths)
    files.write_text(file, files.json_lines({"question": q, "answer": "1"} for q in questions))


def show(report: Report, indent: str = "") -> None:
    for key, value in report.items():
        if isinstance(value, dict):
            print(f"{indent}{key}")
            show(value, indent + "  ")
        else:
            print(f"{indent}{key}: {round(value, 3) if isinstance(value, float) else value}")


def main() -> None:
    extras = ["profile", "scale", "ranks", "skew", "memory"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("questions", help="the GSM8K training set, as JSON Lines")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--prompts", type=int, default=4, choices=range(4, 65, 4), metavar="N")
    parser.add_argument("--repeat", type=int, default=3, help="timed steps, after one warm-up")
    parser.add_argument("--only", nargs="+", choices=extras, help="measure these instead")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model, questions = args.model, Path(args.questions).resolve()
        if model == "random-1b":
            write_random_model(Path(model := f"{scratch}/model"))
        elif Path(model).exists():
            model = str(Path(model).resolve())
        if args.questions == "random":
            write_random_questions(questions := Path(scratch) / "questions.jsonl")
        benchmark = Benchmark(model, questions, args.prompts, args.repeat)
        extra = {name: getattr(benchmark, name)() for name in args.only or ()}
        report = {"model": args.model} | (extra or benchmark.speedups())
    if args.json:
        print(json.dumps(report))
    else:
        show(report)


if __name__ == "__main__":
    main()
