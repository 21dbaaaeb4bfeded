"""The transplant test: put one problem's latents behind another's question, and see which wins."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ds_latent.evaluation.estimates import wilson
from ds_latent.evaluation.rows import Row
from ds_latent.model.decoding import Request
from ds_latent.model.generation import Generation
from ds_latent.rewards import answers_match

VERDICTS = ("latents", "question", "neither")


class Pair(NamedTuple):
    """Two generations whose answers differ."""

    host: Generation
    donor: Generation

    def request(self, group: int) -> Request:
        latents = self.donor.latents
        return Request(
            group, self.host.trajectory.prompt, [0], [len(latents)], [latents.flatten(0, 1)]
        )

    def verdict(self, result: Generation) -> str:
        """What the answer followed. The model's own answers count, right or wrong."""
        if _same(self.donor.answer, result.answer):
            return "latents"
        return "question" if _same(self.host.answer, result.answer) else "neither"


def find_pairs(generations: Sequence[Generation]) -> list[Pair]:
    """An answer's donor is the next generation, in a circle, with thoughts and another answer."""
    answered = [generation for generation in generations if generation.answer]
    pairs: list[Pair | None] = [None] * len(answered)
    # The nearest donor ahead, and the nearest with another answer than that one's.
    ahead: list[Generation] = []
    for place, host in reversed([*enumerate(answered)] * 2):
        others = [donor for donor in ahead if not _same(donor.answer, host.answer)]
        pairs[place] = Pair(host, others[0]) if others else None
        ahead = [host, *others[:1]] if host.n_thoughts else ahead
    return [pair for pair in pairs if pair]


def shares(verdicts: Sequence[str]) -> Row:
    """Each verdict's share and its 95% interval; None without pairs."""
    counts, total = Counter(verdicts), len(verdicts)
    found: Row = {"pairs": total}
    for name in VERDICTS:
        found[name] = counts[name] / total if total else None
        found[f"{name}_interval"] = list(wilson(found[name], total)) if total else None
    return found


def _same(one: str | None, other: str | None) -> bool:
    return one == other or answers_match(one or "", other)
