"""The field's layouts: worked solutions, conversations and multiple choice."""

import re
from pathlib import Path

import pytest

from ds_latent.common.errors import UserError
from ds_latent.config.schema import Columns
from ds_latent.data.problems import problems_from_rows, read_problems

CASES = Path(__file__).parents[1] / "cases/inputs"
NUMBERS, LETTERS = ["9", "11", "15"], ["A", "B", "C"]
SHOWN = "Prime?\nA) 9\nB) 11\nC) 15"


def read(*rows, **columns):
    problems = problems_from_rows(rows, columns=Columns(**columns))
    return [(problem.question, problem.steps, problem.answer) for problem in problems]


def turns(*texts, keys=("role", "content")):
    return [dict(zip(keys, text.split(": ", 1), strict=True)) for text in texts]


@pytest.mark.parametrize(
    ("case", "columns", "question", "n_steps", "answer"),
    [
        ("02", {"question": "query", "answer": "response"}, "A crate", 1, "42"),
        ("02", {}, "A crate", 1, "42"),
        ("02", {"steps": "response"}, "A crate", 1, "42"),
        ("03", {"answer": "solution"}, "A square", 3, "81"),
        ("03", {}, "A square", 3, "81"),
        ("08", {"question": "{options} {question}"}, "A) 9\nB) 11\nC) 15 Which", 0, "B"),
        ("08", {}, "Which number is prime?\nA) 9\nB) 11\nC) 15", 0, "B"),
        ("09", {"question": "sQuestion", "answer": "lSolutions"}, "A jar", 0, "19"),
        ("10", {}, "What is 3+4?", 1, "7"),
        ("10", {"question": "messages"}, "What is 3+4?", 1, "7"),
        ("11", {}, "What is 3+4?", 0, "7"),
        ("12", {}, "Is 8 even?", 0, "yes"),
        ("13", {}, "Area", 2, "6"),
        ("18", {}, "Half of 5?", 0, "2.5"),
    ],
)
def test_sample_files(case, columns, question, n_steps, answer):
    (problem,) = read_problems(CASES / f"{case}-*", columns=Columns(**columns))
    assert problem.question.startswith(question)
    assert (len(problem.steps or ()), problem.answer) == (n_steps, answer)


@pytest.mark.parametrize(
    ("solution", "steps", "answer"),
    [
        ("Mr. Li has 2.\n#### 1,200\nThe answer is: 1,200", ("Mr. Li has 2.",), "1200"),
        ("<<1+1=2>>\n#### 2\n\nHope that helps!", ("<<1+1=2>>",), "2"),
        ("It is $\\boxed{.5}$.\nThe answer is: \\frac12", ("It is $\\boxed{.5}$.",), "\\frac12"),
        ("#### Step 1\nSo \\boxed{\\{x^{2}}", ("Step 1", "So \\boxed{\\{x^{2}}"), "\\{x^{2}"),
        ("Not \\boxed{1} but $\\boxed 2$.", ("Not \\boxed{1} but $\\boxed 2$.",), "2"),
        ("So $\\fbox{2}$ or $x=\\boxed{3}$", ("So $\\fbox{2}$ or $x=\\boxed{3}$",), "2, 3"),
        ("3+4=7. So the answer is 7.", ("3+4=7.",), "7"),
        ("3+4=7\n**Answer:** 7", ("3+4=7",), "7"),
        ("3+4=7\nFinal Answer: The final answer is $7$. I hope it is correct.", ("3+4=7",), "$7$"),
        ("<think>3+4=7</think>\n<answer>7</answer>", ("3+4=7",), "7"),
        ("<think>3+4=7</think>\n7", ("3+4=7",), "7"),
        ("Add 2.\nThe answer is: 5 because 2+3=5.", ("Add 2.",), "5"),
        ("Add 2. The answer is 5, since 2 and 3 make 5.", ("Add 2.",), "5"),
        ("Add 2.\nAnswer: **5 cats** (because 2+3=5)", ("Add 2.",), "5 cats"),
        ("Add 2.\nAnswer: 5 (2+3=5).", ("Add 2.",), "5"),
        ("Add 2.\nAnswer: B as it is prime", ("Add 2.",), "B"),
        ("Add 2.\nAnswer: 3 times as many", ("Add 2.",), "3 times as many"),
        ("Add 2.\nAnswer: open since May", ("Add 2.",), "open since May"),
        ("Add 2.\nAnswer: A as well as C", ("Add 2.",), "A as well as C"),
        ("<<2+3=5>>\n#### 5, which is odd", ("<<2+3=5>>",), "5"),
        ("$\\boxed{7}$", None, "$\\boxed{7}$"),
        ("9 (apples)", None, "9 (apples)"),
    ],
)
def test_the_final_answer_of_a_solution(solution, steps, answer):
    assert read({"problem": "q", "solution": solution}) == [("q", steps, answer)]


def test_a_solution_is_no_answer_where_none_is_needed_or_another_is_given():
    row = {"problem": "q", "solution": "So \\boxed{7}"}
    assert problems_from_rows([row], need_answer=False)[0].answer is None
    assert read(row | {"answer": "8"}) == [("q", None, "8")]


def test_a_question_in_parts():
    asdiv = {"body": "Ann has 9. ", "question": "How many?", "answer": "9 (apples)"}
    whole = asdiv | {"question": "Ann has 9. How many?"}
    assert read(asdiv, whole) == [("Ann has 9. How many?", None, "9 (apples)")] * 2
    alpaca = [{"instruction": "Add.", "input": text, "output": "7"} for text in ("3, 4", "")]
    assert [question for question, *_ in read(*alpaca)] == ["Add.\n\n3, 4", "Add."]
    assert read({"nums": [3, 4], "target": 1}, question="Use {nums}") == [("Use 3, 4", None, "1")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("user: 3+4?", "assistant: 7")},
        {"conversations": turns("system: ", "human: 3+4?", "gpt: 7", keys=("from", "value"))},
        {"prompt": "3+4?", "completion": " 7"},
        {"prompt": turns("user: 3+4?"), "completion": turns("assistant: 7")},
        {
            "messages": [{"role": "user", "content": [{"type": "text", "text": "3+4?"}]}],
            "answer": 7,
        },
        {"messages": str(turns("user: 3+4?", "assistant: 7")).replace("}, {", "}\n {")},
    ],
)
def test_conversations(row):
    assert read(row) == [("3+4?", None, "7")]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": NUMBERS, "answer": 1},
        {"choices": [9, 11, 15], "answer": "(b)"},
        {"choices": NUMBERS, "answer": "11"},
        {"choices": "['9' '11' '15']", "label": "1"},
        {"choices": {"label": LETTERS, "text": NUMBERS}, "answerKey": "B"},
        {"options": dict(zip(LETTERS, NUMBERS, strict=True)), "answer": "B) 11"},
        {"options": ["A)9", "B)11", "C)15"], "correct": "B"},
        {"options": "A ) 9 , B ) 11 , C ) 15", "correct": "b"},
        {"A": 9, "B": 11, "C": 15, "answer": "B"},
        {"A": 9, "B": 11, "C": 15, "i": 0, "options": [], "answer": "(B)"},
        {"answer_a": 9, "answer_b": 11, "answer_c": 15, "answer": "B"},
        {"answer_choices": NUMBERS, "answer": 1},
        {"candidates": NUMBERS, "answer": "11"},
        {"opa": "9", "opb": "11", "opc": "15", "cop": 1},
        {"question": SHOWN, "choices": NUMBERS, "answer": "B"},
        {
            "question": {
                "stem": "Prime?",
                "choices": [{"label": a, "text": b} for a, b in zip(LETTERS, NUMBERS, strict=True)],
            },
            "answerKey": "B",
        },
    ],
)
def test_multiple_choice(row):
    assert read({"question": "Prime?"} | row) == [(SHOWN, None, "B")]


def test_lettered_columns_are_shown_or_refused():
    row = {"question": "France?", "A": "Rome", "B": "Paris", "C": "Oslo"}
    for answer in ("1", "Paris"):
        assert read(row | {"answer": answer}) == [
            ("France?\nA) Rome\nB) Paris\nC) Oslo", None, "B")
        ]
    stray = row | {"answer": "B"}, row | {"answer": "E"}
    with pytest.raises(UserError, match="`E` of row 2 is none of its options"):
        read(*stray)
    assert read(*stray, question="question")[1] == ("France?", None, "E")


def test_positions_are_read_one_way_for_the_whole_table():
    def labels(*answers):
        rows = ({"question": "q", "choices": ["1", "x", "y"], "answer": a} for a in answers)
        return "".join(answer for *_, answer in read(*rows))

    assert (labels(0, 1, 2), labels(1, 2, 3), labels("1", "x")) == ("ABC", "ABC", "AB")
    assert read({"question": "a+b", "a": 1, "b": 2, "answer": 3}) == [("a+b", None, "3")]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"question": "q", "solution": "Add them.\nThat is 7."}, "marks no final answer"),
        ({"question": "q", "solution": "So \\boxed{}"}, "the answer in \\boxed{} is empty"),
        ({"question": "q", "answer": [1, 2]}, "`answer` should be text"),
        ({"question": "q", "answer": 1, "steps": "['a', 'b"}, "`steps` should be a list"),
        ({"question": "q", "choices": NUMBERS, "answer": "D"}, "`D` of row 1 is none of its"),
        ({"question": "q", "choices": [1, 2, 3], "answer": 2}, "texts or their positions"),
        (
            {"question": "q", "a": 9, "b": 11, "answer": 11},
            "`a`, `b` may be the question's options",
        ),
        ({"question": "q", "A": 9, "B": 8, "C": 7, "answer": "E"}, "may be the question's options"),
        ({"question": "q", "mc": {"choices": NUMBERS}, "answer": 1}, "`mc.choices` may be a part"),
        ({"question": "q", "distractor1": "x", "answer": "y"}, "`distractor1` may be a part"),
        ({"messages": turns("user: a", "assistant: b", "user: c", "assistant: d")}, "one user"),
        ({"prompt": "[{'role': 'user', 'content': 'q", "answer": 1}, "messages cannot be read"),
    ],
)
def test_a_doubtful_row_is_refused(row, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        read(row)
