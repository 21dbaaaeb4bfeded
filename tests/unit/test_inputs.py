"""Data files and configs: what they mean, and the one message that a bad one gets."""

import json
import re
from pathlib import Path

import pytest
from support.runs import REPOSITORY, read_inputs

from ds_latent.common.errors import UserError
from ds_latent.config.loading import dump_config, load_config, load_eval_sets, parse_override
from ds_latent.data.problems import fingerprint, read_problems
from ds_latent.distributed.zero_config import zero_config

ROWS = [
    {"question": "Two\u2028lines, ### and é?", "steps": ["<<1+1=2>>"], "answer": "2", "level": 1},
    {"question": "None?", "steps": [], "answer": "007", "level": 2},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
ENOUGH = "model: {path: m}\ndata: {train: d}\nrun: {dir: r}\n"


@pytest.fixture
def file(tmp_path):
    def write(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    ["\n".join(LINES), "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n", json.dumps(ROWS, indent=2)],
)
def test_files_as_people_save_them_read_alike(file, content):
    problems = read_problems(file(content), need_steps=True)
    assert [(p.index, p.question, p.steps, p.answer, p.columns["level"]) for p in problems] == [
        (0, ROWS[0]["question"], ("<<1+1=2>>",), "2", 1),
        (1, "None?", (), "007", 2),
    ]
    assert fingerprint(problems) == fingerprint(read_problems(file("\n".join(LINES), "other")))


@pytest.mark.parametrize(
    ("answer", "steps", "read"),
    [
        (
            "So <<2*3=6>>6, and <<6*200=1200>>1,200.\n#### 1,200",
            ("<<2*3=6>>", "<<6*200=1200>>"),
            "1200",
        ),
        ("No sums.\n#### -3", (), "-3"),
        (51.0, None, "51"),
        (100, None, "100"),
        (1e-7, None, "0.0000001"),
    ],
)
def test_raw_gsm8k_and_numeric_answers(file, answer, steps, read):
    (problem,) = read_problems(file(json.dumps({"question": "q", "answer": answer})))
    assert (problem.steps, problem.answer) == (steps, read)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ('{"question": "q",', "not valid JSON"),
        ('"text"', "expected an object"),
        ('{"text": "q", "answer": "1"}', "no `question` (it has `text`, `answer`)"),
        ('{"question": " ", "answer": "1"}', "`question` is empty"),
        ('{"question": "\\ud800", "answer": "1"}', "surrogates"),
        ('{"question": "q", "steps": []}', "no `answer`"),
        ('{"question": "q", "answer": NaN}', "`answer` should be text"),
        ('{"question": "q", "answer": "1"}', "SFT needs `steps`"),
        ('{"question": "q", "steps": 5, "answer": "1"}', "`steps` should be a list"),
        ('{"question": "q", "steps": ["a", 2], "answer": "1"}', "step 2 should be text"),
        ('{"question": "q", "steps": [], "answer": "### 1"}', "holds ###"),
    ],
)
def test_a_bad_row_is_named(file, row, complaint):
    with pytest.raises(UserError, match=f"data.jsonl, line 3: .*{re.escape(complaint)}"):
        read_problems(file(f"{LINES[0]}\n\n{row}\n"), need_steps=True)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("\n", "holds no problems"),
        (b'\n{"question": "\xe9"}', "line 2: not UTF-8"),
        (f"[{LINES[0]}, {{}}]", "row 2: no `question`"),
    ],
)
def test_a_bad_file_is_named(file, content, complaint):
    with pytest.raises(UserError, match=f"data.jsonl.*{complaint}"):
        read_problems(file(content))


def test_four_settings_are_enough_and_the_resolved_config_reads_back(file):
    config = load_config("rl", file(ENOUGH + "train.epochs: 1\n", "a.yaml"), {"train.lr": "3e-5"})
    assert (config.train.lr, config.train.weight_decay, config.engine.zero_stage) == (3e-5, 0, 2)
    assert load_config("rl", file(dump_config(config), "b.yaml"), {}) == config


def test_overrides_keep_text_as_text_and_a_typed_target_wins(file):
    typed = {
        "prompt.template": "{question}: ",
        "reward.functions": "[a:b, c.py:d]",
        "run.dir": "007",
    }
    overrides = {key: parse_override(key, [text]) for key, text in typed.items()}
    config = load_config(
        "rl", file(ENOUGH + "train: {steps: 5}"), overrides | {"train.epochs": "2"}
    )
    assert (config.prompt.template, str(config.run.dir)) == ("{question}: ", "007")
    assert [function.name for function in config.reward.functions] == ["a:b", "c.py:d"]
    assert (config.train.steps, config.train.epochs) == (None, 2)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "set train.steps or train.epochs"),
        ("train: {step: 5}", "train.step is not a setting. Did you mean train.steps?"),
        ("train: {steps: 5, group_size: 4}", "Did you mean rl.group_size?"),
        ("train: {steps: 0}", "train.steps: should be greater than or equal to 1 (got 0)"),
        ("train: {steps: yes}", "train.steps: should be a number"),
        ("train: {steps: 5, lr: .nan}", "train.lr: should be a finite number"),
        (
            "train: {steps: 5}\nrl: {group_size: 1}",
            "rl.group_size: should be greater than or equal to 2",
        ),
        ("train: {steps: 5}\nrl: {updates_per_step: 17}", "rl.updates_per_step (17) exceeds"),
        ("train: {steps: 5}\nprompt: {template: Q}", "prompt.template: should be `chat` or hold"),
        (
            "train: {steps: 5}\nreward: {functions: [a.py]}",
            "reward.functions.0.name: should be `file",
        ),
        ("train: {steps: 5}\ntrain: {lr: 1}", "line 5: train is set twice"),
        ("train: {steps: 5}\nprompt: {template: '{question}\\n'}", "instead of a line break"),
        ("train: 5", "train is a section"),
        ("train: [", "c.yaml, line 4"),
    ],
)
def test_a_bad_config_names_its_key(file, text, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        load_config("rl", file(ENOUGH + text, "c.yaml"), {})


def test_paths_may_start_at_home_and_end_in_a_slash(file):
    paths = {"run.dir": "~/r", "model.path": "~/m/", "reward.functions": "~/f.py:f"}
    config = load_config("rl", file(ENOUGH), paths | {"train.steps": 1})
    found = str(config.run.dir), config.model.path, config.reward.functions[0].name
    assert found == tuple(str(Path.home() / name) for name in ("r", "m", "f.py:f"))


def test_sft_without_any_step_is_refused_unless_it_starts_at_stage_0(file):
    data = file(json.dumps({"question": "1+2", "answer": "1+2=3\n#### 3"}))
    config, settings = file(ENOUGH, "c.yaml"), {"data.train": data, "train.steps": 1}
    with pytest.raises(UserError, match="would teach no thought"):
        read_inputs("sft", load_config("sft", config, settings))
    from_text = load_config("sft", config, settings | {"sft.first_stage": 0})
    assert read_inputs("sft", from_text).data.train


def test_a_deepspeed_json_is_merged_but_cannot_overrule_a_setting(file):
    def merged(content):
        settings = {"train.steps": 1, "engine.deepspeed": file(json.dumps(content), "ds.json")}
        return zero_config(load_config("rl", file(ENOUGH), settings), "fp32", True, 2, 10**9)

    for_trainer = {
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "train_batch_size": "auto",
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "none"}},
    }
    assert merged(for_trainer) == merged({})
    found = merged({"zero_optimization": {"reduce_bucket_size": 7}})["zero_optimization"]
    assert (found["stage"], found["reduce_bucket_size"]) == (2, 7)
    with pytest.raises(
        UserError, match=r"fp16 \(use engine.precision.*zero_stage.*elastic.*not supp"
    ):
        merged(
            {"fp16": {"enabled": True}, "zero_optimization": {"stage": 3, "elastic_checkpoint": 1}}
        )


@pytest.mark.parametrize("recipe", sorted((REPOSITORY / "configs").iterdir()), ids=lambda p: p.name)
def test_every_shipped_recipe_parses(recipe):
    command = recipe.stem.rpartition("-")[2]
    paths = {}
    if recipe.name.startswith(("polynomial-", "words-")):
        command, paths = "sft", {"model.path": "m", "data.train": "d", "run.dir": "r"}
    config = load_eval_sets(recipe) if command == "eval" else load_config(command, recipe, paths)
    if recipe.name == "llama-3.2-1b-rl.yaml":
        assert config.rl.latent_gradient == "score"
