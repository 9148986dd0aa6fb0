"""Runs of a comparison share their clients, where that changes nothing."""

import pytest
import torch

from fewsync.experiments.comparison.configured import ConfigSource
from fewsync.experiments.problem import build_problem
from fewsync.experiments.resolving import resolve


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        ({"algorithm": "fedavg", "lr": 0.5}, True),
        ({"seed": 1}, False),
        ({"dirichlet_alpha": 1.0}, False),
        ({"validation_share": 0.1}, False),
        ({"algorithm": "ditto"}, False),  # It sets aside each client's test examples.
    ],
)
def test_a_run_gets_the_problem_that_it_would_have_alone(change, is_shared):
    source = ConfigSource(resolve())
    before = source.problem(resolve())
    after, alone = source.problem(resolve(change)), build_problem(resolve(change), source.splits)
    assert (after.clients is before.clients) == is_shared
    assert after.model is not before.model
    assert after.config == alone.config
    torch.testing.assert_close(after.clients, alone.clients, rtol=0, atol=0)
    torch.testing.assert_close(after.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)
