"""Turn a step's scored rollouts into optimizer updates."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ds_latent.engine.balance import Load
from ds_latent.model.paths import Path, Trace
from ds_latent.model.replay import Replay, replay
from ds_latent.records.stopwatch import Stopwatch
from ds_latent.training.grpo import LogProbs, rollout_losses
from ds_latent.training.microbatches import MicroBatch, cut_microbatches
from ds_latent.training.rollout import Rollout
from ds_latent.training.run import Run


@dataclass(frozen=True)
class MiniBatch:
    rollouts: list[Rollout]
    """Those with an advantage, on all ranks. Only this rank's have their tensors."""
    loads: list[Load]
    ranks: list[int]
    size: int
    """With the rollouts that have no advantage: they cost no pass, but count in the mean."""


@dataclass
class _Pass:
    """A micro-batch, on the device."""

    paths: list[Path]
    latents: Tensor
    old: LogProbs
    advantage: Tensor


class Updater:
    def __init__(self, run: Run, watch: Stopwatch) -> None:
        self.run, self.watch, self.config = run, watch, run.config.rl
        self.grammar = run.reasoner.blueprint.grammar
        # For stop and answer actions, then for latents: loss, clipped actions, all actions.
        self.sums = torch.zeros(2, 3, device=run.world.device)

    def update(
        self, batches: Sequence[MiniBatch], lr: float
    ) -> tuple[dict[str, float | None], list[float | None]]:
        """The step's metrics, and each update's gradient norm."""
        engine, norms = self.run.engine, []
        with self.watch.phase("update"):
            updates = [self._passes(batch) for batch in batches if batch.rollouts]
            if self.config.latent_gradient == "score" and self.run.start.precision == "bf16":
                for micro in (micro for passes in updates for micro in passes):
                    engine.infer(partial(self._rescore, micro))
        for passes in updates:
            with self.watch.phase("update"):
                for micro in passes:
                    engine.backward(partial(self._loss, micro))
            with self.watch.phase("optimizer"):
                norms.append(engine.step(lr))
        choices, latents = torch.tensor(self.run.world.gather(self.sums.tolist())).sum(0).tolist()
        metrics = {
            "loss": (choices[0] + latents[0]) / len(batches),
            "clipped_tokens": choices[1] / choices[2] if choices[2] else None,
            "clipped_latents": latents[1] / latents[2] if latents[2] else None,
            "updates": len(updates),
        }
        return metrics, norms

    def _passes(self, batch: MiniBatch) -> list[_Pass]:
        paths = [rollout.generation.path for rollout in batch.rollouts]
        world, budget = self.run.world, self.run.config.engine.token_budget
        micros = cut_microbatches(paths, batch.loads, batch.ranks, self.grammar, world, budget)
        return [self._pass(batch, micro) for micro in micros]

    def _pass(self, batch: MiniBatch, micro: MicroBatch) -> _Pass:
        rollouts = [batch.rollouts[row] for row in micro.rows]
        paths = [rollout.generation.path for rollout in rollouts]
        traces = [rollout.generation.trace for rollout in rollouts]
        gains = [rollout.advantage / batch.size for rollout in rollouts]
        if micro.filler:
            paths.append(micro.filler)
            traces.append(self._blank_trace(micro.filler))
            gains.append(0.0)
        device = self.run.world.device
        latents, *old = (
            torch.from_numpy(np.concatenate([getattr(t, f.name) for t in traces])).to(device)
            for f in fields(Trace)
        )
        return _Pass(paths, latents, LogProbs(*old), torch.tensor(gains, device=device))

    def _blank_trace(self, path: Path) -> Trace:
        grammar, zeros = self.grammar, partial(np.zeros, dtype=np.float32)
        drawn = min(path.n_thoughts * grammar.per_thought + 1, grammar.max_latents)
        decisions = min(path.n_thoughts + 1, grammar.max_thoughts)
        latents = zeros((drawn, self.run.reasoner.policy.width))
        return Trace(latents, zeros(drawn), zeros(decisions), zeros(len(path.tokens)))

    def _replay(self, micro: _Pass) -> Replay:
        fixed = None if self.config.latent_gradient == "pathwise" else micro.latents
        policy = self.run.reasoner.policy
        return replay(policy, self.grammar, micro.paths, fixed, self.config.temperature)

    def _rescore(self, micro: _Pass, _: object) -> None:
        # In bf16, decoding and replay round differently, and a density summed over the width
        # makes a large ratio of that. The same pass on the same shapes rounds the same way.
        micro.old = LogProbs.of(self._replay(micro))

    def _loss(self, micro: _Pass) -> Tensor:
        are_actions = self.config.latent_gradient == "score"
        choices, latents = rollout_losses(
            self._replay(micro), micro.old, micro.advantage, self.config.clip, are_actions
        )
        self.sums += torch.stack([*choices, *latents]).detach().view(2, 3)
        return choices.loss + latents.loss
