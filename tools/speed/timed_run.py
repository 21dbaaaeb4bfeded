"""Time the steps of a real run, with its engine and its records."""

import io
import tempfile
from contextlib import ExitStack, redirect_stdout, suppress
from statistics import median
from typing import Any

from ds_latent import train
from ds_latent.distributed.world import joined
from ds_latent.parts import Callback, State
from speed.kernel_times import KernelTimes
from speed.workload import problems_of, report


class Enough(Exception):
    """Ends the run before its last evaluation and its save, which are not timed."""


class Recorder(Callback):
    """Keeps each step's line, and profiles the step after the timed ones, if there is one."""

    def start(self, timed: int, kernels: KernelTimes) -> None:
        self.timed, self.kernels, self.lines, self.profiling = timed, kernels, [], ExitStack()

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
        assert not line["skipped_updates"]


def time_run(
    method: Any, settings: dict, args: Any, overrides: list[str], recorder: Recorder, **given: Any
) -> None:
    """Every step trains on the same problems. `overrides` are pairs of `--section.key VALUE`."""
    rows = [
        {"question": p.question, "steps": p.steps, "answer": p.answer} for p in problems_of(args)
    ]
    with joined(start_seconds=120) as world, tempfile.TemporaryDirectory() as scratch:
        settings |= {
            "model.path": args.model,
            "run.dir": world.first(lambda: scratch),
            "train.steps": 1 + args.repeat + args.profile,
            "train.batch_size": args.prompts,
            "eval.max_problems": 1,
        }
        settings |= {k[2:]: v for k, v in zip(overrides[::2], overrides[1::2], strict=True)}
        recorder.start(args.repeat, KernelTimes(world.device))
        with suppress(Enough), redirect_stdout(io.StringIO()):
            train(method, settings, rows, callbacks=[recorder], **given)
    timed = recorder.lines[1 : 1 + args.repeat]
    keys = [key for key in timed[0] if key.startswith("perf/")]
    figures = {key[5:]: median(line[key] for line in timed) for key in keys}
    figures["peak_memory_mib"] = timed[-1]["perf/peak_memory_mib"]
    if world.is_first:
        report(**figures, **recorder.kernels.report())
