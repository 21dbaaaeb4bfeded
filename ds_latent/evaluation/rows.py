"""A graded row for each generation, and the summary of a set of rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ds_latent.common.averages import mean, share
from ds_latent.data.problems import Problem
from ds_latent.evaluation.estimates import wilson
from ds_latent.rewards.grading import Grader

if TYPE_CHECKING:
    from ds_latent.model.reasoner import Generation

Row = dict[str, Any]


def grade_rows(
    problems: Sequence[Problem], generations: Sequence["Generation"], grader: Grader
) -> list[Row]:
    """Each problem has the same number of generations, one after another."""
    rows = []
    for number, generation in enumerate(generations):
        place, sample = divmod(number, len(generations) // len(problems))
        problem = problems[place]
        rows.append(
            {
                "index": problem.index,
                "sample": sample,
                "question": problem.question,
                "gold": problem.answer,
                "output": generation.output,
                "answer": generation.answer,
                "thoughts": generation.thoughts,
                **vars(grader(problem.answer, generation.output, generation.thoughts)),
                "n_thoughts": generation.n_thoughts,
                "n_latents": generation.n_latents,
                "n_tokens": len(generation.tokens),
                "truncated": generation.truncated,
                "truncated_thoughts": generation.truncated_thoughts,
            }
        )
    return rows


def summarise(rows: Sequence[Row]) -> Row:
    def column(key: str) -> list[Any]:
        return [row[key] for row in rows]

    keys = ("format", "coherence", "n_thoughts", "n_latents", "n_tokens", "truncated")
    accuracy = mean(column("accuracy"))
    # Samples of one problem are not independent, so the interval counts problems.
    graded = sum(row["sample"] == 0 and row["accuracy"] is not None for row in rows)
    decoded = (len(thoughts or ()) for thoughts in column("thoughts"))
    return {
        "count": column("sample").count(0),
        "accuracy": accuracy,
        "accuracy_interval": None if accuracy is None else list(wilson(accuracy, graded)),
        "timed_out": sum(column("timed_out")),
        **{key: mean(column(key)) for key in keys},
        "true_equations": share(column("n_true"), column("n_equations")),
        "truncated_explanations": share(column("truncated_thoughts"), decoded),
    }


def describe(summary: Row) -> str:
    keys = ("accuracy", "format", "coherence", "true_equations")
    words = [f"{k.replace('_', ' ')} {summary[k]:.1%}" for k in keys if summary[k] is not None]
    words.append(f"{summary['n_thoughts']:.2f} thoughts")
    return ", ".join(words + caveats(summary))


def caveats(summary: Row) -> list[str]:
    found = {
        "truncated": "{:.1%} of outputs truncated",
        "truncated_explanations": "{:.1%} of explanations truncated",
        "timed_out": "the matcher gave up on {}",
    }
    return [text.format(summary[key]) for key, text in found.items() if summary[key]]
