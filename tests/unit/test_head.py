"""Known tokens' log-probabilities, by blocks of the vocabulary, against plain log_softmax."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ds_latent.model.kernels import head as kernel
from ds_latent.model.kernels.head import Picks, Top, capped, tune_head
from ds_latent.model.kernels.linear import pooled_gradients


def plain(head, hidden, picks):
    logits = nn.functional.linear(hidden, head.weight, head.bias).float()
    return (capped(logits, picks.cap) / picks.temperature).log_softmax(1)[picks.rows, picks.tokens]


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("kept", [0, 2000, 2**26])
@pytest.mark.parametrize(("bias", "temperature", "cap"), [(False, 1, None), (True, 0.7, 1.5)])
def test_values_and_gradients_are_log_softmax_s(monkeypatch, pooled, kept, bias, temperature, cap):
    monkeypatch.setattr(kernel, "_CPU_BLOCK", 7 * 128)
    monkeypatch.setattr(kernel, "_KEPT", kept)
    torch.manual_seed(0)
    head, hidden = nn.Linear(16, 515, bias), torch.randn(7, 16, requires_grad=True)
    tune_head(head)
    # A row without a pick, one with several, a pick twice, and both ends of a block.
    rows, tokens = torch.tensor([[0, 1, 1, 1, 2, 4, 5, 6], [0, 127, 128, 128, 514, 511, 512, 3]])
    picks, weights = Picks(rows, tokens, temperature, cap), torch.randn(8)

    def outcome(score):
        with pooled_gradients() if pooled else nullcontext():
            values = score(hidden) + score(2 * hidden)
            loss = values @ weights + head(hidden).square().mean()
        return values, torch.autograd.grad(loss, [hidden, *head.parameters()])

    torch.testing.assert_close(
        outcome(lambda states: head(states, wanted=picks)),
        outcome(lambda states: plain(head, states, picks)),
    )


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(("bias", "cap"), [(False, None), (True, 1.5)])
def test_the_largest_logits_and_their_gradients_are_topk_s(monkeypatch, pooled, bias, cap):
    monkeypatch.setattr(kernel, "_KEPT", 3 * 515)
    torch.manual_seed(0)
    head, hidden = nn.Linear(16, 515, bias), torch.randn(7, 16, requires_grad=True)
    tune_head(head)
    weights, picks = torch.randn(7, 5), Picks(torch.arange(7), torch.arange(7), 1, cap)

    def outcome(largest):
        with pooled_gradients() if pooled else nullcontext():
            (scores, tokens), (more, _) = largest(hidden), largest(-hidden)
            loss = ((scores + more) * weights).sum() + head(hidden, wanted=picks).sum()
        return scores, tokens, torch.autograd.grad(loss, [hidden, *head.parameters()])

    torch.testing.assert_close(
        outcome(lambda states: head(states, wanted=Top(5, cap))),
        outcome(lambda states: capped(nn.Linear.forward(head, states), cap).topk(5)),
    )


def test_no_rows_give_a_gradient_of_zero():
    head, nothing = nn.Linear(4, 300), torch.zeros(0, dtype=torch.long)
    tune_head(head)
    head(torch.zeros(0, 4), wanted=Picks(nothing, nothing, 1, None)).sum().backward()
    assert not head.weight.grad.any()
    assert not head.bias.grad.any()


def test_bf16_is_exact_enough_where_logits_lie_near_minus_100():
    torch.manual_seed(0)
    head, hidden = nn.Linear(64, 3000, bias=False), 3 * torch.randn(50, 64)
    head.weight.data[:, 0], hidden[:, 0] = -1, 100
    head, hidden = head.bfloat16(), hidden.bfloat16()
    tune_head(head)
    exact = (hidden.float() @ head.weight.float().T).log_softmax(1)
    picks = Picks(torch.arange(50), exact.exp().multinomial(1)[:, 0], 1, None)
    wanted = exact[picks.rows, picks.tokens]
    assert (head(hidden, wanted=picks) - wanted).abs().max() < 0.01
    assert (plain(head, hidden, picks) - wanted).abs().max() > 0.1


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize("count", [64, 640])
def test_memory_is_bounded_at_llama_s_vocabulary_whatever_the_rows(monkeypatch, count):
    monkeypatch.setattr(kernel, "_KEPT", 2**21)
    head, hidden = nn.Linear(4, 128_259, bias=False), torch.randn(count, 4, requires_grad=True)
    tune_head(head)
    picks, saved = Picks(torch.arange(count), torch.arange(count) * 200, 1, None), []

    def save(tensor):
        saved.append(tensor.numel())
        return tensor

    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(save, lambda t: t):
        head(hidden, wanted=picks).sum().backward()
    assert largest.elements <= 2**20
    assert 2**20 < sum(saved) <= 2**21 + 10 * count


def test_mixing_tokens_keeps_no_logits_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(kernel, "_KEPT", 2**20)
    head, hidden = nn.Linear(4, 128_259, bias=False), torch.randn(64, 4, requires_grad=True)
    tune_head(head)
    with Largest() as largest, pooled_gradients():
        head(hidden, wanted=Top(10, None))[0].sum().backward()
    assert largest.elements <= 2**20
