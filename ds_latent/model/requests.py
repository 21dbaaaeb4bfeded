"""Check what a caller asks of `generate`, and turn it into requests for the decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_latent.common.errors import UserError
from ds_latent.model.decoding import Request
from ds_latent.model.noise import noise_key
from ds_latent.model.spec import ModelSpec

Latents = Sequence[Tensor | np.ndarray] | Tensor | np.ndarray
"""For each question [thoughts, latents in a thought, width]; one question needs no list."""


def make_requests(
    spec: ModelSpec,
    width: int,
    questions: str | Sequence[str],
    seed: int,
    samples: int,
    max_thoughts: int | None,
    latents: Latents | None,
) -> tuple[ModelSpec, list[Request]]:
    """The spec with the thought limit in force, and a request for each question."""
    questions = [questions] if isinstance(questions, str) else list(questions)
    names = [f"question {number}" for number in range(1, len(questions) + 1)]
    for name, question in zip(names, questions, strict=True):
        if not isinstance(question, str) or not question.strip():
            raise UserError(
                f"{name} is empty" if isinstance(question, str) else f"{name} is no text"
            )
    if not (isinstance(samples, int) and samples >= 1):
        raise UserError(f"samples should be a whole number from 1, not {samples!r}")
    spec = spec.with_budget(max_thoughts)
    given: Sequence[Tensor | None] = [None] * len(questions)
    if latents is not None:
        given = cut = [one[:max_thoughts] for one in _checked(latents, names, spec, width)]
        spec = spec.at_stage(max(map(len, cut), default=0))
    prompts = spec.prompts([question.strip() for question in questions])
    spec.check_fit(names, [len(prompt) + spec.rollout_length for prompt in prompts])
    return spec, [
        Request(
            place,
            prompt,
            [noise_key(seed, 0, place, sample) for sample in range(samples)],
            None if own is None else [len(own)] * samples,
            None if own is None else [own.flatten(0, 1)] * samples,
        )
        for place, (prompt, own) in enumerate(zip(prompts, given, strict=True))
    ]


def _checked(latents: Any, names: Sequence[str], spec: ModelSpec, width: int) -> list[Tensor]:
    each = [latents] if getattr(latents, "ndim", None) == 3 else list(latents)
    if len(each) != len(names):
        raise UserError(f"there are {len(names)} questions and latents for {len(each)}")
    tensors = [torch.as_tensor(one, dtype=torch.float32).detach() for one in each]
    per_thought = spec.settings.per_thought
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.shape[1:] != (per_thought, width):
            raise UserError(
                f"the latents of {name} should have shape [thoughts, {per_thought}, {width}], "
                f"not {list(tensor.shape)}"
            )
        if not tensor.isfinite().all():
            raise UserError(f"the latents of {name} are not all finite")
    return tensors
