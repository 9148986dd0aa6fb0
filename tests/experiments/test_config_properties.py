"""What is stored reads back as it was, and every method gets the same budget."""

import tomllib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.experiments.comparison.configured import plan_text
from fewsync.experiments.comparison.reading import read_plan
from fewsync.experiments.comparison.search import Span, grid, random_points
from fewsync.experiments.resolving import algorithm_of, parse_assignments, resolve
from fewsync.experiments.runner import config_text

quick = settings(max_examples=40, derandomize=True, deadline=None)
names = st.sampled_from(sorted(ALGORITHMS))
shared = {
    "target": st.text(),
    "ignore": st.lists(st.text(), max_size=3),
    "lr": st.floats(0, 10),
    "clip_norm": st.floats(1e-9, 1e9),
    "batch_size": st.just("full") | st.integers(1, 10**6),
    "local_steps": st.integers(1, 100),
    "augment": st.booleans(),
    "compression": st.sampled_from(["bf16", "int8"]),
}


@quick
@given(st.fixed_dictionaries({"algorithm": names}, optional=shared | {"label": st.text()}))
def test_a_config_survives_its_file(values):
    config = resolve(values)
    again = resolve(tomllib.loads(config_text(config)))
    assert algorithm_of(again) == algorithm_of(config)
    assert replace(again, hyperparameters={}) == replace(config, hyperparameters={})


@quick
@given(st.floats(allow_nan=False) | st.integers())
def test_a_typed_number_is_that_number(number):
    assert parse_assignments([f"lr = {number}"]) == {"lr": number}


def test_a_list_may_be_typed_loosely():
    typed = parse_assignments(["lr=[.1, 1e-2]", "delays=[mild,large]"])
    assert typed == {"lr": [0.1, 0.01], "delays": ["mild", "large"]}


@quick
@given(
    st.fixed_dictionaries(
        {
            "algorithms": st.lists(names, min_size=1, max_size=4),
            "trials": st.integers(1, 16),
            "search": st.sampled_from(["grid", "random"]),
        },
        optional={key: values for key, values in shared.items() if key != "lr"},
    )
)
def test_a_plan_survives_its_file(values):
    plan = read_plan(values)
    assert plan.tuning.trials == values["trials"]
    assert read_plan(tomllib.loads(plan_text(plan))) == plan


def test_two_ranges_make_a_grid_of_five_by_three():
    points = grid({"lr": Span(0.01, 1), "server_lr": Span(0.0032, 0.032)}, 15)
    assert sorted({point["lr"] for point in points}) == [0.01, 0.032, 0.1, 0.32, 1]
    assert sorted({point["server_lr"] for point in points}) == [0.0032, 0.01, 0.032]


def test_lists_and_ranges_share_a_grid():
    points = grid({"a": ["x", "y"], "b": Span(0, 1), "c": Span(0.9, 0.999)}, 12)
    assert {tuple(point.values()) for point in points} == {
        (a, b, c) for a in "xy" for b in (0, 0.5, 1) for c in (0.9, 0.999)
    }


@pytest.mark.parametrize("seed", range(3))
def test_a_random_search_covers_every_decade(seed):
    rates = sorted(point["lr"] for point in random_points({"lr": Span(1e-4, 1)}, 4, seed))
    assert all(10.0**power <= rate <= 10.0 ** (power + 1) for power, rate in enumerate(rates, -4))
