"""Which method `sft` takes when none is named."""

import json

import pytest
from support import tiny
from support.runs import assert_same_run, metrics, train, untrained

from ds_latent import LatentReasoner
from ds_latent.api.arguments import make_job
from ds_latent.common.errors import SharedError
from ds_latent.config.presets import DEFAULT_PRESET
from ds_latent.data.problems import Problem
from ds_latent.methods.sft.transplant import ends_with_answer


@pytest.fixture
def plain(recipe, bases):
    """plain(name, changes): SFT of a plain LM, with no word on the method."""
    own = {"model.path": str(bases["llama"]), "sft.first_stage": None, "train.steps": 2}
    own |= {"prompt.max_answer_tokens": 4, "prompt.max_explanation_tokens": 2}
    return lambda name="run", changes=None: recipe("sft", name, own | (changes or {}))


def settings_of(run):
    return json.loads((run / "model/ds_latent.json").read_text())["settings"]


def test_a_plain_lm_gets_the_default_and_goes_on_to_rl(on_ranks, plain, recipe, tmp_path):
    on_ranks(1, train, "sft", plain())
    on_ranks(1, train, "sft", plain("named", {"sft.method": DEFAULT_PRESET}))
    assert_same_run(tmp_path / "run", tmp_path / "named")
    start = {"model.path": str(tmp_path / "run/model"), "train.steps": 1}
    on_ranks(1, train, "rl", recipe("rl", "rl", start))
    assert metrics(tmp_path / "rl")[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    "own",
    [
        {"latent.heads": False},
        {"sft.steps_per_stage": 1},
        {"sft.last_stage": 0},
        {"parts.latent": "ds_latent.parts:ProjectionHead"},
    ],
)
def test_no_preset_mixes_into_a_method_of_one_s_own(plain, own):
    sft = make_job("sft", plain(changes=own)).config.sft
    assert (sft.method, sft.forced_share, sft.transplant) == (None, 0, False)


@pytest.mark.parametrize("method", [None, "atp-latent", "pause"])
def test_a_run_resumes_with_the_method_that_it_began_with(on_ranks, plain, tmp_path, method):
    began = {"sft.method": method} if method else {"latent.heads": True}
    on_ranks(1, train, "sft", plain("whole", began))
    assert on_ranks(1, train, "sft", plain("run", began), 1) == [75]
    on_ranks(1, train, "sft", plain())
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert settings_of(tmp_path / "run")["method"] == method


def test_further_sft_keeps_the_model_s_method_and_options(on_ranks, plain, models, tmp_path):
    wider = {"name": "ds_latent.parts:SoftTokens", "places": 3}
    on_ranks(1, train, "sft", plain("first", {"sft.method": DEFAULT_PRESET, "parts.latent": wider}))
    on_ranks(1, train, "sft", plain("run", {"model.path": str(tmp_path / "first/model")}))
    assert settings_of(tmp_path / "run")["parts"]["latent"]["options"]["places"] == 3
    assert metrics(tmp_path / "run")[0]["transplant_loss"] > 0
    older = plain("older", {"model.path": str(models["llama"])})
    assert make_job("sft", older).config.sft.method is None


@pytest.mark.parametrize(
    ("last", "answer", "expected"),
    [
        ("<<48+24=72>>", "72", True),
        ("So it is 72.", "72", True),
        ("-5", "-5", True),
        ("Thus Sally is a wumpus.", "Sally is a wumpus.", True),
        ("<<48+124=172>>", "72", False),
        ("<<72+1=73>>", "72", False),
        ("<<3-8=-5>>", "5", False),
        ("<<1/2=0.5>>", "5", False),
        ("<<500*2=1000>>", "1,000", True),
        ("<<9*2=18.00>>", "18", True),
        ("She has 3 + 4 = 7 clips.", "7", True),
        ("A train needs 9 hours", "A", False),
        ("Every impus is a wumpus.", "Sally is a wumpus.", False),
    ],
)
def test_which_steps_hold_their_answer(last, answer, expected):
    assert ends_with_answer(Problem(0, "?", ("first", last), answer)) == expected


def test_an_answer_that_no_step_holds_stays_behind_its_question(on_ranks, plain, tmp_path):
    rows = [row | {"answer": "0" if row["answer"] != "0" else "1"} for row in tiny.arithmetic(4)]
    data = {"data.train": str(tiny.write_rows(tmp_path / "other.jsonl", rows))}
    on_ranks(1, train, "sft", plain("run", data))
    first = metrics(tmp_path / "run")[0]
    assert first["text_loss"] > 0
    assert not first["transplant_loss"]


def test_spelt_thoughts_are_the_worked_steps_and_reach_rewards(on_ranks, plain, recipe, tmp_path):
    rows = tiny.arithmetic(4)
    data = {"data.train": str(tiny.write_rows(tmp_path / "four.jsonl", rows))}
    by_heart = {"train.steps": 120, "train.lr": 0.01}
    by_heart["model.path"] = str(tiny.write_lm(tmp_path / "lm", eos_token_id=0))
    on_ranks(1, train, "sft", plain("run", data | by_heart))
    said = LatentReasoner.from_pretrained(tmp_path / "run/model").generate(
        [row["question"] for row in rows]
    )
    assert [one.thoughts for one in said] == [row["steps"] for row in rows]
    rl = data | {"model.path": str(tmp_path / "run/model"), "train.steps": 1}
    on_ranks(
        2, train, "rl", recipe("rl", "rl", rl | {"reward.coherence": 1, "engine.zero_stage": 3})
    )
    assert metrics(tmp_path / "rl")[0]["coherence"] > 0.5
    with pytest.raises(SharedError, match="has no explainer"):
        on_ranks(1, train, "rl", recipe("rl", "anchored", rl | {"rl.anchor_weight": 1}))


def test_naming_an_explainer_gives_one_and_further_sft_keeps_it(on_ranks, plain, tmp_path):
    on_ranks(1, train, "sft", plain("first", {"model.explainer_layers": 1}))
    on_ranks(1, train, "sft", plain("run", {"model.path": str(tmp_path / "first/model")}))
    assert (tmp_path / "run/model/explainer").is_dir()


def test_naming_the_method_that_would_be_taken_changes_nothing(on_ranks, plain, tmp_path):
    def assert_same(name, changes):
        named = plain(name, changes | {"sft.method": DEFAULT_PRESET})
        assert make_job("sft", named).config == make_job("sft", plain(name, changes)).config

    wider = {"name": "ds_latent.parts:SoftTokens", "places": 8}
    own = {"model.explainer_layers": 1, "parts.latent": wider, "sft.forced_share": 0.5}
    assert_same("first", own)
    on_ranks(1, train, "sft", plain("first", own))
    assert_same("first", {})
    assert_same("further", {"model.path": str(tmp_path / "first/model")})


@pytest.mark.parametrize(("given", "expected"), [(None, 5), (3, 3)])
def test_a_thought_gets_room_for_the_data_s_steps(plain, tmp_path, given, expected):
    def row(terms):
        return {"question": "1", "steps": [f"<<{'+'.join('1' * terms)}=8>>"], "answer": "8"}

    # Of 7, 19 and 41 tokens.
    data = tiny.write_rows(tmp_path / "long.jsonl", [row(2)] * 80 + [row(8)] * 18 + [row(19)] * 2)
    settings = plain("run", {"data.train": str(data), "latent.per_thought": given})
    assert untrained(settings | {"latent.max_thoughts": 2}).spec.settings.per_thought == expected
