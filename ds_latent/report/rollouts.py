"""Some steps' rollouts, by group, with a verdict on each thought."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from ds_latent.common.errors import UserError
from ds_latent.rewards.answers import extract_answer
from ds_latent.rewards.equations import used_thoughts
from ds_latent.rewards.scoring import BUILT_IN
from ds_latent.rewards.truth import verdicts
from ds_latent.runs.run_folder import Line, RunFolder, read_lines

MOST_STEPS = 40
_MOST_BYTES = 20_000_000


def saved_rollouts(run: RunFolder) -> dict[int, Path]:
    return {int(file.stem): file for file in run.rollouts.glob("*.jsonl") if file.stem.isdigit()}


def rollout_steps(run: RunFolder, wanted: Sequence[int] | None) -> list[dict[str, Any]]:
    saved = saved_rollouts(run)
    if missing := set(wanted or ()) - saved.keys():
        raise UserError(f"{run.path} has no rollouts of step {min(missing)}")
    if not wanted and saved:
        steps = sorted(saved)
        count = max(2, min(MOST_STEPS, _MOST_BYTES // max(1, saved[steps[-1]].stat().st_size)))
        wanted = [steps[round(n * (len(steps) - 1) / (count - 1))] for n in range(count)]
    return [
        {"step": step, "groups": _groups(read_lines(saved[step]))}
        for step in sorted(set(wanted or ()))
    ]


def _groups(lines: list[Line]) -> list[dict[str, Any]]:
    groups = (list(g) for _, g in groupby(lines, key=lambda line: line["uid"].partition("_")[0]))
    return [
        {"question": g[0]["input"], "gold": g[0]["gts"], "rollouts": list(map(_rollout, g))}
        for g in groups
    ]


def _rollout(line: Line) -> dict[str, Any]:
    thoughts = line["thoughts"] or []
    used = used_thoughts(thoughts, extract_answer(line["output"]) or "")
    parts = (key for key in line if key in BUILT_IN or key.startswith("reward/"))
    return {
        **{key: line[key] for key in ("output", "score", "advantage", "accuracy", "n_latents")},
        "parts": {key.removeprefix("reward/"): line[key] for key in parts if line[key] is not None},
        "thoughts": [
            {"text": text, "used": is_used, "false": False in verdicts([text])}
            for text, is_used in zip(thoughts, used, strict=True)
        ],
    }
