"""The presets' losses as their papers give them: a row at a time, with transformers' own forward.

Forced codes are in latent_reference.py, and ATP-Latent in reference.py.
"""

import math
import random
from contextlib import nullcontext

import torch
from torch.nn.functional import cross_entropy, smooth_l1_loss

from ds_latent.model.noise import noise_key
from support.latent_reference import answer_losses, means, prompt_of, reading_loss
from support.reference import embed, forward, text_losses


def text_of(steps, answer):
    return "".join(f"{step}\n" for step in steps) + f"### {answer}"


def thoughts_of(steps, count):
    """At the cap: the last thought takes all that remains, and spare ones have no text."""
    return [*(steps + [""] * count)[: count - 1], "\n".join(steps[count - 1 :])]


def one_by_one(reasoner, prompt, count):
    policy, latents = reasoner.policy, []
    for _ in range(count):
        hidden, _ = forward(policy.lm, prompt + latents)
        latents.append(getattr(policy.latent_head, "fc", lambda same: same)(hidden))
    return latents


def jacobi(reasoner, prompt, count, iterations):
    latents = [reasoner.policy.loop.placeholder] * count
    for _ in range(iterations):
        latents = [forward(reasoner.policy.lm, prompt + latents[:n])[0] for n in range(count)]
    return latents


def curriculum(reasoner, rows, stages, cap, think=one_by_one, per_thought=2):
    """No chain of thought, text, Coconut, SIM-CoT and pause tokens; each row at its own stage."""
    terms = {"text_loss": [], "explainer_loss": []}
    for row, stage in zip(rows, stages, strict=True):
        prompt = prompt_of(reasoner, row["question"])
        latents = think(reasoner, prompt, stage * per_thought)
        left = [] if stage == cap else row["steps"][stage:]
        terms["text_loss"] += answer_losses(
            reasoner, prompt + latents, text_of(left, row["answer"])
        )
        for n, step in enumerate(thoughts_of(row["steps"], cap) if reasoner.explainer else ()):
            thought = latents[n * per_thought : (n + 1) * per_thought]
            terms["explainer_loss"].append(sum(reading_loss(reasoner, thought, step)))
    return means({name: found for name, found in terms.items() if found})


def codi(reasoner, rows, count, think=one_by_one, first_layer=0):
    lm, tokenizer = reasoner.policy.lm, reasoner.spec.policy.tokenizer
    names = "text_loss", "teacher_loss", "distillation_loss", "explainer_loss"
    terms = {name: [] for name in names}

    def states(vectors, text):
        inputs = torch.stack(vectors + embed(lm, tokenizer.encode(text)))[None]
        layers = lm(inputs_embeds=inputs, output_hidden_states=True).hidden_states
        return [layer[0, -1] for layer in layers[first_layer:]]

    for row in rows:
        prompt = prompt_of(reasoner, row["question"])
        latents = think(reasoner, prompt, count)
        terms["text_loss"] += answer_losses(reasoner, prompt + latents, text_of([], row["answer"]))
        teacher = prompt + embed(lm, tokenizer.encode("<|latent|>"))
        written = text_of(row["steps"][:-1], row["answer"])
        terms["teacher_loss"] += text_losses(lm, teacher, tokenizer, written)
        pairs = zip(
            states(prompt + latents, "<|end-latent|>### "),
            states(teacher, text_of(row["steps"][:-1], "")),
            strict=True,
        )
        gaps = [smooth_l1_loss(s, t.detach()) / t.detach().std(correction=0) for s, t in pairs]
        terms["distillation_loss"].append(sum(gaps) / len(gaps))
        for n, step in enumerate(thoughts_of(row["steps"], count) if reasoner.explainer else ()):
            if step:
                terms["explainer_loss"].append(sum(reading_loss(reasoner, [latents[n]], step)))
    return means({name: found for name, found in terms.items() if found})


def split(items, count):
    return [
        items[math.ceil(n * len(items) / count) : math.ceil((n + 1) * len(items) / count)]
        for n in range(count)
    ]


def place_logits(policy, vectors):
    """[places, vocabulary]"""
    hidden, head = forward(policy.lm, vectors)[0], policy.latent_head
    shifts = head.shifts(hidden).view(head.places, -1) if head.places > 1 else 0
    return policy.lm.get_output_embeddings()(hidden[None] + shifts)


def superposed(policy, mixtures):
    writers = getattr(policy.latent_head, "writers", [lambda same: same])
    return sum(write(one) for write, one in zip(writers, mixtures, strict=True))


def soft_tokens(reasoner, rows, cap, per_thought, hosts=None, stretch=False):
    policy, tokenizer = reasoner.policy, reasoner.spec.policy.tokenizer
    places = policy.latent_head.places
    names = "text_loss", "transplant_loss", "code_loss", "stop_loss", "explainer_loss"
    terms = {name: [] for name in names}
    for number, row in enumerate(rows):
        steps = [step for step in thoughts_of(row["steps"], cap) if step]
        shares = [own for step in steps for own in split(tokenizer.encode(step), per_thought)]
        prompt, fed, text = prompt_of(reasoner, row["question"]), [], text_of([], row["answer"])
        with skipping(policy.lm, len(prompt), number) if stretch else nullcontext():
            for slot, share in enumerate(shares + [[]] * (len(steps) < cap)):
                hands = split(share + [tokenizer.eos_token_id] * (places - len(share)), places)
                losses = [
                    sum(cross_entropy(logits, torch.tensor(token)) for token in hand) / len(hand)
                    for logits, hand in zip(place_logits(policy, prompt + fed), hands, strict=True)
                ]
                terms["code_loss"].append(sum(losses) / places)
                code = superposed(policy, [sum(embed(policy.lm, h)) / len(h) for h in hands])
                stops = slot == len(shares)
                if slot % per_thought == 0:
                    label = torch.tensor(int(stops))
                    terms["stop_loss"].append(cross_entropy(policy.stop_head.fc(code), label))
                fed += [code] * (not stops)
            if not (hosts and steps):
                terms["text_loss"] += answer_losses(reasoner, prompt + fed, text)
        if hosts and steps:
            host = prompt_of(reasoner, hosts[number])
            terms["transplant_loss"] += answer_losses(reasoner, host + fed, text)
        for n, step in enumerate(steps if reasoner.explainer else ()):
            thought = fed[n * per_thought : (n + 1) * per_thought]
            terms["explainer_loss"].append(sum(reading_loss(reasoner, thought, step)))
    return means({name: found for name, found in terms.items() if found})


def skipping(lm, length, place):
    """A context in which a prompt of this length skips the positions that step 1 draws for it."""
    draw = random.Random(noise_key(0, 1, place, -4)).random
    rate = 0.8 * draw()
    skips = [draw() < rate for _ in range(length - 1)] + [int(13 * draw())]

    def shift(_, arguments, keywords):
        positions = keywords["position_ids"]
        later = torch.tensor([sum(skips[: n + 1]) for n in positions[0]])
        # Without a mask, transformers would take a jump for the start of another text.
        mask = torch.ones_like(positions)
        return arguments, keywords | {"position_ids": positions + later, "attention_mask": mask}

    return lm.register_forward_pre_hook(shift, with_kwargs=True)
