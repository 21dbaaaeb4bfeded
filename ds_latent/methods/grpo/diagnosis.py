"""Say once, with the likely cause, when an RL run cannot learn."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from ds_latent.methods.rollouts.rollout import Rollout

PATIENCE = 10
_NEARLY_ALL = 0.9
_CONSTANT_PART = {
    "accuracy": "The problems are too hard or too easy, or the answers need reward.matcher.",
    "coherence": "It needs thoughts that are equations; otherwise set reward.coherence to 0.",
}


class Diagnosis:
    def __init__(self, parts: Sequence[str]) -> None:
        """`parts` are the rewards that have a weight."""
        # A format that is always right has done its job; one that never is has its own warning.
        self._never_varied = [part for part in parts if part != "format"]
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()

    def observe(
        self, rollouts: Sequence[Rollout], metrics: Mapping[str, float | None], target: int
    ) -> list[str]:
        """The warnings that this step completes the evidence for."""
        patience = min(PATIENCE, target)
        found = [*_symptoms(metrics), *self._constant_parts(rollouts, metrics)]
        self._streaks = Counter({symptom: self._streaks[symptom] + 1 for symptom in found})
        due = [s for s in found if self._streaks[s] >= patience and s not in self._said]
        self._said.update(due)
        span = f"{patience} step" + "s" * (patience > 1)
        return [f"Warning: for {span}, {symptom}" for symptom in due]

    def _constant_parts(
        self, rollouts: Sequence[Rollout], metrics: Mapping[str, float | None]
    ) -> Iterator[str]:
        groups = [list(group) for _, group in groupby(rollouts, key=lambda r: r.place)]
        self._never_varied = [
            part
            for part in self._never_varied
            if all(len({r.reward.parts[part] or 0 for r in group}) == 1 for group in groups)
        ]
        for part in self._never_varied if metrics["tied_groups"] != 1 else ():
            cause = _CONSTANT_PART.get(part, "Check the function on the lines in rollouts/.")
            yield f"{part} was the same within every group, so it teaches nothing. {cause}"


def _symptoms(metrics: Mapping[str, float | None]) -> Iterator[str]:
    if metrics["tied_groups"] == 1:
        yield (
            "every group was tied, so the rewards gave no gradient. Unless the problems are all "
            "solved, they are too hard or the rollouts too alike: try a higher rl.temperature or "
            "rl.group_size."
        )
    if metrics["format"] == 0:
        yield (
            "no output was a well-formed `### answer`. Start from an SFT model that has finished "
            "its curriculum, and check prompt.max_answer_tokens."
        )
    # A step's first update cannot be clipped, so it does not count.
    later = 1 - 1 / max(1, metrics["updates"] or 0)
    for kind in ("latents", "tokens"):
        if later and (metrics[f"clipped_{kind}"] or 0) >= _NEARLY_ALL * later:
            yield (
                f"nearly every ratio of the {kind} was clipped after a step's first update. Lower "
                "train.lr, rl.updates_per_step or rl.epochs."
            )
