"""The built-in loop: PCCoT's Jacobi iteration (arXiv 2506.18582)."""

import torch
from torch import Tensor, nn

from ds_latent.common.errors import UserError
from ds_latent.model.parts import Loop
from ds_latent.model.thinking import Thinking


class Jacobi(Loop):
    """All latents at once, from a learnt placeholder. Each iteration makes one more of them what
    the sequential loop would draw. With no iterations they are pause tokens."""

    def __init__(self, iterations: int = 3) -> None:
        super().__init__()
        if not (type(iterations) is int and iterations >= 0):
            raise UserError("Jacobi: `iterations` should be a whole number from 0")
        self.iterations = iterations

    def build(self, width: int) -> None:
        self.placeholder = nn.Parameter(0.02 * torch.randn(width))

    def forward(self, thinking: Thinking) -> Tensor:
        latents = thinking.zeros(thinking.slots) + self.placeholder
        for _ in range(self.iterations):
            latents = thinking.next(latents[:, :-1])
        return latents
