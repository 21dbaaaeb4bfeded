"""The tasks by name, and a task as a folder."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.tasks.arithmetic import arithmetic
from ds_latent.tasks.polynomial import polynomial
from ds_latent.tasks.signs import signs
from ds_latent.tasks.task import Task
from ds_latent.tasks.words import words

TASKS: dict[str, Callable[..., Task]] = {
    task.__name__: task for task in (arithmetic, polynomial, signs, words)
}
OPTIONS = {
    "length": "the most steps in a problem",
    "worked": "the number of worked problems",
    "worked_length": "the most steps in a worked problem",
    "modulus": "the modulus",
    "layers": "the tiny model's layers",
}
MOST = {"length": 100, "worked": 2_000_000, "worked_length": 100, "modulus": 100_000, "layers": 48}


def takers(option: str) -> list[str]:
    """The names of the tasks that have this option."""
    return [name for name, task in TASKS.items() if option in inspect.signature(task).parameters]


def make_task(name: str, seed: int, options: Mapping[str, int]) -> Task:
    for option, value in options.items():
        flag = "--" + option.replace("_", "-")
        if name not in takers(option):
            raise UserError(f"{flag} is for {' and '.join(takers(option))}, not for {name}")
        if value > MOST[option]:
            raise UserError(f"{flag} should be at most {MOST[option]:,}, not {value:,}")
    return TASKS[name](seed, **options)


def write_task(task: Task, out: Path, seed: int = 0) -> None:
    """OUT/{sft,rl,val,test}.jsonl and OUT/model. `rl` has no steps. It replaces OUT."""
    from ds_latent.tasks.tiny_models import write_tiny_model

    with files.drafting(out) as draft:
        write_tiny_model(draft / "model", task.words, task.shape, seed)
        for name, rows in task.splits.items():
            kept = ({k: v for k, v in row.items() if (name, k) != ("rl", "steps")} for row in rows)
            files.write_text(draft / f"{name}.jsonl", files.json_lines(kept))
