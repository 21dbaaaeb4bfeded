import os

import pytest
import torch
from hypothesis import settings

from ds_latent.cli import main
from ds_latent.common.environment import library_defaults

os.environ.update(library_defaults())
settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")
# e2e/test_cuda.py gives the GPUs back to the commands that it starts.
os.environ["TEST_GPUS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Runs are compared bit for bit, and the number of threads decides how sums round.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

from support import tiny  # noqa: E402
from support.ranks import Ranks  # noqa: E402
from support.runs import REWARDS  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["DS_LATENT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("data-sets"))


@pytest.fixture(scope="session")
def on_ranks():
    """on_ranks(size, function, *arguments)"""
    pools = {}
    yield lambda size, *call: pools.setdefault(size, Ranks(size))(*call)
    for pool in pools.values():
        pool.stop()


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return {name: tiny.write_lm(root / name, name) for name in tiny.ARCHITECTURES}


@pytest.fixture(scope="session")
def models(bases, tmp_path_factory):
    """Untrained model folders."""
    root = tmp_path_factory.mktemp("models")
    for name in ("gpt2", "llama"):
        tiny.make_reasoner(bases[name]).save_pretrained(root / name)
    return {folder.name: folder for folder in root.iterdir()}


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "train.jsonl", tiny.arithmetic(50))


@pytest.fixture(scope="session")
def val(data):
    """20 problems that `data` lacks."""
    return tiny.write_rows(data.with_name("val.jsonl"), tiny.unseen(20))


@pytest.fixture
def recipe(models, data, tmp_path):
    """recipe(command, name, changes): the settings of a short run in tmp_path/name."""

    def settings(command, name="run", changes=None):
        common = {
            "model.path": str(models["llama"]),
            "data.train": str(data),
            "run.dir": str(tmp_path / name),
            "train.steps": 4,
            "train.batch_size": 4,
            "train.lr": 1e-3,
            "eval.max_problems": 3,
            "engine.precision": "fp32",
        }
        sft = {"sft.first_stage": 1}
        rl = {"rl.group_size": 4, "reward.functions": [f"{REWARDS}:varied"]}
        return common | (sft if command == "sft" else rl) | (changes or {})

    return settings


@pytest.fixture
def cli(capsys):
    """cli(*words, status): what `ds-latent` prints, or its complaint, run in this process."""

    def run(*words, status=0):
        capsys.readouterr()
        found = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert found == status, printed
        return printed.err if status else printed.out

    return run
