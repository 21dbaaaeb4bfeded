"""The built-in loss terms, which are ATP-Latent's."""

from torch import Tensor

from ds_latent.model.kernels.indices import integers, take
from ds_latent.trainer.terms import Batch, Example, LossTerm


class TextLoss(LossTerm):
    """Cross-entropy of the text after the thoughts."""

    unit = "token"

    def forward(self, batch: Batch) -> Tensor:
        return -batch.replay.token_log_probs


class ExplainerLoss(LossTerm):
    """Cross-entropy of the explainer, summed over the tokens of the step that it should write."""

    unit = "thought"

    def count(self, example: Example) -> int:
        return sum(map(bool, example.explanations))

    def forward(self, batch: Batch) -> Tensor:
        steps = [tokens for example in batch.examples for tokens in example.explanations]
        if not steps:
            return batch.replay.latents.new_zeros(0)
        assert batch.reasoner.explainer
        thoughts = take(batch.latents, integers(row for row, tokens in enumerate(steps) if tokens))
        return -batch.reasoner.explainer.log_probs(thoughts, list(filter(None, steps)))


class StopLoss(LossTerm):
    """Cross-entropy of the stop rule's decisions."""

    unit = "decision"

    def forward(self, batch: Batch) -> Tensor:
        return -batch.replay.stop_log_probs


class PriorLoss(LossTerm):
    """KL(latent || N(0, I)), as a mean over the width."""

    unit = "latent"

    def forward(self, batch: Batch) -> Tensor:
        return take(batch.replay.distribution.kl_to_prior(), batch.replay.is_fed)
