"""Evaluation and `generate`, ours or transformers', on as many positions after each question.

Ours has the default method's packed tokens, and so makes logits for four tokens at each latent.
transformers gets batches of like length, which spares it nearly all padding.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from ds_latent import LatentReasoner, evaluate
from ds_latent.config.schema import ModelConfig
from ds_latent.data.problems import Problem
from ds_latent.model.io.weights import new_policy
from ds_latent.model.kernels.indices import integers
from ds_latent.model.kernels.tree_cache import Places, TreeKVCache, trunks
from ds_latent.model.spec import ModelSpec
from ds_latent.parts import SoftTokens
from ds_latent.trainer.preflight import never_ending
from speed.workload import (
    ANSWER_TOKENS,
    DEVICE,
    PER_THOUGHT,
    POSITIONS,
    THOUGHTS,
    command_line,
    problems_of,
    report,
    seconds_of,
)

BATCH = 64 if DEVICE == "cpu" else 512
Answer = Callable[[list[Problem]], None]


def untrained(name: str) -> LatentReasoner:
    spec = ModelSpec.of_language_models(name, None)
    sizes = {"per_thought": PER_THOUGHT, "max_answer_tokens": ANSWER_TOKENS}
    settings = replace(spec.settings, max_thoughts=THOUGHTS, stage=THOUGHTS, **sizes)
    spec = replace(spec, settings=settings, parts={"latent": SoftTokens(places=4)})
    return LatentReasoner(spec, new_policy(spec, ModelConfig(path=name)), None).to(DEVICE)


def ours(reasoner: LatentReasoner) -> Answer:
    def answer(problems: list[Problem]) -> None:
        with never_ending(reasoner):
            if len(problems) == 1:
                (said,) = reasoner.generate(problems[0].question)
                assert said.n_latents + len(said.tokens) == POSITIONS
            else:
                rows = [{"question": p.question, "answer": p.answer} for p in problems]
                scores = evaluate(reasoner, rows)
                assert scores["n_latents"] + scores["n_tokens"] == POSITIONS

    return answer


def theirs(name: str) -> Answer:
    lm = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def answer(problems: list[Problem]) -> None:
        texts = [problem.question + "\n" + tokenizer.eos_token for problem in problems]
        prompts = sorted(tokenizer(texts).input_ids, key=len)
        # Like ours, it feeds so many positions, and then chooses a last token.
        lengths = {"min_new_tokens": POSITIONS + 1, "max_new_tokens": POSITIONS + 1}
        for start in range(0, len(prompts), BATCH):
            batch = tokenizer.pad(
                {"input_ids": prompts[start : start + BATCH]}, return_tensors="pt"
            )
            written = lm.generate(**batch.to(DEVICE), do_sample=False, **lengths)
            tokenizer.batch_decode(written[:, -POSITIONS:])

    return answer


class Operators(TorchDispatchMode):
    """Counts those that torch dispatches, without views."""

    count = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


@torch.no_grad()
def operators_of_a_call(reasoner: LatentReasoner) -> int:
    """Of one that decodes eight rollouts in each of two trees."""
    cache, rows = TreeKVCache(reasoner.policy.lm, 2), torch.arange(16)
    inputs = torch.randn(len(rows), reasoner.policy.width, device=DEVICE)
    cache.extend(inputs, trunks(integers([8, 8])))
    cache.extend(inputs, Places(rows // 8, rows, 0 * rows + 8))
    places = Places(rows // 8, rows, 0 * rows + 9)
    with Operators() as operators:
        cache.extend(inputs, places)
    return operators.count


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--singly", action="store_true", help="one question at a time")
    args = parser.parse_args()
    problems = problems_of(args)
    if args.peer:
        answer = theirs(args.model)
    else:
        answer = ours(reasoner := untrained(args.model))
        report(operators=operators_of_a_call(reasoner))
    if args.singly:
        seconds = seconds_of(lambda: [answer([problem]) for problem in problems], args.repeat)
        report(seconds=seconds / len(problems))
    else:
        answer(problems[:2])
        report(seconds=seconds_of(lambda: answer(problems), 0), problems=len(problems))


if __name__ == "__main__":
    main()
