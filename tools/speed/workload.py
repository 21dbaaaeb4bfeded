"""What both sides of a comparison share: the problems, the lengths, and how a step is timed."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from plain_step import now

from ds_latent.data.problems import Problem, read_problems

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THOUGHTS, PER_THOUGHT, ANSWER_TOKENS = 3, 2, 4
POSITIONS = THOUGHTS * PER_THOUGHT + ANSWER_TOKENS
"""After the question, in evaluation and in `generate`."""


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    parser.add_argument("--prompts", type=int, required=True, help="the first so many problems")
    parser.add_argument("--repeat", type=int, default=3, help="timed runs, after one warm-up")
    return parser


def problems_of(args: argparse.Namespace) -> list[Problem]:
    return read_problems(args.questions)[: args.prompts]


def seconds_of(action: Callable[[], object], repeat: int) -> float:
    """The median, after one warm-up."""
    times = []
    for _ in range(1 + repeat):
        start = now()
        action()
        times.append(now() - start)
    return median(times[1:] or times)


def report(**figures: object) -> None:
    print(json.dumps(figures))
