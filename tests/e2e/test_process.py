"""What the `ds-latent` program owes to the process, the terminal and the disk around it."""

import gzip
import os
import pty
import resource
import signal
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

from support import tiny
from support.runs import SECONDS, execute, flags, started, steps_done, wait_until

REWARD = """
import gzip, multiprocessing, zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

if multiprocessing.current_process().name == "MainProcess":
    plain = Path(__file__).with_name("plain.txt").open("w")
    packed = gzip.open(Path(__file__).with_name("packed.gz"), "wt")
    archive = zipfile.ZipFile(Path(__file__).with_name("a.zip"), "w")
    archive.writestr("note", "kept")

def one(text):
    return len(text) / 10

pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

def judge(completions):
    plain.write("called\\n")
    packed.write("called\\n")
    return list(pool.map(one, completions))
"""


def test_a_closed_terminal_saves_the_run_and_the_files_that_a_reward_holds_open(recipe, tmp_path):
    (tmp_path / "21_judge.py").write_text(REWARD)
    changes = {"reward.functions": f"{tmp_path}/21_judge.py:judge", "train.steps": 10**5}
    terminal, inside = pty.openpty()
    streams = {"stdin": inside, "stdout": inside, "stderr": inside}
    with started("ds-latent", "rl", *flags(recipe("rl", changes=changes)), **streams) as job:
        os.close(inside)
        wait_until(lambda: steps_done(tmp_path / "run") >= 2)
        os.close(terminal)
        job.send_signal(signal.SIGHUP)
        assert job.wait(SECONDS) == 75
    steps = steps_done(tmp_path / "run")
    assert (tmp_path / f"run/checkpoints/step-{steps}").is_dir()
    assert (tmp_path / "plain.txt").read_text() == "called\n" * steps
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == b"called\n" * steps
    assert zipfile.ZipFile(tmp_path / "a.zip").read("note") == b"kept"


def test_a_dry_run_shows_any_text_in_an_ascii_locale(recipe, tmp_path):
    rows = [{"question": "1+2", "steps": ["<<1+2=3>>"], "answer": "3"}]
    data = tiny.write_rows(tmp_path / "d.jsonl", rows)
    tokenizer = tiny.word_tokenizer()
    tokenizer.add_tokens(["€"])
    tiny.write_rows(data, [rows[0] | {"question": "1€+2€"}])
    changes = {
        "data.train": data,
        "model.path": tiny.write_lm(tmp_path / "lm", tokenizer=tokenizer),
    }
    changes["prompt.max_answer_tokens"] = "8"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = flags(recipe("sft", changes=changes))
    output = execute("ds-latent", "sft", "--dry-run", *words, env=ascii_only)
    assert "1\\u20ac+2" in output and "The dry run passed" in output


def test_an_export_that_runs_out_of_room_says_so_and_leaves_nothing(tmp_path):
    run = Path(__file__).parents[1] / "stored/format-2/sft-coconut"
    size = (run / "model/policy/model.safetensors").stat().st_size

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, size - 1))

    output = execute("ds-latent", "export", run, tmp_path / "out", status=1, preexec_fn=limit_files)
    assert output.splitlines()[-1] == f"ds-latent: error: {tmp_path / 'out'}: File too large"
    assert "Traceback" not in output and not list(tmp_path.iterdir())


def test_a_rank_that_is_signalled_again_as_it_leaves_speaks_once():
    script = """
import signal
from ds_latent.cli import commands
again = [signal.SIGTERM]
commands.complain = lambda text: (print(text), again and signal.raise_signal(again.pop()))
signal.signal(signal.SIGTERM, commands._leave)
commands._leave()
"""
    assert execute(sys.executable, "-uc", script, status=1) == "interrupted\n"


def test_version():
    assert execute("ds-latent", "--version") == f"ds-latent {version('ds-latent')}\n"
