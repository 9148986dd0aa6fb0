"""An algorithm gives the numbers of a plain loop, whoever drives it."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import fewsync
from tests.contracts import reference
from tests.contracts.drivers import Federation, needs, study
from tests.contracts.reference import assert_same
from tests.support import make_mlp


@dataclass(frozen=True, kw_only=True)
class SoftSign(fewsync.rules.Rule):
    def init(self, x):
        return {"m": torch.zeros_like(x)}

    def update(self, g, state):
        state["m"] = 0.5 * state["m"] + g
        return state["m"] / (state["m"].abs() + 0.1)


BUILT_IN = [
    value
    for value in (getattr(fewsync, name) for name in fewsync.__all__)
    if isinstance(value, type) and issubclass(value, fewsync.Algorithm)
    if value not in (fewsync.Algorithm, fewsync.LocalSteps, fewsync.Composed, fewsync.MOON)
]
ALGORITHMS = [
    *(cls(clip_norm=0.5, weight_decay=0.01) for cls in BUILT_IN),
    fewsync.LocalAdam(clip_value=0.01, bias_correction=True),
    fewsync.Composed(worker=SoftSign(), server=SoftSign(), state="keep", server_lr=0.01),
]
ON_THE_SERVER = [
    *(algorithm for algorithm in (cls() for cls in BUILT_IN) if algorithm.only_descends),
    fewsync.Composed(server=SoftSign(), server_lr=0.01),
]
STATELESS = [
    algorithm
    for algorithm in ALGORITHMS
    if not algorithm.needs_layout
    if not algorithm.init_memory(torch.zeros(1)) and not isinstance(algorithm, fewsync.FAFED)
]


def tells_clients_apart(algorithm):
    """A study cannot run such an algorithm, so `test_clients.py` has its contracts."""
    return isinstance(algorithm, fewsync.QFedAvg | fewsync.FedVARP)


def over(algorithms):
    assert len(algorithms) > 5
    return pytest.mark.parametrize("algorithm", algorithms, ids=lambda one: type(one).__name__)


def normalised_mlp():
    # A bias before BatchNorm has a gradient of rounding noise, which Adam would magnify.
    return make_mlp(nn.Tanh(), nn.BatchNorm1d(8))


def test_fedavg_is_torchs_sgd_and_a_mean(train):
    job = Federation()
    assert_same(train(job), reference.fedavg(job))


@needs("own step", "memory", "module", "lr_decay")
@over(ALGORITHMS)
def test_every_algorithm_with_buffers_and_a_decaying_rate(algorithm, train):
    job = Federation(algorithm, normalised_mlp, rounds=7, steps=2, lr_decay=0.9)
    assert_same(train(job), reference.any_algorithm(job))


# The next two are for the drivers that cannot take the test above.
@over([algorithm for algorithm in STATELESS if not tells_clients_apart(algorithm)])
def test_a_study_of_algorithms_whose_clients_remember_nothing(algorithm, request):
    job = Federation(algorithm, steps=2)
    assert_same(study(job, request), reference.any_algorithm(job))


@needs("foreign step")
@over([algorithm for algorithm in ON_THE_SERVER if not tells_clients_apart(algorithm)])
def test_algorithms_whose_clients_take_plain_sgd_steps(algorithm, train):
    job = Federation(algorithm, steps=2)
    assert_same(train(job), reference.any_algorithm(job))


@needs("weighting", "module", "lr_decay")
def test_weights_and_buffers_count_by_examples(train):
    job = Federation(make_model=normalised_mlp, weighting="examples", lr_decay=0.9)
    assert_same(train(job), reference.fedavg(job))


@needs("weighting", "own step", "memory")
@pytest.mark.parametrize("name", ["local-adam", "scaffold", "fafed", "minibatch-sgd"])
def test_every_part_of_an_upload_counts_by_examples(name, train):
    job = Federation(fewsync.algorithm(name), weighting="examples")
    assert_same(train(job), reference.any_algorithm(job))
