"""`sync_every="auto"`."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fewsync
from fewsync import LocalOptimizer
from fewsync.distributed.auto_sync import Times, round_lengths
from tests.distributed.loops import DATA, train
from tests.distributed.test_silence import lines_logged
from tests.support import assert_same_model, make_mlp


@pytest.mark.parametrize(
    ("overlap", "even", "lengths"),
    [(0, False, [72, 24]), (0, True, [24, 24]), (6, False, [18, 6]), (20, False, [20, 7])],
)
def test_a_link_of_eight_steps_and_a_rank_three_times_slower(overlap, even, lengths):
    # The fast rank's long wait for headers is one for the slow one, and says nothing of the link.
    everyone = [Times(0.25, headers=9, transfer=1.5), Times(0.75, headers=0.5, transfer=1.25)]
    assert round_lengths(everyone, overlap, even) == lengths


@settings(derandomize=True, max_examples=60)
@given(st.floats(1e-3, 10), st.floats(1e-3, 100))
def test_it_is_the_shortest_round_that_waits_a_tenth(step, transfer):
    (length,) = round_lengths([Times(step, transfer=transfer)], 0, False)
    assert transfer / (transfer + length * step) <= 0.1 + 1e-9
    assert transfer / (transfer + (length - 1) * step) > 0.1 - 1e-9


def test_a_rank_with_nothing_measured_is_passed_over():
    assert round_lengths([Times(1.0), Times()], 0, False) is None
    assert round_lengths([Times(1.0, transfer=2), Times()], 0, False) == [18, 18]


@pytest.mark.parametrize("overlap", [0, 2])
def test_a_slower_rank_takes_fewer_steps_and_both_end_together(overlap, two_ranks):
    def work(rank):
        model, taken = make_mlp(), 0
        optimizer = LocalOptimizer(model, fewsync.LocalAdam(), sync_every="auto", overlap=overlap)
        with lines_logged() as lines:
            while optimizer.steps < 80:
                time.sleep(0.1 * rank)
                train(model, optimizer, DATA[rank], 1)
                taken += 1
        optimizer.finish()
        return model, taken, lines

    (first, many, lines), (second, few, _) = two_ranks(work)
    assert_same_model(first, second, tolerance=0)
    assert few < many == 80
    assert "sync_every is now [" in lines[0]
