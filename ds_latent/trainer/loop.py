"""The one training loop: step, record, evaluate, save, and say why it ended."""

import copy
import json
import math
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

from ds_latent.common import progress
from ds_latent.common.averages import mean
from ds_latent.common.errors import SharedError, UserError
from ds_latent.common.stopwatch import Stopwatch, peak_memory_mib
from ds_latent.data.problems import Problem
from ds_latent.distributed.signals import StopRequest
from ds_latent.evaluation.rows import describe
from ds_latent.runs.checkpoints import Checkpoint
from ds_latent.runs.export import export_checkpoint
from ds_latent.runs.run_folder import SAVED, Line, best_step, read_lines
from ds_latent.runs.trackers import Trackers
from ds_latent.trainer.callbacks import State
from ds_latent.trainer.method import Outcome, Step
from ds_latent.trainer.overview import overview
from ds_latent.trainer.result import Result
from ds_latent.trainer.run import Run
from ds_latent.trainer.validation import validate

MOST_BROKEN_UPDATES = 5


class Trainer:
    def __init__(self, run: Run, stop: StopRequest) -> None:
        self.run, self.stop, self.learner = run, stop, run.learner
        self.world, self.config, self.console = run.world, run.config, run.console
        self.step = self.saved_step = run.start.step
        self.saved_at = time.monotonic()
        self.target = run.inputs.target
        self.evaluations: list[Line] = []
        self.trackers = Trackers()
        self.ended_by: str | None = None
        """A callback's reason to make this step the last."""
        self._saved = run.start.checkpoint.state if run.start.checkpoint else {}
        self.broken_in_a_row: int = self._saved.get("broken_in_a_row", 0)
        callbacks = enumerate(run.inputs.callbacks)
        self._callbacks = {f"{n}:{type(callback).__name__}": callback for n, callback in callbacks}

    def train(self) -> Result:
        run = self.run
        self.world.first(run.rewind)
        self.evaluations = self.world.first(lambda: read_lines(run.folder.evaluations))
        self._introduce()
        # A fresh start also logs step 0, its first evaluation.
        next_step = self.step + 1 if self.step else 0
        with closing(self.trackers):
            self.world.first(lambda: self.trackers.open(self.config, next_step))
            self.world.each(self._restore_callbacks)
            self._tell("on_start")
            with self.console.progress(self.step, self.target):
                while not (interruption := self._between_steps()) and not self._is_last:
                    batch = run.inputs.order.batch(self.step + 1)
                    self._tell("on_step", self.advance([run.inputs.data.train[i] for i in batch]))
            return self._finish(interruption)

    def advance(self, problems: Sequence[Problem], is_worst_case: bool = False) -> Line:
        """Take one step and write its records."""
        run, method, watch = self.run, self.learner.method, Stopwatch(self.world.device)
        self.step = number = self.step + 1
        run.enter_stage(number)
        plan, order = run.start.plan, run.inputs.order
        lr = plan.lr(self.config.train, number)
        stage, epoch = (clock(number) != clock(number - 1) for clock in (plan.stage, order.epoch))
        step = Step(
            number, problems, lr, self.target, stage, epoch, watch, plan.horizon, is_worst_case
        )
        with progress.working(f"Taking step {number} of {self.target}", routine=number > 1):
            outcome = method.step(self.learner, step)
            self.learner.share_buffers()
        if self.world.is_first and outcome.rollout_lines:
            with watch.phase("records"):
                run.folder.write_rollouts(number, outcome.rollout_lines)
        line = self._metrics_line(outcome, lr, watch)
        if self.world.is_first:
            run.folder.append(run.folder.metrics, line)
        self.trackers.log(line)
        value = outcome.metrics.get(method.headline)
        headline = "" if value is None else f"{method.headline} {value:.4f}"
        self.console.advance(number, headline, line["perf/seconds"])
        self._count_broken(outcome.grad_norms)
        for warning in outcome.warnings:
            self.console.say(warning)
        return line

    def evaluate(self, problems: Sequence[Problem]) -> Line | None:
        """None if a stop was asked for before the end."""
        with progress.working(f"Evaluating step {self.step}", len(problems)) as task:
            grader = self.run.inputs.grader
            if not (summary := validate(self.learner, problems, grader, self.stop_reason, task)):
                return None
        _, split, seen = self.run.validation
        return {"step": self.step, "stage": self._stage, "split": split, "seen": seen, **summary}

    def save(self) -> float:
        """Returns the seconds that it took."""
        run, started = self.run, time.monotonic()
        with progress.working(f"Saving step {self.step}"):
            callbacks = self.world.first(self._callback_states)
            run.save(self.step, {"broken_in_a_row": self.broken_in_a_row, "callbacks": callbacks})
            self.world.first(lambda: run.checkpoints.prune(self.config.checkpoint.keep, self._best))
        self.saved_step, self.saved_at = self.step, time.monotonic()
        self.console.say(f"{SAVED} {self.step} in {self.saved_at - started:.1f} s")
        return self.saved_at - started

    def stop_reason(self) -> str | None:
        return self._from_any_rank(self.stop.reason)

    @property
    def _stage(self) -> int:
        return self.learner.spec.settings.stage

    @property
    def _is_last(self) -> bool:
        return self.step == self.target or self.ended_by is not None

    @property
    def _is_evaluated(self) -> bool:
        return bool(self.evaluations) and self.evaluations[-1]["step"] == self.step

    @property
    def _best(self) -> int | None:
        """Among the steps that can have a checkpoint."""
        return best_step([line for line in self.evaluations if line["step"]])

    def _between_steps(self) -> str | None:
        """Evaluate and save where that is due. Returns the reason to stop short, if any."""
        checkpoint = self.config.checkpoint
        if (self._is_last or self.step % self.config.eval.every == 0) and not self._is_evaluated:
            self._record_evaluation()
        reason = self.stop_reason()
        minutes = (time.monotonic() - self.saved_at) / 60
        is_overdue = self.world.any(minutes > (checkpoint.every_minutes or math.inf))
        is_due = is_overdue or self.step % checkpoint.every == 0 or self._best == self.step
        if self.step > self.saved_step and (reason or self._is_last or is_due):
            self.save()
            self._tell("on_save", self.run.checkpoints.folder(self.step))
            if self._is_last and not self._is_evaluated and not reason:
                return self._between_steps()
        return None if self._is_last and self._is_evaluated else reason

    def _record_evaluation(self) -> None:
        if not (line := self.evaluate(self.run.validation.problems)):
            return
        self.evaluations.append(line)
        self.world.first(lambda: self.run.folder.append(self.run.folder.evaluations, line))
        self.trackers.log(line, "eval/")
        self.console.say(
            f"Step {self.step}, stage {line['stage']}, {line['count']} {line['split']} "
            f"problems: {describe(line)}"
        )
        self._tell("on_evaluation", line)

    def _finish(self, interruption: str | None) -> Result:
        run, model, reason = self.run, None, interruption or self.ended_by
        place = f"step {self.step} of {self.target}"
        if interruption or not self.step:
            self.console.say(f"Stopped at {place} by {reason}. The same command resumes.")
        else:
            last, model = run.checkpoints.folder(self.step), run.folder.model
            self.world.first(lambda: export_checkpoint(Checkpoint.read(last), run.folder.model))
            reason = reason if self.step < self.target else None
            why = f"ended by {reason} at {place}, stage {self._stage}"
            why = why if reason else f"reached the target, step {self.target}"
            self.console.say(f"Finished: {why}. The model is {model}")
        self._tell("on_end", model)
        evaluation = self.evaluations[-1] if self.evaluations else None
        return Result(run.folder.path, model, self.step, reason, evaluation)

    def _tell(self, event: str, *details: Any) -> None:
        """Call every callback, with copies, so that none can change the run's records."""
        if not self._callbacks:
            return
        evaluations, generate = [dict(line) for line in self.evaluations], self.learner.generate
        state = State(self.config, self.world.rank, self.step, self.target, evaluations, generate)
        for callback in self._callbacks.values():
            call = partial(getattr(callback, event), state, *map(copy.copy, details))
            self.world.each(call, is_users=True)
        self.ended_by = self.ended_by or self._from_any_rank(state.stop_reason)

    def _callback_states(self) -> dict[str, Any]:
        states = {key: callback.state_dict() for key, callback in self._callbacks.items()}
        try:
            return json.loads(json.dumps(states))
        except (TypeError, ValueError) as error:
            raise UserError(f"a callback's state_dict should be JSON data: {error}") from None

    def _restore_callbacks(self) -> None:
        for key, state in self._saved.get("callbacks", {}).items():
            if key in self._callbacks:
                self._callbacks[key].load_state_dict(state)

    def _from_any_rank(self, reason: str | None) -> str | None:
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
            "epoch": self.run.inputs.order.epoch(self.step),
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
        engine, stage = self.config.engine, self.learner.engine.stage
        for line in overview(self.run.inputs, self.run.start, self.run.validation):
            self.console.say(line)
        budget = self.learner.token_budget
        self.console.say(
            f"ZeRO stage {stage}, {engine.precision}, {budget} positions a micro-batch"
        )
        if stage != engine.zero_stage:
            self.console.say(
                f"One rank has nothing to shard, so stage {engine.zero_stage} runs as 0"
            )
