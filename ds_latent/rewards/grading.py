"""What is measured of one output, in training and in evaluation alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from ds_latent.common.errors import UserError
from ds_latent.common.user_code import Function
from ds_latent.config.schema import BUILT_IN
from ds_latent.data.outputs import extract_answer
from ds_latent.rewards.answers import compare_answers, is_well_formed
from ds_latent.rewards.equations import coherence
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
        self.matcher = Function(matcher, "the matcher") if matcher and matcher != BUILT_IN else None
        self._is_chosen = matcher is not None

    def require_choice(self, model: object, trained_with: str | None, setting: str) -> None:
        """A model folder names its matcher and never runs it, so the user must."""
        if trained_with and not self._is_chosen:
            raise UserError(
                f"{model} was trained with the matcher {trained_with}, and another one would score "
                f"it differently. Name that one with {setting}, or give `{BUILT_IN}` there."
            )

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
        if not (self.matcher and answer):
            return compare_answers(gold, answer)
        if (verdict := self.matcher(gold, answer)) not in (True, False):
            raise self.matcher.error(f"returned {verdict!r:.60}, not True or False")
        return bool(verdict)
