"""What a run can start from, and what it refuses before its first step."""

import re

import pytest
import yaml
from support import tiny
from support.families import write_gemma
from support.runs import metrics, printed, run_command, train

from ds_latent import LatentReasoner
from ds_latent.common.errors import SharedError


@pytest.mark.parametrize("command", ["sft", "rl"])
def test_problems_too_long_for_the_model_are_counted_before_training(
    on_ranks, recipe, tmp_path, command
):
    long = {"question": "1+" * 60 + "1", "steps": [], "answer": "61"}
    data = tiny.write_rows(tmp_path / "long.jsonl", [*tiny.arithmetic(4), long, long])
    for _ in ("measured", "cached"):
        with pytest.raises(SharedError, match=r"line 5: needs 13\d positions.* So do 1 more"):
            on_ranks(1, train, command, recipe(command, "run", {"data.train": str(data)}))


def test_rl_starts_from_a_plain_language_model_too(on_ranks, recipe, bases, tmp_path):
    changes = {"model.path": str(bases["qwen3"]), "prompt.max_answer_tokens": 4}
    assert on_ranks(2, train, "rl", recipe("rl", "run", changes)) == [0, 0]
    assert LatentReasoner.from_pretrained(tmp_path / "run/model").spec.settings.stage == 10


@pytest.mark.parametrize("name", ["llama", "gpt2"], ids=["untied", "tied"])
def test_a_plain_lm_computes_in_bf16_as_its_checkpoint_does(
    on_ranks, recipe, bases, tmp_path, name
):
    changes = {"model.path": str(bases[name]), "engine.precision": "bf16", "train.steps": 2}
    changes |= {"latent.max_thoughts": 1, "prompt.max_answer_tokens": 4}
    on_ranks(1, train, "sft", recipe("sft", "whole", changes))
    for stop_at in (1, None):
        on_ranks(1, train, "sft", recipe("sft", "broken", changes), stop_at)
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "whole")


def train_apart(world, settings, changes):
    return train(world, "rl", settings | (changes if world.rank else {}))


def test_ranks_with_other_settings_or_data_are_refused(on_ranks, recipe, tmp_path):
    with pytest.raises(SharedError, match=r"rank 1 .* train\.lr is 0\.001 there and 0\.5 here"):
        on_ranks(2, train_apart, recipe("rl"), {"train.lr": 0.5})
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.arithmetic(49))
    with pytest.raises(SharedError, match=r"data\.train is '50 rows, .* there and '49 rows"):
        on_ranks(2, train_apart, recipe("rl"), {"data.train": str(other)})


def test_multimodal_gemma_trains_in_bf16_on_two_ranks(on_ranks, recipe, tmp_path):
    _, gemma = write_gemma(tmp_path / "gemma")
    changes = {"model.path": str(gemma), "engine.precision": "bf16", "train.steps": 1}
    changes |= {"latent.max_thoughts": 1, "prompt.max_answer_tokens": 4}
    on_ranks(2, train, "sft", recipe("sft", "run", changes))
    assert metrics(tmp_path / "run")[0]["grad_norm"] > 0
    trained = LatentReasoner.from_pretrained(tmp_path / "run/model")
    assert trained.policy.lm.config.model_type == "gemma3_text"


@pytest.mark.parametrize(("command", "stage"), [("sft", 2), ("rl", 3)])
def test_check_rehearses_and_leaves_the_run_alone(on_ranks, recipe, tmp_path, command, stage):
    settings = recipe(command, "run", {"engine.zero_stage": stage})
    on_ranks(2, train, command, settings, 1)
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(settings))
    before = {file: file.stat().st_mtime for file in (tmp_path / "run").rglob("*")}
    (status, output), other = on_ranks(
        2, printed, run_command, "check", command, "--config", config
    )
    assert (status, other) == (0, (0, ""))
    for part in ("Collectives: ok", "The worst step", "A save", "A resume", "The check passed"):
        assert part in output
    assert re.search(r"Projected for 3 steps: [\d.]+ hours .* GiB of memory .* GiB of disk", output)
    assert {file: file.stat().st_mtime for file in (tmp_path / "run").rglob("*")} == before
