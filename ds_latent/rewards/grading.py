"""What is measured of one output, in training and in evaluation alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from ds_latent.common.errors import UserError
from ds_latent.rewards.answers import compare_answers, extract_answer, is_well_formed
from ds_latent.rewards.equations import coherence
from ds_latent.rewards.functions import describe_raised, load_function
from ds_latent.rewards.truth import verdicts


@dataclass(frozen=True)
class Grade:
    accuracy: float | None
    """None without a gold answer."""
    timed_out: bool
    """The matcher gave up on the answer, which earns no accuracy."""
    format: float
    coherence: float | None
    """None where the thoughts were not decoded."""
    n_equations: int
    n_true: int

    @property
    def true_equations(self) -> float | None:
        return self.n_true / self.n_equations if self.n_equations else None


class Grader:
    def __init__(self, matcher: str | None = None) -> None:
        self._name = matcher
        self._matcher = load_function(matcher, self._error) if matcher else None

    def __call__(self, gold: str | None, output: str, thoughts: Sequence[str] | None) -> Grade:
        answer, found = extract_answer(output) or "", verdicts(thoughts or ())
        is_right = False if gold is None else self._match(gold, answer)
        return Grade(
            accuracy=None if gold is None else float(bool(is_right)),
            timed_out=is_right is None,
            format=float(is_well_formed(output)),
            coherence=None if thoughts is None else coherence(thoughts, answer),
            n_equations=len(found),
            n_true=sum(found),
        )

    def _match(self, gold: str, answer: str) -> bool | None:
        """None if it could not be decided in time."""
        if not (self._matcher and answer):
            return compare_answers(gold, answer)
        try:
            verdict = self._matcher(gold, answer)
        except (Exception, SystemExit) as error:
            raise self._error(describe_raised(error)) from None
        if verdict not in (True, False):
            raise self._error(f"returned {verdict!r:.60}, not True or False")
        return bool(verdict)

    def _error(self, complaint: str) -> UserError:
        return UserError(f"the matcher {self._name} {complaint}")
