"""`--dry-run`: check the settings and the data, and show what the model will see."""

from collections.abc import Iterator
from dataclasses import dataclass

from ds_latent.data.problems import Problem
from ds_latent.methods.examples import make_examples, text_after_thoughts
from ds_latent.methods.lengths import training_lengths
from ds_latent.model.spec import ModelSpec
from ds_latent.model.text import END_LATENT
from ds_latent.rewards.scoring import Scorer
from ds_latent.runs.checkpoints import FROZEN, Checkpoint, Checkpoints
from ds_latent.trainer.inputs import Inputs
from ds_latent.trainer.overview import overview
from ds_latent.trainer.setup import Start, fresh_start, resumed_start


@dataclass(frozen=True)
class _Gold:
    """The worked solution in the place of a rollout."""

    output: str
    tokens: list[int]
    thoughts: list[str] | None
    n_thoughts: int


def dry_run(inputs: Inputs) -> Iterator[str]:
    start, spec = _start(inputs)
    yield from overview(inputs, start)
    first, last = (spec.at_stage(start.plan.stage(s)) for s in (1, start.plan.horizon))
    longest, context = max(training_lengths(inputs, last)), spec.policy.context
    yield f"The longest problem takes {longest} positions" + f" of {context}" * bool(context)
    yield f"Evaluation: {len(inputs.val)} {'validation' if inputs.has_val else 'training'} problems"
    problem = inputs.train[inputs.schedule.batch(1)[0]]
    yield f"\nThe first problem is {problem.origin}"
    if inputs.scorer:
        yield from _trial_reward(problem, last, inputs.scorer, start.config.rl.group_size)
    else:
        for staged in {b.settings.stage: b for b in (first, last)}.values():
            yield from _worked_example(problem, staged)
    yield "\nThe dry run passed. It loaded no weights and wrote nothing to run.dir."


def _start(inputs: Inputs) -> tuple[Start, ModelSpec]:
    checkpoints = Checkpoints(inputs.config.run.dir)
    if not (steps := checkpoints.steps()):
        return fresh_start(inputs, "fp32")
    saved = Checkpoint.read(checkpoints.folder(steps[-1]))
    start = resumed_start(inputs, saved)
    return start, ModelSpec.read(saved.folder / FROZEN, start.settings)


def _worked_example(problem: Problem, spec: ModelSpec) -> Iterator[str]:
    (example,) = make_examples([problem], spec, seed=0, step=1)
    path, spell = example.trajectory, spec.policy.tokenizer.decode
    yield f"At stage {spec.settings.stage}:"
    yield f"  prompt    {spell(path.prompt)!r}"
    yield f"  thoughts  {path.n_thoughts}, of {spec.settings.per_thought} latents each"
    if lm_spec := spec.explainer:
        yield from (f"            {lm_spec.decode(step)!r}" for step in example.explanations)
    yield f"  text      {END_LATENT + spell(path.tokens)!r}"


def _trial_reward(
    problem: Problem, spec: ModelSpec, scorer: Scorer, group_size: int
) -> Iterator[str]:
    (prompt,) = spec.prompts([problem.question])
    output, steps = text_after_thoughts((), problem.answer or "0"), list(problem.steps or ())
    (tokens,) = spec.policy.encode_targets([output])
    gold = _Gold(output, tokens, steps if scorer.reads_thoughts else None, len(steps))
    reward, *_ = scorer([(problem, gold)] * group_size)
    parts = ", ".join(f"{key} {value}" for key, value in reward.parts.items() if value is not None)
    yield f"  prompt    {spec.policy.tokenizer.decode(prompt)!r}"
    yield f"  output    {output!r}, after the thoughts {steps}"
    yield f"  reward    {reward.score:g} ({parts})"
