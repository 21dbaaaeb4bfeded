"""LatentReasoner: a policy and its explainer, from questions to answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
from torch import nn

from ds_latent.common.errors import UserError
from ds_latent.model.decoding import AnyRank, Request, decode
from ds_latent.model.explainer import Explainer
from ds_latent.model.io import folder as model_folder
from ds_latent.model.io.weights import distinct_weights
from ds_latent.model.noise import noise_key
from ds_latent.model.policy import Policy
from ds_latent.model.spec import EXPLAINER, POLICY, ModelSpec
from ds_latent.model.trajectory import Trace, Trajectory
from ds_latent.rewards.answers import extract_answer

Rows = TypeVar("Rows", Sequence[Request], torch.Tensor)


@dataclass
class Generation:
    output: str
    """All the text that the model wrote after its thoughts."""
    truncated: bool
    """The output reached prompt.max_answer_tokens before it ended."""
    n_latents: int
    trajectory: Trajectory = field(repr=False)
    trace: Trace | None = field(repr=False, compare=False)
    latent_noise: float | None = None
    """The mean standard deviation that the latent head gave its latents."""
    thoughts: list[str] | None = None
    """Each thought as the explainer reads it; None where they were not decoded."""
    truncated_thoughts: int = 0
    explain_logprob: float | None = None
    """The explainer's summed log-probability of what it wrote, averaged over the thoughts."""

    @property
    def answer(self) -> str | None:
        """The text after `###`; None unless the output holds exactly one."""
        return extract_answer(self.output)

    @property
    def n_thoughts(self) -> int:
        return self.trajectory.n_thoughts

    @property
    def tokens(self) -> list[int]:
        return self.trajectory.tokens


class LatentReasoner(nn.Module):
    def __init__(self, spec: ModelSpec, policy: Policy, explainer: Explainer | None) -> None:
        super().__init__()
        self.spec, self.policy, self.explainer = spec, policy, explainer
        self.token_budget = 32768
        """How many positions the cache may reach; longer lists are decoded in parts."""
        self.eval()

    @classmethod
    def from_pretrained(
        cls, folder: str | PathLike[str], device: str | torch.device | None = None
    ) -> Self:
        """Load a model folder or a hub name in fp32, by default onto a GPU if there is one."""
        folder = model_folder.fetch(Path(folder))
        spec = model_folder.read_spec(folder)
        policy = model_folder.read_policy(folder, spec.settings.heads)
        explainer = model_folder.read_explainer(folder, policy.width) if spec.explainer else None
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        return cls(spec, policy, explainer).to(device)

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        with model_folder.writing_model_folder(Path(folder), self.spec.settings) as draft:
            self.spec.write(draft)
            for name, part in ((POLICY, self.policy), (EXPLAINER, self.explainer)):
                if part:
                    model_folder.write_weights(draft / name, distinct_weights(part))

    def generate(
        self,
        questions: str | Sequence[str],
        explain: bool = True,
        temperature: float | None = None,
        seed: int = 0,
        samples: int = 1,
    ) -> list[Generation]:
        """`samples` generations for each question. Without a temperature, nothing is sampled."""
        questions = [questions] if isinstance(questions, str) else questions
        names = [f"question {number}" for number in range(1, len(questions) + 1)]
        for name, question in zip(names, questions, strict=True):
            if not question.strip():
                raise UserError(f"{name} is empty")
        if temperature is not None and not temperature > 0:
            raise UserError(f"the temperature should be above 0, not {temperature}")
        prompts = self.spec.prompts([question.strip() for question in questions])
        self.spec.check_fit(names, [len(p) + self.spec.rollout_length for p in prompts])
        requests = [
            Request(place, prompt, [noise_key(seed, 0, place, n) for n in range(samples)])
            for place, prompt in enumerate(prompts)
        ]
        generations = self.roll_out(requests, temperature)
        if explain and self.explainer:
            self.explain(generations)
        return generations

    def roll_out(
        self, requests: Sequence[Request], temperature: float | None, any_rank: AnyRank = bool
    ) -> list[Generation]:
        lm_spec, limits = self.spec.policy, self.spec.limits
        trees = [tree for request in requests for tree in request.trees()]
        sizes = [len(t.prompt) + len(t.noise_keys) * self.spec.rollout_length for t in trees]
        return [
            Generation(
                output=lm_spec.decode(trajectory.tokens),
                truncated=not lm_spec.is_finished(trajectory.tokens),
                n_latents=trajectory.n_thoughts * limits.per_thought,
                trajectory=trajectory,
                trace=trace,
                latent_noise=noise,
            )
            for part in _parts(trees, max(sizes, default=1), self.token_budget, any_rank)
            for trajectory, trace, noise in decode(self.policy, limits, part, temperature, any_rank)
        ]

    def explain(self, generations: Sequence[Generation], any_rank: AnyRank = bool) -> None:
        """Decode the generations' thoughts into them."""
        lm_spec, settings = self.spec.explainer, self.spec.settings
        assert self.explainer and lm_spec
        per_thought, limit = settings.per_thought, settings.max_explanation_tokens
        fed = [g.trace.latents[: g.n_latents] for g in generations if g.trace]
        latents = np.concatenate([np.empty((0, self.policy.width), np.float32), *fed])
        thoughts = torch.from_numpy(latents).unflatten(0, (-1, per_thought))
        explained = iter(
            [
                explanation
                for part in _parts(thoughts, per_thought + limit, self.token_budget, any_rank)
                for explanation in self.explainer.explain(
                    part.to(self.explainer.lm.device), lm_spec.eos, limit, any_rank
                )
            ]
        )
        for generation in generations:
            own = [next(explained) for _ in range(generation.n_thoughts)]
            generation.thoughts = [lm_spec.decode(tokens).strip() for tokens, _ in own]
            generation.truncated_thoughts = sum(
                not lm_spec.is_finished(tokens) for tokens, _ in own
            )
            generation.explain_logprob = sum(p for _, p in own) / len(own) if own else None


def _parts(items: Rows, item_size: int, budget: int, any_rank: AnyRank) -> Iterator[Rows]:
    """Slices within the budget, then empty ones for as long as another rank has more."""
    start, length = 0, max(1, budget // item_size)
    while any_rank(start < len(items)):
        yield items[start : start + length]
        start += length
