"""What the host waits for, checked without a GPU.

Tensors on torch's meta device have no values, so any code that reads one fails, and each copy to
the host can be counted.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_latent import LatentReasoner
from ds_latent.methods.grpo.objective import ByKind, LogProbs, rollout_losses
from ds_latent.model.decoding import Request, decode
from ds_latent.model.io.weights import load_lm
from ds_latent.model.kernels.head import Picks, Top, tune_head
from ds_latent.model.policy import Policy
from ds_latent.model.replay import replay
from ds_latent.parts import SoftTokens

HOST = torch.device("cpu")


class Traffic(TorchDispatchMode):
    """Refuses operations across devices, as CUDA does. A copy to the host reads as 0s and 1s."""

    def __init__(self):
        super().__init__()
        self.waits = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves([args, kwargs]) if torch.is_tensor(t) and t.dim()]
        assert len({tensor.device for tensor in tensors}) < 2, operation
        if operation is torch.ops.aten._to_copy.default and "device" in kwargs:
            if args[0].is_meta and kwargs["device"] == HOST:
                self.waits += 1
                return (torch.rand(args[0].shape) < 0.2).to(args[0].dtype)
            assert args[0].device == kwargs["device"] or kwargs.get("non_blocking"), (
                "a blocking copy"
            )
        return operation(*args, **kwargs)


@pytest.fixture(params=["gpt2", "llama"])
def reasoner(request, bases):
    torch.manual_seed(0)
    return tiny.make_reasoner(bases[request.param])


def requests_for(reasoner):
    prompts = reasoner.spec.prompts(["1+2", "3+4-5"])
    return [Request(i, prompt, list(range(8 * i, 8 * i + 8))) for i, prompt in enumerate(prompts)]


@pytest.mark.parametrize("estimator", ["pathwise", "score"])
def test_an_updates_forward_pass_never_waits(reasoner, estimator):
    generations = reasoner.roll_out(requests_for(reasoner), 1.0)
    latents = torch.from_numpy(np.concatenate([g.trace.latents for g in generations])).to("meta")
    gains, paths = torch.ones(16, device="meta"), [g.trajectory for g in generations]
    is_score = estimator == "score"
    reasoner.to("meta")
    with Traffic() as traffic:
        fixed = latents if is_score else None
        result = replay(reasoner.policy, reasoner.spec.limits, paths, fixed)
        rollout_losses(
            result, LogProbs.of(result, is_score), ByKind(gains, gains), (0.8, 1.2), is_score
        )
        reasoner.explainer.log_probs(latents[:4].unflatten(0, (2, 2)), [[3, 4, 0], [0]])
    assert traffic.waits == 0


def test_decoding_waits_only_for_stop_decisions_and_tokens(reasoner):
    reasoner.to("meta")
    calls = []
    for head in (reasoner.policy.stop_head, reasoner.policy.lm.get_output_embeddings()):
        head.register_forward_hook(lambda *_: calls.append(1))
    with Traffic() as traffic:
        results = decode(reasoner.policy, reasoner.spec.limits, requests_for(reasoner), 1.0)
    assert len({path.n_thoughts for path, *_ in results}) > 1
    # Five more fetch the records at the end.
    assert traffic.waits == len(calls) + 5

    with Traffic() as traffic:
        explained = reasoner.explainer.explain(torch.zeros(20, 2, 32, device="meta"), [0], 5)
    assert traffic.waits == max(len(tokens) for tokens, _ in explained) + 1


def test_a_device_s_attention_keeps_off_cudnn_and_has_aligned_masks(reasoner, monkeypatch):
    attend, calls = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*given, **options):
        strides = {stride % 8 for tensor in given[:4] for stride in tensor.stride()[:3]}
        calls.append((torch.backends.cuda.cudnn_sdp_enabled(), *strides))
        return attend(*given, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    reasoner.to("meta")
    with Traffic():
        decode(reasoner.policy, reasoner.spec.limits, requests_for(reasoner), 1.0)
    assert set(calls) == {(False, 0)}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_spelling_waits_once_for_all_thoughts(bases):
    spec = tiny.make_reasoner(bases["llama"]).spec
    spec = replace(spec, parts={"latent": SoftTokens(places=2)})
    reasoner = LatentReasoner(spec, Policy(load_lm(bases["llama"]), spec), None).to("meta")

    def waits(spell):
        torch.manual_seed(0)
        with Traffic() as traffic:
            decode(reasoner.policy, spec.limits, [Request(0, [3], [0] * 8)], 1.0, spell=spell)
        return traffic.waits

    assert waits(True) == waits(False) + 1


@pytest.mark.parametrize(("kind", "products"), [("loss", 1), ("decoding", 2), ("latent", 2)])
def test_a_device_s_head_has_only_a_narrow_product_of_odd_width(kind, products):
    head = torch.nn.Linear(64, 128_259, bias=False, device="meta", dtype=torch.bfloat16)
    tune_head(head)
    hidden, rows = head.weight.new_zeros(300, 64), torch.arange(300)
    wanted = {"loss": Picks(rows, rows, 1, None), "latent": Top(10, None)}.get(kind)
    with torch.profiler.profile(record_shapes=True) as profile, torch.no_grad():
        head(hidden, wanted=wanted)
    outermost = [e for e in profile.events() if not (e.cpu_parent and "mm" in e.cpu_parent.name)]
    places = {"aten::addmm": 2, "aten::mm": 1}
    widths = [e.input_shapes[places[e.name]][1] for e in outermost if e.name in places]
    assert sum(widths) == products * 128_259
    assert [width for width in widths if width % 128] == [3] * products
