"""The gold answer's likelihood, with the number of thoughts as a hidden variable.

For each number k that is tried, let g be the probability of the gold answer after k thoughts, and s
that of stopping there. The weights w are the posterior over k, in proportion to (s + 0.1) * g, and
carry no gradient. The loss is the sum over k of -w * (log g + g * log s), where the factor g has no
gradient either: a problem that no k solves says nothing about when to stop.
"""

import math

import torch
from torch import Tensor

from ds_latent.model.kernels.indices import integers, run_sums, send, spans, take
from ds_latent.model.stop_rules import STOP
from ds_latent.trainer.terms import Batch, LossTerm

_EXPLORATION = 0.1
"""Added to s, so that a count that the stop rule has ruled out can still win."""
_NOT_TRIED = -1e30


class GoldLoss(LossTerm):
    def forward(self, batch: Batch) -> Tensor:
        gold, stop = _gold_log_probs(batch), _stop_log_probs(batch)
        with torch.no_grad():
            prior = torch.logaddexp(stop, stop.new_tensor(math.log(_EXPLORATION)))
            posterior = (prior + gold).softmax(1)
        return -(posterior * (gold + gold.detach().exp() * stop)).sum(1)


def _gold_log_probs(batch: Batch) -> Tensor:
    """[examples, thought limit + 1]: after so many thoughts, where that was tried."""
    tries = [(row, one) for row, e in enumerate(batch.examples) for one in e.continuations]
    sums = run_sums(batch.continuation_log_probs(), integers(len(one.tokens) for _, one in tries))
    rows, counts = integers(row for row, _ in tries), integers(one.n_thoughts for _, one in tries)
    return _table(batch, rows, counts, sums, _NOT_TRIED)


def _stop_log_probs(batch: Batch) -> Tensor:
    """[examples, thought limit + 1]: of going on for so many thoughts, and then stopping."""
    rows, thought = spans(integers(example.count("decision") for example in batch.examples))
    judged = take(batch.replay.latents, batch.replay.is_asked)
    both = batch.reasoner.policy.stop_log_probs(judged, thought, 1.0)
    going_on = _table(batch, rows, thought + 1, both[:, 1 - STOP], 0.0).cumsum(1)
    return going_on + _table(batch, rows, thought, both[:, STOP], 0.0)


def _table(batch: Batch, rows: Tensor, columns: Tensor, values: Tensor, blank: float) -> Tensor:
    shape = len(batch.examples), batch.reasoner.spec.limits.thought_limit + 1
    cells = send(rows, values.device), send(columns, values.device)
    return values.new_full(shape, blank).index_put(cells, values)
