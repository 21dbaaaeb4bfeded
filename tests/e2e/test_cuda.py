"""The same engine on GPUs. Skipped where there is none."""

import os
import shutil
import sys

import pytest
from support.runs import execute, flags, metrics, rollouts, train

GPUS = os.environ["TEST_GPUS"]
ON_GPU = (
    ["env", "-u", "CUDA_VISIBLE_DEVICES"]
    if GPUS == "all"
    else ["env", f"CUDA_VISIBLE_DEVICES={GPUS}"]
)
_COUNT = "import torch; print(torch.cuda.device_count())"
COUNT = (
    int(execute(*ON_GPU, sys.executable, "-c", _COUNT).split()[-1])
    if shutil.which("nvidia-smi")
    else 0
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not COUNT, reason="needs a GPU")]


def on_gpu(command, settings):
    output = execute(*ON_GPU, "ds-latent", command, *flags(settings), "--nproc", min(COUNT, 2))
    assert "rank 0 on cuda:0" in output
    return output


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("command", ["sft", "rl"])
def test_a_gpu_takes_the_steps_that_a_processor_takes(on_ranks, recipe, tmp_path, command, stage):
    changes = {"train.steps": 2, "train.lr": 1e-5, "engine.zero_stage": stage}
    on_gpu(command, recipe(command, "gpu", changes))
    on_ranks(1, train, command, recipe(command, "cpu", changes))
    gpu, cpu = tmp_path / "gpu", tmp_path / "cpu"
    for found, expected in zip(metrics(gpu), metrics(cpu), strict=True):
        for key in ("loss", "grad_norm"):
            assert found[key] == pytest.approx(expected[key], rel=1e-2, abs=1e-4)
    for step, expected in rollouts(cpu).items():
        assert [r["output"] for r in rollouts(gpu)[step]] == [r["output"] for r in expected]


def test_a_processors_checkpoint_resumes_on_a_gpu_with_offload(on_ranks, recipe, tmp_path):
    on_ranks(2, train, "sft", recipe("sft"), 2)
    short_of_memory = {"engine.offload_optimizer": True, "engine.gradient_checkpointing": True}
    assert "Resuming from step 2" in on_gpu("sft", recipe("sft", "run", short_of_memory))
    assert [line["skipped_updates"] for line in metrics(tmp_path / "run")] == [0] * 4


def test_bf16_clips_no_ratio_at_learning_rate_0(recipe, tmp_path):
    changes = {"engine.precision": "bf16", "train.lr": 0, "rl.latent_gradient": "score"}
    on_gpu("rl", recipe("rl", "run", changes | {"rl.updates_per_step": 2}))
    assert {line["clipped_latents"] for line in metrics(tmp_path / "run") if line["updates"]} == {0}


@pytest.mark.parametrize("stage", [2, 3])
def test_lora_and_a_kl_penalty_train_and_export_in_bf16(recipe, tmp_path, stage):
    changes = {"engine.precision": "bf16", "engine.zero_stage": stage, "model.lora_rank": 2}
    on_gpu(
        "rl", recipe("rl", "run", changes | {"rl.kl_weight": 0.1, "rl.latent_gradient": "mixed"})
    )
    first, *_, last = metrics(tmp_path / "run")
    assert first["kl_to_start_latents"] < 1e-6 < last["kl_to_start_latents"]
    assert "output:" in execute(*ON_GPU, "ds-latent", "generate", tmp_path / "run/model", "1+1")
