"""Evaluation during a run, on all ranks: the grades, and the transplant test."""

from collections.abc import Callable, Sequence
from functools import partial

from ds_latent.common import progress
from ds_latent.data.problems import Problem
from ds_latent.evaluation.rows import Row, grade_rows, summarise
from ds_latent.evaluation.transplants import find_pairs, shares
from ds_latent.model.decoding import Request
from ds_latent.model.generation import Generation
from ds_latent.rewards.grading import Grader
from ds_latent.trainer.learner import Learner

# An evaluation looks for a stop request after so many problems a rank.
EVALUATION_ROUND = 128
_MOST_TRANSPLANTED = 256


def validate(
    learner: Learner,
    problems: Sequence[Problem],
    grader: Grader,
    wants_stop: Callable[[], object],
    task: progress.Task,
) -> Row | None:
    """Each problem once, on one rank. None if a stop was asked for before the end."""
    world, rows, kept = learner.world, [], []
    for start in range(0, len(problems), EVALUATION_ROUND * world.size):
        if wants_stop():
            return None
        shared = range(len(problems))[start : start + EVALUATION_ROUND * world.size]
        places = shared[world.rank :: world.size]
        own = [problems[place] for place in places]
        prompts = learner.spec.prompts([problem.question for problem in own])
        requests = [Request(place, p, [0]) for place, p in zip(places, prompts, strict=True)]
        learner.explain(said := learner.roll_out(requests, None))
        rows += world.each(partial(grade_rows, own, said, grader))
        kept += [one for one in said if one.trajectory.group < _MOST_TRANSPLANTED]
        task.done += len(shared)
    summary = summarise([row for found in world.gather(rows) for row in found])
    return None if wants_stop() else summary | _transplant(learner, kept)


def _transplant(learner: Learner, said: list[Generation]) -> Row:
    world = learner.world
    every = [one for found in world.gather(said) for one in found]
    pairs = find_pairs(sorted(every, key=lambda one: one.trajectory.group))
    own = pairs[world.rank :: world.size]
    results = learner.roll_out([pair.request(group) for group, pair in enumerate(own)], None)
    verdicts = [pair.verdict(result) for pair, result in zip(own, results, strict=True)]
    found = shares([verdict for some in world.gather(verdicts) for verdict in some])
    follows = {f"follows_{name}": found[name] for name in ("latents", "question")}
    return follows | {"transplant_pairs": found["pairs"]}
