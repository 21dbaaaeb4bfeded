"""The benchmark runs and forces its workload. What it times is not tested."""

import json
import sys

import pytest
from support import tiny
from support.runs import REPOSITORY, execute
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


@pytest.fixture
def model(tmp_path):
    words = ["<end>", *map(chr, range(1, 128))]
    letters = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    return tiny.write_lm(tmp_path, "llama", tokenizer, eos_token_id=0, intermediate_size=2048)


def test_the_benchmark_reports_ratios_of_its_own_measurements(model, data):
    tool = REPOSITORY / "tools/benchmark.py"
    report = json.loads(execute(sys.executable, tool, model, data, "--json", "--repeat", 1))
    seconds = report["score"]["seconds"]
    assert report["speedup"] == pytest.approx(report["yardstick"]["total"] / seconds)
    assert report["floor_ratio"] == pytest.approx(seconds / report["floor_seconds"])
    assert (report["speedup_bf16"] is not None) == report["machine"]["bf16"]
    assert {"generate_seconds", "update_seconds", "peak_memory_mib"} <= report["default"].keys()


def test_the_profile_finds_each_kind_of_kernel(model, data):
    tool = REPOSITORY / "tools/forced_step.py"
    output = execute(sys.executable, tool, model, data, "--repeat", 1, "--profile")
    (report,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    kinds = "products_of_few_rows", "other_products", "attention", "adamw"
    assert {f"{kind}_seconds" for kind in kinds} <= report.keys()
