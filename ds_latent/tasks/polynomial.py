"""Polynomial iteration (Liang and Pan, arXiv 2602.00449).

From x1 ... xk, the steps are s1 = x1 and s(t) = s(t-1) * x(t) + 1, modulo m. A prime m leaves no
shortcut, so a model must carry each step to the next.
"""

import random
from functools import partial
from itertools import accumulate

from ds_latent.common.errors import UserError
from ds_latent.tasks.task import Row, Shape, Task, draw_distinct, numbers


def polynomial(
    seed: int = 0, length: int = 8, modulus: int = 41, worked: int | None = None
) -> Task:
    """Every length up to `length` has as many worked draws, so short problems recur.

    The other splits have the full length only.
    """
    rng, taken = random.Random(seed), set[str]()
    draw = partial(_draw, rng, modulus)
    sizes = {"test": 1000, "val": 250, "rl": 2500}
    if (modulus - 1) ** length < 2 * sum(sizes.values()):
        raise UserError(
            f"modulus {modulus} and length {length} give too few different problems to hold "
            f"{sum(sizes.values())} out; raise one of them"
        )
    splits = {name: draw_distinct(partial(draw, length), n, taken) for name, n in sizes.items()}
    splits["sft"] = []
    while len(splits["sft"]) < (worked or 2500 * length):
        if (row := draw(len(splits["sft"]) % length + 1))["question"] not in taken:
            splits["sft"].append(row)
    return Task(splits, numbers(range(modulus)), Shape("gpt2", layers=3, heads=2, width=128))


def _draw(rng: random.Random, modulus: int, length: int) -> Row:
    inputs = [rng.randint(1, modulus - 1) for _ in range(length)]
    steps = numbers(accumulate(inputs, lambda state, x: (state * x + 1) % modulus))
    return {"question": " ".join(numbers(inputs)), "steps": steps, "answer": steps[-1]}
