"""Parts from outside the package get what the built-in ones get."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import parts as mine
from support import tiny
from support.runs import assert_same_run, lines, metrics, train, weights

from ds_latent import LatentReasoner, UserError, evaluate
from ds_latent.cli import main
from ds_latent.data.schedule import Schedule
from ds_latent.parts import FixedCount

FILE = mine.__file__
SMALL = {"engine.token_budget": 30, "train.steps": 3}
EVERY_KIND = {
    "parts.latent": {"name": f"{FILE}:Mixture", "temperature": 3.0},
    "parts.stop_rule": f"{FILE}:Impatient",
    "parts.loop": f"{FILE}:Jacobi",
    "parts.losses": [f"{FILE}:Readout"],
}


def with_objects(world, command, settings, *objects):
    return train(world, command, settings, parts=objects)


def assert_same_learning(found, expected):
    for ours, theirs in zip(metrics(found), metrics(expected), strict=True):
        ours, theirs = ({k: v for k, v in m.items() if v is not None} for m in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "changes", "stages"),
    [
        ("sft", EVERY_KIND, (0, 1, 2, 3)),
        ("rl", EVERY_KIND | {"rl.updates_per_step": 2, "rl.epochs": 2}, (2, 3)),
        ("rl", {"parts.method": f"{FILE}:BestOfThree", "parts.losses": f"{FILE}:Readout"}, (3,)),
    ],
    ids=["sft", "rl", "own-method"],
)
def test_parts_learn_the_same_on_any_layout(on_ranks, recipe, tmp_path, command, changes, stages):
    on_ranks(1, train, command, recipe(command, "one", changes | {"train.steps": 3}))
    assert all(line["readout_loss"] > 0 for line in metrics(tmp_path / "one"))
    for stage in stages:
        settings = recipe(command, f"stage-{stage}", changes | SMALL | {"engine.zero_stage": stage})
        assert on_ranks(2, train, command, settings) == [0, 0]
        assert_same_learning(tmp_path / f"stage-{stage}", tmp_path / "one")


def test_a_terms_mean_is_over_the_whole_batch(on_ranks, recipe, tmp_path):
    changes = SMALL | {"sft.first_stage": 3, "train.batch_size": 7}
    on_ranks(2, with_objects, "sft", recipe("sft", changes=changes), mine.AnswerValue(0.25))
    rows = tiny.arithmetic(50)
    for line in metrics(tmp_path / "run"):
        batch = [rows[index] for index in Schedule(0, 50, 7).batch(line["step"])]
        values = [int(row["answer"]) for row in batch for _ in row["steps"]]
        assert line["answer_value_loss"] == pytest.approx(sum(values) / len(values))
        own = line["text_loss"] + line["explainer_loss"] + line["stop_loss"] + line["kl"] / 1000
        assert line["loss"] == pytest.approx(own + 0.25 * line["answer_value_loss"])


@pytest.mark.parametrize(
    "engine",
    [{"engine.zero_stage": 3}, {"model.lora_rank": 2, "engine.precision": "bf16"}],
    ids=["stage-3", "lora-bf16"],
)
def test_parts_with_weights_resume_exactly_and_export(on_ranks, recipe, tmp_path, engine):
    named = EVERY_KIND | engine | {"parts.losses": [f"{FILE}:Readout", f"{FILE}:Centred"]}
    on_ranks(2, train, "sft", recipe("sft", "whole", named))
    broken = recipe("sft", "broken", named)
    assert on_ranks(2, train, "sft", broken, 2) == [75, 75]
    # Export needs no part's code.
    assert main(["export", str(tmp_path / "broken"), str(tmp_path / "early")]) == 0
    # Objects of the same classes and options are the same experiment.
    objects = mine.Mixture(3.0), mine.Impatient(), mine.Jacobi(), mine.Readout(), mine.Centred()
    on_ranks(2, with_objects, "sft", recipe("sft", "broken", engine), *objects)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")

    early, late = weights(tmp_path / "early"), weights(tmp_path / "whole/model")
    term = "method.safetensors:losses.readout_loss"
    for name in (
        f"{term}.scale",
        f"{term}.layer.weight",
        "policy/heads.safetensors:latent_head.gain",
    ):
        assert not torch.equal(early[name], late[name]), name
    assert torch.equal(early[f"{term}.goal"], late[f"{term}.goal"])
    assert "parts=['parts.py:Mixture'" in (tmp_path / "early/README.md").read_text()


def test_a_model_names_its_parts_and_refuses_to_load_without_them(
    on_ranks, recipe, tmp_path, data, capsys
):
    given = mine.Mixture(3.0), mine.Readout()
    on_ranks(1, with_objects, "sft", recipe("sft"), *given)
    model = tmp_path / "run/model"
    with pytest.raises(UserError, match=r"needs the latent parts.py:Mixture \(temperature=3.0\)"):
        LatentReasoner.from_pretrained(model)
    with pytest.raises(UserError, match="not this one"):
        LatentReasoner.from_pretrained(model, parts=[mine.Mixture(1.0)])
    with pytest.raises(UserError, match="no part named Jacobi"):
        LatentReasoner.from_pretrained(model, parts=[mine.Mixture, mine.Jacobi])
    assert main(["eval", str(model), "--data", str(data)]) == 2
    assert "--part" in capsys.readouterr().err

    assert (
        main(["eval", str(model), "--data", str(data), "--json", "--part", f"{FILE}:Mixture"]) == 0
    )
    assert json.loads(capsys.readouterr().out) == evaluate(model, data, parts=given)
    loaded = LatentReasoner.from_pretrained(model, parts=[mine.Mixture])
    assert loaded.policy.latent_head.temperature == 3.0
    in_run, after = lines(tmp_path / "run/eval.jsonl")[-1], evaluate(loaded, tiny.arithmetic(3))
    assert (after["n_tokens"], after["n_thoughts"]) == (in_run["n_tokens"], in_run["n_thoughts"])

    further = recipe("sft", "further", {"model.path": model, "train.lr": 0, "train.steps": 1})
    with pytest.raises(UserError, match=r"Give it with parts\.latent"):
        on_ranks(1, train, "sft", further)
    on_ranks(1, with_objects, "sft", further, *given)
    torch.testing.assert_close(weights(tmp_path / "further/model"), weights(model), rtol=0, atol=0)


def test_a_part_that_its_options_do_not_make_again_must_be_given(on_ranks, recipe, tmp_path):
    changed = mine.Squashed()
    changed.scales = 1, 8
    for name, part in (
        ("usual", mine.Squashed()),
        ("relu", mine.Squashed(torch.relu)),
        ("set", changed),
    ):
        on_ranks(1, with_objects, "sft", recipe("sft", name, {"train.steps": 1}), part)
        model = tmp_path / name / "model"
        LatentReasoner.from_pretrained(model, parts=[part])
        for other in (mine.Squashed, mine.Squashed()):
            with (
                nullcontext() if name == "usual" else pytest.raises(UserError, match="not this one")
            ):
                LatentReasoner.from_pretrained(model, parts=[other])


def test_a_built_in_part_can_replace_another_and_needs_no_code_to_load(on_ranks, recipe, tmp_path):
    on_ranks(1, with_objects, "sft", recipe("sft", changes={"train.steps": 1}), FixedCount())
    model = tmp_path / "run/model"
    assert not any("stop_head" in name for name in load_file(model / "policy/heads.safetensors"))
    said = LatentReasoner.from_pretrained(model).generate("1+2", temperature=2.0, samples=8)
    assert {one.n_thoughts for one in said} == {3}


@pytest.mark.parametrize("command", ["sft", "rl"])
def test_a_parallel_loop_with_enough_rounds_is_the_plain_loop(on_ranks, recipe, tmp_path, command):
    for name, objects in (("plain", []), ("enough", [mine.Jacobi(6)]), ("few", [mine.Jacobi(1)])):
        on_ranks(1, with_objects, command, recipe(command, name, {"train.steps": 2}), *objects)
    plain, enough, few = (
        [line["grad_norm"] for line in metrics(tmp_path / name)]
        for name in ("plain", "enough", "few")
    )
    assert enough == pytest.approx(plain, rel=1e-3)
    assert few != pytest.approx(plain, rel=1e-2)


def test_a_resume_refuses_other_options_or_a_missing_part(on_ranks, recipe):
    on_ranks(1, train, "sft", recipe("sft", changes={"parts.losses": mine.Readout(0.5)}), 1)
    for objects in ([mine.Readout(0.6)], []):
        with pytest.raises(UserError, match="another experiment: parts"):
            on_ranks(1, with_objects, "sft", recipe("sft"), *objects)


def failure(world, settings):
    with pytest.raises(UserError) as caught:
        train(world, "sft", settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"parts.losses": f"{FILE}:AlreadyMean"}, "one value for each example, and not their mean"),
        ({"parts.losses": f"{FILE}:Normed"}, "has a batch norm"),
        ({"parts.method": f"{FILE}:ForgetsToBuild"}, "weights that the run does not know"),
        ({"parts.latent": f"{FILE}:Jacobi"}, "is no ds_latent.parts.Latent"),
        ({"parts.loop": {"name": f"{FILE}:Jacobi", "turns": 2}}, "does not take its options"),
        ({"parts.losses": [f"{FILE}:Readout"] * 2}, "unique name"),
        ({"parts.method": f"{FILE}:BestOfThree"}, "is 'rl', not 'sft'"),
        ({"parts.latent": f"{Path(FILE).with_name('absent.py')}:X"}, "cannot be loaded"),
    ],
)
def test_a_wrong_part_is_refused_by_name(on_ranks, recipe, changes, complaint):
    assert complaint in on_ranks(1, failure, recipe("sft", changes=changes))[0]
