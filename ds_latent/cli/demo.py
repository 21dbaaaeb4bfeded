"""Make data and a tiny model, then run the commands that a user would run."""

import json
import shlex
import subprocess
import sys
from importlib.resources import files as package_files
from pathlib import Path

import yaml

from ds_latent.cli.spawn import forward_signals
from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.report.page import write_report
from ds_latent.runs.run_folder import read_lines
from ds_latent.tasks.arithmetic import arithmetic
from ds_latent.tasks.catalog import write_task

_TASK = {"length": 3, "worked": 250}
_MARKER = "demo.json"
_FORMAT = 1
_SHOWN = 4


def run_demo(out: Path) -> int:
    set_up(out)
    results = {}
    try:
        for stage in ("sft", "rl"):
            _ds_latent(stage, "--config", out / f"{stage}.yaml", "--nproc", _ranks())
        for stage in ("sft", "rl"):
            rows = out / f"{stage}-test.jsonl"
            _ds_latent(
                "eval", out / stage / "model", "--data", out / "data/test.jsonl", "--out", rows
            )
            results[stage] = read_lines(rows)
        _ds_latent("probe", out / "rl/model", "--data", out / "data/test.jsonl")
    except subprocess.CalledProcessError as failure:
        return failure.returncode
    print("\nThe RL model's thoughts, decoded by the explainer:")
    for row in results["rl"][:_SHOWN]:
        verdict = "right" if row["accuracy"] else f"wrong, it is {row['gold']}"
        print(f"  {row['question']:<10} {' '.join(row['thoughts'])}  {row['output']}  ({verdict})")
    before, after = (
        100 * sum(r["accuracy"] for r in rows) / len(rows) for rows in results.values()
    )
    print(
        f"\nAccuracy on {len(results['rl'])} unseen problems: {before:.1f}% after SFT, "
        f"{after:.1f}% after RL ({after - before:+.1f} points)"
    )
    print(f"Open the report: {write_report(out / 'rl')}")
    print(f"Ask it yourself: ds-latent generate {shlex.quote(str(out / 'rl/model'))} '7+5-3'")
    return 0


def set_up(out: Path) -> None:
    """Write the data, the untrained model and the two configs, unless they are there."""
    marker = out / _MARKER
    if marker.exists() and json.loads(marker.read_bytes())["ready"]:
        return
    if not marker.exists() and out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and holds no demo; choose a new or empty folder with --out")
    out.mkdir(parents=True, exist_ok=True)
    files.write_manifest(marker, _FORMAT, {"ready": False})
    write_task(arithmetic(**_TASK), (root := out.resolve()) / "data")
    models = {
        "sft": {"path": str(root / "data/model"), "explainer_layers": 1},
        "rl": {"path": str(root / "sft/model")},
    }
    for stage, model in models.items():
        data = {"train": str(root / f"data/{stage}.jsonl"), "val": str(root / "data/val.jsonl")}
        recipe = yaml.safe_load(
            (package_files("ds_latent.tasks") / f"demo-{stage}.yaml").read_text()
        )
        config = {"model": model, "data": data, "run": {"dir": str(root / stage)}, **recipe}
        files.write_text(out / f"{stage}.yaml", yaml.safe_dump(config, sort_keys=False))
    files.write_manifest(marker, _FORMAT, {"ready": True})


def _ranks() -> int:
    import torch

    # Two ranks cannot share a GPU.
    return 1 if torch.cuda.device_count() == 1 else 2


def _ds_latent(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ ds-latent {shlex.join(words)}", flush=True)
    process = subprocess.Popen([sys.executable, "-m", "ds_latent", *words])
    forward_signals([process])
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, words)
