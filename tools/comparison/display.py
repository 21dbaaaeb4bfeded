"""A study's results as a table, as learning curves and as bars."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ds_latent.common.tables import markdown_table

# Heading, factor and decimals.
MEASURES = {
    "accuracy": ("accuracy %", 100, 1),
    "follows_latents": ("follows latents %", 100, 1),
    "n_thoughts": ("thoughts", 1, 2),
    "positions": ("positions", 1, 1),
    "true_equations": ("true equations %", 100, 2),
    "worked_steps": ("worked steps %", 100, 1),
    "coherence": ("coherence %", 100, 1),
    "seconds": ("seconds", 1, 0),
}

Line = dict[str, Any]


def spread(values: list[float | None]) -> dict[str, float | None] | None:
    if None in values:
        return None
    return {"mean": fmean(values), "sd": stdev(values) if len(values) > 1 else None}


def table(lines: list[Line], measures: Iterable[str] = MEASURES) -> str:
    def cell(found: dict[str, float] | None, factor: float, decimals: int) -> str:
        numbers = (n for n in (found or {}).values() if n is not None)
        return " ± ".join(f"{factor * number:.{decimals}f}" for number in numbers)

    return markdown_table(
        [
            {"task": line["task"], "variant": line["variant"]}
            | {"lr": f"{line['lr']:.0e}".replace("-0", "-") if line["lr"] else ""}
            | {MEASURES[key][0]: cell(line[key], *MEASURES[key][1:]) for key in measures}
            for line in lines
        ]
    )


def plot(lines: list[Line], file: Path) -> None:
    """Each variant's mean validation accuracy, in a band from its worst seed to its best."""
    from matplotlib.figure import Figure

    tasks = list(dict.fromkeys(line["task"] for line in lines))
    figure = Figure((5.5 * len(tasks), 3.8), layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        for line in (line for line in lines if line["task"] == task and line["curves"]):
            steps = [step for step, _ in line["curves"][0]]
            seeds = [[100 * y for _, y in points] for points in zip(*line["curves"], strict=True)]
            (drawn,) = axes.plot(steps, list(map(fmean, seeds)), label=line["variant"])
            band = list(map(min, seeds)), list(map(max, seeds))
            axes.fill_between(steps, *band, color=drawn.get_color(), alpha=0.15, linewidth=0)
        axes.set(title=task, xlabel="step", ylabel="validation accuracy %")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(file, dpi=110)


def plot_bars(lines: list[Line], measures: Sequence[str], file: Path) -> None:
    """A row of charts for each task, with a bar for each variant and its deviation over seeds."""
    from matplotlib.figure import Figure

    tasks = {line["task"]: [o for o in lines if o["task"] == line["task"]] for line in lines}
    heights = [len(own) + 3 for own in tasks.values()]
    figure = Figure((2.6 * len(measures) + 1, 0.2 * sum(heights) + 0.4), layout="constrained")
    grid = figure.subplots(
        len(tasks), len(measures), sharey="row", squeeze=False, height_ratios=heights
    )
    for (task, own), row in zip(tasks.items(), grid, strict=True):
        for key, axes in zip(measures, row, strict=True):
            heading, factor, _ = MEASURES[key]
            means, deviations = (
                [factor * ((line[key] or {}).get(part) or 0) for line in own]
                for part in ("mean", "sd")
            )
            axes.barh([line["variant"] for line in own], means, xerr=deviations)
            axes.set(title=f"{task}: {heading}", xlim=(0, 100 if factor == 100 else None))
            axes.title.set_size("medium")
            axes.spines[["top", "right"]].set_visible(False)
        row[0].invert_yaxis()
    figure.savefig(file, dpi=100)
