"""The explainer: a causal LM that writes a reasoning step from one thought's latents alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_latent.model.decoding import AnyRank
from ds_latent.model.kernels.attention import TRUNK
from ds_latent.model.kernels.indices import integers, pack, run_sums, send, take
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, trunks
from ds_latent.model.policy import embed, target_log_probs, token_log_probs, width_of

FIRST_POSITION = 1


class Explainer(nn.Module):
    def __init__(self, lm: PreTrainedModel, latent_width: int) -> None:
        super().__init__()
        self.lm = lm
        same = width_of(lm) == latent_width
        self.projection = nn.Identity() if same else nn.Linear(latent_width, width_of(lm))

    def log_probs(self, thoughts: Tensor, steps: Sequence[list[int]]) -> Tensor:
        """Each step's summed log-probability, from `thoughts` of [steps, latents, width]."""
        count, per_thought, _ = thoughts.shape
        targets, lengths = pack(steps)
        text_ids, _ = pack([step[:-1] for step in steps])
        places = Places.join(
            trunks(lengths.new_full((count,), per_thought), FIRST_POSITION),
            trunks(lengths - 1, FIRST_POSITION + per_thought),
        )
        inputs = torch.cat([self._project(thoughts), embed(self.lm, text_ids)])
        hidden = TreeKVCache(self.lm, count).extend(inputs, places)
        # The last latent and each token predict the next token.
        order = places.tree.argsort(stable=True)
        order = order[places.position[order] >= FIRST_POSITION + per_thought - 1]
        return run_sums(target_log_probs(self.lm, take(hidden, order), targets), lengths)

    @torch.no_grad()
    def explain(
        self, thoughts: Tensor, eos: Sequence[int], max_tokens: int, any_rank: AnyRank = bool
    ) -> list[tuple[list[int], float]]:
        """Each thought's likeliest tokens, and their summed log-probability."""
        count, per_thought, _ = thoughts.shape
        ends = integers(eos)
        tokens, lengths = ends.new_zeros(count, max_tokens), ends.new_zeros(count)
        totals = thoughts.new_zeros(count, dtype=torch.float32)
        cache, live = TreeKVCache(self.lm, count), torch.arange(count)
        places = trunks(torch.full_like(live, per_thought), FIRST_POSITION)
        hidden = cache.extend(self._project(thoughts), places)[per_thought - 1 :: per_thought]
        for time in range(max_tokens):
            log_probs, chosen = token_log_probs(self.lm, hidden).max(-1)
            totals.index_add_(0, send(live, totals.device), log_probs)
            tokens[live, time] = chosen = chosen.cpu()
            lengths[live] += 1
            going = ~torch.isin(chosen, ends)
            live, chosen = live[going], chosen[going]
            if time + 1 == max_tokens or not any_rank(len(live) > 0):
                break
            cache.prune(live)
            position = torch.full_like(live, FIRST_POSITION + per_thought + time)
            places = Places(live, torch.full_like(live, TRUNK), position)
            hidden = cache.extend(embed(self.lm, chosen), places)
        rows = zip(tokens.tolist(), lengths.tolist(), totals.tolist(), strict=True)
        return [(row[:length], total) for row, length, total in rows]

    def _project(self, thoughts: Tensor) -> Tensor:
        return self.projection(thoughts.flatten(0, 1).to(self.lm.dtype))
