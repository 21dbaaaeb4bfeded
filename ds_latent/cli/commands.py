"""What each command does. Each imports what it needs when it runs."""

import os
from argparse import Namespace
from pathlib import Path

from ds_latent.cli.spawn import follow_spawner, spawn
from ds_latent.common.errors import UserError
from ds_latent.config.loading import load_config, parse_override
from ds_latent.config.schema import COLUMN_SETTINGS, SETTINGS, Command, Config
from ds_latent.distributed.signals import StopRequest


def train(arguments: Namespace) -> int:
    if not arguments.dry_run:
        return _launch(arguments, rehearse=False)
    from ds_latent.trainer.inputs import read_inputs

    inputs = read_inputs(*_settings(arguments))
    from ds_latent.trainer.dry_run import dry_run

    for line in dry_run(inputs):
        print(line)
    return 0


def check(arguments: Namespace) -> int:
    return _launch(arguments, rehearse=True)


def prepare(arguments: Namespace) -> int:
    from ds_latent.trainer.inputs import read_inputs

    inputs = read_inputs(*_settings(arguments))
    from ds_latent.model.io.hub_cache import pin, unpin
    from ds_latent.trainer.build import starting_reasoner
    from ds_latent.trainer.setup import fresh_start

    model = inputs.config.model
    for source in filter(None, (model.path, model.explainer)):
        unpin(source)
    start, spec = fresh_start(inputs, "fp32")
    starting_reasoner(spec, start.config)
    pin(model.path)
    if model.explainer and spec.explainer:
        pin(model.explainer)
    print(
        f"Ready for {inputs.command} without a network: {model.path} is on disk, "
        f"and all {len(inputs.train)} problems are tokenised and fit it."
    )
    return 0


def evaluate(arguments: Namespace) -> int:
    from ds_latent.evaluation import command

    return command.evaluate(arguments)


def generate(arguments: Namespace) -> int:
    from ds_latent.model.reasoner import LatentReasoner

    reasoner = LatentReasoner.from_pretrained(arguments.model)
    (result,) = reasoner.generate(arguments.question, True, arguments.temperature, arguments.seed)
    for number, thought in enumerate(result.thoughts or (), 1):
        print(f"thought {number}: {thought}")
    if result.truncated_thoughts:
        print(f"({result.truncated_thoughts} of them cut at prompt.max_explanation_tokens)")
    print(f"output: {result.output}")
    cut = " (the output reached prompt.max_answer_tokens)" * result.truncated
    print(f"answer: {result.answer or 'none, as the output has no single ###'}{cut}")
    return 0


def export(arguments: Namespace) -> int:
    from ds_latent.runs.export import export_checkpoint, find_checkpoint, write_card

    checkpoint = find_checkpoint(arguments.source, arguments.best, warn=print)
    export_checkpoint(checkpoint, _unused(arguments.out), explainer=not arguments.no_explainer)
    write_card(checkpoint, arguments.out)
    print(f"Exported {checkpoint.folder} to {arguments.out}")
    return 0


def import_(arguments: Namespace) -> int:
    from ds_latent.model.io.published import import_published

    out, a = _unused(arguments.out), arguments
    import_published(a.file, a.base, a.per_thought, a.max_thoughts).save_pretrained(out)
    print(f"Imported {arguments.file} to {out}")
    return 0


def report(arguments: Namespace) -> int:
    from ds_latent.report.page import write_report

    print(f"Wrote {write_report(arguments.folder, arguments.steps)}")
    return 0


def init(_: Namespace) -> int:
    from ds_latent.cli.init import copy_templates

    for line in copy_templates(Path()):
        print(line)
    return 0


def demo(arguments: Namespace) -> int:
    from ds_latent.cli.demo import run_demo

    return run_demo(arguments.out)


def _unused(out: Path) -> Path:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already; choose a new or empty folder")
    return out


def _settings(arguments: Namespace) -> tuple[Command, Config]:
    typed = vars(arguments).keys() & {*SETTINGS, *COLUMN_SETTINGS}
    given = {key: parse_override(key, getattr(arguments, key)) for key in sorted(typed)}
    command = getattr(arguments, "training", arguments.command)
    if command is None:
        model = Path(load_config("sft", arguments.config, given).model.path)
        command = "rl" if (model / "ds_latent.json").is_file() else "sft"
    return command, load_config(command, arguments.config, given)


def _launch(arguments: Namespace, rehearse: bool) -> int:
    command, config = _settings(arguments)
    is_rank = follow_spawner()
    if arguments.nproc and not is_rank:
        if "RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            raise UserError("--nproc starts its own ranks; leave it out under another launcher")
        return spawn(arguments.words, arguments.nproc)
    stop = StopRequest(config.run.max_minutes)
    stop.listen()
    from ds_latent.trainer import job

    return job.run_job(job.rehearse if rehearse else job.train, command, config, stop)
