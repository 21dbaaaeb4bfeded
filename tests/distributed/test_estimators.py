"""Each estimator's mean gradient, from a real step, against the gradient of the expected reward.

The model thinks once or not at all and writes one token, so the expectation is an exact sum over
its choices and an average over the latent's noise.
"""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from support import tiny
from support.runs import opened, optimizer_state

from ds_latent import LatentReasoner
from ds_latent.methods.grpo import minibatches
from ds_latent.rewards.grading import Grader
from ds_latent.rewards.scoring import Reward

QUESTION, GROUP, GROUPS, DRAWS = "7+5", 4, 5000, 50_000
GRADE = Grader()(None, "", None)


def answer_reward(token, thought):
    return (token % 2) * (1 + thought) + thought


def thought_reward(latent):
    return latent.tanh().sum(-1)


def score(pairs, group_size):
    rewards = []
    for _, g in pairs:
        read = float(thought_reward(g.latents).sum())
        rewards.append(Reward(answer_reward(g.tokens[0], g.n_thoughts) + read, read, GRADE))
    return rewards


def one_step(world, settings):
    summed = patch.object(minibatches, "action_weights", lambda n, _: [1 / len(n)] * len(n))
    with opened(world, "rl", settings) as loop, summed:
        loop.learner.method.scorer = score
        loop.train()


@cache
def expected_gradient(model, through_answer, through_thought):
    """The flags say where the latent passes a gradient on."""
    reasoner = LatentReasoner.from_pretrained(model)
    policy, (prompt,) = reasoner.policy, reasoner.spec.prompts([QUESTION])
    lm, end = policy.lm, reasoner.spec.limits.end_latent
    before, after = lm.get_input_embeddings()(torch.tensor([*prompt, end]))[None].split(
        len(prompt), 1
    )

    def expected_answer_reward(*vectors):
        rows = torch.cat([v.expand(len(vectors[-2]), -1, -1) for v in vectors], 1)
        chances = lm(inputs_embeds=rows, logits_to_keep=1).logits[:, 0].softmax(-1)
        return chances @ answer_reward(torch.arange(chances.shape[1]), len(vectors) - 2).float()

    hidden = lm.model(inputs_embeds=before).last_hidden_state[0, -1]
    mean, log_variance = policy.latent_head(hidden, lm)
    noise = torch.randn(DRAWS // 2, policy.width, generator=torch.Generator().manual_seed(0))
    latents = mean + (log_variance / 2).exp() * torch.cat([noise, -noise])
    fed, read = (
        latents if flag else latents.detach() for flag in (through_answer, through_thought)
    )
    go_on, stop = policy.stop_head.fc(fed).softmax(-1).T
    thinking = expected_answer_reward(before, fed[:, None], after) + thought_reward(read)
    (stop * expected_answer_reward(before, after) + go_on * thinking).mean().backward()
    return {
        f"policy.{name}": torch.zeros(w.numel()) if w.grad is None else w.grad.to_dense().flatten()
        for name, w in policy.named_parameters()
    }


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "intermediate_size": 4, "head_dim": 2}
    base = tiny.write_lm(root / "base", initializer_range=0.7, **sizes)
    shape = {"latent.per_thought": 1, "latent.max_thoughts": 1, "prompt.max_answer_tokens": 1}
    reasoner = tiny.make_reasoner(base, **shape)
    # A stop head that heeds its latent, so that the estimators' targets lie far apart.
    first, _, last = reasoner.policy.stop_head.fc
    first.weight.data, last.weight.data = (
        2 * torch.eye(4),
        torch.tensor([[1.0, -1, 1, -1], [0] * 4]),
    )
    reasoner.policy.latent_head.mean.weight.data *= 0.2
    reasoner.save_pretrained(root / "model")
    return root / "model"


TARGETS = {
    "score": (True, True),
    "mixed": (True, True),
    # It misses what the latent earns from a reward that reads it.
    "pathwise": (True, False),
    "none": (False, False),
}


@pytest.mark.parametrize("estimator", TARGETS)
def test_the_mean_gradient_is_the_expected_one(on_ranks, recipe, small, tmp_path, estimator):
    data = tiny.write_rows(tmp_path / "one.jsonl", [{"question": QUESTION, "answer": "12"}])
    changes = {"model.path": str(small), "data.train": str(data), "reward.coherence": 0}
    changes |= {"train.steps": 1, "train.batch_size": GROUPS, "train.max_grad_norm": 1e9}
    changes |= {"rl.group_size": GROUP, "rl.scale_advantages": False, "reward.functions": []}
    on_ranks(1, one_step, recipe("rl", "run", changes | {"rl.latent_gradient": estimator}))
    state = optimizer_state(tmp_path / "run/checkpoints/step-1")
    # AdamW's first moment is a tenth of the loss's gradient. A rollout is in its own baseline.
    found = torch.cat([-10 * moment for _, moment, _ in state.values()]) * GROUP / (GROUP - 1)

    def error(target):
        expected = torch.cat([expected_gradient(small, *target)[name] for name in state])
        return float((found - expected).norm() / expected.norm())

    own = TARGETS[estimator]
    assert error(own) < 0.1
    assert min(map(error, set(TARGETS.values()) - {own})) > 0.25
