"""Signed sums (CoT2, arXiv 2505.23648): sign four digits for the smallest total from 0 up."""

import random
from itertools import accumulate, combinations_with_replacement, pairwise, permutations, product

from ds_latent.tasks.task import Row, Shape, Task, numbers

_DIGITS, _LENGTH = range(1, 10), 4
_SHARES = {"sft": 0.8, "test": 0.1, "val": 0.05, "rl": 0.05}


def signs(seed: int = 0) -> Task:
    """All 6,561 inputs. The orders of the same digits share an answer, and so a split."""
    rng, multisets = random.Random(seed), list(combinations_with_replacement(_DIGITS, _LENGTH))
    rng.shuffle(multisets)
    cuts = pairwise(round(s * len(multisets)) for s in accumulate(_SHARES.values(), initial=0.0))
    splits = {}
    for name, (start, end) in zip(_SHARES, cuts, strict=True):
        inputs = sorted({order for own in multisets[start:end] for order in permutations(own)})
        splits[name] = [_solve(digits) for digits in rng.sample(inputs, len(inputs))]
    reach = max(_DIGITS) * _LENGTH
    return Task(splits, numbers(range(-reach, reach + 1)), Shape("gpt2", 2, heads=2, width=32))


def _solve(digits: tuple[int, ...]) -> Row:
    """The steps are the partial sums of the first best pattern, trying plus before minus."""
    paths = (list(accumulate(signed)) for signed in product(*((d, -d) for d in digits)))
    steps = numbers(min((path for path in paths if path[-1] >= 0), key=lambda path: path[-1]))
    return {"question": " ".join(numbers(digits)), "steps": steps, "answer": steps[-1]}
