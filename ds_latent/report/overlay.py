"""Several runs in one report. Those that differ only in their seed are one curve and a band."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ds_latent.config.loading import flat_settings
from ds_latent.config.presets import PRESETS
from ds_latent.config.schema import SETTINGS, UNUSED_SECTIONS
from ds_latent.report.curves import MOST_POINTS, label, rounded
from ds_latent.runs.run_folder import MANIFEST, Line, RunFolder, read_lines

_EVALUATED = "accuracy", "follows_latents", "worked_steps", "n_thoughts"
_TRAINED = "reward", "loss", "*_loss", "grad_norm", "perf/seconds"
_NO_EFFECT = "run.", "checkpoint."


@dataclass(frozen=True)
class _Run:
    folder: Path
    seed: object
    settings: dict[str, str]
    steps: list[Line]
    evaluations: list[Line]


def overlay(folders: Sequence[Path]) -> dict[str, Any]:
    """The page's charts, and its tables of results and of the settings that differ."""
    alike = defaultdict(list)
    for run in map(_read, folders):
        alike[tuple(run.settings.values())].append(run)
    groups = dict(zip(_names(list(alike.values())), alike.values(), strict=True))
    results = [_results(runs) for runs in groups.values()]
    settings = [runs[0].settings for runs in groups.values()]
    differing = [key for key in settings[0] if len({own[key] for own in settings}) > 1]
    tables = [
        [["Results", *groups], *([key, *(own[key] for own in results)] for key in results[0])],
        [["Settings that differ", *groups], *([k, *(s[k] for s in settings)] for k in differing)],
    ]
    return {"charts": _charts(groups), "tables": [rows for rows in tables if len(rows) > 1]}


def _read(folder: Path) -> _Run:
    run = RunFolder(folder)
    stored = flat_settings(run.config) if run.config.exists() else {}
    settings = {
        # A run from before a setting existed had its default.
        key: _shown(stored.get(key, None if field.is_required() else field.default))
        for key, field in SETTINGS.items()
        if not key.startswith(_NO_EFFECT)
    }
    unused = UNUSED_SECTIONS[json.loads((folder / MANIFEST).read_bytes())["command"]]
    settings |= {k: "" for k in settings if k.partition(".")[0] in unused and k != "reward.matcher"}
    lines = read_lines(run.metrics), read_lines(run.evaluations)
    return _Run(folder, stored.get("run.seed"), settings, *lines)


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _names(groups: list[list[_Run]]) -> list[str]:
    """Each group's method if that tells them apart, and otherwise its first folder."""
    methods = [runs[0].settings["sft.method"] for runs in groups]
    if set(methods) <= PRESETS.keys() and len(set(methods)) == len(methods):
        return methods
    folders = [run.folder.resolve() for runs in groups for run in runs]
    root = os.path.commonpath([folder.parent for folder in folders])
    return [
        str(runs[0].folder.resolve().relative_to(root)) + f" +{len(runs) - 1}" * (len(runs) > 1)
        for runs in groups
    ]


def _results(runs: list[_Run]) -> dict[str, str]:
    """Of each run's last evaluation."""
    last = [run.evaluations[-1] for run in runs if run.evaluations]

    def spread(values: list[float], style: str) -> str:
        deviation = f" ± {stdev(values):{style}}" if len(values) > 1 else ""
        return f"{fmean(values):{style}}{deviation}" if values else ""

    found = {
        "runs": "\n".join(f"{run.folder} (seed {run.seed})" for run in runs),
        "evaluated": "\n".join(
            dict.fromkeys(
                f"step {at['step']}, {at['count']:,} {at['split']} problems" for at in last
            )
        ),
    }
    for key in _EVALUATED:
        values = [line[key] for line in last if line.get(key) is not None]
        found[label(key)] = spread(values, ".2f" if key == "n_thoughts" else ".1%")
    minutes = [sum(line.get("perf/seconds", 0) for line in run.steps) / 60 for run in runs]
    return found | {"minutes of training": spread(minutes, ",.1f")}


def _charts(groups: dict[str, list[_Run]]) -> list[dict[str, Any]]:
    every = [run for runs in groups.values() for run in runs]
    keys = dict.fromkeys(key for run in every for line in run.steps for key in line)
    trained = [key for pattern in _TRAINED for key in keys if fnmatchcase(key, pattern)]
    charts = []
    for key, is_evaluated in [*((k, True) for k in _EVALUATED), *((k, False) for k in trained)]:
        series: list[dict[str, Any]] = []
        for colour, (name, runs) in enumerate(groups.items()):
            lines = [run.evaluations if is_evaluated else run.steps for run in runs]
            if points := _band(lines, key):
                split = next(own[-1]["split"] for own in lines if own) if is_evaluated else None
                series.append({"label": name, "split": split, "points": points, "colour": colour})
        lows = [point[3] for one in series for point in one["points"]]
        if any(point[4] for one in series for point in one["points"]) or (lows and is_evaluated):
            is_log = key.endswith(("loss", "grad_norm")) and min(lows) > 0
            title = label(key).capitalize()
            charts.append({"title": title, "axis": "log" if is_log else "linear", "series": series})
    return charts


def _band(runs: list[list[Line]], key: str) -> list[list[float]]:
    """Points of [last step, mean, first step, lowest, highest], over the runs that got so far."""
    steps = sorted({line["step"] for lines in runs for line in lines if line.get(key) is not None})
    size = math.ceil(len(steps) / MOST_POINTS) or 1
    values = [{at["step"]: at[key] for at in lines if at.get(key) is not None} for lines in runs]
    points = []
    for stretch in (steps[start : start + size] for start in range(0, len(steps), size)):
        known = ([own[step] for step in stretch if step in own] for own in values)
        means = [fmean(own) for own in known if own]
        mean, low, high = map(rounded, (fmean(means), min(means), max(means)))
        points.append([stretch[-1], mean, stretch[0], low, high])
    return points
