"""How a run ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    run: Path
    """The run folder."""
    model: Path | None
    """The model folder. None if the run was stopped short, and the same call resumes it."""
    step: int
    stopped_by: str | None
    """Why it ended before its target: a callback's reason, or the time limit."""
    evaluation: dict[str, Any] | None
    """The last line of eval.jsonl."""
