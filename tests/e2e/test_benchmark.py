"""The benchmark runs and forces its workload. What it times is not tested."""

import json
import sys
from importlib import import_module
from itertools import pairwise

import pytest
from support import tiny
from support.runs import REPOSITORY, execute, lines
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast


@pytest.fixture
def model(tmp_path):
    words = ["<end>", *map(chr, range(1, 128))]
    letters = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    return tiny.write_lm(tmp_path, "llama", tokenizer, eos_token_id=0, intermediate_size=2048)


def test_the_benchmark_times_the_yardsticks_workload(model, data):
    tool = REPOSITORY / "tools/benchmark.py"
    report = json.loads(execute(sys.executable, tool, model, data, "--json", "--repeat", 1))
    # A token for each letter, the line break and the start of the thinking.
    prompts = sum(len(row["question"]) + 2 for row in lines(data)[:4])
    # 112 thoughts of 2 latents, and 32 answers of 4 tokens.
    positions = prompts + 112 * 2 + 32 * 4
    for name in ("score", "default", *["bf16"] * report["machine"]["bf16"]):
        step = report[name]
        assert step["tokens_per_second"] * step["seconds"] == pytest.approx(positions, abs=1)
        assert {"generate_seconds", "update_seconds", "peak_memory_mib"} <= step.keys()
    assert (report["speedup_bf16"] is not None) == report["machine"]["bf16"]


def test_each_ratio_is_of_the_step_that_it_names(monkeypatch):
    """From measurements that are given, since real ones have no value to expect."""
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    benchmark = import_module("benchmark")
    plain = {"plain_seconds": {"total": 24}, "floor_seconds": 2, "gpu_mib": 0, "peak_rss_mib": 800}
    seconds = {("score", "fp32"): 3, (None, "fp32"): 4, ("score", "bf16"): 2}

    def measure(*words, env=None):
        if words[0] == "-c":
            return {"device": "cpu", "bf16": True} if words[1] == benchmark.MACHINE else plain
        after = dict(pairwise(words))
        spent = seconds[after.get("--rl.latent_gradient"), after["--engine.precision"]]
        return {"seconds": spent, "peak_memory_mib": 200 * spent}

    monkeypatch.setattr(benchmark, "measure", measure)
    report = benchmark.Benchmark("model", "questions", prompts=4, repeat=1).speedups()
    keys = "speedup", "speedup_default", "speedup_bf16", "floor_ratio", "memory_ratio"
    assert [report[key] for key in keys] == [8, 6, 12, 1.5, 0.75]


def test_the_profile_finds_each_kind_of_kernel(model, data):
    tool = REPOSITORY / "tools/forced_step.py"
    output = execute(sys.executable, tool, model, data, "--repeat", 1, "--profile")
    (report,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    kinds = "products_of_few_rows", "other_products", "attention", "adamw"
    assert {f"{kind}_seconds" for kind in kinds} <= report.keys()
