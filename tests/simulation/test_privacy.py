"""`privacy=`: the ε, the noise's size, the bound on one user, and what is refused."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn

import fewsync
from fewsync import Privacy, robust
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.rounds.accounting import Accountant, multiplier_for
from fewsync.rounds.privacy import poisson_sample, system_noise
from tests.support import (
    ENGINES,
    assert_same_model,
    flat,
    make_clients,
    make_mlp,
    plain_fedavg,
    trajectory,
)

pytest.importorskip("dp_accounting")

CLIENTS = make_clients([4, 9, 6, 12, 5, 7])
NO_NOISE = Privacy(clip=0.1, noise_multiplier=0)
REPEATABLE = Privacy(clip=0.1, noise_multiplier=1, repeatable=True)


def run(algorithm=None, model=None, clients=CLIENTS, **options):
    options = {"rounds": 1, "local_steps": 2, "batch_size": None, "privacy": NO_NOISE} | options
    return fewsync.simulate(model or make_mlp(), clients, algorithm or fewsync.FedAvg(), **options)


@pytest.mark.parametrize(
    ("rate", "multiplier", "rounds", "delta", "epsilon"),
    [
        (1, 5, 25, 1e-5, 4.3772),
        (0.1, 1, 100, 1e-5, 7.0466),
        (0.01, 1.1, 1000, 1e-5, 1.5154),
        (0.001, 0.7, 1500, 1e-6, 1.0654),
    ],
)
def test_epsilon_has_its_reference_values(rate, multiplier, rounds, delta, epsilon):
    accountant = Accountant(rate, multiplier, delta)
    assert -1e-4 < accountant.epsilon(rounds) - epsilon < 5e-4
    assert accountant.estimate(rounds) == pytest.approx(epsilon, rel=2e-4)


def test_without_sampling_the_history_follows_the_gaussians_closed_form():
    def exact(rounds):  # Balle and Wang, arXiv 1805.06530
        mu, cdf = math.sqrt(rounds) / 5, stats.norm.cdf
        return optimize.brentq(
            lambda e: cdf(mu / 2 - e / mu) - math.exp(e) * cdf(-mu / 2 - e / mu) - 1e-5, 0, 50
        )

    history = run(privacy=Privacy(noise_multiplier=5), rounds=25).history
    assert [r["epsilon"] for r in history] == pytest.approx(list(map(exact, range(1, 26))), 3e-4)
    assert run().history[0]["epsilon"] == math.inf


def test_a_target_is_met_at_the_last_round_and_cannot_be_passed(tmp_path):
    options = {"privacy": Privacy(epsilon=2), "clients_per_round": 2, "checkpoint": tmp_path}
    result = run(rounds=10, **options)
    spent = [record["epsilon"] for record in result.history]
    assert 1.99 < spent[-1] <= 2
    assert all(one < other for one, other in pairwise(spent))
    assert result.noise_multiplier == multiplier_for(2, 1 / 3, 10, 1e-5)
    with pytest.raises(fewsync.InputError, match="past its target of 2"):
        run(rounds=11, resume=True, **options)
    assert run(rounds=10, resume=True, **options).history == result.history


@pytest.mark.parametrize("engine", ENGINES)
def test_updates_are_clipped_and_count_equally_over_the_expected_cohort(engine):
    ends = torch.stack([flat(plain_fedavg(make_mlp(), [c], 1, 2, lr=0.1)) for c in CLIENTS])
    changes = ends - flat(make_mlp())
    bound = changes.norm(dim=1).median().item()
    clipped = changes / (changes.norm(dim=1, keepdim=True) / bound).clamp(min=1)
    options = {"clients_per_round": 3, "diagnostics": True, "engine": engine, "seed": 0}
    result = run(privacy=Privacy(bound, 0, repeatable=True), **options)
    cohort = result.history[0]["cohort"]
    assert (result.engine, len(cohort) != 3) == (engine, True)
    torch.testing.assert_close(flat(result.model) - flat(make_mlp()), clipped[cohort].sum(0) / 3)
    assert result.history[0]["drift"] == pytest.approx(changes[cohort].var(0, False).sum().item())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("compression", [None, "int8"])
@pytest.mark.parametrize("wildness", [1e3, 1e200, math.nan])
def test_one_user_moves_the_whole_sum_by_at_most_the_clip(wildness, compression, engine):
    class Showing(fewsync.LocalSGDM):
        def apply(self, x, state, mean, round):
            means.append(torch.cat(list(mean.values())))

    means, (inputs, labels) = [], make_clients([300])[0]
    model = nn.Sequential(nn.Linear(4, 80), nn.Linear(80, 3)).double()
    options = {"engine": engine, "compression": compression}
    options["privacy"] = Privacy(0.1, 1, repeatable=True)
    for user in ((inputs[:0], labels[:0]), (inputs * wildness, labels)):
        run(Showing(), model, [*CLIENTS, user], **options)
    moved = 7 * torch.dist(means[0], means[-1]).item()
    assert moved == pytest.approx(0.1 if wildness == 1e3 else 0, abs=1e-9)


@pytest.mark.parametrize("adaptive", [False, True])
def test_the_noise_has_its_size_and_is_new_in_every_round_even_an_empty_one(adaptive):
    model, clients = nn.Linear(4, 4000).double(), make_clients([2] * 40)
    options = {"clients_per_round": 16, "drop_rate": 0.999, "rounds": 2}
    privacy = Privacy(3, 1.2, adaptive=adaptive, repeatable=True)
    ends = trajectory(model, clients, fewsync.FedAvg(lr=0), privacy=privacy, **options)
    first, second = ends[0] - flat(model), ends[1] - ends[0]
    multiplier = (1.2**-2 - (2 * 16 / 20) ** -2) ** -0.5 if adaptive else 1.2
    assert first.std().item() == pytest.approx(3 * multiplier / 16, rel=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


def test_the_systems_noise_is_standard_normal_and_never_repeats():
    first, second = (system_noise(torch.empty(100_000)) for _ in range(2))
    assert stats.kstest(first, "norm").statistic < 0.012  # By chance, once in 10¹² runs.
    assert not first.equal(second)


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_the_systems_cohorts_take_each_client_independently(rate):
    joined = np.zeros((3000, 12))
    for row in joined:
        np.add.at(row, poisson_sample(12, rate), 1)
    assert joined.max() == 1
    assert min(stats.binomtest(int(n), 3000, rate).pvalue for n in joined.sum(0)) > 1e-10
    assert np.abs(np.corrcoef(joined.T) - np.eye(12)).max() < 0.25
    assert len(poisson_sample(10**12, 1e-10)) == pytest.approx(100, abs=75)


@pytest.mark.parametrize("repeatable", [False, True])
def test_only_a_repeatable_run_shares_its_draws_with_another(repeatable, caplog):
    privacy, clients = Privacy(1, 1, repeatable=repeatable), make_clients([1] * 80)
    options = {"clients": clients, "clients_per_round": 40, "diagnostics": True, "engine": "loop"}
    one, other = (run(fewsync.FedAvg(lr=0), privacy=privacy, **options) for _ in range(2))
    assert (one.history[0]["cohort"] == other.history[0]["cohort"]) == repeatable
    assert (flat(one.model) == flat(other.model)).tolist() == [repeatable] * len(flat(one.model))
    assert ("not private" in caplog.text) == repeatable


def test_a_run_with_no_finite_update_stops_but_one_bad_client_stops_nothing():
    bad = (CLIENTS[0][0] * math.nan, CLIENTS[0][1])
    options = {"privacy": REPEATABLE, "rounds": 20, "clients_per_round": 1, "seed": 1}
    with pytest.raises(fewsync.DivergedError) as error:
        run(clients=[bad] * 5, **options)
    history = error.value.result.history
    assert sum("dropped" in record for record in history) == 5 < len(history)
    assert len(run(clients=[bad, *CLIENTS], **options).history) == 20


def test_clients_join_independently():
    options = {"clients_per_round": 2, "rounds": 300, "drop_rate": 0.999, "diagnostics": True}
    history = run(clients=make_clients([1] * 20), privacy=REPEATABLE, **options).history
    sizes = np.array([len(record["cohort"]) for record in history])
    assert (sizes.mean(), sizes.var(), sizes.min()) == pytest.approx((2, 1.8, 0), rel=0.2)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("factor", [0.1, 10])
def test_an_adaptive_clip_finds_the_median_norm(factor, engine):
    clients = make_clients([3] * 15)
    ends = torch.stack([flat(plain_fedavg(make_mlp(), [c], 1, 2, lr=0.1)) for c in clients])
    median = (ends - flat(make_mlp())).norm(dim=1).median().item()
    privacy = Privacy(factor * median, 0.1, adaptive=True, repeatable=True)
    still = fewsync.FedAvg(server_lr=0)
    history = run(still, clients=clients, privacy=privacy, rounds=45, engine=engine).history
    assert history[0]["clip"] == factor * median
    assert history[10]["clip"] / history[0]["clip"] == pytest.approx(
        math.exp(1 if factor < 1 else -1), rel=0.1
    )
    assert history[-1]["clip"] == pytest.approx(median, rel=0.12)


def test_the_servers_share_is_the_sampling_rate():
    class Asking(fewsync.FedAvg):
        def apply(self, x, state, mean, round):
            shares.append(round.share())

    shares = []
    run(Asking(), clients_per_round=3, rounds=4)
    assert shares == [0.5] * 4


REFUSED = {"local-adam", "local-adamom", "des-loc", "fedcada", "fafed", "fednova", "fedexp"}
REFUSED |= {"qfedavg", "fedmuon", "fedadamw"}


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"fedvarp"}))
def test_a_loose_bound_changes_no_algorithm_that_is_not_refused(name):
    options = {"algorithm": fewsync.algorithm(name), "rounds": 3, "engine": "loop"}
    if name in REFUSED:
        with pytest.raises(fewsync.InputError, match="such as FedAdam"):
            run(**options)
    else:
        plain = run(privacy=None, weighting="uniform", **options)
        assert_same_model(run(privacy=Privacy(1e9, 0), **options).model, plain.model)


def test_batchnorm_must_be_personal_and_a_constant_buffer_need_not():
    model = make_mlp(nn.BatchNorm1d(8))
    model.register_buffer("constant", torch.ones(2))
    with pytest.raises(fewsync.InputError, match=r'1.running_mean.*personal=\["1.\*"\]'):
        run(model=model)
    trained = run(model=model, personal=["1.running_*", "1.num_*"], privacy=Privacy(1, 1)).model
    torch.testing.assert_close(list(trained.buffers()), list(model.buffers()), rtol=0, atol=0)


def test_a_buffer_that_changes_only_at_times_stops_the_run():
    class Peak(nn.Linear):
        def forward(self, inputs):
            self.peak.copy_(self.peak.maximum(inputs.max()))
            return super().forward(inputs)

    model = Peak(4, 3).double()
    model.register_buffer("peak", torch.tensor(50.0).double())
    with pytest.raises(fewsync.InputError, match="Training changes peak"):
        run(model=model, clients=[*CLIENTS, (CLIENTS[0][0] * 99, CLIENTS[0][1])])


def test_a_hostile_client_is_clipped_too():
    attack, start = robust.SignFlip(range(6), scale=1e6), flat(make_mlp())
    tight = Privacy(1e-3, 0)
    flipped, plain = (flat(run(privacy=tight, attack=a).model) - start for a in (attack, None))
    torch.testing.assert_close(flipped, -plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregator": robust.Median()}, "privacy and aggregator"),
        ({"sampler": lambda round, rng: [0]}, "sampler"),
        ({"algorithm": fewsync.FedBuff(concurrency=4), "clients_per_round": 2}, "synchronous"),
        ({"attack": robust.Mimic([0])}, "Mimic"),
        ({"privacy": Privacy(1, 1, adaptive=True)}, "more than 10 clients a round"),
        ({"privacy": 2.0}, "privacy must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(fewsync.InputError, match=message):
        run(**options)


@pytest.mark.parametrize("given", [{}, {"epsilon": 1, "noise_multiplier": 1}, {"epsilon": 0}])
def test_the_noise_is_given_in_one_way(given):
    with pytest.raises(fewsync.InputError, match="epsilon"):
        Privacy(**given)
