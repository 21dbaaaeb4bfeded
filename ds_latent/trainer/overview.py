"""What a run says about itself before its first step."""

from collections.abc import Iterator

from ds_latent.config.loading import beyond_preset
from ds_latent.config.presets import BARE_PRESET
from ds_latent.data.training_data import Validation
from ds_latent.model.io.weights import has_no_weights
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.start import Start


def overview(inputs: Inputs, start: Start, validation: Validation) -> Iterator[str]:
    config, plan, target = start.config, start.plan, inputs.target
    per_epoch = float(inputs.order.steps_in(1))
    yield (
        f"{inputs.command.upper()} of {config.model.path} on {len(inputs.data.train)} problems, "
        f"{config.train.batch_size} a step ({round(per_epoch, 2):g} steps an epoch), "
        f"to step {target}"
    )
    for source in filter(None, (config.model.path, config.model.explainer)):
        if not start.checkpoint and has_no_weights(source):
            yield f"{source} holds no weights, so it is trained from scratch"
    if config.train.steps and config.train.epochs:
        yield f"train.steps ({target}) wins over train.epochs ({config.train.epochs:g})"
    if validation.seen:
        instead = ". Training problems are evaluated instead" * (validation.split == "train")
        yield (
            f"{validation.seen} of {len(inputs.data.val)} validation problems are left out, since "
            f"this run or its starting model trains on them{instead}"
        )
    if inputs.command == "sft" and config.sft.method:
        changes = ", ".join(f"{key} {value}" for key, value in beyond_preset(config).items())
        yield f"Method: {config.sft.method}" + f", but with {changes}" * bool(changes)
    elif inputs.command == "sft" and not config.parts.method:
        yield f"Method: no preset, which is {BARE_PRESET} but for your settings"
    if records := start.settings.parts:
        yield "Parts: " + ", ".join(f"{key} {record.name}" for key, record in records.items())
    for kind in start.replaced:
        yield f"The starting model's {kind} is replaced; only its weights that fit are kept"
    yield from inputs.method.describe(config, inputs.data, plan)
    if target > plan.horizon:
        yield (
            f"Past the first target, step {plan.horizon}, the run keeps lr "
            f"{plan.lr(config.train, target):g} and stage {plan.stage(plan.horizon)}"
        )
    if saved := start.checkpoint:
        if plan.horizon < saved.state["plan"]["horizon"]:
            yield "The target is lower than it was, so the remaining stages and decay are shortened"
        yield (
            f"Resuming from step {saved.step}, saved by {saved.state['ranks']} rank(s) at ZeRO "
            f"stage {saved.state['zero_stage']}"
        )
