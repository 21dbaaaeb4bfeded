"""Forced codes, the transplant loss, the likelihood and its anchor, a row at a time."""

import math

import torch

from ds_latent.model.noise import latent_noise
from support.reference import embed, next_gaussian, noise, stop_logits, text_losses


def code(tokens, width):
    keys = torch.tensor([token * 2**20 + place for place, token in enumerate(tokens)])
    return latent_noise(keys, 0, width).sum(0) / math.sqrt(len(tokens))


def prompt_of(reasoner, question):
    tokens = reasoner.spec.policy.tokenizer.encode(question + "\n<|start-latent|>")
    return embed(reasoner.policy.lm, tokens)


def answer_losses(reasoner, vectors, text):
    lm, tokenizer = reasoner.policy.lm, reasoner.spec.policy.tokenizer
    return text_losses(lm, vectors + embed(lm, tokenizer.encode("<|end-latent|>")), tokenizer, text)


def reading_loss(reasoner, latents, text):
    tokenizer = reasoner.spec.explainer.tokenizer
    return text_losses(reasoner.explainer.lm, latents, tokenizer, text, first_position=1)


def means(terms):
    return {name: sum(found) / max(1, len(found)) for name, found in terms.items()}


def sft_terms(reasoner, rows, keys, hosts, stage, forced, numbered):
    """With two latents a thought, and no row past the cap of thoughts."""
    policy, head = reasoner.policy, reasoner.policy.latent_head
    names = "text_loss", "explainer_loss", "stop_loss", "code_loss", "transplant_loss"
    terms = {name: [] for name in names}
    for row, key, host in zip(rows, keys, hosts, strict=True):
        steps, left = row["steps"][:stage], row["steps"][stage:]
        dealt = []
        for number, step in enumerate(steps):
            tokens = reasoner.spec.policy.tokenizer.encode(step)
            middle = (len(tokens) + 1) // 2
            dealt += [
                [-10 - number] * numbered + half for half in (tokens[:middle], tokens[middle:])
            ]
        prompt, fed, own = prompt_of(reasoner, row["question"]), [], []
        for slot, tokens in enumerate(dealt + [[-1]] * (len(steps) < stage)):
            gaussian, gold = next_gaussian(policy, prompt + fed), code(tokens, policy.width)
            drawn = gaussian.mean + gaussian.stddev * noise(policy, key, slot)
            terms["code_loss"].append((gaussian.mean / head.scale - gold).square().mean())
            stops = slot == len(dealt)
            if slot % 2 == 0:
                terms["stop_loss"].append(-stop_logits(policy, drawn).log_softmax(0)[int(stops)])
            if not stops:
                own.append(drawn)
                noisy = head.scale * (gold + head.noise * noise(policy, key, slot))
                fed.append(noisy if forced else drawn)
        for number, step in enumerate(steps):
            thought = own[2 * number : 2 * number + 2]
            terms["explainer_loss"].append(sum(reading_loss(reasoner, thought, step)))
        text = "".join(step + "\n" for step in left) + "### " + row["answer"]
        if steps and not left:
            terms["transplant_loss"] += answer_losses(
                reasoner, prompt_of(reasoner, host) + own, text
            )
        else:
            terms["text_loss"] += answer_losses(reasoner, prompt + fed, text)
    return means(terms)


def likelihood_terms(reasoner, lines, keys):
    """From a step's rollout lines, with two latents a thought."""
    policy, settings = reasoner.policy, reasoner.spec.settings
    terms = {"gold_loss": [], "anchor_loss": []}
    for line, key in zip(lines, keys, strict=True):
        prompt, latents, count = prompt_of(reasoner, line["input"]), [], line["n_latents"] // 2
        for slot in range(2 * settings.stage):
            gaussian = next_gaussian(policy, prompt + latents)
            latents.append(gaussian.mean + gaussian.stddev * noise(policy, key, slot))
        decisions = [stop_logits(policy, latent).log_softmax(0) for latent in latents[::2]]
        tries = []
        for k in (count - 1, count, count + 1):
            if min(count, 1) <= k <= settings.stage:
                gold = -sum(
                    answer_losses(reasoner, prompt + latents[: 2 * k], f"### {line['gts']}")
                )
                stop = sum(d[0] for d in decisions[:k]) + sum(d[1] for d in decisions[k : k + 1])
                tries.append((gold, stop, (stop.exp().item() + 0.1) * gold.exp().item()))
        total = sum(weight for *_, weight in tries)
        terms["gold_loss"].append(
            -sum(weight / total * (gold + gold.exp().item() * stop) for gold, stop, weight in tries)
        )
        for number, text in enumerate(line["thoughts"]):
            losses = reading_loss(reasoner, latents[2 * number : 2 * number + 2], text)
            terms["anchor_loss"].append(sum(losses[: settings.max_explanation_tokens]))
    return means(terms)
