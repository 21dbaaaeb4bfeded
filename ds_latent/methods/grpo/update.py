"""Turn a step's scored rollouts into optimizer updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ds_latent.common import progress
from ds_latent.common.averages import mean
from ds_latent.methods.grpo.minibatches import MiniBatch
from ds_latent.methods.grpo.objective import (
    ByKind,
    LogProbs,
    Surrogate,
    kl_to_start,
    rollout_losses,
)
from ds_latent.model.policy import Policy
from ds_latent.model.replay import Replay, replay
from ds_latent.model.trajectory import Trace
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.method import Step
from ds_latent.trainer.microbatches import MicroBatch, cut_microbatches
from ds_latent.trainer.terms import Batch, Example, Means, micro_examples


@dataclass
class _Term:
    """One estimator, on its share of the advantages."""

    estimator: str
    gains: ByKind
    old: LogProbs | None
    """Under the weights that sampled. None until a replay on those weights gives them."""


@dataclass
class _Pass:
    """A micro-batch, on the device."""

    examples: list[Example]
    real: int
    """How many of them are no filler."""
    latents: Tensor
    weights: ByKind
    terms: list[_Term]
    means: Means
    """Of the user's loss terms, over the mini-batch."""
    start: Replay | None = None
    """What the starting policy makes of it."""


class Updater:
    def __init__(self, learner: Learner, step: Step) -> None:
        self.learner, self.step, self.config = learner, step, learner.config.rl
        self.policy, self.limits = learner.reasoner.policy, learner.spec.limits
        self.means: list[Means] = []
        # A row for the stop and answer actions, and one for the latents.
        self.surrogates = torch.zeros(2, len(Surrogate._fields), device=learner.world.device)
        self.kl_to_start = torch.zeros(2, device=learner.world.device)

    def update(
        self, batches: Sequence[MiniBatch]
    ) -> tuple[dict[str, float | None], list[float | None]]:
        """The step's metrics, and each update's gradient norm."""
        learner = self.learner
        norms: list[float | None] = []
        with self.step.watch.phase("update"):
            updates = [self._passes(batch) for batch in batches if batch.rollouts]
            everything = [micro for passes in updates for micro in passes]
            # The first update runs on the weights that sampled, so its own pass will do.
            self._score_before_updates([micro for passes in updates[1:] for micro in passes])
            if learner.reference_engine:
                learner.reference_engine.infer(lambda _: self._ask_start(everything))
        for passes in updates * self.config.epochs:
            with self.step.watch.phase("update"):
                for number, micro in enumerate(passes, 1):
                    progress.detail(
                        f"update {len(norms) + 1}, micro-batch {number} of {len(passes)}"
                    )
                    learner.engine.backward(partial(self._loss, micro))
            with self.step.watch.phase("optimizer"):
                norms.append(learner.engine.step(self.step.lr))
        return self._metrics(len(batches) * self.config.epochs) | {"updates": len(norms)}, norms

    def _passes(self, batch: MiniBatch) -> list[_Pass]:
        world, budget = self.learner.world, self.learner.token_budget
        examples = [rollout.as_example(self.limits) for rollout in batch.rollouts]
        self.means.append(Means(self.learner.user_terms, examples, world))
        trajectories = [example.trajectory for example in examples]
        micros = cut_microbatches(
            trajectories, batch.loads, batch.ranks, self.limits, world, budget
        )
        return [self._pass(batch, micro, micro_examples(examples, micro)) for micro in micros]

    def _pass(self, batch: MiniBatch, micro: MicroBatch, examples: list[Example]) -> _Pass:
        rollouts = [batch.rollouts[row] for row in micro.rows]
        traces = [rollout.generation.trace for rollout in rollouts]
        numbers = [
            (*batch.weights[row], rollout.advantage, rollout.thought_advantage)
            for row, rollout in zip(micro.rows, rollouts, strict=True)
        ]
        if micro.filler:
            traces.append(Trace.blank(micro.filler, self.limits, self.policy.width))
            numbers.append((0.0, 0.0, 0.0, 0.0))
        device = self.learner.world.device
        latents, *decoded = (
            torch.from_numpy(np.concatenate(parts)).to(device)
            for parts in zip(*filter(None, traces), strict=True)
        )
        *weights, advantage, from_thoughts = torch.tensor(numbers, device=device).T
        shares: dict[str, Tensor] = {self.config.latent_gradient: advantage}
        if "mixed" in shares:
            shares = {"pathwise": advantage - from_thoughts, "score": from_thoughts}
        # Below fp32, decoding and replay round so differently that it would pass for a change
        # of policy. The same pass on the same shapes rounds the same way.
        old = LogProbs(*decoded) if self.learner.precision == "fp32" else None
        terms = [
            _Term(estimator, ByKind(*(share * weight for weight in weights)), old)
            for estimator, share in shares.items()
        ]
        return _Pass(examples, len(rollouts), latents, ByKind(*weights), terms, self.means[-1])

    def _replay(self, policy: Policy, micro: _Pass, estimator: str) -> Replay:
        fixed = None if estimator == "pathwise" else micro.latents
        trajectories = [example.trajectory for example in micro.examples]
        return replay(policy, self.limits, trajectories, fixed, self.config.temperature)

    def _score_before_updates(self, micros: list[_Pass]) -> None:
        unscored = [(micro, term) for micro in micros for term in micro.terms if term.old is None]

        def score(_: object) -> None:
            for micro, term in unscored:
                result = self._replay(self.policy, micro, term.estimator)
                term.old = LogProbs.of(result, term.estimator == "score")

        if unscored:
            self.learner.engine.infer(score)

    def _ask_start(self, micros: list[_Pass]) -> None:
        assert self.learner.reference
        for micro in micros:
            micro.start = self._replay(self.learner.reference, micro, "none")

    def _loss(self, micro: _Pass) -> Tensor:
        bounds = 1 - self.config.clip, 1 + (self.config.clip_high or self.config.clip)
        losses, replays = [], {}
        for term in micro.terms:
            result = replays[term.estimator] = self._replay(self.policy, micro, term.estimator)
            are_actions = term.estimator == "score"
            if term.old is None:
                term.old = LogProbs(*(part.detach() for part in LogProbs.of(result, are_actions)))
            tokens, latents = rollout_losses(result, term.old, term.gains, bounds, are_actions)
            self.surrogates += torch.stack([*tokens, *latents]).detach().view_as(self.surrogates)
            losses.append(tokens.loss + latents.loss)
        if self.learner.user_terms:
            batch = Batch(
                micro.examples,
                replays[micro.terms[0].estimator],
                self.learner.reasoner,
                self.step.number,
            )
            losses.append(micro.means.loss(batch, micro.real))
        if micro.start:
            # Both policies must see the same latents, which a pathwise replay has drawn anew.
            fixed = replays.get("score") or replays.get("none")
            fixed = fixed or self._replay(self.policy, micro, "none")
            kl = torch.stack(kl_to_start(fixed, micro.start, micro.weights))
            self.kl_to_start += kl.detach()
            losses.append(self.config.kl_weight * kl.sum())
        return torch.stack(losses).sum()

    def _metrics(self, mini_batches: int) -> dict[str, float | None]:
        ranks = self.learner.world.gather((self.surrogates.cpu(), self.kl_to_start.cpu()))
        surrogates, to_start = (torch.stack(parts).sum(0) for parts in zip(*ranks, strict=True))
        metrics: dict[str, float | None] = {}
        loss = self.config.kl_weight * to_start.sum()
        for kind, row, kl in zip(ByKind._fields, surrogates, to_start, strict=True):
            sums = Surrogate(*row)
            loss += sums.loss
            for name, total in (("clipped", sums.clipped), ("kl", sums.kl)):
                metrics[f"{name}_{kind}"] = (
                    float(total) / float(sums.actions) if sums.actions else None
                )
            if self.config.kl_weight:
                metrics[f"kl_to_start_{kind}"] = float(kl) / mini_batches
        own = [means.metrics() for means in self.means if self.learner.user_terms]
        for key in self.learner.user_terms:
            metrics[key] = (mean(found[key] for found in own) or 0) / self.config.epochs
        return {
            "loss": (float(loss) + sum(found["loss"] or 0 for found in own)) / mini_batches
        } | metrics
