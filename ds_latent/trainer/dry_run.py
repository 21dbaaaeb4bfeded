"""`--dry-run`: check the settings and the data, and show what the model will see."""

from collections.abc import Iterator

from ds_latent.runs.checkpoints import Checkpoints
from ds_latent.runs.run_folder import RunFolder
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.lengths import longest_problems
from ds_latent.trainer.overview import overview
from ds_latent.trainer.start import find_start


def dry_run(inputs: Inputs) -> Iterator[str]:
    config, data = inputs.config, inputs.data
    RunFolder(config.run.dir).require_usable(
        inputs.command, [config.model.path, config.model.explainer]
    )
    warnings: list[str] = []
    start, spec = find_start(inputs, Checkpoints(config.run.dir), "fp32", warnings.append)
    yield from warnings
    yield from overview(inputs, start, validation := start.validation(inputs))
    stages = dict.fromkeys(start.plan.stage(step) for step in (1, start.plan.horizon))
    specs = [spec.at_stage(stage) for stage in stages]
    longest = max(inputs.method.lengths(longest_problems(data, specs[-1]), specs[-1]))
    context = spec.policy.context
    yield f"The longest problem takes {longest} positions" + f" of {context}" * bool(context)
    kind = "validation" if validation.split == "val" else "training"
    yield f"Evaluation: {len(validation.problems)} {kind} problems"
    problem = data.train[inputs.order.batch(1)[0]]
    yield f"\nThe first problem is {problem.origin}"
    yield from inputs.method.preview(start.config, problem, specs)
    yield "\nThe dry run passed. It loaded no weights and wrote nothing to run.dir."
