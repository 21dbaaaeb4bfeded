"""What a run says about itself before its first step."""

from collections.abc import Iterator

from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.setup import Start


def overview(inputs: Inputs, start: Start) -> Iterator[str]:
    config, plan, target = start.config, start.plan, inputs.target
    per_epoch = float(inputs.schedule.steps_in(1))
    yield (
        f"{inputs.command.upper()} of {config.model.path} on {len(inputs.train)} problems, "
        f"{config.train.batch_size} a step ({round(per_epoch, 2):g} steps an epoch), "
        f"to step {target}"
    )
    if config.train.steps and config.train.epochs:
        yield f"train.steps ({target}) wins over train.epochs ({config.train.epochs:g})"
    if leaked := inputs.leaked:
        yield (
            f"Warning: {len(leaked)} of {len(inputs.val)} validation questions are also trained "
            f"on, which flatters their accuracy. The first is {leaked[0].origin}"
        )
    if (
        first_cut := start.settings.hold_outs.get(inputs.whole_fingerprint, inputs.cut)
    ) != inputs.cut:
        yield (
            f"Warning: the starting model was trained on this data with {first_cut}, and this run "
            f"has {inputs.cut}. What one holds out, the other may train on."
        )
    if inputs.scorer:
        yield f"reward = {inputs.scorer.formula}; latent gradient: {config.rl.latent_gradient}"
    else:
        starts = enumerate([1, *plan.stage_starts], plan.first_stage)
        yield "Curriculum: " + ", ".join(f"stage {k} from step {step}" for k, step in starts)
        if stepless := sum(problem.steps == () for problem in inputs.train):
            yield f"{stepless} problems have no steps, and teach the model to answer at once"
    if target > plan.horizon:
        yield (
            f"Past the first target, step {plan.horizon}, the run keeps lr "
            f"{plan.lr(config.train, target):g} and stage {plan.stage(plan.horizon)}"
        )
    if saved := start.checkpoint:
        yield (
            f"Resuming from step {saved.step}, saved by {saved.state['ranks']} rank(s) at ZeRO "
            f"stage {saved.state['zero_stage']}"
        )
