"""Cohorts, failures, the history, evaluation and stopping."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from tests.support import (
    ENGINES,
    assert_same_model,
    flat,
    make_clients,
    make_mlp,
    plain_fedavg,
    trajectory,
)

FULL = {"local_steps": 2, "batch_size": None}
VECTOR = 67 * 8  # the bytes of `make_mlp`


def run(clients, algorithm=None, **options):
    return fewsync.simulate(make_mlp(), clients, algorithm or fewsync.FedAvg(), **FULL | options)


def poisoned(pair):
    return pair[0] * torch.nan, pair[1]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["fedadamom", "local-adam", "diloco", "fafed"])
def test_a_client_that_returns_nan_is_dropped_and_named(name, engine, caplog):
    clients, algorithm = make_clients([5, 6, 7, 8]), fewsync.algorithm(name)
    result = run([poisoned(clients[0]), *clients[1:]], algorithm, rounds=3, engine=engine)
    assert_same_model(result.model, run(clients[1:], algorithm, rounds=3).model)
    assert [(r["dropped"], r["participants"]) for r in result.history] == [([0], 3)] * 3
    assert "client 0" in caplog.text


def test_a_dropped_client_keeps_the_state_that_it_had():
    clients, calls = make_clients([5, 6]), []

    def loss(output, target):
        spoilt = len(calls) == 1 and len(target) == 5
        return F.cross_entropy(output, target) * (torch.nan if spoilt else 1)

    options = {"rounds": 3, "engine": "loop"}
    found = run(
        clients, fewsync.DiLoCo(), loss=loss, callbacks=[lambda *_: calls.append(1)], **options
    )
    absent = run(
        clients, fewsync.DiLoCo(), sampler=lambda n, _: [1] if n == 2 else [0, 1], **options
    )
    assert_same_model(found.model, absent.model)


def test_no_finite_update_means_no_step_and_no_success():
    with pytest.raises(fewsync.DivergedError) as raised:
        run([poisoned(pair) for pair in make_clients([5] * 4)], fewsync.FedAdamom(), rounds=2)
    result = raised.value.result
    assert_same_model(result.model, make_mlp(), tolerance=0)
    assert math.isnan(result.history[0]["train_loss"])


@pytest.mark.parametrize("algorithm", [fewsync.FedAvg(lr=1e3), fewsync.FedAvgM(server_lr=1e38)])
def test_lasting_divergence_stops_with_the_cause_and_a_finite_model(algorithm):
    clients = [
        (x * 100, x.sum(1, keepdim=True)) for x, _ in make_clients([5] * 4, dtype=torch.float32)
    ]
    with pytest.raises(fewsync.DivergedError, match="learning rate") as raised:
        fewsync.simulate(nn.Linear(4, 1), clients, algorithm, rounds=500, loss=F.mse_loss)
    assert len(raised.value.result.history) < 20
    assert flat(raised.value.result.model).isfinite().all()


def test_a_hopeless_method_does_not_stop_a_comparison(tmp_path):
    clients = make_clients([5] * 4, dtype=torch.float32)
    methods = {"hopeless": fewsync.FedAvg(lr=1e38), "fine": fewsync.FedAvg()}
    job = {"test": clients[0], "rounds": 2, "seeds": 1, "trials": 0, "jobs": 1, "out": tmp_path}
    fewsync.compare(lambda: nn.Linear(4, 3), clients, methods, **job)
    outcomes = (tmp_path / f"runs/{name}/seed-0/outcome.json" for name in methods)
    assert [bool(json.loads(path.read_text())["diverged"]) for path in outcomes] == [True, False]


def test_a_run_that_ends_soon_after_blowing_up_is_no_success():
    clients = [(x * 10, x[:, :1]) for x, _ in make_clients([5] * 4, dtype=torch.float32)]
    job = {"model": nn.Linear(4, 1), "algorithm": fewsync.FedAvg(lr=10), "loss": F.mse_loss}
    with pytest.raises(fewsync.DivergedError) as late:
        fewsync.simulate(clients=clients, **job)
    with pytest.raises(fewsync.DivergedError):
        fewsync.simulate(clients=clients, rounds=late.value.result.round - 4, **job)


def test_cohorts_are_uniform_without_replacement_and_shared_by_algorithms():
    clients, options = make_clients([2] * 10), {"clients_per_round": 3, "diagnostics": True}
    cohorts = [record["cohort"] for record in run(clients, rounds=200, **options).history]
    assert {len(set(cohort)) for cohort in cohorts} == {3}
    assert all(40 < n < 80 for n in Counter(i for cohort in cohorts for i in cohort).values())
    assert [
        r["cohort"] for r in run(clients, fewsync.FADAS(), rounds=9, **options).history
    ] == cohorts[:9]


def test_a_sampler_picks_by_the_users_indices_and_may_weight():
    clients = make_clients([0, 5, 7, 9])
    found = run(clients, rounds=2, sampler=lambda round, rng: {0: 1, 1: 2, 3: 1})
    expected = plain_fedavg(make_mlp(), [clients[1], clients[1], clients[3]], 2, 2, lr=0.1)
    assert_same_model(found.model, expected)


def test_clients_that_drop_out_cost_a_download_and_send_nothing():
    history = run(make_clients([2] * 4), rounds=100, drop_rate=0.6).history
    assert 130 < sum(record["participants"] for record in history) < 190
    assert min(record["participants"] for record in history) == 0
    for record in history:
        assert (record["bytes_up"], record["bytes_down"]) == (
            record["participants"] * VECTOR,
            4 * VECTOR,
        )


def test_a_schedule_multiplies_the_rate():
    problem = make_mlp(), make_clients([5, 7]), fewsync.FedAvg()
    scheduled = trajectory(*problem, rounds=4, lr_schedule=lambda round: 0.5 ** (round - 1))
    assert torch.equal(scheduled, trajectory(*problem, rounds=4, lr_decay=0.5))


@pytest.mark.parametrize(
    ("algorithm", "up", "down", "gradients"),
    [
        (fewsync.FedAdamom(), [1, 1, 1], [1, 1, 1], [2, 2, 2]),
        (fewsync.MinibatchAdam(), [1, 1, 1], [1, 1, 1], [2, 2, 2]),
        (fewsync.DiLoCo(), [1, 1, 1], [1, 1, 1], [2, 2, 2]),
        (fewsync.LocalSGDM(), [2, 2, 2], [2, 2, 2], [2, 2, 2]),
        (fewsync.SCAFFOLD(), [2, 2, 2], [2, 2, 2], [2, 2, 2]),
        (fewsync.LocalAdam(), [3, 3, 3], [3, 3, 3], [2, 2, 2]),
        (fewsync.DESLOC(u_every=2, v_every=3), [1, 2, 2], [3, 1, 2], [2, 2, 2]),
        (fewsync.FAFED(), [2, 3, 3], [1, 4, 4], [1, 4, 4]),
    ],
)
def test_the_history_counts_what_each_client_sends_and_computes(algorithm, up, down, gradients):
    history = run(make_clients([5, 6, 7]), algorithm, rounds=3).history
    assert [record["bytes_up"] / 3 / VECTOR for record in history] == up
    assert [record["bytes_down"] / 3 / VECTOR for record in history] == down
    assert [record["gradient_evaluations"] / 3 for record in history] == gradients


@pytest.mark.parametrize("engine", ENGINES)
def test_diagnostics(engine):
    model, clients = make_mlp(), make_clients([5, 6, 7])
    options = {"rounds": 1, "local_steps": 1, "weighting": "uniform", "diagnostics": True}
    (record,) = run(clients, fewsync.FedAdamom(clip_value=0.05), engine=engine, **options).history

    losses = (F.cross_entropy(model(x), y) for x, y in clients)
    g = torch.stack(
        [nn.utils.parameters_to_vector(torch.autograd.grad(x, model.parameters())) for x in losses]
    )
    travel = -0.1 * g.clamp(-0.05, 0.05)
    v = travel.mean(0).square()
    assert record["clipped"] == pytest.approx((g.abs() > 0.05).double().mean().item())
    assert record["drift"] == pytest.approx(travel.var(0, correction=0).sum().item())
    assert record["momentum_mean"] == pytest.approx(
        (1 - v / v.mean()).clamp(0, 0.999).mean().item()
    )

    (record,) = run(
        clients, fewsync.MinibatchSGD(clip_value=0.05), engine=engine, **options
    ).history
    assert record["clipped"] == pytest.approx((g.mean(0).abs() > 0.05).double().mean().item())


@pytest.mark.parametrize("workers", [1, 2])
def test_evaluation_covers_the_whole_set_in_eval_mode(workers):
    (inputs, targets), *clients = make_clients([5000, 9, 9])
    result = fewsync.simulate(
        make_mlp(nn.BatchNorm1d(8), nn.Dropout()),
        clients,
        fewsync.FedAvg(),
        rounds=5,
        eval_every=2,
        test=(inputs, targets),
        metrics={"median": lambda output, target: output[target == 1].median()},
        workers=workers,
    )
    assert [record["round"] for record in result.history if "test_loss" in record] == [2, 4, 5]
    output, last = result.model.eval()(inputs), result.history[-1]
    assert last["test_loss"] == pytest.approx(F.cross_entropy(output, targets).item())
    assert last["test_accuracy"] == (output.argmax(1) == targets).sum().item() / 5000
    assert last["test_median"] == pytest.approx(output[targets == 1].median().item())


def test_regression_has_no_accuracy():
    clients = [(x, x[:, :3]) for x, _ in make_clients([5, 5])]
    (record,) = run(clients, rounds=1, loss=F.mse_loss, test=clients[0]).history
    assert [name for name in record if name.startswith("test")] == ["test_loss"]


def test_early_stopping_returns_the_best_model():
    validation, *clients = make_clients([30, 8, 8], seed=1)
    result = run(clients, rounds=500, validation=validation, patience=3)
    losses = [record["validation_loss"] for record in result.history]
    assert result.round == losses.index(min(losses)) + 1 == len(losses) - 3
    shorter = run(clients, rounds=result.round, engine=result.engine)
    assert_same_model(result.model, shorter.model, tolerance=0)


@pytest.mark.parametrize("boolean", [bool, torch.tensor, np.bool_])
def test_a_callback_can_add_to_the_record_and_stop_the_run(boolean, tmp_path):
    def callback(record, model):
        record["norm"] = flat(model).norm()
        return boolean(record["round"] == 3)

    callbacks = [lambda *_: 1, callback]
    result = run(make_clients([5, 5]), rounds=10, callbacks=callbacks, checkpoint=tmp_path)
    *earlier, last = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert len(earlier) == 2
    assert json.loads(last)["norm"] == flat(result.model).norm().item()


def test_progress_goes_to_standard_error(capsys):
    run(make_clients([5, 5]), rounds=3, progress=True)
    printed = capsys.readouterr()
    assert "3/3" in printed.err
    assert not printed.out
