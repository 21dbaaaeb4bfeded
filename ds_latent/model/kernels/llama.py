"""Llama's decoder layer in half the operators, since launching them is what a latent loop costs.

Where gradients are pooled, the halves before and after attention are one autograd node each.
Elsewhere (LoRA, ZeRO stage 3, gradient checkpointing) autograd follows the same forward code.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_latent.model.architecture import window_of
from ds_latent.model.kernels.attention import TreeCall
from ds_latent.model.kernels.linear import open_pool
from ds_latent.model.kernels.norm import norm_backward, tune_norm

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, [inputs, 1, head width]. The first half of the sines is negated."""


def tune_llama_layers(lm: PreTrainedModel) -> None:
    """Does nothing to another architecture."""
    if lm.config.model_type not in _FAMILIES or lm.config.hidden_act != "silu":
        return
    for number, layer in enumerate(lm.base_model.layers):
        layer.forward = _Layer(layer, window_of(lm.config, number))
    for module in lm.modules():
        if hasattr(module, "variance_epsilon"):
            tune_norm(module)


class _Layer:
    def __init__(self, layer: Any, window: int | None) -> None:
        self.layer, self.attention, self.mlp = layer, layer.self_attn, layer.mlp
        config, self.width = self.attention.config, self.attention.head_dim
        self.heads, self.shared = config.num_attention_heads, config.num_key_value_heads
        self.options = {"scaling": self.attention.scaling, "sliding_window": window}
        self.first_norm, self.second_norm = layer.input_layernorm, layer.post_attention_layernorm
        # Qwen 3 normalises each head's queries and keys.
        found = (getattr(self.attention, name, None) for name in ("q_norm", "k_norm"))
        self.head_norms = [norm for norm in found if norm]

    def __call__(self, hidden: Tensor, *given: Any, **options: Any) -> Tensor:
        call: TreeCall | None = options.get("tree_call")
        if call is None:
            return type(self.layer).forward(self.layer, hidden, *given, **options)
        rotation = call.rotation = call.rotation or _rotation(*options["position_embeddings"])
        attention, mlp = self.attention, self.mlp
        first = attention.q_proj, attention.k_proj, attention.v_proj
        second = attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        if pool := open_pool(*first, *second):
            weights = (norm.weight for norm in (self.first_norm, *self.head_norms))
            query, entries = _Before.apply(self, first, rotation, *pool, hidden, *weights)
        else:
            query, entries, _ = self.before(first, rotation, hidden)
        dropout = attention.attention_dropout if attention.training else 0.0
        mixed = call.attend(
            attention, query, entries, self.shared, self.options | {"dropout": dropout}
        )
        if pool:
            return _After.apply(self, second, *pool, hidden, mixed, self.second_norm.weight)
        return self.after(second, hidden, mixed)[0]

    def before(
        self, linears: Any, rotation: Rotation, hidden: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """What `TreeCall.attend` takes, and what the backward pass needs."""
        inputs = hidden.squeeze(0)
        normed = self.first_norm(inputs)
        parts, kept = [linear(normed) for linear in linears], [inputs, normed]
        for place, norm in enumerate(self.head_norms):
            kept.append(parts[place].view(-1, self.width))
            parts[place] = norm(kept[-1]).view_as(parts[place])
        joined = torch.cat(parts, 1)
        heads = self.rotate(joined, rotation, 1)
        start = self.heads * self.width
        entries = joined.narrow(1, start, joined.shape[1] - start)
        return heads.narrow(1, 0, self.heads), entries, kept

    def rotate(self, joined: Tensor, rotation: Rotation, sign: int) -> Tensor:
        """Turn the queries and keys in place, or with -1 turn them back. Returns all heads."""
        heads = joined.view(joined.shape[0], -1, self.width)
        turned = heads.narrow(1, 0, self.heads + self.shared)
        swapped = turned.roll(self.width // 2, 2)
        turned.mul_(rotation[0]).addcmul_(swapped, rotation[1], value=sign)
        return heads

    def after(self, linears: Any, hidden: Tensor, mixed: Tensor) -> tuple[Tensor, list[Tensor]]:
        out, gate, up, down = linears
        middle = hidden.squeeze(0) + out(mixed)
        normed = self.second_norm(middle)
        gates, values = gate(normed), up(normed)
        active = nn.functional.silu(gates) * values
        return middle.unsqueeze(0) + down(active), [mixed, middle, normed, gates, values, active]


def _rotation(cosines: Tensor, sines: Tensor) -> Rotation:
    first, second = sines.transpose(0, 1).chunk(2, 2)
    return cosines.transpose(0, 1), torch.cat([-first, second], 2)


class _Before(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        layer, linears, rotation, _, pool, hidden, *_ = arguments
        query, entries, kept = layer.before(linears, rotation, hidden)
        ctx.known = layer, linears, rotation, pool
        ctx.save_for_backward(*kept)
        return query, entries

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (layer, linears, rotation, pool), (inputs, normed, *raw) = ctx.known, ctx.saved_tensors
        joined = torch.cat([gradients[0].flatten(1), gradients[1]], 1)
        layer.rotate(joined, rotation, -1)
        parts, of_norms = list(joined.split([linear.out_features for linear in linears], 1)), []
        for place, norm in enumerate(layer.head_norms):
            of_raw, of_norm = norm_backward(norm, raw[place], parts[place].reshape_as(raw[place]))
            parts[place] = of_raw.view_as(parts[place])
            of_norms.append(of_norm)
        first, second, third = map(pool.back, linears, [normed] * 3, parts)
        of_inputs, of_norm = norm_backward(layer.first_norm, inputs, first.add_(second).add_(third))
        return None, None, None, None, None, of_inputs.unsqueeze(0), of_norm, *of_norms


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        layer, linears, _, pool, hidden, mixed, _ = arguments
        outputs, kept = layer.after(linears, hidden, mixed)
        ctx.known = layer, linears, pool
        ctx.save_for_backward(*kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (layer, (out, gate, up, down), pool), given = ctx.known, gradients[0].squeeze(0)
        mixed, middle, normed, gates, values, active = ctx.saved_tensors
        of_active = pool.back(down, active, given)
        of_gates = torch.ops.aten.silu_backward.default(of_active * values, gates)
        of_values = of_active.mul_(nn.functional.silu(gates))
        of_normed = pool.back(gate, normed, of_gates).add_(pool.back(up, normed, of_values))
        of_middle, of_norm = norm_backward(layer.second_norm, middle, of_normed)
        of_mixed = pool.back(out, mixed, of_middle.add_(given))
        return None, None, None, None, of_middle.unsqueeze(0), of_mixed, of_norm
