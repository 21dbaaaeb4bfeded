"""The real lm-evaluation-harness, on local tasks."""

import json

import pytest
import yaml
from support import tiny
from support.runs import execute, lines, train

from ds_latent import LatentReasoner, evaluate

ROWS = tiny.arithmetic(12)
CHOICES = [str(number) for number in range(20)]
TASKS = {
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "#### {{answer}}",
        "generation_kwargs": {"until": ["\n"], "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "chosen": {
        "output_type": "multiple_choice",
        "doc_to_choice": CHOICES,
        "doc_to_target": "{{answer}}",
        "metric_list": [{"metric": "acc"}],
    },
}


def test_the_harness_scores_what_eval_does(on_ranks, recipe, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    known = tiny.write_rows(tmp_path / "known.jsonl", ROWS[:6])
    changes = {"data.train": str(known), "train.steps": 80, "train.lr": 0.01, "sft.first_stage": 3}
    on_ranks(1, train, "sft", recipe("sft", "run", changes))
    model, tasks = tmp_path / "run/model", tmp_path / "tasks"
    tasks.mkdir()
    for name, own in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        task = {"task": name, "test_split": "test", "doc_to_text": "{{question}}"} | source | own
        (tasks / f"{name}.yaml").write_text(yaml.safe_dump(task))
    execute(
        *("ds-latent", "lm-eval", "--model_args", f"pretrained={model},answer_prefix=####"),
        *("--include_path", tasks, "--tasks", ",".join(TASKS)),
        *("--output_path", tmp_path / "out", "--log_samples"),
        env={"HF_HUB_OFFLINE": "1"},
    )
    (file,) = (tmp_path / "out").rglob("results_*.json")
    accuracy = evaluate(model, data)["accuracy"]
    assert 0.4 < accuracy < 1
    written = json.loads(file.read_text())["results"]["written"]
    assert written["exact_match,none"] == pytest.approx(accuracy)

    (file,) = (tmp_path / "out").rglob("samples_chosen_*.jsonl")
    first, reasoner = lines(file)[0], LatentReasoner.from_pretrained(model)
    expected = reasoner.log_likelihood([ROWS[0]["question"]] * len(CHOICES), CHOICES)
    scores, are_greedy = zip(*first["filtered_resps"], strict=True)
    assert list(map(float, scores)) == pytest.approx(expected, abs=1e-3)
    assert CHOICES[are_greedy.index("True")] == reasoner.generate(ROWS[0]["question"])[0].answer
