"""The wheel, `init`, the model card, and a model by its hub name."""

import glob
import os
import shutil
import sys

import pytest
import yaml
from support.runs import REPOSITORY, execute, lines, train

from ds_latent import LatentReasoner
from ds_latent.cli import main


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


def test_an_export_has_a_card_and_can_leave_the_explainer_out(
    on_ranks, recipe, data, tmp_path, monkeypatch
):
    on_ranks(1, train, "rl", recipe("rl", "run", {"data.val": str(data)}))
    monkeypatch.chdir(tmp_path)
    assert main(["export", "run", "small", "--no-explainer"]) == 0
    card = (tmp_path / "small/README.md").read_text()
    assert "from `llama`, last by RL up to step 4" in card
    assert "On 3 validation problems" in card
    assert f"| {lines(tmp_path / 'run/eval.jsonl')[-1]['n_thoughts']:.2f}" in card
    assert not any(str(path) in card for path in (tmp_path.parent, REPOSITORY))
    code, recipe_text = (block.partition("\n")[2] for block in card.split("```")[1::2])
    assert yaml.safe_load(recipe_text)["rl"]["group_size"] == 4
    exec(code, names := {})
    (whole,) = LatentReasoner.from_pretrained("run/model").generate("Your question")
    assert (names["result"].output, names["result"].thoughts) == (whole.output, None)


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
