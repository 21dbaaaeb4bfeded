"""Start runs, on kept ranks or as a user does, and read what they leave."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, redirect_stdout, suppress
from itertools import dropwhile
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import ds_latent
from ds_latent.api import training
from ds_latent.api.arguments import make_job
from ds_latent.cli import main
from ds_latent.config.loading import load_config
from ds_latent.data.training_data import read_training_data
from ds_latent.distributed.shards import Piece, Shards
from ds_latent.distributed.signals import StopRequest
from ds_latent.model.io.saving import realised
from ds_latent.parts import Callback, Grpo, Sft
from ds_latent.runs.console import Console
from ds_latent.trainer.build import starting_reasoner
from ds_latent.trainer.inputs import make_inputs
from ds_latent.trainer.loop import Trainer
from ds_latent.trainer.run import Run
from ds_latent.trainer.start import fresh_start

REPOSITORY = Path(__file__).parents[2]
SHARED = REPOSITORY.parent / "shared"
BIN = Path(sys.executable).parent
REWARDS = Path(__file__).with_name("rewards.py")
SECONDS = 120


class SignalAt(Callback):
    """Sends the last rank alone a signal, once a step is done."""

    def __init__(self, step, number=signal.SIGTERM):
        self.step, self.number = step, number

    def on_start(self, state):
        self.on_step(state, {})

    def on_step(self, state, metrics):
        if state.step == self.step and state.rank == int(os.environ["WORLD_SIZE"]) - 1:
            signal.raise_signal(self.number)


def train(world, command, settings, stop_at=None, **arguments):
    """On a kept rank: the exit status that the command would have."""
    callbacks = [SignalAt(stop_at), *arguments.pop("callbacks", ())]
    try:
        result = ds_latent.train(command, settings, callbacks=callbacks, **arguments)
    except ds_latent.Interrupted:
        return 75
    return 0 if result.model else 75


def run_command(world, *words):
    """On a kept rank: the exit status of `ds-latent WORDS`."""
    return main([str(word) for word in words])


def printed(world, function, *arguments):
    """On a kept rank: the function's result, and what it printed."""
    with redirect_stdout(io.StringIO()) as output:
        return function(world, *arguments), output.getvalue()


def read_inputs(command, config):
    method = Sft() if command == "sft" else Grpo()
    return make_inputs(command, config, read_training_data(command, config), method)


def untrained(settings):
    """The model that an SFT run with these settings starts from."""
    job = make_job("sft", settings)
    start, spec = fresh_start(training._inputs(job, training._read_data(job)), "fp32")
    return starting_reasoner(spec, start.config, start.replaced)


def assert_first_step(run, terms, weights, parameters):
    """A reference's terms, and the norm of their weighted sum's gradient, are those of the run."""
    loss = sum(weights.get(name, 1) * value for name, value in terms.items())
    gradients = torch.autograd.grad(loss, list(parameters), retain_graph=True, allow_unused=True)
    norm = torch.nn.utils.get_total_norm([g.to_dense() for g in gradients if g is not None])
    expected = terms | {"loss": loss, "grad_norm": norm}
    expected, first = {k: torch.as_tensor(v).item() for k, v in expected.items()}, metrics(run)[0]
    assert {key: first[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)


@contextmanager
def opened(world, command, settings):
    """A run's trainer, for a test that looks inside."""
    inputs = world.each(lambda: read_inputs(command, load_config(command, settings)))
    with closing(Run(world, inputs, Console(speaks=world.is_first))) as run:
        yield Trainer(run, StopRequest(None))


def flags(settings):
    as_text = {k: v if isinstance(v, str | Path) else json.dumps(v) for k, v in settings.items()}
    return [word for key, value in as_text.items() for word in (f"--{key}", str(value))]


@contextmanager
def started(*command, env=None, **options):
    """A process with its output in one pipe. Whatever it leaves running is ended."""
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen([str(word) for word in command], env=env, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def execute(*command, status=0, **options):
    """The command's output."""
    with started(*command, **options) as process:
        output, _ = process.communicate(timeout=SECONDS)
    assert status is None or process.returncode == status, output
    return output


def after_slow_loading(said):
    """The lines, less those that a busy machine prints before a run has its log."""
    return list(dropwhile(lambda line: re.fullmatch(r"(Loading|Reading) .* s\)", line), said))


def wait_until(condition, seconds=SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.005)


def steps_done(run):
    file = Path(run) / "metrics.jsonl"
    return file.read_text().count("\n") if file.exists() else 0


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def metrics(run):
    timeless = lambda line: {k: v for k, v in line.items() if not k.startswith("perf/")}  # noqa: E731
    return [timeless(line) for line in lines(run / "metrics.jsonl")]


def rollouts(run):
    return {int(file.stem): lines(file) for file in (run / "rollouts").glob("*.jsonl")}


def weights(model):
    return {name: t for name, t in tensors(model).items() if not name.startswith("seen.")}


def tensors(model):
    files = sorted(model.rglob("*.safetensors"))
    assert files
    return {f"{f.relative_to(model)}:{k}": t for f in files for k, t in load_file(f).items()}


def optimizer_state(checkpoint):
    """For each weight: its fp32 value and AdamW's two moments, flat."""
    shards, state = Shards(checkpoint), {}
    for part in shards.parts():
        for name, weight in realised(shards.weights(part)).items():
            state[f"{part}.{name}"] = found = torch.zeros(3, weight.numel())
            shards.fill(Piece(f"{part}.{name}", 0, weight.numel(), 0, 0), *found)
    return state


def assert_same_run(found, expected):
    """Bit for bit."""
    assert metrics(found) == metrics(expected)
    assert lines(found / "eval.jsonl") == lines(expected / "eval.jsonl")
    assert rollouts(found) == rollouts(expected)
    torch.testing.assert_close(
        tensors(found / "model"), tensors(expected / "model"), rtol=0, atol=0
    )
