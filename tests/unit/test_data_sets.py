"""Tables, data sets, column names and hold-outs."""

import datetime
import json
import re

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support import tiny
from support.runs import SHARED

from ds_latent.common.errors import UserError
from ds_latent.config.loading import load_config
from ds_latent.config.schema import Columns
from ds_latent.data.holdout import Cut, hold_out
from ds_latent.data.problems import Problem, fingerprint, read_problems
from ds_latent.data.training_data import read_training_data


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **columns):
        if name.endswith(".parquet") and isinstance(content, list):
            parquet.write_table(pyarrow.Table.from_pylist(content), tmp_path / name)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_bytes(text.encode())
        problems = read_problems(tmp_path / name, columns=Columns(**columns))
        fingerprint(problems)
        return [(problem.question, problem.steps, problem.answer) for problem in problems]

    return write_and_read


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n\r\n"])
def test_a_table_stays_as_typed(read, mark, newline):
    rows = [" Problem ,TARGET,", '"Bond, ### <|latent|>?",007,', ",,", "NA,1/2,", "2020-01-01,1e3,"]
    assert read("a.CSV", mark + newline.join(rows)) == [
        ("Bond, ### <|latent|>?", None, "007"),
        ("NA", None, "1/2"),
        ("2020-01-01", None, "1e3"),
    ]
    aug = ["Is |x||y| 4?||<<2*2=4>> <<4*250=1000>> #### 1,000", "None?|| #### 0"]
    assert read("a.txt", mark + newline.join(aug)) == [
        ("Is |x||y| 4?", ("<<2*2=4>>", "<<4*250=1000>>"), "1000"),
        ("None?", (), "0"),
    ]


@pytest.mark.parametrize(
    "cell",
    [
        '"[""<<a>>"", ""<<b>>""]"',
        "['<<a>>', '<<b>>']",
        "['<<a>>' '<<b>>']",
        "<<a>> <<b>>",
        '"<<a>>\r\n<<b>>"',
    ],
)
def test_steps_in_a_cell(read, cell):
    assert read("a.tsv", f"question\tsteps\tanswer\nq\t{cell}\t1") == [
        ("q", ("<<a>>", "<<b>>"), "1")
    ]


def test_verls_rows_and_parquets_types(read):
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
    row = {"prompt": asked, "reward_model": {"style": "rule", "ground_truth": "4"}}
    row["extra_info"] = {"answer": "ignored", "day": datetime.date(2020, 1, 1)}
    assert read("a.parquet", [row]) == [("Be brief.\n\n2+2?", None, "4")]
    assert read("a.parquet", [{"Question": "q", "Answer": 51.0}]) == [("q", None, "51")]


def test_semicolons_and_tabs(read):
    assert read("a.txt", "question\tanswer\nOne, two\t3") == [("One, two", None, "3")]
    assert read("a.csv", "question;answer\nOne, two;1,200") == [("One, two", None, "1,200")]


SVAMP = [{"ID": 1, "Body": "Ann has {3}. ", "Question": "How many?", "Answer": 3.0}]


def test_a_template_joins_columns_and_an_exact_name_wins(read):
    assert read("a.json", SVAMP, question="{body} {Question}") == [
        ("Ann has {3}. How many?", None, "3")
    ]
    assert read("a.json", SVAMP, question="Question", answer="ID") == [("How many?", None, "1")]
    assert read("a.json", [{"question": "q", "answer": "a", "target": 7}]) == [("q", None, "a")]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", "context,Question\na,b", "--data.columns.question '{context} {Question}'"),
        (
            "a.csv",
            "problem,Prompt,answer\na,b,c",
            "(the columns are `problem`, `Prompt`, `answer`)",
        ),
        ("a.csv", "problem,question,answer\na,b,c", "`problem` or `question` could be"),
        ("a.csv", "question,choices,answer\na,b,c", "`choices` may be a part"),
        ("a.csv", "text,answer\na,b", "no `question` (the columns are `text`, `answer`)"),
        ("a.csv", "question,answer\nq,1\nq,1,200", "line 3: 3 cells"),
        ("a.csv", "question,answer\nq,", "line 2: no `answer`"),
        ("a.csv", 'question,answer\n"q,1\nq,2', "not valid CSV"),
        ("a.csv", "question,answer,answer\nq,1,2", "two columns named `answer`"),
        ("a.csv", "question,answer\n", "holds no problems"),
        ("a.txt", "q|| #### 1\nq #### 2", "line 2: expected `question||steps"),
        ("a.parquet", "text", "as Parquet"),
        ("a.xlsx", "PK", "is a workbook"),
        ("a.json", [{"prompt": [{"role": "assistant", "content": "a"}]}], "one user message"),
        pytest.param("a.json", "[" * 10**5, "cannot be read", id="nested"),
        ("a.json", [{"question": "q" * 10**6, "answer": 1}], "the limit is 1,000,000"),
        pytest.param("a.csv", "question\n" + "q" * 2 * 10**6, "limit (1000000)", id="long"),
    ],
)
def test_a_doubtful_file_is_refused(read, name, content, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        read(name, content)


def test_numbers_and_steps_survive_every_route(read, tmp_path):
    table = pyarrow.table({"question": ["q"], "answer": pyarrow.array([0.1], "float32")})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert read_problems(tmp_path / "a.parquet")[0].answer == "0.1"
    assert read("a.json", SVAMP, question="Question", answer="{Answer}")[0][2] == "3"
    assert read("a.txt", "q||add them #### 3") == [("q", ("add them",), "3")]
    assert read("a.csv", "question,steps,answer\nq,,<<a>> #### 3") == [("q", ("<<a>>",), "3")]
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.csv").write_text("question,answer\nNA,007\nq,1.10\n")
    found = [(p.question, p.answer) for p in read_problems(tmp_path / "set")]
    assert found == [("NA", "007"), ("q", "1.10")]


def test_a_data_set_loads_by_name_config_and_split(tmp_path):
    (folder := tmp_path / "sums").mkdir()
    for split, count in {"train": 3, "test": 2}.items():
        parquet.write_table(
            pyarrow.Table.from_pylist(tiny.arithmetic(count)), folder / f"{split}.parquet"
        )
    sizes = {"sums:test": 2, "sums:default:train+test": 5, "sums": 3}
    assert {s: len(read_problems(tmp_path / s, True, usual_split="train")) for s in sizes} == sizes
    with pytest.raises(UserError, match="has the splits train, test: name one"):
        read_problems(folder)
    with pytest.raises(UserError, match=r"cannot load .*Unknown split"):
        read_problems(tmp_path / "sums:dev")


@pytest.mark.skipif(not (SHARED / "data").is_dir(), reason="needs the public data sets")
def test_every_public_data_set_loads():
    found = {
        file.name: read_problems(file, need_steps=True) for file in (SHARED / "data").iterdir()
    }
    gsm8k = found["gsm8k_train.jsonl"]
    assert (len(gsm8k), sum(not p.steps for p in gsm8k)) == (7473, 95)
    assert all(re.fullmatch(r"-?\d+", problem.answer) for problem in gsm8k)
    assert all(p.steps and p.answer.endswith("us.") for p in found["prosqa_valid.json"])
    assert found["gsm8k_aug_valid.txt"][1].steps[0] == "<<1.5*2=3>>"


@given(st.lists(st.integers(0, 60), min_size=40, max_size=80), st.integers(0, 9), st.booleans())
def test_a_hold_out_is_a_partition_that_keeps_copies_together(numbers, seed, by_rank):
    questions = [f"q {n}" for n in range(30)] + [f"Q  {n}" for n in numbers]
    problems = [Problem(i, question, None, "1") for i, question in enumerate(questions)]
    parts = hold_out(problems, Cut(0.1, 0.3, seed, by_rank))
    assert sorted(p.index for part in parts for p in part) == list(range(len(problems)))
    sft, rl, val = ({p.question.split()[1] for p in part} for part in parts)
    count = len(sft | rl | val)
    assert len(sft) + len(rl) + len(val) == count
    assert sft and rl and val
    if by_rank:
        assert (len(rl), len(val)) == (round(0.3 * count), round(0.1 * count))


def test_a_hold_outs_parts_come_near_their_shares():
    problems = [Problem(n, f"q {n}", None, "1") for n in range(5000)]
    shares = [len(part) / 5000 for part in hold_out(problems, Cut(0.1, 0.3, 0))]
    assert shares == pytest.approx([0.6, 0.3, 0.1], abs=0.02)


def test_sft_and_rl_take_their_parts_whatever_the_runs_seed(recipe):
    def parts(command, **more):
        changes = {"data.val_share": 0.2, "data.rl_share": 0.3} | more
        data = read_training_data(command, load_config(command, recipe(command, "run", changes)))
        assert data.validation(None, None) == (data.val, "val", 0)
        return [{problem.index for problem in part} for part in (data.train, data.val)]

    (sft, val), (rl, same_val) = parts("sft"), parts("rl", **{"run.seed": 5})
    assert sorted([*sft, *rl, *val]) == list(range(50))
    assert val == same_val
    assert parts("sft", **{"data.split_seed": 1})[1] != val
