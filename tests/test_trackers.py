"""TensorBoard, and Weights & Biases offline, across a resume."""

import os
import shutil
from unittest.mock import patch

import pytest
from support.runs import metrics, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def train_offline(world, settings, home, stop_at=None):
    folders = {f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")}
    with patch.dict(os.environ, folders, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"):
        status = train(world, "rl", settings, stop_at)
        if world.is_first:
            import wandb

            wandb.teardown()
        return status


def test_a_resume_continues_the_same_run_in_both(on_ranks, recipe, tmp_path):
    run, changes = tmp_path / "run", {"run.trackers": "tensorboard,wandb", "checkpoint.every": 2}
    on_ranks(2, train_offline, recipe("rl", "run", changes), tmp_path, 3)
    # As after a crash: step 3 was logged, and is taken again.
    shutil.rmtree(run / "checkpoints/step-3")
    on_ranks(2, train_offline, recipe("rl", "run", changes), tmp_path)

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward")] == [
        (line["step"], pytest.approx(line["reward"])) for line in metrics(run)
    ]
    assert [event.step for event in events.Scalars("eval/accuracy")] == [0, 4]

    logs = sorted((run / "wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{(run / 'wandb-id').read_text()}.wandb"}
    stored = b"".join(log.read_bytes() for log in logs)
    assert all(repr(line["grad_norm"]).encode() in stored for line in metrics(run))
