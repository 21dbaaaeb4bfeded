"""What a rank holds and gathers, and evaluation on several ranks."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from ctypes import CDLL
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
from support import tiny
from support.families import config_of, eager, saved, write_gemma
from support.runs import assert_same_run, execute, lines, metrics, opened, train, weights
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import ds_latent
from ds_latent.api.training import _on_ranks, make_job
from ds_latent.common.errors import SharedError
from ds_latent.data.problems import read_problems
from ds_latent.distributed import unsharded
from ds_latent.distributed.memory import position_bytes
from ds_latent.model.io.weights import distinct_weights, starting_lm
from ds_latent.model.lora import add_adapters, remove_adapters
from ds_latent.runs.export import export_checkpoint, find_checkpoint


def gathers_in_a_step(world, settings):
    """How often one of the policy's matrices is gathered, and whether any stays so afterwards."""
    with opened(world, "sft", settings) as trainer:
        lm, problems = trainer.learner.reasoner.policy.lm, trainer.run.inputs.data.train[:8]
        weight, counts = lm.model.layers[1].mlp.up_proj.weight, Counter()
        gather = weight.all_gather_coalesced

        def counting(wanted, *given, **options):
            counts.update(one.ds_id for one in wanted)
            return gather(wanted, *given, **options)

        for one in trainer.learner.engine.module.parameters():
            one.all_gather_coalesced = counting
        for _ in range(3):
            counts.clear()
            line = trainer.advance(problems)
        return counts[weight.ds_id], any(w.numel() for w in lm.parameters()), line["loss"]


def test_stage_3_gathers_once_an_update_where_the_weights_fit(on_ranks, recipe, tmp_path):
    changes = {"engine.zero_stage": 3, "sft.first_stage": 3, "engine.token_budget": 60}
    limits = {"stage3_max_live_parameters": 1000, "stage3_max_reuse_distance": 1000}
    (file := tmp_path / "limits.json").write_text(json.dumps({"zero_optimization": limits}))
    (kept, _), (limited, _) = (
        on_ranks(2, gathers_in_a_step, recipe("sft", name, changes | more))
        for name, more in (("kept", {}), ("limited", {"engine.deepspeed": str(file)}))
    )
    assert kept == (1, False, pytest.approx(limited[2], rel=1e-5))
    assert limited[0] > 6


def bytes_a_parameter(world, settings):
    """At the fullest moment of a step, of weights, gradients and the optimizer's tensors."""
    with (
        patch.object(unsharded, "_COPIED_AT_ONCE", 1000),
        opened(world, "sft", settings) as trainer,
    ):
        engine, seen = trainer.learner.engine, []
        own, adam = list(engine.module.parameters()), engine._adam

        def count(*_):
            tensors = [*own, *adam.param_groups[0]["params"]]
            tensors += [t.grad for t in tensors if t.grad is not None]
            tensors += [t for state in adam.state.values() for t in state.values()]
            seen.append(sum(t.nbytes for t in tensors) / sum(map(torch.numel, own)))

        adam.register_step_post_hook(count)
        trainer.advance(trainer.run.inputs.data.train[:4])
        return max(seen)


def test_stage_0_holds_16_bytes_a_parameter_in_bf16(on_ranks, recipe):
    (held,) = on_ranks(1, bytes_a_parameter, recipe("sft", changes={"engine.precision": "bf16"}))
    assert 16 <= held < 16.3


def held_data(world, settings):
    def work(world, inputs, *_):
        data = inputs.data
        return (
            type(data.train).__name__,
            list(data.train),
            data.train[2:4],
            data.val,
            data.fingerprints,
        )

    return _on_ranks(make_job("sft", settings), work)


def test_a_host_s_ranks_map_the_data_that_one_has_read(on_ranks, recipe, data):
    first, second = on_ranks(2, held_data, recipe("sft", changes={"data.val_share": 0.2}))
    assert (first[0], second[0]) == ("list", "MappedProblems")
    assert first[1:] == second[1:]
    assert sorted(first[1] + first[3], key=lambda p: p.index) == read_problems(data)


@contextmanager
def growth():
    """[bytes]: by how much the memory that no file backs grows, at the most."""
    process, done, found = psutil.Process(), threading.Event(), [0]

    def held():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch(before):
        while not done.wait(0.001):
            found[0] = max(found[0], held() - before)

    CDLL(None).malloc_trim(0)
    (thread := threading.Thread(target=watch, args=[held()])).start()
    yield found
    done.set()
    thread.join()


def growth_until_the_engine(world, settings):
    halted = patch("ds_latent.trainer.run.Learner", side_effect=InterruptedError)
    with growth() as found, halted, pytest.raises(InterruptedError), opened(world, "sft", settings):
        pass
    return found[0]


def growth_of_an_export(world, run, out):
    with growth() as found:
        export_checkpoint(find_checkpoint(run, False, print), out)
    return found[0]


@pytest.mark.parametrize("lora", [None, 2])
def test_no_rank_holds_a_model_in_fp32_to_load_resume_or_export(on_ranks, recipe, tmp_path, lora):
    # Each weight is below a huge page, to which it would be rounded up.
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 24}
    lm = eager(config_of("llama", **sizes)).bfloat16()
    base, whole = saved(lm, tmp_path / "base"), 4 * lm.num_parameters()
    changes = {"model.path": str(base), "engine.precision": "bf16", "model.lora_rank": lora}
    changes |= {
        "train.steps": 1,
        "train.lr": 0,
        "prompt.max_answer_tokens": 4,
        "sft.method": "coconut",
    }
    on_ranks(1, train, "sft", recipe("sft", "run", changes))
    load, resume = (
        on_ranks(1, growth_until_the_engine, recipe("sft", name, changes))[0]
        for name in ("new", "run")
    )
    (export,) = on_ranks(1, growth_of_an_export, tmp_path / "run", tmp_path / "out")
    assert max(load, export) < 0.35 * whole
    assert resume < 0.85 * whole
    name = "model.layers.5.mlp.up_proj.weight"
    exported = weights(tmp_path / "out")[f"policy/model.safetensors:{name}"]
    assert_close(exported, lm.get_parameter(name).float(), rtol=0, atol=0)


def test_a_model_stored_in_bf16_has_the_buffers_of_one_in_fp32(tmp_path):
    whole, folder = write_gemma(tmp_path)
    whole.bfloat16().save_pretrained(folder)
    narrow, wide = (starting_lm(str(folder), None, as_stored) for as_stored in (True, False))
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}
    assert_close(dict(narrow.named_buffers()), dict(wide.named_buffers()), rtol=0, atol=0)


def test_a_bf16_run_of_a_model_stored_in_bf16_resumes_exactly(on_ranks, recipe, bases, tmp_path):
    base = saved(AutoModelForCausalLM.from_pretrained(bases["qwen3"]).bfloat16(), tmp_path / "base")
    changes = {"model.path": str(base), "engine.precision": "bf16", "engine.zero_stage": 3}
    changes |= {"prompt.max_answer_tokens": 4, "sft.method": "sim-cot"}
    on_ranks(2, train, "sft", recipe("sft", "whole", changes))
    for stop_at in (2, None):
        on_ranks(2, train, "sft", recipe("sft", "broken", changes), stop_at)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert all(line["grad_norm"] > 0 for line in metrics(tmp_path / "whole"))


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_adapters_merge_a_weight_at_a_time(family):
    lm, plain, ids = eager(config_of(family)), eager(config_of(family)), torch.arange(9)[None]
    add_adapters(lm, 2, None)
    for weight in filter(lambda w: w.requires_grad, lm.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    expected, merged = lm(ids).logits, remove_adapters(lm)
    assert_close(distinct_weights(lm), distinct_weights(plain), rtol=0, atol=0)
    for name, weight in merged.items():
        plain.get_parameter(name).data = weight.read()
    assert_close(plain(ids).logits, expected)


def measured(world, model, rows, options):
    scores = ds_latent.evaluate(model, rows, all_ranks=world.size > 1, **options)
    return dict(scores), scores.rows, ds_latent.probe(model, rows, all_ranks=world.size > 1)


@pytest.mark.parametrize(("count", "options"), [(9, {}), (1, {}), (3, {"samples": 20})])
def test_ranks_share_an_evaluation_and_a_probe(on_ranks, models, count, options):
    call = measured, models["llama"], tiny.arithmetic(count), options
    assert on_ranks(2, *call) == 2 * on_ranks(1, *call)


def evaluate_other_rows(world, model):
    ds_latent.evaluate(model, tiny.arithmetic(3 + world.rank), all_ranks=True)


def test_ranks_with_different_problems_are_refused(on_ranks, models):
    with pytest.raises(SharedError, match="their models, data or options differ"):
        on_ranks(2, evaluate_other_rows, models["llama"])


def test_the_command_on_two_ranks_answers_once(models, val, tmp_path, cli):
    words = "eval", models["gpt2"], "--data", val, "--json", "--out"
    alone = cli(*words, tmp_path / "alone.jsonl")
    together = execute("ds-latent", *words, tmp_path / "together.jsonl", "--nproc", 2)
    assert [line for line in together.splitlines() if line.startswith("{")] == [alone.strip()]
    assert lines(tmp_path / "together.jsonl") == lines(tmp_path / "alone.jsonl")
    cli(*words, tmp_path / "quick.jsonl", "--no-explain")
    found = [(row["output"], row["thoughts"]) for row in lines(tmp_path / "quick.jsonl")]
    assert found == [(row["output"], None) for row in lines(tmp_path / "alone.jsonl")]


def kept_over_estimate(world, command, settings):
    """Of the fullest micro-batch: what the backward pass keeps, over what a GPU's budget allows."""
    with opened(world, command, settings) as trainer:
        learner, passes, peaks = trainer.learner, [], []
        backward, as_gpu = learner.engine.backward, SimpleNamespace(**vars(world))
        as_gpu.device = torch.device("meta")

        def watched(compute):
            kept = {}

            def note(tensor):
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                backward(compute)
            peaks.append(sum(storage.nbytes() for storage in kept.values()))

        with patch.object(learner.engine, "backward", watched):
            trainer.advance(trainer.run.inputs.data.train[:32], is_worst_case=True)
        spy = patch(
            "ds_latent.trainer.learner.token_budget", lambda *given: passes.append(given[-1])
        )
        with spy, patch.object(learner, "world", as_gpu):
            learner._fitting_budget()
        return max(peaks) / (
            learner.token_budget * passes[0] * position_bytes(learner.reasoner.policy.lm)
        )


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("sft", {"sft.method": "pccot"}),
        ("rl", {"rl.latent_gradient": "mixed"}),
        ("rl", {"rl.kl_weight": 1}),
    ],
)
def test_the_budget_allows_for_methods_that_keep_several_passes(
    on_ranks, recipe, tmp_path, command, changes
):
    base = tiny.write_lm(tmp_path / "base", intermediate_size=256, num_hidden_layers=4)
    changes |= {"model.path": str(base), "prompt.max_answer_tokens": 4, "engine.token_budget": 300}
    changes |= {"sft.first_stage": None, "train.batch_size": 32}
    (share,) = on_ranks(1, kept_over_estimate, command, recipe(command, "run", changes))
    assert 0.2 < share < 0.7


def test_ranks_refuse_bad_input_once_and_together(on_ranks, models, val, tmp_path):
    (taken := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SharedError, match=r"notes\.txt"):
        on_ranks(2, evaluate_into, models["llama"], val, taken)
    assert taken.read_text() == "mine"


def evaluate_into(world, model, data, out):
    ds_latent.evaluate(model, data, out=out, all_ranks=True)
