"""The wheel, `init`, the model card, and a model by its hub name."""

import glob
import os
import shutil
import sys

import pytest
from support.runs import (
    REPOSITORY,
    execute,
)

from ds_latent import LatentReasoner


def test_the_wheel_brings_its_recipes_and_init_overwrites_nothing(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("ds_latent", "configs", "launch"):
        shutil.copytree(REPOSITORY / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    site, home = tmp_path / "site", tmp_path / "home"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    execute(*pip, "--target", site, source)

    def shipped(root):
        found = glob.glob("**", root_dir=root, recursive=True)  # noqa: PTH207  Follows links.
        return {path for path in found if "__pycache__" not in path}

    assert shipped(site / "ds_latent") == shipped(REPOSITORY / "ds_latent")
    (home / "launch").mkdir(parents=True)
    (home / "launch/hostfile").write_text("mine")
    output = execute(
        sys.executable, "-m", "ds_latent", "init", cwd=home, env={"PYTHONPATH": str(site)}
    )
    assert "kept   launch/hostfile" in output
    assert (home / "launch/hostfile").read_text() == "mine"
    assert all(shipped(home / name) == shipped(REPOSITORY / name) for name in ("configs", "launch"))
    assert os.access(home / "launch/deepspeed.sh", os.X_OK)


@pytest.mark.parametrize(("name", "status"), [("lab/thinker", 0), ("lab/other", 2)])
def test_a_hub_name_loads_through_the_hubs_cache(models, tmp_path, name, status):
    cached, commit = tmp_path / "models--lab--thinker", "0" * 40
    shutil.copytree(models["llama"], cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    env = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    output = execute("ds-latent", "generate", name, "1+1", env=env, status=status)
    (expected,) = LatentReasoner.from_pretrained(models["llama"]).generate("1+1")
    assert ("no ds-latent model on the hub" if status else f"output: {expected.output}") in output


def test_answering_does_not_import_deepspeed(models):
    script = (
        "import sys; from ds_latent import LatentReasoner;"
        "LatentReasoner.from_pretrained(sys.argv[1]).generate(['1+1']);"
        "assert 'deepspeed' not in sys.modules"
    )
    execute(sys.executable, "-c", script, models["llama"])
