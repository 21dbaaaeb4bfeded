"""Parts as users write them, from public names alone."""

import torch
from torch import nn

from ds_latent import parts


class Readout(parts.LossTerm):
    """Has a layer, a bare weight and a frozen one, and skips examples with an odd answer."""

    def __init__(self, weight=0.7):
        super().__init__(weight)

    def build(self, width):
        self.layer = nn.Linear(width, 3)
        self.scale = nn.Parameter(torch.ones(3))
        self.goal = nn.Parameter(torch.randn(3), requires_grad=False)

    def count(self, example):
        return 0 if int(example.problem.answer) % 2 else example.count("thought")

    def forward(self, batch):
        errors = (self.layer(batch.latents.mean(1)) * self.scale - self.goal).square().mean(-1)
        kept = [bool(self.count(e)) for e in batch.examples for _ in e.thoughts]
        return errors[torch.tensor(kept, dtype=torch.bool)]


class AnswerValue(parts.LossTerm):
    """Its mean follows from the data alone."""

    unit = "thought"

    def forward(self, batch):
        values = [float(e.problem.answer) for e in batch.examples for _ in e.thoughts]
        return batch.latents.new_tensor(values)


class AlreadyMean(parts.LossTerm):
    def forward(self, batch):
        return batch.latents.mean()


class Mixture(parts.Latent):
    """Soft tokens: it reads the LM's own weights."""

    def __init__(self, temperature=2.0):
        super().__init__()
        self.temperature = temperature

    def build(self, width):
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, hidden, lm):
        shares = (lm.get_output_embeddings()(hidden) / self.temperature).softmax(-1)
        table = lm.get_input_embeddings()(torch.arange(shares.shape[1], device=hidden.device))
        return shares.to(table.dtype) @ table * self.gain


class Impatient(parts.StopRule):
    def build(self, width):
        self.layer = nn.Linear(width, 2)

    def forward(self, latents, thought):
        return self.layer(latents) + thought[:, None] * latents.new_tensor([0, 1])


class Jacobi(parts.Loop):
    def __init__(self, rounds=2):
        super().__init__()
        self.rounds = rounds

    def build(self, width):
        self.first = nn.Linear(width, width)

    def forward(self, thinking):
        latents = self.first(thinking.zeros(thinking.slots))
        for _ in range(self.rounds):
            latents = thinking.next(latents[:, :-1])
        return latents


class BestOfThree(parts.Method):
    """Samples three rollouts of each problem, and imitates the one with the shortest output."""

    command = "rl"

    def step(self, learner, step):
        world, spec = learner.world, learner.spec
        places = range(world.rank, len(step.problems), world.size)
        prompts = spec.prompts([step.problems[place].question for place in places])
        requests = [
            parts.Request(p, prompt, [parts.noise_key(0, step.number, p, n) for n in range(3)])
            for p, prompt in zip(places, prompts, strict=True)
        ]
        said = [generation.trajectory for generation in learner.roll_out(requests, 1.0)]
        best = [min(said[i : i + 3], key=lambda t: len(t.tokens)) for i in range(0, len(said), 3)]
        every = sorted((t for own in world.gather(best) for t in own), key=lambda t: t.group)
        examples = [
            parts.Example(step.problems[t.group], t, spec.limits, [""] * t.n_thoughts)
            for t in every
        ]
        return learner.minimise(step, examples, {"text_loss": parts.TextLoss()})


class Centred(parts.LossTerm):
    """Has a frozen layer, and a buffer that it updates."""

    unit = "thought"

    def build(self, width):
        self.frozen = nn.Linear(width, 2).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(2))

    def forward(self, batch):
        points = self.frozen(batch.latents[:, 0])
        self.centre += points.detach().sum(0) / 10 / batch.step
        return (points - self.centre).square().sum(-1)


class Squashed(parts.Latent):
    def __init__(self, squash=torch.tanh, scales=(1, 2)):
        super().__init__()
        self.squash, self.scales = squash, scales

    def forward(self, hidden, lm):
        return self.squash(hidden) * self.scales[1]


class Normed(parts.LossTerm):
    def build(self, width):
        self.norm = nn.BatchNorm1d(width)


class ForgetsToBuild(parts.Sft):
    def terms(self, learner):
        return super().terms(learner) | {"readout_loss": Readout()}
