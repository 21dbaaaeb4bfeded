"""A run's metrics as charts of bounded size."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from statistics import fmean
from typing import Any

from ds_latent.runs.run_folder import Line

MOST_POINTS = 300

# A chart's title, its training metrics, and its evaluation metrics. `*` stands for any text.
_CHARTS = [
    ("Accuracy", ["accuracy"], ["accuracy"]),
    ("Reward", ["reward"], []),
    ("Loss", ["loss", "text_loss", "explainer_loss", "stop_loss"], []),
    ("Thoughts used", ["n_thoughts"], ["n_thoughts"]),
    ("Explanations", ["coherence", "true_equations"], ["coherence", "true_equations"]),
    ("Seconds a step, by phase", ["perf/*_seconds"], []),
    ("Tied groups, format and clipping", ["tied_groups", "format", "clipped_*"], []),
    ("Your rewards", ["reward/*", "extra/*"], []),
    ("KL divergence", ["kl", "kl_*"], []),
    ("Latent noise", ["latent_noise"], []),
    ("Gradient norm", ["grad_norm"], []),
    ("Learning rate", ["lr"], []),
]
_ROUNDING = 1e-6


def charts(steps: Sequence[Line], evaluations: Sequence[Line]) -> list[dict[str, Any]]:
    keys = list(dict.fromkeys(key for line in steps for key in line))
    split = evaluations[-1]["split"] if evaluations else ""
    found = []
    for title, trained, evaluated in _CHARTS:
        names = [key for pattern in trained for key in keys if fnmatchcase(key, pattern)]
        series = [_series(_label(name), steps, name) for name in names]
        series += [
            _series(f"{_label(name)}, eval on {split}", evaluations, name) for name in evaluated
        ]
        series = [one for one in series if one["points"]]
        # With one update a step, RL's loss and KL are 0 by construction.
        is_noise = title in ("Loss", "KL divergence") and all(
            abs(value) < _ROUNDING for one in series for _, value in one["points"]
        )
        if series and not is_noise:
            found.append({"title": title, "series": series, "stacked": "perf/" in trained[0]})
    return found


def _series(label: str, lines: Sequence[Line], key: str) -> dict[str, Any]:
    """Each point is the mean of some steps in a row."""
    size, points = max(1, math.ceil(len(lines) / MOST_POINTS)), []
    # A phase that a step skipped took no time; any other missing value is unknown.
    missing = 0.0 if key.startswith("perf/") else None
    for start in range(0, len(lines), size):
        stretch = lines[start : start + size]
        if values := [v for line in stretch if (v := line.get(key, missing)) is not None]:
            points.append([stretch[-1]["step"], float(f"{fmean(values):.4g}")])
    return {"label": label, "points": points}


def _label(key: str) -> str:
    if key.startswith(("reward/", "extra/")):
        return key
    name = key.removeprefix("perf/").removesuffix("_seconds").removeprefix("n_")
    return name.replace("_", " ")
