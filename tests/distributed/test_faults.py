"""Stops, damaged checkpoints and broken gradients, injected into real runs."""

import json
import os
import re
import shutil
import zlib

import pytest
import torch
from support import tiny
from support.runs import (
    assert_same_run,
    flags,
    lines,
    metrics,
    opened,
    optimizer_state,
    run_command,
    steps_done,
    train,
    weights,
)
from torch.testing import assert_close

from ds_latent import Callback
from ds_latent.common.errors import EXIT_INTERRUPTED, SharedError, UserError
from ds_latent.trainer.validation import EVALUATION_ROUND

LONG = {"train.steps": 10**6}


def stop_inside_the_last_evaluation(world, settings):
    with opened(world, "sft", settings) as loop:
        rounds, roll_out = [], loop.learner.roll_out

        def counted(*arguments):
            rounds.append(loop.step)
            loop.stop.signal = "SIGTERM" if loop.step == loop.target else None
            return roll_out(*arguments)

        loop.learner.roll_out = counted
        return loop.train().model, rounds


def test_a_stop_leaves_an_evaluation_and_the_resume_does_it(on_ranks, recipe, tmp_path):
    val = tiny.write_rows(tmp_path / "val.jsonl", tiny.unseen(2 * EVALUATION_ROUND + 1))
    settings = recipe("sft", "run", {"data.val": str(val), "eval.max_problems": None})
    # Step 0 has two rounds and the transplants.
    assert on_ranks(2, stop_inside_the_last_evaluation, settings) == [(None, [0, 0, 0, 4])] * 2
    assert on_ranks(2, train, "sft", settings) == [0, 0]
    assert [line["step"] for line in lines(tmp_path / "run/eval.jsonl")] == [0, 4]


@pytest.mark.parametrize("damage", ["truncated", "zeroed", "missing", "no manifest"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(on_ranks, recipe, tmp_path, damage):
    changes = {"checkpoint.every": 2, "train.steps": 5}
    on_ranks(2, train, "rl", recipe("rl", "whole", changes))
    on_ranks(2, train, "rl", recipe("rl", "run", changes), 3)
    newest = tmp_path / "run/checkpoints/step-3"
    (shard,) = newest.glob("zero/*rank_1*optim_states.pt")
    if damage == "truncated":
        os.truncate(shard, 1000)
    elif damage == "zeroed":
        content = shard.read_bytes()
        shard.write_bytes(content[:9000] + bytes(100) + content[9100:])
    else:
        (shard := shard if damage == "missing" else newest / "checkpoint.json").unlink()
    on_ranks(2, train, "rl", recipe("rl", "run", changes))
    log = (tmp_path / "run/train.log").read_text()
    assert re.search(rf"step-3 is damaged: .*{shard.name}.*Falling back to step 2", log)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def train_and_lose(world, settings, pattern):
    class Lose(Callback):
        def on_save(self, state, checkpoint):
            if state.step == 3:
                found = list(state.config.run.dir.glob(pattern))
                assert found
                for file in found:
                    file.unlink()

    return train(world, "rl", settings, callbacks=[Lose()])


def test_the_frozen_file_that_all_checkpoints_share_has_a_spare(on_ranks, recipe, models, tmp_path):
    settings, run = recipe("rl", "run", {"checkpoint.every": 1}), tmp_path / "run"
    shared = "checkpoints/step-*/frozen/explainer/model.safetensors"
    on_ranks(1, train, "rl", settings, 2)
    os.truncate(next(run.glob(shared)), 1000)
    assert on_ranks(1, train_and_lose, settings, shared) == [0]
    assert_close(weights(run / "model/explainer"), weights(models["llama"] / "explainer"))


def test_the_spare_is_not_written_through_a_link(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "rl", recipe("rl"), 2)
    (mine := tmp_path / "mine.txt").write_text("mine")
    file = tmp_path / "run/checkpoints/step-2/frozen/policy/config.json"
    file.unlink()
    file.symlink_to(mine)
    with pytest.raises(SharedError, match="no whole checkpoint is left"):
        on_ranks(1, train, "rl", recipe("rl"))
    assert mine.read_text() == "mine"


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(on_ranks, recipe, tmp_path):
    on_ranks(1, train, "rl", recipe("rl"), 2)
    shutil.rmtree(tmp_path / "run/checkpoints/step-2/zero")
    with pytest.raises(SharedError, match="no whole checkpoint is left"):
        on_ranks(1, train, "rl", recipe("rl"))
    assert steps_done(tmp_path / "run") == 2


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_cannot_run_code(on_ranks, recipe, tmp_path):
    on_ranks(2, train, "rl", recipe("rl"), 2)
    checkpoint = tmp_path / "run/checkpoints/step-2"
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    for file in checkpoint.rglob("*.pt"):
        original = file.read_bytes()
        torch.save(Payload(tmp_path / "ran"), file)
        checksum = {f"zero/{file.name}": [file.stat().st_size, zlib.crc32(file.read_bytes())]}
        forged = manifest | {"files": manifest["files"] | checksum}
        (checkpoint / "checkpoint.json").write_text(json.dumps(forged))
        with pytest.raises(UserError, match=f"{file.name} holds more than tensors"):
            on_ranks(2, train, "rl", recipe("rl"))
        file.write_bytes(original)
    assert not (tmp_path / "ran").exists()


def train_with_nan(world, settings, broken_steps):
    with opened(world, "sft", settings) as loop:

        def spoil(_, __, logits):
            if logits.requires_grad and loop.step in broken_steps and world.rank == world.size - 1:
                logits.register_hook(lambda gradient: gradient * torch.nan)

        loop.learner.reasoner.policy.stop_head.register_forward_hook(spoil)
        return loop.train().step


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("stage", "offload"), [*((n, False) for n in range(4)), (2, True), (3, True)]
)
def test_a_nan_gradient_skips_its_update(on_ranks, recipe, tmp_path, stage, offload, precision):
    changes = {"engine.zero_stage": stage, "engine.precision": precision, "train.steps": 3}
    changes |= {"engine.offload_optimizer": offload, "checkpoint.every": 1, "checkpoint.keep": 3}
    assert on_ranks(2, train_with_nan, recipe("sft", "run", changes), [2]) == [3, 3]
    run = tmp_path / "run"
    found = [(line["skipped_updates"], line["grad_norm"] is None) for line in metrics(run)]
    assert found == [(0, False), (1, True), (0, False)]
    assert_close(*(optimizer_state(run / f"checkpoints/step-{n}") for n in (1, 2)), rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in weights(run / "model").values())


def test_several_nan_gradients_in_a_row_stop_the_run(on_ranks, recipe):
    with pytest.raises(SharedError, match="stopped at step 10: 5 gradients in a row"):
        on_ranks(1, train_with_nan, recipe("sft", "run", LONG), [1, 2, 3, 4, 6, 7, 8, 9, 10])


def test_a_time_limit_stops_the_run(on_ranks, recipe, tmp_path):
    settings = recipe("rl", "run", LONG | {"run.max_minutes": 0.01})
    assert on_ranks(2, run_command, "rl", *flags(settings)) == [EXIT_INTERRUPTED] * 2
    assert "by the time limit (run.max_minutes: 0.01)" in (tmp_path / "run/train.log").read_text()
