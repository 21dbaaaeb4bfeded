"""No chain of thought, text chain of thought, Coconut and SIM-CoT, on the one loop."""

import pytest
import torch
from support import reference, tiny
from support.runs import lines, metrics, read_inputs, train

from ds_latent import LatentReasoner
from ds_latent.common.errors import SharedError
from ds_latent.config.loading import load_config
from ds_latent.trainer.build import starting_reasoner
from ds_latent.trainer.start import fresh_start

ROWS = [
    {"question": "2+1+1", "steps": ["<<2+1=3>>", "<<3+1=4>>"], "answer": "4"},
    {"question": "5-2", "steps": ["<<5-2=3>>"], "answer": "3"},
]
NO_EXPLAINER = {"sft.explainer_weight": 0}
LATENT = {"latent.heads": False, "latent.max_thoughts": 2, "sft.first_stage": 2}
# The settings, the latents, and whether the steps stay text.
BASELINES = {
    "no chain": (NO_EXPLAINER | {"latent.max_thoughts": 0}, 0, False),
    "text chain": (NO_EXPLAINER | {"sft.last_stage": 0}, 0, True),
    "Coconut": (NO_EXPLAINER | LATENT, 4, False),
    "SIM-CoT": (LATENT, 4, False),
}


@pytest.fixture
def baseline(recipe, bases, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    common = {"model.path": str(bases["llama"]), "data.train": str(data), "train.batch_size": 2}
    common |= {"sft.first_stage": None, "prompt.max_answer_tokens": 4, "train.steps": 2}
    return lambda name: recipe("sft", "run", common | BASELINES[name][0])


def plain_losses(reasoner, n_latents, writes_steps):
    lm, tokenizer = reasoner.policy.lm, reasoner.spec.policy.tokenizer
    text, explained = [], []
    for row in ROWS:
        vectors = reference.embed(lm, tokenizer.encode(row["question"] + "\n<|start-latent|>"))
        for slot in range(n_latents):
            vectors.append(reference.forward(lm, vectors)[0])
            if reasoner.explainer and slot % 2:
                step = [*row["steps"], ""][slot // 2]
                losses = reference.text_losses(
                    reasoner.explainer.lm, vectors[-2:], tokenizer, step, 1
                )
                explained.append(sum(losses))
        vectors += reference.embed(lm, tokenizer.encode("<|end-latent|>"))
        written = "".join(f"{step}\n" for step in row["steps"] * writes_steps)
        text += reference.text_losses(lm, vectors, tokenizer, f"{written}### {row['answer']}")
    return sum(text) / len(text) + sum(explained) / max(1, len(explained))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", BASELINES)
def test_loss_and_gradient_are_the_papers(on_ranks, baseline, tmp_path, name, stage):
    settings, (_, n_latents, writes_steps) = baseline(name), BASELINES[name]
    on_ranks(2, train, "sft", settings | {"engine.zero_stage": stage})
    start, spec = fresh_start(read_inputs("sft", load_config("sft", settings)), "fp32")
    reasoner = starting_reasoner(spec, start.config)
    (loss := plain_losses(reasoner, n_latents, writes_steps)).backward()
    norm = torch.nn.utils.clip_grad_norm_(reasoner.parameters(), 1.0)
    first = metrics(tmp_path / "run")[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-3)

    trained = LatentReasoner.from_pretrained(tmp_path / "run/model")
    assert {g.n_latents for g in trained.generate("5-2", temperature=1, samples=4)} == {n_latents}
    assert (trained.explainer is not None) == (name == "SIM-CoT")
    assert lines(tmp_path / "run/eval.jsonl")[-1]["n_latents"] == n_latents


def test_coconut_takes_rl_without_a_density(on_ranks, baseline, recipe, tmp_path):
    on_ranks(1, train, "sft", baseline("Coconut"))
    changes = {"model.path": str(tmp_path / "run/model")}
    with pytest.raises(SharedError, match=r"no explainer: set reward\.coherence to 0"):
        on_ranks(1, train, "rl", recipe("rl", "rl", changes))
    changes["reward.coherence"] = 0
    with pytest.raises(SharedError, match=r"the latents of .* have no density"):
        on_ranks(1, train, "rl", recipe("rl", "rl", changes | {"rl.latent_gradient": "score"}))
    on_ranks(2, train, "rl", recipe("rl", "rl", changes))
    assert all(line["grad_norm"] > 0 for line in metrics(tmp_path / "rl"))
