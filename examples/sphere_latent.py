"""A new latent: a point on the unit sphere, with noise that stays on it.

python examples/sphere_latent.py MODEL DATA RUN [SETTINGS.yaml]
ds-latent eval RUN/model --data DATA --part examples/sphere_latent.py:Sphere
"""

import sys
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import normalize

from ds_latent import LatentReasoner, train
from ds_latent.parts import Latent


class NearDirection(NamedTuple):
    mean: Tensor  # [rows, width]
    spread: Tensor  # [rows, 1]

    def sample(self, noise):
        return normalize(self.mean + self.spread * noise, dim=-1)


class Sphere(Latent):
    def __init__(self, noise=0.1):
        super().__init__()
        self.noise = noise

    def build(self, width):
        self.project = nn.Linear(width, width)

    def forward(self, hidden, lm):
        direction = normalize(self.project(hidden).float(), dim=-1)
        spread = self.noise / hidden.shape[-1] ** 0.5
        return NearDirection(direction, direction.new_full((len(hidden), 1), spread))


if __name__ == "__main__":
    # The deepspeed launcher adds --local_rank.
    model, data, run, *more = (word for word in sys.argv[1:] if not word.startswith("--"))
    settings = {"model.path": model, "data.train": data, "run.dir": run, "train.steps": 300}
    result = train("sft", [settings, *more], parts=[Sphere()])

    # The folder names its latent and holds no code, so loading it takes the class.
    reasoner = LatentReasoner.from_pretrained(result.model, parts=[Sphere])
    (said,) = reasoner.generate("7+5-3", temperature=1.0)
    print(
        f"{said.output!r}, after latents of length {said.latents.norm(dim=-1).flatten().tolist()}"
    )
