"""The benchmark runs and forces its workload. What it times is not tested."""

import json
import sys
from importlib import import_module
from itertools import pairwise

import pytest
import torch
from support import tiny
from support.runs import REPOSITORY, execute, lines
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ds_latent.data.problems import read_problems


def json_of(*words):
    output = execute(sys.executable, *words, cwd=REPOSITORY / "tools")
    (report,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    return report


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    return import_module


@pytest.fixture
def model(tmp_path):
    words = ["<end>", *map(chr, range(1, 128))]
    letters = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    return tiny.write_lm(tmp_path, "llama", tokenizer, eos_token_id=0, intermediate_size=2048)


def test_the_benchmark_times_the_yardsticks_workload(model, data):
    tool = REPOSITORY / "tools/benchmark.py"
    report = json_of(tool, model, data, "--json", "--repeat", 1, "--only", "rl")
    # A token for each letter, the line break and the start of the thinking.
    prompts = sum(len(row["question"]) + 2 for row in lines(data)[:4])
    # 112 thoughts of 2 latents, and 32 answers of 4 tokens.
    positions = prompts + 112 * 2 + 32 * 4
    for name in ("score", "default", *["bf16"] * report["machine"]["bf16"]):
        step = report[name]
        assert step["tokens_per_second"] * step["seconds"] == pytest.approx(positions, abs=1)
        assert {"generate_seconds", "update_seconds", "peak_memory_mib"} <= step.keys()
    assert (report["speedup_bf16"] is not None) == report["machine"]["bf16"]


def test_each_ratio_is_of_the_step_that_it_names(tools, monkeypatch):
    """From measurements that are given, since real ones have no value to expect."""
    benchmark = tools("benchmark")
    plain = {"plain_seconds": {"total": 24}, "floor_seconds": 2, "gpu_mib": 0, "peak_rss_mib": 800}
    seconds = {("score", "fp32"): 3, (None, "fp32"): 4, ("score", "bf16"): 2}

    def measure(*words, env=None):
        if words[0] == "-c":
            return {"device": "cpu", "bf16": True} if words[1] == benchmark.MACHINE else plain
        after = dict(pairwise(words))
        spent = seconds[after.get("--rl.latent_gradient"), after["--engine.precision"]]
        return {"seconds": spent, "peak_memory_mib": 200 * spent}

    monkeypatch.setattr(benchmark, "measure", measure)
    report = benchmark.Benchmark("model", "questions", "test", 4, 16, 1, "scratch").rl()
    keys = "speedup", "speedup_default", "speedup_bf16", "floor_ratio", "memory_ratio"
    assert [report[key] for key in keys] == [8, 6, 12, 1.5, 0.75]


def test_the_profile_finds_each_kind_of_kernel(model, data):
    report = json_of("-m", "speed.rl_step", model, data, "--prompts", 4, "--repeat", 1, "--profile")
    kinds = "products_of_few_rows", "other_products", "attention", "adamw"
    assert {f"{kind}_seconds" for kind in kinds} <= report.keys()


@pytest.mark.parametrize("method", ["coconut", "codi", "pccot", "packed-tokens", "cot"])
def test_each_peer_really_trains(tools, model, data, method):
    plain = tools("speed.plain_sft")
    peer = plain.PlainSft(str(model), read_problems(data)[:6])
    _, losses = (
        plain.time_trainer(peer, 2) if method == "cot" else plain.time_plain(peer, method, 2)
    )
    assert losses[0] > losses[1] > losses[2] > 0


def test_both_sides_answer_on_as_many_positions(tools, model, data):
    answering, counts = tools("speed.answering"), []

    def count(module, inputs):
        if isinstance(module, LlamaRotaryEmbedding):
            counts[-1] += inputs[0].shape[:-1].numel()

    for answer in (answering.ours(answering.untrained(str(model))), answering.theirs(str(model))):
        counts.append(0)
        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            answer(read_problems(data)[:1])
    assert counts == [len(lines(data)[0]["question"]) + 2 + answering.POSITIONS] * 2


def test_a_plan_is_made_of_made_up_rollouts(tools):
    assert tools("speed.planning").milliseconds(8) > 0


def test_the_gpu_check_goes_on_after_a_failure_or_a_hang(tools, tmp_path):
    def attempt(code, seconds):
        row = tools("gpu_check").attempt(
            tmp_path, "a check", lambda check: ("passed", check.python("-c", code)), seconds
        )
        return row["result"], row["found"]

    assert attempt("import time; time.sleep(60)", 1) == ("FAILED", "not done in 1 s")
    assert attempt("raise MemoryError('no room')", 30) == ("FAILED", "MemoryError: no room")
    assert attempt("print(3)", 30) == ("passed", "3\n")
