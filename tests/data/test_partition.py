from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fewsync.core.errors import InputError
from fewsync.data import dirichlet, iid, natural, shards, split

repeatable = settings(derandomize=True, deadline=None, max_examples=60)
label_lists = st.lists(st.integers(-3, 8), min_size=3, max_size=80)
seeds = st.integers(0, 2**64)
alphas = st.floats(0, exclude_min=True, allow_infinity=False)
SEEDED = [iid, partial(dirichlet, alpha=0.3), shards]
BALANCED = np.arange(50_000) % 10


def assert_partition(parts, examples, clients, spread=1):
    sizes = [len(part) for part in parts]
    assert len(parts) == clients
    assert max(sizes) - min(sizes) <= spread
    np.testing.assert_array_equal(np.sort(np.concatenate(parts)), np.arange(examples), strict=True)


def as_lists(parts):
    return [part.tolist() for part in parts]


def class_shares(labels, parts):
    return np.array([np.bincount(labels[p], minlength=labels.max() + 1) / len(p) for p in parts])


@repeatable
@given(label_lists, alphas, seeds, st.data())
def test_iid_and_dirichlet_use_every_index_once_in_equal_parts(labels, alpha, seed, data):
    clients = data.draw(st.integers(1, len(labels)))
    assert_partition(iid(labels, clients, seed), len(labels), clients)
    assert_partition(dirichlet(labels, clients, alpha, seed), len(labels), clients)


@repeatable
@given(label_lists, st.integers(1, 3), seeds, st.data())
def test_shards_use_every_index_once(labels, each, seed, data):
    clients = data.draw(st.integers(1, len(labels) // each))
    assert_partition(shards(labels, clients, each, seed), len(labels), clients, spread=each)


@repeatable
@given(st.lists(st.text("abc", max_size=2), min_size=1))
def test_natural_clients_are_the_sorted_ids(ids):
    expected = [[i for i, own in enumerate(ids) if own == id_] for id_ in sorted(set(ids))]
    assert as_lists(natural(ids)) == expected


@pytest.mark.parametrize("partition", SEEDED)
def test_only_the_seed_and_the_order_of_labels_matter(partition):
    labels = BALANCED[:200]
    expected = as_lists(partition(labels, 7, seed=1))
    for same in [torch.tensor(labels), labels.tolist(), labels * 1e9 - 5, labels.astype(str)]:
        assert as_lists(partition(same, 7, seed=1)) == expected
    assert as_lists(partition(labels, 7, seed=2)) != expected


@pytest.mark.parametrize("partition", SEEDED)
def test_global_generators_are_left_alone(partition):
    def next_draws(work):
        np.random.seed(0)
        torch.manual_seed(0)
        work()
        return np.random.random(), torch.rand(1).item()

    assert next_draws(lambda: partition(BALANCED[:200], 7)) == next_draws(lambda: None)


@pytest.mark.parametrize("clients", [100, 1_000])
@pytest.mark.parametrize(("alpha", "least_top_share"), [(0.1, 0.55), (0.001, 0.85)])
def test_dirichlet_stays_skewed_where_probabilities_underflow(clients, alpha, least_top_share):
    parts = dirichlet(BALANCED, clients, alpha)
    assert_partition(parts, 50_000, clients)
    assert class_shares(BALANCED, parts).max(axis=1).mean() > least_top_share


def test_dirichlet_fills_clients_equally_from_unequal_classes():
    assert_partition(dirichlet([0] * 990 + [1] * 10, clients=2, alpha=0.1), 1_000, 2, spread=0)


@pytest.mark.parametrize("alpha", [0.3, 3.0])
def test_dirichlet_is_as_skewed_as_drawing_one_example_at_a_time(alpha):
    labels = np.repeat(np.arange(4), [1_000, 600, 300, 100])
    rng = np.random.default_rng(0)

    def plain_shares():
        probabilities, counts = rng.dirichlet([alpha] * 4, size=200), np.zeros((200, 4))
        left = np.bincount(labels)
        for client in rng.permutation(np.arange(2_000) % 200):
            weights = probabilities[client] * (left > 0)
            drawn = rng.multinomial(1, weights / weights.sum())
            counts[client] += drawn
            left -= drawn
        return counts / 10

    expected = np.mean([plain_shares().std(axis=0) for _ in range(8)], axis=0)
    found = [class_shares(labels, dirichlet(labels, 200, alpha, s)).std(axis=0) for s in range(8)]
    assert np.mean(found, axis=0) == pytest.approx(expected, rel=0.1)


def test_iid_mixes_labels_that_come_sorted():
    labels = np.sort(BALANCED)
    assert class_shares(labels, iid(labels, 10)) == pytest.approx(0.1, abs=0.02)


def test_two_shards_hold_at_most_two_classes():
    shares = class_shares(BALANCED, shards(BALANCED, 100))
    assert set(shares.flat) == {0, 0.5, 1}


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (partial(iid, [0, 1], 3), "2 examples among 3 clients"),
        (partial(iid, [0, 1], 0), "clients must be"),
        (partial(iid, [0, 1], 1.5), "clients must be"),
        (partial(iid, [0, 1], 1, seed=-1), "seed must be"),
        (partial(shards, np.ones((3, 2)), 1), "one value an example"),
        (partial(iid, 80, 4), "the labels or a data set, not 80"),
        (partial(split, {"a": [1, 2], "b": [1]}, [[0]]), "2 rows of 'a' but 1 rows of 'b'"),
        (partial(split, DataLoader([1, 2]), [[0]]), "of type DataLoader"),
        (partial(natural, []), "one value an example"),
        (partial(natural, ["a", None]), "one sortable kind"),
        (partial(dirichlet, [0, 1], 10**12, 0.1), "2 examples among"),
        (partial(dirichlet, [0, 1], 2, 0), "alpha must be"),
        (partial(dirichlet, [0, 1], 2, float("nan")), "alpha must be"),
        (partial(dirichlet, np.linspace(0, 1, 20_000), 10_000, 1), "continuous"),
        (partial(shards, [0, 1, 2], 2), "Cannot cut 3 examples"),
        (partial(shards, [0, 1], 2, 0), "shards_per_client must be"),
        (partial(split, (torch.ones(3), torch.ones(2)), [[0]]), "3 inputs but 2 targets"),
        (partial(split, (torch.ones(3), torch.ones(3)), [[0], [3]]), "Client 1"),
        (partial(split, (torch.ones(3), torch.ones(3)), [[-1]]), "Client 0"),
        (partial(split, (torch.ones(2), torch.ones(2)), [[True, False]]), "integer indices"),
    ],
)
def test_impossible_requests_are_refused(request_, message):
    with pytest.raises(InputError, match=message):
        request_()


def test_split_keeps_inputs_with_their_targets():
    targets = torch.arange(4)
    clients = split((targets[:, None] * 10, targets), [np.array([3, 0]), [], [1]])
    assert [as_lists(client) for client in clients] == [
        [[[30], [0]], [3, 0]],
        [[], []],
        [[[10]], [1]],
    ]


@pytest.mark.parametrize(
    "partition", [natural, partial(dirichlet, clients=4, alpha=0.3), partial(shards, clients=4)]
)
def test_columns_and_one_hot_rows_are_labels(partition):
    labels = torch.arange(60) % 3
    for form in (labels[:, None], labels[:, None, None], torch.eye(3)[labels]):
        assert as_lists(partition(form)) == as_lists(partition(labels))
    assert as_lists(partition(labels.numpy().astype(str)[:, None])) == as_lists(partition(labels))


def test_iid_needs_only_a_length():
    masks = torch.zeros(10, 4, 4, dtype=torch.bfloat16)
    for labels in (masks, TensorDataset(masks), [[1] * n for n in range(10)]):
        assert as_lists(iid(labels, 3)) == as_lists(iid(np.arange(10), 3))


class Squares(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return row, row**2


class Doubled(TensorDataset):
    def __getitem__(self, row):
        return row, 2 * self.tensors[0][row]


@pytest.mark.parametrize(
    "whole",
    [
        TensorDataset(torch.arange(4), torch.arange(4) ** 2),
        Squares(),
        Doubled(torch.arange(4) ** 2 / 2),
        [(row, row**2) for row in range(4)],
    ],
)
def test_split_of_a_data_set(whole):
    clients = split(whole, [[3, 0], [], [2]])
    examples = [[tuple(map(int, own[row])) for row in range(len(own))] for own in clients]
    assert examples == [[(3, 9), (0, 0)], [], [(2, 4)]]


def test_split_of_nested_columns():
    inputs = {"tokens": [[1], [2, 2], [3, 3, 3]], "age": pd.Series([10, 20, 30], index=[2, 1, 0])}
    ((own, targets),) = split([inputs, np.eye(3)], [[2]])
    assert (own["tokens"], own["age"].tolist()) == ([[3, 3, 3]], [30])
    assert targets.tolist() == [[0, 0, 1]]


def test_split_of_a_hugging_face_set():
    whole = pytest.importorskip("datasets").Dataset.from_dict({"x": [[1], [2, 2]], "y": [0, 1]})
    assert split(whole, natural(whole["y"]))[1].to_dict() == {"x": [[2, 2]], "y": [1]}
    assert split((whole["x"], whole["y"]), [[1]]) == [([[2, 2]], [1])]
