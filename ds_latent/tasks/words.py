"""Word problems of two to four steps, in varied English, for pretrained models.

A sentence is a frame filled with a name, a verb and an amount. Validation and test problems each
have frames of their own, so no sentence of theirs is worded like one in training.
"""

import random
import re

from ds_latent.tasks.arithmetic import LARGEST, WORDS, draw_change
from ds_latent.tasks.task import Row, Shape, Task, deal

_NAMES = {
    "she": ["Anna", "Emma", "Grace", "Julia", "Laura", "Maria", "Nina", "Rose", "Sara", "Zoe"],
    "he": ["Adam", "Ben", "David", "Eric", "Jack", "Leo", "Mark", "Omar", "Paul", "Tom"],
}
_THINGS = ["apples", "books", "cards", "coins", "cups", "eggs", "hats", "keys", "pens", "stamps"]
_GAINS = ["buys", "finds", "gets", "wins", "receives", "collects", "earns", "gains"]
_LOSSES = ["loses", "sells", "drops", "donates", "breaks", "trades", "spends", "discards"]

# In each list the last two frames are the test's, and the two before are validation's.
_OPENINGS = [
    "{name} has {n} {things}.",
    "{name} owns {n} {things}.",
    "{name} starts with {n} {things}.",
    "At first, {name} holds {n} {things}.",
    "There are {n} {things} in {name}'s bag.",
    "{name} keeps {n} {things} in a box.",
    "This morning {name} had {n} {things}.",
    "{n} {things} belong to {name}.",
    "{name} begins the day with {n} {things}.",
    "In a drawer, {name} has {n} {things}.",
    "{name} comes home with {n} {things}.",
    "On Monday there are {n} {things} on {name}'s desk.",
]
_CHANGES = [
    "{they} {verb} {n}.",
    "Then {they} {verb} {n}.",
    "{name} {verb} {n} {things}.",
    "Later, {they} {verb} {n} {things}.",
    "{they} {verb} {n} at school.",
    "After lunch {name} {verb} {n}.",
    "Next {they} {verb} another {n}.",
    "{they} also {verb} {n} today.",
    "At the fair, {they} {verb} {n} {things}.",
    "{name} then {verb} {n} in town.",
    "Soon {they} {verb} {n} {things}.",
    "{name} {verb} {n} on the way.",
    "That evening, {name} {verb} {n}.",
    "{they} now {verb} {n} {things} outside.",
]
_QUESTIONS = [
    "How many now?",
    "How many {things} does {they} have?",
    "How many are there in the end?",
    "What is the new total?",
    "How many does {name} have now?",
    "Count the {things}.",
    "What is the final count?",
    "How many {things} are there now?",
    "How many does {they} end up with?",
    "What number of {things} is that?",
]
_FRAMES = {"sft": slice(-4), "rl": slice(-4), "val": slice(-4, -2), "test": slice(-2, None)}


def words(seed: int = 0, worked: int = 40000) -> Task:
    splits = deal(_draw, {"test": 1000, "val": 250, "rl": 12000, "sft": worked}, seed)
    text = " ".join(row["question"] for rows in splits.values() for row in rows)
    english = sorted(set(re.findall(r"[A-Za-z]+|[.,?']", text)))
    return Task(splits, WORDS + english, Shape("llama", layers=3, heads=4, width=128))


def _draw(rng: random.Random, split: str) -> Row:
    they = rng.choice(list(_NAMES))
    cast = {"they": they, "name": rng.choice(_NAMES[they]), "things": rng.choice(_THINGS)}

    def say(frames: list[str], n: int = 0, verb: str = "") -> str:
        things = cast["things"].removesuffix("s" * (n == 1))
        text = rng.choice(frames[_FRAMES[split]]).format(
            **cast | {"things": things}, n=n, verb=verb
        )
        return text[0].upper() + text[1:]

    value = rng.randint(2, LARGEST)
    sentences, steps = [say(_OPENINGS, value)], []
    for _ in range(rng.randint(2, 4)):
        change = draw_change(rng, value)
        sentences.append(say(_CHANGES, abs(change), rng.choice(_GAINS if change > 0 else _LOSSES)))
        steps.append(f"<<{value}{change:+d}={value + change}>>")
        value += change
    question = " ".join([*sentences, say(_QUESTIONS)])
    return {"question": question, "steps": steps, "answer": str(value)}
