"""Time the product's real RL step on the yardstick's workload.

    python tools/forced_step.py MODEL QUESTIONS [--prompts N] [--section.key VALUE ...]

Prints one JSON line. The lengths are forced from outside: every choice is still sampled, and
then overruled. tools/benchmark.py runs it, in the environment that `ds-latent` gives itself.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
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
from torch import Tensor

from ds_latent.common import files
from ds_latent.config.loading import load_config
from ds_latent.distributed.launchers import find_placement
from ds_latent.distributed.signals import StopRequest
from ds_latent.distributed.world import World
from ds_latent.model import decoding
from ds_latent.model.noise import Draw, choose, noise_key
from ds_latent.runs.console import Console
from ds_latent.runs.run_folder import read_lines
from ds_latent.trainer.inputs import read_inputs
from ds_latent.trainer.loop import Loop
from ds_latent.trainer.run import Run

Thoughts = Callable[[int, int], int]


def even(place: int, sample: int) -> int:
    return THOUGHTS[sample]


def skewed(place: int, sample: int) -> int:
    """Every fourth problem thinks to the cap, and the others once."""
    return MAX_THOUGHTS if place % 4 == 0 else 1


def untied(completions: list[str]) -> list[float]:
    """A reward under which no advantage is zero."""
    return [10.0 * (row % 2) for row in range(len(completions))]


def force_policy(run: Run, step: int, thoughts: Thoughts) -> None:
    rows = [(p, s) for p in range(run.config.train.batch_size) for s in range(GROUP)]
    table = sorted((noise_key(run.config.run.seed, step, *row), thoughts(*row)) for row in rows)
    known_keys, wanted = torch.tensor(table, device=run.world.device).T.contiguous()
    eos = torch.tensor(run.reasoner.spec.policy.eos, device=run.world.device)

    def overrule(log_probs: Tensor, keys: Tensor, draw: Draw, time: Tensor | int) -> Tensor:
        sampled = choose(log_probs, keys, draw, time)
        if draw == Draw.STOP:
            return (wanted[torch.searchsorted(known_keys, keys)] == time).long()
        going_on = sampled.masked_fill(torch.isin(sampled, eos), 100)
        return torch.where(time == ANSWER_TOKENS - 1, eos[0], going_on)

    decoding.choose = overrule


def force_explainer(run: Run) -> list[int]:
    """Returns a list that gets the number of rows of each call."""
    eos, calls = run.reasoner.spec.explainer.eos, []

    def end_on_time(_: object, __: object, logits: Tensor) -> None:
        calls.append(len(logits))
        for token in eos:
            logits[:, token] = -1e4 if len(calls) % EXPLANATION_TOKENS else 1e4

    run.reasoner.explainer.lm.get_output_embeddings().register_forward_hook(end_on_time)
    return calls


def require_workload(run: Run, line: dict, thoughts: Thoughts, explained: int) -> None:
    rollouts = read_lines(run.folder.rollouts / f"{line['step']}.jsonl")
    wanted = [thoughts(*divmod(row, GROUP)) for row in range(len(rollouts))]
    assert [len(rollout["thoughts"]) for rollout in rollouts] == wanted
    assert explained == EXPLANATION_TOKENS * sum(wanted)
    assert all(rollout["update_rank"] is not None for rollout in rollouts)
    assert (line["n_tokens"], line["truncated_explanations"]) == (ANSWER_TOKENS, 0)
    assert (line["updates"], line["skipped_updates"]) == (run.config.rl.updates_per_step, 0)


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

    world = World(find_placement(), start_seconds=120)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(world.first(lambda: scratch))
        with args.questions.open(encoding="utf-8") as source:
            rows = [json.loads(line) for line in islice(source, args.prompts)]
        world.first(lambda: files.write_text(folder / "data.jsonl", files.json_lines(rows)))
        settings = {
            "model.path": args.model,
            "data.train": folder / "data.jsonl",
            "run.dir": folder / "run",
            "train.steps": 1 + args.repeat + args.profile,
            "train.batch_size": args.prompts,
            "latent.per_thought": LATENTS_PER_THOUGHT,
            "latent.max_thoughts": MAX_THOUGHTS,
            "prompt.max_answer_tokens": 16,
            "rl.group_size": GROUP,
            "rl.updates_per_step": args.prompts * UPDATES // PROMPTS,
            "reward.functions": [f"{__file__}:untied"],
        }
        settings |= {k[2:]: v for k, v in zip(overrides[::2], overrides[1::2], strict=True)}
        run = Run(world, read_inputs("rl", load_config("rl", None, settings)), Console(False))
        loop, kernels = Loop(run, StopRequest(None)), KernelTimes(world.device)
        calls = force_explainer(run)

        def advance() -> dict:
            force_policy(run, loop.step + 1, thoughts)
            line = loop.advance(run.inputs.train)
            explained = sum(world.gather(sum(calls))) // loop.step
            world.first(partial(require_workload, run, line, thoughts, explained))
            return line

        steps = [advance() for _ in range(1 + args.repeat)]
        if args.profile:
            with kernels:
                advance()
    timed = steps[1:]
    keys = [key for key in timed[0] if key.startswith("perf/")]
    report = {key[5:]: statistics.median(line[key] for line in timed) for key in keys}
    report["peak_memory_mib"] = timed[-1]["perf/peak_memory_mib"]
    report["clipped_latents"] = max(line["clipped_latents"] or 0 for line in steps)
    if world.is_first:
        print(json.dumps(report | kernels.report()))
    world.leave()


if __name__ == "__main__":
    main()
