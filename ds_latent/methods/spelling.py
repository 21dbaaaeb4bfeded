"""Refuse a tokenizer that cannot write what the run will teach or reward."""

import reprlib
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ds_latent.common.cache import cached
from ds_latent.common.errors import UserError
from ds_latent.data.outputs import answered, extract_answer, text_after_thoughts
from ds_latent.data.problems import Problem
from ds_latent.data.solutions import ANSWER_MARK
from ds_latent.data.training_data import TrainingData
from ds_latent.model.spec import ModelSpec
from ds_latent.model.text import LMSpec
from ds_latent.rewards.answers import answers_match

_ROWS_AT_ONCE = 1024
_STEP_MARKS = ("<<", ">>")


class _Spelling(NamedTuple):
    problem: Problem
    text: str
    written: str
    """`text`, encoded and decoded."""


def check_mark(spec: ModelSpec) -> None:
    (written,) = spec.policy.respell([text_after_thoughts((), "1")])
    if written.count(ANSWER_MARK) != 1:
        raise UserError(
            f"the model's tokenizer cannot spell {ANSWER_MARK}, which comes before every "
            f"answer: it writes {written!r}. Add the token, or choose another model."
        )


def check_worked(data: TrainingData, spec: ModelSpec, has_steps: bool) -> None:
    """Every answer and, if they are taught, every step."""
    explainer = spec.explainer
    recipe = ["spelling", data.fingerprints["data.train"], has_steps, spec.policy.rules]
    cached(
        [*recipe, explainer and explainer.rules], lambda: _check_worked(data.train, spec, has_steps)
    )


def check_any_answer(problems: Sequence[Problem], spec: ModelSpec) -> None:
    """RL teaches no answer as it is written, and learns from any that it can reach."""
    answers = _spell(spec.policy, problems, answered)
    if not _keeps_answer(first := next(answers)) and not any(map(_keeps_answer, answers)):
        raise _refusal(first, "model", "any answer")


def check_answers(problems: Sequence[Problem], spec: ModelSpec) -> None:
    for spelling in _spell(spec.policy, problems, answered):
        if not _keeps_answer(spelling):
            raise _refusal(spelling, "model", "the answer")


def _check_worked(problems: Sequence[Problem], spec: ModelSpec, has_steps: bool) -> None:
    check_answers(_doubtful(spec.policy, problems, answered), spec)
    writers = {"model": spec.policy} if has_steps else {}
    if writers and spec.explainer:
        writers["explainer"] = spec.explainer
    for name, lm_spec in writers.items():
        for spelling in _spell(lm_spec, _doubtful(lm_spec, problems, _steps), _steps):
            if not _keeps_steps(spelling):
                raise _refusal(spelling, name, "the steps")


def _steps(problem: Problem) -> str:
    return "\n".join(problem.steps or ())


def _doubtful(
    lm_spec: LMSpec, problems: Sequence[Problem], text_of: Callable[[Problem], str]
) -> Sequence[Problem]:
    """Those that need a look. A tokenizer that builds words from letters spells all problems, if
    it gives back exactly the first ones, and every one that brings a new letter."""
    if len(problems) <= _ROWS_AT_ONCE or not lm_spec.joins_letters:
        return problems
    known: set[str] = set()
    sample = []
    for row, problem in enumerate(problems):
        if not known.issuperset(text := text_of(problem)) or row < _ROWS_AT_ONCE:
            known.update(text)
            sample.append(problem)
    odd = [s.problem for s in _spell(lm_spec, sample, text_of) if s.written != s.text]
    return problems if odd else []


def _spell(
    lm_spec: LMSpec, problems: Sequence[Problem], text_of: Callable[[Problem], str]
) -> Iterator[_Spelling]:
    """Each text once, with the first problem that has it."""
    seen: set[str] = set()
    for start in range(0, len(problems), _ROWS_AT_ONCE):
        firsts = {}
        for problem in problems[start : start + _ROWS_AT_ONCE]:
            if (text := text_of(problem)) not in seen:
                seen.add(text)
                firsts[text] = problem
        yield from map(_Spelling, firsts.values(), firsts, lm_spec.respell(list(firsts)))


def _keeps_answer(spelling: _Spelling) -> bool:
    problem, text, written = spelling
    return written == text or answers_match(problem.answer or "", extract_answer(written))


def _keeps_steps(spelling: _Spelling) -> bool:
    """Spacing, case and Unicode's compatibility forms may change, but not within a mark."""
    _, text, written = spelling
    keeps_marks = all(written.count(mark) >= text.count(mark) for mark in _STEP_MARKS)
    return written == text or (keeps_marks and _letters(written) == _letters(text))


def _letters(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _refusal(spelling: _Spelling, writer: str, what: str) -> UserError:
    short = reprlib.Repr()
    short.maxstring = 120
    return UserError(
        f"{spelling.problem.origin}: the {writer}'s tokenizer cannot spell {what}: it turns "
        f"{short.repr(spelling.text)} into {short.repr(spelling.written)}. Change the data, or "
        "choose another model."
    )
