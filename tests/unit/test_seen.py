from hypothesis import given
from hypothesis import strategies as st

from ds_latent.data.holdout import Cut, hold_out, seen_by_old_model
from ds_latent.data.problems import Problem, fingerprint
from ds_latent.data.seen import are_seen


def problems(count):
    return [Problem(n, f"Question {n}", (), "1") for n in range(count)]


@given(st.integers(100, 300), st.integers(1, 300), st.integers(0, 5))
def test_a_hold_out_keeps_its_members_when_the_file_grows(size, more, seed):
    small, large = (hold_out(problems(n), Cut(0.1, 0.3, seed)) for n in (size, size + more))
    for before, after in zip(small, large, strict=True):
        assert before == [problem for problem in after if problem.index < size]


def test_the_parts_have_about_their_shares():
    assert [round(len(part), -2) for part in hold_out(problems(5000), Cut(0.1, 0.3, 0))] == [
        3000,
        1500,
        500,
    ]


def test_a_cut_recorded_in_format_2_tells_what_was_trained_on():
    whole = problems(20)
    record = {fingerprint(whole): "val_share 0.2, rl_share 0, seed 3"}
    seen = are_seen(whole, seen_by_old_model(record, whole))
    # What version 0.2.1 holds out.
    assert [n for n, is_seen in enumerate(seen) if not is_seen] == [14, 15, 17, 18]
    assert seen_by_old_model(record, whole[1:]) is None
