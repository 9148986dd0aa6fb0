import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fewsync.core.errors import InputError
from fewsync.data.holdout import held_out


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=2, max_size=200), st.floats(0.001, 0.999))
def test_each_group_gives_its_share_and_keeps_a_training_row(groups, share):
    assume(len(set(groups)) < len(groups))
    groups = np.array(groups)
    mask = held_out(len(groups), share, groups)
    assert mask.any()
    for group in set(groups):
        rows = mask[groups == group]
        assert not rows.all()
        assert abs(rows.sum() - share * len(rows)) <= 1


def test_many_small_groups_still_give_the_share():
    assert held_out(1000, 0.2, np.arange(1000) // 2).sum() == 200


def test_the_rows_are_scattered_and_always_the_same():
    mask = held_out(1000, 0.2)
    assert mask.sum() == 200
    assert 70 < mask[:500].sum() < 130
    assert np.array_equal(held_out(1000, 0.2), mask)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((10, share), "above 0 and below 1") for share in (0, 1, 20, float("nan"))),
        ((1, 0.2), "at least 2 examples"),
        ((3, 0.2, np.arange(3)), "alone in its class or client"),
        ((3, 0.2, np.zeros(2)), "a group for each of 3 rows"),
    ],
)
def test_impossible_holdouts_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        held_out(*arguments)
