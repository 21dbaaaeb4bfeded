"""A loss term with weights of its own: a linear probe reads each step's result from its thought.

    python examples/loss_term.py MODEL DATA RUN [SETTINGS.yaml]

or: ds-latent sft --method atp-latent ... --parts.losses examples/loss_term.py:ResultProbe
"""

import re
import sys

import torch
from torch import nn

from ds_latent import train
from ds_latent.parts import LossTerm


class ResultProbe(LossTerm):
    unit = "thought"

    def __init__(self, weight=0.5, classes=20):
        super().__init__(weight)
        self.classes = classes

    def build(self, width):
        self.probe = nn.Linear(width, self.classes)

    def forward(self, batch):
        """One value for each thought. The trainer takes their mean over all ranks."""
        logits = self.probe(batch.latents[:, -1])  # [thoughts, classes]
        steps = [step for example in batch.examples for step in example.thoughts]
        results = [int(re.findall(r"\d+", "0 " + step)[-1]) % self.classes for step in steps]
        targets = torch.tensor(results, dtype=torch.long, device=logits.device)
        return nn.functional.cross_entropy(logits.float(), targets, reduction="none")


if __name__ == "__main__":
    # The deepspeed launcher adds --local_rank.
    model, data, run, *more = (word for word in sys.argv[1:] if not word.startswith("--"))
    settings = {"model.path": model, "data.train": data, "run.dir": run, "train.steps": 300}
    # The default method feeds gold codes, through which no gradient reaches the transformer.
    result = train("atp-latent", [settings, *more], parts=[ResultProbe()])
    print(f"{result.model}: accuracy {result.evaluation['accuracy']:.1%}")
