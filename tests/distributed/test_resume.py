"""Stopping, resuming, converting and exporting, on real ranks."""

import json
import shutil
import sys

import pytest
import torch
import transformers
import yaml
from support import tiny
from support.runs import (
    REPOSITORY,
    assert_same_run,
    execute,
    lines,
    metrics,
    opened,
    optimizer_state,
    rollouts,
    train,
    weights,
)
from torch.testing import assert_close

from ds_latent import LatentReasoner
from ds_latent.cli import main
from ds_latent.common.errors import EXIT_INTERRUPTED, SharedError, UserError
from ds_latent.config.loading import load_config
from ds_latent.data.schedule import Schedule
from ds_latent.runs.export import export_checkpoint, find_checkpoint

EXACT = {"rtol": 0, "atol": 0}


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step-*"))


def test_a_run_resumed_at_20_25_and_99_reaches_100_like_an_unbroken_one(on_ranks, recipe, tmp_path):
    """50 problems, 2 a step: 25 batches an epoch."""
    changes = {"train.steps": 100, "train.epochs": 1, "train.batch_size": 2, "eval.every": 25}
    on_ranks(2, train, "rl", recipe("rl", "whole", changes))
    for step in (20, 25, 99):
        assert (
            on_ranks(2, train, "rl", recipe("rl", "cut", changes), step) == [EXIT_INTERRUPTED] * 2
        )
        assert saved_steps(tmp_path / "cut")[-1] == step
        assert not (tmp_path / "cut/model").exists()
    assert on_ranks(2, train, "rl", recipe("rl", "cut", changes)) == [0, 0]

    run = tmp_path / "cut"
    assert_same_run(run, tmp_path / "whole")
    assert [(m["step"], m["epoch"]) for m in metrics(run)] == [(s + 1, s // 25) for s in range(100)]
    assert [line["step"] for line in lines(run / "eval.jsonl")] == [0, 25, 50, 75, 100]
    assert {step: [r["index"] for r in found[::4]] for step, found in rollouts(run).items()} == {
        step: Schedule(0, 50, 2).batch(step) for step in range(1, 101)
    }
    log = (run / "train.log").read_text()
    assert "train.steps (100) wins over train.epochs (1)" in log
    assert "Stopped at step 99 of 100 by SIGTERM" in log
    assert "Finished: reached the target, step 100" in log


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        *(("sft", {"engine.zero_stage": stage}) for stage in range(4)),
        *(("rl", {"engine.zero_stage": stage, "engine.precision": "bf16"}) for stage in range(4)),
        ("rl", {"engine.offload_optimizer": True, "rl.latent_gradient": "score"}),
        ("sft", {"sft.dropout": True, "sft.reset_optimizer": "stage"}),
    ],
    ids=str,
)
def test_records_past_the_checkpoint_are_replaced_bit_for_bit(
    on_ranks, recipe, models, tmp_path, command, changes
):
    source = shutil.copytree(models["gpt2"], tmp_path / "source")
    changes = changes | {"model.path": str(source), "checkpoint.every": 2, "eval.every": 3}
    on_ranks(2, train, command, recipe(command, "whole", changes))
    run = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    for gone in (run / "checkpoints/step-4", run / "model", source):
        shutil.rmtree(gone)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    if command == "rl":
        shutil.copy(run / "rollouts/1.jsonl", run / "rollouts/5.jsonl")
    on_ranks(2, train, command, recipe(command, "cut", changes))
    assert "Resuming from step 2" in (run / "train.log").read_text()
    assert_same_run(run, tmp_path / "whole")


def test_a_raised_target_continues_with_the_last_rate_and_stage(on_ranks, recipe, tmp_path):
    rows = [row for row in tiny.arithmetic(50) if len(row["steps"]) <= 2]
    data = tiny.write_rows(tmp_path / "two-steps.jsonl", rows)
    run, changes = tmp_path / "run", {"sft.steps_per_stage": 2, "data.train": str(data)}
    on_ranks(1, train, "sft", recipe("sft", "run", changes))
    first, model = metrics(run), weights(run / "model")
    assert on_ranks(1, train, "sft", recipe("sft", "run", changes)) == [0]
    assert metrics(run) == first
    assert_close(weights(run / "model"), model, **EXACT)

    resolved = load_config("sft", run / "config.yaml", {"train.steps": 7, "parts.callbacks": []})
    assert (resolved.latent.max_thoughts, resolved.prompt.template) == (3, "{question}\n")
    on_ranks(1, train, "sft", resolved.flat())
    assert metrics(run)[:4] == first
    assert [(m["lr"], m["stage"]) for m in metrics(run)[3:]] == [(pytest.approx(1e-4), 2)] * 4
    assert [(e["step"], e["stage"]) for e in lines(run / "eval.jsonl")] == [(0, 1), (4, 2), (7, 2)]
    assert LatentReasoner.from_pretrained(run / "model").spec.limits.thought_limit == 2
    with pytest.raises(SharedError, match="already at step 7"):
        on_ranks(1, train, "sft", recipe("sft", "run", changes))


def test_a_reset_optimizer_forgets_all_but_the_last_gradient(on_ranks, recipe, tmp_path):
    changes = {"train.batch_size": 25, "train.steps": 3, "sft.reset_optimizer": "epoch"}
    on_ranks(2, train, "sft", recipe("sft", "run", changes))
    for _, first, second in optimizer_state(tmp_path / "run/checkpoints/step-3").values():
        assert_close((first / 0.1) ** 2, second / 0.001, rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize("command", ["sft", "rl"])
def test_other_ranks_and_stages_continue_the_same_experiment(on_ranks, recipe, tmp_path, command):
    changes = {"train.steps": 6, "train.lr": 1e-4, "checkpoint.keep": 9}
    on_ranks(1, train, command, recipe(command, "whole", changes))
    layouts = [(2, 2), (1, 2), (2, 3), (3, 1), (2, 0), (3, 3)]
    for step, (ranks, stage) in enumerate(layouts, 1):
        layout = changes | {"engine.zero_stage": stage}
        on_ranks(
            ranks, train, command, recipe(command, "moved", layout), step if step < 6 else None
        )
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    for key in ("loss", "grad_norm"):
        found, expected = ([line[key] or 0 for line in metrics(run)] for run in (moved, whole))
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
    outputs = lambda run: {s: [r["output"] for r in rows] for s, rows in rollouts(run).items()}  # noqa: E731
    assert outputs(moved) == outputs(whole)
    found, expected = (optimizer_state(run / "checkpoints/step-6") for run in (moved, whole))
    for name, (weight, first, second) in expected.items():
        assert_close(found[name][0], weight, rtol=0, atol=3e-5)
        assert_close(found[name][1], first, rtol=1e-2, atol=1e-6)
        assert_close(found[name][2], second, rtol=1e-2, atol=1e-12)


def logits_after_training(world, settings):
    with opened(world, "rl", settings) as loop:
        loop.train()
        lm = loop.learner.reasoner.policy.lm
        return loop.learner.engine.infer(lambda _: lm(torch.arange(9)[None]).logits.tolist())


@pytest.mark.parametrize("stage", range(4))
def test_a_checkpoint_copied_away_alone_exports(on_ranks, recipe, models, tmp_path, stage):
    changes = {"engine.zero_stage": stage, "model.path": str(models["gpt2"]), "checkpoint.every": 2}
    live, _ = on_ranks(2, logits_after_training, recipe("rl", "run", changes))
    frozen = [
        tmp_path / f"run/checkpoints/step-{n}/frozen/explainer/model.safetensors" for n in (2, 4)
    ]
    assert frozen[0].samefile(frozen[1])
    alone = shutil.copytree(tmp_path / "run/checkpoints/step-4", tmp_path / "alone")
    shutil.rmtree(tmp_path / "run")
    export_checkpoint(find_checkpoint(alone, best=False, warn=print), tmp_path / "out")

    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/policy")
    assert_close(plain(torch.arange(9)[None]).logits, torch.tensor(live), rtol=0, atol=1e-5)
    assert plain.lm_head.weight is plain.transformer.wte.weight
    assert_close(
        weights(tmp_path / "out/explainer"), weights(models["gpt2"] / "explainer"), **EXACT
    )
    if stage:
        execute(sys.executable, alone / "zero_to_fp32.py", alone, tmp_path / "theirs")
        theirs = torch.load(tmp_path / "theirs/pytorch_model.bin")
        ours = LatentReasoner.from_pretrained(tmp_path / "out").state_dict()
        assert_close(theirs, {k: v for k, v in ours.items() if k.startswith("policy")}, **EXACT)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"train.lr": 0.5}, "train.lr was 0.001 and is now 0.5"),
        ({"run.seed": 1, "rl.group_size": 2}, "run.seed was 0 .*; rl.group_size was 4"),
        ({"engine.precision": "bf16"}, "engine.precision was 'fp32'"),
        ({"prompt.max_answer_tokens": 9}, "prompt.max_answer_tokens was 6"),
        ({"data.train": "other"}, "data.train was '50 rows, .* and is now '49 rows"),
    ],
)
def test_another_experiment_is_refused_and_nothing_is_lost(
    on_ranks, recipe, tmp_path, change, difference
):
    on_ranks(1, train, "rl", recipe("rl"), 2)
    if "data.train" in change:
        change = {"data.train": str(tiny.write_rows(tmp_path / "other", tiny.arithmetic(49)))}
    before = (tmp_path / "run/config.yaml").read_text(), metrics(tmp_path / "run")
    with pytest.raises(SharedError, match=f"{difference}.*ds-latent export"):
        on_ranks(1, train, "rl", recipe("rl", "run", change))
    assert ((tmp_path / "run/config.yaml").read_text(), metrics(tmp_path / "run")) == before


def test_moved_data_resumes_and_auto_precision_keeps_its_first_value(
    on_ranks, recipe, data, tmp_path
):
    on_ranks(1, train, "rl", recipe("rl", "run", {"engine.precision": "bf16"}), 2)
    changes = {"data.train": str(shutil.copy(data, tmp_path)), "engine.precision": "auto"}
    assert on_ranks(1, train, "rl", recipe("rl", "run", changes)) == [0]
    assert (
        yaml.safe_load((tmp_path / "run/config.yaml").read_text())["engine"]["precision"] == "bf16"
    )


def test_a_folder_of_something_else_is_not_overwritten(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "sft", recipe("sft"))
    with pytest.raises(SharedError, match="holds an sft run"):
        on_ranks(1, train, "rl", recipe("rl"))
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(SharedError, match="a finished model but no checkpoint"):
        on_ranks(1, train, "sft", recipe("sft"))
    (tmp_path / "run/run.json").unlink()
    with pytest.raises(SharedError, match="is not a run folder"):
        on_ranks(1, train, "sft", recipe("sft"))
    assert len(metrics(tmp_path / "run")) == 4


def test_a_newer_checkpoint_format_is_refused_and_not_taken_for_damage(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "sft", recipe("sft", "run", {"checkpoint.every": 2}))
    manifest = tmp_path / "run/checkpoints/step-4/checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="is in format 99, written by ds-latent 0"):
        on_ranks(1, train, "sft", recipe("sft"))


def test_retention_keeps_the_newest_and_the_best_across_resumes(on_ranks, recipe, val, tmp_path):
    changes = {"data.val": str(val), "eval.every": 1, "checkpoint.every": 1, "checkpoint.keep": 1}
    changes |= {"train.lr": 0, "train.steps": 5}
    on_ranks(1, train, "rl", recipe("rl", "run", changes), 3)
    on_ranks(1, train, "rl", recipe("rl", "run", changes))
    assert saved_steps(tmp_path / "run") == [1, 5]
    assert find_checkpoint(tmp_path / "run", best=True, warn=print).step == 1


def test_the_clock_saves_too(on_ranks, recipe, tmp_path):
    changes = {"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 3}
    on_ranks(2, train, "sft", recipe("sft", "run", changes))
    assert saved_steps(tmp_path / "run") == [2, 3, 4]


def test_an_export_has_a_card_and_can_leave_the_explainer_out(
    on_ranks, recipe, val, tmp_path, monkeypatch
):
    on_ranks(1, train, "rl", recipe("rl", "run", {"data.val": str(val)}))
    monkeypatch.chdir(tmp_path)
    assert main(["export", "run", "small", "--no-explainer"]) == 0
    card = (tmp_path / "small/README.md").read_text()
    assert "from `llama`, last by RL up to step 4" in card
    assert "On 3 validation problems" in card
    assert f"| {lines(tmp_path / 'run/eval.jsonl')[-1]['n_thoughts']:.2f}" in card
    assert not any(str(path) in card for path in (tmp_path.parent, REPOSITORY))
    code, recipe_text = (block.partition("\n")[2] for block in card.split("```")[1::2])
    assert yaml.safe_load(recipe_text)["rl"]["group_size"] == 4
    exec(code, names := {})
    (whole,) = LatentReasoner.from_pretrained("run/model").generate("Your question")
    assert (names["result"].output, names["result"].thoughts) == (whole.output, None)
