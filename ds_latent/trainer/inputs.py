"""What a run reads besides its model, checked before any model loads."""

from dataclasses import dataclass

from ds_latent.common.errors import UserError
from ds_latent.config.schema import Command, Config
from ds_latent.data.holdout import hold_out, overlap
from ds_latent.data.problems import Problem, fingerprint, read_problems
from ds_latent.data.schedule import Schedule
from ds_latent.distributed.zero_config import read_user_json
from ds_latent.methods.grpo.records import KEYS
from ds_latent.rewards.grading import Grader
from ds_latent.rewards.scoring import Scorer
from ds_latent.runs.trackers import require_installed
from ds_latent.trainer.schedules import target_step

_EVALUATED_WITHOUT_VAL = 64


@dataclass(frozen=True)
class Inputs:
    command: Command
    config: Config
    train: list[Problem]
    val: list[Problem]
    """Those that are evaluated: training problems, unless `has_val`."""
    leaked: list[Problem]
    """The validation problems that also occur in data.train."""
    fingerprints: dict[str, str | None]
    whole_fingerprint: str
    """Of data.train before the hold-out."""
    grader: Grader
    scorer: Scorer | None

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config.run.seed, len(self.train), self.config.train.batch_size)

    @property
    def target(self) -> int:
        return target_step(self.config.train, self.schedule)

    @property
    def has_val(self) -> bool:
        return self.fingerprints["data.val"] is not None

    @property
    def cut(self) -> str:
        data = self.config.data
        return f"val_share {data.val_share:g}, rl_share {data.rl_share:g}, seed {data.split_seed}"

    @property
    def needs_explainer(self) -> bool:
        return self.scorer.reads_thoughts if self.scorer else self.config.sft.explainer_weight > 0


def read_inputs(command: Command, config: Config) -> Inputs:
    data, is_sft = config.data, command == "sft"
    need_answer = is_sft or config.reward.accuracy != 0
    need_steps = is_sft and config.latent.max_thoughts != 0
    problems = read_problems(data.train, need_steps, need_answer, data.columns, "train")
    parts = hold_out(problems, data)
    train, val = parts.sft if is_sft else parts.rl, parts.val
    if need_steps and config.sft.first_stage != 0 and not any(p.steps for p in train):
        raise UserError(
            f"no problem in {data.train} has a step, so SFT would teach no thought. Give "
            "`steps`, or mark them as <<...>> in a GSM8K answer. To train on answers alone, set "
            "`latent.max_thoughts: 0`."
        )
    if data.val:
        columns = data.val_columns or data.columns
        val = read_problems(data.val, False, need_answer, columns, setting="--data.val_columns")
    most = config.eval.max_problems
    evaluated = val[:most] if val else train[: most or _EVALUATED_WITHOUT_VAL]
    read_user_json(config.engine)
    require_installed(config.run.trackers)
    whole = fingerprint(problems)
    trained = whole if train is problems else fingerprint(train)
    fingerprints = {"data.train": trained, "data.val": fingerprint(val) if val else None}
    grader = Grader(config.reward.matcher)
    scorer = None if is_sft else Scorer(config.reward, grader, train, KEYS)
    leaked = overlap(problems, evaluated) if data.val else []
    return Inputs(command, config, train, evaluated, leaked, fingerprints, whole, grader, scorer)
