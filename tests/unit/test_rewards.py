import re
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.runs import REWARDS, lines

from ds_latent.common.errors import UserError
from ds_latent.config.schema import RewardConfig
from ds_latent.data.problems import Problem
from ds_latent.methods.rollouts.records import KEYS
from ds_latent.rewards import answers_match, coherence, latex
from ds_latent.rewards.grading import Grader
from ds_latent.rewards.scoring import Scorer
from ds_latent.rewards.truth import holds, verdicts

CASES = Path(__file__).parents[1] / "cases"
PROBLEM = Problem(0, "48/2+48", None, "72", columns={"level": 3})
COHERENT = ["<<48/2=24>>", "<<48+24=72>>"]


@pytest.mark.parametrize(
    "case", lines(CASES / "answers.jsonl") + lines(CASES / "spellings.jsonl"), ids=str
)
def test_answer_cases(case):
    assert answers_match(case["gold"], case["prediction"]) is case["match"]


@pytest.mark.parametrize("case", lines(CASES / "coherence.jsonl"), ids=str)
def test_coherence_cases(case):
    assert coherence(case["thoughts"], case["answer"]) == pytest.approx(case["coherence"], abs=1e-6)


@pytest.mark.parametrize(
    ("gold", "prediction", "match"),
    [
        ("3 pm", "3 am", False),
        ("25%", "0.25%", False),
        ("2", "2x", False),
        ("18", "18 or so", False),
        ("7", "7 sixths", False),
        ("20", "20 fifty", False),
        ("5", "5 is wrong", False),
        ("5 m", "5 ms", False),
        ("1 apple", "1 apples", True),
        ("18", None, False),
        ("-5", "-$5", True),
        ("1000", "1e3", True),
        ("72", r"$\boxed{72}$", True),
        ("1", "9" * 5000, False),
        ("(1,2)", "(1, 2)", True),
        ("(1,2)", "(2, 1)", False),
        ("[0,1]", "(0, 1)", False),
        ("2x+1", "1 + 2x", True),
        ("x-1", "1-x", False),
        ("3+4i", "3 + 4i", True),
        (r"\text{(B)}", "B", True),
        ("7", "3+4", False),
        ("2020-01-02", "2020-02-01", False),
        ("5", "x^2=5", False),
        (r"\sqrt{2}", r"x = \sqrt2", True),
        ("1", r"\frac{1}{99999!}", False),
    ],
)
def test_further_answers(gold, prediction, match):
    assert answers_match(gold, prediction) is match


def test_an_answer_that_takes_too_long_is_counted_apart_and_harms_no_other():
    grade = Grader()
    for endless in (
        r"(9^{999})^{(9^{999})}",
        r"((99^{999})^{999})^{999}",
        r"\binom{9^{99}}{9^{98}}",
    ):
        found = grade("1", f"### {endless}", None)
        assert (found.accuracy, found.timed_out) == (0, True)
    assert not grade("1", r"### \frac{3}{2}", None).timed_out
    assert grade(r"2\sqrt{3}", r"### \sqrt{12}", None).accuracy == 1


def test_a_killed_latex_process_is_replaced():
    latex._worker().kill()
    latex._worker().wait()
    assert answers_match(r"\frac34", "0.75")


PIECES = [
    *"0123456789+-*/^!(){}.,%$ e=x\n\ud800\0",
    r"\frac",
    r"\sqrt",
    r"\boxed",
    r"\text",
    r"\pi",
]


@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_no_text_crashes_the_matcher_or_the_check_of_equations(text):
    assert answers_match("7", text) in (True, False)
    assert answers_match(f"a{text}", f"A{text}")
    assert holds(text, "7") in (True, False)
    assert set(verdicts([text, f"1+{text}=7", f"<<{text}=7>>"])) <= {True, False}


@pytest.mark.parametrize(
    ("thought", "found"),
    [
        ("<<48/2=24>>", [True]),
        ("<<2+3*4=20>>\n<<(2+3)*4=20>>", [False, True]),
        ("<<.1+.2=.3>> <<1,000*-2=-2,000>> <<20%*$50=10>> <<1/4=25%>>", [True] * 4),
        ("<<10/3=3.33>> <<10/3=3.34>> <<10/3=3>>", [True, False, False]),
        ("<<1/0=0>> <<1+=1>> <<1+1=two>> <<1+1=3=2>>", [False] * 4),
        ("<<2(3)=6>> <<7//2=3>> <<2x3=6>> <<1+1=4/2=2>>", [True] * 4),
        ("<<9**9**9=1>> <<n=1>> <<x=1>> <<2x+1=7>> <<3+4", []),
        ("", []),
        ("Natalia sold 48+24 = 72 clips altogether.", [True]),
        ("Natalia sold 48+24 = 73 clips altogether.", [False]),
        ("Natalia sold 48/2 = <<48/2=24>>24 clips.", [True]),
        ("In 2 days, she earned 0.2 x 50 = $10.", [True]),
        ("That is $1,200 \N{EN DASH} $200 = $1,000, and 2 times 3 = 7.", [True, False]),
        ("20% of $50 = $10; 50% + 20% = 70%; 1/4 * 100 = 25%; 10% * 50 = 6", [True] * 3 + [False]),
        ("3 boxes * 12 eggs/box = 36 eggs, and 24 laps x 100 m/lap = 2500 m", [True, False]),
        ("The area of 4 rooms = 2 * (3 + 4) = 2 * 7 = 15", [True, False]),
        ("She has 2 + 3 = 5 * 2 = 10.", [True, True]),
        ("He needs 6 / 1/2 = 12 scoops (as 1 1/2 + 1 = 2.5).", [True, True]),
        ("He reads 30 x (1 and 1/3) = 40 pages, and has 1 - 2/3 = 1/3 of $9.", [True, True]),
        ("Every terpus is a brimpus.", []),
        ("So 3x-5=16, x + 3 + 4 = 10 and x = 7.", []),
        ("1 hour = 60 minutes, so 1 hour + 30 minutes = 90 minutes.", []),
        ("It ends at 7:50 + 30 minutes = 8:20, and costs 4 * 50 cents = $2.", []),
        ("Each gets 100 / 3 = 33 stickers, with 1 remaining.", []),
    ],
)
def test_true_equations(thought, found):
    assert verdicts([thought]) == found


def test_thoughts_without_equations_have_no_share_of_true_ones():
    assert Grader()("a", "### a", ["Tom is a terpus."]).true_equations is None


def test_the_latex_process_outlives_the_signals_that_stop_a_run():
    worker = latex._worker()
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1):
        worker.send_signal(number)
    assert answers_match(r"\frac58", "0.625")
    assert latex._worker() is worker


def test_latex_is_compared_off_the_main_thread_too():
    found = []
    thread = threading.Thread(target=lambda: found.append(answers_match(r"\frac12", "0.5")))
    thread.start()
    thread.join()
    assert found == [True]


@given(st.integers(-(10**18), 10**18))
def test_a_number_matches_its_spellings_and_no_neighbour(n):
    assert all(answers_match(str(n), text) for text in (f"{n:,}", f"{n}.00", f"{2 * n}/2"))
    assert not answers_match(str(n), str(n + 1))


@given(st.lists(st.text("<>=+-*/.,0123 e%\n٣²", max_size=14), max_size=4), st.text(max_size=8))
def test_coherence_of_any_text_is_a_share(thoughts, answer):
    assert coherence(thoughts, answer) * len(thoughts) in map(
        pytest.approx, range(len(thoughts) + 1)
    )


def test_a_thought_of_several_equations_has_the_last_result_and_all_operands():
    assert coherence(["<<1+1=2>>", "<<2*3=6>>\n<<6+1=7>>"], "7") == 1
    assert coherence(["<<3+4=7"], "7") == 0


@pytest.mark.parametrize(
    ("output", "accuracy", "well_formed"),
    [
        ("### 72", 1, 1),
        ("\n ###72", 1, 1),
        ("<<48+24=72>>\n### 72", 1, 0),
        ("### 71", 0, 1),
        ("### ", 0, 0),
        ("72", 0, 0),
        ("### 72 ### 72", 0, 0),
        ("#### 72", 0, 1),
    ],
)
def test_only_the_format_reward_wants_the_mark_first(output, accuracy, well_formed):
    found = Grader()("72", output, None)
    assert (found.accuracy, found.format) == (accuracy, well_formed)


def score(outputs, problem=PROBLEM, **weights):
    config = RewardConfig(**weights)
    scorer = Scorer(config, Grader(config.matcher), [problem], KEYS)
    completions = [
        SimpleNamespace(output=o, tokens=[1, 2], n_thoughts=2, thoughts=COHERENT) for o in outputs
    ]
    return scorer, scorer([(problem, completion) for completion in completions], 2)


def test_coherence_pays_only_with_a_right_answer():
    scorer, rewards = score(["### 72", "### 70"])
    assert [reward.score for reward in rewards] == pytest.approx([1.6, 0.5])
    assert scorer.formula == "1 * accuracy + 0.5 * format + 0.1 * coherence * accuracy"


def test_without_accuracy_coherence_pays_alone_and_needs_no_gold():
    scorer, rewards = score(["### 72", "### 70"], Problem(0, "q", None, None), accuracy=0)
    assert [reward.score for reward in rewards] == pytest.approx([0.6, 0.55])
    assert scorer.formula == "0.5 * format + 0.1 * coherence"


def test_the_thought_penalty_counts_only_with_a_right_answer():
    scorer, rewards = score(["### 72", "### 70"], thought_penalty=0.02)
    found = [number for reward in rewards for number in (reward.score, reward.from_thoughts)]
    assert found == pytest.approx([1.6 - 0.04, 0.1, 0.5, 0])
    assert scorer.formula.endswith("coherence * accuracy - 0.02 * n_thoughts * accuracy")


def test_a_matcher_judges_accuracy_and_is_named_when_it_fails(function):
    matcher = function("return {'seventy-two': gold == '72', 'x': 'yes'}[answer]", "gold, answer")
    _, rewards = score(["### seventy-two", "none"], matcher=matcher)
    assert [reward.grade.accuracy for reward in rewards] == [1, 0]
    for output, complaint in {"### 72": "raised KeyError", "### x": "returned 'yes'"}.items():
        with pytest.raises(UserError, match=f"matcher .*mine.py:mine {complaint}"):
            score([output], matcher=matcher)


@pytest.fixture
def function(tmp_path):
    def write(body, parameters="**lists"):
        file = tmp_path / "mine.py"
        file.write_text(f"import numpy, torch\ndef mine({parameters}):\n    {body}\n")
        return f"{file}:mine"

    return write


def test_a_function_gets_every_list_and_its_weight(function):
    name = function("return [{'score': 2, 'got': {k: v[0] for k, v in lists.items()}}, None]")
    _, (first, second) = score(["### 72", "?"], functions=[{"name": name, "weight": 0.25}])
    assert first.extras["got"] == {
        "prompts": "48/2+48",
        "completions": "### 72",
        "completion_ids": [1, 2],
        "thoughts": COHERENT,
        "answer": "72",
        "level": 3,
    }
    assert (first.score, second.score, second.extras) == (2.1, 0, {"reward/mine": None})


@pytest.mark.parametrize("array", ["numpy.array", "torch.tensor"])
def test_a_function_may_return_an_array(function, array):
    _, rewards = score(["?", "?"], functions=[function(f"return {array}([1.0, 2.0])")])
    assert [reward.score for reward in rewards] == [1, 2]


def test_a_function_may_come_from_a_module_and_decides_whether_thoughts_are_decoded():
    scorer, _ = score(["?"], coherence=0, functions=["support.rewards:constant"])
    assert not scorer.reads_thoughts
    worked = Problem(0, "q", (), "1", columns={"steps": []})
    assert score(["?"], worked, coherence=0, functions=[f"{REWARDS}:fingerprint"])[0].reads_thoughts


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("return [1.0]", "returned 1 results for 2 rollouts"),
        ("return [1.0, float('nan')]", "returned NaN, not a finite number"),
        ("return [1.0, {'score': numpy.inf}]", "returned Infinity"),
        ("return ['1', '2']", "not a finite number"),
        ("return 1.0", "not a list"),
        ("return [{'reward': 1}] * 2", "without `score`"),
        ("return [{'score': 1, 'output': 'x'}] * 2", "the extra `output`"),
        ("return [{'score': 1, 'x': {1}}] * 2", "JSON cannot hold: a set"),
        ("return 1 / 0", "raised ZeroDivisionError"),
        ("raise SystemExit", "raised SystemExit"),
        ("return (", "cannot be loaded: SyntaxError"),
    ],
)
def test_a_faulty_function_is_named(function, body, complaint):
    with pytest.raises(UserError, match=f"mine.py:mine .*{re.escape(complaint)}"):
        score(["?", "?"], functions=[function(body)])


def test_a_function_that_wants_an_unknown_column_is_refused_before_any_call(function):
    with pytest.raises(UserError, match="missing a required argument: 'difficulty'"):
        score([], functions=[function("pass", "completions, difficulty")])
