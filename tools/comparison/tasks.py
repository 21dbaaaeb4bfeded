"""The generated tasks: their data, and the SFT run that RL starts from."""

import random
from dataclasses import dataclass, field
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import yaml

from ds_latent.cli.demo import SPLITS
from ds_latent.common import files
from ds_latent.tasks.arithmetic import draw_splits

Settings = dict[str, Any]


@dataclass(frozen=True)
class Task:
    longest_chain: int = 3
    sft: Settings = field(default_factory=dict)
    """Where its SFT differs from the demo's."""
    overthinks: bool = False
    """Its SFT goes on from the demo's, on many problems that repeat their result idly."""


TASKS = {
    "demo": Task(),
    "long": Task(5, {"latent.max_thoughts": 5, "prompt.max_answer_tokens": 36}),
    "padded": Task(
        sft={"latent.max_thoughts": 5, "sft.first_stage": 5, "train.steps": 800, "train.lr": 1e-3},
        overthinks=True,
    ),
}


def set_up(out: Path, name: str) -> None:
    from ds_latent.tasks.tiny_models import write_tiny_llama

    if (out / name / "data/test.jsonl").exists():
        return
    write_tiny_llama(out / "base/policy", layers=2)
    write_tiny_llama(out / "base/explainer", layers=1)
    splits = draw_splits(SPLITS, 0, TASKS[name].longest_chain)
    if TASKS[name].overthinks:
        rng = random.Random(0)
        splits["sft"] = [_padded(problem, rng) for problem in splits["rl"]]
    (out / name / "data").mkdir(parents=True, exist_ok=True)
    for split in ("sft", "rl", "val", "test"):
        files.write_text(out / name / f"data/{split}.jsonl", files.json_lines(splits[split]))


def base_settings(out: Path, name: str, command: str) -> Settings:
    """The demo's recipe on this task."""
    recipe = yaml.safe_load((package_files("ds_latent.tasks") / f"demo-{command}.yaml").read_text())
    settings = {f"{part}.{key}": v for part, keys in recipe.items() for key, v in keys.items()}
    data, task = out / name / "data", TASKS[name]
    settings |= {"data.train": f"{data}/{command}.jsonl", "data.val": f"{data}/val.jsonl"}
    if command == "rl":
        return settings | {"model.path": f"{out}/{name}/sft/model"}
    if task.overthinks:
        return settings | task.sft | {"model.path": f"{out}/demo/sft/model"}
    untrained = {"model.path": f"{out}/base/policy", "model.explainer": f"{out}/base/explainer"}
    return settings | task.sft | untrained


def _padded(problem: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    steps, result = list(problem["steps"]), problem["answer"]
    while len(steps) < 5 and rng.random() < 0.8:
        steps.append(f"<<{result}+0={result}>>")
    return problem | {"steps": steps}
