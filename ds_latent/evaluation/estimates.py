"""Intervals, pass@k, the majority vote and the paired test."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from statistics import NormalDist, fmean, stdev
from typing import Any

_Z = NormalDist().inv_cdf(0.975)
_MOST_COMPARED = 64


def wilson(share: float, count: int) -> tuple[float, float]:
    """A 95% interval that stays sound near 0 and 1."""
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt((share * (1 - share) + pull / 4) / count) / (1 + pull)
    return centre - reach if share > 0 else 0.0, centre + reach if share < 1 else 1.0


def mean_interval(values: Sequence[float], intervals: Sequence[Sequence[float]]) -> list[float]:
    """For the mean of independent estimates: their reaches add in squares, on each side."""
    below, above = (math.dist(values, ends) / len(values) for ends in zip(*intervals, strict=True))
    return [fmean(values) - below, fmean(values) + above]


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def majority(answers: Sequence[str | None], same: Callable[[str, str], bool]) -> int | None:
    """The first place of the commonest answer. The earlier answer wins a tie."""
    # A spelling is compared only with the commonest ones, so that the cost stays linear.
    places = {answer: place for place, answer in reversed(list(enumerate(answers))) if answer}
    votes: dict[str, int] = {}
    for answer, count in Counter(filter(None, answers)).most_common():
        leader = next(
            (known for known in islice(votes, _MOST_COMPARED) if same(known, answer)), answer
        )
        votes[leader] = votes.get(leader, 0) + count
        places[leader] = min(places[leader], places[answer])
    winner = max(votes, key=lambda answer: (votes[answer], -places[answer]), default=None)
    return None if winner is None else places[winner]


def paired(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    """Two models' scores on the same problems. The p-value is the exact two-sided sign test's."""
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    better, worse = sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)
    tail = sum(math.comb(better + worse, n) for n in range(min(better, worse) + 1))
    # One pseudo-problem each way, so that few problems give a wide interval.
    padded = [*gaps, 1.0, -1.0]
    reach = _Z * stdev(padded) / math.sqrt(len(padded))
    return {
        "difference": fmean(gaps),
        "difference_interval": [max(-1.0, fmean(padded) - reach), min(1.0, fmean(padded) + reach)],
        "better": better,
        "worse": worse,
        "p_value": min(1.0, 2 * tail / 2 ** (better + worse)),
    }
