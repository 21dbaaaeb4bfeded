"""The anchor: keep each thought what the frozen explainer reads it as.

Learning from answers asks nothing of a thought but its effect, so thoughts drift until their
explanations are false. This term pulls each back toward its present reading.
"""

from torch import Tensor

from ds_latent.trainer.terms import Batch, Example, LossTerm


class AnchorLoss(LossTerm):
    """The explainer's cross-entropy on its own reading, summed over the tokens of a thought."""

    unit = "thought"

    def count(self, example: Example) -> int:
        return len(example.thoughts)

    def forward(self, batch: Batch) -> Tensor:
        explainer, spec = batch.reasoner.explainer, batch.reasoner.spec
        assert explainer and spec.explainer
        texts = [text for example in batch.examples for text in example.thoughts]
        # A reading that was cut off has no end to be held to.
        limit = spec.settings.max_explanation_tokens
        readings = [tokens[:limit] for tokens in spec.explainer.encode_targets(texts)]
        thoughts = batch.first_thoughts([[len(example.thoughts)] for example in batch.examples])
        return -explainer.log_probs(thoughts, readings)
