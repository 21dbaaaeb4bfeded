"""A run, opened on every rank: its folder claimed, its start found, and its learner built."""

import time
from contextlib import ExitStack, closing

from ds_latent.common import files
from ds_latent.common.errors import SharedError, UserError
from ds_latent.common.progress import working
from ds_latent.config.loading import dump_config
from ds_latent.data.seen import union
from ds_latent.distributed.shards import Shards
from ds_latent.distributed.world import World
from ds_latent.distributed.zero import has_fast_bf16
from ds_latent.runs.checkpoints import FROZEN, Checkpoints
from ds_latent.runs.console import Console
from ds_latent.runs.resume import differences
from ds_latent.runs.run_folder import RunFolder
from ds_latent.trainer.build import build_networks
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.learner import Learner
from ds_latent.trainer.start import Start, find_start

# A network file system may take this long to show one host what another wrote.
_SECONDS_TO_SEE_FOLDER = 10


class Run:
    def __init__(self, world: World, inputs: Inputs, console: Console) -> None:
        self.world, self.inputs, self.console = world, inputs, console
        self.folder = RunFolder(inputs.config.run.dir)
        self.checkpoints = Checkpoints(inputs.config.run.dir)
        self._require_same_inputs()
        with ExitStack() as opened:
            opened.callback(self.folder.release)
            self._claim_folder()
            with working(f"Checking {inputs.config.model.path} against the data"):
                is_bf16_fast = all(world.gather(has_fast_bf16(world.device)))
                self.start = world.first(lambda: self._find_start(is_bf16_fast))
            self.config = self.start.config
            self.validation = self.start.validation(inputs)
            with working("Loading the model"):
                self.learner = self._open_learner(opened)
            self.close = opened.pop_all().close

    def enter_stage(self, step: int) -> None:
        self.learner.reasoner.spec = self.learner.spec.at_stage(self.start.plan.stage(step))

    def rewind(self) -> None:
        """On rank 0: make the folder say what it said when the starting checkpoint was saved."""
        config = dump_config(self.config)
        self.checkpoints.tidy(self.start.step)
        if not self.start.checkpoint and (aside := self.folder.set_aside_unless(config)):
            self.console.say(f"An earlier try had other settings. Its records are now in {aside}")
        self.folder.rewind(self.start.step if self.start.checkpoint else None)
        files.write_text(self.folder.config, config)
        if self.config.data.val_share:
            rows = ({"question": p.question, "answer": p.answer} for p in self.inputs.data.val)
            files.write_text(self.folder.held_out, files.json_lines(rows))

    def save(self, step: int, state: dict[str, object]) -> None:
        """`state` is the loop's own, beside the run's."""
        engine, inputs = self.learner.engine, self.inputs
        state = state | self.start.state(inputs, self.learner.spec.settings)
        state |= {"ranks": self.world.size, "zero_stage": engine.stage}
        seen = union(self.start.seen, inputs.data.hashes[inputs.order.drawn(step)])
        self.world.first(self.folder.sync)
        self.checkpoints.save(self.world, engine, step, state, seen)

    def _claim_folder(self) -> None:
        model = self.inputs.config.model
        sources = [model.path, model.explainer]
        holder = self.world.first(lambda: self.folder.claim(self.inputs.command, sources))
        self.world.each(lambda: self._require_shared_folder(holder))
        self.console.log = self.folder.log
        self.console.say(self.world.describe())

    def _find_start(self, is_bf16_fast: bool) -> Start:
        warn = self.console.say
        start, spec = find_start(
            self.inputs, self.checkpoints, "bf16" if is_bf16_fast else "fp32", warn
        )
        if not start.checkpoint:
            with files.writing(self.checkpoints.spare):
                spec.write(files.empty_folder(self.checkpoints.spare) / FROZEN)
        return start

    def _open_learner(self, opened: ExitStack) -> Learner:
        world, start, saved = self.world, self.start, self.start.checkpoint
        frozen = (saved.folder if saved else self.checkpoints.spare) / FROZEN
        shards = world.each(lambda: Shards(saved.folder) if saved else None)
        networks = world.each(
            lambda: build_networks(self.inputs, start, frozen, shards, world.is_first)
        )
        learner = opened.enter_context(
            closing(Learner(world, self.config, start.precision, networks))
        )
        learner.reasoner.spec = learner.spec.at_stage(start.plan.stage(start.step))
        learner.method.start(learner)
        if shards:
            learner.engine.restore_optimizer(shards)
        return learner

    def _require_same_inputs(self) -> None:
        inputs = self.inputs
        own = inputs.config.flat() | inputs.data.fingerprints | {"the command": inputs.command}
        first, *others = self.world.gather(own)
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
