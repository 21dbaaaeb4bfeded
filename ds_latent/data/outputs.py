"""The text that a model writes after its thoughts: any steps, the answer mark, the answer."""

from collections.abc import Sequence

from ds_latent.data.problems import Problem
from ds_latent.data.solutions import ANSWER_MARK


def text_after_thoughts(steps: Sequence[str], answer: str | None) -> str:
    return "".join(f"{step}\n" for step in steps) + f"{ANSWER_MARK} {answer}"


def answered(problem: Problem) -> str:
    return text_after_thoughts((), problem.answer)


def worked(problem: Problem) -> str:
    return text_after_thoughts(problem.steps or (), problem.answer)


def extract_answer(output: str) -> str | None:
    """The text after the output's one answer mark; None where it has none or several."""
    _, mark, answer = output.partition(ANSWER_MARK)
    return answer.strip() if mark and ANSWER_MARK not in answer else None
