import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsync import InputError
from fewsync.studies import convex_bound, strongly_convex_bound, weakly_convex_bound

# Powers of two, so that each term could be worked out by hand.
SHARED = {"M": 4, "K": 8, "R": 32, "L": 16, "sigma": 8}


def powers(terms):
    return pytest.approx({name: 2.0**power for name, power in terms.items()})


def test_strongly_convex_terms():
    bound = strongly_convex_bound(**SHARED, mu=0.25)
    fast, slow = -4 / math.log(2), -0.5 / math.log(2)
    assert bound.local == powers({"optimization": fast, "noise": -2, "drift": 1, "clipping": 0.5})
    assert bound.minibatch == powers({"optimization": slow, "noise": -2})


def test_convex_terms():
    bound = convex_bound(**SHARED, D=4)
    assert bound.local == powers(
        {"optimization": 0, "noise": 0, "drift": 5 / 3, "clipping": 16 / 11}
    )
    assert bound.minibatch == powers({"optimization": 3, "noise": 0})


def test_weakly_convex_terms():
    bound = weakly_convex_bound(**SHARED, tau=0.5, delta=4)
    assert bound.local == powers(
        {"nonconvexity": -4, "optimization": -2, "noise": 1, "drift": 5 / 3, "clipping": 1.2}
    )
    assert bound.minibatch == powers({"optimization": 1, "noise": 1})


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    counts=st.tuples(*[st.integers(1, 10**12)] * 3),
    size=st.floats(1e-30, 1e30),
    sigma=st.floats(0, 1e30),
    alpha=st.floats(4, 1e6),
)
def test_more_of_anything_never_hurts(counts, size, sigma, alpha):
    budget = dict(zip("MKR", counts, strict=True))
    for bound, constants in (
        (strongly_convex_bound, {"mu": size}),
        (convex_bound, {"D": size}),
        (weakly_convex_bound, {"tau": size, "delta": size}),
    ):
        constants |= {"L": 1e30, "sigma": sigma, "alpha": alpha}
        before = bound(**budget, **constants).local
        for name, count in budget.items():
            after = bound(**budget | {name: 2 * count}, **constants).local
            assert all(0 <= after[term] <= before[term] < math.inf for term in before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mu": 17}, "cannot exceed L"),
        ({"mu": 0}, "mu must be"),
        ({"K": 2.5}, "K must be a whole number"),
        ({"sigma": math.nan}, "sigma must be"),
        ({"alpha": 2}, "alpha must be at least 4"),
    ],
)
def test_impossible_constants_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        strongly_convex_bound(**SHARED | {"mu": 1} | change)
