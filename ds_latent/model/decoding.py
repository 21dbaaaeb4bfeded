"""The free-running loop: think until the stop head says so, then answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from ds_latent.model.kernels.indices import integers, pack, send, take
from ds_latent.model.kernels.tree_cache import MOST_BRANCHES, Places, TreeKVCache, trunks
from ds_latent.model.noise import Draw, choose, latent_noise
from ds_latent.model.policy import STOP, Policy, pick, token_log_probs
from ds_latent.model.settings import RolloutLimits
from ds_latent.model.trajectory import Trace, Trajectory

AnyRank = Callable[[bool], bool]
"""Whether a condition holds on any rank that must make the same model calls as this one."""


@dataclass(frozen=True)
class Request:
    group: int
    prompt: list[int]
    noise_keys: list[int]
    """One for each rollout wanted."""

    def trees(self) -> list["Request"]:
        """The same rollouts, in requests that each fit one tree."""
        starts = range(0, len(self.noise_keys), MOST_BRANCHES)
        return [replace(self, noise_keys=self.noise_keys[i : i + MOST_BRANCHES]) for i in starts]


class Decoded(NamedTuple):
    trajectory: Trajectory
    trace: Trace
    latent_noise: float | None
    """The mean standard deviation of its latents."""


@torch.no_grad()
def decode(
    policy: Policy,
    limits: RolloutLimits,
    requests: Sequence[Request],
    temperature: float | None,
    any_rank: AnyRank = bool,
) -> list[Decoded]:
    """Each request is one tree. Without a temperature, take the mean latent and the likeliest
    stop and token."""
    prompt_ids, prompt_lengths = pack([request.prompt for request in requests])
    keys, samples = pack([request.noise_keys for request in requests])
    tree = torch.repeat_interleave(samples)
    actions = _Actions(policy, limits, keys, temperature)

    cache = TreeKVCache(policy.lm, len(requests))
    hidden = cache.extend(policy.embed(prompt_ids), trunks(prompt_lengths))
    hidden = take(hidden, (prompt_lengths.cumsum(0) - 1)[tree])
    # The rows of `hidden` are the thinkers, then the writers; finished rollouts are in neither.
    thinkers = torch.arange(len(tree))
    writers = thinkers[:0]
    for time in count():
        thinking, writing = hidden[: len(thinkers)], hidden[len(thinkers) :]
        tokens, latents, stoppers = writers[:0], thinking[:0], thinkers[:0]
        if any_rank(len(writers) > 0):
            writers, tokens = actions.write(writers, writing)
        if time == limits.max_latents:
            thinkers, stoppers = stoppers, thinkers
        elif any_rank(len(thinkers) > 0):
            thinkers, latents, stoppers = actions.think(thinkers, thinking, time)
        writers = torch.cat([writers, stoppers])
        tokens = torch.cat([tokens, torch.full_like(stoppers, limits.end_latent)])
        live = torch.cat([thinkers, writers])
        if not any_rank(len(live) > 0):
            break
        cache.prune(tree[live])
        inputs = torch.cat([latents.to(hidden.dtype), policy.embed(tokens)])
        hidden = cache.extend(inputs, Places(tree[live], live, prompt_lengths[tree[live]] + time))
    return actions.results(requests)


class _Actions:
    """Takes each rollout's next action and keeps the record, a row for each rollout.

    The host waits for the device only to learn a stop decision or a token.
    """

    def __init__(
        self, policy: Policy, limits: RolloutLimits, keys: Tensor, temperature: float | None
    ) -> None:
        self.policy, self.limits, self.device = policy, limits, policy.lm.device
        self.keys = None if temperature is None else send(keys, self.device)
        self.temperature = temperature or 1.0
        self.eos = integers(limits.eos)
        floats = partial(torch.zeros, len(keys), device=self.device)
        self.latents = floats(limits.max_latents, policy.width)
        self.latent_log_probs = floats(limits.max_latents)
        self.deviations = floats(limits.max_latents)
        self.stop_log_probs = floats(limits.thought_limit)
        self.token_log_probs = floats(limits.max_tokens)
        self.tokens = keys.new_zeros(len(keys), limits.max_tokens)
        self.n_latents, self.n_tokens = keys.new_zeros(2, len(keys))

    def think(self, rows: Tensor, hidden: Tensor, slot: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows that go on thinking, their latents, and the rows that stop."""
        at = send(rows, self.device)
        keys = None if self.keys is None else self.keys[at]
        gaussian = self.policy.next_latent(hidden)
        latents = gaussian.mean
        if keys is not None:
            latents = gaussian.sample(latent_noise(keys, slot, self.policy.width))
        self.latents[at, slot] = latents
        self.latent_log_probs[at, slot] = gaussian.log_prob(latents)
        self.deviations[at, slot] = (gaussian.log_variance / 2).exp().mean(-1)
        stoppers = rows[:0]
        thought, within = divmod(slot, self.limits.per_thought)
        if within == 0:
            log_probs = self.policy.stop_log_probs(latents, self.temperature)
            decisions = choose(log_probs, keys, Draw.STOP, thought)
            self.stop_log_probs[at, thought] = pick(log_probs, decisions)
            stops = decisions.cpu() == STOP
            rows, latents, stoppers = rows[~stops], take(latents, ~stops), rows[stops]
        self.n_latents[rows] += 1
        return rows, latents, stoppers

    def write(self, rows: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that go on writing, and their tokens."""
        written = self.n_tokens[rows]
        at, time = send(torch.stack([rows, written]), self.device)
        log_probs = token_log_probs(self.policy.lm, hidden, self.temperature)
        tokens = choose(log_probs, None if self.keys is None else self.keys[at], Draw.TOKEN, time)
        self.token_log_probs[at, time] = pick(log_probs, tokens)
        self.tokens[rows, written] = tokens = tokens.cpu()
        self.n_tokens[rows] = written + 1
        going = ~torch.isin(tokens, self.eos) & (written + 1 < self.limits.max_tokens)
        return rows[going], tokens[going]

    def results(self, requests: Sequence[Request]) -> list[Decoded]:
        tokens, n_tokens = self.tokens.tolist(), self.n_tokens.tolist()
        n_latents = self.n_latents.tolist()
        latents, latent_log_probs, deviations, stop_log_probs, token_log_probs = (
            record.cpu().numpy()
            for record in (
                self.latents,
                self.latent_log_probs,
                self.deviations,
                self.stop_log_probs,
                self.token_log_probs,
            )
        )
        results = []
        rollouts = ((request, key) for request in requests for key in request.noise_keys)
        for row, (request, key) in enumerate(rollouts):
            thoughts, length = n_latents[row] // self.limits.per_thought, n_tokens[row]
            trajectory = Trajectory(
                request.group, request.prompt, thoughts, tokens[row][:length], key
            )
            # After a forced stop these slices reach the end and hold no trigger.
            trace = Trace(
                # A view would keep every row's unused slots alive.
                latents[row, : n_latents[row] + 1].copy(),
                latent_log_probs[row, : n_latents[row] + 1],
                stop_log_probs[row, : thoughts + 1],
                token_log_probs[row, :length],
            )
            noise = float(deviations[row, : n_latents[row]].mean()) if thoughts else None
            results.append(Decoded(trajectory, trace, noise))
        return results
