"""LoRA in SFT and RL: what is trained, what is stored, and what an export computes."""

import pytest
import torch
from support.runs import assert_same_run, metrics, optimizer_state, train, weights
from torch.testing import assert_close

from ds_latent import Callback, LatentReasoner

LORA = {"model.lora_rank": 2, "train.lr": 1e-2}


def thoughts_of(model):
    generations = model.generate("7+5-3", temperature=1, samples=4)
    return [(g.trace.latents.tolist(), g.tokens, g.explain_logprob or 0) for g in generations]


class Thinker(Callback):
    def on_end(self, state, model):
        self.thoughts = thoughts_of(state)


def train_and_think(world, command, settings):
    train(world, command, settings, callbacks=[thinker := Thinker()])
    return thinker.thoughts


@pytest.mark.parametrize(("command", "architecture"), [("sft", "gpt2"), ("rl", "llama")])
def test_the_export_is_the_trained_model_with_its_adapters_merged(
    on_ranks, recipe, models, tmp_path, command, architecture
):
    settings = recipe(command, "run", LORA | {"model.path": str(models[architecture])})
    (trained,) = on_ranks(1, train_and_think, command, settings)
    exported = thoughts_of(LatentReasoner.from_pretrained(tmp_path / "run/model"))
    assert_close(exported, trained, rtol=1e-3, atol=1e-3)

    stored = optimizer_state(tmp_path / "run/checkpoints/step-4")
    assert all("lora_" in name or "_head." in name for name in stored)
    before, after = weights(models[architecture]), weights(tmp_path / "run/model")
    assert before.keys() == after.keys()
    changes = {k: after[k] - before[k] for k in before if "model.safetensors" in k}
    changed = {key: change for key, change in changes.items() if change.any()}
    assert {int(torch.linalg.matrix_rank(c, atol=1e-5)) for c in changed.values()} == {2}
    assert any(key.startswith("explainer") for key in changed) == (command == "sft")


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("command", ["sft", "rl"])
def test_two_ranks_equal_one_and_resume_exactly(on_ranks, recipe, tmp_path, command, stage):
    changes = LORA | {"train.steps": 2, "rl.kl_weight": 0.1, "train.lr": 1e-3}
    on_ranks(1, train, command, recipe(command, "one", changes))
    changes["engine.zero_stage"] = stage
    on_ranks(2, train, command, recipe(command, "two", changes))
    norms = [[line["grad_norm"] for line in metrics(tmp_path / run)] for run in ("two", "one")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    on_ranks(2, train, command, recipe(command, "resumed", changes), 1)
    on_ranks(2, train, command, recipe(command, "resumed", changes))
    assert_same_run(tmp_path / "resumed", tmp_path / "two")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_bf16_merges_into_the_fp32_weights(on_ranks, recipe, models, tmp_path, stage):
    changes = LORA | {"engine.precision": "bf16", "engine.zero_stage": stage, "train.lr": 0}
    on_ranks(2, train, "sft", recipe("sft", "run", changes | {"train.steps": 1}))
    before, after = weights(models["llama"]), weights(tmp_path / "run/model")
    assert all(torch.equal(after[key], before[key]) for key in before if "model.safe" in key)
