"""The probe, against one `generate` call at a time."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tiny

from ds_latent import LatentReasoner, probe, train
from ds_latent.evaluation.rows import _worked_steps
from ds_latent.evaluation.transplants import VERDICTS, find_pairs

ROWS = tiny.unseen(24)


@pytest.fixture(scope="module")
def run(bases, data, tmp_path_factory):
    """Trained just enough to write answers."""
    settings = {"model.path": bases["llama"], "run.dir": tmp_path_factory.mktemp("probed")}
    settings |= {"train.steps": 40, "train.lr": 0.01, "train.batch_size": 16, "sft.first_stage": 3}
    settings |= {
        "latent.max_thoughts": 3,
        "prompt.max_answer_tokens": 4,
        "engine.precision": "fp32",
    }
    return train("sft", settings, data=data, val=ROWS)


@pytest.fixture(scope="module")
def probed(run):
    reasoner = LatentReasoner.from_pretrained(run.model)
    return reasoner, reasoner.generate([row["question"] for row in ROWS]), probe(reasoner, ROWS)


def test_the_transplant_follows_the_latents_the_question_or_neither(probed, run):
    reasoner, said, report = probed
    found = Counter()
    for place, host in ((place, host) for place, host in enumerate(said) if host.answer):
        later = said[place:] + said[:place]
        donor = next(g for g in later if g.answer and g.answer != host.answer and g.n_thoughts)
        (result,) = reasoner.generate(ROWS[place]["question"], latents=donor.latents)
        verdicts = {donor.answer: "latents", host.answer: "question"}
        found[verdicts.get(result.answer, "neither")] += 1
    assert len(found) > 1
    assert {key: report["transplant"][key] for key in VERDICTS} == {
        k: found[k] / found.total() for k in VERDICTS
    }
    assert run.evaluation["follows_latents"] == report["transplant"]["latents"]


def test_early_exit_and_replacement_are_what_generate_gives(probed):
    reasoner, said, _ = probed
    # With its own answers as gold, every change shows.
    rows = [row | {"answer": g.answer} for row, g in zip(ROWS, said, strict=True) if g.answer]
    said = [own for own in said if own.answer]
    report, questions = probe(reasoner, rows), [row["question"] for row in rows]

    def accuracy(**options):
        results = reasoner.generate(questions, **options)
        return sum(r.answer == g.answer for r, g in zip(results, said, strict=True)) / len(said)

    exits = [line["accuracy"] for line in report["early_exit"]]
    assert exits == [accuracy(max_thoughts=n) for n in range(4)]
    assert exits[0] < exits[-1] == report["accuracy"] == 1
    mean = torch.cat([own.latents for own in said]).mean(0)
    replaced = {(line["by"], line["thought"]): line["accuracy"] for line in report["replacement"]}
    assert (
        replaced["mean", "all"] == accuracy(latents=[mean.expand_as(g.latents) for g in said]) < 1
    )
    last = [torch.cat([g.latents[:2], mean.expand_as(g.latents[2:])]) for g in said]
    assert replaced["mean", 3] == accuracy(latents=last)
    assert replaced["noise", "all"] < 1


def test_no_batch_or_tree_size_changes_the_report(probed, monkeypatch):
    reasoner, _, report = probed
    monkeypatch.setattr("ds_latent.model.decoding.MOST_BRANCHES", 5)
    monkeypatch.setattr("ds_latent.model.reasoner._CPU_PRODUCT", 0)
    monkeypatch.setattr("ds_latent.model.reasoner._CPU_TREES", 3)
    assert probe(reasoner, ROWS) == report


def test_the_command_the_card_and_the_report_show_it(cli, probed, run, tmp_path):
    data, report = tiny.write_rows(tmp_path / "rows.jsonl", ROWS), probed[2]
    assert json.loads(cli("probe", run.model, "--data", data, "--json")) == report
    share = f"{report['transplant']['latents']:.1%}"
    assert f"| {share} (" in cli("probe", run.model, "--data", data)
    cli("export", run.run, tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text()
    assert "follows latents" in card and share in card
    cli("report", run.run)
    assert (
        f'follow transplanted latents, step 40":"{share}' in (run.run / "report.html").read_text()
    )


def test_a_model_that_never_thinks_has_nothing_to_transplant(cli, bases, data, tmp_path):
    tiny.make_reasoner(bases["llama"], **{"latent.max_thoughts": 0}).save_pretrained(tmp_path / "m")
    assert "No transplant" in cli("probe", tmp_path / "m", "--data", data)
    report = probe(tmp_path / "m", data)
    assert (report["transplant"]["latents"], report["replacement"]) == (None, [])


@given(st.lists(st.tuples(st.sampled_from([None, "1", "1.0", "2", "3"]), st.integers(0, 1))))
def test_a_donor_is_the_next_with_thoughts_and_another_answer(drawn):
    said = [SimpleNamespace(answer=a, n_thoughts=n, place=i) for i, (a, n) in enumerate(drawn)]
    expected = []
    for place, host in enumerate(said):
        donors = (g for g in said[place:] + said[:place] if g.answer and g.n_thoughts)
        others = [g for g in donors if host.answer and float(g.answer) != float(host.answer)]
        expected += [(host, donor) for donor in others[:1]]
    assert find_pairs(said) == expected


@pytest.mark.parametrize(
    ("thoughts", "worked"),
    [
        (["a", " b", "c"], 3),
        (["a", "b\nc"], 3),
        (["a", "x", "c", "d"], 2),
        (["b", "c"], 0),
        ([], 0),
    ],
)
def test_a_worked_step_counts_in_its_place_or_in_a_merged_last_thought(thoughts, worked):
    assert _worked_steps(["a", "b", "c"], thoughts) == {"n_steps": 3, "n_worked": worked}
