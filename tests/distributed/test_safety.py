"""No wrong figure and no lost file, whatever is done to a run between its commands."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from support import tiny
from support.runs import SignalAt, lines, metrics, rollouts, train

import ds_latent
from ds_latent import LatentReasoner, UserError, evaluate
from ds_latent.cli import main
from ds_latent.data.schedule import Schedule

ROWS = tiny.arithmetic(60)


def snapshot(folder):
    found = (file for file in folder.rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in found if file.name not in (".lock", "train.log")}


def test_validation_leaves_out_what_the_run_or_its_model_trained_on(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "sft", recipe("sft", "sft", {"train.steps": 2}))
    drawn = [ROWS[index] for step in (1, 2) for index in Schedule(0, 50, 4).batch(step)]
    model = tmp_path / "sft/model"
    # Another file, with a column less, and other spacing.
    retyped = [
        {"question": row["question"].replace("+", " + "), "answer": row["answer"]} for row in drawn
    ]
    scores = evaluate(model, retyped + ROWS[50:])
    assert (scores["count"], scores["seen"]) == (18, 8)
    assert [row["seen"] for row in scores.rows] == [True] * 8 + [False] * 10

    changes = {
        "model.path": model,
        "data.train": tiny.write_rows(tmp_path / "rl.jsonl", ROWS[50:54]),
        "data.val": tiny.write_rows(tmp_path / "val.jsonl", retyped + ROWS[52:]),
        "eval.max_problems": None,
        "train.steps": 1,
    }
    on_ranks(1, train, "rl", recipe("rl", "rl", changes))
    for line in lines(tmp_path / "rl/eval.jsonl"):
        assert (line["split"], line["count"], line["seen"]) == ("val", 6, 10)
    assert "10 of 16 validation problems are left out" in (tmp_path / "rl/train.log").read_text()
    LatentReasoner.from_pretrained(tmp_path / "rl/model").save_pretrained(tmp_path / "copy")
    assert evaluate(tmp_path / "copy", ROWS)["seen"] == 12


def test_with_nothing_unseen_there_is_no_validation_figure(on_ranks, recipe, tmp_path, data):
    on_ranks(1, train, "sft", recipe("sft", changes={"data.val": data, "train.steps": 1}))
    assert {(e["split"], e["seen"]) for e in lines(tmp_path / "run/eval.jsonl")} == {("train", 50)}


def test_a_model_asks_for_its_matcher_and_a_resume_notices_edits(on_ranks, recipe, tmp_path, data):
    file = tmp_path / "lenient.py"
    file.write_text("from rule import VERDICT\ndef match(gold, answer):\n    return VERDICT\n")
    (tmp_path / "rule.py").write_text("VERDICT = True\n")
    settings = recipe("sft", changes={"reward.matcher": f"{file}:match"})
    on_ranks(1, train, "sft", settings, 1)
    (tmp_path / "rule.py").write_text("VERDICT = False  # stricter\n")
    with pytest.raises(UserError, match="the matcher match has been edited since step 1"):
        on_ranks(1, train, "sft", settings)
    assert on_ranks(1, train, "sft", settings | {"run.accept_edited_code": True}, 2) == [75]
    (tmp_path / "rule.py").write_text('"""Only a remark."""\n\nVERDICT = (False)\n')
    assert on_ranks(1, train, "sft", settings) == [0]

    model = tmp_path / "run/model"
    with pytest.raises(UserError, match=r"trained with the matcher lenient.py:match.*--matcher"):
        evaluate(model, data)
    with pytest.raises(UserError, match=r"lenient.py:match.*reward.matcher"):
        on_ranks(1, train, "rl", recipe("rl", "rl", {"model.path": model}))
    assert evaluate(model, data, matcher="built-in")["count"] == 50
    assert str(tmp_path) not in (model / "ds_latent.json").read_text()


@pytest.mark.parametrize("moved", ["checkpoints", "checkpoints/step-2"])
def test_a_run_whose_checkpoints_are_gone_is_left_alone(on_ranks, recipe, tmp_path, moved):
    run = tmp_path / "run"
    on_ranks(1, train, "rl", recipe("rl"), 2)
    shutil.move(run / moved, tmp_path / "elsewhere")
    before = snapshot(run)
    for changes in ({}, {"train.lr": 0.5}):
        with pytest.raises(UserError, match="records of 2 steps, but its checkpoints are gone"):
            on_ranks(1, train, "rl", recipe("rl", changes=changes))
    assert snapshot(run) == before
    shutil.move(tmp_path / "elsewhere", run / moved)
    assert on_ranks(1, train, "rl", recipe("rl")) == [0]


class Crash(ds_latent.Callback):
    def on_step(self, state, metrics):
        raise UserError("a crash")


def test_another_experiment_sets_an_unsaved_try_aside(on_ranks, recipe, tmp_path):
    for _ in range(2):
        with pytest.raises(UserError, match="a crash"):
            on_ranks(1, train, "rl", recipe("rl", changes={"parts.callbacks": Crash()}))
    tried = metrics(tmp_path / "run"), rollouts(tmp_path / "run")
    on_ranks(1, train, "rl", recipe("rl", changes={"run.seed": 1, "train.steps": 1}))
    (aside,) = (tmp_path / "run").glob("abandoned-*")
    assert (metrics(aside), rollouts(aside)) == tried


def test_a_models_folder_is_no_run_folder(on_ranks, recipe, models, bases, tmp_path):
    for name, source in (("ours", models["llama"]), ("plain", bases["llama"])):
        copy = shutil.copytree(source, tmp_path / name)
        before = snapshot(copy)
        for changes in ({"model.path": f"{copy}/../{name}/"}, {}):
            with pytest.raises(UserError, match="is a model's folder"):
                on_ranks(1, train, "sft", recipe("sft", name, changes))
        assert snapshot(copy) == before


def hung_up(world, settings):
    return train(world, "sft", settings, callbacks=[SignalAt(2, signal.SIGHUP)])


def test_a_closed_terminal_saves(on_ranks, recipe, tmp_path):
    assert on_ranks(2, hung_up, recipe("sft")) == [75, 75]
    assert (tmp_path / "run/checkpoints/step-2").is_dir()


def test_rl_thinks_up_to_a_raised_limit(on_ranks, recipe, tmp_path):
    changes = {"latent.max_thoughts": 6, "train.steps": 1, "train.batch_size": 16}
    on_ranks(1, train, "rl", recipe("rl", changes=changes))
    assert 6 < max(line["n_latents"] for line in rollouts(tmp_path / "run")[1]) <= 12
    assert LatentReasoner.from_pretrained(tmp_path / "run/model").spec.limits.thought_limit == 6


def test_a_lowered_target_still_ends_the_curriculum_and_the_decay(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "sft", recipe("sft", changes={"train.steps": 300}), 2)
    with pytest.raises(UserError, match="leaves no step for the curriculum"):
        on_ranks(1, train, "sft", recipe("sft", changes={"train.steps": 2}))
    lowered = recipe("sft", changes={"train.steps": 8})
    on_ranks(1, train, "sft", lowered, 5)
    on_ranks(1, train, "sft", lowered)
    steps = metrics(tmp_path / "run")
    assert [line["stage"] for line in steps] == [1, 1, 1, 2, 2, 3, 3, 3]
    assert steps[-1]["lr"] == pytest.approx(1e-4)


def test_export_does_not_pass_over_a_better_start(on_ranks, recipe, tmp_path, capsys):
    run, val = tmp_path / "run", tiny.write_rows(tmp_path / "val.jsonl", ROWS[50:])
    on_ranks(1, train, "rl", settings := recipe("rl", changes={"data.val": val, "train.steps": 1}))
    start, end = lines(run / "eval.jsonl")
    for accuracy, status in ((0.6, 2), (0.5, 0)):
        tiny.write_rows(
            run / "eval.jsonl", [start | {"accuracy": accuracy}, end | {"accuracy": 0.5}]
        )
        assert main(["export", str(run), str(tmp_path / "best"), "--best"]) == status
    assert f"started from, {settings['model.path']}: 60.0% at step 0" in capsys.readouterr().err


def test_a_model_in_format_2_has_seen_the_data_whose_cut_it_recorded(tmp_path):
    stored = Path(__file__).parents[1] / "stored/format-2"
    model = stored / "sft-coconut/model"
    assert json.loads((model / "ds_latent.json").read_text())["format"] == 2
    scores = evaluate(model, {"same": stored / "data.jsonl", "other": ROWS[:3]})["sets"]
    assert scores["same"]["seen"] == scores["same"]["count"]
    assert scores["other"]["seen"] is None
    grown = tiny.write_rows(tmp_path / "grown.jsonl", lines(stored / "data.jsonl") + ROWS[-2:])
    scores = evaluate(model, [tiny.write_rows(tmp_path / "first.jsonl", ROWS[-3:-2]), grown])
    assert (scores["seen"], scores["seen_unknown"]) == (scores["count"] - 3, 3)


def test_a_model_in_format_2_asks_for_the_matcher_of_its_run(tmp_path):
    run = shutil.copytree(
        Path(__file__).parents[1] / "stored/format-2/rl-lora-kl", tmp_path / "run"
    )
    config = (run / "config.yaml").read_text().replace("matcher: null", "matcher: a/b.py:ok")
    (run / "config.yaml").write_text(config)
    with pytest.raises(UserError, match=r"trained with the matcher b\.py:ok"):
        evaluate(run / "model", ROWS)


def test_a_lower_target_does_not_undo_a_save_that_was_moved_away(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "rl", recipe("rl", changes={"checkpoint.every": 2}))
    shutil.move(tmp_path / "run/checkpoints/step-4", tmp_path / "elsewhere")
    with pytest.raises(UserError, match="already at step 4"):
        on_ranks(1, train, "rl", recipe("rl", changes={"train.steps": 3}))
