"""Run known trajectories again, with gradients. SFT and every RL estimator go through here."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ds_latent.model.kernels.indices import integers, pack, send, spans, take
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, tree_numbers, trunks
from ds_latent.model.noise import latent_noise
from ds_latent.model.policy import Gaussian, Policy, pick, token_log_probs
from ds_latent.model.settings import RolloutLimits
from ds_latent.model.trajectory import Trajectory


@dataclass(frozen=True)
class Replay:
    """Each trajectory's latents, stop decisions and tokens, end to end in trajectory order: no padding.

    The trajectory numbers and the masks are on the host.
    """

    gaussian: Gaussian
    latents: Tensor
    latent_owner: Tensor
    is_fed: Tensor
    """False for a latent that triggered a stop and was dropped."""
    is_asked: Tensor
    """True for a latent that the stop head judged; one for each stop log-probability."""
    stop_log_probs: Tensor
    token_owner: Tensor
    token_log_probs: Tensor

    @property
    def choice_owner(self) -> Tensor:
        """For the stop decisions, then for the tokens."""
        return torch.cat([self.latent_owner[self.is_asked], self.token_owner])


def replay(
    policy: Policy,
    limits: RolloutLimits,
    trajectories: Sequence[Trajectory],
    latents: Tensor | None = None,
    temperature: float = 1.0,
) -> Replay:
    """Given latents are fixed inputs, and one pass does. Otherwise the latent loop runs with each
    trajectory's own noise, and gradients flow through it."""
    batch = _Batch(policy, limits, trajectories)
    if latents is None:
        gaussian, latents, text_hidden = batch.run_loop()
    else:
        gaussian, text_hidden = batch.run_once(latents)
    is_asked = batch.slot % limits.per_thought == 0
    decisions = (~batch.is_fed[is_asked]).long()
    return Replay(
        gaussian=gaussian,
        latents=latents,
        latent_owner=batch.latent_owner,
        is_fed=batch.is_fed,
        is_asked=is_asked,
        stop_log_probs=pick(policy.stop_log_probs(take(latents, is_asked), temperature), decisions),
        token_owner=batch.text_places.branch,
        token_log_probs=pick(token_log_probs(policy.lm, text_hidden, temperature), batch.targets),
    )


class _Batch:
    def __init__(
        self, policy: Policy, limits: RolloutLimits, trajectories: Sequence[Trajectory]
    ) -> None:
        self.policy = policy
        trees = tree_numbers(trajectory.group for trajectory in trajectories)
        prompts = {
            tree: trajectory.prompt for tree, trajectory in zip(trees, trajectories, strict=True)
        }
        self.cache = TreeKVCache(policy.lm, len(prompts))
        self.tree = integers(trees)
        self.keys = integers(trajectory.noise_key for trajectory in trajectories)

        self.prompt_ids, prompt_lengths = pack(list(prompts.values()))
        self.prompt_places = trunks(prompt_lengths)
        self.prompt_length = prompt_lengths[self.tree]
        self.prompt_end = (prompt_lengths.cumsum(0) - 1)[self.tree]

        n_latents = [trajectory.n_thoughts * limits.per_thought for trajectory in trajectories]
        self.depth, self.n_latents = max(n_latents), integers(n_latents)
        self.latent_owner, self.slot = spans((self.n_latents + 1).clamp(max=limits.max_latents))
        self.is_fed = self.slot < self.n_latents[self.latent_owner]

        self.targets, lengths = pack([trajectory.tokens for trajectory in trajectories])
        self.text_ids, _ = pack([[limits.end_latent, *p.tokens[:-1]] for p in trajectories])
        trajectory, offset = spans(lengths)
        self.text_places = self._after_prompt(trajectory, self.n_latents[trajectory] + offset)

    def run_once(self, latents: Tensor) -> tuple[Gaussian, Tensor]:
        n_prompt, n_text = len(self.prompt_ids), len(self.text_ids)
        embedded = self.policy.embed(torch.cat([self.prompt_ids, self.text_ids]))
        fed = self._after_prompt(self.latent_owner[self.is_fed], self.slot[self.is_fed])
        hidden = self.cache.extend(
            torch.cat([embedded, take(latents, self.is_fed).to(embedded.dtype)]),
            Places.join(self.prompt_places, self.text_places, fed),
        )
        # A trajectory's first latent comes from its prompt's end; the others from the latent before.
        previous = n_prompt + n_text + self.is_fed.cumsum(0) - self.is_fed.long() - 1
        source = torch.where(self.slot == 0, self.prompt_end[self.latent_owner], previous)
        gaussian = self.policy.next_latent(take(hidden, source))
        return gaussian, hidden[n_prompt : n_prompt + n_text]

    def run_loop(self) -> tuple[Gaussian, Tensor, Tensor]:
        policy = self.policy
        embedded = policy.embed(torch.cat([self.prompt_ids, self.text_ids]))
        prompt, text = embedded.split([len(self.prompt_ids), len(self.text_ids)])
        hidden = self.cache.extend(prompt, self.prompt_places)

        # Time order: all trajectories' first latents, then all their second ones, and so on.
        by_time = self.slot.argsort(stable=True)
        sizes = torch.bincount(self.slot, minlength=self.depth + 1).tolist()
        trajectory, is_fed = self.latent_owner[by_time], self.is_fed[by_time]
        keys, slots = send(torch.stack([self.keys[trajectory], self.slot[by_time]]), hidden.device)
        noise = latent_noise(keys, slots, policy.width)
        by_slot = list(
            zip(*(part.split(sizes) for part in (trajectory, is_fed, noise)), strict=True)
        )
        drawn = []

        def draw(slot: int, hidden: Tensor) -> tuple[Tensor, Places]:
            """At the cap no trajectory draws a latent; otherwise every trajectory that was fed one does."""
            trajectories, feeds, draws = by_slot[slot]
            gaussian = policy.next_latent(hidden[: len(trajectories)])
            latents = gaussian.sample(draws)
            drawn.append(torch.stack([*gaussian, latents], 1))
            return take(latents, feeds).to(text.dtype), self._after_prompt(
                trajectories[feeds], slot
            )

        fed, places = draw(0, take(hidden, self.prompt_end[trajectory[: sizes[0]]]))
        for slot in range(1, self.depth):
            fed, places = draw(slot, self.cache.extend(fed, places))
        # The texts wait for no later latent, so they share the last ones' pass.
        hidden = self.cache.extend(torch.cat([fed, text]), Places.join(places, self.text_places))
        if self.depth:
            draw(self.depth, hidden)
        mean, log_variance, latents = take(torch.cat(drawn), by_time.argsort()).unbind(1)
        return Gaussian(mean, log_variance), latents, hidden[len(fed) :]

    def _after_prompt(self, trajectory: Tensor, offset: Tensor | int) -> Places:
        return Places(self.tree[trajectory], trajectory, self.prompt_length[trajectory] + offset)
