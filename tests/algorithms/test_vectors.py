"""Six rounds of every algorithm against reference values, on every engine."""

import pytest
import torch
import torch.nn.functional as F

import fewsync
from fewsync.algorithms import Round
from fewsync.algorithms.catalogue import ALGORITHMS
from tests.algorithms.test_baselines import SETTINGS as WITH_PLAIN_LOOPS
from tests.algorithms.test_muon import WITH_PLAIN_LOOPS as WITH_TORCHS_OPTIMIZERS
from tests.support import ENGINES, VECTORS, double, trajectory, vectors_problem


@pytest.mark.parametrize("engine", [*ENGINES, "auto"])
@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["algorithm"])
def test_rounds_match_the_reference(case, engine):
    found = trajectory(
        *vectors_problem(),
        fewsync.algorithm(case["algorithm"], **case["hyperparameters"]),
        rounds=VECTORS["rounds"],
        local_steps=VECTORS["local_steps"],
        batch_size=None,
        loss=F.mse_loss,
        engine=engine,
        **case["run"],
    )
    torch.testing.assert_close(found, double(case["after_each_round"]), rtol=0, atol=1e-9)


@pytest.mark.parametrize("case", VECTORS["stale_cases"]["cases"], ids=lambda c: c["algorithm"])
def test_stale_server_steps_match_the_reference(case):
    algorithm = fewsync.algorithm(case["algorithm"], **case["hyperparameters"])
    x = double(VECTORS["start"])
    state = algorithm.init_server(x)
    buffers = VECTORS["stale_cases"]["buffers"]
    for number, (buffer, expected) in enumerate(zip(buffers, case["after_each_step"], strict=True)):
        deltas = []
        for update, staleness in zip(buffer["updates"], buffer["staleness"], strict=True):
            worker = algorithm.start(x.clone(), x, {}, {}, Round(1, 0.1, staleness=staleness))
            worker.y += double(update)
            deltas.append(algorithm.finish(worker)["delta"])
        round = Round(number + 1, 0.1, staleness=max(buffer["staleness"]))
        algorithm.apply(x, state, {"delta": torch.stack(deltas).mean(0)}, round)
        torch.testing.assert_close(x, double(expected), rtol=0, atol=1e-9)


def test_every_algorithm_has_reference_values():
    cases = VECTORS["cases"] + VECTORS["stale_cases"]["cases"]
    covered = {ALGORITHMS[case["algorithm"]] for case in cases}
    # It needs a model of several chunks, and so has a plain loop among the contracts.
    covered |= {ALGORITHMS[name] for name in WITH_PLAIN_LOOPS}
    covered |= {fewsync.QFedAvg, fewsync.FedVARP}  # Their plain loops are in test_by_client.py.
    covered |= {ALGORITHMS[name] for name in WITH_TORCHS_OPTIMIZERS}
    assert covered | {fewsync.SparseLoCo} == set(ALGORITHMS.values())
