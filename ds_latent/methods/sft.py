"""The SFT objective: text, explainer and stop cross-entropy, and the latents' KL."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ds_latent.common.balance import balance, imbalance, total
from ds_latent.common.stopwatch import Stopwatch
from ds_latent.data.problems import Problem
from ds_latent.methods.examples import Example, make_examples
from ds_latent.model.kernels.indices import take
from ds_latent.model.noise import noise_key
from ds_latent.model.replay import replay
from ds_latent.model.trajectory import Trajectory
from ds_latent.trainer.method import Outcome
from ds_latent.trainer.microbatches import cut_microbatches
from ds_latent.trainer.run import Run


class Sft:
    headline = "loss"

    def __init__(self, run: Run) -> None:
        self.run = run
        config, heads = run.config.sft, run.reasoner.spec.settings.heads
        # None for a term that this model lacks.
        self.terms = {
            "text_loss": 1.0,
            "explainer_loss": config.explainer_weight or None,
            "stop_loss": 1.0 if heads else None,
            "kl": config.kl_weight if heads else None,
        }
        self.weights = torch.tensor([w or 0 for w in self.terms.values()], device=run.world.device)

    def step(self, step: int, problems: Sequence[Problem], lr: float, watch: Stopwatch) -> Outcome:
        run, world = self.run, self.run.world
        spec = run.reasoner.spec
        with watch.phase("data"):
            examples = make_examples(problems, spec, run.config.run.seed, step)
            trajectories = [example.trajectory for example in examples]
            loads = [example.load(spec.settings.per_thought) for example in examples]
            ranks = balance(loads, [place % world.size for place in range(len(loads))], world.size)
            budget = run.config.engine.token_budget
            batches = cut_microbatches(trajectories, loads, ranks, spec.limits, world, budget)
        counts, terms = self._counts(trajectories), torch.zeros_like(self.weights)

        def loss(own: list[Example], filler: Trajectory | None) -> Tensor:
            means = self._sums(own, filler) / counts
            terms.add_(means.detach())
            return means @ self.weights

        with watch.phase("update"):
            if run.config.sft.dropout:
                torch.manual_seed(noise_key(run.config.run.seed, step, world.rank, -1))
            run.reasoner.train(run.config.sft.dropout)
            for batch in batches:
                run.engine.backward(partial(loss, [examples[i] for i in batch.rows], batch.filler))
            run.reasoner.eval()
        with watch.phase("optimizer"):
            if self._starts_afresh(step):
                run.engine.reset_optimizer()
            norm = run.engine.step(lr)
        terms = torch.tensor(world.gather(terms.tolist())).sum(0)
        metrics: dict[str, float | None] = {"loss": float(terms @ self.weights.cpu())}
        for (name, weight), value in zip(self.terms.items(), terms.tolist(), strict=True):
            metrics[name] = None if weight is None else value
        return Outcome(metrics, [norm], total(loads), imbalance(loads, ranks, world.size))

    def _counts(self, trajectories: Sequence[Trajectory]) -> Tensor:
        """What each term is a mean over, in the whole batch."""
        limits = self.run.reasoner.spec.limits
        tokens = sum(len(trajectory.tokens) for trajectory in trajectories)
        thoughts = sum(trajectory.n_thoughts for trajectory in trajectories)
        decisions = sum(trajectory.n_decisions(limits) for trajectory in trajectories)
        counts = [tokens, thoughts, decisions, thoughts * limits.per_thought]
        return self.weights.new_tensor(counts).clamp(min=1)

    def _sums(self, examples: list[Example], filler: Trajectory | None) -> Tensor:
        reasoner, limits = self.run.reasoner, self.run.reasoner.spec.limits
        real = len(examples)
        if filler:
            examples = [*examples, Example(filler, [[0]] * filler.n_thoughts)]
        result = replay(reasoner.policy, limits, [example.trajectory for example in examples])
        is_real = result.latent_owner < real
        text = -take(result.token_log_probs, result.token_owner < real).sum()
        stop = -take(result.stop_log_probs, is_real[result.is_asked]).sum()
        kl = take(result.gaussian.kl_to_standard(), is_real & result.is_fed).sum()
        explained = torch.zeros_like(text)
        steps = [tokens for example in examples for tokens in example.explanations]
        if reasoner.explainer and steps:
            thoughts = take(result.latents, result.is_fed).unflatten(0, (-1, limits.per_thought))
            log_probs = reasoner.explainer.log_probs(thoughts, steps)
            explained = -take(log_probs, is_real[result.is_asked & result.is_fed]).sum()
        return torch.stack([text, explained, stop, kl])

    def _starts_afresh(self, step: int) -> bool:
        run, when = self.run, self.run.config.sft.reset_optimizer
        clock = {"stage": run.start.plan.stage, "epoch": run.inputs.schedule.epoch}.get(when)
        return clock is not None and clock(step) != clock(step - 1)
