"""What a `Loop` part computes with: the model's latents at many slots in one pass."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ds_latent.common.errors import UserError
from ds_latent.model.kernels.indices import send
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache
from ds_latent.model.noise import latent_noise

if TYPE_CHECKING:
    from ds_latent.model.policy import Policy


class Prompted(NamedTuple):
    """Some rollouts, with their prompts already read."""

    cache: TreeKVCache
    tree: Tensor
    """[rows]: which prompt each has."""
    length: Tensor
    """[rows]: of its prompt."""
    hidden: Tensor
    """[rows, width]: at its prompt's end."""


class Thinking:
    """A slot is the place of one latent."""

    def __init__(
        self, policy: "Policy", prompted: Prompted, noise_keys: Tensor | None, slots: int
    ) -> None:
        """Without noise keys, nothing is sampled."""
        self._cache, self._tree, self._start, self._prompt_end = prompted
        self.rows, self.slots, self.width = len(self._tree), slots, policy.width
        # The branches of the first two passes are left to the rows themselves and their asides.
        self._policy, self._keys, self._passes = policy, noise_keys, 2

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
