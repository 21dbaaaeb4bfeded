"""The one training loop: step, record, evaluate, save, and say why it ended."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from ds_latent.common.averages import mean
from ds_latent.common.errors import EXIT_INTERRUPTED, SharedError
from ds_latent.common.stopwatch import Stopwatch, peak_memory_mib
from ds_latent.data.problems import Problem
from ds_latent.distributed.signals import StopRequest
from ds_latent.evaluation.rows import describe, grade_rows, summarise
from ds_latent.methods.grpo.method import Rl
from ds_latent.methods.sft import Sft
from ds_latent.model.decoding import Request
from ds_latent.runs.checkpoints import Checkpoint
from ds_latent.runs.export import export_checkpoint
from ds_latent.runs.run_folder import Line, best_step, read_lines
from ds_latent.runs.trackers import Trackers
from ds_latent.trainer.method import Objective, Outcome
from ds_latent.trainer.overview import overview
from ds_latent.trainer.run import Run

MOST_BROKEN_UPDATES = 5
# An evaluation looks for a stop request after so many problems a rank.
EVALUATION_ROUND = 128


class Loop:
    def __init__(self, run: Run, stop: StopRequest) -> None:
        self.run, self.stop = run, stop
        self.world, self.config, self.console = run.world, run.config, run.console
        self.objective: Objective = Sft(run) if run.inputs.command == "sft" else Rl(run)
        self.step = self.saved_step = run.start.step
        self.saved_at = time.monotonic()
        self.target = run.inputs.target
        self.evaluations: list[Line] = []
        self.trackers = Trackers()
        saved = run.start.checkpoint
        self.broken_in_a_row: int = saved.state["broken_in_a_row"] if saved else 0

    def train(self) -> int:
        """Returns the exit status."""
        if self.target < self.step:
            raise SharedError(
                f"the target is step {self.target}, but {self.config.run.dir} is already at step "
                f"{self.step}. Raise the target, or choose a new run.dir."
            )
        self.world.first(self.run.rewind)
        self.evaluations = self.world.first(lambda: read_lines(self.run.folder.evaluations))
        self._introduce()
        # A fresh start also logs step 0, its first evaluation.
        next_step = self.step + 1 if self.step else 0
        self.world.first(lambda: self.trackers.open(self.config, next_step))
        with closing(self.trackers), self.console.progress(self.step, self.target):
            reason = self._between_steps()
            while self.step < self.target and not reason:
                schedule, problems = self.run.inputs.schedule, self.run.inputs.train
                self.advance([problems[index] for index in schedule.batch(self.step + 1)])
                reason = self._between_steps()
        if reason:
            self.console.say(
                f"Stopped at step {self.step} of {self.target} by {reason}. "
                "The same command resumes."
            )
            return EXIT_INTERRUPTED
        last, model = self.run.checkpoints.folder(self.step), self.run.folder.model
        self.world.first(lambda: export_checkpoint(Checkpoint.read(last), model))
        self.console.say(f"Finished: reached the target, step {self.target}. The model is {model}")
        return 0

    def advance(self, problems: Sequence[Problem]) -> Line:
        """Take one step and write its records."""
        run, watch = self.run, Stopwatch(self.world.device)
        self.step += 1
        run.enter_stage(self.step)
        lr = run.start.plan.lr(self.config.train, self.step)
        outcome = self.objective.step(self.step, problems, lr, watch)
        if self.world.is_first and outcome.rollout_lines:
            with watch.phase("records"):
                run.folder.write_rollouts(self.step, outcome.rollout_lines)
        line = self._metrics_line(outcome, lr, watch)
        if self.world.is_first:
            run.folder.append(run.folder.metrics, line)
        self.trackers.log(line)
        name, value = self.objective.headline, outcome.metrics[self.objective.headline]
        self.console.advance(self.step, f"{name} {value:.4f}", line["perf/seconds"])
        self._count_broken(outcome.grad_norms)
        for warning in outcome.warnings:
            self.console.say(warning)
        return line

    def evaluate(self, problems: Sequence[Problem]) -> Line | None:
        """Each problem once, on one rank. None if a stop was asked for before the end."""
        run, world, rows = self.run, self.world, []
        for start in range(0, len(problems), EVALUATION_ROUND * world.size):
            if self.stop_reason():
                return None
            own = problems[start : start + EVALUATION_ROUND * world.size][world.rank :: world.size]
            prompts = run.reasoner.spec.prompts([problem.question for problem in own])
            generations = run.roll_out([Request(i, p, [0]) for i, p in enumerate(prompts)], None)
            run.explain(generations)
            rows += world.each(partial(grade_rows, own, generations, run.inputs.grader))
        summary = summarise([row for found in world.gather(rows) for row in found])
        split = "val" if run.inputs.has_val else "train"
        return {"step": self.step, "stage": self._stage, "split": split, **summary}

    def save(self) -> float:
        """Returns the seconds that it took."""
        run, started = self.run, time.monotonic()
        state = run.start.state(run.inputs, run.reasoner.spec.settings)
        state |= {"ranks": self.world.size, "zero_stage": run.engine.stage}
        state |= {"broken_in_a_row": self.broken_in_a_row}
        self.world.first(run.folder.sync)
        run.checkpoints.save(self.world, run.engine, self.step, state)
        best = best_step(self.evaluations)
        self.world.first(lambda: run.checkpoints.prune(self.config.checkpoint.keep, best))
        self.saved_step, self.saved_at = self.step, time.monotonic()
        self.console.say(f"Saved step {self.step} in {self.saved_at - started:.1f} s")
        return self.saved_at - started

    @property
    def _stage(self) -> int:
        return self.run.reasoner.spec.settings.stage

    def _between_steps(self) -> str | None:
        """Evaluate and save where that is due. Returns the reason to stop early, if any."""
        checkpoint, is_last = self.config.checkpoint, self.step == self.target
        is_due = is_last or self.step % self.config.eval.every == 0
        if is_due and not self._is_evaluated() and (line := self.evaluate(self.run.inputs.val)):
            self.evaluations.append(line)
            self.world.first(lambda: self.run.folder.append(self.run.folder.evaluations, line))
            self.trackers.log(line, "eval/")
            self.console.say(
                f"Step {self.step}, stage {line['stage']}, {line['count']} {line['split']} "
                f"problems: {describe(line)}"
            )
        reason = self.stop_reason()
        minutes = (time.monotonic() - self.saved_at) / 60
        is_overdue = self.world.any(minutes > (checkpoint.every_minutes or math.inf))
        is_periodic = is_overdue or self.step % checkpoint.every == 0
        is_best = best_step(self.evaluations) == self.step
        if self.step > self.saved_step and (reason or is_last or is_periodic or is_best):
            self.save()
        return None if is_last and self._is_evaluated() else reason

    def _is_evaluated(self) -> bool:
        return bool(self.evaluations) and self.evaluations[-1]["step"] == self.step

    def stop_reason(self) -> str | None:
        reason = self.stop.reason
        if not self.world.any(reason is not None):
            return None
        return next(filter(None, self.world.gather(reason)))

    def _metrics_line(self, outcome: Outcome, lr: float, watch: Stopwatch) -> Line:
        memory = max(self.world.gather(peak_memory_mib(self.world.device)))
        seconds = watch.elapsed()
        finite = {
            k: v if v is None or math.isfinite(v) else None for k, v in outcome.metrics.items()
        }
        return {
            "step": self.step,
            "epoch": self.run.inputs.schedule.epoch(self.step),
            "stage": self._stage,
            "lr": lr,
            **finite,
            "grad_norm": mean(outcome.grad_norms),
            "skipped_updates": outcome.grad_norms.count(None),
            "perf/seconds": round(seconds, 4),
            **{f"perf/{name}_seconds": round(spent, 4) for name, spent in watch.phases.items()},
            "perf/tokens_per_second": round(outcome.positions / seconds, 1),
            "perf/imbalance": outcome.imbalance,
            "perf/peak_memory_mib": memory,
        }

    def _count_broken(self, grad_norms: Sequence[float | None]) -> None:
        for norm in grad_norms:
            self.broken_in_a_row = self.broken_in_a_row + 1 if norm is None else 0
            if norm is None:
                self.console.say(f"Step {self.step}: skipped an update, its gradient is not finite")
            if self.broken_in_a_row >= MOST_BROKEN_UPDATES:
                raise SharedError(
                    f"stopped at step {self.step}: {self.broken_in_a_row} gradients in a row were "
                    "NaN or infinite. None reached the weights. A lower train.lr or "
                    "`engine.precision: fp32` may help."
                )

    def _introduce(self) -> None:
        engine, stage = self.config.engine, self.run.engine.stage
        for line in overview(self.run.inputs, self.run.start):
            self.console.say(line)
        self.console.say(f"ZeRO stage {stage}, {engine.precision}")
        if stage != engine.zero_stage:
            self.console.say(
                f"One rank has nothing to shard, so stage {engine.zero_stage} runs as 0"
            )
