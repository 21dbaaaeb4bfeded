"""`ds-latent demo` on its own configs, cut short, and what a user does next."""

import json
import re
import shlex
import sys

import pytest
import yaml
from support.runs import REPOSITORY, after_slow_loading, execute, lines, metrics, started, weights
from torch.testing import assert_close

from ds_latent import LatentReasoner
from ds_latent.cli.demo import set_up
from ds_latent.common.errors import EXIT_REFUSED

STEPS = {"sft": 40, "rl": 2}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Its folder, and what it printed."""
    set_up(out := tmp_path_factory.mktemp("a demo"))
    for command, steps in STEPS.items():
        config = yaml.safe_load((file := out / f"{command}.yaml").read_text())
        config["train"]["steps"] = steps
        file.write_text(yaml.safe_dump(config))
    with started("ds-latent", "demo", "--out", out) as process:
        output, _ = process.communicate(timeout=280)
    assert process.returncode == 0, output
    return out, output


def test_it_shows_each_command_and_only_rank_0_talks(demo):
    out, output = demo
    shown = [part.splitlines() for part in output.split("\n$ ds-latent ")[1:]]
    assert [command.split()[0] for command, *_ in shown] == ["sft", "rl", "eval", "eval", "probe"]
    for (command, steps), (_, *said) in zip(STEPS.items(), shown, strict=False):
        logged = (out / command / "train.log").read_text().splitlines()
        logged = [line.split(" ", 2)[2] for line in logged]
        assert logged[0].startswith("2 ranks")
        assert after_slow_loading(said) == logged
        progress = rf"step \d+/{steps}  (loss|reward) [\d.]+  [\d.]+ s/step  [\d:]+ left"
        assert re.search(progress, "\n".join(said))


def test_it_trains_on_codes_and_on_from_there(demo):
    out, _ = demo
    sft, rl = metrics(out / "sft"), metrics(out / "rl")
    assert {"sft": len(sft), "rl": len(rl)} == STEPS
    assert all(sft[-1][key] < sft[0][key] / 2 for key in ("transplant_loss", "explainer_loss"))
    assert sft[-1]["code_loss"] < sft[0]["code_loss"] and rl[0]["gold_loss"] > 0
    before, after = lines(out / "sft/eval.jsonl")[-1], lines(out / "rl/eval.jsonl")[0]
    assert (after["split"], after["count"], after["stage"]) == ("val", 250, 3)
    assert after["accuracy"] == before["accuracy"] > 0


def test_its_summary_is_of_the_rows_that_it_leaves(demo):
    out, output = demo
    sft, rl = (lines(out / f"{command}-test.jsonl") for command in STEPS)
    for command, rows in {"sft": sft, "rl": rl}.items():
        assert {(row["model"], row["seen"]) for row in rows} == {(f"{out}/{command}/model", False)}
        assert [r["question"] for r in rows] == [
            r["question"] for r in lines(out / "data/test.jsonl")
        ]
    before, after = (sum(row["accuracy"] for row in rows) / 10 for rows in (sft, rl))
    assert before > 0
    assert f"1000 unseen problems: {before:.1f}% after SFT, {after:.1f}% after RL" in output
    assert f"{' '.join(rl[0]['thoughts'])}  {rl[0]['output']}  (" in output
    assert f"Open the report: {out / 'rl/report.html'}\n" in output
    assert lines(out / "rl/rollouts/2.jsonl")[0]["input"] in (out / "rl/report.html").read_text()


def test_the_command_that_it_suggests_answers(demo, cli):
    out, output = demo
    words = shlex.split(output.partition("Ask it yourself: ds-latent ")[2])
    (expected,) = LatentReasoner.from_pretrained(out / "rl/model").generate("7+5-3")
    thoughts = "".join(f"thought {n}: {text}\n" for n, text in enumerate(expected.thoughts, 1))
    assert thoughts
    assert cli(*words) == f"{thoughts}output: {expected.output}\nanswer: {expected.answer}\n"


def test_eval_repeats_the_runs_last_evaluation(demo, cli, tmp_path):
    (out, _), rows = demo, tmp_path / "new/rows.jsonl"
    words = "eval", out / "rl/model", "--data", out / "data/val.jsonl", "--json", "--out", rows
    result = json.loads(cli(*words))
    assert result["count"] == len(lines(rows)) == 250
    assert result["accuracy"] == sum(row["accuracy"] for row in lines(rows)) / 250
    assert result["accuracy"] == lines(out / "rl/eval.jsonl")[-1]["accuracy"]


def test_its_checkpoint_converts_to_its_model(demo, cli, tmp_path):
    out, _ = demo
    execute(sys.executable, REPOSITORY / "tools/convert_checkpoint.py", out / "rl", tmp_path)
    assert_close(weights(tmp_path), weights(out / "rl/model"), rtol=0, atol=0)
    assert "exists already" in cli("export", out / "sft", tmp_path, status=EXIT_REFUSED)
