import queue

from ds_latent.common import progress


def test_long_work_says_how_far_it_is_again_and_again(monkeypatch):
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0.05)
    monkeypatch.setattr(progress, "LONGEST_SILENCE_SECONDS", 0.1)
    said = queue.Queue()
    with progress.reporting(said.put), progress.working("Counting", 9) as task:
        assert said.get(timeout=30).startswith("Counting (0/9, ")
        task.done = 4
        assert any(said.get(timeout=30).startswith("Counting (4/9, ") for _ in range(50))
        with progress.working("A detail", routine=True):
            assert any(said.get(timeout=30).startswith("A detail (") for _ in range(50))
