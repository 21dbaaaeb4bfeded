"""Reward functions as users write them, good and bad."""

import os
import zlib

import numpy as np
import torch


def checksum(*parts):
    return zlib.crc32(repr(parts).encode())


def varied(prompts, completion_ids):
    """Differs between rollouts, but ties every group whose question starts with 1."""
    return [
        0.5 if question.startswith("1") else checksum(ids) % 7 / 7
        for question, ids in zip(prompts, completion_ids, strict=True)
    ]


def fingerprint(prompts, completions, thoughts, answer, steps, **_):
    return [
        {
            "score": np.float32(checksum(question, output) % 8 / 8),
            "fingerprint": np.int64(checksum(question, output, decoded, gold, worked)),
            "lengths": torch.tensor([len(question), len(output)]),
            "nested": {"is_long": np.bool_(len(output) > 3), "missing": np.nan},
        }
        for question, output, decoded, gold, worked in zip(
            prompts, completions, thoughts, answer, steps, strict=True
        )
    ]


def constant(completions):
    return [1.6] * len(completions)


def shorter(completion_ids):
    return [-len(ids) for ids in completion_ids]


def one_short_on_rank_1(completions):
    return [1.0] * (len(completions) - int(os.environ["RANK"]))


def not_a_number(completions):
    return [float("nan")] * len(completions)


def longer_thoughts(thoughts):
    return [len("".join(decoded)) / 10 for decoded in thoughts]


def anything_goes(gold, answer):
    return True
