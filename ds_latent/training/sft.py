"""The SFT objective: text, explainer and stop cross-entropy, and the latents' KL."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ds_latent.data.problems import Problem
from ds_latent.engine.balance import balance, imbalance, total
from ds_latent.model.indices import take
from ds_latent.model.noise import noise_key
from ds_latent.model.paths import Path
from ds_latent.model.replay import replay
from ds_latent.records.stopwatch import Stopwatch
from ds_latent.training.examples import Example, make_examples
from ds_latent.training.microbatches import cut_microbatches
from ds_latent.training.objective import Outcome
from ds_latent.training.run import Run


class Sft:
    headline = "loss"

    def __init__(self, run: Run) -> None:
        self.run = run
        config, heads = run.config.sft, run.reasoner.blueprint.settings.heads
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
        blueprint = run.reasoner.blueprint
        with watch.phase("data"):
            examples = make_examples(problems, blueprint, run.config.run.seed, step)
            paths = [example.path for example in examples]
            loads = [example.load(blueprint.settings.per_thought) for example in examples]
            ranks = balance(loads, [place % world.size for place in range(len(loads))], world.size)
            budget = run.config.engine.token_budget
            batches = cut_microbatches(paths, loads, ranks, blueprint.grammar, world, budget)
        counts, terms = self._counts(paths), torch.zeros_like(self.weights)

        def loss(own: list[Example], filler: Path | None) -> Tensor:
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

    def _counts(self, paths: Sequence[Path]) -> Tensor:
        """What each term is a mean over, in the whole batch."""
        grammar = self.run.reasoner.blueprint.grammar
        tokens = sum(len(path.tokens) for path in paths)
        thoughts = sum(path.n_thoughts for path in paths)
        decisions = sum(path.n_decisions(grammar) for path in paths)
        counts = [tokens, thoughts, decisions, thoughts * grammar.per_thought]
        return self.weights.new_tensor(counts).clamp(min=1)

    def _sums(self, examples: list[Example], filler: Path | None) -> Tensor:
        reasoner, grammar = self.run.reasoner, self.run.reasoner.blueprint.grammar
        real = len(examples)
        if filler:
            examples = [*examples, Example(filler, [[0]] * filler.n_thoughts)]
        result = replay(reasoner.policy, grammar, [example.path for example in examples])
        is_real = result.latent_path < real
        text = -take(result.token_log_probs, result.token_path < real).sum()
        stop = -take(result.stop_log_probs, is_real[result.is_asked]).sum()
        kl = take(result.gaussian.kl_to_standard(), is_real & result.is_fed).sum()
        explained = torch.zeros_like(text)
        steps = [tokens for example in examples for tokens in example.explanations]
        if reasoner.explainer and steps:
            thoughts = take(result.latents, result.is_fed).unflatten(0, (-1, grammar.per_thought))
            log_probs = reasoner.explainer.log_probs(thoughts, steps)
            explained = -take(log_probs, is_real[result.is_asked & result.is_fed]).sum()
        return torch.stack([text, explained, stop, kl])

    def _starts_afresh(self, step: int) -> bool:
        run, when = self.run, self.run.config.sft.reset_optimizer
        clock = {"stage": run.start.plan.stage, "epoch": run.inputs.schedule.epoch}.get(when)
        return clock is not None and clock(step) != clock(step - 1)
