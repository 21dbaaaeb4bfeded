"""Run known trajectories again, with gradients. SFT and every RL estimator go through here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ds_latent.model.kernels.indices import integers, pack, send, spans, take
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, tree_numbers, trunks
from ds_latent.model.noise import latent_noise
from ds_latent.model.parts import Distribution
from ds_latent.model.policy import Policy, pick, token_log_probs
from ds_latent.model.settings import RolloutLimits
from ds_latent.model.thinking import Thinking
from ds_latent.model.trajectory import Trajectory


@dataclass(frozen=True)
class Replay:
    """The latents, stop decisions and tokens of all trajectories, end to end with no padding.

    An owner is the number of a trajectory. Owners and masks are on the host.
    """

    distribution: Any
    """The `Distribution` that each drawn latent came from."""
    latents: Tensor
    """[drawn, width], in fp32."""
    latent_owner: Tensor
    """[drawn]"""
    is_fed: Tensor
    """[drawn]: False for a latent that triggered a stop and was dropped."""
    is_asked: Tensor
    """[drawn]: True for a latent that the stop rule judged."""
    stop_log_probs: Tensor
    """[decisions]: of the decision that the trajectory took."""
    token_owner: Tensor
    """[tokens]"""
    token_log_probs: Tensor
    """[tokens]"""
    hidden: Tensor
    """[tokens, width]: the last hidden state that each token is predicted from."""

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
    teacher: Distribution | None = None,
) -> Replay:
    """Given `latents`, [drawn, width], are fixed inputs, and one pass does. Otherwise the latent
    loop runs with each trajectory's own noise, and gradients flow through it.

    With a `teacher`, draws from that are fed in one pass, and the result's latents are the model's
    own draws after them.
    """
    batch = _Batch(policy, limits, trajectories)
    if teacher:
        noise = batch.noise(torch.arange(len(batch.slot)))
        latents = teacher.sample(noise)
    elif latents is None and policy.loop and limits.max_latents:
        latents = batch.run_own_loop(limits.max_latents)
    if latents is None:
        distribution, latents, text_hidden = batch.run_loop()
    else:
        sources, text_hidden = batch.run_once(take(latents, batch.is_fed))
        distribution = policy.next_latent(sources)
        latents = distribution.sample(noise) if teacher else latents
    is_asked = batch.slot % limits.per_thought == 0
    decisions, thought = (
        (~batch.is_fed[is_asked]).long(),
        batch.slot[is_asked] // limits.per_thought,
    )
    stop_log_probs = policy.stop_log_probs(take(latents, is_asked), thought, temperature)
    return Replay(
        distribution=distribution,
        latents=latents,
        latent_owner=batch.latent_owner,
        is_fed=batch.is_fed,
        is_asked=is_asked,
        stop_log_probs=pick(stop_log_probs, decisions),
        token_owner=batch.text_places.branch,
        token_log_probs=pick(token_log_probs(policy.lm, text_hidden, temperature), batch.targets),
        hidden=text_hidden,
    )


def text_log_probs(
    policy: Policy, limits: RolloutLimits, trajectories: Sequence[Trajectory], fed: Tensor
) -> Tensor:
    """[tokens], with `fed`, [latents, width], as the trajectories' thoughts."""
    batch = _Batch(policy, limits, trajectories)
    return pick(token_log_probs(policy.lm, batch.run_once(fed)[1]), batch.targets)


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

        self.prompts = list(prompts.values())
        self.prompt_ids, prompt_lengths = pack(self.prompts)
        self.prompt_places = trunks(prompt_lengths)
        self.prompt_length = prompt_lengths[self.tree]
        self.prompt_end = (prompt_lengths.cumsum(0) - 1)[self.tree]

        n_latents = [trajectory.n_thoughts * limits.per_thought for trajectory in trajectories]
        self.depth, self.n_latents = max(n_latents, default=0), integers(n_latents)
        self.latent_owner, self.slot = spans(integers(t.n_drawn(limits) for t in trajectories))
        self.is_fed = self.slot < self.n_latents[self.latent_owner]

        self.targets, lengths = pack([trajectory.tokens for trajectory in trajectories])
        self.text_ids, _ = pack([[limits.end_latent, *p.tokens][:-1] for p in trajectories])
        trajectory, offset = spans(lengths)
        self.text_places = self._after_prompt(trajectory, self.n_latents[trajectory] + offset)

    def noise(self, drawn: Tensor) -> Tensor:
        """[drawn, width], for the drawn latents of these numbers."""
        keys, slots = self.keys[self.latent_owner[drawn]], self.slot[drawn]
        keys, slots = send(torch.stack([keys, slots]), self.policy.lm.device)
        return latent_noise(keys, slots, self.policy.width)

    def run_own_loop(self, slots: int) -> Tensor:
        """The drawn latents, as the policy's `Loop` part computes them."""
        every = Thinking(self.policy, self.prompts, self.tree, self.keys, slots).run()
        return take(every.flatten(0, 1), self.latent_owner * slots + self.slot)

    def run_once(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """From the fed latents: the hidden states that draw each latent, and those of the texts."""
        n_prompt, n_text = len(self.prompt_ids), len(self.text_ids)
        embedded = self.policy.embed(torch.cat([self.prompt_ids, self.text_ids]))
        fed = self._after_prompt(self.latent_owner[self.is_fed], self.slot[self.is_fed])
        hidden = self.cache.extend(
            torch.cat([embedded, latents.to(embedded.dtype)]),
            Places.join(self.prompt_places, self.text_places, fed),
        )
        # A first latent comes from its prompt's end, and the others from the latent before.
        previous = n_prompt + n_text + self.is_fed.cumsum(0) - self.is_fed.long() - 1
        source = torch.where(self.slot == 0, self.prompt_end[self.latent_owner], previous)
        return take(hidden, source), hidden[n_prompt : n_prompt + n_text]

    def run_loop(self) -> tuple[Any, Tensor, Tensor]:
        """Latent by latent: their distribution, the latents, and the texts' hidden states."""
        policy = self.policy
        embedded = policy.embed(torch.cat([self.prompt_ids, self.text_ids]))
        prompt, text = embedded.split([len(self.prompt_ids), len(self.text_ids)])
        hidden = self.cache.extend(prompt, self.prompt_places)

        # Time order: all trajectories' first latents, then all their second ones, and so on.
        by_time = self.slot.argsort(stable=True)
        sizes = torch.bincount(self.slot, minlength=self.depth + 1).tolist()
        owner, is_fed = self.latent_owner[by_time], self.is_fed[by_time]
        noise = self.noise(by_time)
        by_slot = list(zip(*(part.split(sizes) for part in (owner, is_fed, noise)), strict=True))
        distributions, drawn = [], []

        def draw(slot: int, hidden: Tensor) -> tuple[Tensor, Places]:
            """Draw this slot's latents, and return those that are fed, with their places.

            The first rows of `hidden` are the trajectories that fed a latent in the slot before.
            Past the thought limit there is no slot, and nothing is drawn.
            """
            owners, feeds, draws = by_slot[slot]
            distributions.append(policy.next_latent(hidden[: len(owners)]))
            drawn.append(distributions[-1].sample(draws))
            return take(drawn[-1], feeds).to(text.dtype), self._after_prompt(owners[feeds], slot)

        fed, places = draw(0, take(hidden, self.prompt_end[owner[: sizes[0]]]))
        for slot in range(1, self.depth):
            fed, places = draw(slot, self.cache.extend(fed, places))
        # The texts wait for no later latent, so they share the last ones' pass.
        hidden = self.cache.extend(torch.cat([fed, text]), Places.join(places, self.text_places))
        if self.depth:
            draw(self.depth, hidden)
        by_owner = by_time.argsort()
        columns = (*zip(*distributions, strict=True), drawn)
        *fields, latents = (take(torch.cat([*column]), by_owner) for column in columns)
        return type(distributions[0])(*fields), latents, hidden[len(fed) :]

    def _after_prompt(self, owner: Tensor, offset: Tensor | int) -> Places:
        return Places(self.tree[owner], owner, self.prompt_length[owner] + offset)
