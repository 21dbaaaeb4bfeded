"""The model card that an export comes with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ds_latent.common.files import may_be_hub_name, short_name
from ds_latent.common.tables import markdown_table
from ds_latent.model.settings import ModelSettings

_SECTIONS = {
    "sft": ("model", "data", "train", "latent", "prompt", "sft"),
    "rl": ("model", "data", "train", "latent", "prompt", "rl", "reward"),
}
_PATHS = ("model.path", "model.explainer", "data.train", "data.val", "reward.matcher")
_SHARES = ("accuracy", "format", "coherence", "true_equations")

_CARD = """\
---
{metadata}---

# {name}

A language model that reasons in continuous latent vectors before it answers. It was trained with
ds-latent{base}, last by {command} up to step {step}. It thinks at most {stage} times, with
{per_thought} latents a thought. {explainer}

## Use

Plain transformers loads `policy/`, but only ds-latent runs the latent loop.

```python
from ds_latent import LatentReasoner

reasoner = LatentReasoner.from_pretrained({name!r})  # this folder, or its name on the hub
(result,) = reasoner.generate("Your question")
print(result.thoughts, result.answer)
```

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
    evaluation: Mapping[str, Any] | None,
    explains: bool,
) -> str:
    """`state` is a checkpoint's. The card names no folder of the machine that trained it."""
    settings = ModelSettings(**state["settings"])
    base = settings.base_model or ""
    metadata = {"library_name": "ds-latent", "tags": ["latent-reasoning"]}
    return _CARD.format(
        metadata=yaml.safe_dump(metadata | ({"base_model": base} if may_be_hub_name(base) else {})),
        name=name,
        base=f" from `{base}`" if base else "",
        step=step,
        command=state["command"].upper(),
        stage=settings.stage,
        per_thought=settings.per_thought,
        explainer=f"It has {'an' if explains else 'no'} explainer to read thoughts back as text.",
        scores=_scores(evaluation) if evaluation else "This checkpoint was not evaluated.",
        recipe=yaml.safe_dump(_recipe(state), sort_keys=False, allow_unicode=True),
    )


def _scores(line: Mapping[str, Any]) -> str:
    cells = {k.replace("_", " "): f"{line[k]:.1%}" for k in _SHARES if line.get(k) is not None}
    kind = "validation problems" if line["split"] == "val" else "of its own training problems"
    table = markdown_table([cells | {"thoughts": f"{line['n_thoughts']:.2f}"}])
    return f"On {line['count']} {kind}, without sampling:\n\n{table}"


def _recipe(state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    recipe: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS[state["command"]]}
    for key, value in state["config"].items():
        section, name = key.split(".")
        if key == "reward.functions":
            value = [function | {"name": Path(function["name"]).name} for function in value]
        if isinstance(value, dict):
            value = {role: column for role, column in value.items() if column}
        if section in recipe and value not in (None, [], {}):
            recipe[section][name] = short_name(value) if key in _PATHS else value
    return recipe | {"run": {"seed": state["config"]["run.seed"]}}
