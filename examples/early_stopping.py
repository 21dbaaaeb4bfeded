"""RL on a `datasets.Dataset`, with a reward function, until validation stops improving.

python examples/early_stopping.py SFT_MODEL RUN [SETTINGS.yaml]
"""

import sys

from datasets import Dataset

from ds_latent import Callback, evaluate, train


def closeness(completions, total):
    """Partial credit for a near miss. `total` is a column of the data."""
    guesses = [completion.removeprefix("###").strip() for completion in completions]
    return [
        1 / (1 + abs(int(guess) - wanted)) if guess.isdecimal() else 0.0
        for guess, wanted in zip(guesses, total, strict=True)
    ]


class EarlyStopping(Callback):
    def __init__(self, patience):
        self.patience = patience

    def on_evaluation(self, state, scores):
        # The history reaches back past a resume, so this needs no state of its own.
        accuracies = [line["accuracy"] for line in state.evaluations]
        since_best = len(accuracies) - 1 - accuracies.index(max(accuracies))
        if since_best >= self.patience:
            state.stop(f"{since_best} evaluations without a gain")


if __name__ == "__main__":
    # The deepspeed launcher adds --local_rank.
    model, run, *more = (word for word in sys.argv[1:] if not word.startswith("--"))
    sums = [(a, b) for a in range(10) for b in range(1, 10)]
    rows = [{"question": f"{a}+{b}", "answer": str(a + b), "total": a + b} for a, b in sums]
    splits = Dataset.from_list(rows).train_test_split(test_size=0.3, seed=0)

    settings = {
        "model": {"path": model},
        "run": {"dir": run},
        "train": {"steps": 1000, "lr": 1e-4},
        "eval": {"every": 10},
    }
    result = train(
        "rl",
        [settings, *more],
        data=splits["train"],
        val=splits["test"],
        rewards=[closeness],
        callbacks=[EarlyStopping(patience=3)],
    )
    accuracy = evaluate(result.model, splits["test"])["accuracy"]
    print(f"Ended at step {result.step} ({result.stopped_by}), with accuracy {accuracy:.1%}")
