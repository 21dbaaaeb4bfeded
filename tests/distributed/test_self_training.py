"""Self-training on real engines, against the slow reference."""

import pytest
import torch
from support import preset_reference as slow
from support import tiny
from support.runs import assert_first_step, assert_same_run, metrics, rollouts, train

from ds_latent import LatentReasoner
from ds_latent.common.errors import SharedError

ROWS = tiny.arithmetic(12)
MIXED = [*(row | {"steps": None} for row in ROWS[:-1]), ROWS[-1]]
LAYOUTS = [(1, {}), *((2, {"engine.zero_stage": n, "engine.token_budget": 60}) for n in range(4))]
WEIGHTS = {"code_loss": 5}


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    """The settings of a run that learns the first half of the rows by heart."""
    folder = tmp_path_factory.mktemp("stretched")
    return {
        "model.path": str(tiny.write_lm(folder / "lm", eos_token_id=0)),
        "data.train": str(tiny.write_rows(folder / "rows.jsonl", ROWS[:6])),
        "run.dir": str(folder / "run"),
        "sft": {"method": "packed-tokens", "stretch": True},
        "latent.max_thoughts": 3,
        "prompt": {"max_answer_tokens": 4, "max_explanation_tokens": 8},
        "train": {"steps": 150, "batch_size": 6, "lr": 0.01},
        "engine.precision": "fp32",
    }


@pytest.fixture(scope="module")
def model(on_ranks, sft):
    on_ranks(1, train, "sft", sft)
    return sft["run.dir"] + "/model"


@pytest.fixture
def settings(recipe, model, tmp_path):
    common = {"model.path": model, "rl.objective": "self-training", "train.batch_size": len(ROWS)}
    common |= {"data.train": str(tiny.write_rows(tmp_path / "rows.jsonl", MIXED)), "train.steps": 2}
    common |= {"rl.group_size": 8, "reward.functions": []}
    return lambda name, changes=None: recipe("rl", name, common | (changes or {}))


@pytest.mark.parametrize(("ranks", "engine"), LAYOUTS)
def test_it_is_sft_on_the_kept_rollouts(on_ranks, settings, model, tmp_path, ranks, engine):
    on_ranks(ranks, train, "rl", settings("run", engine))
    said = rollouts(tmp_path / "run")[1]
    (worked,) = [line for line in said if line["index"] == len(ROWS) - 1]
    assert worked["thoughts"] != ROWS[-1]["steps"]
    kept = [k for k in said if k["accuracy"] == k["true_equations"] == k["coherence"] == 1]
    assert 1 < len(kept) < len(said) - 1 and worked not in kept
    assert metrics(tmp_path / "run")[0]["kept"] == len(kept) / (len(said) - 1)
    used = [line for line in said if line in kept or line is worked]
    assert used == [line for line in said if line["update_rank"] is not None]
    worked["thoughts"] = ROWS[-1]["steps"]
    rows = [{"question": k["input"], "steps": k["thoughts"], "answer": k["gts"]} for k in used]
    reasoner = LatentReasoner.from_pretrained(model)
    reasoner.explainer = None
    terms = slow.soft_tokens(reasoner, rows, 3, 2, stretch=True)
    assert_first_step(tmp_path / "run", terms, WEIGHTS, reasoner.parameters())


def test_it_resumes_exactly(on_ranks, settings, tmp_path):
    engine = {"engine.zero_stage": 3, "train.steps": 3}
    on_ranks(2, train, "rl", settings("whole", engine))
    assert on_ranks(2, train, "rl", settings("run", engine), 1) == [75, 75]
    on_ranks(2, train, "rl", settings("run", engine))
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_without_a_kept_rollout_nothing_is_learnt(on_ranks, settings, model, tmp_path):
    wrong = tiny.write_rows(tmp_path / "wrong.jsonl", [MIXED[0] | {"answer": "19-19"}])
    on_ranks(2, train, "rl", settings("run", {"data.train": str(wrong), "engine.zero_stage": 3}))
    found = [(m["kept"], m["loss"], m["grad_norm"]) for m in metrics(tmp_path / "run")]
    assert found == [(0, None, None)] * 2
    assert "nothing is learnt: no answer is right" in (tmp_path / "run/train.log").read_text()
    before, after = map(LatentReasoner.from_pretrained, (model, tmp_path / "run/model"))
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_other_latents_are_refused(on_ranks, settings, models, bases):
    plain = {"model.path": str(bases["llama"]), "parts.latent": "ds_latent.parts:SoftTokens"}
    with pytest.raises(SharedError, match="no trained explainer"):
        on_ranks(1, train, "rl", settings("plain", plain))
    with pytest.raises(SharedError, match="self-training needs a latent with codes"):
        on_ranks(1, train, "rl", settings("run", {"model.path": str(models["llama"])}))
