"""A rollout as a line of RUN/rollouts/<step>.jsonl, and a step's rollouts as metrics."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from ds_latent.common.averages import mean
from ds_latent.evaluation.rows import averages, measures
from ds_latent.methods.rollouts.rollout import Rollout

# The first six are verl's, so that its viewers open our files.
_FIELDS: dict[str, Callable[[Rollout], Any]] = {
    "input": lambda r: r.problem.question,
    "output": lambda r: r.generation.output,
    "gts": lambda r: r.problem.answer,
    "score": lambda r: r.reward.score,
    "step": lambda r: r.step,
    "uid": lambda r: f"{r.step}-{r.place}_{r.sample}_0",
    "index": lambda r: r.problem.index,
    "sample": lambda r: r.sample,
    "advantage": lambda r: r.advantage,
    "accuracy": lambda r: r.reward.grade.accuracy,
    "format": lambda r: r.reward.grade.format,
    "coherence": lambda r: r.reward.grade.coherence,
    "true_equations": lambda r: r.reward.grade.true_equations,
    "thoughts": lambda r: r.generation.thoughts,
    "n_latents": lambda r: r.generation.n_latents,
    "rollout_rank": lambda r: r.rollout_rank,
    "update_rank": lambda r: r.update_rank,
}
KEYS = tuple(_FIELDS)


def rollout_line(rollout: Rollout) -> dict[str, Any]:
    return {key: read(rollout) for key, read in _FIELDS.items()} | rollout.reward.extras


def rollout_metrics(rollouts: Sequence[Rollout]) -> dict[str, float | None]:
    generations = [rollout.generation for rollout in rollouts]
    groups = (group for _, group in groupby(rollouts, key=lambda r: r.place))
    metrics = {
        "reward": mean(r.reward.score for r in rollouts),
        **averages([measures(r.generation, r.reward.grade) for r in rollouts]),
        "tied_groups": mean(not any(r.advantage for r in group) for group in groups),
        "latent_noise": mean(g.latent_noise for g in generations),
        "explain_logprob": mean(g.explain_logprob for g in generations),
    }
    for key in sorted({key for r in rollouts for key in r.reward.extras}):
        values = [r.reward.extras.get(key) for r in rollouts]
        if all(isinstance(value, int | float | None) for value in values):
            metrics[key if key.startswith("reward/") else f"extra/{key}"] = mean(values)
    return metrics
