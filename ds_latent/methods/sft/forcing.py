"""Forced codes: feed each worked step's code in one pass, and learn to predict the next one."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from ds_latent.model.codes import STOP_TOKEN, CodeHead, codes_of, deal_tokens
from ds_latent.model.latents import Gaussian
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.trainer.terms import Batch, Example, LossTerm


def gold_latents(examples: Sequence[Example], reasoner: LatentReasoner) -> Gaussian:
    """For each drawn latent: the code of its share of a step, or of the stop, with noise."""
    limits, policy = reasoner.spec.limits, reasoner.policy
    head = cast(CodeHead, policy.latent_head)
    texts = list({text for example in examples for text in example.thoughts})
    targets = dict(zip(texts, reasoner.spec.policy.encode_targets(texts), strict=True))
    latents = []
    for example in examples:
        for number, text in enumerate(example.thoughts):
            step = targets[text][:-1]
            latents += deal_tokens(step, limits.per_thought, number if head.numbered else None)
        latents += [[STOP_TOKEN]] * (len(example.thoughts) < limits.thought_limit)
    return head.around(codes_of(latents, policy.width, policy.lm.device))


class CodeLoss(LossTerm):
    """The squared error of each latent's mean against its code, as a mean over the width."""

    unit = "latent"

    def count(self, example: Example) -> int:
        return example.trajectory.n_drawn(example.limits)

    def forward(self, batch: Batch) -> Tensor:
        gold = gold_latents(batch.examples, batch.reasoner)
        scale = cast(CodeHead, batch.reasoner.policy.latent_head).scale
        return ((batch.replay.distribution.mean - gold.mean) / scale).square().mean(-1)
