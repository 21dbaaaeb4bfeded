"""An evaluation's report, or a probe's, as text."""

from ds_latent.common.tables import markdown_table
from ds_latent.evaluation.rows import Row, caveats

_FILLINGS = {"mean": "the mean", "noise": "noise"}


def render(report: Row) -> str:
    sets = list(report["sets"].items())
    lines = sets + [("mean", report)] * (len(sets) > 1)
    text = [markdown_table([_cells(name, summary) for name, summary in lines])]
    if "against" in report:
        text.append(markdown_table([_rival_cells(name, s["against"]) for name, s in lines]))
    text += [f"{name}: {', '.join(caveats(s))}" for name, s in sets if caveats(s)]
    return "\n\n".join(text)


def render_probe(report: Row) -> str:
    moved = report["transplant"]
    worked = _percent(report["worked_steps"])
    steps = worked and f", worked steps {worked}"
    text = [
        f"{report['count']} problems: accuracy {_estimate(report, 'accuracy')}, "
        f"{report['n_thoughts']:.2f} thoughts{steps}. In brackets are 95% intervals."
    ]
    if moved["pairs"]:
        text.append(f"Behind another question, in {moved['pairs']} pairs, the answer follows")
        names = {"latents": "the latents", "question": "the question", "neither": "neither"}
        text.append(markdown_table([{name: _estimate(moved, key) for key, name in names.items()}]))
    else:
        text.append("No transplant: that needs thoughts, and two problems answered differently.")
    tests = [
        {"test": f"thoughts cut to {line['thoughts']}", **line} for line in report["early_exit"]
    ] + [
        {"test": f"{_which(line['thought'])} replaced by {_FILLINGS[line['by']]}", **line}
        for line in report["replacement"]
    ]
    cells = [{"test": line["test"], "accuracy": _estimate(line, "accuracy")} for line in tests]
    return "\n\n".join([*text, markdown_table(cells)])


def _which(thought: int | str) -> str:
    return "all thoughts" if thought == "all" else f"thought {thought}"


def _estimate(row: Row, key: str) -> str:
    low, high = row[f"{key}_interval"]
    return f"{row[key]:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def _cells(name: str, summary: Row) -> dict[str, str]:
    sampled = [key for key in summary if key.startswith(("pass@", "majority")) and key != "pass@1"]
    low, high = summary["accuracy_interval"]
    return {
        "set": name,
        "problems": str(summary["count"]),
        "seen in training": _seen(summary),
        "accuracy": _percent(summary["accuracy"]),
        "95% interval": f"{100 * low:.1f} to {100 * high:.1f}",
        **{key: _percent(summary[key]) for key in sampled},
        "format": _percent(summary["format"]),
        "thoughts": f"{summary['n_thoughts']:.2f}",
        "tokens": f"{summary['n_tokens']:.2f}",
        "coherence": _percent(summary["coherence"]),
        "true equations": _percent(summary["true_equations"]),
        "worked steps": _percent(summary["worked_steps"]),
    }


def _rival_cells(name: str, against: Row) -> dict[str, str]:
    low, high = against["difference_interval"]
    return {
        "set": name,
        "the other model": _percent(against["accuracy"]),
        "seen in its training": _seen(against),
        "our lead in points": f"{100 * against['difference']:+.1f}",
        "95% interval": f"{100 * low:+.1f} to {100 * high:+.1f}",
        "better on": str(against["better"]),
        "worse on": str(against["worse"]),
        "p": "" if against["p_value"] is None else f"{against['p_value']:.2g}",
    }


def _seen(summary: Row) -> str:
    if summary["seen"] is None:
        return "unknown"
    return "at least " * bool(summary["seen_unknown"]) + str(summary["seen"])


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
