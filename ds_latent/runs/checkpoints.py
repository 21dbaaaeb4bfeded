"""Checkpoint folders: whole or absent, and complete in themselves.

checkpoint.json   format, library versions, the run's state, and each file's size and checksum
zero/, latest     DeepSpeed's checkpoint of the trained parts, and pieces.json, a map of it
seen.safetensors  hashes of the questions that the model has been trained on so far
frozen/           configurations, tokenizers and a frozen explainer, hard-linked between saves
frozen/start/     the starting weights, where LoRA or a KL penalty needs them

Linked files are damaged together, so the run keeps a spare of frozen/ that shares none with them.
"""

import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ds_latent.common import files
from ds_latent.common.errors import UserError, first_line
from ds_latent.data.seen import write_seen

if TYPE_CHECKING:
    from ds_latent.distributed.world import World
    from ds_latent.distributed.zero import Engine

FORMAT = 3
MANIFEST = "checkpoint.json"
FROZEN = "frozen"
START = "start"

Checksums = dict[str, list[int]]
"""Each file's size and CRC-32, by its path in the checkpoint."""


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]
    checksums: Checksums

    @staticmethod
    def read(folder: Path) -> "Checkpoint":
        """The manifest alone; `verify` checks the files."""
        try:
            manifest = files.read_manifest(folder / MANIFEST, FORMAT)
            return Checkpoint(folder, manifest["step"], manifest["state"], manifest["files"])
        except (FileNotFoundError, ValueError, KeyError):
            raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST} is lost") from None

    def verify(self, spare: Path | None = None) -> "Checkpoint":
        """A damaged file is replaced if the folder `spare` has it whole."""
        for name, checksum in self.checksums.items():
            if not (fault := _fault(self.folder / name, checksum)):
                continue
            # Someone else's manifest or links must not make this write outside the checkpoint.
            is_inside = (self.folder / name).resolve().is_relative_to(self.folder.resolve())
            if spare is None or not is_inside or _fault(spare / name, checksum):
                raise DamagedCheckpoint(f"{self.folder} is damaged: {name} {fault}")
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(spare / name, self.folder / name)
        return self


class Checkpoints:
    """RUN/checkpoints."""

    def __init__(self, run: Path) -> None:
        self.root = run / "checkpoints"
        self.spare = self.root / ".spare"
        self._frozen: Checksums | None = None

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", entry.name) for entry in self.root.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint; None if none was ever saved."""
        faults = []
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.read(self.folder(step)).verify(self.spare)
            except DamagedCheckpoint as fault:
                faults.append(str(fault))
                continue
            for message in faults:
                warn(f"{message}. Falling back to step {step}.")
            self._frozen = {n: s for n, s in checkpoint.checksums.items() if n.startswith(FROZEN)}
            return checkpoint
        if faults:
            raise UserError(f"no whole checkpoint is left: {'; '.join(faults)}")
        return None

    def newest_state(self) -> dict[str, Any] | None:
        """From the newest manifest that can be read, without a look at its files."""
        for step in reversed(self.steps()):
            with suppress(DamagedCheckpoint):
                return Checkpoint.read(self.folder(step)).state
        return None

    def is_cut_by_rank(self) -> bool:
        """Whether the run began in format 1 or 2, whose hold-out it then keeps."""
        state = self.newest_state()
        return state is not None and state.get("cut_by_rank", True)

    def tidy(self, step: int) -> None:
        """Before going on from `step`: drop unfinished saves and set later, damaged ones aside."""
        for draft in self.root.glob(f".*{files.PARTIAL}"):
            shutil.rmtree(draft, ignore_errors=True)
        for later in (s for s in self.steps() if s > step):
            aside = self.root / f"damaged-step-{later}"
            shutil.rmtree(aside, ignore_errors=True)
            self.folder(later).rename(aside)

    def save(
        self,
        world: "World",
        engine: "Engine",
        step: int,
        state: dict[str, Any],
        seen: np.ndarray | None,
    ) -> None:
        draft = files.partial(self.folder(step))
        world.first(lambda: files.empty_folder(draft))
        try:
            engine.save(draft)
        except (OSError, RuntimeError) as error:
            # torch reports a full disk as a failed position check.
            if shutil.disk_usage(self.root).free > 2**20 and not isinstance(error, OSError):
                raise
            raise self._failed(draft, step, error) from None
        own = world.each(lambda: self._check_shards(draft, step, world.rank))
        shards = {name: checksum for found in world.gather(own) for name, checksum in found.items()}
        world.first(lambda: self._publish(draft, step, state, seen, shards))

    def prune(self, keep: int, best: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != best:
                files.remove_folder(self.folder(step))

    def _check_shards(self, draft: Path, step: int, rank: int) -> Checksums:
        # On a network file system, only the host that wrote a file can flush it.
        own = list(draft.rglob(f"*_pp_rank_{rank}_*"))
        try:
            for file in own:
                files.sync(file)
            return _checksums(draft, own)
        except OSError as error:
            raise self._failed(draft, step, error) from None

    def _publish(
        self,
        draft: Path,
        step: int,
        state: dict[str, Any],
        seen: np.ndarray | None,
        shards: Checksums,
    ) -> None:
        try:
            write_seen(draft, seen)
            others = (f for f in draft.rglob("*") if str(f.relative_to(draft)) not in shards)
            checksums = shards | _checksums(draft, others) | self._add_frozen(draft)
            content = {"step": step, "state": state, "files": checksums}
            files.write_manifest(draft / MANIFEST, FORMAT, content)
            files.publish_folder(draft, self.folder(step))
        except OSError as error:
            raise self._failed(draft, step, error) from None

    def _add_frozen(self, draft: Path) -> Checksums:
        self._frozen = self._frozen or _checksums(self.spare, self.spare.rglob("*"))
        folders = [*(self.folder(step) for step in reversed(self.steps())), self.spare]
        for name, (size, _) in self._frozen.items():
            whole = (
                f for f in folders if (f / name).exists() and (f / name).stat().st_size == size
            )
            if (source := next(whole, None)) is None:
                raise FileNotFoundError(f"no whole copy of {name} is left in {self.root}")
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copy if source == self.spare else _link)(source / name, draft / name)
        return self._frozen

    def _failed(self, draft: Path, step: int, error: Exception) -> UserError:
        full = shutil.disk_usage(self.root).free <= 2**20
        shutil.rmtree(draft, ignore_errors=True)
        reason = f"the disk of {self.root} is full" if full else first_line(error)
        intact = f" Step {self.steps()[-1]} is intact." if self.steps() else ""
        return UserError(f"cannot save step {step}: {reason}.{intact}")


def _checksums(folder: Path, entries: Iterable[Path]) -> Checksums:
    found = (entry for entry in sorted(entries) if entry.is_file())
    return {str(file.relative_to(folder)): [file.stat().st_size, _crc(file)] for file in found}


def _fault(file: Path, checksum: list[int]) -> str | None:
    size, crc = checksum
    if not file.is_file():
        return "is missing"
    if file.stat().st_size != size:
        return f"has {file.stat().st_size} bytes instead of {size}"
    return None if _crc(file) == crc else "has the wrong checksum"


def _crc(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy(source, target)
