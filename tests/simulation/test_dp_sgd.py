"""`Privacy(unit="example")` in a run: its batches, its noise, its ε, and what it refuses."""

import json
import math
from collections import UserList
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import fewsync
from fewsync import Privacy, robust
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.rounds.accounting import Accountant
from fewsync.rounds.dp_sgd import DPSGD
from fewsync.rounds.server import Server
from tests.support import assert_same_model, flat, make_clients, make_mlp, without_seconds

pytest.importorskip("dp_accounting")

CLIENTS = make_clients([8, 12, 16])
EXACT = Privacy(clip=1e9, noise_multiplier=0, unit="example")
NOISY = Privacy(noise_multiplier=8, unit="example")
TARGET = Privacy(epsilon=0.5, unit="example")
REFUSED = {"moon": "MOON runs the model", "qfedavg": "QFedAvg asks for worker.full_loss"}


def run(algorithm=None, model=None, clients=CLIENTS, **options):
    options = {"rounds": 2, "batch_size": 4, "privacy": NOISY} | options
    return fewsync.simulate(model or make_mlp(), clients, algorithm or fewsync.FedAvg(), **options)


def spent(rate, multiplier, gradients):
    return pytest.approx(Accountant(rate, multiplier, 1e-5).epsilon(gradients), rel=1e-3)


def recorded(clients, privacy, steps, batch_size):
    """The gradients that an algorithm gets if each example's gradient is its own input."""
    seen = []

    class Recording(fewsync.FedAvg):
        def step(self, worker, gradient):
            seen.append(gradient(worker.y).clone())

    model = nn.Linear(clients[0][0].shape[1], 1, bias=False)
    options = {"privacy": privacy, "local_steps": steps, "batch_size": batch_size, "rounds": 1}
    run(Recording(), model, clients, loss=lambda output, _: output.mean(), **options)
    return torch.stack(seen[-steps * len(clients) :])


def test_batches_are_poisson_and_the_sum_is_divided_by_their_expected_size():
    for repeatable in (False, True):
        privacy = replace(EXACT, clip=0.5, repeatable=repeatable)
        gradients = recorded([(torch.eye(40), torch.zeros(40))], privacy, 150, 2)
        assert set(gradients.unique().tolist()) == {0, 0.5 / 2}
        sizes = gradients.count_nonzero(1).double()
        assert sizes.mean() == pytest.approx(2, abs=0.6)
        assert 0.8 < sizes.var() < 3.6  # It is 1.9 in expectation.
        assert 0 in sizes
        assert gradients.any(0).sum() >= 37


def test_each_client_adds_its_own_noise_and_only_a_repeatable_run_repeats_it():
    clients = [(torch.zeros(size, 20_000), torch.zeros(size)) for size in (4, 8)]
    privacy = replace(TARGET, clip=0.3, repeatable=True)
    noise = recorded(clients, privacy, 2, 2)
    for size, own in zip((4, 8), noise.split(2), strict=True):
        multiplier = DPSGD.planned(privacy, size, 2, 2).multiplier
        assert spent(2 / size, multiplier, 2) == 0.5
        assert own.std(1).tolist() == pytest.approx([multiplier * 0.3 / 2] * 2, rel=0.03)
    assert torch.corrcoef(noise).triu(1).abs().max() < 0.04
    assert noise.equal(recorded(clients, privacy, 2, 2))
    secret = [recorded(clients, replace(privacy, repeatable=False), 2, 2) for _ in range(2)]
    assert torch.corrcoef(torch.cat(secret)).triu(1).abs().max() < 0.05
    assert secret[0].std().item() == pytest.approx(noise.std().item(), rel=0.03)


@pytest.mark.filterwarnings("ignore:::opacus", "ignore:Optimal order")
def test_epsilon_is_that_of_opacus_for_the_client_that_has_spent_most():
    accountants = pytest.importorskip("opacus.accountants")

    def opacus(rate, multiplier, gradients):
        accountant = accountants.PRVAccountant()
        accountant.history = [(multiplier, rate, gradients)]
        # Opacus returns an upper bound, which is `eps_error` above its estimate.
        return pytest.approx(accountant.get_epsilon(1e-5, eps_error=0.01) - 0.01, abs=0.005)

    history = run(privacy=replace(NOISY, noise_multiplier=3), rounds=6, local_steps=1).history
    assert history[4]["epsilon"] == opacus(4 / 8, 3, 5)
    result = run(fewsync.FedSAM(), privacy=TARGET, local_steps=1)
    assert 0.499 < result.history[-1]["epsilon"] <= 0.5
    assert result.history[-1]["epsilon"] == opacus(4 / 8, result.noise_multiplier, 2 * 2)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_takes_its_usual_steps_and_pays_for_every_gradient(name, monkeypatch):
    algorithm, options = fewsync.algorithm(name), {"local_steps": 2, "clients": make_clients([1])}
    if name in REFUSED:
        with pytest.raises(fewsync.InputError, match=REFUSED[name]):
            run(algorithm, **options)
        return
    planned = []
    monkeypatch.setattr(Privacy, "multiplier", lambda _, rate, count: planned.append(count) or 0)
    monkeypatch.setattr(DPSGD, "epsilon", lambda client: client.taken)
    exact = run(algorithm, privacy=EXACT, **options)
    plain = run(algorithm, privacy=None, engine="loop", **options)
    assert_same_model(exact.model, plain.model, 1e-7)
    gradients = sum(record["gradient_evaluations"] for record in plain.history)
    assert planned == [gradients] == [exact.history[-1]["epsilon"]]


@pytest.mark.parametrize(
    "options",
    [
        {"aggregator": robust.Median(), "attack": robust.LittleIsEnough([0], 1)},
        {"compression": "int8", "personal": ["2.*"], "test": CLIENTS[0]},
        {"sampler": lambda round, _: {round: 2.0, 0: 1.0}, "diagnostics": True},
        {"clients_per_round": 2, "drop_rate": 0.3, "clients": UserList(CLIENTS)},
    ],
    ids=["robust", "personal", "sampler", "lazy"],
)
def test_what_only_processes_the_gradients_works_as_without_privacy(options):
    options = options | {"batch_size": None, "weighting": "uniform", "engine": "loop"}
    found, plain = run(privacy=EXACT, **options), run(privacy=None, **options)
    assert_same_model(found.model, plain.model, 1e-7)
    assert found.history[-1].keys() ^ plain.history[-1].keys() == {"epsilon", "train_loss"}


def test_a_client_pays_only_for_the_rounds_in_which_it_trains():
    history = run(rounds=3, sampler=lambda round, _: [0 if round == 2 else 2]).history
    expected = [spent(4 / 16, 8, 4), spent(4 / 8, 8, 2), spent(4 / 8, 8, 2)]
    assert [record["epsilon"] for record in history] == expected


def test_a_gradient_that_is_not_finite_counts_as_zero(caplog):
    inputs = torch.eye(3)
    inputs[1, 1] = math.nan
    gradients = recorded([(inputs, torch.zeros(3))], EXACT, 1, 3)
    torch.testing.assert_close(gradients[0], torch.tensor([1, 0, 1]) / 3)
    assert "an example of client 0 has a gradient that is NaN" in caplog.text


@dataclass(frozen=True, kw_only=True)
class Greedy(fewsync.FedAvg):
    """It takes a second gradient only on real data, which a dry run cannot foresee."""

    def step(self, worker, gradient):
        if gradient(worker.y).std() > 0:
            gradient(worker.y)


def test_gradients_that_nobody_foresaw_are_counted_and_never_pass_the_target():
    assert run(Greedy()).history[-1]["epsilon"] == spent(4 / 8, 8, 2 * 2 * 2)
    with pytest.raises(fewsync.InputError, match=r"past epsilon=0\.5.*Greedy takes more"):
        run(Greedy(), privacy=TARGET)


class ReadsLoss(fewsync.FedAvg):
    def step(self, worker, gradient):
        worker.y -= gradient(worker.y) * gradient.loss


class ReadsLossLate(fewsync.FedAvg):
    def step(self, worker, gradient):
        if gradient(worker.y).std() > 0:
            worker.y -= gradient.loss


class ReadsSize(fewsync.FedAvg):
    asks_for = ("examples",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": ReadsLoss()}, "ReadsLoss reads gradient.loss"),
        ({"algorithm": ReadsLossLate()}, "ReadsLossLate reads gradient.loss"),
        ({"algorithm": ReadsSize()}, "ReadsSize asks for worker.examples"),
        ({"sampler": fewsync.PowerOfChoice(), "clients_per_round": 1}, "PowerOfChoice reads"),
        ({"model": make_mlp(nn.BatchNorm1d(8)), "personal": ["1.*"]}, "BatchNorm1d layer '1'"),
    ],
)
def test_other_ways_to_read_the_data_are_refused_by_name(options, message):
    with pytest.raises(fewsync.InputError, match=message):
        run(**options)


def test_settings_and_drivers_that_cannot_run_dp_sgd_refuse_it():
    with pytest.raises(fewsync.InputError, match="leave out adaptive"):
        replace(NOISY, adaptive=True)
    with pytest.raises(fewsync.InputError, match='unit="example"'):
        fewsync.LocalOptimizer(make_mlp(), fewsync.FedAvg(), sync_every=1, privacy=NOISY)


def test_a_fast_engine_never_takes_the_steps(monkeypatch):
    monkeypatch.setattr("fewsync.engines.choice.Chooser._announce", lambda *_: None)
    privacy = replace(NOISY, repeatable=True)
    expected = run(privacy=privacy)
    for engine, ran in (("compiled", "loop"), ("batched", "loop"), ("tuned", "tuned")):
        result = run(privacy=privacy, engine=engine, workers=2)
        assert result.engine == ran
        assert_same_model(result.model, expected.model)


def test_a_lazy_client_must_keep_its_size():
    clients = UserList(CLIENTS)
    with pytest.raises(fewsync.InputError, match="client 0 has changed"):
        run(clients=clients, callbacks=[lambda *_: clients.reverse()])


def crashed(folder, **options):
    """Leaves a run whose checkpoint is of round 2, and whose server was given round 4's updates.

    Returns the options that resume it.
    """
    step = Server.step

    def crash(server, mean, round, uploads):
        if round.number == 4:
            raise SystemExit  # Like a kill, this saves no checkpoint.
        return step(server, mean, round, uploads)

    options |= {"checkpoint": folder, "checkpoint_every": 2, "rounds": 6, "clients": CLIENTS[:2]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "step", crash)
        with pytest.raises(SystemExit):
            run(**options)
    return options | {"resume": True}


def test_rounds_that_a_crash_undid_still_count(tmp_path):
    options = crashed(tmp_path)
    ledger = tmp_path / "private/client-ledger.jsonl"
    whole = ledger.read_text()
    ledger.write_text("".join(whole.splitlines(keepends=True)[:2]))
    with pytest.raises(fewsync.InputError, match="cut short"):
        run(**options)
    ledger.write_text(whole + '{"round": 5, "cli')
    for _ in range(2):  # The second time, the run has already ended.
        history = run(**options).history
        assert history[0]["epsilon"] == spent(4 / 8, 8, 2)
        assert [r["epsilon"] for r in history[2:]] == [spent(4 / 8, 8, 2 * n) for n in (5, 6, 7, 8)]
    with pytest.raises(fewsync.InputError, match=r"privacy\.unit changed"):
        run(**options | {"privacy": replace(NOISY, unit="client")})


def test_a_crash_leaves_fewer_rounds_within_a_target(tmp_path):
    options = crashed(tmp_path, privacy=TARGET)
    first = json.loads((tmp_path / "run.json").read_text())["noise_multiplier"]
    with pytest.raises(fewsync.InputError, match="rounds=4"):
        run(**options)
    result = run(**options | {"rounds": 4})
    assert result.noise_multiplier == first
    assert 0.499 < result.history[-1]["epsilon"] <= 0.5


def test_a_repeatable_run_resumes_to_the_same_numbers(tmp_path):
    options = {"privacy": replace(TARGET, repeatable=True), "clients_per_round": 1}
    found = run(**crashed(tmp_path, **options))
    expected = run(rounds=6, clients=CLIENTS[:2], **options)
    assert flat(found.model).equal(flat(expected.model))
    assert without_seconds(found.history) == without_seconds(expected.history)
    assert found.history[-1]["privacy"] == "not private"


def test_two_ranks_equal_one_process(two_ranks):
    clients = UserList(make_clients([8, 8, 8, 8, 4]))  # Only one rank reads the last client.
    options = {"privacy": replace(TARGET, repeatable=True), "clients": clients}
    expected = run(**options)

    def outcome(rank):
        result = run(**options)
        return flat(result.model), result.noise_multiplier, [r["epsilon"] for r in result.history]

    for weights, multiplier, epsilons in two_ranks(outcome):
        torch.testing.assert_close(weights, flat(expected.model))
        assert multiplier == expected.noise_multiplier
        assert epsilons == [record["epsilon"] for record in expected.history]
