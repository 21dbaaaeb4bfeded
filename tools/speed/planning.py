"""What every rank computes from all ranks' rollouts in a GRPO step, on made-up records.

The time covers unpickling them, the plan and the metrics, but not the network.
"""

import pickle
import random
from types import SimpleNamespace

from ds_latent.common.balance import imbalance
from ds_latent.common.environment import sparing_old_objects
from ds_latent.config.schema import RlConfig
from ds_latent.data.problems import Problem
from ds_latent.methods.grpo.minibatches import deal
from ds_latent.methods.rollouts.records import rollout_metrics
from ds_latent.methods.rollouts.rollout import Rollout
from ds_latent.model.generation import Generation
from ds_latent.model.settings import RolloutLimits
from ds_latent.model.trajectory import Trajectory
from ds_latent.rewards.grading import Grader
from ds_latent.rewards.scoring import Reward
from ds_latent.trainer.microbatches import cut_microbatches
from speed.workload import report, seconds_of

RANKS, PROMPTS_A_RANK, GROUP = (8, 64, 512), 2, 8
LIMITS = RolloutLimits(per_thought=2, thought_limit=10, max_tokens=8, end_latent=1, eos=(0,))


def made_up(rank: int, ranks: int) -> list[Rollout]:
    rng, rollouts, grader = random.Random(rank), [], Grader(None)
    for place in range(rank, PROMPTS_A_RANK * ranks, ranks):
        prompt = [rng.randrange(128000) for _ in range(rng.randint(30, 120))]
        problem = Problem(place, "word " * len(prompt), ("<<48/2=24>>",) * 3, "24")
        for sample in range(GROUP):
            thoughts = [f"<<{2 * n}/2={n}>>" for n in range(rng.randint(1, 6))]
            trajectory = Trajectory(place, prompt, len(thoughts), [5, 6, 7, 0], rng.getrandbits(63))
            output = f"### {rng.choice([12, 24])}"
            said = Generation(output, False, 2 * len(thoughts), trajectory, None, 0.1, thoughts)
            reward = Reward(rng.random(), 0.0, grader(problem.answer, output, thoughts))
            rollout = Rollout(1, place, sample, problem, said, reward, rank, None, rng.gauss())
            rollouts.append(rollout)
    return rollouts


def milliseconds(ranks: int) -> float:
    own, parcels = made_up(0, ranks), [pickle.dumps(made_up(n, ranks)) for n in range(ranks)]
    world = SimpleNamespace(
        rank=0,
        size=ranks,
        gather=lambda _: list(map(pickle.loads, parcels)),
        exchange=lambda outgoing: [pickle.loads(pickle.dumps(parcel)) for parcel in outgoing],
    )
    config, spec = SimpleNamespace(rl=RlConfig()), SimpleNamespace(limits=LIMITS)
    learner = SimpleNamespace(world=world, config=config, spec=spec, user_terms={})

    def plan() -> None:
        rollouts, (batch,) = deal(learner, own, PROMPTS_A_RANK * ranks)
        trajectories = [rollout.as_example(LIMITS).trajectory for rollout in batch.rollouts]
        cut_microbatches(trajectories, batch.loads, batch.ranks, LIMITS, world, 4096)
        imbalance(batch.loads, batch.ranks, ranks)
        rollout_metrics(rollouts)

    with sparing_old_objects():
        return 1000 * seconds_of(plan, 9)


if __name__ == "__main__":
    report(**{f"milliseconds_at_{ranks}_ranks": milliseconds(ranks) for ranks in RANKS})
