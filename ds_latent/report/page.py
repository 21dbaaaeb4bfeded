"""Put the data of one run or several, the style and the script into one file."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files as package_files
from pathlib import Path
from string import Template
from typing import Any

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.report.curves import charts, stages
from ds_latent.report.facts import facts
from ds_latent.report.overlay import overlay
from ds_latent.report.rollouts import rollout_steps, saved_rollouts
from ds_latent.runs.outputs import claim_output
from ds_latent.runs.run_folder import MANIFEST, RunFolder, best_step, read_lines

_EMPTY: dict[str, Any] = {
    **{key: [] for key in ("warnings", "charts", "stages", "steps", "tables")},
    **{"facts": {}, "best": None, "config": ""},
}


def write_report(folder: Path, steps: Sequence[int] | None = None, out: Path | None = None) -> Path:
    """Write a run's report, with the rollouts of `steps`, to `out` or else into the run folder."""
    _require_run(folder)
    run, target = RunFolder(folder), _claim(out) if out else folder / "report.html"
    metrics, evaluations = read_lines(run.metrics), read_lines(run.evaluations)
    best = best_step(evaluations)
    log = run.log.read_text(encoding="utf-8").splitlines() if run.log.exists() else []
    content = {
        "title": "/".join(folder.resolve().parts[-2:]),
        "facts": facts(metrics, evaluations, best),
        "warnings": sorted({line[line.index("Warning") :] for line in log if " Warning: " in line}),
        "charts": charts(metrics, evaluations),
        "stages": stages(metrics),
        "best": best,
        "steps": rollout_steps(run, steps),
        "savedSteps": len(saved_rollouts(run)),
        "config": run.config.read_text(encoding="utf-8") if run.config.exists() else "",
    }
    _write(target, content)
    return out or target


def write_overlay(folders: Sequence[Path], out: Path | None = None) -> Path:
    """Write one report of several runs, by default into the working folder."""
    for folder in folders:
        _require_run(folder)
    distinct = list({folder.resolve(): folder for folder in folders}.values())
    target = _claim(out := out or Path("runs.html"))
    _write(target, {"title": f"{len(distinct)} runs", **overlay(distinct)})
    return out


def _require_run(folder: Path) -> None:
    if not (folder / MANIFEST).is_file():
        inside = sorted(manifest.parent for manifest in folder.glob(f"*/{MANIFEST}"))
        hint = f"; it holds {', '.join(map(str, inside))}" if inside else ""
        raise UserError(f"{folder} is not a run folder{hint}")


def _claim(out: Path) -> Path:
    return claim_output(out, "an earlier report", _is_report)


def _write(target: Path, content: dict[str, Any]) -> None:
    script = "\n".join(_asset(f"{name}.js") for name in ("nodes", "charts", "rollouts", "report"))
    page = Template(_asset("report.html")).substitute(
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a `<`, no text can end the element that holds it.
        content=json.dumps(_EMPTY | content, separators=(",", ":")).replace("<", "\\u003c"),
    )
    files.write_text(target, page)


def _is_report(start: bytes) -> bool:
    return b"<title>ds-latent</title>" in start[:1000]


def _asset(name: str) -> str:
    return (package_files(__package__) / "assets" / name).read_text(encoding="utf-8")
