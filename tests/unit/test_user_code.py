import sys
from types import ModuleType

import pytest

from ds_latent.common.code_digest import code_digest, named_digest
from ds_latent.common.user_code import Function, temporary_imports

SCRIPT = '''
import functools, time
LIMIT, calls, total = 3, [], 0
WEIGHTS = {"a": 1}
STARTED = time.time()
def helper(text, floor=0):
    return max(floor, len(text) - LIMIT)
class Judge:
    scale = 2
    def __init__(self, shift):
        self.shift, self.count = shift, 0
    def __call__(self, text):
        self.count += 1
        return self.scale * helper(text) + self.shift
judge = Judge(7)
def make(bonus):
    def reward(texts, power):
        """Long is good."""
        global total
        total += 1
        calls.append(STARTED)
        return [WEIGHTS["a"] * judge(c) ** power + bonus for c in texts if c not in {"x", "y"}]
    return reward
reward = functools.partial(make(0.5), power=2)
steps = 100
'''


def digest_of(source, file, calls=0):
    script = vars(ModuleType("__main__"))
    if file:
        file.write_text(source)
        script["__file__"] = str(file)
    else:
        source = source.replace("time.time()", "0")
    exec(source, script)
    for _ in range(calls):
        script["reward"](["abcde"])
    return code_digest(script["reward"])


@pytest.fixture(params=["script", "notebook"])
def file(request, tmp_path):
    return tmp_path / "script.py" if request.param == "script" else None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("- LIMIT", "+ LIMIT"),
        ("= 3,", "= 4,"),
        ("floor=0", "floor=1"),
        ("Judge(7)", "Judge(8)"),
        ("scale = 2", "scale = 3"),
        ("make(0.5)", "make(0.6)"),
        ("power=2", "power=3"),
        ('"y"', '"z"'),
    ],
)
def test_an_edit_of_anything_that_a_reward_uses_changes_its_digest(file, old, new):
    assert digest_of(SCRIPT.replace(old, new), file) != digest_of(SCRIPT, file)


def test_a_table_in_a_script_counts(tmp_path):
    file = tmp_path / "script.py"
    assert digest_of(SCRIPT.replace('{"a": 1}', '{"a": 2}'), file) != digest_of(SCRIPT, file)


def test_remarks_other_code_and_having_run_do_not(file):
    edited = SCRIPT.replace("Long is good.", "Longer.").replace("steps = 100", "steps = 200")
    assert digest_of(f"# A remark\n\n{edited}", file, calls=2) == digest_of(SCRIPT, file)


def test_a_named_file_is_read_anew_for_each_run_and_leaves_no_trace(tmp_path):
    path_before = list(sys.path)
    for value in (1, 22):
        (tmp_path / "my_judge.py").write_text(f"def judge():\n    return {value}\n")
        with temporary_imports():
            assert Function(f"{tmp_path}/my_judge.py:judge", "the reward")() == value
    assert sys.path == path_before and "my_judge" not in sys.modules


def test_the_named_file_counts_although_the_function_comes_from_elsewhere(tmp_path):
    digests = set()
    for name in ("eq", "is_"):
        (tmp_path / "picked.py").write_text(f"import operator\nok = operator.{name}\n")
        with temporary_imports():
            digests.add(named_digest(f"{tmp_path}/picked.py:ok"))
    assert len(digests) == 2


def test_a_file_named_like_a_library_does_not_replace_it(tmp_path):
    (tmp_path / "json.py").write_text("def judge():\n    return 7\n")
    with temporary_imports():
        assert Function(f"{tmp_path}/json.py:judge", "the reward")() == 7
        assert hasattr(sys.modules["json"], "loads")
