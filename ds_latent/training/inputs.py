"""What a run reads besides its model, checked before any model loads."""

from dataclasses import dataclass

from ds_latent.config import Command, Config
from ds_latent.data.problems import Problem, fingerprint, read_problems
from ds_latent.data.schedule import Schedule
from ds_latent.engine.zero_config import read_user_json
from ds_latent.errors import UserError
from ds_latent.records.rollout_lines import KEYS
from ds_latent.rewards.scoring import Scorer

_EVALUATED_WITHOUT_VAL = 64


@dataclass(frozen=True)
class Inputs:
    command: Command
    config: Config
    train: list[Problem]
    val: list[Problem]
    fingerprints: dict[str, str | None]
    scorer: Scorer | None

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config.run.seed, len(self.train), self.config.train.batch_size)


def read_inputs(command: Command, config: Config) -> Inputs:
    need_answer = command == "sft" or config.reward.accuracy != 0
    train = read_problems(config.data.train, command == "sft", need_answer)
    if command == "sft" and config.sft.first_stage != 0 and not any(p.steps for p in train):
        raise UserError(
            f"no problem in {config.data.train} has a step, so SFT would teach no thought. Give "
            "`steps`, or mark them as <<...>> in a GSM8K answer. To train on answers alone, set "
            "`sft.first_stage: 0`."
        )
    val = read_problems(config.data.val, need_answer=need_answer) if config.data.val else None
    evaluated = (val or train)[
        : config.eval.max_problems or (None if val else _EVALUATED_WITHOUT_VAL)
    ]
    read_user_json(config.engine)
    fingerprints = {"data.train": fingerprint(train), "data.val": fingerprint(val) if val else None}
    scorer = Scorer(config.reward, train, KEYS) if command == "rl" else None
    return Inputs(command, config, train, evaluated, fingerprints, scorer)
