"""Run known trajectories again, with gradients. SFT and every RL estimator go through here."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_latent.model.kernels.indices import integers, pack, send, spans, take
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, tree_numbers, trunks
from ds_latent.model.noise import latent_noise
from ds_latent.model.parts import Distribution
from ds_latent.model.policy import Policy, pick, target_log_probs
from ds_latent.model.settings import RolloutLimits
from ds_latent.model.thinking import Prompted, Thinking
from ds_latent.model.trajectory import Trajectory


class Forcing(NamedTuple):
    """Latents to feed in one pass, as teacher forcing feeds gold tokens."""

    codes: Distribution
    """With a row for each drawn latent."""
    redraws: bool
    """The replay's latents are the model's own draws after them, and not the codes."""


class Aside(NamedTuple):
    """Of the texts that follow the prompts with no thoughts, as in `Replay`."""

    token_log_probs: Tensor
    layers: list[Tensor]


@dataclass(frozen=True)
class Replay:
    """The latents, stop decisions and tokens of all trajectories, end to end with no padding.

    An owner is the number of a trajectory. Owners and masks are on the host.
    """

    distribution: Any
    """The `Distribution` that each drawn latent came from."""
    latents: Tensor
    """[drawn, width], in fp32."""
    sources: Tensor
    """[drawn, width]: the last hidden state before each."""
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
    layers: list[Tensor]
    """Each [tokens, width]: the hidden states that each token is predicted from. The last layer's
    alone, unless all were asked for; those begin with the embeddings'."""
    aside: Aside
    forced: Distribution | None
    """The codes that were fed, if any."""

    @property
    def hidden(self) -> Tensor:
        return self.layers[-1]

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
    forcing: Forcing | None = None,
    asides: Sequence[Sequence[int]] = (),
    layers: bool = False,
) -> Replay:
    """Given `latents`, [drawn, width], are fixed inputs, and one pass does; so it does with
    `forcing`. Otherwise the latent loop runs with each trajectory's own noise, and gradients flow
    through it.

    `asides` has a text, or an empty one, for each trajectory. `layers` asks for all hidden states.
    """
    batch = _Batch(policy, limits, trajectories, asides, layers)
    if forcing:
        noise = batch.noise(torch.arange(len(batch.slot)))
        distribution, latents = forcing.codes, forcing.codes.sample(noise)
        sources, states = batch.run_once(take(latents, batch.is_fed))
        if forcing.redraws:
            distribution = policy.next_latent(sources)
            latents = distribution.sample(noise)
    elif latents is not None:
        sources, states = batch.run_once(take(latents, batch.is_fed))
        distribution = policy.next_latent(sources)
    elif policy.loop and limits.max_latents:
        latents, sources, states = batch.run_own_loop(limits.max_latents)
        distribution = policy.next_latent(sources)
    else:
        distribution, latents, sources, states = batch.run_loop()
    is_asked = batch.slot % limits.per_thought == 0
    decisions, thought = (
        (~batch.is_fed[is_asked]).long(),
        batch.slot[is_asked] // limits.per_thought,
    )
    stop_log_probs = policy.stop_log_probs(take(latents, is_asked), thought, temperature)
    log_probs = target_log_probs(policy.lm, states[-1], batch.targets, temperature)
    own, aside = slice(len(batch.token_owner)), slice(len(batch.token_owner), None)
    return Replay(
        distribution=distribution,
        latents=latents,
        sources=sources,
        latent_owner=batch.latent_owner,
        is_fed=batch.is_fed,
        is_asked=is_asked,
        stop_log_probs=pick(stop_log_probs, decisions),
        token_owner=batch.token_owner,
        token_log_probs=log_probs[own],
        layers=[hidden[own] for hidden in states],
        aside=Aside(log_probs[aside], [hidden[aside] for hidden in states]),
        forced=forcing.codes if forcing else None,
    )


def text_log_probs(
    policy: Policy, limits: RolloutLimits, trajectories: Sequence[Trajectory], fed: Tensor
) -> Tensor:
    """[tokens], with `fed`, [latents, width], as the trajectories' thoughts."""
    batch = _Batch(policy, limits, trajectories)
    _, (hidden,) = batch.run_once(fed)
    return target_log_probs(policy.lm, hidden, batch.targets)


class _Batch:
    def __init__(
        self,
        policy: Policy,
        limits: RolloutLimits,
        trajectories: Sequence[Trajectory],
        asides: Sequence[Sequence[int]] = (),
        layers: bool = False,
    ) -> None:
        self.policy, self.layers = policy, layers
        trees = tree_numbers(trajectory.group for trajectory in trajectories)
        firsts = dict(zip(trees, trajectories, strict=True)).values()
        self.cache = TreeKVCache(policy.lm, len(firsts))
        self.tree = integers(trees)
        self.keys = integers(trajectory.noise_key for trajectory in trajectories)

        self.prompt_ids, prompt_lengths = pack([trajectory.prompt for trajectory in firsts])
        ends, self.prompt_places = prompt_lengths.cumsum(0) - 1, trunks(prompt_lengths)
        if any(trajectory.skips for trajectory in firsts):
            skipped = [[*accumulate(t.skips)] or [0] * len(t.prompt) for t in firsts]
            self.prompt_places.position.add_(pack(skipped)[0])
        self.prompt_end = ends[self.tree]
        self.prompt_length = self.prompt_places.position[self.prompt_end] + 1

        n_latents = [trajectory.n_thoughts * limits.per_thought for trajectory in trajectories]
        self.depth, self.n_latents = max(n_latents, default=0), integers(n_latents)
        self.latent_owner, self.slot = spans(integers(t.n_drawn(limits) for t in trajectories))
        self.is_fed = self.slot < self.n_latents[self.latent_owner]

        # The trajectories' texts, and then the asides, each of which is a branch of its own.
        texts = [[limits.end_latent, *trajectory.tokens] for trajectory in trajectories]
        self.targets, lengths = pack([text[1:] for text in (*texts, *asides)])
        self.text_ids, _ = pack([text[:-1] for text in (*texts, *asides)])
        branch, offset = spans(lengths)
        owner, is_own = branch % max(len(texts), 1), branch < len(texts)
        places = self._after_prompt(owner, self.n_latents[owner] * is_own + offset)
        self.text_places, self.token_owner = places._replace(branch=branch), owner[is_own]

    def noise(self, drawn: Tensor) -> Tensor:
        """[drawn, width], for the drawn latents of these numbers."""
        keys, slots = self.keys[self.latent_owner[drawn]], self.slot[drawn]
        keys, slots = send(torch.stack([keys, slots]), self.policy.lm.device)
        return latent_noise(keys, slots, self.policy.width)

    def run_once(self, latents: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From the fed latents: the hidden states that draw each latent, and the texts' states."""
        n_prompt, n_text = len(self.prompt_ids), len(self.text_ids)
        embedded = self.policy.embed(torch.cat([self.prompt_ids, self.text_ids]))
        states = self.cache.states(
            torch.cat([embedded, latents.to(embedded.dtype)]),
            Places.join(self.prompt_places, self.text_places, self._fed_places()),
            self.layers,
        )
        sources = self._sources(states[-1], self.prompt_end, n_prompt + n_text)
        return sources, [hidden[n_prompt : n_prompt + n_text] for hidden in states]

    def run_own_loop(self, slots: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The drawn latents as the policy's `Loop` part computes them, and as in `run_once`."""
        hidden, text = self._read_prompts()
        ends = take(hidden, self.prompt_end)
        prompted = Prompted(self.cache, self.tree, self.prompt_length, ends)
        every = Thinking(self.policy, prompted, self.keys, slots).run()
        latents = take(every.flatten(0, 1), self.latent_owner * slots + self.slot)
        inputs = torch.cat([text, take(latents, self.is_fed).to(text.dtype)])
        places = Places.join(self.text_places, self._fed_places())
        states = self.cache.states(inputs, places, self.layers)
        known, rows = torch.cat([ends, states[-1]]), torch.arange(len(ends))
        sources = self._sources(known, rows, len(ends) + len(text))
        return latents, sources, [hidden[: len(text)] for hidden in states]

    def run_loop(self) -> tuple[Any, Tensor, Tensor, list[Tensor]]:
        """Latent by latent: their distribution, the latents, and as in `run_once`."""
        policy, (hidden, text) = self.policy, self._read_prompts()

        # Time order: all trajectories' first latents, then all their second ones, and so on.
        by_time = self.slot.argsort(stable=True)
        sizes = torch.bincount(self.slot, minlength=self.depth + 1).tolist()
        owner, is_fed = self.latent_owner[by_time], self.is_fed[by_time]
        noise = self.noise(by_time)
        by_slot = list(zip(*(part.split(sizes) for part in (owner, is_fed, noise)), strict=True))
        sources, distributions, drawn = [], [], []

        def draw(slot: int, hidden: Tensor) -> tuple[Tensor, Places]:
            """Draw this slot's latents, and return those that are fed, with their places.

            The first rows of `hidden` are the trajectories that fed a latent in the slot before.
            Past the thought limit there is no slot, and nothing is drawn.
            """
            owners, feeds, draws = by_slot[slot]
            sources.append(hidden[: len(owners)])
            distributions.append(policy.next_latent(sources[-1]))
            drawn.append(distributions[-1].sample(draws))
            return take(drawn[-1], feeds).to(text.dtype), self._after_prompt(owners[feeds], slot)

        fed, places = draw(0, take(hidden, self.prompt_end[owner[: sizes[0]]]))
        for slot in range(1, self.depth):
            fed, places = draw(slot, self.cache.extend(fed, places))
        # The texts wait for no later latent, so they share the last ones' pass.
        inputs, places = torch.cat([fed, text]), Places.join(places, self.text_places)
        states = self.cache.states(inputs, places, self.layers)
        if self.depth:
            draw(self.depth, states[-1])
        by_owner = by_time.argsort()
        columns = (*zip(*distributions, strict=True), drawn, sources)
        *fields, latents, before = (take(torch.cat([*column]), by_owner) for column in columns)
        return type(distributions[0])(*fields), latents, before, [h[len(fed) :] for h in states]

    def _read_prompts(self) -> tuple[Tensor, Tensor]:
        """The prompts' hidden states, and the texts' embeddings."""
        embedded = self.policy.embed(torch.cat([self.prompt_ids, self.text_ids]))
        prompt, text = embedded.split([len(self.prompt_ids), len(self.text_ids)])
        return self.cache.extend(prompt, self.prompt_places), text

    def _sources(self, hidden: Tensor, prompt_end: Tensor, first_fed: int) -> Tensor:
        """A first latent comes from its prompt's end, and the others from the latent before."""
        previous = first_fed + self.is_fed.cumsum(0) - self.is_fed.long() - 1
        return take(hidden, torch.where(self.slot == 0, prompt_end[self.latent_owner], previous))

    def _fed_places(self) -> Places:
        return self._after_prompt(self.latent_owner[self.is_fed], self.slot[self.is_fed])

    def _after_prompt(self, owner: Tensor, offset: Tensor | int) -> Places:
        return Places(self.tree[owner], owner, self.prompt_length[owner] + offset)
