"""Let the model run free on problems, and grade what it wrote."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ds_latent.data.problems import Problem
from ds_latent.model.reasoner import Generation
from ds_latent.records.averages import mean
from ds_latent.rewards.scoring import grade

Row = dict[str, Any]


def grade_rows(problems: Sequence[Problem], generations: Sequence[Generation]) -> list[Row]:
    return [
        {
            "index": problem.index,
            "question": problem.question,
            "gold": problem.answer,
            "output": generation.output,
            "answer": generation.answer,
            "thoughts": generation.thoughts,
            **asdict(grade(problem.answer, generation.output, generation.thoughts)),
            "n_thoughts": generation.n_thoughts,
            "n_tokens": len(generation.tokens),
            "truncated": generation.truncated,
            "truncated_thoughts": generation.truncated_thoughts,
        }
        for problem, generation in zip(problems, generations, strict=True)
    ]


def summarise(rows: Sequence[Row]) -> Row:
    keys = ("accuracy", "format", "coherence", "n_thoughts", "n_tokens", "truncated")
    decoded = sum(len(row["thoughts"] or ()) for row in rows)
    cut = sum(row["truncated_thoughts"] for row in rows)
    return {
        "count": len(rows),
        **{key: mean(row[key] for row in rows) for key in keys},
        "truncated_explanations": cut / decoded if decoded else None,
    }


def describe(summary: Row) -> str:
    shares = (key for key in ("accuracy", "format", "coherence") if summary[key] is not None)
    cut = summary["truncated_explanations"]
    return (
        f"{', '.join(f'{key} {summary[key]:.1%}' for key in shares)}, "
        f"{summary['n_thoughts']:.2f} thoughts, {summary['truncated']:.1%} truncated"
    ) + (f" ({cut:.1%} of explanations)" if cut else "")
