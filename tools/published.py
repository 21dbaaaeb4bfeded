"""Repeat a published experiment, and print its figures beside ours.

    python tools/published.py codi            # loss curves at length 3, modulus 50
    python tools/published.py codi-failure    # length 4, modulus 41: CODI, and our recipe
    python tools/published.py signs           # no chain of thought, text, Coconut and mixtures

The first two are of Liang and Pan (arXiv 2602.00449), and the last of CoT2 (arXiv 2505.23648).
Stop it at any time: the same command continues.
"""

import json
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from comparison.display import spread
from comparison.runner import SPLITS, Runner, Trial, command_line, running
from league import SEEDS

from ds_latent.common.tables import markdown_table
from ds_latent.config.loading import flat_settings
from ds_latent.runs.run_folder import RunFolder, read_lines
from ds_latent.tasks.catalog import make_task, write_task

Rows = list[dict[str, Any]]

CONFIGS = Path(__file__).parents[1] / "configs"
STEPS = 500, 1000, 1500, 2000, 3000, 5000
# Their cross-entropies at those steps. Ours also score an EOS and each step's line break, which
# soon cost nothing, so the factor is our number of tokens over theirs.
CURVES = {
    "student": ("text_loss", 3 / 2, (1.10, 0.81, 0.46, 0.20, 0.07, 0.03)),
    "teacher": ("teacher_loss", 5 / 3, (1.07, 0.75, 0.34, 0.12, 0.014, 0.007)),
}
SIGNS = {"no-cot": 68.4, "cot": 84.9, "coconut": 92.6, "soft-tokens": 98.9}
OF_SIGNS = {
    "coconut": {"latent.max_thoughts": 4},
    "soft-tokens": {
        "latent.max_thoughts": 3,
        "latent.heads": False,
        "parts.latent": {"name": "ds_latent.parts:SoftTokens", "top": 80},
        "train.weight_decay": 0.1,
    },
}
_SMOOTHING = 50


def codi(runner: Runner) -> Rows:
    stop = {"parts.callbacks": {"name": "comparison.trial:StopAt", "step": STEPS[-1]}}
    trial = _polynomial(runner, 3, 50, "codi", stop)
    runner.finish([trial])
    return beside_curves(read_lines(RunFolder(trial.folder).metrics))


def beside_curves(lines: Rows) -> Rows:
    rows = []
    for name, (key, factor, published) in CURVES.items():
        losses = [factor * line[key] for line in lines]
        ours = {n: fmean(losses[n - _SMOOTHING : n]) for n in range(_SMOOTHING, len(losses) + 1)}
        for step, theirs in zip(STEPS, published, strict=True):
            reached = next((n for n, loss in ours.items() if loss <= theirs), None)
            rows.append(
                {"loss": name, "step": step, "published": theirs, "ours": round(ours[step], 3)}
                | {"ours reaches it at": reached, "factor": reached and round(reached / step, 2)}
            )
    return rows


def codi_failure(runner: Runner) -> Rows:
    """Theirs ran for 40,000 steps. This gives CODI its own schedule, squeezed into 4,000."""
    trials = {
        "codi": _polynomial(
            runner, 4, 41, "codi", {"train.steps": 4000, "train.warmup_steps": 120}
        ),
        "default": _polynomial(runner, 4, 41, "default", {"train.epochs": 48}),
    }
    runner.finish(list(trials.values()))
    return [
        {"recipe": name, "published accuracy %": {"codi": 1.9}.get(name)}
        | {"ours": round(100 * trial.result["test"]["accuracy"], 1)}
        | {"seconds": round(trial.result["test"]["seconds"])}
        for name, trial in trials.items()
    ]


def signs(runner: Runner) -> Rows:
    """A tenth of their 1,000 epochs, at a far higher rate."""
    trials = {method: [_signs(runner, method, seed) for seed in SEEDS] for method in SIGNS}
    runner.finish([trial for own in trials.values() for trial in own])
    return [_beside_signs(method, own) for method, own in trials.items()]


def _signs(runner: Runner, method: str, seed: int) -> Trial:
    """As in their own method, `soft-tokens` learns all partial sums of a length as one mixture."""
    is_mixed = method == "soft-tokens"
    name = "signs-all-paths" if is_mixed else "signs"
    if not (data := runner.out / name / "data").exists():
        task = make_task("signs", 0, {})
        if is_mixed:
            task.splits["sft"] = list(map(with_all_paths, task.splits["sft"]))
        write_task(task, data)
    settings = {"sft.method": method, "run.seed": seed, "train.steps": 8000, "train.batch_size": 64}
    settings |= {"train.lr": 3e-3, "train.warmup_steps": 20, "train.weight_decay": 0.0}
    settings |= {"engine.precision": "fp32", "eval.every": 2000, "checkpoint.every": 8000}
    settings |= {"latent.per_thought": 1, "prompt.max_answer_tokens": 16}
    return runner.trial(name, "sft", settings | _files(data) | OF_SIGNS.get(method, {}))


def _beside_signs(method: str, trials: list[Trial]) -> dict[str, Any]:
    found = (spread([100 * t.result[split]["accuracy"] for t in trials]) for split in SPLITS)
    shown = (f"{own['mean']:.1f} ± {own['sd']:.1f}" for own in found)
    return {"method": method, "published": SIGNS[method]} | dict(zip(SPLITS, shown, strict=True))


def with_all_paths(row: dict[str, Any]) -> dict[str, Any]:
    signed = [(int(digit), -int(digit)) for digit in row["question"].split()]
    sums = (map(sum, product(*signed[:length])) for length in range(1, len(signed)))
    return row | {"steps": [" ".join(map(str, own)) for own in sums]}


def _polynomial(runner: Runner, length: int, modulus: int, recipe: str, changes: dict) -> Trial:
    name = f"polynomial-{length}-{modulus}"
    if not (data := runner.out / name / "data").exists():
        write_task(make_task("polynomial", 0, {"length": length, "modulus": modulus}), data)
    settings = flat_settings(CONFIGS / f"polynomial-{recipe}.yaml") | changes
    return runner.trial(name, "sft", settings | _files(data))


def _files(data: Path) -> dict[str, str]:
    names = {"data.train": "sft.jsonl", "data.val": "val.jsonl", "model.path": "model"}
    return {key: str(data / name) for key, name in names.items()}


def main() -> None:
    experiments = {"codi": codi, "codi-failure": codi_failure, "signs": signs}
    parser = command_line(__doc__, "runs/published")
    parser.add_argument("experiment", choices=list(experiments))
    args = parser.parse_args()
    with running(args) as runner:
        rows = experiments[args.experiment](runner)
    texts = [{key: "" if v is None else str(v) for key, v in row.items()} for row in rows]
    print(json.dumps(rows) if args.json else markdown_table(texts))


if __name__ == "__main__":
    main()
