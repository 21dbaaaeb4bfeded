"""`train` and `evaluate` in processes of their own: a script, a notebook, and two ranks."""

import json
import sys

import pytest
from jupyter_client.manager import start_new_kernel
from support import tiny
from support.runs import SECONDS, assert_same_run, execute, lines

SCRIPT = """
import json, os, signal, sys, threading
import torch
from ds_latent import Callback, UserError, evaluate, train
from ds_latent.parts import LossTerm

settings, rows = json.loads({settings!r}), json.loads({rows!r})

def brevity(completion_ids):
    return [-len(ids) for ids in completion_ids]

class CtrlC(Callback):
    def on_step(self, state, metrics):
        if state.step == 2:
            signal.raise_signal(signal.SIGINT)

class Faulty(LossTerm):
    def forward(self, batch):
        raise ZeroDivisionError

def process():
    handlers = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    state = torch.distributed.is_initialized(), torch.get_num_threads(), threading.active_count()
    seeds = torch.get_rng_state().tolist()
    return dict(os.environ), list(sys.path), handlers, sys.excepthook, state, seeds

def run(name, **more):
    folder = {{"run.dir": os.path.join(settings["run.dir"], name)}}
    return train("rl", [settings, folder], data=rows, rewards=[brevity], **more)

def raises(kind, *arguments, **keywords):
    try:
        run(*arguments, **keywords)
    except kind:
        return True

whole = run("whole")
before = process()
assert raises(KeyboardInterrupt, "broken", callbacks=[CtrlC()])
assert raises(UserError, "broken", matcher=lambda gold, answer: True)
assert raises(ZeroDivisionError, "faulty", parts=[Faulty()])
broken = run("broken")
assert process() == before
assert evaluate(broken.model, rows) == evaluate(whole.model, rows)
print("all done at step", broken.step)
"""


@pytest.fixture
def script(recipe, tmp_path):
    settings = recipe("rl", changes={"reward.functions": [], "train.steps": 3})
    del settings["data.train"]
    yield SCRIPT.format(settings=json.dumps(settings), rows=json.dumps(tiny.arithmetic(9)))
    assert_same_run(tmp_path / "run/broken", tmp_path / "run/whole")
    assert len(lines(tmp_path / "run/whole/metrics.jsonl")) == 3


def test_a_notebook_trains_again_and_again(script):
    manager, client = start_new_kernel(startup_timeout=SECONDS)
    said = []
    try:
        # The kernel has threads of its own, which come and go.
        cell = script.replace(", threading.active_count()", "")
        reply = client.execute_interactive(cell, timeout=SECONDS, output_hook=said.append)
        assert reply["content"]["status"] == "ok", reply["content"].get("traceback")
        assert manager.is_alive()
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "all done at step 3" in "".join(message["content"].get("text", "") for message in said)


@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun"])
def test_a_script_does_so_on_two_ranks(script, tmp_path, launcher):
    (tmp_path / "script.py").write_text(script)
    words = {
        "deepspeed": ["deepspeed", "--num_gpus", 2],
        "torchrun": ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
    }[launcher]
    output = execute(*words, tmp_path / "script.py")
    assert output.count("all done at step") == 2
    assert "2 ranks" in output


def test_the_callers_exception_survives_the_command_line(recipe, tmp_path):
    words = [word for key, value in recipe("sft").items() for word in (f"--{key}", str(value))]
    code = f"from ds_latent.cli import main\nassert main({['sft', *words]}) == 0\nraise KeyError(7)"
    assert "KeyError: 7" in execute(sys.executable, "-c", code, status=1)
