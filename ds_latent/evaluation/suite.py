"""Evaluate a model, or two against each other, on named sets of problems."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import TYPE_CHECKING

from ds_latent.common import files
from ds_latent.common.progress import working
from ds_latent.data.holdout import seen_by_old_model
from ds_latent.data.problems import Problem
from ds_latent.data.seen import are_seen, union
from ds_latent.evaluation.estimates import majority, mean_interval, paired, pass_at
from ds_latent.evaluation.rows import Row, grade_rows, summarise
from ds_latent.rewards import answers_match
from ds_latent.rewards.grading import Grader

if TYPE_CHECKING:
    from ds_latent.model.reasoner import LatentReasoner


@dataclass(frozen=True)
class Suite:
    sets: Mapping[str, Sequence[Problem]]
    grader: Grader
    temperature: float | None = None
    seed: int = 0
    samples: int = 1
    max_thoughts: int | None = None
    explain: bool = True

    def answer(self, reasoner: "LatentReasoner", model: str) -> list[Row]:
        """A row for each problem and sample, which names the reasoner as `model`."""
        spec = reasoner.spec.with_budget(self.max_thoughts)
        every = [problem for problems in self.sets.values() for problem in problems]
        spec.check_questions([p.origin for p in every], [p.question for p in every])
        rows = []
        for name, problems in self.sets.items():
            options = self.explain, self.temperature, self.seed, self.samples, self.max_thoughts
            said = reasoner.generate([problem.question for problem in problems], *options)
            with working("Grading the answers"):
                graded = grade_rows(problems, said, self.grader)
            known = union(spec.seen, seen_by_old_model(spec.settings.hold_outs, problems))
            is_whole = spec.settings.knows_all_seen
            found = [False] * len(problems) if known is None else are_seen(problems, known)
            seen = [is_seen or (False if is_whole else None) for is_seen in found]
            for number, row in enumerate(graded):
                place = number // self.samples
                row = {"model": model, "set": name, **row, "seen": seen[place]}
                columns = files.strict_json(problems[place].columns).items()
                rows.append(row | {f"data/{k}" if k in row else k: v for k, v in columns})
        return rows

    def report(self, rows: Sequence[Row], rival: Sequence[Row] = ()) -> Row:
        """Each set's summary under `sets`. At the top: the one set's, or the mean of all."""
        sets = {}
        for name in self.sets:
            own, theirs = ([row for row in found if row["set"] == name] for found in (rows, rival))
            sets[name] = self._summary(own)
            if theirs:
                sets[name]["against"] = self._summary(theirs) | paired(
                    _scores(own), _scores(theirs)
                )
        return _mean(list(sets.values())) | {"sets": sets}

    def _summary(self, rows: Sequence[Row]) -> Row:
        seen = [row["seen"] for row in rows if row["sample"] == 0]
        # A model from before format 3 may have seen more than it has on record.
        known = None if set(seen) == {None} else seen.count(True)
        summary = summarise(rows) | {"seen": known, "seen_unknown": seen.count(None)}
        return summary | (self._sampled(rows) if self.samples > 1 else {})

    def _sampled(self, rows: Sequence[Row]) -> Row:
        groups, size = list(_by_problem(rows)), self.samples
        rights = [round(sum(row["accuracy"] for row in group)) for group in groups]
        winners = [majority([row["answer"] for row in g], answers_match) for g in groups]
        ks = sorted({2**n for n in range(size.bit_length())} | {size})
        return {
            **{f"pass@{k}": fmean(pass_at(k, size, right) for right in rights) for k in ks},
            "majority": fmean(
                0 if winner is None else group[winner]["accuracy"]
                for group, winner in zip(groups, winners, strict=True)
            ),
        }


def _by_problem(rows: Sequence[Row]) -> Iterator[list[Row]]:
    return (list(group) for _, group in groupby(rows, key=lambda row: row["index"]))


def _scores(rows: Sequence[Row]) -> list[float]:
    return [fmean(row["accuracy"] for row in group) for group in _by_problem(rows)]


def _mean(summaries: list[Row]) -> Row:
    """Every set weighs the same, as in the papers' tables. Counts add up."""
    if len(summaries) == 1:
        return dict(summaries[0])
    merged: Row = {}
    for key in summaries[0]:
        values = [summary[key] for summary in summaries if summary[key] is not None]
        if key in ("count", "seen", "seen_unknown", "timed_out", "better", "worse"):
            merged[key] = sum(values) if values else None
        elif key.endswith("_interval"):
            centres = [summary[key.removesuffix("_interval")] for summary in summaries]
            merged[key] = mean_interval(centres, values)
        elif key == "against":
            merged[key] = _mean(values)
        else:
            merged[key] = fmean(values) if values and key != "p_value" else None
    return merged
