import math
import zlib

import numpy as np
import pytest

from fewsync.algorithms.subset_code import SubsetCode

SIZES = [(1, 1), (7, 3), (100, 4), (4096, 1), (4096, 32), (4096, 128), (4096, 1000), (4096, 4096)]


def subsets(n, k, random):
    """The extremes, some that are full, and some that lack places."""
    yield from (np.arange(k), np.arange(n - k, n), np.arange(k) * (n // k), np.full(k, n))
    for size in [k] * 100 + random.integers(k + 1, size=100).tolist():
        places = np.sort(random.choice(random.integers(k, n + 1), size, replace=False))
        yield np.pad(places, (0, k - size), constant_values=n)


@pytest.mark.parametrize(("n", "k"), SIZES)
def test_every_subset_comes_back_with_its_row(n, k):
    code, random = SubsetCode(n, k), np.random.default_rng(0)
    places = np.stack(list(subsets(n, k, random)))
    for rows in (random.integers(256, size=(len(places), 6)), np.full((len(places), 4), 255)):
        coded = code.append(rows.astype(np.uint8), places)
        assert coded.shape[1] == rows.shape[1] + code.nbytes
        for found, expected in zip(code.split(coded), (rows, places), strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("k", [32, 64, 128, 256])
def test_places_cost_little_more_than_their_entropy(k):
    assert 1 < SubsetCode(4096, k).nbytes * 8 / math.log2(math.comb(4096, k)) < 1.04


@pytest.mark.parametrize(("n", "k"), SIZES)
def test_damaged_bytes_decode_to_places_in_range(n, k):
    code = SubsetCode(n, k)
    rows = np.random.default_rng(0).integers(256, size=(50, 4 + code.nbytes), dtype=np.uint8)
    rows[0], rows[1] = 0, 255
    places = code.split(rows)[1]
    assert 0 <= places.min() <= places.max() <= n


@pytest.mark.parametrize(
    ("n", "k", "checksum"),
    [(7, 3, 3190337716), (4096, 1, 1129273733), (4096, 88, 1101371822), (4096, 4096, 2552341754)],
)
def test_the_bytes_stay_as_earlier_releases_expect_them(n, k, checksum):
    scrambled = np.arange(1, 41)[:, None] * np.arange(1, n + 1) ** 3 % 8191
    places = np.sort(scrambled.argsort(kind="stable")[:, :k])
    places[::5, k // 2 :] = n
    rows = (np.arange(200).reshape(40, 5) * 37 % 256).astype(np.uint8)
    assert zlib.crc32(SubsetCode(n, k).append(rows, places).tobytes()) == checksum
