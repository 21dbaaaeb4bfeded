"""LatentReasoner: a policy and its explainer, from questions to answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from ds_latent.common import progress
from ds_latent.common.errors import UserError
from ds_latent.data.outputs import text_after_thoughts
from ds_latent.model.decoding import AnyRank, Request, decode
from ds_latent.model.explainer import Explainer
from ds_latent.model.generation import Generation
from ds_latent.model.io import folder as model_folder
from ds_latent.model.io.names import EXPLAINER, POLICY
from ds_latent.model.io.weights import distinct_weights
from ds_latent.model.kernels.indices import integers, run_sums
from ds_latent.model.policy import Policy
from ds_latent.model.replay import text_log_probs
from ds_latent.model.requests import Latents, make_requests
from ds_latent.model.spec import ModelSpec

# On a processor, a batch of more trees, with more multiplications in a square product, only
# pushes the prompts' activations out of its caches.
_CPU_TREES, _CPU_PRODUCT = 64, 2**24


class LatentReasoner(nn.Module):
    def __init__(self, spec: ModelSpec, policy: Policy, explainer: Explainer | None) -> None:
        super().__init__()
        self.spec, self.policy, self.explainer = spec, policy, explainer
        self.token_budget = 32768
        """How many positions the cache may reach; longer lists are decoded in parts."""
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        folder: str | PathLike[str],
        device: str | torch.device | None = None,
        parts: Iterable[Any] = (),
    ) -> Self:
        """Load a model folder or a hub name in fp32, by default onto a GPU if there is one.

        `parts` are your own latent, stop rule or loop, if it was trained with any: objects,
        classes, or `file.py:Name`.
        """
        with progress.working(f"Loading {folder}", routine=True), torch.random.fork_rng([]):
            folder = model_folder.fetch(Path(folder))
            spec = model_folder.read_spec(folder).with_recorded_parts(folder, parts)
            policy = model_folder.read_policy(folder, spec)
            explainer = (
                model_folder.read_explainer(folder, policy.width) if spec.explainer else None
            )
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        return cls(spec, policy, explainer).to(device)

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        with model_folder.writing_model_folder(Path(folder), self.spec.settings) as draft:
            self.spec.write(draft)
            for name, network in ((POLICY, self.policy), (EXPLAINER, self.explainer)):
                if network:
                    model_folder.write_weights(draft / name, distinct_weights(network))

    def generate(
        self,
        questions: str | Sequence[str],
        explain: bool = True,
        temperature: float | None = None,
        seed: int = 0,
        samples: int = 1,
        max_thoughts: int | None = None,
        latents: Latents | None = None,
    ) -> list[Generation]:
        """`samples` generations for each question. Without a temperature, nothing is sampled.

        `max_thoughts` replaces the model's own thought limit. `latents`, for each question
        [thoughts, latents in a thought, width], are fed in place of the model's own thinking.
        """
        if temperature is not None and not temperature > 0:
            raise UserError(f"the temperature should be above 0, not {temperature}")
        spec, requests = make_requests(
            self.spec, self.policy.width, questions, seed, samples, max_thoughts, latents
        )
        with progress.working("Answering", len(requests) * samples) as task:
            generations = self.roll_out(requests, temperature, spec=spec, task=task)
        if explain and self.explainer:
            thoughts = sum(generation.n_thoughts for generation in generations)
            with progress.working("Explaining thoughts", thoughts) as task:
                self.explain(generations, task=task)
        return generations

    @torch.no_grad()
    def log_likelihood(
        self,
        questions: str | Sequence[str],
        answers: str | Sequence[str],
        max_thoughts: int | None = None,
        latents: Latents | None = None,
    ) -> list[float]:
        """For each question: the log-probability of writing `### answer` and ending, after the
        thoughts that `generate` has with the same arguments."""
        answers = [answers] if isinstance(answers, str | int | float) else list(answers)
        spec, requests = make_requests(
            self.spec, self.policy.width, questions, 0, 1, max_thoughts, latents
        )
        if len(answers) != len(requests):
            raise UserError(f"there are {len(requests)} questions and {len(answers)} answers")
        texts = spec.policy.encode_targets([text_after_thoughts((), a) for a in answers])
        thinker = replace(spec, settings=replace(spec.settings, max_answer_tokens=1))
        generations = self.roll_out(requests, None, spec=thinker)
        for generation, tokens in zip(generations, texts, strict=True):
            generation.trajectory = replace(generation.trajectory, tokens=tokens)
        sizes = [len(g.trajectory.prompt) + g.n_latents + len(g.tokens) for g in generations]
        spec.check_fit([f"answer {number}" for number in range(1, len(sizes) + 1)], sizes)
        totals: dict[int, float] = {}
        for rows in _batches(sizes, self.token_budget):
            part = [generations[row] for row in rows]
            fed = torch.cat([g.latents for g in part]).flatten(0, 1).to(self.policy.lm.device)
            trajectories = [g.trajectory for g in part]
            scored = text_log_probs(self.policy, spec.limits, trajectories, fed)
            sums = run_sums(scored, integers(len(g.tokens) for g in part))
            totals |= zip(rows, sums.tolist(), strict=True)
        return [totals[row] for row in range(len(sizes))]

    def roll_out(
        self,
        requests: Sequence[Request],
        temperature: float | None,
        any_rank: AnyRank = bool,
        spec: ModelSpec | None = None,
        task: progress.Task | None = None,
    ) -> list[Generation]:
        """A generation for each noise key of each request. `spec` gives other limits than ours."""
        spec = spec or self.spec
        read = spec.policy.decode
        trees = [tree for request in requests for tree in request.trees()]
        sizes = [len(t.prompt) + len(t.noise_keys) * spec.rollout_length for t in trees]
        per_thought, spells = spec.settings.per_thought, spec.spells_thoughts
        found: list[list[Generation]] = [[] for _ in trees]
        is_cpu = self.policy.lm.device.type == "cpu"
        most = max(_CPU_TREES, _CPU_PRODUCT // self.policy.width**2) if is_cpu else None
        for rows in _batches(sizes, self.token_budget, any_rank, most):
            part = [trees[row] for row in rows]
            owners = [row for row in rows for _ in trees[row].noise_keys]
            decoded = decode(self.policy, spec.limits, part, temperature, any_rank, spells)
            for row, (trajectory, trace, noise, spelt) in zip(owners, decoded, strict=True):
                generation = Generation(
                    output=read(trajectory.tokens),
                    truncated=not spec.policy.is_finished(trajectory.tokens),
                    n_latents=trajectory.n_thoughts * per_thought,
                    trajectory=trajectory,
                    trace=trace,
                    latent_noise=noise,
                    thoughts=None if spelt is None else [read(tokens).strip() for tokens in spelt],
                    per_thought=per_thought,
                )
                found[row].append(generation)
            if task:
                task.done += len(decoded)
        return list(chain.from_iterable(found))

    def explain(
        self,
        generations: Sequence[Generation],
        any_rank: AnyRank = bool,
        task: progress.Task | None = None,
    ) -> None:
        """Decode the generations' thoughts into them."""
        text, settings = self.spec.explainer, self.spec.settings
        if not (self.explainer and text):
            raise UserError("this model has no explainer")
        per_thought, limit = settings.per_thought, settings.max_explanation_tokens
        fed = [g.trace.latents[: g.n_latents] for g in generations if g.trace]
        latents = np.concatenate([np.empty((0, self.policy.width), np.float32), *fed])
        thoughts = torch.from_numpy(latents).unflatten(0, (-1, per_thought))
        explanations = []
        for rows in _batches([per_thought + limit] * len(thoughts), self.token_budget, any_rank):
            on_device = thoughts[integers(rows)].to(self.explainer.lm.device)
            explanations += self.explainer.explain(on_device, text.eos, limit, any_rank)
            if task:
                task.done = len(explanations)
        explained = iter(explanations)
        for generation in generations:
            own = [next(explained) for _ in range(generation.n_thoughts)]
            generation.thoughts = [text.decode(tokens).strip() for tokens, _ in own]
            generation.truncated_thoughts = sum(not text.is_finished(tokens) for tokens, _ in own)
            generation.explain_logprob = sum(p for _, p in own) / len(own) if own else None


def _batches(
    sizes: Sequence[int], budget: int, any_rank: AnyRank = bool, most: int | None = None
) -> Iterator[list[int]]:
    """Rows of like size, since a cache is as long as its longest tree. They stay within the budget.

    Empty batches follow for as long as another rank has more.
    """
    start, order = 0, sorted(range(len(sizes)), key=lambda row: -sizes[row])
    while any_rank(start < len(order)):
        length = max(1, budget // sizes[order[start]]) if start < len(order) else 0
        yield sorted(rows := order[start : start + length][:most])
        start += len(rows)
