"""A run, opened on every rank: its folder claimed, and its model under DeepSpeed."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from ds_latent.common import files
from ds_latent.common.errors import SharedError, UserError
from ds_latent.config.loading import dump_config
from ds_latent.config.schema import Config
from ds_latent.distributed.shards import Shards
from ds_latent.distributed.world import World
from ds_latent.distributed.zero import DTYPES, Engine, has_fast_bf16
from ds_latent.model.decoding import Request
from ds_latent.model.io.folder import read_explainer
from ds_latent.model.io.weights import LM_PREFIX
from ds_latent.model.policy import Policy
from ds_latent.model.reasoner import Generation, LatentReasoner
from ds_latent.model.spec import EXPLAINER, POLICY, ModelSpec
from ds_latent.runs.checkpoints import FROZEN, Checkpoints
from ds_latent.runs.console import Console
from ds_latent.runs.resume import differences
from ds_latent.runs.run_folder import RunFolder
from ds_latent.trainer import build
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.setup import Start, fresh_start, resumed_start

# A network file system may take this long to show one host what another wrote.
_SECONDS_TO_SEE_FOLDER = 10


class Run:
    start: Start
    config: Config
    """The inputs' config, with every default filled in."""
    reasoner: LatentReasoner
    engine: Engine
    explainer_engine: Engine | None = None
    """In SFT, `engine` itself. None if nothing reads thoughts."""
    reference: Policy | None = None
    """The starting policy, for a KL penalty."""
    reference_engine: Engine | None = None

    def __init__(self, world: World, inputs: Inputs, console: Console) -> None:
        self.world, self.inputs, self.console = world, inputs, console
        self.folder = RunFolder(inputs.config.run.dir)
        self.checkpoints = Checkpoints(inputs.config.run.dir)
        self._require_same_inputs()
        try:
            self._open()
        except UserError:
            self.folder.release()
            raise

    def _open(self) -> None:
        world, inputs, console = self.world, self.inputs, self.console
        holder = world.first(lambda: self.folder.claim(inputs.command))
        world.each(lambda: self._require_shared_folder(holder))
        console.log = self.folder.log
        console.say(world.describe())

        self._bf16_everywhere = all(world.gather(has_fast_bf16(world.device)))
        self.start = world.first(self._find_start)
        self.config = self.start.config
        saved = self.start.checkpoint
        shards = world.each(lambda: Shards(saved.folder) if saved else None)
        self.reasoner = world.each(lambda: self._build(shards))
        self.reasoner.token_budget = self.config.engine.decode_token_budget
        self.enter_stage(self.start.step)
        self._start_engines()
        if shards:
            self.engine.restore_optimizer(shards)

    def enter_stage(self, step: int) -> None:
        self.reasoner.spec = self.reasoner.spec.at_stage(self.start.plan.stage(step))

    def roll_out(self, requests: Sequence[Request], temperature: float | None) -> list[Generation]:
        return self.engine.infer(lambda ranks: self.reasoner.roll_out(requests, temperature, ranks))

    def explain(self, generations: Sequence[Generation]) -> None:
        """Does nothing in an RL run whose rewards read no thoughts."""
        if self.explainer_engine:
            self.explainer_engine.infer(lambda ranks: self.reasoner.explain(generations, ranks))

    def rewind(self) -> None:
        """On rank 0: make the folder say what it said when the starting checkpoint was saved."""
        self.checkpoints.tidy(self.start.step)
        self.folder.rewind(self.start.step if self.start.checkpoint else None)
        files.write_text(self.folder.config, dump_config(self.config))
        if self.config.data.val_share:
            rows = ({"question": p.question, "answer": p.answer} for p in self.inputs.val)
            files.write_text(self.folder.held_out, files.json_lines(rows))

    def close(self) -> None:
        for engine in filter(None, {self.engine, self.explainer_engine, self.reference_engine}):
            engine.close()
        self.folder.release()

    def _require_same_inputs(self) -> None:
        own = self.inputs.config.flat() | self.inputs.fingerprints
        first, *others = self.world.gather(own | {"the command": self.inputs.command})
        for rank, other in enumerate(others, 1):
            if found := differences(first, other, "{} is {!r} there and {!r} here"):
                host = self.world.hosts[rank]
                raise SharedError(f"rank {rank} on {host} differs from rank 0: {found}")

    def _require_shared_folder(self, holder: str) -> None:
        deadline = time.monotonic() + _SECONDS_TO_SEE_FOLDER
        while not self.world.is_first and self.folder.holder() != holder:
            if time.monotonic() > deadline:
                raise UserError(
                    f"{self.folder.path.resolve()} is not the folder that rank 0 sees. "
                    "run.dir must be on a file system that all hosts share."
                )
            time.sleep(0.2)

    def _find_start(self) -> Start:
        if checkpoint := self.checkpoints.newest(warn=self.console.say):
            return resumed_start(self.inputs, checkpoint)
        if self.folder.model.exists():
            raise UserError(
                f"{self.folder.path} holds a finished model but no checkpoint to resume from. To "
                f"train it further, use `--model.path {self.folder.model}` and a new `--run.dir`."
            )
        start, spec = fresh_start(self.inputs, "bf16" if self._bf16_everywhere else "fp32")
        spec.write(files.empty_folder(self.checkpoints.spare) / FROZEN)
        return start

    def _build(self, shards: Shards | None) -> LatentReasoner:
        command, model, frozen = self.inputs.command, self.config.model, self._frozen
        spec = ModelSpec.read(frozen, self.start.settings)
        if not self.world.is_first:
            reasoner = build.blank_reasoner(spec, DTYPES[self.start.precision])
        elif shards:
            reasoner = build.blank_reasoner(spec, torch.float32)
            for name, part in build.trained_parts(reasoner, command).items():
                build.fill_from_checkpoint(part, name, frozen, shards, model)
            if command == "rl" and reasoner.explainer:
                reasoner.explainer = read_explainer(frozen, reasoner.policy.width)
            return reasoner
        else:
            reasoner = build.starting_reasoner(spec, self.config)
            build.freeze(reasoner, command, self.config, frozen)
        for part in build.trained_parts(reasoner, command).values():
            build.adapt(part, model)
        return reasoner

    def _build_reference(self) -> Policy:
        policy = build.blank_policy(self.reasoner.spec, DTYPES[self.start.precision])
        if self.world.is_first:
            build.fill_from_start(policy, POLICY, self._frozen)
        return policy.eval()

    @property
    def _frozen(self) -> Path:
        saved = self.start.checkpoint
        return (saved.folder if saved else self.checkpoints.spare) / FROZEN

    def _start_engines(self) -> None:
        reasoner, is_rl = self.reasoner, self.inputs.command == "rl"
        if self.config.engine.gradient_checkpointing:
            build.recompute_layers(reasoner)
        shared = self.world, self.config, self.start.precision
        self.engine = Engine(build.trained_parts(reasoner, self.inputs.command), *shared)
        if is_rl and (factor := self.config.rl.head_lr_factor) not in (None, 1):
            self.engine.scale_lr(lambda name: not name.startswith(f"{POLICY}.{LM_PREFIX}"), factor)
        if not self.inputs.needs_explainer:
            reasoner.explainer = None
        elif is_rl and reasoner.explainer:
            parts = {EXPLAINER: reasoner.explainer}
            self.explainer_engine = Engine(parts, *shared, trainable=False)
        else:
            self.explainer_engine = self.engine
        if is_rl and self.config.rl.kl_weight:
            self.reference = self.world.each(self._build_reference)
            self.reference_engine = Engine({POLICY: self.reference}, *shared, trainable=False)
        reasoner.eval()
