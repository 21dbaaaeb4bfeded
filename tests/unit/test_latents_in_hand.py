"""What a user can do with a trained model's latents."""

import math

import pytest
import torch
from support import tiny

from ds_latent import LatentReasoner, UserError, evaluate
from ds_latent.cli import main

QUESTIONS = [row["question"] for row in tiny.arithmetic(12)]


@pytest.fixture(scope="module")
def reasoner(models):
    return LatentReasoner.from_pretrained(models["llama"])


@pytest.fixture(scope="module")
def sampled(reasoner):
    said = reasoner.generate(QUESTIONS, temperature=1.0)
    assert len({one.n_thoughts for one in said}) > 2
    return said


def plain_log_probs(reasoner, question, latents, tokens):
    """[tokens, vocabulary], from the LM's own forward on one row."""
    lm, spec = reasoner.policy.lm, reasoner.spec
    embed, (prompt,) = lm.get_input_embeddings(), spec.prompts([question])
    text = torch.tensor([spec.limits.end_latent, *tokens[:-1]])
    inputs = torch.cat([embed(torch.tensor(prompt)), latents.flatten(0, 1), embed(text)])
    with torch.no_grad():
        return lm(inputs_embeds=inputs[None]).logits[0, -len(tokens) :].log_softmax(-1)


def test_a_models_own_latents_given_back_change_nothing(reasoner, sampled):
    again = reasoner.generate(QUESTIONS, temperature=1.0, latents=[one.latents for one in sampled])
    assert [(g.output, g.thoughts) for g in again] == [(g.output, g.thoughts) for g in sampled]
    assert [one.latents.shape for one in again] == [(one.n_thoughts, 2, 32) for one in sampled]


def test_given_latents_are_what_the_answer_follows(reasoner, sampled):
    others = [one.latents.numpy() for one in reversed(sampled)]
    said = reasoner.generate(QUESTIONS, latents=others)
    for question, given, one in zip(QUESTIONS, others, said, strict=True):
        assert torch.equal(one.latents, torch.from_numpy(given))
        assert (
            plain_log_probs(reasoner, question, one.latents, one.tokens).argmax(-1).tolist()
            == one.tokens
        )


def test_a_thought_budget_cuts_or_extends_the_same_thinking(reasoner, sampled):
    for budget in (0, 1, 6):
        said = reasoner.generate(QUESTIONS, temperature=1.0, max_thoughts=budget)
        for one, free in zip(said, sampled, strict=True):
            shared = min(budget, free.n_thoughts)
            assert shared <= one.n_thoughts <= budget
            torch.testing.assert_close(
                one.latents[:shared], free.latents[:shared], atol=1e-4, rtol=0
            )
    assert max(one.n_thoughts for one in said) > reasoner.spec.limits.thought_limit == 3


@pytest.mark.parametrize("budget", [None, 0])
def test_an_answers_log_likelihood_is_the_plain_models(reasoner, sampled, budget):
    answers = [str(number) for number in range(len(QUESTIONS))]
    own = [one.latents for one in reasoner.generate(QUESTIONS, max_thoughts=budget)]
    given = [one.latents for one in sampled]
    for latents, fed in ((None, own), (given, [one[:budget] for one in given])):
        found = reasoner.log_likelihood(QUESTIONS, answers, budget, latents)
        for question, answer, thoughts, value in zip(QUESTIONS, answers, fed, found, strict=True):
            (tokens,) = reasoner.spec.policy.encode_targets([f"### {answer}"])
            log_probs = plain_log_probs(reasoner, question, thoughts, tokens)
            assert value == pytest.approx(
                float(log_probs[range(len(tokens)), tokens].sum()), abs=1e-3
            )


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"latents": torch.zeros(1, 3, 32)}, r"shape \[thoughts, 2, 32\]"),
        ({"latents": [torch.zeros(1, 2, 32)] * 2}, "1 questions and latents for 2"),
        ({"latents": torch.full((1, 2, 32), math.nan)}, "not all finite"),
        ({"max_thoughts": -1}, "whole number from 0"),
        ({"max_thoughts": 10**9}, "positions"),
    ],
)
def test_bad_latents_and_budgets_are_refused(reasoner, options, complaint):
    with pytest.raises(UserError, match=complaint):
        reasoner.generate("1+2", **options)


def test_evaluation_takes_a_budget_and_keeps_the_other_columns(reasoner, models, capsys):
    rows = [
        {"question": q, "answer": "1", "level": n, "output": "x", "gap": math.nan}
        for n, q in enumerate(QUESTIONS)
    ]
    scores = evaluate(reasoner, rows, samples=2, max_thoughts=1)
    assert {row["n_thoughts"] for row in scores.rows} == {0, 1}
    kept = [(row["level"], row["data/output"], row["gap"]) for row in scores.rows]
    assert kept == [(n // 2, "x", None) for n in range(2 * len(rows))]
    assert main(["generate", str(models["llama"]), "1+2", "--max-thoughts", "0"]) == 0
    assert capsys.readouterr().out.startswith("output: ")
