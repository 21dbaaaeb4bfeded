"""Put a run's data, the style and the script into one file."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files as package_files
from pathlib import Path
from string import Template

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.report.curves import charts
from ds_latent.report.rollouts import rollout_steps
from ds_latent.runs.run_folder import MANIFEST, Line, RunFolder, read_lines


def write_report(folder: Path, rollouts_of: Sequence[int] | None = None) -> Path:
    run = RunFolder(folder)
    if not (folder / MANIFEST).is_file():
        inside = sorted(manifest.parent for manifest in folder.glob(f"*/{MANIFEST}"))
        hint = f"; it holds {', '.join(map(str, inside))}" if inside else ""
        raise UserError(f"{folder} is not a run folder{hint}")
    steps, evaluations = read_lines(run.metrics), read_lines(run.evaluations)
    log = run.log.read_text(encoding="utf-8").splitlines() if run.log.exists() else []
    content = {
        "title": "/".join(folder.resolve().parts[-2:]),
        "facts": _facts(steps, evaluations),
        "warnings": sorted({line[line.index("Warning") :] for line in log if " Warning: " in line}),
        "charts": charts(steps, evaluations),
        "steps": rollout_steps(run, rollouts_of),
        "config": run.config.read_text(encoding="utf-8") if run.config.exists() else "",
    }
    script = _asset("charts.js") + _asset("report.js")
    page = Template(_asset("report.html")).substitute(
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a `<`, no text can end the element that holds it.
        content=json.dumps(content, separators=(",", ":")).replace("<", "\\u003c"),
    )
    files.write_text(folder / "report.html", page)
    return folder / "report.html"


def _facts(steps: Sequence[Line], evaluations: Sequence[Line]) -> dict[str, str]:
    seconds = sum(line.get("perf/seconds", 0) for line in steps)
    facts = {"steps": f"{len(steps):,}", "minutes of training": f"{seconds / 60:,.1f}"}
    if graded := [line for line in evaluations if line["accuracy"] is not None]:
        first, last = graded[0], graded[-1]
        name = f"accuracy on {last['count']} {last['split']} problems"
        facts[name] = f"{first['accuracy']:.1%} → {last['accuracy']:.1%}"
    if evaluations:
        facts["thoughts"] = " → ".join(f"{evaluations[i]['n_thoughts']:.2f}" for i in (0, -1))
    return facts


def _asset(name: str) -> str:
    return (package_files(__package__) / "assets" / name).read_text(encoding="utf-8")
