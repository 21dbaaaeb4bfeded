"""The product's real RL step on the yardstick's workload.

The lengths are forced: each request names its numbers of thoughts, and answers and explanations run
to their limits. Every choice is still sampled.
"""

from collections.abc import Callable
from dataclasses import replace

from plain_step import (
    ANSWER_TOKENS,
    EXPLANATION_TOKENS,
    GROUP,
    LATENTS_PER_THOUGHT,
    MAX_THOUGHTS,
    PROMPTS,
    THOUGHTS,
    UPDATES,
)

from ds_latent.parts import Grpo, Learner, Request, State, Step
from ds_latent.runs.run_folder import RunFolder, read_lines
from ds_latent.trainer.preflight import never_ending
from speed.timed_run import Recorder, time_run
from speed.workload import command_line

Thoughts = Callable[[int, int], int]


def even(place: int, sample: int) -> int:
    return THOUGHTS[sample]


def skewed(place: int, sample: int) -> int:
    """Every fourth problem thinks to the cap, and the others once."""
    return MAX_THOUGHTS if place % 4 == 0 else 1


def untied(completions: list[str]) -> list[float]:
    """A reward under which no advantage is zero."""
    return [10.0 * (row % 2) for row in range(len(completions))]


class ForcedGrpo(Grpo):
    def __init__(self, thoughts: Thoughts) -> None:
        super().__init__()
        self.thoughts = thoughts

    def requests(self, learner: Learner, step: Step) -> list[Request]:
        return [
            replace(request, n_thoughts=[self.thoughts(request.group, n) for n in range(GROUP)])
            for request in super().requests(learner, step)
        ]

    def collect(self, learner: Learner, step: Step) -> list:
        with never_ending(learner.reasoner):
            return super().collect(learner, step)


class RlRecorder(Recorder):
    def __init__(self, thoughts: Thoughts) -> None:
        self.thoughts = thoughts

    def require_workload(self, state: State, line: dict) -> None:
        rollouts = read_lines(RunFolder(state.config.run.dir).rollouts / f"{state.step}.jsonl")
        wanted = [self.thoughts(*divmod(row, GROUP)) for row in range(len(rollouts))]
        assert [len(rollout["thoughts"]) for rollout in rollouts] == wanted
        assert all(rollout["update_rank"] is not None for rollout in rollouts)
        assert (line["n_tokens"], line["truncated_explanations"]) == (ANSWER_TOKENS, 1)
        assert (line["updates"], line["skipped_updates"]) == (state.config.rl.updates_per_step, 0)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--skewed", action="store_true", help="uneven numbers of thoughts")
    parser.add_argument("--profile", action="store_true", help="time the kernels of one more step")
    args, overrides = parser.parse_known_args()
    thoughts = skewed if args.skewed else even
    settings = {
        "latent.per_thought": LATENTS_PER_THOUGHT,
        "latent.max_thoughts": MAX_THOUGHTS,
        "prompt.max_answer_tokens": ANSWER_TOKENS,
        "prompt.max_explanation_tokens": EXPLANATION_TOKENS,
        "rl.group_size": GROUP,
        "rl.updates_per_step": args.prompts * UPDATES // PROMPTS,
    }
    time_run(
        ForcedGrpo(thoughts), settings, args, overrides, RlRecorder(thoughts), rewards=[untied]
    )


if __name__ == "__main__":
    main()
