"""The built-in stop rules: ATP-Latent's stop head, and Coconut's fixed count."""

import torch
from torch import Tensor, nn

from ds_latent.model.parts import StopRule

STOP = 1
"""The column of a stop rule's logits that ends the thinking."""
NEVER = -1e4
"""A logit that is never chosen."""
_SELDOM = -3.0


class StopHead(StopRule):
    """A small network on the latent."""

    def build(self, width: int) -> None:
        self.fc = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))

    @torch.no_grad()
    def start_patient(self) -> None:
        """For a model that had a fixed count: it goes on as before, and seldom tries a stop."""
        weight, bias = self.fc[-1].parameters()
        weight.zero_()
        bias.zero_()[STOP] = _SELDOM

    def forward(self, latents: Tensor, thought: Tensor) -> Tensor:
        return self.fc(latents)


class FixedCount(StopRule):
    """Every rollout thinks up to the thought limit."""

    stops_early = False

    def forward(self, latents: Tensor, thought: Tensor) -> Tensor:
        logits = latents.new_zeros(len(latents), 2, dtype=torch.float32)
        logits[:, STOP] = NEVER
        return logits
