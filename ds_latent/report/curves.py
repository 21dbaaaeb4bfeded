"""A run's metrics as charts of bounded size."""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypedDict

from ds_latent.runs.run_folder import Line

MOST_POINTS = 300


class Point(NamedTuple):
    """The mean of a metric from step `first` to step `last`."""

    last: int
    value: float
    first: int


class Series(TypedDict):
    label: str
    split: str | None
    """What was evaluated. None for a training metric."""
    points: list[Point]


class _Chart(NamedTuple):
    title: str
    trained: Sequence[str]
    """Keys of metrics.jsonl. `*` stands for any text."""
    evaluated: Sequence[str] = ()
    """Keys of eval.jsonl."""
    axis: Literal["linear", "log", "stacked"] = "linear"


_CHARTS = [
    _Chart("Accuracy", ["accuracy", "kept"], ["accuracy", "follows_latents"]),
    _Chart("Reward", ["reward"]),
    _Chart("Loss", ["loss", "*_loss", "kl"], axis="log"),
    _Chart("Thoughts used", ["n_thoughts"], ["n_thoughts"]),
    _Chart(
        "Explanations",
        ["coherence", "true_equations"],
        ["coherence", "true_equations", "worked_steps"],
    ),
    _Chart("Seconds a step, by phase", ["perf/*_seconds"], axis="stacked"),
    _Chart("Tied groups, format and clipping", ["tied_groups", "format", "clipped_*"]),
    _Chart("Your rewards", ["reward/*", "extra/*"]),
    _Chart("KL divergence", ["kl_*tokens", "kl_*latents"]),
    _Chart("Latent noise", ["latent_noise"]),
    _Chart("Gradient norm", ["grad_norm"], axis="log"),
    _Chart("Learning rate", ["lr"]),
]
# With one update a step, these are 0 by construction in RL, but for rounding.
_MAY_BE_NOISE, _ROUNDING = ("loss", "kl_tokens", "kl_latents"), 1e-6


def charts(steps: Sequence[Line], evaluations: Sequence[Line]) -> list[dict[str, Any]]:
    keys = [
        key
        for key in dict.fromkeys(key for line in steps for key in line)
        if key not in _MAY_BE_NOISE or any(abs(line.get(key) or 0) > _ROUNDING for line in steps)
    ]
    trained = list(_stretches(steps))
    evaluated = {
        split: list(_stretches([line for line in evaluations if line["split"] == split]))
        for split in dict.fromkeys(line["split"] for line in evaluations)
    }
    found = []
    for chart in _CHARTS:
        names = [key for pattern in chart.trained for key in keys if fnmatchcase(key, pattern)]
        series = [_series(name, None, trained) for name in names]
        series += [_series(name, *split) for split in evaluated.items() for name in chart.evaluated]
        for axis in (chart.axis, "linear") if chart.axis == "log" else (chart.axis,):
            own = [one for one in series if one["points"] and _axis(chart, one) == axis]
            if own:
                found.append({"title": chart.title, "axis": axis, "series": own})
    return found


def stages(steps: Sequence[Line]) -> list[dict[str, int]]:
    """Each curriculum stage that the run trained at, with its first and last step."""
    return [
        {"stage": lines[0]["stage"], "first": lines[0]["step"], "last": lines[-1]["step"]}
        for lines in _by_stage(steps)
    ]


def _by_stage(lines: Sequence[Line]) -> list[list[Line]]:
    return [list(group) for _, group in groupby(lines, key=lambda line: line["stage"])]


def _stretches(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """The lines of each point. Metrics jump between stages, so no mean spans two."""
    size = math.ceil(len(lines) / MOST_POINTS)
    for stage in _by_stage(lines):
        yield from (stage[start : start + size] for start in range(0, len(stage), size))


def _series(key: str, split: str | None, stretches: Sequence[Sequence[Line]]) -> Series:
    # A phase that a step skipped took no time; any other missing value is unknown.
    missing, points = 0.0 if key.startswith("perf/") else None, []
    for stretch in stretches:
        if known := {at["step"]: v for at in stretch if (v := at.get(key, missing)) is not None}:
            points.append(Point(max(known), rounded(fmean(known.values())), min(known)))
    return {"label": label(key), "split": split, "points": points}


def _axis(chart: _Chart, series: Series) -> str:
    """A log axis cannot show a curve that goes below 0, or never leaves it."""
    values = [point.value for point in series["points"]]
    return "linear" if chart.axis == "log" and (min(values) < 0 or not any(values)) else chart.axis


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def label(key: str) -> str:
    if key.startswith(("reward/", "extra/")):
        return key
    name = key.removeprefix("perf/").removesuffix("_seconds").removeprefix("n_")
    return name.replace("_", " ")
