"""Llama's layers as plain functions, since launching operators is what a latent loop costs.

They take half the operators of transformers' modules, and all between two attentions is one
autograd node. LoRA, ZeRO stage 3 and gradient checkpointing need the modules, and get them.
"""

from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_latent.model.architecture import window_of
from ds_latent.model.kernels.attention import TreeCall
from ds_latent.model.kernels.linear import Pool, open_pool
from ds_latent.model.kernels.norm import Norm
from ds_latent.model.kernels.product import products_for

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

_OUT, _GATE, _UP, _DOWN = range(3, 7)
"""Places among a layer's linear layers, after those of queries, keys and values."""

Rotation = tuple[Tensor, Tensor]
"""Cosines and sines, [inputs, 1, head width]. The first half of the sines is negated."""


def keep_modules(lm: PreTrainedModel) -> None:
    """Have it call its modules even without gradients, so that it always rounds the same way."""
    lm.keeps_modules = True


def llama_stack(lm: PreTrainedModel) -> "Stack | None":
    """With the weights that it has now. None for another architecture, or other modules."""
    config = lm.config
    if config.model_type not in _FAMILIES or config.hidden_act != "silu":
        return None
    if vars(lm).get("keeps_modules"):
        return None
    linears = [_linears(layer) for layer in lm.base_model.layers]
    return Stack(lm, linears) if all(type(x) is nn.Linear for own in linears for x in own) else None


def _linears(layer: Any) -> tuple[Any, ...]:
    attention, mlp = layer.self_attn, layer.mlp
    first = attention.q_proj, attention.k_proj, attention.v_proj
    return *first, attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj


class Stack:
    def __init__(self, lm: PreTrainedModel, linears: list[tuple[Any, ...]]) -> None:
        self._model, config = lm.base_model, lm.config
        self._heads = config.num_attention_heads, config.num_key_value_heads
        layers = [
            _Layer(module, own, self._heads, window_of(config, number))
            for number, (module, own) in enumerate(zip(self._model.layers, linears, strict=True))
        ]
        self._layers = layers
        self._pairs = list(pairwise([None, *layers, None]))

    def states(
        self, hidden: Tensor, positions: Tensor, call: TreeCall, every_layer: bool
    ) -> list[Tensor] | None:
        """As `TreeKVCache.states`. None if it would need gradients that are not pooled."""
        if torch.is_grad_enabled() and not (self._is_trained and self._pool(*self._pairs[0])):
            return None
        rotation, plan, mixed, states = self._rotation(hidden, positions), None, None, []
        for last, layer in self._pairs:
            last_plan: Any = plan
            plan = call.plan(*self._heads, layer.window, hidden.dtype) if layer else None
            span = _Span(last, last_plan, layer, plan, rotation)
            if torch.is_grad_enabled():
                earlier = call.earlier(layer.attention) if layer else (None, None)
                given = span, call, *self._pool(last, layer), hidden, mixed, *earlier
                hidden, *cells = _Between.apply(*given)
            else:
                hidden, *cells = span.forward(call, hidden, mixed)[0]
            if layer and plan:
                mixed = call.mix(layer.attention, plan, cells, layer.options)
                states += [hidden] * every_layer
        return [*states, self._model.norm(hidden)]

    @cached_property
    def _is_trained(self) -> bool:
        own = (module for layer in self._layers for module in layer.first_half + layer.second_half)
        return all(module.weight.requires_grad for module in own)

    def _pool(self, last: "_Layer | None", layer: "_Layer | None") -> Any:
        return open_pool(*(last.second_half if last else ()), *(layer.first_half if layer else ()))

    def _rotation(self, hidden: Tensor, positions: Tensor) -> Rotation:
        cosines, sines = self._model.rotary_emb(hidden, positions[:, None])
        first, second = sines.chunk(2, 2)
        return cosines, torch.cat([-first, second], 2)


class _Layer:
    """Each half returns, last, what its backward pass needs."""

    def __init__(
        self, module: Any, linears: tuple[Any, ...], heads: tuple[int, int], window: int | None
    ) -> None:
        self.attention = attention = module.self_attn
        self.window = window
        dropout = attention.attention_dropout if attention.training else 0.0
        self.options = {"scaling": attention.scaling, "dropout": dropout}
        self.width, self.turned = attention.head_dim, sum(heads)
        self.sizes = [count * self.width for count in (*heads, heads[1])]
        self.linears, self.weights = linears, [(x.weight, x.bias) for x in linears]
        self.linear, self.mm = products_for(self.weights[-1][0])
        self.first_norm = Norm(module.input_layernorm)
        self.second_norm = Norm(module.post_attention_layernorm)
        # Qwen 3 normalises each head's queries and keys.
        own = [found for name, found in attention._modules.items() if name.endswith("_norm")]
        self.head_norms = list(map(Norm, own))
        self.first_half = self.first_norm.module, *linears[:_OUT], *own
        self.second_half = self.second_norm.module, *linears[_OUT:]

    def before(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, list[Any]]:
        """The query and the entries for `TreeCall.spread`."""
        normed, lengths = self.first_norm.forward(hidden)
        parts = [self.linear(normed, *weights) for weights in self.weights[:_OUT]]
        kept = [hidden, lengths, normed]
        for place, norm in enumerate(self.head_norms):
            found, lengths = norm.forward(raw := parts[place].view(-1, self.width))
            parts[place], kept = found.view_as(parts[place]), [*kept, raw, lengths]
        joined = torch.cat(parts, 1)
        heads = self._rotate(joined.view(joined.shape[0], -1, self.width), rotation, 1)
        return heads, joined.narrow(1, self.sizes[0], 2 * self.sizes[1]), kept

    def before_backward(
        self, pool: Pool, kept: Any, rotation: Rotation, of_heads: list[Tensor], of_hidden: Tensor
    ) -> Tensor:
        hidden, lengths, normed, *of_norms = kept
        joined = self._rotate(torch.cat(of_heads, 1), rotation, -1).flatten(1)
        parts = list(joined.split_with_sizes(self.sizes, 1))
        for place, norm in enumerate(self.head_norms):
            raw, own = of_norms[2 * place : 2 * place + 2]
            found = norm.backward(pool, raw, own, parts[place].reshape_as(raw), norm.zero)
            parts[place] = found.view_as(parts[place])
        query, key, value = (self._back(pool, n, normed, part) for n, part in enumerate(parts))
        of_normed = query.add_(key).add_(value)
        return self.first_norm.backward(pool, hidden, lengths, of_normed, of_hidden)

    def after(self, hidden: Tensor, mixed: Tensor) -> tuple[Tensor, list[Any]]:
        linear, (out, gate, up, down) = self.linear, self.weights[_OUT:]
        middle = linear(mixed, *out).add_(hidden)
        normed, lengths = self.second_norm.forward(middle)
        gates, values = linear(normed, *gate), linear(normed, *up)
        active = nn.functional.silu(gates).mul_(values)
        kept = [mixed, middle, lengths, normed, gates, values, active]
        return linear(active, *down).add_(middle), kept

    def after_backward(self, pool: Pool, kept: Any, given: Tensor) -> tuple[Tensor, Tensor]:
        mixed, middle, lengths, normed, gates, values, active = kept
        of_active = self._back(pool, _DOWN, active, given)
        of_gates = torch.ops.aten.silu_backward.default(of_active * values, gates)
        of_values = of_active.mul_(nn.functional.silu(gates))
        of_normed = self._back(pool, _GATE, normed, of_gates)
        of_normed += self._back(pool, _UP, normed, of_values)
        of_middle = self.second_norm.backward(pool, middle, lengths, of_normed, given)
        return of_middle, self._back(pool, _OUT, mixed, of_middle)

    def _back(self, pool: Pool, linear: int, inputs: Tensor, gradient: Tensor) -> Tensor:
        """The gradient of a linear layer's inputs. Its weight's is left to the pool."""
        pool.calls[self.linears[linear]].append((inputs, gradient))
        return self.mm(gradient, self.weights[linear][0])

    def _rotate(self, heads: Tensor, rotation: Rotation, sign: int) -> Tensor:
        """Turn the queries and keys in place, or with -1 turn them back."""
        turned = heads.narrow(1, 0, self.turned)
        swapped = turned.roll(self.width // 2, 2)
        turned.mul_(rotation[0]).addcmul_(swapped, rotation[1], value=sign)
        return heads


class _Span(NamedTuple):
    """From one layer's attention to the next one's. The first has no `last`, and the last no
    `layer`."""

    last: Any
    last_plan: Any
    layer: Any
    plan: Any
    rotation: Rotation

    def forward(self, call: TreeCall, hidden: Tensor, mixed: Any) -> tuple[Any, list, list]:
        """The hidden states and the next attention's cells; and what the backward pass needs."""
        kept: list[Any] = []
        if self.last:
            hidden, kept = self.last.after(hidden, mixed[self.last_plan.cells].flatten(1))
        if not self.layer:
            return (hidden,), kept, []
        query, entries, more = self.layer.before(hidden, self.rotation)
        return (hidden, *call.spread(self.layer.attention, self.plan, query, entries)), kept, more


class _Between(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.span, call, _, ctx.pool, hidden, mixed, earlier, _ = arguments
        ctx.earlier = 0 if earlier is None else earlier.shape[2]
        outputs, after, before = ctx.span.forward(call, hidden, mixed)
        ctx.cut = len(after)
        ctx.save_for_backward(mixed, *after, *before)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (last, last_plan, layer, plan, rotation), pool = ctx.span, ctx.pool
        (mixed, *kept), (of_hidden, *of_cells) = ctx.saved_tensors, gradients
        of_mixed, earlier, cut = None, (None, None), ctx.cut
        if layer:
            of_heads, earlier = plan.spread_backward(ctx.earlier, *of_cells)
            of_hidden = layer.before_backward(pool, kept[cut:], rotation, of_heads, of_hidden)
        if last:
            of_hidden, of_rows = last.after_backward(pool, kept[:cut], of_hidden)
            of_mixed = last_plan.collect_backward(mixed, of_rows.unflatten(1, (-1, last.width)))
        return None, None, None, None, of_hidden, of_mixed, *earlier
