"""`ds-latent check`: try everything that a run will do, and project its time, memory and disk."""

import gc
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ds_latent.common.errors import SharedError
from ds_latent.common.stopwatch import Stopwatch
from ds_latent.data.problems import Problem
from ds_latent.distributed.signals import StopRequest
from ds_latent.distributed.world import World
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.stop_rules import NEVER, STOP
from ds_latent.runs.checkpoints import FROZEN, Checkpoints
from ds_latent.runs.console import Console
from ds_latent.runs.run_folder import Line, RunFolder
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.lengths import longest_problems
from ds_latent.trainer.loop import Trainer
from ds_latent.trainer.run import Run

_ORDINARY_STEPS = 3
_EVALUATED_PER_RANK = 32
_MESSAGE_BYTES = 2**26


class Preflight:
    """Works in a folder of its own inside run.dir, and leaves the run itself alone."""

    def __init__(self, world: World, inputs: Inputs, console: Console, stop: StopRequest) -> None:
        self.world, self.say, self.stop = world, console.say, stop
        self.run_dir, self.folder = inputs.config.run.dir, inputs.config.run.dir / ".check"
        run = inputs.config.run.model_copy(update={"dir": self.folder})
        self.inputs = replace(inputs, config=inputs.config.model_copy(update={"run": run}))
        self._keeps_best = False

    def play(self) -> bool:
        """False if it was stopped before its end."""
        self.say(self.world.describe())
        self._try_collectives()
        self.world.first(self._clear)
        try:
            with ExitStack() as self._runs:
                self._rehearse()
        except InterruptedError:
            self.say("The check was stopped before its end.")
            return False
        finally:
            if self.world.is_first:
                shutil.rmtree(self.folder, ignore_errors=True)
        self.say("The check passed.")
        return True

    def _clear(self) -> None:
        """What a killed check left; a live one is refused."""
        folder = RunFolder(self.folder)
        folder.lock()
        folder.clear()
        folder.release()

    def _try_collectives(self) -> None:
        world = self.world
        message = torch.full((_MESSAGE_BYTES // 4,), world.rank + 1.0, device=world.device)
        world.add_up(message[:1].clone())
        watch = Stopwatch(world.device)
        world.add_up(message)
        speed = _MESSAGE_BYTES / watch.elapsed() / 2**30
        if world.any(not message.eq(world.size * (world.size + 1) / 2).all()):
            raise SharedError("an all-reduce over the ranks gave a wrong sum")
        self.say(f"Collectives: ok{f', all-reduce at {speed:.2f} GiB/s' * (world.size > 1)}")

    def _rehearse(self) -> None:
        trainer = self._open()
        ordinary = [self._ordinary_step(trainer) for _ in range(_ORDINARY_STEPS)]
        seconds = self.world.gather(median(line["perf/seconds"] for line in ordinary))[0]
        self.say(f"An ordinary {self.inputs.command} step at the last stage: {seconds:.2f} s")

        evaluated, split, _ = trainer.run.validation
        self._keeps_best = split == "val"
        sample, started = evaluated[: _EVALUATED_PER_RANK * self.world.size], time.monotonic()
        if not trainer.evaluate(sample):
            raise InterruptedError
        evaluation = (time.monotonic() - started) * len(evaluated) / len(sample)
        self.say(f"An evaluation of {len(evaluated)} problems: {evaluation:.1f} s")

        saving, saved = trainer.save(), trainer.run.checkpoints.folder(trainer.step)
        self.say(f"A save: {saving:.1f} s, {_gib(_size(saved))}")
        saved_state, target = trainer.learner.engine.optimizer_digest(), trainer.target
        worst = self._worst_step(trainer)
        self.say(f"The worst step: {worst['perf/seconds']:.2f} s")
        self._runs.close()
        # The first engine must be gone before the second takes its memory.
        del trainer
        gc.collect()

        resumed = self._open()
        if self.world.any(saved_state != resumed.learner.engine.optimizer_digest()):
            raise SharedError("after a resume, the weights or the optimizer's state differ")
        self._ordinary_step(resumed)
        self.say("A resume: the weights and the optimizer's state are the same")
        self.world.first(lambda: self._project(target, seconds, evaluation, saving, saved, worst))

    def _open(self) -> Trainer:
        run = Run(self.world, self.inputs, Console(speaks=False))
        self._runs.callback(run.close)
        plan = run.start.plan
        last_stage = replace(plan, first_stage=plan.stage(plan.horizon), stage_starts=[])
        run.start = replace(run.start, plan=last_stage)
        self.world.first(run.rewind)
        return Trainer(run, self.stop)

    def _ordinary_step(self, trainer: Trainer) -> Line:
        if trainer.stop_reason():
            raise InterruptedError
        return trainer.advance(
            [self.inputs.data.train[i] for i in self.inputs.order.batch(trainer.step + 1)]
        )

    def _worst_step(self, trainer: Trainer) -> Line:
        """The longest problem in every place, and no rollout ends early."""
        learner = trainer.learner

        def longest() -> Problem:
            data = longest_problems(self.inputs.data, learner.spec)
            lengths = learner.method.lengths(data, learner.spec)
            return data.train[lengths.index(max(lengths))]

        problems = [self.world.first(longest)] * self.inputs.config.train.batch_size
        with never_ending(learner.reasoner):
            return trainer.advance(problems, is_worst_case=True)

    def _project(
        self, target: int, step: float, evaluation: float, saving: float, saved: Path, worst: Line
    ) -> None:
        config = self.inputs.config
        done = min(target, max(Checkpoints(self.run_dir).steps(), default=0))
        left = target - done
        seconds = left * step + (left // config.eval.every + 2) * evaluation
        by_clock = seconds / 60 / (config.checkpoint.every_minutes or math.inf)
        seconds += (max(left // config.checkpoint.every, by_clock) + 1) * saving
        frozen = _size(saved / FROZEN)
        # Beside those kept: the best one, and the one being written.
        checkpoints = config.checkpoint.keep + 1 + self._keeps_best
        trained = _size(saved) - frozen
        # Weights are a third of a checkpoint at most.
        disk = checkpoints * trained + trained // 3 + 3 * frozen
        disk += left * _size(RunFolder(self.folder).rollouts) // (_ORDINARY_STEPS + 1)
        free = shutil.disk_usage(self.folder).free
        self.say(
            f"Projected for {left} steps: {seconds / 3600:.2f} hours "
            f"({(seconds + left * (worst['perf/seconds'] - step)) / 3600:.2f} of worst steps), "
            f"{_gib(worst['perf/peak_memory_mib'] * 2**20)} of memory a rank at most, "
            f"{_gib(disk)} of disk ({_gib(free)} free)"
        )
        if not done and disk > free:
            raise SharedError(f"the run will not fit on the disk of {self.run_dir}")


@contextmanager
def never_ending(reasoner: LatentReasoner) -> Iterator[None]:
    """Thoughts, answers and explanations all run to their limits."""

    def forbid(choices: Sequence[int]) -> Any:
        def hook(_: object, __: object, options: dict[str, Any], logits: Tensor) -> Tensor:
            if "wanted" in options:  # Tokens are being scored or mixed, and not chosen.
                return logits
            fill = logits.index_fill if logits.requires_grad else logits.index_fill_
            return fill(-1, torch.tensor(choices, device=logits.device), NEVER)

        return hook

    policy, spec = reasoner.policy, reasoner.spec
    outputs = [(policy.stop_head, [STOP]), (policy.lm.get_output_embeddings(), spec.policy.eos)]
    if reasoner.explainer and spec.explainer:
        outputs.append((reasoner.explainer.lm.get_output_embeddings(), spec.explainer.eos))
    with ExitStack() as hooks:
        for module, choices in outputs:
            hooks.enter_context(module.register_forward_hook(forbid(choices), with_kwargs=True))
        yield


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"
