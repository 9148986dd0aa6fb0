"""Facts that tie the algorithms to one another, to torch and to closed forms."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync import rules
from tests.support import ENGINES, flat, trajectory, vectors_problem

FULL = {"batch_size": None, "loss": F.mse_loss, "local_steps": 3, "rounds": 6}


def path(algorithm, problem=None, **options):
    return trajectory(*(problem or vectors_problem()), algorithm, **FULL | options)


def torch_steps(model, data, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(data[0]), data[1]).backward()
        optimizer.step()
    return flat(model)


def test_fedavg_with_one_step_is_sgd_on_the_pooled_data():
    model, clients = vectors_problem()
    found = path(fewsync.FedAvg(lr=0.05), local_steps=1)[-1]
    pooled = [torch.cat(part) for part in zip(*clients, strict=True)]
    expected = torch_steps(model, pooled, torch.optim.SGD(model.parameters(), lr=0.05), 6)
    torch.testing.assert_close(found, expected)


def test_local_adam_alone_is_torch_adam():
    model, clients = vectors_problem()
    algorithm = fewsync.LocalAdam(lr=0.02, bias_correction=True, lam=1e-14)
    found = path(algorithm, (model, clients[:1]))[-1]
    adam = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-14)
    torch.testing.assert_close(found, torch_steps(model, clients[0], adam, 18), rtol=0, atol=1e-10)


def test_corrected_fedadam_is_torch_adam_fed_minus_the_change():
    model, clients = vectors_problem()
    found = path(fewsync.FedAdam(lr=0.05, bias_correction=True))[-1]
    adam = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.9, 0.99), eps=1e-3)
    for _ in range(6):
        mean = fewsync.simulate(model, clients, fewsync.FedAvg(lr=0.05), **FULL | {"rounds": 1})
        for p, averaged in zip(model.parameters(), mean.model.parameters(), strict=True):
            p.grad = (p - averaged).detach()
        adam.step()
    torch.testing.assert_close(found, flat(model), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (fewsync.DESLOC(u_every=1, v_every=1), fewsync.LocalAdam()),
        (fewsync.LocalAdam(lr=0.05, beta2=1, lam=1), fewsync.LocalSGDM(lr=0.05)),
        (fewsync.FedProx(mu=0), fewsync.FedAvg()),
        (fewsync.FedBuff(), fewsync.FedAvg()),
        (fewsync.Composed(server=rules.Adamom()), fewsync.FedAdamom()),
        (fewsync.Composed(worker=rules.SGDM(), state="average"), fewsync.LocalSGDM()),
    ],
)
def test_special_cases_coincide(one, other):
    torch.testing.assert_close(path(one), path(other), rtol=0, atol=1e-13)


def test_fedadamom_on_one_parameter_is_fedavg():
    problem = nn.Linear(1, 1, bias=False).double(), [(x[:, :1], y) for x, y in vectors_problem()[1]]
    torch.testing.assert_close(path(fewsync.FedAdamom(), problem), path(fewsync.FedAvg(), problem))


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("scaffold", 0, 1e-12), ("minibatch-sgd", 0, 1e-12), ("fedavg", 0.055, 0.065)],
)
def test_distance_from_the_true_optimum(name, low, high):
    _, clients = vectors_problem()
    rows = torch.cat([F.pad(x, (0, 1), value=1) / len(x) ** 0.5 for x, _ in clients])
    optimum = torch.linalg.lstsq(rows, torch.cat([y / len(y) ** 0.5 for _, y in clients])).solution
    steps = 1 if name == "minibatch-sgd" else 3  # Its full-batch gradients are all the same.
    rounds = 1500 if name == "minibatch-sgd" else 400
    algorithm = fewsync.algorithm(name, lr=0.05)
    found = path(algorithm, rounds=rounds, local_steps=steps, weighting="uniform")[-1]
    assert low <= (found - optimum[:, 0]).abs().max() < high


def test_scaffold_keeps_c_the_weighted_mean_of_the_clients_under_sampling(tmp_path):
    from safetensors.torch import load_file

    path(fewsync.SCAFFOLD(lr=0.05), clients_per_round=2, checkpoint=tmp_path)
    saved = load_file(tmp_path / "checkpoint.safetensors")
    weights = torch.tensor([4, 6, 9]).double()[saved["owners/memory/c"]] / 19
    torch.testing.assert_close(saved["server/c"], weights @ saved["clients/memory/c"])


def test_scaffold_survives_a_round_at_rate_zero():
    found = path(fewsync.SCAFFOLD(lr=0.05), lr_schedule=lambda round: float(round != 2), rounds=3)
    assert torch.equal(found[0], found[1])
    torch.testing.assert_close(found[2], path(fewsync.SCAFFOLD(lr=0.05))[1])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("state", ["reset", "keep"])
def test_worker_momentum_is_fresh_or_follows_the_client(state, engine):
    model, clients = vectors_problem()
    cohorts = [[0, 1], [1, 2], [0, 2], [2], [0, 1]]
    algorithm = fewsync.Composed(worker=rules.HeavyBall(), state=state, lr=0.02)
    options = {"sampler": lambda round, _: cohorts[round - 1], "weighting": "uniform", "rounds": 5}
    found = path(algorithm, engine=engine, **options)[-1]

    x, copies = flat(model), [copy.deepcopy(model) for _ in clients]
    optimizers = [torch.optim.SGD(own.parameters(), lr=0.02, momentum=0.9) for own in copies]
    for cohort in cohorts:
        ends = []
        for i in cohort:
            nn.utils.vector_to_parameters(x.clone(), copies[i].parameters())
            if state == "reset":
                optimizers[i].state.clear()
            ends.append(torch_steps(copies[i], clients[i], optimizers[i], 3))
        x = torch.stack(ends).mean(0)
    torch.testing.assert_close(found, x)


@dataclass(frozen=True, kw_only=True)
class AssignedMomentum(rules.Rule):
    """Written as a newcomer would: it assigns to its state, and does nothing in place."""

    def init(self, x):
        return {"m": torch.zeros_like(x)}

    def update(self, g, state):
        state["m"] = 0.9 * state["m"] + g
        return state["m"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("state", ["keep", "average"])
def test_a_users_rule_works_on_workers_and_server(state, engine):
    def run(rule):
        algorithm = fewsync.Composed(worker=rule, server=rule, state=state, lr=0.01)
        return path(algorithm, engine=engine, local_steps=None, batch_size=2)

    torch.testing.assert_close(run(AssignedMomentum()), run(rules.HeavyBall()))


def test_a_rule_that_would_mix_a_stack_is_never_given_one():
    class Normalised(rules.Rule):
        def update(self, g, state):
            return g / g.norm()

    algorithm = fewsync.Composed(worker=Normalised())
    torch.testing.assert_close(path(algorithm), path(algorithm, engine="loop"))
    with pytest.raises(fewsync.InputError, match="count axes from the end"):
        path(algorithm, engine="batched")
