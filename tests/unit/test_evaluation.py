"""`ds-latent eval`, and its statistics on values worked out by hand."""

import json

import pytest
from support.runs import REWARDS, lines

from ds_latent.common.errors import EXIT_REFUSED
from ds_latent.evaluation.estimates import majority, mean_interval, paired, pass_at, wilson
from ds_latent.evaluation.suite import Suite
from ds_latent.rewards import answers_match
from ds_latent.rewards.grading import Grader


def test_wilsons_interval():
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert mean_interval([0.5, 0.7], [(0.47, 0.56), (0.66, 0.78)]) == pytest.approx([0.575, 0.65])


def test_pass_at_k():
    assert [pass_at(k, 4, 1) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert (pass_at(2, 5, 2), pass_at(3, 5, 0)) == pytest.approx((0.7, 0))


def test_the_vote_joins_spellings_and_ignores_missing_answers():
    assert majority([None, None, None, "7", "1/2", "0.5"], answers_match) == 4
    assert majority(["3", "4"], answers_match) == 0
    assert majority([None, ""], answers_match) is None


def test_the_paired_test_counts_only_disagreements():
    found = paired([1] * 8 + [0] + [1] * 11, [0] * 8 + [1] + [1] * 11)
    assert (found["better"], found["worse"], found["difference"]) == (8, 1, 0.35)
    assert found["p_value"] == 2 * (1 + 9) / 2**9
    # Of 22 gaps, 9 are 1 and 2 are -1: 7/22 +- 1.96 * sqrt((11 - 49/22) / 21 / 22).
    assert found["difference_interval"] == pytest.approx([0.0481, 0.5883], abs=1e-4)
    assert paired([1, 0], [1, 0])["p_value"] == 1


def test_a_report_of_samples_and_sets():
    def row(name, index, sample, answer):
        graded = vars(Grader()("1", f"### {answer}", ["<<1+1=2>>", "<<2-1=3>>"]))
        lengths = {"n_thoughts": 2, "n_latents": 4, "n_tokens": 3, "n_steps": 0, "n_worked": 0}
        rest = {"thoughts": ["", ""], "truncated": False, "truncated_thoughts": 0, "seen": None}
        return (
            {"set": name, "index": index, "sample": sample, "answer": answer}
            | graded
            | lengths
            | rest
        )

    answers = {"a": [["1", "2", "1.0"], ["2", "2", "1"]], "b": [["2", r"9^{9^{9}}", "2"]]}
    rows = [
        row(name, index, sample, answer)
        for name, problems in answers.items()
        for index, samples in enumerate(problems)
        for sample, answer in enumerate(samples)
    ]
    report = Suite(answers, Grader(), samples=3).report(rows)
    keys = "count", "accuracy", "pass@2", "pass@3", "majority", "timed_out", "true_equations"
    assert [report["sets"]["a"][key] for key in keys] == pytest.approx(
        [2, 0.5, 5 / 6, 1, 0.5, 0, 0.5]
    )
    assert [report[key] for key in keys] == pytest.approx([3, 0.25, 5 / 12, 0.5, 0.25, 1, 0.5])
    assert report["sets"]["a"]["accuracy_interval"] == list(wilson(0.5, 2))


def test_named_sets_two_models_and_a_matcher(cli, models, data, tmp_path):
    (tmp_path / "sums.csv").write_text("Body,Question,Answer\n1+2,+3,6\n4,-1,3\n")
    columns = {"question": "{Body}{Question}"}
    sets = {"sets": {"sums": {"data": str(tmp_path / "sums.csv"), "columns": columns}}}
    (tmp_path / "sets.yaml").write_text(json.dumps(sets))
    words = models["llama"], "--config", tmp_path / "sets.yaml", "--data", f"chains={data}"
    words += "--against", models["gpt2"], "--samples", 8, "--matcher", f"{REWARDS}:anything_goes"
    report = json.loads(cli("eval", *words, "--json", "--out", tmp_path / "rows.jsonl"))
    rows = lines(tmp_path / "rows.jsonl")
    assert (len(rows), rows[0]["question"]) == (2 * 52 * 8, "1+2+3")
    assert all(row["accuracy"] == bool(row["answer"]) for row in rows)
    ours, theirs = (
        sum(r["accuracy"] for r in rows if (r["model"], r["set"]) == (str(model), "chains")) / 400
        for model in (models["llama"], models["gpt2"])
    )
    chains = report["sets"]["chains"]
    assert ours > 0
    assert (chains["accuracy"], chains["against"]["difference"]) == pytest.approx(
        (ours, ours - theirs)
    )
    table = [line.split("|")[1:5] for line in cli("eval", *words).splitlines()[2:5]]
    assert [[cell.strip() for cell in cells] for cells in table] == [
        [name, str(summary["count"]), "0", f"{summary['accuracy']:.1%}"]
        for name, summary in [*report["sets"].items(), ("mean", report)]
    ]


def test_bad_arguments_are_named(cli, models, data, tmp_path):
    (tmp_path / "sets.yaml").write_text("sets: {a: {data: x.csv, colums: {}}}")
    for words, complaint in {
        (): "--data FILE",
        ("--data", data, "--data", data): "two sets are named train",
        ("--data", data, "--out", data): "or an input; name a new file",
        ("--data", data, "--against", tmp_path): "is not a model folder",
        ("--data", data, "--matcher", "nowhere.py:f"): "cannot be loaded",
        ("--data.columns.answer", "x"): "applies to --data",
        ("--config", tmp_path / "sets.yaml"): "sets.a.colums is not a setting",
    }.items():
        assert complaint in cli("eval", models["llama"], *words, status=EXIT_REFUSED)
