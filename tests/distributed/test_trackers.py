"""TensorBoard, and Weights & Biases offline, across a resume."""

import json
import os
import shutil
import struct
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


def wandb_rows(log):
    """The history in an offline file: a header, then checksummed fragments in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = log.read_bytes(), 7, b""
    while at < len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        if (left := -at % 2**15) < 7:
            at += left
        if kind in (1, 4):  # a whole record, or its last fragment
            items, record = Record.FromString(record).history.item, b""
            yield {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}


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
    rows = [row for log in logs for row in wandb_rows(log)]
    assert [(row["step"], row["grad_norm"]) for row in rows if "grad_norm" in row] == [
        (line["step"], line["grad_norm"]) for line in metrics(run)
    ]
    assert [row["step"] for row in rows if "eval/accuracy" in row] == [0, 4]
