"""Checkpoint folders: whole or absent, and complete in themselves.

checkpoint.json   format, library versions, the run's state, and every file's size
zero/, latest     DeepSpeed's checkpoint of the trained parts, and pieces.json, a map of it
frozen/           configurations, tokenizers and a frozen explainer, hard-linked between saves
"""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_latent import files
from ds_latent.errors import UserError, first_line

if TYPE_CHECKING:
    from ds_latent.engine.world import World
    from ds_latent.engine.zero import Engine

FORMAT = 1
MANIFEST = "checkpoint.json"
FROZEN = "frozen"


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]

    @staticmethod
    def read(folder: Path) -> "Checkpoint":
        try:
            manifest = files.read_manifest(folder / MANIFEST, FORMAT)
            for name, size in manifest["sizes"].items():
                if (found := (folder / name).stat().st_size) != size:
                    raise ValueError(f"{name} has {found} bytes instead of {size}")
            return Checkpoint(folder, manifest["step"], manifest["state"])
        except FileNotFoundError as error:
            reason = f"{Path(error.filename).relative_to(folder)} is missing"
        except (ValueError, KeyError) as error:
            reason = str(error)
        raise DamagedCheckpoint(f"{folder} is damaged: {reason}")


class Checkpoints:
    """RUN/checkpoints."""

    def __init__(self, run: Path) -> None:
        self.root = run / "checkpoints"
        self.first_frozen = self.root / f".{FROZEN}"
        """Where frozen/ waits for the first checkpoint."""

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
                checkpoint = Checkpoint.read(self.folder(step))
            except DamagedCheckpoint as fault:
                faults.append(str(fault))
                continue
            for message in faults:
                warn(f"{message}. Falling back to step {step}.")
            return checkpoint
        if faults:
            raise UserError(f"no whole checkpoint is left: {'; '.join(faults)}")
        return None

    def tidy(self, step: int) -> None:
        """Before going on from `step`: drop unfinished saves and set later, damaged ones aside."""
        for draft in self.root.glob(f".*{files.PARTIAL}"):
            shutil.rmtree(draft)
        for later in (s for s in self.steps() if s > step):
            aside = self.root / f"damaged-step-{later}"
            shutil.rmtree(aside, ignore_errors=True)
            self.folder(later).rename(aside)

    def save(self, world: "World", engine: "Engine", step: int, state: dict[str, Any]) -> None:
        draft = files.partial(self.folder(step))
        world.first(lambda: files.empty_folder(draft))
        try:
            engine.save(draft)
        except (OSError, RuntimeError) as error:
            # torch reports a full disk as a failed position check.
            if shutil.disk_usage(self.root).free > 2**20 and not isinstance(error, OSError):
                raise
            raise self._failed(draft, step, error) from None
        world.each(lambda: self._flush(draft, step))
        world.first(lambda: self._publish(draft, step, state))

    def prune(self, keep: int, best: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != best:
                files.remove_folder(self.folder(step))

    def _flush(self, draft: Path, step: int) -> None:
        # On a network file system, only the host that wrote a file can flush it.
        try:
            for file in draft.rglob("*.pt"):
                files.sync(file)
        except OSError as error:
            raise self._failed(draft, step, error) from None

    def _publish(self, draft: Path, step: int, state: dict[str, Any]) -> None:
        earlier = self.steps()
        frozen = self.folder(earlier[-1]) / FROZEN if earlier else self.first_frozen
        try:
            shutil.copytree(frozen, draft / FROZEN, copy_function=_link)
            written = (file for file in sorted(draft.rglob("*")) if file.is_file())
            sizes = {str(file.relative_to(draft)): file.stat().st_size for file in written}
            content = {"step": step, "state": state, "sizes": sizes}
            files.write_manifest(draft / MANIFEST, FORMAT, content)
            files.publish_folder(draft, self.folder(step))
        except OSError as error:
            raise self._failed(draft, step, error) from None
        shutil.rmtree(self.first_frozen, ignore_errors=True)

    def _failed(self, draft: Path, step: int, error: Exception) -> UserError:
        full = shutil.disk_usage(self.root).free <= 2**20
        shutil.rmtree(draft, ignore_errors=True)
        reason = f"the disk of {self.root} is full" if full else first_line(error)
        intact = f" Step {self.steps()[-1]} is intact." if self.steps() else ""
        return UserError(f"cannot save step {step}: {reason}.{intact}")


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy(source, target)
