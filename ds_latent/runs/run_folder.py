"""The run folder's own files. Only rank 0 writes them."""

import fcntl
import json
import os
import re
import shutil
import socket
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.config.schema import Command
from ds_latent.runs.checkpoints import Checkpoints

FORMAT = 1
MANIFEST = "run.json"
SAVED = "Saved step"
"""Begins the line for a save. launch/train.sbatch looks for it too."""
_MODEL_FILES = ("ds_latent.json", "model.safetensors", "model.safetensors.index.json")

Line = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.log, self.model = path / "config.yaml", path / "train.log", path / "model"
        self.metrics, self.evaluations = path / "metrics.jsonl", path / "eval.jsonl"
        self.rollouts, self.held_out = path / "rollouts", path / "held-out.jsonl"
        self._records = self.config, self.metrics, self.evaluations, self.rollouts, self.held_out
        self._lock_file = path / ".lock"
        self._lock: TextIO | None = None

    def claim(self, command: Command, models: Sequence[str | None]) -> str:
        """Take the folder for a run. Returns the lock's text, which no other folder holds."""
        self.require_usable(command, models)
        holder = self.lock()
        if not (self.path / MANIFEST).exists():
            files.write_manifest(self.path / MANIFEST, FORMAT, {"command": command})
        return holder

    def require_usable(self, command: Command, models: Sequence[str | None]) -> None:
        """It is this command's run folder, or can become one. `models` are the run's sources."""
        if (self.path / MANIFEST).exists():
            self._check_manifest(command)
        elif taken := [path for path in (*self._records, self.log, self.model) if path.exists()]:
            raise UserError(
                f"run.dir: {self.path} is not a run folder, and a run would overwrite "
                f"{taken[0].name} in it. Choose another folder."
            )
        else:
            self._require_apart(models)

    def require_unsaved(self, checkpoints: Checkpoints, models: Sequence[str | None]) -> None:
        """A run without a checkpoint starts over. That must not erase one that once had some."""
        if self.model.exists():
            raise UserError(
                f"{self.path} holds a finished model but no checkpoint to resume from. To "
                f"train it further, use `--model.path {self.model}` and a new `--run.dir`."
            )
        steps = len(read_lines(self.metrics))
        if steps and (self.last_saved() or not checkpoints.spare.exists()):
            raise UserError(
                f"{self.path} holds the records of {steps} steps, but its checkpoints are gone. "
                f"Put them back in {checkpoints.root} to resume, or choose a new run.dir."
            )
        self._require_apart(models)

    def last_saved(self) -> int:
        """The step of the last save, or 0. The log has it for a run of any format."""
        log = self.log.read_text(encoding="utf-8", errors="replace") if self.log.exists() else ""
        return int([0, *re.findall(rf"^\S+ \S+ {SAVED} (\d+) ", log, re.MULTILINE)][-1])

    def set_aside_unless(self, config: str) -> Path | None:
        """Move the records of a try that never saved, unless this config will write them again."""
        if not read_lines(self.metrics) or not self.config.exists():
            return None
        if self.config.read_text(encoding="utf-8") == config:
            return None
        aside = next(p for n in count(1) if not (p := self.path / f"abandoned-{n}").exists())
        aside.mkdir()
        for path in filter(Path.exists, self._records):
            path.rename(aside / path.name)
        return aside

    def owns(self, path: Path) -> bool:
        """Whether a run writes this file, or the folder that it lies in."""
        own = *self._records, self.log, self.model, self.path / MANIFEST, self.path / "checkpoints"
        return any(path.is_relative_to(entry.resolve()) for entry in own)

    def lock(self) -> str:
        """The lock ends with this process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock_file.open("a+")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{self.path} is in use by another job ({self.holder()})") from None
        holder = f"process {os.getpid()} on {socket.gethostname()}, {os.urandom(4).hex()}"
        self._lock.truncate(0)
        self._lock.write(holder)
        self._lock.flush()
        os.fsync(self._lock.fileno())
        return holder

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def clear(self) -> None:
        """Remove all but the lock: NFS cannot remove a folder with an open file in it."""
        for entry in set(self.path.iterdir()) - {self._lock_file}:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def holder(self) -> str | None:
        return self._lock_file.read_text() if self._lock_file.exists() else None

    def rewind(self, step: int | None) -> None:
        """Forget all that came after `step`; with None, everything."""
        last = -1 if step is None else step
        for path in (self.metrics, self.evaluations):
            kept = [line for line in read_lines(path) if line["step"] <= last]
            files.write_text(path, files.json_lines(kept))
        for path in self.rollouts.glob("*"):
            if path.suffix == files.PARTIAL or (path.stem.isdigit() and int(path.stem) > last):
                path.unlink()

    def append(self, path: Path, line: Line) -> None:
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(files.json_lines([line]))
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None

    def write_rollouts(self, step: int, lines: list[Line]) -> None:
        self.rollouts.mkdir(exist_ok=True)
        files.write_text(self.rollouts / f"{step}.jsonl", files.json_lines(lines))

    def sync(self) -> None:
        """A checkpoint must not outlive, in a power cut, the lines that came before it."""
        for path in (self.metrics, self.evaluations):
            files.sync(path)

    def _require_apart(self, models: Sequence[str | None]) -> None:
        """A folder that is both would give its old weights to whoever asks for the run's."""
        is_source = any(model and Path(model).resolve() == self.path.resolve() for model in models)
        if is_source or any((self.path / name).is_file() for name in _MODEL_FILES):
            raise UserError(f"run.dir: {self.path} is a model's folder; give the run its own")

    def _check_manifest(self, command: Command) -> None:
        try:
            found = files.read_manifest(self.path / MANIFEST, FORMAT)["command"]
        except (ValueError, KeyError) as error:
            raise UserError(f"{self.path / MANIFEST} is damaged: {error}") from None
        if found != command:
            raise UserError(
                f"run.dir: {self.path} holds an {found} run; give {command} a folder of its own"
            )


def read_lines(path: Path) -> list[Line]:
    """Without the last line, if a kill cut it short."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line]
    except json.JSONDecodeError as error:
        raise UserError(f"{path} holds a line that is not JSON: {error.doc:.60}") from None


def best_step(evaluations: list[Line]) -> int | None:
    """The first of these with the highest validation accuracy at the latest curriculum stage."""
    rivals = [line for line in evaluations if line["split"] == "val"]
    rivals = [line for line in rivals if line["accuracy"] is not None]
    best = max(rivals, key=lambda line: (line["stage"], line["accuracy"]), default=None)
    return best["step"] if best else None
