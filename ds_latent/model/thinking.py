"""What a `Loop` part computes with: the model's latents at many slots in one pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ds_latent.common.errors import UserError
from ds_latent.model.kernels.indices import pack, send, take
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, trunks
from ds_latent.model.noise import latent_noise

if TYPE_CHECKING:
    from ds_latent.model.policy import Policy


class Thinking:
    """Some rollouts, with their prompts already read. A slot is the place of one latent."""

    def __init__(
        self,
        policy: "Policy",
        prompts: Sequence[list[int]],
        tree: Tensor,
        noise_keys: Tensor | None,
        slots: int,
    ) -> None:
        """`tree` [rows] says which prompt each row has. Without noise keys, nothing is sampled."""
        self.rows, self.slots, self.width = len(tree), slots, policy.width
        self._policy, self._tree, self._keys, self._passes = policy, tree, noise_keys, 0
        ids, lengths = pack(prompts)
        self._cache, self._start = TreeKVCache(policy.lm, len(prompts)), lengths[tree]
        hidden = self._cache.extend(policy.embed(ids), trunks(lengths))
        self._prompt_end = take(hidden, (lengths.cumsum(0) - 1)[tree])

    def zeros(self, count: int) -> Tensor:
        """[rows, count, width], to start from. Like `next`, in the model's type."""
        return self._prompt_end.new_zeros(self.rows, count, self.width)

    def next(self, latents: Tensor) -> Tensor:
        """Feed `latents` [rows, k, width] behind the prompts, all at once.

        Returns [rows, k + 1, width]: the latent that follows the prompt, and the one that follows
        each of the k. A slot's noise is the same in every call.
        """
        count, hidden = latents.shape[1], self._prompt_end[:, None]
        row = torch.arange(self.rows).repeat_interleave(count)
        if count:
            # Each pass is a new branch of its prompt, and sees no earlier pass.
            branch, self._passes = row + self._passes * self.rows, self._passes + 1
            position = self._start[row] + torch.arange(count).repeat(self.rows)
            fed = self._cache.extend(
                latents.flatten(0, 1), Places(self._tree[row], branch, position)
            )
            hidden = torch.cat([hidden, fed.view(self.rows, count, self.width)], 1)
        distribution = self._policy.next_latent(hidden.flatten(0, 1))
        drawn = distribution.mean
        if self._keys is not None:
            keys = send(self._keys.repeat_interleave(count + 1), drawn.device)
            slots = torch.arange(count + 1, device=drawn.device).repeat(self.rows)
            drawn = distribution.sample(latent_noise(keys, slots, self.width))
        return drawn.view(self.rows, count + 1, self.width).to(hidden.dtype)

    def run(self) -> Tensor:
        """What the policy's loop makes of it, [rows, slots, width]."""
        assert self._policy.loop
        latents, shape = self._policy.loop(self), [self.rows, self.slots, self.width]
        if list(latents.shape) != shape:
            name = type(self._policy.loop).__name__
            raise UserError(f"the loop {name} returned shape {list(latents.shape)}, not {shape}")
        return latents.float()
