"""Read a checkpoint of the published ATP-Latent, SIM-CoT or Coconut code: one flat state dict."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from ds_latent.common.errors import UserError
from ds_latent.model.explainer import Explainer
from ds_latent.model.io.torch_files import load_tensors
from ds_latent.model.io.weights import assign_weights, blank_lm
from ds_latent.model.policy import Policy
from ds_latent.model.reasoner import LatentReasoner
from ds_latent.model.spec import ModelSpec

_POLICY_LM, _EXPLAINER_LM = "base_causallm.", "expainable_llm."  # sic
_POLICY_PREFIXES = {"lm.": _POLICY_LM, "latent_head.": "latent_head.", "stop_head.": "end_head."}
_TABLE = "embedding.weight"


def import_published(
    file: Path, base: str, per_thought: int, max_thoughts: int | None
) -> LatentReasoner:
    state = load_tensors(file)
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise UserError(f"{file} is not a flat state dict of tensors")
    spec = _spec(state, base, per_thought, max_thoughts)
    policy = Policy(blank_lm(spec.policy), spec)
    lm_spec = spec.explainer
    explainer = Explainer(blank_lm(lm_spec), policy.width) if lm_spec else None

    policy_keys = _published_keys(policy, _POLICY_PREFIXES)
    shapes = {_TABLE: policy.lm.get_input_embeddings().weight.shape}
    shapes |= {policy_keys[name]: t.shape for name, t in policy.state_dict().items()}
    if explainer:
        explainer_keys = _published_keys(explainer, {"lm.": _EXPLAINER_LM})
        shapes |= {explainer_keys[name]: t.shape for name, t in explainer.state_dict().items()}
    _require_layout(state, shapes, f"{file} does not fit --base {base}")

    assign_weights(policy, {name: state[key].float() for name, key in policy_keys.items()})
    for name, tensor in policy.state_dict().items():
        if not torch.equal(tensor, state[policy_keys[name]].float()):
            raise UserError(f"{file}: {policy_keys[name]} differs from the weight it is tied to")
    table = policy.lm.get_input_embeddings().weight.data
    if not torch.equal(table, state[_TABLE].float()):
        raise UserError(f"{file}: {_TABLE} differs from the policy's input table")

    if explainer:
        assign_weights(explainer, {name: state[k].float() for name, k in explainer_keys.items()})
        own_table = explainer.lm.get_input_embeddings().weight
        shared_rows = min(len(own_table), len(table))
        own_table.data = torch.cat([table[:shared_rows], own_table.data[shared_rows:]])
    return LatentReasoner(spec, policy, explainer)


def _spec(
    state: dict[str, Tensor], base: str, per_thought: int, max_thoughts: int | None
) -> ModelSpec:
    """Coconut has the policy alone, SIM-CoT adds the explainer, and ATP-Latent the heads."""
    heads = any(key.startswith(("latent_head.", "end_head.")) for key in state)
    explains = any(key.startswith(_EXPLAINER_LM) for key in state)
    if not heads and max_thoughts is None:
        raise UserError(
            "this model has no stop head, so it always thinks as long as it was last trained to. "
            "Give that stage, its max_latent_stage, as --max-thoughts."
        )
    spec = ModelSpec.of_language_models(base, base if explains else None)
    # The published code cuts spare rows off the policy's table.
    spec.policy.config.vocab_size = len(spec.policy.tokenizer)
    if spec.explainer:
        # It reads the policy's table and writes through a head of its own.
        spec.explainer.config.tie_word_embeddings = False
    cap = max_thoughts or spec.settings.max_thoughts
    settings = replace(spec.settings, per_thought=per_thought, max_thoughts=cap, heads=heads)
    return replace(
        spec, settings=replace(settings, wraps_prompt=True, knows_all_seen=False), seen=None
    ).at_stage(cap)


def _published_keys(part: nn.Module, prefixes: dict[str, str]) -> dict[str, str]:
    return {
        name: theirs + name.removeprefix(ours)
        for name in part.state_dict()
        for ours, theirs in prefixes.items()
        if name.startswith(ours)
    }


def _require_layout(state: dict[str, Tensor], shapes: dict[str, torch.Size], context: str) -> None:
    faults = [
        *(f"{key} is missing" for key in shapes if key not in state),
        *(f"{key} is unknown" for key in state if key not in shapes),
        *(
            f"{key} has shape {list(state[key].shape)} instead of {list(shape)}"
            for key, shape in shapes.items()
            if key in state and state[key].shape != shape
        ),
    ]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise UserError(f"{context}: {'; '.join(faults[:3])}{more}")
