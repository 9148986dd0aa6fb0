from fractions import Fraction

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy.stats import chisquare

from fewsync import FewsyncError
from fewsync.deployment.secure_sum import Masks, from_fixed, to_fixed, unmasked


def agreed(keys):
    sites = [Masks(key) for key in keys]
    for own, site in enumerate(sites):
        site.agree([each.public_key for each in sites], [each.salt for each in sites], own)
    return sites


def new_keys(count):
    return [X25519PrivateKey.generate() for _ in range(count)]


@pytest.mark.parametrize("seed", range(8))
def test_the_sum_is_that_of_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    count, bound, size = rng.integers(3, 12), 10 ** rng.uniform(-12, 9), rng.integers(4, 40_000)
    values = rng.uniform(-bound, bound, (count, size))
    values[:, :2] = bound, -bound  # The largest sums that there can be must not wrap around.
    sites = zip(agreed(new_keys(count)), values, strict=True)
    total = unmasked([site.masked([to_fixed(own, bound, count)]) for site, own in sites])
    found = from_fixed(total, bound, count)
    for at in (0, 1, 2, size - 1):
        exact = float(sum(map(Fraction, values[:, at])))
        assert found[at] == pytest.approx(exact, rel=1e-15, abs=bound * 1e-16)
    np.testing.assert_allclose(found, values.sum(0), rtol=0, atol=bound * 1e-14)


@pytest.mark.parametrize("value", [1.001, -1.001, np.nan, np.inf])
def test_a_value_that_could_wrap_around_is_an_error(value):
    with pytest.raises(OverflowError):
        to_fixed(np.array([0, value]), 1.0, 3)


def test_no_mask_is_used_twice_even_with_the_same_keys():
    keys, zeros = new_keys(3), np.zeros(40_000, np.int64)
    restarts = [agreed(keys) for _ in range(3)]
    masks = [site.masked([zeros]) for sites in restarts for site in sites for _ in range(2)]
    # A server that sends the same list of keys again does not get the same masks again.
    first, sites = restarts[0][0], restarts[0]
    first.agree([each.public_key for each in sites], [each.salt for each in sites], 0)
    words = np.concatenate([*masks, first.masked([zeros])])
    assert len(np.unique(words)) == len(words)
    assert chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-9


def test_a_sum_without_one_site_is_refused():
    messages = [site.masked([np.ones(5, np.int64)]) for site in agreed(new_keys(4))]
    assert unmasked(messages).tolist() == [4] * 5
    with pytest.raises(FewsyncError, match="do not cancel"):
        unmasked(messages[1:])


def test_a_site_masks_only_with_its_own_fresh_salt():
    keys = new_keys(3)
    old, restarted = agreed(keys), Masks(keys[0])
    with pytest.raises(FewsyncError, match="lacks this site's"):
        restarted.agree([each.public_key for each in old], [each.salt for each in old], 0)
    with pytest.raises(FewsyncError, match="before it sent"):
        restarted.masked([np.zeros(1, np.int64)])
