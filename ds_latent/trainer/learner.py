"""The model of a run under DeepSpeed, on one rank: what a method trains and samples with."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_latent.common import progress
from ds_latent.common.balance import balance, imbalance, total
from ds_latent.common.environment import keeping_freed_memory, sparing_old_objects
from ds_latent.common.errors import UserError
from ds_latent.config.schema import Config, Precision
from ds_latent.distributed.memory import PROCESSOR_BUDGET, token_budget
from ds_latent.distributed.world import World
from ds_latent.distributed.zero import DTYPES, Engine
from ds_latent.model.decoding import Request
from ds_latent.model.generation import Generation
from ds_latent.model.io.names import EXPLAINER, POLICY
from ds_latent.model.kernels.llama import keep_modules
from ds_latent.model.noise import Purpose, noise_key
from ds_latent.model.parts import Part, changing_buffers
from ds_latent.model.policy import Policy
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.spec import ModelSpec
from ds_latent.runs.restore import METHOD
from ds_latent.trainer.build import recompute_layers, trained_networks
from ds_latent.trainer.method import Method, Outcome, Step
from ds_latent.trainer.microbatches import MicroBatch, cut_microbatches
from ds_latent.trainer.terms import Batch, Example, LossTerm, Means, micro_examples

_USUAL_ITERATIONS = 3
"""Of a user's loop that does not say."""


class Learner:
    """Every rank must call each method, in the same order."""

    def __init__(
        self,
        world: World,
        config: Config,
        precision: Precision,
        networks: tuple[LatentReasoner, Method, Policy | None],
    ) -> None:
        self.world, self.config, self.precision = world, config, precision
        self.reasoner, self.method, self.reference = networks
        """`reference` is the starting policy, if the method needs it."""
        self.reasoner.token_budget = config.engine.decode_token_budget
        if config.engine.gradient_checkpointing:
            recompute_layers(self.reasoner)
        if (
            config.engine.gradient_checkpointing
            or config.engine.zero_stage == 3
            or config.model.lora_rank
        ):
            for network in filter(
                None, (self.reasoner.policy, self.reasoner.explainer, self.reference)
            ):
                keep_modules(network.lm)
        policies = filter(None, (self.reasoner.policy, self.reference))
        self._parts = nn.ModuleList([self.method, *(part for p in policies for part in p.parts)])
        # The engine casts only parameters, since an LM's buffers must stay as they are.
        for buffer in filter(Tensor.is_floating_point, self._parts.buffers()):
            buffer.data = buffer.data.to(DTYPES[precision])
        with ExitStack() as self._open:
            self._start_engines()
            self._open.enter_context(sparing_old_objects())
            self._open = self._open.pop_all()
        self.token_budget = config.engine.token_budget or self._fitting_budget()
        self.reasoner.eval()
        self.method.eval()

    @property
    def spec(self) -> ModelSpec:
        """At the present stage."""
        return self.reasoner.spec

    def roll_out(self, requests: Sequence[Request], temperature: float | None) -> list[Generation]:
        """Each rank brings its own requests, or none."""
        return self.engine.infer(lambda ranks: self.reasoner.roll_out(requests, temperature, ranks))

    def explain(self, generations: Sequence[Generation]) -> None:
        """Does nothing if the method needs no explainer."""
        if self.explainer_engine:
            self.explainer_engine.infer(lambda ranks: self.reasoner.explain(generations, ranks))

    def generate(self, questions: Any, explain: bool = True, **options: Any) -> list[Generation]:
        """`LatentReasoner.generate`, with the same arguments on all ranks."""
        if self.engine.stage == 3:
            self.world.require_all("at ZeRO stage 3, all ranks must call `generate` together")
        said = self.engine.infer(lambda _: self.reasoner.generate(questions, False, **options))
        if explain:
            self.explain(said)
        return said

    def minimise(
        self,
        step: Step,
        examples: Sequence[Example],
        terms: Mapping[str, LossTerm | None],
        dropout: bool = False,
    ) -> Outcome:
        """One update on the weighted sum of these terms' means, and of the user's.

        Every rank passes all `examples`. They are balanced over the ranks, cut into micro-batches,
        and run through the latent loop with gradients.
        """
        world, limits, budget = self.world, self.spec.limits, self.token_budget
        self._check(terms)
        with step.watch.phase("data"):
            trajectories, loads = [e.trajectory for e in examples], [e.load() for e in examples]
            ranks = balance(loads, [row % world.size for row in range(len(loads))], world.size)
            micros = cut_microbatches(trajectories, loads, ranks, limits, world, budget)
            means = Means({**terms, **self.user_terms}, examples, world)

        def loss(micro: MicroBatch) -> Tensor:
            own = micro_examples(examples, micro)
            result = self.method.replay(self, own, step)
            return means.loss(Batch(own, result, self.reasoner, step.number), len(micro.rows))

        with step.watch.phase("update"):
            if dropout:
                torch.manual_seed(
                    noise_key(self.config.run.seed, step.number, world.rank, Purpose.DROPOUT)
                )
                self.engine.module.train()
            for number, micro in enumerate(micros, 1):
                progress.detail(f"micro-batch {number} of {len(micros)}")
                self.engine.backward(partial(loss, micro))
            if dropout:
                self.engine.module.eval()
        with step.watch.phase("optimizer"):
            norms = [self.engine.step(step.lr)] if examples else []
        spread = imbalance(loads, ranks, world.size)
        return Outcome(means.metrics(), norms, total(loads), spread, ranks)

    @property
    def user_terms(self) -> dict[str, Any]:
        return dict(self.method.losses.items())

    def share_buffers(self) -> None:
        """Give every rank rank 0's, as DDP does, since a checkpoint keeps only those."""
        for buffer in changing_buffers(self._parts):
            self.world.broadcast(buffer)

    def _check(self, terms: Mapping[str, LossTerm | None]) -> None:
        if clash := terms.keys() & self.method.losses.keys():
            raise UserError(f"parts.losses: the method has a term named {min(clash)} already")
        for name, term in terms.items():
            has_weights = term and (term.state_dict() or type(term).build is not Part.build)
            if has_weights and not any(term is known for known in self.method.modules()):
                raise UserError(
                    f"the term {name} has weights that the run does not know. Make it once, in the "
                    f"method's `build`: self.term = {type(term).__name__}().built(width)"
                )

    def close(self) -> None:
        self._open.close()

    def _fitting_budget(self) -> int:
        world, lm = self.world, self.reasoner.policy.lm
        if world.device.type == "cpu":
            return PROCESSOR_BUDGET
        networks = [self.reasoner, self.method, *filter(None, [self.reference])]
        loop = self.reasoner.policy.loop
        passes = self.method.replays * (
            1 + getattr(loop, "iterations", _USUAL_ITERATIONS) if loop else 1
        )
        return token_budget(world.memory, world.size, self.config.engine, networks, lm, passes)

    def _start_engines(self) -> None:
        reasoner, method = self.reasoner, self.method
        # At stage 3 it would cost memory and save no time.
        if self.world.device.type == "cpu" and self.config.engine.zero_stage < 3:
            self._open.enter_context(keeping_freed_memory())
        trained = trained_networks(reasoner, method) | (
            {METHOD: method} if method.state_dict() else {}
        )
        self.engine = self._start(trained, trainable=True)
        self.explainer_engine: Engine | None = None
        if not (method.needs_explainer or method.needs_thoughts or method.wants_explainer):
            reasoner.explainer = None
        elif method.trains_explainer:
            self.explainer_engine = self.engine
        elif reasoner.explainer:
            self.explainer_engine = self._start({EXPLAINER: reasoner.explainer})
        self.reference_engine = self._start({POLICY: self.reference}) if self.reference else None

    def _start(self, networks: Mapping[str, nn.Module], trainable: bool = False) -> Engine:
        engine = Engine(networks, self.world, self.config, self.precision, trainable)
        return self._open.enter_context(closing(engine))
