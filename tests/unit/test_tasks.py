"""The generated tasks, each held against its definition, and training from scratch."""

import re
import shutil
from collections import Counter
from itertools import combinations, pairwise, product

import pytest
import torch
from support import tiny
from support.runs import lines

from ds_latent.common.errors import EXIT_REFUSED, UserError
from ds_latent.data.outputs import text_after_thoughts
from ds_latent.model.io.weights import starting_lm
from ds_latent.model.spec import read_lm_spec
from ds_latent.tasks import words
from ds_latent.tasks.catalog import TASKS

SPLITS = "sft", "rl", "val", "test"


def numbers(text):
    return [int(word) for word in re.findall(r"[-+]?\d+", text)]


def every_row(task):
    return [row for rows in task.splits.values() for row in rows]


@pytest.mark.parametrize("name", TASKS)
def test_a_task_writes_disjoint_splits_and_a_model_that_spells_them(cli, tmp_path, name):
    cli("task", name, tmp_path / "out", *["--worked", 300] * (name != "signs"))
    splits = {split: lines(tmp_path / f"out/{split}.jsonl") for split in SPLITS}
    for one, other in combinations(splits.values(), 2):
        assert not {row["question"] for row in one} & {row["question"] for row in other}
    assert [{"steps" in row for row in splits[s]} for s in SPLITS] == [{s != "rl"} for s in SPLITS]
    spec = read_lm_spec(tmp_path / "out/model")
    texts = [text_after_thoughts(row["steps"], row["answer"]) for row in splits["test"]]
    assert spec.respell(texts) == texts
    questions = [row["question"] for row in splits["test"]]
    assert spec.respell(questions) == [question.replace(" ", "") for question in questions]
    assert "exists already" in cli("task", name, tmp_path / "out", status=EXIT_REFUSED)


def test_arithmetic_is_right_and_worked_only_up_to_a_length():
    task = TASKS["arithmetic"](length=6, worked_length=3)
    for row in every_row(task):
        assert sum(numbers(row["question"])) == int(row["answer"]) == numbers(row["steps"][-1])[2]
    lengths = {name: max(len(row["steps"]) for row in rows) for name, rows in task.splits.items()}
    assert lengths == {"sft": 3, "rl": 6, "val": 6, "test": 6}


def test_polynomial_iterates_as_published():
    task = TASKS["polynomial"](length=4, modulus=13)
    for row in every_row(task):
        inputs, states = numbers(row["question"]), list(map(int, row["steps"]))
        assert set(inputs) <= set(range(1, 13))
        assert (states[0], states[-1]) == (inputs[0], int(row["answer"]))
        assert [(s * x + 1) % 13 for s, x in zip(states, inputs[1:], strict=False)] == states[1:]
    assert Counter(len(row["steps"]) for row in task.splits["sft"]) == dict.fromkeys(
        range(1, 5), 2500
    )
    assert {len(row["steps"]) for row in task.splits["test"]} == {4}


def test_signs_finds_the_least_total_and_keeps_a_multiset_in_one_split():
    task = TASKS["signs"]()
    assert len(every_row(task)) == 9**4
    for row in every_row(task):
        digits, sums = numbers(row["question"]), [0, *map(int, row["steps"])]
        totals = (sum(signed) for signed in product(*((d, -d) for d in digits)))
        assert int(row["answer"]) == sums[-1] == min(map(abs, totals))
        assert [abs(b - a) for a, b in pairwise(sums)] == digits
    held = [{"".join(sorted(row["question"])) for row in rows} for rows in task.splits.values()]
    assert sum(map(len, held)) == len(set().union(*held))


def test_words_say_what_their_steps_do_in_wordings_that_training_lacks():
    task = TASKS["words"](worked=3000)
    signs = dict.fromkeys(words._GAINS, 1) | dict.fromkeys(words._LOSSES, -1)
    for row in every_row(task):
        start, *amounts = numbers(row["question"])
        verbs = [signs[word] for word in row["question"].split() if word in signs]
        assert 2 <= len(amounts) == len(row["steps"]) <= 4
        assert start + sum(s * n for s, n in zip(verbs, amounts, strict=True)) == int(row["answer"])
    sentences = {
        name: {s for row in rows for s in re.split(r"(?<=\.) ", row["question"])}
        for name, rows in task.splits.items()
    }
    assert not sentences["test"] & (sentences["sft"] | sentences["rl"] | sentences["val"])


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["signs", "--modulus", 5], "--modulus is for polynomial, not for signs"),
        (["polynomial", "--modulus", 3, "--length", 2], "too few different problems"),
        (["arithmetic", "--length", 1], "too few different problems"),
        (["words", "--worked", 10**12], "at most"),
    ],
)
def test_a_task_that_cannot_be_made_is_refused(cli, tmp_path, words, complaint):
    name, *options = words
    assert complaint in cli("task", name, tmp_path / "out", *options, status=EXIT_REFUSED)
    assert not list(tmp_path.iterdir())


def test_a_folder_without_weights_starts_from_the_seed(bases, tmp_path):
    (shutil.copytree(bases["llama"], folder := tmp_path / "bare") / "model.safetensors").unlink()
    reasoners = (tiny.make_reasoner(folder, **{"run.seed": seed}) for seed in (1, 1, 2))
    one, same, other = (r.policy.lm.model.layers[0].mlp.up_proj.weight for r in reasoners)
    assert torch.equal(one, same) and not torch.equal(one, other)


@pytest.mark.parametrize("trace", ["model.safetensors.index.json", "model.safetensors.part"])
def test_a_download_that_broke_off_is_not_trained_from_scratch(bases, tmp_path, trace):
    folder = shutil.copytree(bases["llama"], tmp_path / "broken")
    (folder / "model.safetensors").rename(folder / trace)
    with pytest.raises(UserError, match="cannot load"):
        starting_lm(str(folder))


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_an_explainer_keeps_its_first_layers(bases, name):
    whole, cut = (starting_lm(str(bases[name]), layers).state_dict() for layers in (None, 1))
    assert set(whole) - set(cut) == {key for key in whole if ".1." in key}
    assert all(torch.equal(whole[key], cut[key]) for key in cut)
