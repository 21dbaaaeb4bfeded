"""The figures at the top of a report, each as its caption and its value."""

from collections.abc import Sequence

from ds_latent.runs.run_folder import Line


def facts(steps: Sequence[Line], evaluations: Sequence[Line], best: int | None) -> dict[str, str]:
    seconds = sum(line.get("perf/seconds", 0) for line in steps)
    found = {"steps": f"{len(steps):,}", "minutes of training": f"{seconds / 60:,.1f}"}
    if lines := steps or evaluations:
        first, last = lines[0]["stage"], lines[-1]["stage"]
        found["curriculum stage"] = str(last) if first == last else f"{first} → {last}"
    if not evaluations:
        return found
    latest = evaluations[-1]
    # A resumed run may evaluate on other problems, whose figures do not compare.
    alike = [line for line in evaluations if _problems(line) == _problems(latest)]
    found |= _change(alike, "accuracy", f"accuracy on {_problems(latest)}", ".1%")
    found |= _change(alike, "follows_latents", "answers that follow transplanted latents", ".1%")
    for line in evaluations:
        if line["step"] == best:
            caption = f"best: {line['accuracy']:.1%} at stage {line['stage']}"
            found[caption + ("" if best else ", the starting model")] = f"step {best}"
    found |= _change(alike, "n_thoughts", "thoughts", ".2f")
    if seen := latest.get("seen"):
        found["val problems left out: the model trained on them"] = f"{seen:,}"
    return found


def _problems(line: Line) -> str:
    return f"{line['count']:,} {line['split']} problem{'' if line['count'] == 1 else 's'}"


def _change(evaluations: Sequence[Line], key: str, name: str, style: str) -> dict[str, str]:
    """From the first evaluation to the last, or the only one."""
    known = [line for line in evaluations if line.get(key) is not None]
    ends = known[:1] + known[1:][-1:]
    steps = " → ".join(str(line["step"]) for line in ends)
    values = " → ".join(format(line[key], style) for line in ends)
    return {f"{name}, step {steps}": values} if ends else {}
