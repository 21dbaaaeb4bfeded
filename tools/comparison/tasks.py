"""The studies' tasks: their data, and the SFT run that RL starts from."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ds_latent.tasks.arithmetic import arithmetic
from ds_latent.tasks.catalog import write_task

Settings = dict[str, Any]

# ATP-Latent's SFT, which leaves RL much to do, and GRPO.
_RECIPES: dict[str, Settings] = {
    "sft": {
        "sft.method": "atp-latent",
        "latent.max_thoughts": 3,
        "prompt.max_answer_tokens": 20,
        "prompt.max_explanation_tokens": 10,
        "train.steps": 1800,
        "train.batch_size": 64,
        "train.lr": 2e-3,
        "train.warmup_steps": 20,
        "sft.steps_per_stage": 150,
        "eval.every": 300,
    },
    "rl": {"prompt.max_answer_tokens": 4, "train.steps": 600, "train.lr": 1e-4},
}


@dataclass(frozen=True)
class Task:
    longest_chain: int = 3
    sft: Settings = field(default_factory=dict)
    """Where its SFT differs from the usual."""
    overthinks: bool = False
    """Its SFT goes on from the demo task's, on many problems that repeat their result idly."""


TASKS = {
    "demo": Task(),
    "long": Task(5, {"latent.max_thoughts": 5, "prompt.max_answer_tokens": 36}),
    "padded": Task(
        sft={"latent.max_thoughts": 5, "sft.first_stage": 5, "train.steps": 800, "train.lr": 1e-3},
        overthinks=True,
    ),
}


def set_up(out: Path, name: str) -> None:
    if (data := out / name / "data").exists():
        return
    task = arithmetic(length=TASKS[name].longest_chain)
    if TASKS[name].overthinks:
        rng = random.Random(0)
        task.splits["sft"] = [_padded(problem, rng) for problem in task.splits["rl"]]
    write_task(task, data)


def base_settings(out: Path, name: str, command: str) -> Settings:
    data, task = out / name / "data", TASKS[name]
    settings = _RECIPES[command] | {"engine.precision": "fp32"}
    settings |= {"data.train": f"{data}/{command}.jsonl", "data.val": f"{data}/val.jsonl"}
    if command == "rl":
        return settings | {"model.path": f"{out}/{name}/sft/model"}
    if task.overthinks:
        return settings | task.sft | {"model.path": f"{out}/demo/sft/model"}
    return settings | task.sft | {"model.path": f"{data}/model", "model.explainer_layers": 1}


def _padded(problem: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    steps, result = list(problem["steps"]), problem["answer"]
    while len(steps) < 5 and rng.random() < 0.8:
        steps.append(f"<<{result}+0={result}>>")
    return problem | {"steps": steps}
