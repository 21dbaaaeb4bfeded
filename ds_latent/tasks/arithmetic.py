"""Chains of additions and subtractions that stay within 0 to 19."""

import random

from ds_latent.tasks.task import Row, Shape, Task, deal, numbers

LARGEST = 19
WORDS = ["<<", ">>", "+", "-", "=", *numbers(range(LARGEST + 1))]


def arithmetic(
    seed: int = 0,
    length: int = 5,
    worked: int = 1000,
    worked_length: int | None = None,
    layers: int = 2,
) -> Task:
    """Problems have 1 to `length` operations, and the worked ones at most `worked_length`."""

    def draw(rng: random.Random, split: str) -> Row:
        return draw_problem(rng, worked_length or length if split == "sft" else length)

    sizes = {"sft": worked, "test": 1000, "val": 250, "rl": 12000}
    return Task(deal(draw, sizes, seed), WORDS, Shape("llama", layers, heads=4, width=96))


def draw_problem(rng: random.Random, longest: int) -> Row:
    value = rng.randint(0, LARGEST)
    question, steps = str(value), []
    for _ in range(rng.randint(1, longest)):
        change = draw_change(rng, value)
        question += f"{change:+d}"
        steps.append(f"<<{value}{change:+d}={value + change}>>")
        value += change
    return {"question": question, "steps": steps, "answer": str(value)}


def draw_change(rng: random.Random, value: int) -> int:
    return rng.choice([d for d in range(-9, 10) if d and 0 <= value + d <= LARGEST])
