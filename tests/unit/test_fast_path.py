"""The cached, tree-shaped trajectory against the slow reference, and what it must not compute."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import reference, tiny
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from ds_latent import LatentReasoner
from ds_latent.methods.grpo.objective import ByKind, LogProbs, rollout_losses
from ds_latent.model.decoding import Request
from ds_latent.model.kernels.head import tune_head
from ds_latent.model.kernels.linear import pooled_gradients, tune_linear_layers
from ds_latent.model.kernels.tree_cache import MOST_BRANCHES
from ds_latent.model.noise import noise_key
from ds_latent.model.replay import replay
from ds_latent.model.stop_rules import STOP
from ds_latent.model.trajectory import Trajectory
from ds_latent.trainer.build import recompute_layers
from ds_latent.trainer.microbatches import cut_microbatches

QUESTIONS = ["7+5", "12-3+4-9+1", "3+3-2"]
GROUP = 5
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=tiny.ARCHITECTURES)
def reasoner(request, bases):
    return tiny.make_reasoner(bases[request.param])


def requests_for(reasoner):
    return [
        Request(place, prompt, [noise_key(0, 1, place, sample) for sample in range(GROUP)])
        for place, prompt in enumerate(reasoner.spec.prompts(QUESTIONS))
    ]


def slow_twin(reasoner, generation, temperature):
    trajectory, limits = generation.trajectory, reasoner.spec.limits
    return reference.roll_out(
        reasoner.policy, limits, trajectory.prompt, trajectory.noise_key, temperature
    )


def gradients(module, loss):
    module.zero_grad()
    loss.backward()
    named = module.named_parameters()
    return {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in named}


@contextmanager
def rows_through(module):
    """How many positions each call of the module gets."""
    counts = []
    hook = module.register_forward_pre_hook(lambda _, given: counts.append(given[0].shape[-2]))
    yield counts
    hook.remove()


@pytest.mark.parametrize("temperature", [None, 0.7])
def test_rollouts_equal_the_reference(reasoner, temperature):
    generations = reasoner.roll_out(requests_for(reasoner), temperature)
    if temperature:
        assert {g.n_thoughts for g in generations} >= {0, 1, 3}
        assert {g.truncated for g in generations} == {False, True}
    for generation in generations:
        slow, trace = slow_twin(reasoner, generation, temperature), generation.trace
        assert generation.tokens == slow.tokens
        assert generation.n_latents == len(slow.fed)
        assert_close(torch.from_numpy(trace.latents), torch.stack(slow.latents), **CLOSE)
        # They describe the distribution that was sampled, temperature included.
        expected = reference.log_probs(
            reasoner.policy, reasoner.spec.limits, slow, temperature or 1
        )
        found = trace.latent_log_probs, trace.stop_log_probs, trace.token_log_probs
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(torch.from_numpy(ours), torch.stack(theirs), **CLOSE)


@pytest.mark.parametrize("narrow", [False, True])
def test_explanations_equal_the_reference(bases, tmp_path, narrow):
    explainer = tiny.write_lm(tmp_path, "gpt2", hidden_size=16 if narrow else 32)
    reasoner = tiny.make_reasoner(bases["llama"], explainer)
    generations = reasoner.roll_out(requests_for(reasoner), 1.0)
    reasoner.explain(generations)
    lm_spec = reasoner.spec.explainer
    for generation in generations:
        latents = torch.from_numpy(generation.trace.latents[: generation.n_latents])
        slow = [
            reference.explain(reasoner.explainer, thought, lm_spec.eos, 5)
            for thought in latents.unflatten(0, (-1, 2))
        ]
        assert generation.thoughts == [lm_spec.decode(tokens).strip() for tokens, _ in slow]
        expected = np.mean([total for _, total in slow]) if slow else None
        assert generation.explain_logprob == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("estimator", ["pathwise", "score", "none"])
def test_loss_and_gradients_equal_the_reference_after_the_policy_moved(reasoner, estimator):
    policy, limits, temperature = reasoner.policy, reasoner.spec.limits, 0.7
    generations = reasoner.roll_out(requests_for(reasoner), temperature)
    slow = [slow_twin(reasoner, generation, temperature) for generation in generations]
    with torch.no_grad():
        old = [reference.rl_actions(policy, limits, r, temperature, estimator) for r in slow]
        for weight in policy.parameters():
            weight += 0.01 * torch.randn_like(weight)
    gains = torch.randn(len(slow))

    def joined(name):
        return torch.from_numpy(np.concatenate([getattr(g.trace, name) for g in generations]))

    fixed = None if estimator == "pathwise" else joined("latents")
    result = replay(policy, limits, [g.trajectory for g in generations], fixed, temperature)
    sampled = LogProbs(*(joined(f"{kind}_log_probs") for kind in ("latent", "stop", "token")))
    counts = [(g.trajectory.n_decisions(limits) + len(g.tokens), g.n_latents) for g in generations]
    shares = ByKind(*(gains / torch.tensor(counts).clamp(min=1).T))
    choices, latents = rollout_losses(result, sampled, shares, (0.8, 1.2), estimator == "score")
    expected = sum(
        reference.ppo_loss(reference.rl_actions(policy, limits, r, temperature, estimator), o, gain)
        for r, o, gain in zip(slow, old, gains, strict=True)
    )
    assert 0 < choices.clipped < choices.actions
    assert_close(choices.loss + latents.loss, expected, **CLOSE)
    found = gradients(policy, choices.loss + latents.loss)
    assert_close(found, gradients(policy, expected), rtol=1e-3, atol=1e-3)
    assert found["latent_head.mean.weight"].any() == (estimator != "none")


def test_each_position_is_computed_once_and_logits_only_for_tokens(bases):
    reasoner = tiny.make_reasoner(bases["llama"])
    policy, limits = reasoner.policy, reasoner.spec.limits
    requests = requests_for(reasoner)
    with rows_through(policy.lm.model.norm) as body, rows_through(policy.lm.lm_head) as logits:
        generations = reasoner.roll_out(requests, 1.0)
    tokens = sum(len(g.tokens) for g in generations)
    needed = sum(len(r.prompt) for r in requests) + sum(g.n_latents for g in generations) + tokens
    assert (sum(body), sum(logits)) == (needed, tokens)
    assert len(body) == 1 + max(g.n_latents + len(g.tokens) for g in generations)

    latents = torch.from_numpy(np.concatenate([g.trace.latents for g in generations]))
    for fixed, calls in ((latents, 1), (None, 1 + limits.max_latents)):
        with rows_through(policy.lm.model.norm) as body, rows_through(policy.lm.lm_head) as logits:
            replay(policy, limits, [g.trajectory for g in generations], fixed)
        assert (sum(body), sum(logits), len(body)) == (needed, tokens, calls)


def test_the_decode_budget_changes_nothing(bases):
    reasoner = tiny.make_reasoner(bases["gpt2"])
    questions = [row["question"] for row in tiny.arithmetic(12)]
    together = reasoner.generate(questions, temperature=1.0)
    reasoner.token_budget = 1
    alone = reasoner.generate(questions, temperature=1.0)
    assert [(g.output, g.thoughts) for g in alone] == [(g.output, g.thoughts) for g in together]


def attention_cells(action):
    """Of each attention call: how many pairs of a query and a key it weighs."""
    name = "scaled_dot_product_attention"
    with patch.object(torch.nn.functional, name, wraps=getattr(torch.nn.functional, name)) as spy:
        action()
    return [call.args[0].shape[:3].numel() * call.args[1].shape[2] for call in spy.call_args_list]


def test_one_questions_samples_cost_linear_work_and_bounded_memory(bases):
    reasoner = tiny.make_reasoner(bases["gpt2"], **{"latent.max_thoughts": 1})
    policy, limits = reasoner.policy, reasoner.spec.limits
    reasoner.token_budget = 300
    few, many = 2 * MOST_BRANCHES, 8 * MOST_BRANCHES

    def generate(samples):
        return reasoner.generate("7+5", explain=False, temperature=1.0, samples=samples)

    small, large = (attention_cells(partial(generate, samples)) for samples in (few, many))
    assert sum(large) < 6 * sum(small)
    assert max(large) < 2 * max(small)

    generations = generate(many)
    trajectories = [g.trajectory for g in generations]
    assert [trajectory.noise_key for trajectory in trajectories] == [
        noise_key(0, 0, 0, n) for n in range(many)
    ]
    assert generations[-1].tokens == slow_twin(reasoner, generations[-1], 1.0).tokens
    sampled = np.concatenate([g.trace.token_log_probs for g in generations])
    assert_close(
        replay(policy, limits, trajectories).token_log_probs, torch.tensor(sampled), **CLOSE
    )
    small, large = (
        attention_cells(partial(replay, policy, limits, trajectories[:size]))
        for size in (few, many)
    )
    assert sum(large) < 6 * sum(small)


def test_a_large_groups_repeated_prompts_count_against_the_token_budget(bases):
    reasoner = tiny.make_reasoner(bases["llama"])
    trajectories, limits = [Trajectory(0, [3] * 60, 0, [4], 0)] * 100, reasoner.spec.limits
    loads, alone = (
        [trajectory.load(2) for trajectory in trajectories],
        SimpleNamespace(rank=0, size=1),
    )
    with rows_through(reasoner.policy.lm.model.norm) as body:
        for micro in cut_microbatches(trajectories, loads, [0] * 100, limits, alone, 200):
            replay(
                reasoner.policy,
                limits,
                [trajectories[row] for row in micro.rows],
                torch.zeros(len(micro.rows), 32),
            )
    assert 100 < max(body) <= 200


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rows", [1, 40])
def test_large_logits_are_not_rounded_to_bf16(bias, rows):
    torch.manual_seed(0)
    head = torch.nn.Linear(64, 500, bias=bias)
    head.weight.data -= 1
    plain = copy.deepcopy(head.bfloat16()).float()
    tune_head(head)
    hidden = (2 + torch.randn(rows, 64)).bfloat16()
    expected = plain(hidden.float())
    assert expected.max() < -64
    with pooled_gradients():
        found = head(hidden)
    assert_close(found, expected, rtol=0, atol=0.01)
    gradient = gradients(head, found.sum())["weight"].float()
    assert_close(gradient, gradients(plain, expected.sum())["weight"], rtol=0.01, atol=0)


def test_long_answers_outgrow_the_cache_and_still_equal_the_reference(tmp_path):
    base = tiny.write_lm(tmp_path, eos_token_id=0)
    reasoner = tiny.make_reasoner(base, **{"prompt.max_answer_tokens": 60})
    generations = reasoner.roll_out(requests_for(reasoner), 1.0)
    assert max(len(g.tokens) for g in generations) > 40
    assert all(g.tokens == slow_twin(reasoner, g, 1.0).tokens for g in generations[::2])


@pytest.mark.parametrize("width", [300, 384, 800])
@pytest.mark.parametrize("kind", [Conv1D, torch.nn.Linear, partial(torch.nn.Linear, bias=False)])
def test_tuned_layers_of_real_size_give_plain_outputs_and_gradients(kind, width):
    torch.manual_seed(0)
    # In place, as some architectures treat a layer's output.
    plain = torch.nn.Sequential(kind(width, width), torch.nn.ELU(inplace=True))
    tune_linear_layers(tuned := copy.deepcopy(plain))
    inputs = [torch.randn(*rows, width) for rows in [(1, 40), (2, 3), (0,), (), (1, 1), (210,)]]
    inputs.append(torch.randn(width, 5).T)

    def loss(model):
        model(inputs[0])  # A call that nothing depends on.
        return sum(model(model(x)).square().sum() for x in inputs)

    with pooled_gradients():
        pooled = loss(tuned)
    assert_close(gradients(tuned, pooled), gradients(plain, loss(plain)), **CLOSE)
    with torch.no_grad():
        assert_close([tuned(x) for x in inputs], [plain(x) for x in inputs], **CLOSE)


def loop_loss(reasoner, trajectories):
    result = replay(reasoner.policy, reasoner.spec.limits, trajectories)
    return result.token_log_probs.sum() + result.stop_log_probs.sum()


@pytest.mark.parametrize("saving", ["pooling", "checkpointing"])
def test_a_loop_that_outgrows_its_cache_has_the_references_gradients(tmp_path, saving):
    base = tiny.write_lm(tmp_path, "qwen3", initializer_range=0.05)
    reasoner = tiny.make_reasoner(base, **{"latent.max_thoughts": 10})
    policy, limits = reasoner.policy, reasoner.spec.limits
    with torch.no_grad():
        policy.stop_head.fc[-1].bias[STOP] = -2.5
    generations = reasoner.roll_out(requests_for(reasoner), 1.0)
    assert max(g.n_thoughts for g in generations) == 10 > min(g.n_thoughts for g in generations)
    slow = [slow_twin(reasoner, generation, 1.0) for generation in generations]
    actions = [reference.rl_actions(policy, limits, r, 1.0, "pathwise") for r in slow]
    expected = gradients(policy, sum(part.sum() for _, parts in actions for part in parts))
    if saving == "checkpointing":
        recompute_layers(policy)
    with pooled_gradients() if saving == "pooling" else nullcontext():
        loss = loop_loss(reasoner, [g.trajectory for g in generations])
    assert_close(gradients(policy, loss), expected, rtol=1e-3, atol=1e-3)


def test_huge_attention_scores_on_uneven_trees_leave_gradients_finite(tmp_path):
    reasoner = tiny.make_reasoner(tiny.write_lm(tmp_path, "gpt2", initializer_range=3.0))
    trajectories = [g.trajectory for g in reasoner.roll_out(requests_for(reasoner), 1.0)]
    trajectories = [
        replace(trajectory, n_thoughts=row % 4) for row, trajectory in enumerate(trajectories)
    ]
    found = gradients(reasoner.policy, loop_loss(reasoner, trajectories))
    assert all(gradient.isfinite().all() for gradient in found.values())


def test_a_longer_latent_loop_keeps_no_more_copies_of_the_cache(tmp_path):
    base = tiny.write_lm(tmp_path, "gpt2", max_position_embeddings=512)
    reasoner = tiny.make_reasoner(base, **{"latent.max_thoughts": 10})

    def cached_bytes(thoughts):
        """Of what the backward pass keeps, the tensors that span the prompt's keys."""
        kept = {}

        def note(tensor):
            if tensor.dim() == 4 and tensor.shape[2] >= 400:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loop_loss(reasoner, [Trajectory(0, [3] * 400, thoughts, [4], 0)])
        return sum(storage.nbytes() for storage in kept.values())

    assert 0 < cached_bytes(10) == cached_bytes(1)


def test_a_tied_tables_gradient_is_never_copied(tmp_path):
    reasoner = tiny.make_reasoner(tiny.write_lm(tmp_path, "gpt2", vocab_size=77))
    shape = list(reasoner.policy.lm.get_input_embeddings().weight.shape)
    with pooled_gradients():
        loss = loop_loss(reasoner, [Trajectory(0, [3, 4], 1, [4], 0)])
    with torch.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    on_table = [event for event in profile.events() if shape in event.input_shapes]
    sums = [e.name for e in on_table if "add" in e.name and e.cpu_parent.name != "aten::add_"]
    # The head writes its gradient, and the lookup's is added to that.
    assert sums == ["aten::addmm_", "aten::add_"]


def test_the_latent_noise_is_the_heads_standard_deviation(models):
    reasoner = LatentReasoner.from_pretrained(models["llama"])
    policy, limits = reasoner.policy, reasoner.spec.limits
    generations = reasoner.generate("7+5", temperature=1, samples=6)
    sample, generation = max(enumerate(generations), key=lambda pair: pair[1].n_latents)
    prompt = generation.trajectory.prompt
    fed = reference.roll_out(policy, limits, prompt, noise_key(0, 0, 0, sample), 1).fed
    vectors = reference.embed(policy.lm, prompt)
    deviations = [
        reference.next_gaussian(policy, vectors + fed[:n]).stddev for n in range(len(fed))
    ]
    assert generation.latent_noise == pytest.approx(torch.stack(deviations).mean().item(), 1e-4)
