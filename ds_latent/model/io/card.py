"""The model card that an export comes with."""

from collections.abc import Mapping
from typing import Any

import yaml

from ds_latent.common.files import may_be_hub_name, short_name
from ds_latent.common.tables import markdown_table
from ds_latent.config.schema import UNUSED_SECTIONS
from ds_latent.model.parts import MODEL_KINDS
from ds_latent.model.settings import ModelSettings

_SECTIONS = ("model", "data", "train", "latent", "prompt", "sft", "rl", "reward", "parts")
_PATHS = (
    "model.path",
    "model.explainer",
    "data.train",
    "data.val",
    "reward.matcher",
    "reward.functions",
)
_SHARES = ("accuracy", "follows_latents", "format", "coherence", "true_equations", "worked_steps")

_CARD = """\
---
{metadata}---

# {name}

A language model that reasons in continuous latent vectors before it answers. It was trained in
ds-latent{base}, last by {command} up to step {step}. It thinks at most {stage} times, with
{per_thought} latents a thought. {explainer}

## Use

Plain transformers loads `policy/`, but only ds-latent runs the latent loop.

```python
from ds_latent import LatentReasoner

reasoner = LatentReasoner.from_pretrained({name!r}{parts})  # this folder, or its name on the hub
(result,) = reasoner.generate("Your question")
print(result.thoughts, result.answer)
```
{needs}
## Scores

{scores}

## Recipe

```yaml
{recipe}```
"""


def model_card(
    name: str,
    step: int,
    state: Mapping[str, Any],
    settings: ModelSettings,
    evaluation: Mapping[str, Any] | None,
    explains: bool,
) -> str:
    """`state` is a checkpoint's. The card names no folder of the machine that trained it."""
    base = settings.base_model or ""
    own = (record.name for kind, record in settings.parts.items() if kind in MODEL_KINDS)
    outside = [name for name in own if ":" in name]
    metadata = {"library_name": "ds-latent", "tags": ["latent-reasoning"]}
    return _CARD.format(
        metadata=yaml.safe_dump(metadata | ({"base_model": base} if may_be_hub_name(base) else {})),
        name=name,
        parts=f", parts=[{', '.join(map(repr, outside))}]" * bool(outside),
        needs=_needs(outside, settings.matcher),
        base=f" from `{base}`" * bool(base) + f" with `{settings.method}`" * bool(settings.method),
        step=step,
        command=state["command"].upper(),
        stage=settings.stage,
        per_thought=settings.per_thought,
        explainer=f"It has {'an' if explains else 'no'} explainer, a second LM to read thoughts.",
        scores=_scores(evaluation) if evaluation else "This checkpoint was not evaluated.",
        recipe=yaml.safe_dump(_recipe(state), sort_keys=False, allow_unicode=True),
    )


def _needs(parts: list[str], matcher: str | None) -> str:
    names = [f"`{name}`" for name in parts] + [f"the matcher `{matcher}` to score it"] * bool(
        matcher
    )
    return f"\nThis folder holds no code. You need {' and '.join(names)}.\n" if names else ""


def _scores(line: Mapping[str, Any]) -> str:
    cells = {k.replace("_", " "): f"{line[k]:.1%}" for k in _SHARES if line.get(k) is not None}
    kind = "validation problems" if line["split"] == "val" else "of its own training problems"
    table = markdown_table([cells | {"thoughts": f"{line['n_thoughts']:.2f}"}])
    if pairs := line.get("transplant_pairs"):
        table += (
            f'\n\n"Follows latents" is the share of {pairs} transplants in which the answer went '
            "with another problem's latents."
        )
    return f"On {line['count']} {kind}, without sampling:\n\n{table}"


def _recipe(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    recipe: dict[str, dict[str, Any]] = {}
    for key, value in state["config"].items():
        section, name = key.split(".")
        is_used = section not in UNUSED_SECTIONS[state["command"]] or key == "reward.matcher"
        if isinstance(value, dict):
            value = {role: item for role, item in value.items() if item}
        if section in _SECTIONS and is_used and value not in (None, [], {}):
            has_paths = key in _PATHS or section == "parts"
            recipe.setdefault(section, {})[name] = _shortened(value) if has_paths else value
    return recipe | {"run": {"seed": state["config"]["run.seed"]}}


def _shortened(value: Any) -> Any:
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    if isinstance(value, dict):
        return value | {"name": short_name(value["name"])}
    return short_name(value)
