"""One RL step: roll out, explain, score, balance, update."""

from collections.abc import Sequence
from itertools import pairwise

from ds_latent.common.averages import mean
from ds_latent.common.balance import Load, balance, imbalance, total
from ds_latent.common.stopwatch import Stopwatch
from ds_latent.data.problems import Problem
from ds_latent.methods.grpo.diagnosis import Diagnosis
from ds_latent.methods.grpo.objective import action_weights, advantages
from ds_latent.methods.grpo.records import rollout_line, rollout_metrics
from ds_latent.methods.grpo.rollout import Rollout
from ds_latent.methods.grpo.update import MiniBatch, Updater
from ds_latent.model.decoding import Request
from ds_latent.model.noise import noise_key
from ds_latent.trainer.method import Outcome
from ds_latent.trainer.run import Run


class Rl:
    headline = "reward"

    def __init__(self, run: Run) -> None:
        assert run.inputs.scorer
        self.run, self.scorer, self.config = run, run.inputs.scorer, run.config.rl
        self.diagnosis = Diagnosis(self.scorer.parts, run.inputs.target)

    def step(self, step: int, problems: Sequence[Problem], lr: float, watch: Stopwatch) -> Outcome:
        world = self.run.world
        own = self.collect(step, problems, watch)
        with watch.phase("balance"):
            # Every rank sees every record and makes the same plan; tensors go only where needed.
            gathered = world.gather([rollout.without_tensors() for rollout in own])
            rollouts = sorted((r for found in gathered for r in found), key=lambda r: r.key)
            self._move(own, rollouts, batches := self._mini_batches(rollouts, len(problems)))
        metrics, norms = Updater(self.run, watch).update(batches, lr)
        metrics |= rollout_metrics(rollouts)
        return Outcome(
            metrics,
            norms,
            positions=total(self._loads(rollouts)),
            imbalance=mean(imbalance(b.loads, b.ranks, world.size) for b in batches),
            rollout_lines=[rollout_line(rollout) for rollout in rollouts],
            warnings=self.diagnosis.observe(rollouts, metrics),
        )

    def collect(self, step: int, problems: Sequence[Problem], watch: Stopwatch) -> list[Rollout]:
        """Sample and score this rank's groups."""
        run, world, size = self.run, self.run.world, self.config.group_size
        places = range(world.rank, len(problems), world.size)
        with watch.phase("generate"):
            prompts = run.reasoner.spec.prompts([problems[p].question for p in places])
            requests = [
                Request(
                    p, prompt, [noise_key(run.config.run.seed, step, p, s) for s in range(size)]
                )
                for p, prompt in zip(places, prompts, strict=True)
            ]
            generations = run.roll_out(requests, self.config.temperature)
        with watch.phase("explain"):
            run.explain(generations)
        with watch.phase("reward"):
            pairs = [
                (problems[generation.trajectory.group], generation) for generation in generations
            ]
            rewards = world.each(lambda: self.scorer(pairs))
        rollouts = []
        for start in range(0, len(pairs), size):
            group, scaled = rewards[start : start + size], self.config.scale_advantages
            scores = [reward.score for reward in group]
            whole = advantages(scores, scaled)
            parts = advantages(scores, scaled, [reward.from_thoughts for reward in group])
            rollouts += [
                Rollout(
                    step,
                    g.trajectory.group,
                    i,
                    problem,
                    g,
                    group[i],
                    whole[i],
                    parts[i],
                    world.rank,
                )
                for i, (problem, g) in enumerate(pairs[start : start + size])
            ]
        return rollouts

    def _mini_batches(self, rollouts: list[Rollout], groups: int) -> list[MiniBatch]:
        """Whole groups in batch order."""
        count, size = self.config.updates_per_step, self.config.group_size
        cuts = pairwise(n * groups // count * size for n in range(count + 1))
        return [self._mini_batch(rollouts[start:end]) for start, end in cuts]

    def _mini_batch(self, rollouts: list[Rollout]) -> MiniBatch:
        """A rollout that would get no gradient counts in the weights, and is then left out."""
        limits, average = self.run.reasoner.spec.limits, self.config.loss_average
        generations = [rollout.generation for rollout in rollouts]
        choices = [g.trajectory.n_decisions(limits) + len(g.tokens) for g in generations]
        token_weights = action_weights(choices, average)
        latent_weights = action_weights([g.n_latents for g in generations], average)
        rows = [row for row, rollout in enumerate(rollouts) if self._needs_pass(rollout)]
        useful = [rollouts[row] for row in rows]
        loads, ranks = self._loads(useful), [rollout.rollout_rank for rollout in useful]
        if self.config.balance:
            ranks = balance(loads, ranks, self.run.world.size)
        return MiniBatch(
            useful, loads, ranks, [(token_weights[r], latent_weights[r]) for r in rows]
        )

    def _needs_pass(self, rollout: Rollout) -> bool:
        has_part = self.config.latent_gradient == "mixed" and rollout.thought_advantage
        return bool(rollout.advantage or has_part or self.config.kl_weight)

    def _move(self, own: list[Rollout], rollouts: list[Rollout], batches: list[MiniBatch]) -> None:
        """Send each whole record to the rank that updates on it, where it replaces its summary."""
        world = self.run.world
        target = {r.key: rank for b in batches for r, rank in zip(b.rollouts, b.ranks, strict=True)}
        for rollout in (*own, *rollouts):
            rollout.update_rank = target.get(rollout.key)
        parcels = [[r for r in own if r.update_rank == rank] for rank in range(world.size)]
        arrived = {r.key: r for parcel in world.exchange(parcels) for r in parcel}
        for batch in batches:
            batch.rollouts[:] = [arrived.get(rollout.key, rollout) for rollout in batch.rollouts]

    def _loads(self, rollouts: Sequence[Rollout]) -> list[Load]:
        per_thought = self.run.reasoner.spec.settings.per_thought
        return [rollout.generation.trajectory.load(per_thought) for rollout in rollouts]
