"""The commands and their options. Nothing here imports torch, so that --help answers at once."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ds_latent.cli import commands
from ds_latent.common.errors import UserError
from ds_latent.config.loading import SOURCES, unknown_setting
from ds_latent.config.presets import PRESETS
from ds_latent.config.schema import COLUMN_SETTINGS, SETTINGS, TRAIN_DEFAULTS
from ds_latent.tasks.catalog import OPTIONS, TASKS, takers


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    arguments, unknown = parser.parse_known_args(words)
    if arguments.command == "lm-eval":
        arguments.passed_on = unknown
        return arguments
    if arguments.command == "rl" and "--method" in (word.partition("=")[0] for word in unknown):
        raise UserError("--method is for `sft`. RL takes the model's own parts, and --rl.objective")
    if unknown and "takes_settings" in arguments and unknown[0].startswith("--"):
        raise unknown_setting(unknown[0][2:].partition("=")[0])
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ds-latent", description="Train language models that reason in latent vectors."
    )
    parser.add_argument("--version", action="version", version=f"ds-latent {version('ds-latent')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        return sub

    demo = command("demo", commands.demo, "Run SFT, RL and the probe on a tiny model.")
    demo.add_argument("--out", type=Path, default=Path("runs/demo"), help="default: runs/demo")

    command("init", commands.init, "Copy the recipes and launch files into this folder.")

    task = command("task", commands.task, "Write a generated task and an untrained tiny model.")
    task.add_argument("name", choices=list(TASKS))
    task.add_argument("out", type=Path, help="a new or empty folder")
    task.add_argument("--seed", type=_seed, default=0, help="for the problems and the weights")
    for name, meaning in OPTIONS.items():
        flag, meaning = "--" + name.replace("_", "-"), f"{meaning}; for {', '.join(takers(name))}"
        task.add_argument(flag, type=_count, default=argparse.SUPPRESS, metavar="N", help=meaning)

    sft = command("sft", commands.train, "Train on worked problems.")
    rl = command("rl", commands.train, "Train on questions and answers, or on rewards.")
    for sub in (sft, rl):
        sub.add_argument(
            "--dry-run",
            action="store_true",
            help="check the settings, data and rewards without weights, and show an example",
        )
        _add_settings(sub, presets=sub is sft)
    prepare = command("prepare", commands.prepare, "Fetch the model and measure the data.")
    check = command("check", commands.check, "Rehearse a run, and project its time and size.")
    for sub in (prepare, check):
        sub.add_argument(
            "training",
            nargs="?",
            choices=list(TRAIN_DEFAULTS),
            help="default: sft with a method or a plain LM, otherwise rl",
        )
        _add_settings(sub, launches=sub is check)

    evaluate = command("eval", commands.evaluate, "Measure a model on sets of problems.")
    generate = command("generate", commands.generate, "Answer a question and show the thoughts.")
    probe = command("probe", commands.probe, "Test whether a model uses its latents.")
    for sub in (evaluate, generate, probe):
        sub.add_argument("model", type=Path, help="a model folder, or its name on the hub")
    _add_evaluation(evaluate)
    probe.add_argument(
        "--data",
        action="append",
        required=True,
        metavar="FILE",
        help="the problems; may be repeated",
    )
    probe.add_argument("--seed", type=_seed, default=0, help="for the noise that replaces thoughts")
    for sub in (evaluate, probe):
        _add_grading(sub)
    generate.add_argument("question", help="put -- before one that starts with a minus")
    for sub in (evaluate, generate):
        sub.add_argument("--temperature", type=float, help="sample; by default nothing is sampled")
        sub.add_argument("--seed", type=int, default=0, help="for sampling")
        sub.add_argument(
            "--max-thoughts", type=_whole, metavar="N", help="default: the model's own limit"
        )
    for sub in (evaluate, generate, probe):
        sub.add_argument(
            "--part",
            action="append",
            default=[],
            dest="parts",
            metavar="FILE.py:NAME",
            help="your own latent, stop rule or loop that the model needs; may be repeated",
        )

    export = command("export", commands.export, "Turn a checkpoint into a model folder.")
    export.add_argument("source", type=Path, help="a checkpoint, or a run folder for its newest")
    export.add_argument("out", type=Path, help="the model folder to write")
    export.add_argument("--best", action="store_true", help="take the run's best checkpoint")
    export.add_argument("--no-explainer", action="store_true", help="answering does not need it")

    report = command("report", commands.report, "Write runs as one HTML page, live ones too.")
    report.add_argument(
        "folders", type=Path, nargs="+", metavar="RUN", help="a run folder, or several to overlay"
    )
    report.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="default: RUN/report.html, or runs.html for several",
    )
    report.add_argument(
        "--steps",
        type=_count,
        nargs="+",
        metavar="N",
        help="the steps whose rollouts to show; default: up to 40, evenly spread",
    )

    summary = "Run lm-evaluation-harness, with its own options and `--model ds-latent`."
    subparsers.add_parser("lm-eval", help=summary, add_help=False).set_defaults(
        run=commands.harness
    )

    summary = "Turn an ATP-Latent, SIM-CoT or Coconut file into a model folder."
    published = command("import", commands.import_, summary)
    published.add_argument("file", type=Path, help="the state dict")
    published.add_argument("out", type=Path, help="the model folder to write")
    published.add_argument("--base", required=True, help="the LM that it was trained from")
    published.add_argument("--per-thought", type=_count, default=2, help="c; default: 2")
    published.add_argument("--max-thoughts", type=_count, help="K; default for ATP-Latent: 10")
    return parser


def _add_evaluation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", action="append", default=[], metavar="[NAME=]FILE", help="a set; may be repeated")
    add(
        "--config",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a YAML file of named sets",
    )
    add("--out", type=Path, help="write a JSON line for each problem and sample here")
    add("--against", type=Path, metavar="MODEL", help="compare with this one, problem by problem")
    add("--samples", type=_count, default=1, metavar="K", help="for pass@k and a majority vote")
    add(
        "--no-explain",
        action="store_false",
        dest="explain",
        help="skip the explainer, which accuracy does not need",
    )


def _add_grading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for role in ("question", "answer"):
        add(f"--data.columns.{role}", metavar="X", help=f"the {role}'s column or template")
    add("--json", action="store_true", help="print the result as one object")
    add("--matcher", metavar="FILE.py:NAME", help="your own (gold, answer) -> bool, or built-in")
    add("--token-budget", type=_count, metavar="N", help="positions at once; default: 32768")
    _add_nproc(parser)


def _add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=_count, metavar="N", help="ranks on this machine")


def _add_settings(
    parser: argparse.ArgumentParser, launches: bool = True, presets: bool = True
) -> None:
    parser.usage = "%(prog)s --config FILE [--section.key VALUE ...]" + " [--nproc N]" * launches
    parser.set_defaults(takes_settings=True)
    parser.add_argument(
        "--config",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a YAML file of settings; a later one overrides an earlier one",
    )
    if launches:
        _add_nproc(parser)
    settings = parser.add_argument_group("settings, which override the file")
    for key, field in SETTINGS.items():
        meaning = f"{field.description} {default_of(key)}".replace("%", "%%")
        # A shell turns a glob into several words.
        words: Any = {"action": "extend", "nargs": "+"} if key in SOURCES else {"action": "append"}
        flags = [f"--{key}"]
        if key == "sft.method" and presets:
            flags, meaning = [*flags, "--method"], f"{meaning} One of {', '.join(PRESETS)}."
        settings.add_argument(*flags, default=argparse.SUPPRESS, metavar="X", help=meaning, **words)
    for key in COLUMN_SETTINGS:
        settings.add_argument(
            f"--{key}", action="append", default=argparse.SUPPRESS, help=argparse.SUPPRESS
        )


def default_of(key: str) -> str:
    field, name = SETTINGS[key], key.removeprefix("train.")
    if name in TRAIN_DEFAULTS["sft"]:
        return f"Default: {TRAIN_DEFAULTS['sft'][name]} in SFT, {TRAIN_DEFAULTS['rl'][name]} in RL."
    if field.is_required():
        return "Required."
    return "" if field.default in (None, []) else f"Default: {str(field.default).lower()}."


def _whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"should be a whole number from {least}, not {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if (seed := _whole(text)) >= 2**32:
        raise argparse.ArgumentTypeError(f"should be below 2**32, not {text!r}")
    return seed


def _count(text: str) -> int:
    return _whole(text, 1)
