import pytest
from support.runs import lines, metrics, rollouts, train

import ds_latent
from ds_latent import Callback


class Journal(Callback):
    def __init__(self, stop_in=None, stop_at=None):
        self.events, self.steps, self.due = [], 0, (stop_in, stop_at)

    def note(self, event, state):
        self.events.append((event, state.step))
        if (event, state.step) == self.due and state.rank == 1:
            state.stop("the journal")

    def on_start(self, state):
        self.note("start", state)

    def on_step(self, state, metrics):
        self.steps += 1
        metrics["loss"] = "spoilt"
        self.note("step", state)

    def on_evaluation(self, state, scores):
        assert scores == state.evaluations[-1]
        self.said = [one.output for one in state.generate(["1+2", "7-3"])]
        self.note("evaluation", state)

    def on_save(self, state, checkpoint):
        assert (checkpoint / "checkpoint.json").exists()
        self.note("save", state)

    def on_end(self, state, model):
        self.note("end", state)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def watched(world, settings, journal):
    return ds_latent.train("sft", settings, callbacks=[journal]), journal


@pytest.mark.parametrize("event", ["step", "evaluation", "save"])
def test_one_ranks_callback_ends_the_run_with_a_model(on_ranks, recipe, tmp_path, event):
    every = {"eval.every": 2 if event == "evaluation" else 9, "checkpoint.every": 2}
    settings = recipe("sft", changes=every | {"engine.zero_stage": 3})
    (result, journal), (other, _) = on_ranks(2, watched, settings, Journal(event, 2))
    assert result == other
    assert (result.step, result.stopped_by) == (2, "the journal")
    assert result.evaluation == lines(tmp_path / "run/eval.jsonl")[-1]
    assert result.evaluation["step"] == 2
    assert journal.events[:4] == [("start", 0), ("evaluation", 0), ("step", 1), ("step", 2)]
    assert sorted(journal.events[4:]) == [("end", 2), ("evaluation", 2), ("save", 2)]
    reasoner = ds_latent.LatentReasoner.from_pretrained(result.model)
    assert journal.said == [one.output for one in reasoner.generate(["1+2", "7-3"])]
    assert all(isinstance(line["loss"], float) for line in metrics(tmp_path / "run"))


def test_a_callbacks_state_comes_back_on_a_resume(on_ranks, recipe):
    on_ranks(2, watched, recipe("sft"), Journal("step", 3))
    result, journal = on_ranks(2, watched, recipe("sft"), Journal())[1]
    assert (result.step, result.stopped_by, journal.steps) == (4, None, 4)
    assert journal.events[:2] == [("start", 3), ("step", 4)]


class Broken(Callback):
    def on_step(self, state, metrics):
        if state.rank == 1:
            raise FileNotFoundError("mine")


def raised(world, settings):
    with pytest.raises((OSError, ds_latent.UserError)) as caught:
        ds_latent.train("sft", settings, callbacks=[Broken()])
    return repr(caught.value)


def test_a_callbacks_exception_reaches_its_caller_and_the_other_rank_hears(on_ranks, recipe):
    first, second = on_ranks(2, raised, recipe("sft"))
    assert second == "FileNotFoundError('mine')"
    assert "rank 1" in first and "mine" in first
    assert on_ranks(2, train, "sft", recipe("sft")) == [0, 0]


def with_latent_reward(world, settings):
    def size(latents, thoughts):
        assert [one.shape for one in latents] == [(len(own), 2, 32) for own in thoughts]
        return [{"score": one.square().sum(), "latents_seen": one.shape[0] * 2} for one in latents]

    return train(world, "rl", settings, rewards=[size, lambda prompts: [1] * len(prompts)])


def test_a_reward_that_names_latents_gets_those_that_were_fed(on_ranks, recipe, tmp_path):
    on_ranks(2, with_latent_reward, recipe("rl", changes={"train.steps": 1}))
    (step,) = rollouts(tmp_path / "run").values()
    assert len({line["n_latents"] for line in step}) > 1
    for line in step:
        assert line["latents_seen"] == line["n_latents"]
        assert (line["reward/size"] > 0) == (line["n_latents"] > 0)
        assert line["reward/lambda"] == 1 and "reward/varied" in line


class GeneratesAlone(Callback):
    def on_start(self, state):
        if state.rank == 0:
            state.generate("1+2")


def test_generating_on_one_rank_of_a_sharded_model_is_an_error_and_no_hang(on_ranks, recipe):
    settings = recipe("sft", changes={"engine.zero_stage": 3, "parts.callbacks": GeneratesAlone()})
    with pytest.raises(ds_latent.UserError, match="all ranks must call `generate`"):
        on_ranks(2, train, "sft", settings)
