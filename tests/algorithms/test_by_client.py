"""q-FedAvg, FedVARP and power-of-choice, against loops written from their formulas alone."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fewsync
from fewsync.algorithms import Round, Upload
from fewsync.core.seeding import Purpose, generator
from fewsync.experiments.parts import assembled
from fewsync.rounds.server import Server
from tests.support import ENGINES, flat, make_clients, make_mlp

SIZES = [5, 0, 11, 8, 3]
CLIENTS = make_clients(SIZES)
COHORTS = [[0, 2], [2, 3, 4], [0, 3], [4]]
LR, BATCH = 0.2, 4
HEAD = slice(40, None)


def loss_at(w, inputs, targets):
    hidden = torch.tanh(inputs @ w[:32].view(8, 4).T + w[32:40])
    return F.cross_entropy(hidden @ w[40:64].view(3, 8).T + w[64:], targets)


def trained(y, client):
    """The client's model after an epoch, and the mean loss of its steps."""
    total = 0
    for batch in zip(*(part.split(BATCH) for part in CLIENTS[client]), strict=True):
        g, loss = torch.func.grad_and_value(loss_at)(y, *batch)
        y, total = y - LR * g, total + loss.item() * len(batch[1])
    return y, total / SIZES[client]


def simulated(algorithm, **options):
    loaders = [
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data), BATCH)
        for data in CLIENTS
    ]
    options = {"rounds": 4, "sampler": lambda number, _: COHORTS[number - 1]} | options
    return fewsync.simulate(make_mlp(), loaders, algorithm, **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)


def plain_qfedavg(q, personal=slice(0, 0)):
    x, heads = flat(make_mlp()), {}
    for cohort in COHORTS:
        top = bottom = 0
        for i in cohort:
            start = x.clone()
            start[personal] = heads.get(i, x[personal])
            y, loss = trained(start, i)[0], loss_at(start, *CLIENTS[i])
            d, heads[i] = (start - y) / LR, y[personal]
            d[personal] = 0
            top, bottom = top + loss**q * d, bottom + q * loss ** (q - 1) * (d @ d) + loss**q / LR
        x = x - top / bottom
    return x


def plain_fedvarp(weights, factors=(1,) * 5):
    x = flat(make_mlp())
    table, weights = x.new_zeros(5, len(x)), x.new_tensor(weights)
    for cohort in COHORTS:
        changes = torch.stack([trained(x, i)[0] - x for i in cohort])
        p = (weights * x.new_tensor(factors))[cohort]
        x = x + 0.8 * (weights @ table / weights.sum() + p @ (changes - table[cohort]) / p.sum())
        table[cohort] = changes
    return x


@pytest.mark.parametrize("engine", ENGINES)
def test_qfedavg_follows_its_formula_whatever_the_clients_sizes(engine):
    found = simulated(fewsync.algorithm("qfedavg", lr=LR, q=2.5), engine=engine)
    assert_close(flat(found.model), plain_qfedavg(2.5))


@pytest.mark.parametrize("engine", ["loop", "batched", "compiled"])
def test_the_full_loss_is_that_of_a_clients_own_personal_tensors(engine):
    found = simulated(fewsync.QFedAvg(lr=LR), personal="2.*", engine=engine)
    assert_close(flat(found.model)[:40], plain_qfedavg(1, HEAD)[:40])


def test_qfedavg_survives_a_loss_or_a_rate_of_zero_but_no_negative_loss():
    for algorithm, scale in ((fewsync.QFedAvg(q=0.5), 0), (fewsync.QFedAvg(lr=0), 1)):
        result = simulated(algorithm, loss=lambda *pair, s=scale: s * F.cross_entropy(*pair))
        assert [record["participants"] for record in result.history] == list(map(len, COHORTS))
        assert_close(flat(result.model), flat(make_mlp()))
    with pytest.raises(fewsync.DivergedError):
        simulated(fewsync.QFedAvg(), loss=lambda *pair: -F.cross_entropy(*pair))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("weighting", ["uniform", "examples"])
def test_fedvarp_follows_its_formula(weighting, engine):
    algorithm = fewsync.algorithm("fedvarp", lr=LR, server_lr=0.8)
    found = simulated(algorithm, weighting=weighting, engine=engine)
    weights = SIZES if weighting == "examples" else [size > 0 for size in SIZES]
    assert_close(flat(found.model), plain_fedvarp(weights))


def test_a_samplers_factors_weigh_on_fedvarps_cohort_only():
    factors = [2, 1, 0.5, 3, 1]
    found = simulated(
        fewsync.FedVARP(lr=LR, server_lr=0.8),
        sampler=lambda number, _: {i: factors[i] for i in COHORTS[number - 1]},
    )
    assert_close(flat(found.model), plain_fedvarp(SIZES, factors))


def test_a_step_copies_only_what_it_reads_and_leaves_the_old_state_whole():
    def step(server, client, value):
        upload = Upload(client, 1, {"delta": torch.full((3,), value)})
        return server.step({}, Round(1, 0.1), [upload])

    first = step(Server.start(fewsync.FedVARP(), Round(1, 0.1).layout, torch.zeros(3), {}), 0, 1.0)
    assert step(first, 1, 2.0).state["change/0"] is first.state["change/0"]
    assert step(first, 0, math.inf) is None
    assert first.state["sum"].tolist() == first.state["change/0"].tolist() == [1, 1, 1]


class Adapts(fewsync.FedAvg):
    asks_for = ("client", "examples", "full_loss")

    def step(self, worker, gradient):
        g = gradient(worker.y) * gradient.loss / worker.full_loss
        worker.y -= (worker.client + 1) / worker.examples * worker.round.lr * g

    def finish(self, worker):
        return {"delta": (worker.y - worker.x) * worker.full_loss}


@pytest.mark.parametrize("engine", ["batched", "compiled"])
def test_facts_follow_clients_of_unequal_length_through_a_compressed_round(engine):
    model = make_mlp(torch.nn.Dropout(0.2), width=40)
    job = {"rounds": 3, "batch_size": 4, "compression": "bf16", "workers": 2}
    found, expected = (
        flat(fewsync.simulate(model, CLIENTS, Adapts(), engine=name, **job).model)
        for name in (engine, "loop")
    )
    assert_close(found, expected)


def test_an_asynchronous_run_knows_its_clients():
    class Checks(fewsync.FedBuff):
        asks_for = ("client", "examples")

        def finish(self, worker):
            return super().finish(worker) | {"client": worker.client, "size": worker.examples}

        def apply_uploads(self, x, state, uploads, round):
            for upload in uploads:
                sent = upload.tensors["client"].item(), upload.tensors["size"].item()
                seen.add((upload.client, upload.weight, *sent, round.clients))

    seen = set()
    simulated(Checks(concurrency=4), sampler=None, clients_per_round=2, rounds=8)
    assert seen == {(i, size, i, size, 4) for i, size in enumerate(SIZES) if size}


def test_ranks_share_a_simulation(two_ranks):
    def work(rank):
        sampled = {"sampler": fewsync.PowerOfChoice(), "clients_per_round": 2}
        return [
            flat(simulated(algorithm, distributed=distributed, **sampled).model)
            for algorithm in (fewsync.QFedAvg(), fewsync.FedVARP())
            for distributed in (True, False)
        ]

    for models in two_ranks(work):
        assert_close(models[::2], models[1::2])


class AsksForTheClient(fewsync.FedAvg):
    asks_for = ("client",)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (fewsync.FedVARP(), {"privacy": fewsync.Privacy(1, 1)}, "FedVARP needs each.*privacy"),
        (fewsync.FedVARP(), {"aggregator": fewsync.robust.Median()}, "FedVARP.*aggregator"),
        (AsksForTheClient(), {"privacy": fewsync.Privacy(1, 1)}, "worker.client, which privacy"),
        (fewsync.FedAvg(), {"sampler": fewsync.PowerOfChoice()}, "needs clients_per_round"),
        (
            fewsync.FedAvg(),
            {"sampler": fewsync.PowerOfChoice(candidates=2), "clients_per_round": 3},
            "3 clients a round from 2 candidates",
        ),
        (fewsync.FedAvg(), {"sampler": lambda *_: [0, 2], "clients_per_round": 1}, "picked 2"),
    ],
)
def test_what_has_no_meaning_is_refused(algorithm, options, message):
    with pytest.raises(fewsync.InputError, match=message):
        simulated(algorithm, **{"sampler": None} | options)


def test_a_fact_must_be_asked_for_by_its_name():
    class Forgets(fewsync.FedAvg):
        def finish(self, worker):
            return {"delta": worker.y * worker.examples}

    with pytest.raises(fewsync.InputError, match=r'asks_for = \("examples",\)'):
        simulated(Forgets())
    with pytest.raises(fewsync.InputError, match="must be a tuple of names"):
        type("Misspells", (fewsync.FedAvg,), {"asks_for": ("size",)})()


def test_power_of_choice_follows_a_plain_loop_and_resumes_exactly(tmp_path):
    x, losses, cohorts = flat(make_mlp()), [math.inf] * 5, []
    for number in range(1, 9):
        rng = generator(0, Purpose.COHORT, number)
        drawn = rng.permutation(rng.choice(5, 3, replace=False, p=np.divide(SIZES, sum(SIZES))))
        cohorts.append(sorted(sorted(drawn, key=lambda i: -losses[i])[:2]))
        ends = [trained(x, i) for i in cohorts[-1]]
        for i, (_, loss) in zip(cohorts[-1], ends, strict=True):
            losses[i] = loss
        x = (ends[0][0] + ends[1][0]) / 2

    def run(rounds, candidates=3, **options):
        options |= {"clients_per_round": 2, "weighting": "uniform", "diagnostics": True}
        sampler = fewsync.PowerOfChoice(candidates=candidates)
        return simulated(fewsync.FedAvg(lr=LR), rounds=rounds, sampler=sampler, **options)

    whole = run(8)
    assert [record["cohort"] for record in whole.history] == cohorts
    assert_close(flat(whole.model), x)
    run(3, checkpoint=tmp_path)
    assert flat(run(8, checkpoint=tmp_path, resume=True).model).equal(flat(whole.model))
    with pytest.raises(fewsync.InputError, match=r"sampler\.candidates changed"):
        run(9, candidates=4, checkpoint=tmp_path, resume=True)


def test_a_sampler_keeps_the_default_of_its_own_third_argument():
    result = simulated(fewsync.FedAvg(), sampler=lambda round, rng, cohort=(0, 2, 3): cohort)
    assert result.history[-1]["participants"] == 3


def test_the_commands_keys_build_a_sampler():
    keys = {"sampler": "power-of-choice", "sampler_candidates": 7}
    assert assembled(keys)["sampler"] == fewsync.PowerOfChoice(candidates=7)
    with pytest.raises(fewsync.InputError, match="uniform, which has no sampler_candidates"):
        assembled({"sampler_candidates": 7})
