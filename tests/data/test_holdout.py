import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fewsync.core.errors import InputError
from fewsync.data import read
from fewsync.data.holdout import Holdout, held_out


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


def numbered(sizes):
    """A table whose target numbers the rows."""
    who = np.repeat([f"c{n}" for n in range(len(sizes))], sizes)
    return pd.DataFrame(
        {"who": who, "x": np.sin(range(len(who))), "row": np.arange(len(who)) + 0.5}
    )


def rows_in(splits, part):
    return splits.encoder.target.decode(getattr(splits, part)[1]).astype(int)


@pytest.mark.parametrize("seed", range(4))
def test_removing_a_client_changes_no_other_client_s_rows(seed):
    rng = np.random.default_rng(seed)
    table = numbered(rng.integers(1, 30, 12)).sample(frac=1, random_state=seed)
    rest = table[table.who != f"c{seed}"]

    def sides(frame):
        splits = read(frame, target="row", client_column="who")
        train = rows_in(splits, "train")
        validation = train[Holdout().validation_rows(splits.owners, 0.3, seed)]
        return [set(rows) & set(rest.index) for rows in (train, validation)]

    assert sides(table) == sides(rest)
    assert len(sides(rest)[1]) == pytest.approx(0.3 * 0.8 * len(rest), rel=0.2)


def test_removing_a_client_replaces_at_most_itself_in_a_sample():
    table = numbered([10] * 30)
    kept, without = (
        set(read(frame, target="row", client_column="who", max_clients=10).owners.names)
        for frame in (table, table[10:])
    )
    assert kept - without <= {"c0"}


@pytest.mark.parametrize("size", [2, 10])
def test_alike_clients_give_the_share_and_not_all_the_same_row(size):
    table = numbered([size] * 400).assign(row=np.arange(400 * size) % size)
    targets = read(table, target="row", client_column="who").test[1]
    np.testing.assert_allclose(np.bincount(targets), 80, rtol=0.35)


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_a_file_holds_out_the_same_rows_alone(suffix, tmp_path):
    for name, size in {"a": 5, "b": 12, "c": 41}.items():
        x, y = np.arange(size) + 0.5, np.arange(size) % 2
        if suffix == "csv":
            pd.DataFrame({"x": x, "y": y}).to_csv(tmp_path / f"{name}.csv", index=False)
        else:
            np.savez(tmp_path / name, x=x, y=y)

    def tested(splits):
        known = splits.encoder.inputs
        known = known.columns[0] if suffix == "csv" else known
        return np.floor(splits.test[0][:, 0].numpy() * known.deviation + known.mean)

    together = read(tmp_path, target="y")
    for at, name in enumerate("abc"):
        alone = tested(read(tmp_path / f"{name}.{suffix}", target="y"))
        np.testing.assert_array_equal(tested(together)[together.owners.test == at], alone)
