"""What a model made of one question."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ds_latent.data.outputs import extract_answer
from ds_latent.model.trajectory import Trace, Trajectory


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
    """The mean standard deviation of its latents, where they have a density."""
    thoughts: list[str] | None = None
    """Each thought as the explainer reads it or its latents spell it; None where neither did."""
    truncated_thoughts: int = 0
    explain_logprob: float | None = None
    """The explainer's summed log-probability of what it wrote, averaged over the thoughts."""
    per_thought: int = field(default=1, repr=False)

    @property
    def answer(self) -> str | None:
        """The text after `###`; None unless the output holds exactly one."""
        return extract_answer(self.output)

    @property
    def latents(self) -> Tensor:
        """A copy of the latents that were fed: [thoughts, latents in a thought, width], in fp32."""
        assert self.trace
        fed = torch.tensor(self.trace.latents[: self.n_latents])
        return fed.view(self.n_thoughts, self.per_thought, fed.shape[1])

    @property
    def n_thoughts(self) -> int:
        return self.trajectory.n_thoughts

    @property
    def tokens(self) -> list[int]:
        return self.trajectory.tokens
