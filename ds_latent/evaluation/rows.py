"""A graded row for each generation, and the summary of a set of rows."""

from collections.abc import Sequence
from operator import eq
from typing import TYPE_CHECKING, Any

from ds_latent.common.averages import mean, share
from ds_latent.data.problems import Problem
from ds_latent.evaluation.estimates import wilson
from ds_latent.rewards.grading import Grade, Grader

if TYPE_CHECKING:
    from ds_latent.model.generation import Generation

Row = dict[str, Any]


def measures(generation: "Generation", grade: Grade) -> Row:
    """What is averaged, in training and in evaluation alike."""
    return {
        "thoughts": generation.thoughts,
        **vars(grade),
        "n_thoughts": generation.n_thoughts,
        "n_latents": generation.n_latents,
        "n_tokens": len(generation.tokens),
        "truncated": generation.truncated,
        "truncated_thoughts": generation.truncated_thoughts,
    }


def averages(rows: Sequence[Row]) -> dict[str, float | None]:
    """Of rows that hold `measures`."""

    def column(key: str) -> list[Any]:
        return [row[key] for row in rows]

    grades = ("accuracy", "timed_out", "format", "coherence")
    sizes = ("n_thoughts", "n_latents", "n_tokens", "truncated")
    decoded = (len(thoughts or ()) for thoughts in column("thoughts"))
    return {
        **{key: mean(column(key)) for key in grades + sizes},
        "true_equations": share(column("n_true"), column("n_equations")),
        "truncated_explanations": share(column("truncated_thoughts"), decoded),
    }


def grade_rows(
    problems: Sequence[Problem], generations: Sequence["Generation"], grader: Grader
) -> list[Row]:
    """Each problem has the same number of generations, one after another."""
    rows = []
    for number, generation in enumerate(generations):
        place, sample = divmod(number, len(generations) // len(problems))
        problem = problems[place]
        grade = grader(problem.answer, generation.output, generation.thoughts)
        rows.append(
            {
                "index": problem.index,
                "sample": sample,
                "question": problem.question,
                "gold": problem.answer,
                "output": generation.output,
                "answer": generation.answer,
                **measures(generation, grade),
                **_worked_steps(problem.steps, generation.thoughts),
            }
        )
    return rows


def _worked_steps(steps: Sequence[str] | None, thoughts: Sequence[str] | None) -> Row:
    """A true equation can be beside the point, so thoughts are also held against the steps."""
    if steps is None or thoughts is None:
        return {"n_steps": 0, "n_worked": 0}
    gold, read = (["".join(text.split()) for text in texts] for texts in (steps, thoughts))
    # At the thought limit, the last thought stands for all the steps that remain.
    if read and read[-1] == "".join(rest := gold[len(read) - 1 :]):
        read[-1:] = rest
    return {"n_steps": len(gold), "n_worked": sum(map(eq, gold, read))}


def summarise(rows: Sequence[Row]) -> Row:
    means = averages(rows)
    # Samples of one problem are not independent, so the interval counts problems.
    firsts = [row for row in rows if row["sample"] == 0]
    graded = sum(row["accuracy"] is not None for row in firsts)
    accuracy = means.pop("accuracy")
    return {
        "count": len(firsts),
        "accuracy": accuracy,
        "accuracy_interval": None if accuracy is None else list(wilson(accuracy, graded)),
        **means,
        "worked_steps": share([row["n_worked"] for row in rows], [row["n_steps"] for row in rows]),
        "timed_out": sum(row["timed_out"] for row in rows),
    }


def describe(summary: Row) -> str:
    keys = ("accuracy", "format", "coherence", "true_equations", "worked_steps")
    words = [f"{k.replace('_', ' ')} {summary[k]:.1%}" for k in keys if summary[k] is not None]
    if (follows := summary.get("follows_latents")) is not None:
        words.insert(1, f"follows its latents {follows:.1%} of {summary['transplant_pairs']}")
    words.append(f"{summary['n_thoughts']:.2f} thoughts")
    return ", ".join(words + caveats(summary))


def caveats(summary: Row) -> list[str]:
    found = {
        "truncated": "{:.1%} of outputs truncated",
        "truncated_explanations": "{:.1%} of explanations truncated",
        "timed_out": "the matcher gave up on {}",
    }
    return [text.format(summary[key]) for key, text in found.items() if summary[key]]
