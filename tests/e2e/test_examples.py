"""The files in examples/, on two ranks under the deepspeed launcher."""

import ast
import re

import pytest
import yaml
from support.runs import REPOSITORY, execute, lines, metrics, weights

import ds_latent
from ds_latent import parts

EXAMPLES = REPOSITORY / "examples"


@pytest.fixture
def launch(tmp_path):
    def run(name, *arguments, **settings):
        short = {"train": {"steps": 3, "batch_size": 4}, "eval": {"max_problems": 4}} | settings
        (tmp_path / "short.yaml").write_text(yaml.safe_dump(short))
        words = EXAMPLES / name, *arguments, tmp_path / "run", tmp_path / "short.yaml"
        output = execute("deepspeed", "--num_gpus", 2, *words)
        assert "2 ranks (deepspeed)" in output
        return output

    return run


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.name)
def test_an_example_is_short_and_uses_public_names_only(file):
    assert len(file.read_text().splitlines()) < 60
    public = {"ds_latent": ds_latent.__all__, "ds_latent.parts": parts.__all__}
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ds_latent"):
            assert {alias.name for alias in node.names} <= set(public[node.module])


def test_the_loss_term_trains_and_exports_its_probe(launch, models, data, tmp_path):
    launch("loss_term.py", models["llama"], data, engine={"zero_stage": 3})
    assert all(line["result_probe_loss"] > 1 for line in metrics(tmp_path / "run"))
    probe = weights(tmp_path / "run/model")[
        "method.safetensors:losses.result_probe_loss.probe.weight"
    ]
    assert probe.shape == (20, 32)


def test_the_sphere_latent_feeds_unit_vectors(launch, bases, data, tmp_path):
    launch("sphere_latent.py", bases["llama"], data, prompt={"max_answer_tokens": 6})
    part = f"{EXAMPLES / 'sphere_latent.py'}:Sphere"
    reasoner = ds_latent.LatentReasoner.from_pretrained(tmp_path / "run/model", parts=[part])
    said = reasoner.generate("7+5-3", temperature=1.0, samples=16)
    lengths = [length for one in said for length in one.latents.norm(dim=-1).flatten().tolist()]
    assert lengths and lengths == pytest.approx([1] * len(lengths), abs=1e-5)


def test_early_stopping_ends_a_run_that_does_not_improve(launch, models, tmp_path):
    output = launch("early_stopping.py", models["llama"], train={"lr": 0}, eval={"every": 1})
    assert re.search(r"Ended at step 3 \(3 evaluations without a gain\)", output)
    assert [line["step"] for line in lines(tmp_path / "run/eval.jsonl")] == [0, 1, 2, 3]
    assert "reward/closeness" in metrics(tmp_path / "run")[0]
