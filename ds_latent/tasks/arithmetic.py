"""The demo's task: short chains of additions and subtractions that stay within 0 to 19."""

import random
from typing import Any

LARGEST = 19


def draw_problem(rng: random.Random, longest: int) -> dict[str, Any]:
    value = rng.randint(0, LARGEST)
    question, steps = str(value), []
    for _ in range(rng.randint(1, longest)):
        change = rng.choice([d for d in range(-9, 10) if d and 0 <= value + d <= LARGEST])
        question += f"{change:+d}"
        steps.append(f"<<{value}{change:+d}={value + change}>>")
        value += change
    return {"question": question, "steps": steps, "answer": str(value)}


def draw_splits(
    sizes: dict[str, int], seed: int, longest: int = 3
) -> dict[str, list[dict[str, Any]]]:
    """No question occurs twice. Short chains are few, so earlier splits get most of them."""
    rng = random.Random(seed)
    distinct: dict[str, dict[str, Any]] = {}
    while len(distinct) < sum(sizes.values()):
        problem = draw_problem(rng, longest)
        distinct.setdefault(problem["question"], problem)
    problems = iter(distinct.values())
    return {name: [next(problems) for _ in range(size)] for name, size in sizes.items()}
