"""The method, slow and obvious: one row at a time, no cache, transformers' own forward.

It shares only the random numbers and the weights' modules with the product.
"""

from dataclasses import dataclass, field

import torch
from torch.distributions import Normal, kl_divergence
from torch.nn.functional import cross_entropy

from ds_latent.model.noise import Draw, latent_noise, uniform


@dataclass
class Rollout:
    prompt: list
    key: int
    latents: list = field(default_factory=list)
    """With the one that triggered the stop, if one did."""
    decisions: list = field(default_factory=list)
    tokens: list = field(default_factory=list)

    @property
    def fed(self):
        return self.latents[:-1] if 1 in self.decisions else self.latents


def embed(lm, ids):
    return list(lm.get_input_embeddings()(torch.tensor(ids, dtype=torch.long)))


def forward(lm, vectors, first_position=0):
    """The last position's hidden state and logits."""
    positions = torch.arange(len(vectors))[None] + first_position
    out = lm(
        inputs_embeds=torch.stack(vectors)[None],
        position_ids=positions,
        use_cache=False,
        output_hidden_states=True,
    )
    return out.hidden_states[-1][0, -1], out.logits[0, -1]


def next_gaussian(policy, vectors):
    mean, log_variance = policy.latent_head(forward(policy.lm, vectors)[0], policy.lm)
    return Normal(mean, (log_variance / 2).exp())


def stop_logits(policy, latents):
    return policy.stop_head.fc(latents)


def noise(policy, key, slot):
    return latent_noise(torch.tensor([key]), slot, policy.width)[0]


def choose(logits, temperature, key, draw, time):
    if temperature is None:
        return int(logits.argmax())
    point = float(uniform(torch.tensor([key]), draw, time))
    for choice, probability in enumerate((logits / temperature).softmax(-1).tolist()):
        point -= probability
        if point <= 0:
            return choice
    raise AssertionError("the probabilities do not add up to 1")


@torch.no_grad()
def roll_out(policy, limits, prompt, key, temperature):
    rollout, vectors = Rollout(prompt, key), embed(policy.lm, prompt)
    for slot in range(limits.thought_limit * limits.per_thought):
        gaussian = next_gaussian(policy, vectors)
        latent = gaussian.mean
        if temperature is not None:
            latent = latent + gaussian.stddev * noise(policy, key, slot)
        rollout.latents.append(latent)
        if slot % limits.per_thought == 0:
            time = slot // limits.per_thought
            decision = choose(stop_logits(policy, latent), temperature, key, Draw.STOP, time)
            rollout.decisions.append(decision)
            if decision == 1:
                break
        vectors.append(latent)
    vectors += embed(policy.lm, [limits.end_latent])
    for time in range(limits.max_tokens):
        token = choose(forward(policy.lm, vectors)[1], temperature, key, Draw.TOKEN, time)
        rollout.tokens.append(token)
        vectors += embed(policy.lm, [token])
        if token in limits.eos:
            break
    return rollout


def log_probs(policy, limits, rollout, temperature, pathwise=False):
    """Lists of the latents' densities, and of the stop and token log-probabilities."""
    vectors, densities, stops, tokens = embed(policy.lm, rollout.prompt), [], [], []
    for slot, latent in enumerate(rollout.latents):
        gaussian = next_gaussian(policy, vectors)
        if pathwise:
            latent = gaussian.mean + gaussian.stddev * noise(policy, rollout.key, slot)
        densities.append(gaussian.log_prob(latent).sum())
        if slot % limits.per_thought == 0:
            decision = rollout.decisions[slot // limits.per_thought]
            stops.append((stop_logits(policy, latent) / temperature).log_softmax(-1)[decision])
        if slot < len(rollout.fed):
            vectors.append(latent)
    vectors += embed(policy.lm, [limits.end_latent])
    for token in rollout.tokens:
        tokens.append((forward(policy.lm, vectors)[1] / temperature).log_softmax(-1)[token])
        vectors += embed(policy.lm, [token])
    return densities, stops, tokens


def rl_actions(policy, limits, rollout, temperature, estimator):
    """The log-probabilities of the latent actions, and of the stop and answer actions."""
    pathwise = estimator == "pathwise"
    densities, stops, tokens = log_probs(policy, limits, rollout, temperature, pathwise)
    if estimator != "score":
        return [], stops + tokens
    if 1 in rollout.decisions:
        stops[-1] = stops[-1] + densities.pop()
    return densities, stops + tokens


def ppo_loss(new, old, advantage, clip=0.2):
    loss = 0
    for now, before in zip(new, old, strict=True):
        for log_prob, old_log_prob in zip(now, before, strict=True):
            ratio = (log_prob - old_log_prob).exp()
            clipped = ratio.clamp(1 - clip, 1 + clip)
            loss = loss - torch.minimum(ratio * advantage, clipped * advantage) / len(now)
    return loss


@torch.no_grad()
def explain(explainer, latents, eos, limit):
    vectors, tokens, total = [explainer.projection(latent) for latent in latents], [], 0.0
    while len(tokens) < limit and not (tokens and tokens[-1] in eos):
        scores = forward(explainer.lm, vectors, first_position=1)[1].log_softmax(-1)
        tokens.append(int(scores.argmax()))
        total += float(scores.max())
        vectors += embed(explainer.lm, tokens[-1:])
    return tokens, total


def text_losses(lm, vectors, tokenizer, text, first_position=0):
    losses = []
    for token in [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]:
        losses.append(cross_entropy(forward(lm, vectors, first_position)[1], torch.tensor(token)))
        vectors = vectors + embed(lm, [token])
    return losses


def sft_terms(reasoner, rows, keys, stage):
    policy, explainer, spec = reasoner.policy, reasoner.explainer, reasoner.spec
    tokenizer, settings = spec.policy.tokenizer, spec.settings
    terms = {"text_loss": [], "explainer_loss": [], "stop_loss": [], "kl": []}
    for row, key in zip(rows, keys, strict=True):
        thoughts, left = row["steps"][:stage], row["steps"][stage:]
        if stage == settings.max_thoughts and left:
            thoughts, left = [*thoughts[:-1], "\n".join([thoughts[-1], *left])], []
        prompt = tokenizer.encode(row["question"] + "\n<|start-latent|>")
        vectors = embed(policy.lm, prompt)
        for number in range(min(len(thoughts) + 1, stage)):
            stops = number == len(thoughts)
            for within in range(1 if stops else settings.per_thought):
                gaussian = next_gaussian(policy, vectors)
                slot = number * settings.per_thought + within
                latent = gaussian.mean + gaussian.stddev * noise(policy, key, slot)
                if within == 0:
                    label = torch.tensor(int(stops))
                    terms["stop_loss"].append(cross_entropy(stop_logits(policy, latent), label))
                if not stops:
                    terms["kl"].append(kl_divergence(gaussian, Normal(0.0, 1.0)).mean())
                    vectors.append(latent)
            if not stops:
                thought = [explainer.projection(v) for v in vectors[-settings.per_thought :]]
                losses = text_losses(explainer.lm, thought, tokenizer, thoughts[number], 1)
                terms["explainer_loss"].append(sum(losses))
        vectors += embed(policy.lm, tokenizer.encode("<|end-latent|>"))
        text = "".join(step + "\n" for step in left) + "### " + row["answer"]
        terms["text_loss"] += text_losses(policy.lm, vectors, tokenizer, text)
    return {name: sum(found) / max(1, len(found)) for name, found in terms.items()}
