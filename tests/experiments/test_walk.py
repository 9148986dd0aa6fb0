"""The search from the defaults, on losses whose best settings are known."""

import math
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fewsync
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.experiments.comparison.plan import default_space
from fewsync.experiments.comparison.search import Walk


def search(algorithm, loss, budget):
    walk = Walk(default_space(algorithm, ()), algorithm)
    points = walk.opening()
    while len(points) < budget and (more := walk.next(points, list(map(loss, points)))):
        points += more
    winner = min(points[:budget], key=loss)
    return points[:budget], winner, walk.edges(winner, points[:budget])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(-3.5, 1), st.floats(-1, 1))
def test_a_minimum_outside_the_ranges_is_found(lr, server_lr):
    def loss(point):
        return math.dist(map(math.log10, point.values()), (lr, server_lr)) ** 2

    points, winner, edges = search(fewsync.FedAvg(), loss, 15)
    assert len({tuple(point.values()) for point in points}) == 15
    assert loss(winner) < 2 * 0.26**2  # within half a step of each
    assert edges == []


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_starts_at_its_defaults_and_tunes_its_own_setting(name):
    algorithm = fewsync.algorithm(name)
    points, winner, _ = search(algorithm, lambda point: 0, 9)
    assert len(points) == 9
    assert fewsync.algorithm(name, **winner) == algorithm
    varied = {key for key in winner if len({point[key] for point in points}) > 1}
    assert varied == winner.keys()
    assert varied > {"lr"} or name.startswith("minibatch")


def test_a_legal_limit_is_no_edge_and_a_spent_budget_is():
    _, winner, edges = search(fewsync.FedCM(), lambda p: abs(p["lr"] - 0.1) - p["alpha"], 9)
    assert (winner, edges) == ({"lr": 0.1, "alpha": 1}, [])
    _, winner, edges = search(fewsync.FedCM(), lambda p: p["lr"], 5)
    assert (winner["lr"], edges) == (0.0032, ["lr"])


def test_where_everything_diverges_the_rate_goes_down():
    _, winner, _ = search(fewsync.FedAvg(), lambda p: 0 if p["lr"] < 0.005 else math.inf, 5)
    assert winner["lr"] == 0.0032


def test_a_default_that_is_off_the_scale_is_a_trial_too():
    @dataclass(frozen=True, kw_only=True)
    class Mine(fewsync.FedAvg):
        def search_space(self):
            return {"clip_norm": (0.1, 10), "weight_decay": (1e-5, 1e-3), "server_lr": (0, 2)}

    def loss(p):
        return (
            abs((p["clip_norm"] or 9) - 3.2) + abs(p["server_lr"] - 2.5) - (p["weight_decay"] > 0)
        )

    points, winner, _ = search(Mine(), loss, 15)
    assert points[0] == {"clip_norm": None, "weight_decay": 0, "server_lr": 1}
    assert winner == {"clip_norm": 3.2, "weight_decay": 1e-4, "server_lr": 2.5}
