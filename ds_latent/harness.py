"""A model for lm-evaluation-harness, which importing this module registers as `ds-latent`.

The harness's own `hf` model would load `policy/` and never run the latent loop.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from ds_latent.common.errors import UserError
from ds_latent.model.reasoner import LatentReasoner

NAME = "ds-latent"


@register_model(NAME)
class HarnessModel(LM):
    """A request's context is the question, and what it generates or scores is the answer alone."""

    def __init__(
        self,
        pretrained: str | None = None,
        device: str | None = None,
        parts: str = "",
        max_thoughts: int | None = None,
        answer_prefix: str = "",
        batch_size: Any = None,
        max_batch_size: Any = None,
    ) -> None:
        """`parts` are separated by `+`. The batch sizes are ignored: batches go by positions."""
        super().__init__()
        if not pretrained:
            raise UserError("name the model folder with --model_args pretrained=FOLDER")
        # The harness asks for cuda:0 unless told otherwise, also where there is no GPU.
        device = None if device == "cuda:0" else device
        own = list(filter(None, parts.split("+")))
        self.reasoner = LatentReasoner.from_pretrained(str(pretrained), device, own)
        # The harness hands its --seed to torch.
        self.max_thoughts, self.seed = max_thoughts, torch.initial_seed()
        self.prefix = f"{answer_prefix} " if answer_prefix else ""

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """An output without an answer is returned as it is."""
        options = [normalize_gen_kwargs(request.args[1]) for request in requests]
        by_temperature = defaultdict(list)
        for row, own in enumerate(options):
            by_temperature[own["temperature"] or None if own["do_sample"] else None].append(row)
        texts = {}
        for temperature, rows in by_temperature.items():
            questions = [requests[row].args[0] for row in rows]
            said = self.reasoner.generate(
                questions, False, temperature, self.seed, max_thoughts=self.max_thoughts
            )
            for row, one in zip(rows, said, strict=True):
                text = one.output if one.answer is None else self.prefix + one.answer
                for end in filter(None, options[row]["until"]):
                    text = text.partition(end)[0]
                texts[row] = text
        return [texts[row] for row in range(len(requests))]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        questions = [request.args[0] for request in requests]
        answers = [request.args[1].strip() for request in requests]
        scores = self.reasoner.log_likelihood(questions, answers, self.max_thoughts)
        distinct = list(dict.fromkeys(questions))
        said = self.reasoner.generate(distinct, False, max_thoughts=self.max_thoughts)
        own = {question: one.answer for question, one in zip(distinct, said, strict=True)}
        return [(s, own[q] == a) for s, q, a in zip(scores, questions, answers, strict=True)]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        raise UserError("a latent reasoner answers questions, and has no perplexity of a text")


def run_harness(words: Sequence[str]) -> None:
    """The harness's own command line, in which `--model` is ours by default."""
    is_run = not words or words[0] == "run" or words[0].startswith("-")
    rest = words[1:] if words and words[0] == "run" else words
    before = sys.argv
    sys.argv = ["lm-eval", *(["run", "--model", NAME, *rest] if is_run else words)]
    try:
        cli_evaluate()
    finally:
        sys.argv = before
