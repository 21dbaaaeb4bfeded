"""The free-running loop: think until the stop rule says so, then answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from ds_latent.common import progress
from ds_latent.model.kernels.indices import integers, pack, send, take
from ds_latent.model.kernels.tree_cache import MOST_BRANCHES, Places, TreeKVCache, trunks
from ds_latent.model.noise import RolloutNoise, choose
from ds_latent.model.policy import Policy, pick, token_log_probs
from ds_latent.model.settings import RolloutLimits
from ds_latent.model.stop_rules import STOP
from ds_latent.model.thinking import Prompted, Thinking
from ds_latent.model.trajectory import Trace, Trajectory

AnyRank = Callable[[bool], bool]
"""Whether a condition holds on any rank that must make the same model calls as this one."""
_FREE = -1


@dataclass(frozen=True)
class Request:
    """A prompt to roll out, once or more."""

    group: int
    prompt: list[int]
    noise_keys: list[int]
    """One for each rollout wanted."""
    n_thoughts: list[int] | None = None
    """For each rollout: so many thoughts, whatever the stop rule says."""
    latents: list[Tensor] | None = None
    """For each rollout: [latents, width], to feed in place of the first ones that it draws."""

    def trees(self) -> list["Request"]:
        """The same rollouts, in requests that each fit one tree."""
        cuts = (slice(i, i + MOST_BRANCHES) for i in range(0, len(self.noise_keys), MOST_BRANCHES))
        keys, counts, given = self.noise_keys, self.n_thoughts, self.latents
        return [
            replace(
                self,
                noise_keys=keys[cut],
                n_thoughts=counts and counts[cut],
                latents=given and given[cut],
            )
            for cut in cuts
        ]


class Decoded(NamedTuple):
    trajectory: Trajectory
    trace: Trace
    latent_noise: float | None
    """The mean standard deviation of its latents."""
    spelling: list[list[int]] | None
    """Each thought's tokens, if they were asked for and it drew all its latents itself."""


@torch.no_grad()
def decode(
    policy: Policy,
    limits: RolloutLimits,
    requests: Sequence[Request],
    temperature: float | None,
    any_rank: AnyRank = bool,
    spell: bool = False,
) -> list[Decoded]:
    """Each request is one tree. Without a temperature, take the mean latent and the likeliest
    stop and token."""
    prompt_ids, prompt_lengths = pack([request.prompt for request in requests])
    keys, samples = pack([request.noise_keys for request in requests])
    tree = torch.repeat_interleave(samples)
    actions = _Actions(policy, limits, keys, temperature, spell)
    cache = TreeKVCache(policy.lm, len(requests))
    hidden = cache.extend(policy.embed(prompt_ids), trunks(prompt_lengths))
    hidden = take(hidden, (prompt_lengths.cumsum(0) - 1)[tree])
    if policy.loop and limits.max_latents:
        prompted = Prompted(cache, tree, prompt_lengths[tree], hidden)
        sampled = None if temperature is None else keys
        actions.give(slice(None), Thinking(policy, prompted, sampled, limits.max_latents).run())
    actions.obey(requests)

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
        progress.detail(f"{len(live)} rollouts at position {time + 1}")
        cache.prune(tree[live])
        inputs = torch.cat([latents.to(hidden.dtype), policy.embed(tokens)])
        hidden = cache.extend(inputs, Places(tree[live], live, prompt_lengths[tree[live]] + time))
    progress.detail("")
    return actions.results(requests)


class _Actions:
    """Takes each rollout's next action and keeps the record, a row for each rollout.

    The host waits for the device only to learn a stop decision or a token.
    """

    def __init__(
        self,
        policy: Policy,
        limits: RolloutLimits,
        keys: Tensor,
        temperature: float | None,
        spell: bool,
    ) -> None:
        self.policy, self.limits, self.device = policy, limits, policy.lm.device
        self.noise = None
        if temperature is not None:
            self.noise = RolloutNoise.of(send(keys, self.device), limits, policy.width)
        self.temperature = temperature or 1.0
        self.eos = integers(limits.eos)
        floats = partial(torch.zeros, len(keys), device=self.device)
        self.latents = floats(limits.max_latents, policy.width)
        self.latent_log_probs = floats(limits.max_latents)
        self.deviations = floats(limits.max_latents)
        self.stop_log_probs = floats(limits.thought_limit)
        self.token_log_probs = floats(limits.max_tokens)
        self.tokens = keys.new_zeros(len(keys), limits.max_tokens)
        self.n_latents, self.n_tokens, self.n_given = keys.new_zeros(3, len(keys))
        self.n_thoughts = torch.full_like(keys, _FREE)
        self.spelt: list[tuple[Tensor, Tensor]] | None = [] if spell else None
        """For each slot: the rows that drew a latent, and its tokens, [rows, places]."""

    def give(self, rows: slice | int, latents: Tensor) -> None:
        """These rows feed `latents`, [..., slots, width], in place of the first that they draw."""
        self.latents[rows, : latents.shape[-2]] = latents.to(self.device)
        self.n_given[rows] = latents.shape[-2]

    def obey(self, requests: Sequence[Request]) -> None:
        end = 0
        for request in requests:
            rows = slice(end, end := end + len(request.noise_keys))
            for row, latents in enumerate(request.latents or (), rows.start):
                self.give(row, latents)
            if request.n_thoughts:
                self.n_thoughts[rows] = integers(request.n_thoughts)

    def think(self, rows: Tensor, hidden: Tensor, slot: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows that go on thinking, their latents, and the rows that stop."""
        at, is_given = send(rows, self.device), slot < self.n_given[rows]
        if not is_given.any():
            latents = self._draw(rows, at, hidden, slot)
        elif self.policy.has_density:
            latents = self._draw(rows, at, hidden, slot, is_given)
        else:
            # Only a density has a use for a given latent's distribution, which may cost logits.
            free = rows[~is_given]
            self._draw(free, send(free, self.device), take(hidden, ~is_given), slot)
            latents = self.latents[at, slot]
        stoppers = rows[:0]
        thought, within = divmod(slot, self.limits.per_thought)
        if within == 0:
            so_far, wanted = torch.full_like(rows, thought), self.n_thoughts[rows]
            log_probs = self.policy.stop_log_probs(latents, so_far, self.temperature)
            decisions = choose(log_probs, self.noise.stops[at, thought] if self.noise else None)
            if (wanted != _FREE).any():
                is_free, is_due = send(
                    torch.stack([wanted == _FREE, wanted == thought]), self.device
                )
                decisions = decisions.where(is_free, is_due)
            self.stop_log_probs[at, thought] = pick(log_probs, decisions)
            stops = decisions.cpu() == STOP
            rows, latents, stoppers = rows[~stops], take(latents, ~stops), rows[stops]
        self.n_latents[rows] += 1
        return rows, latents, stoppers

    def _draw(
        self, rows: Tensor, at: Tensor, hidden: Tensor, slot: int, is_given: Tensor | None = None
    ) -> Tensor:
        """Record these rows' latents. `at` are the rows, on the device."""
        distribution = self.policy.next_latent(hidden)
        noise = self.noise.latents[at, slot] if self.noise else None
        latents = distribution.mean if noise is None else distribution.sample(noise)
        if self.spelt is not None:
            self.spelt.append((rows, distribution.spelling(noise)))
        if is_given is not None:
            latents = self.latents[at, slot].where(send(is_given, self.device)[:, None], latents)
        self.latents[at, slot] = latents
        if self.policy.has_density:
            self.latent_log_probs[at, slot] = distribution.log_prob(latents)
            self.deviations[at, slot] = distribution.deviation()
        return latents

    def write(self, rows: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that go on writing, and their tokens."""
        written = self.n_tokens[rows]
        at, time = send(torch.stack([rows, written]), self.device)
        log_probs = token_log_probs(self.policy.lm, hidden, self.temperature)
        tokens = choose(log_probs, self.noise.tokens[at, time] if self.noise else None)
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
        results, spellings = [], self._spellings(n_latents)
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
            has_noise = thoughts and self.policy.has_density
            noise = float(deviations[row, : n_latents[row]].mean()) if has_noise else None
            results.append(Decoded(trajectory, trace, noise, spellings[row]))
        return results

    def _spellings(self, n_latents: list[int]) -> list[list[list[int]] | None]:
        if self.spelt is None:
            return [None] * len(n_latents)
        size = self.limits.per_thought
        thoughts: list[list[list[int]]] = [[[] for _ in range(n // size)] for n in n_latents]
        spelt = iter(torch.cat([own for _, own in self.spelt]).cpu().tolist() if self.spelt else ())
        for slot, (rows, _) in enumerate(self.spelt):
            for row, tokens in zip(rows.tolist(), spelt, strict=False):
                if slot < n_latents[row]:
                    thoughts[row][slot // size] += (t for t in tokens if t not in self.limits.eos)
        given = self.n_given.tolist()
        return [None if count else own for own, count in zip(thoughts, given, strict=True)]
