"""Callbacks: code that watches a run, and may end it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_latent.config.schema import Config

if TYPE_CHECKING:
    from ds_latent.model.generation import Generation


@dataclass
class State:
    """A run, as its callbacks see it."""

    config: Config
    rank: int
    step: int
    target: int
    evaluations: list[dict[str, Any]]
    """The lines of eval.jsonl so far, also those from before a resume."""
    generate: Callable[..., list["Generation"]]
    """`LatentReasoner.generate` on the present weights. All ranks must make the same call."""
    stop_reason: str | None = None

    def stop(self, reason: str = "a callback") -> None:
        """End the run at this step, which is evaluated, saved and exported. One rank suffices."""
        self.stop_reason = self.stop_reason or reason


class Callback:
    """Every rank calls its own, with the same figures. Write files only where `state.rank` is 0."""

    def on_start(self, state: State) -> None:
        """Before a job's first step, also after a resume."""

    def on_step(self, state: State, metrics: dict[str, Any]) -> None:
        """With the step's line of metrics.jsonl."""

    def on_evaluation(self, state: State, scores: dict[str, Any]) -> None:
        """With the new line of eval.jsonl."""

    def on_save(self, state: State, checkpoint: Path) -> None:
        """Once the checkpoint is whole."""

    def on_end(self, state: State, model: Path | None) -> None:
        """With the model folder, or None if the run was stopped before it had one."""

    def state_dict(self) -> dict[str, Any]:
        """JSON data for checkpoints to keep. Rank 0's counts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On a resume, before `on_start`."""
