"""Where rows come from: folders, globs, compressed files, spreadsheets and memory."""

import bz2
import gzip
import json
import lzma
import re
import zipfile
from pathlib import Path

import datasets
import numpy
import pandas
import pyarrow
import pytest
from pyarrow import parquet

from ds_latent.common.errors import UserError
from ds_latent.config.schema import Columns
from ds_latent.data.problems import fingerprint, problems_from_rows, read_problems

CASES = Path(__file__).parents[1] / "cases/inputs"
ROWS = [
    {"question": "3+4", "answer": "7", "level": 1},
    {"question": "1+1", "answer": "2", "level": 2},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SAME = fingerprint(problems_from_rows(ROWS))


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(name, content=None):
        """By default one problem, whose question is the file's name."""
        content = json.dumps({"question": name, "answer": 1}) if content is None else content
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write_file


def questions(source, usual_split="train"):
    return [problem.question for problem in read_problems(source, usual_split=usual_split)]


def pairs(source, **columns):
    return [(p.question, p.answer) for p in read_problems(source, columns=Columns(**columns))]


def test_a_folder_gives_the_values_of_its_files():
    for folder, answers in {"dates": ["2024-02-29"], "mixed": ["7", "1/2"]}.items():
        assert [answer for _, answer in pairs(CASES / "05-folder-retypes" / folder)] == answers


def test_a_folder_loses_no_file_of_another_format_and_is_sliced_across_files(write):
    write("json/train-1.jsonl", LINES)
    write("json/train-2.jsonl.gz", gzip.compress(b'{"problem": "5+5", "answer": 10}'))
    write("json/train-3.csv", "Sums\nquestion;answer\n5/2;2,5")
    write("json/test.jsonl")
    assert pairs("json:train") == [("3+4", "7"), ("1+1", "2"), ("5+5", "10"), ("5/2", "2.5")]
    assert questions("json:train[1:3]+test") == ["1+1", "5+5", "json/test.jsonl"]


def test_a_folders_rows_have_the_columns_that_datasets_gives(write):
    write("indexed/train.csv", ",question,answer\n0,q,1")
    write("ragged/train.jsonl", LINES + '{"question": "q", "answer": "1"}')
    last = [read_problems(folder)[-1].columns for folder in ("indexed", "ragged")]
    assert last == [{"Unnamed: 0": "0"}, {"level": None}]


def test_a_folders_card_names_its_configs(write):
    configs = "".join(f"- {{config_name: {c}, data_files: {c}.jsonl}}\n" for c in "ab")
    write("set/README.md", f"---\nconfigs:\n{configs}---\n")
    write("set/a.jsonl"), write("set/b.jsonl")
    assert questions("set:b:train") == ["set/b.jsonl"]


@pytest.mark.parametrize(
    "held_out", ["test.jsonl", "gsmTest.jsonl", "testset.jsonl", "dev.jsonl", "Test/a.jsonl"]
)
@pytest.mark.parametrize("source", ["set", "set/**"])
def test_a_test_file_is_trained_on_only_by_name(write, held_out, source):
    write("set/latest.jsonl")
    named = write(f"set/{held_out}")
    with pytest.raises(UserError, match=f"holds {held_out}, .* beside latest.jsonl"):
        questions(source)
    assert questions(named) == questions(f"{named}*") == [named]


@pytest.mark.parametrize(
    ("read", "skipped"),
    [
        ("train.jsonl", "extra.jsonl"),
        ("train_problems.jsonl", "algebra.jsonl"),
        ("train.jsonl", "more/a.json"),
    ],
)
def test_a_folders_file_is_not_skipped_in_silence(write, read, skipped):
    write(f"set/{read}"), write("set/test.jsonl"), write("set/gsmDev.jsonl")
    write("set/README.md", "Sums"), write("set/notes.txt", "Sums"), write("set/about.json", "{}")
    assert questions("set") == [f"set/{read}"]
    write(f"set/{skipped}")
    with pytest.raises(UserError, match=f"holds {skipped}, which would be left out.* glob"):
        questions("set")
    assert questions("set:train") == [f"set/{read}"]


def test_saved_data_sets_are_read_without_their_caches():
    saved = CASES / "06-saved-dict-with-cache"
    assert questions(saved) == questions(saved / "train") == ["0+3", "1+3", "2+3"]
    assert questions(f"{saved}:train[-1:]") == ["2+3"]
    assert len(questions(CASES / "07-saved-dataset", None)) == 4
    with pytest.raises(UserError, match="has the splits train, test: name one"):
        questions(saved, None)


def test_several_sources_are_read_in_order_and_each_once(write):
    a, b, c = write("set/a.jsonl"), write("set/b.jsonl"), write("c[1].jsonl")
    found = read_problems([c, "set/*.jsonl", Path(a).resolve(), "set"])
    assert [(p.index, p.question) for p in found] == [(0, c), (1, a), (2, b)]
    assert fingerprint(read_problems([a])) == fingerprint(read_problems(a))
    with pytest.raises(UserError, match=r"no file matches set/\*\.csv"):
        read_problems([a, "set/*.csv"])
    with pytest.raises(UserError, match="is empty"):
        read_problems([])


def test_compressed_files_read_like_plain_ones(write):
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    packers["zst"] = lambda content: pyarrow.compress(content, "zstd", asbytes=True)
    for suffix, pack in packers.items():
        packed = pack(LINES.encode())
        assert fingerprint(read_problems(write(f"a.jsonl.{suffix}", packed))) == SAME
        assert pairs(write(f"a.csv.{suffix}", pack(b"question,answer\nq,007"))) == [("q", "007")]
        with pytest.raises(UserError, match=r"cannot read cut\.jsonl"):
            read_problems(write(f"cut.jsonl.{suffix}", packed[:-9]))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.jsonl", LINES)
    assert fingerprint(read_problems("a.zip")) == SAME
    with zipfile.ZipFile("a.zip", "a") as archive:
        archive.writestr("test.jsonl", LINES)
    with pytest.raises(UserError, match="it holds 2 files"):
        read_problems("a.zip")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "wrapped",
    [
        {"canary": "x", "authors": [{"name": "A"}], "examples": ROWS},
        {"test": ROWS[:1], "train": ROWS},
        {"id1": ROWS[0], "id2": ROWS[1]},
    ],
)
def test_json_in_a_wrapper(write, wrapped, indent):
    source = write("a.json", json.dumps(wrapped, indent=indent))
    assert fingerprint(read_problems(source, usual_split="train")) == SAME


def test_a_wrappers_keys_are_its_splits(write):
    write("a.json", json.dumps({"test": ROWS}))
    assert questions("a.json:test") == questions("a.json", None) == ["3+4", "1+1"]
    with pytest.raises(UserError, match="has only the split test"):
        questions("a.json")


@pytest.mark.parametrize(
    "text",
    [
        "Sums, week 3\n\nquestion,answer\n3+4,7\n1+1,2",
        'Problem;\n"Ann, Bo and Cy\n;\nquestion;answer\n3+4;7\n1+1;2',
        "sep=;\r\nquestion;answer\r\n3+4;7\r\n1+1;2",
        "\ufeffsep=:\nSums\nquestion:answer\n3+4:7\n1+1:2",
        "question,answer\n3+4,7\nSubtotal,7\n1+1,2\nTOTAL:,9\nAverage,4.5",
        "question,answer\n3+4,7\n1+1,2\nTotal points,2",
        "question,answer\n3+4,7\n1+1,2\nTotal:,2 points",
        "question,answer,note\n3+4,7,\n1+1,2,\nTotal,2,n/a\nTotal score,9,well done",
        "id,question,answer\n1,3+4,7\n2,1+1,2\nGrand total,,9\nTotal (2 rows)",
        "kind,question,answer\nsum,3+4,7\nkind,question,answer\ntotal,1+1,2",
    ],
)
def test_what_surrounds_a_table_is_no_problem(write, text):
    assert pairs(write("a.csv", text)) == [("3+4", "7"), ("1+1", "2")]


@pytest.mark.parametrize("asked", ["Total of 3 and 5", "Total legs on a spider", "Total points?"])
def test_a_question_may_start_with_total(write, asked):
    assert pairs(write("a.csv", f"question,answer\nq,1\n{asked},8"))[1:] == [(asked, "8")]


def test_lines_count_from_the_top_and_an_operation_is_no_total(write):
    with pytest.raises(UserError, match="line 4: no `answer`"):
        pairs(write("a.csv", "Sums\n\nquestion,answer\nq,"))
    write("a.csv", "op,x,answer\nsum,1,1\nsum,2,2")
    assert pairs("a.csv", question="{op} {x}") == [("sum 1", "1"), ("sum 2", "2")]


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("2,5|1,200|1.200|-1.234,5|12,5 %|yes", "2.5|1.200|1200|-1234.5|12.5 %|yes"),
        ("0,125|1 000,5 kg", "0.125|1000.5 kg"),
        ("1,200|2.5", "1,200|2.5"),
        ("2,5|1,2,3", "2,5|1,2,3"),
    ],
)
def test_decimal_commas(write, typed, read):
    write("a.csv", "question;answer\n" + "".join(f"q;{cell}\n" for cell in typed.split("|")))
    assert [answer for _, answer in pairs("a.csv")] == read.split("|")


@pytest.mark.parametrize("text", ['question,answer\nq,"2,5"', "question;answer\nq;2,5\nq;2.5"])
def test_a_doubtful_comma_is_refused_with_a_way_out(write, text):
    with pytest.raises(UserError, match=r"`2,5` may have a decimal comma.*'\{answer\}'"):
        pairs(write("a.csv", text))
    assert pairs("a.csv", answer="{answer}")[0] == ("q", "2,5")


def test_rows_in_memory_read_like_a_file(write):
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")
    data = datasets.Dataset.from_list(ROWS[::-1]).select([1, 0]).with_format("numpy")
    arrays = [row | {"level": numpy.int64(row["level"])} for row in ROWS]
    found = [read_problems(write("a.jsonl", LINES)), read_problems("a.parquet")]
    found += [problems_from_rows(data), problems_from_rows(arrays)]
    assert {fingerprint(problems) for problems in found} == {SAME}
    assert [problem.columns for problem in found[-1]] == [{"level": 1}, {"level": 2}]


def test_a_data_frame_reads_like_its_rows():
    frame = pandas.DataFrame(ROWS)
    for rows in (frame, frame.set_index("question"), pyarrow.Table.from_pylist(ROWS)):
        assert fingerprint(problems_from_rows(rows)) == SAME
    frame["answer"] = numpy.array([0.1, numpy.nan], "float32")
    assert [p.answer for p in problems_from_rows(frame, need_answer=False)] == ["0.1", None]
    with pytest.raises(UserError, match="two columns named `answer`"):
        problems_from_rows(frame.rename(columns={"level": "answer"}))


def test_a_data_sets_column_of_mixed_types_keeps_its_values():
    rows = [{"question": "q", "answer": answer} for answer in (7, "1/2")]
    data = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    assert [problem.answer for problem in problems_from_rows(data)] == ["7", "1/2"]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ([], "val holds no problems"),
        ({"train": ROWS}, "not a dict"),
        (["3+4"], "val, row 1: expected an object"),
        ([ROWS[0], {"question": "q"}], "val, row 2: no `answer`"),
    ],
)
def test_bad_rows_in_memory_are_named(rows, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        problems_from_rows(rows, name="val")
