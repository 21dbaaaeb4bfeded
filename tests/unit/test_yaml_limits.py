import pytest

from ds_latent import UserError
from ds_latent.cli.arguments import parse
from ds_latent.config.loading import load_config, parse_override
from ds_latent.config.yaml_files import parse_yaml

BASE = {"model.path": "m", "run.dir": "r", "train.steps": 1}
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)
)
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (LAUGHS, "more than 20,000 values"),
        (MERGES, "more than 20,000 values"),
        (CHAIN, "nested more than"),
        ("a: " + "[" * 5000, "nested more than"),
        ("a: &a [*a]", "holds itself"),
        ("a: 2027-13-45", "not YAML"),
        ("#" * 2**21, "bytes at most"),
    ],
    ids=["aliases", "merges", "chain", "deep", "cycle", "date", "large"],
)
def test_yaml_past_a_limit_is_refused(tmp_path, text, complaint):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=complaint):
        load_config("sft", tmp_path / "c.yaml")


def test_ordinary_aliases_work():
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: 2}\nc: *a", "f")["b"] == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    "words",
    [
        ["--data.train", "a.jsonl", "--data.train", "[bc].jsonl"],
        ["--data.train", "a.jsonl", "[bc].jsonl"],
        ["--data.train", "[a.jsonl, '[bc].jsonl']"],
    ],
)
def test_every_source_on_the_command_line_counts(words):
    given = parse_override("data.train", getattr(parse(["sft", *words]), "data.train"))
    assert load_config("sft", BASE, {"data.train": given}).flat()["data.train"] == [
        "a.jsonl",
        "[bc].jsonl",
    ]


def test_repeated_rewards_add_up_and_a_repeated_number_does_not():
    assert parse_override("reward.functions", ["a.py:f", "[b.py:g]"]) == ["a.py:f", "b.py:g"]
    assert parse_override("train.lr", ["1", "2"]) == "2"
