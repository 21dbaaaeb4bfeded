"""Time the product's real RL step on the yardstick's workload.

    python tools/forced_step.py MODEL QUESTIONS [--prompts N] [--section.key VALUE ...]

Prints one JSON line. The lengths are forced: each request names its numbers of thoughts, and
answers and explanations run to their limits. Every choice is still sampled. tools/benchmark.py
runs this.
"""

import argparse
import io
import json
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from kernel_times import KernelTimes
from plain_step import (
    ANSWER_TOKENS,
    EXPLANATION_TOKENS,
    GROUP,
    LATENTS_PER_THOUGHT,
    MAX_THOUGHTS,
    PROMPTS,
    THOUGHTS,
    UPDATES,
)

from ds_latent import train
from ds_latent.distributed.world import joined
from ds_latent.parts import Callback, Grpo, Learner, Request, State, Step
from ds_latent.runs.run_folder import RunFolder, read_lines
from ds_latent.trainer.preflight import never_ending

Thoughts = Callable[[int, int], int]


def even(place: int, sample: int) -> int:
    return THOUGHTS[sample]


def skewed(place: int, sample: int) -> int:
    """Every fourth problem thinks to the cap, and the others once."""
    return MAX_THOUGHTS if place % 4 == 0 else 1


def untied(completions: list[str]) -> list[float]:
    """A reward under which no advantage is zero."""
    return [10.0 * (row % 2) for row in range(len(completions))]


class ForcedGrpo(Grpo):
    def __init__(self, thoughts: Thoughts) -> None:
        super().__init__()
        self.thoughts = thoughts

    def requests(self, learner: Learner, step: Step) -> list[Request]:
        return [
            replace(request, n_thoughts=[self.thoughts(request.group, n) for n in range(GROUP)])
            for request in super().requests(learner, step)
        ]

    def collect(self, learner: Learner, step: Step) -> list:
        with never_ending(learner.reasoner):
            return super().collect(learner, step)


class Enough(Exception):
    """Ends the run before its last evaluation and its save, which are not timed."""


class Recorder(Callback):
    """Keeps each step's line, checks its workload, and profiles the step after the timed ones."""

    def __init__(self, thoughts: Thoughts, timed: int, device: torch.device) -> None:
        self.thoughts, self.timed, self.lines = thoughts, timed, []
        self.kernels, self.profiling = KernelTimes(device), ExitStack()

    def on_step(self, state: State, metrics: dict) -> None:
        self.profiling.close()
        self.lines.append(metrics)
        if state.rank == 0:
            self.require_workload(state, metrics)
        if state.step == state.target:
            raise Enough
        if state.step == 1 + self.timed:
            self.profiling.enter_context(self.kernels)

    def require_workload(self, state: State, line: dict) -> None:
        rollouts = read_lines(RunFolder(state.config.run.dir).rollouts / f"{state.step}.jsonl")
        wanted = [self.thoughts(*divmod(row, GROUP)) for row in range(len(rollouts))]
        assert [len(rollout["thoughts"]) for rollout in rollouts] == wanted
        assert all(rollout["update_rank"] is not None for rollout in rollouts)
        assert (line["n_tokens"], line["truncated_explanations"]) == (ANSWER_TOKENS, 1)
        assert (line["updates"], line["skipped_updates"]) == (state.config.rl.updates_per_step, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    parser.add_argument("--prompts", type=int, default=PROMPTS)
    parser.add_argument("--repeat", type=int, default=3, help="timed steps, after one warm-up")
    parser.add_argument("--skewed", action="store_true", help="uneven numbers of thoughts")
    parser.add_argument("--profile", action="store_true", help="time the kernels of one more step")
    args, overrides = parser.parse_known_args()
    thoughts = skewed if args.skewed else even

    with args.questions.open(encoding="utf-8") as source:
        rows = [json.loads(line) for line in islice(source, args.prompts)]
    with joined(start_seconds=120) as world, tempfile.TemporaryDirectory() as scratch:
        settings = {
            "model.path": args.model,
            "run.dir": world.first(lambda: scratch),
            "train.steps": 1 + args.repeat + args.profile,
            "train.batch_size": args.prompts,
            "latent.per_thought": LATENTS_PER_THOUGHT,
            "latent.max_thoughts": MAX_THOUGHTS,
            "prompt.max_answer_tokens": ANSWER_TOKENS,
            "prompt.max_explanation_tokens": EXPLANATION_TOKENS,
            "rl.group_size": GROUP,
            "rl.updates_per_step": args.prompts * UPDATES // PROMPTS,
            "eval.max_problems": 1,
        }
        settings |= {k[2:]: v for k, v in zip(overrides[::2], overrides[1::2], strict=True)}
        recorder = Recorder(thoughts, args.repeat, world.device)
        with suppress(Enough), redirect_stdout(io.StringIO()):
            train(ForcedGrpo(thoughts), settings, rows, rewards=[untied], callbacks=[recorder])
    timed = recorder.lines[1 : 1 + args.repeat]
    keys = [key for key in timed[0] if key.startswith("perf/")]
    report = {key[5:]: statistics.median(line[key] for line in timed) for key in keys}
    report["peak_memory_mib"] = timed[-1]["perf/peak_memory_mib"]
    report["clipped_latents"] = max(line["clipped_latents"] or 0 for line in recorder.lines)
    if world.is_first:
        print(json.dumps(report | recorder.kernels.report()))


if __name__ == "__main__":
    main()
