"""The run folder's own files. Only rank 0 writes them."""

import fcntl
import json
import os
import shutil
import socket
from pathlib import Path
from typing import Any, TextIO

from ds_latent.common import files
from ds_latent.common.errors import UserError
from ds_latent.config.schema import Command

FORMAT = 1
MANIFEST = "run.json"

Line = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.log, self.model = path / "config.yaml", path / "train.log", path / "model"
        self.metrics, self.evaluations = path / "metrics.jsonl", path / "eval.jsonl"
        self.rollouts, self.held_out = path / "rollouts", path / "held-out.jsonl"
        self._lock_file = path / ".lock"
        self._lock: TextIO | None = None

    def claim(self, command: Command) -> str:
        """Take the folder for a run. Returns the lock's text, which no other folder holds."""
        manifest = self.path / MANIFEST
        ours = [self.config, self.log, self.model, self.metrics, self.evaluations]
        ours += [self.rollouts, self.held_out]
        if not manifest.exists() and (taken := [path for path in ours if path.exists()]):
            raise UserError(
                f"run.dir: {self.path} is not a run folder, and a run would overwrite "
                f"{taken[0].name} in it. Choose another folder."
            )
        holder = self.lock()
        if manifest.exists():
            self._check_manifest(command)
        else:
            files.write_manifest(manifest, FORMAT, {"command": command})
        return holder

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
    """The first step with the highest validation accuracy at the latest curriculum stage."""
    rivals = [line for line in evaluations if line["split"] == "val" and line["step"] > 0]
    rivals = [line for line in rivals if line["accuracy"] is not None]
    best = max(rivals, key=lambda line: (line["stage"], line["accuracy"]), default=None)
    return best["step"] if best else None
