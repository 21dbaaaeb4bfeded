"""Ideas on trial, which studies.yaml names as it would name any user's code."""

from ds_latent.rewards.grading import Grader


def truth(answer: list[str], completions: list[str], thoughts: list[list[str]]) -> list[float]:
    """A reward: the share of true equations, for a right answer."""
    grades = map(Grader(), answer, completions, thoughts)
    return [(grade.true_equations or 0) * grade.accuracy for grade in grades]
