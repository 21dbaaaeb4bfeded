"""Folders written in each released format still open. Never regenerate tests/stored."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.runs import metrics, train

from ds_latent import LatentReasoner
from ds_latent.config.loading import load_config

STORED = sorted(path.parent for path in (Path(__file__).parents[1] / "stored").glob("*/*/run.json"))


def resume(world, folder):
    before = Path.cwd()
    os.chdir(folder.parent)
    try:
        command = folder.name.partition("-")[0]
        config = load_config(command, folder / "config.yaml", {"train.steps": 4})
        return train(world, command, config.flat())
    finally:
        os.chdir(before)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_run_answers_and_resumes_as_it_did(on_ranks, tmp_path, stored):
    run = shutil.copytree(stored.parent, tmp_path / "copy") / stored.name
    expected = json.loads((run.parent / "expected.json").read_text())[run.name]
    results = LatentReasoner.from_pretrained(run / "model").generate(["7+5"] * 6, temperature=1)
    assert [[result.output, result.thoughts] for result in results] == expected["said"]
    assert on_ranks(2, resume, run) == [0, 0]
    assert [m["grad_norm"] for m in metrics(run)] == pytest.approx(expected["grad_norms"], rel=1e-3)
