"""Privacy, aggregators and personal tensors, across ranks and across a kill."""

import multiprocessing
import os
import signal

import pytest
from torch import nn

import fewsync
from fewsync import Privacy, robust
from tests.support import (
    assert_same_history,
    assert_same_model,
    make_clients,
    make_mlp,
    without_seconds,
)

pytest.importorskip("dp_accounting")

SIZES = [4, 6, 8, 0, 10, 12, 4, 6]
TESTS = make_clients([5] * 8, seed=1)
CASES = {
    "private": {
        "privacy": Privacy(0.1, 0.05, adaptive=True, repeatable=True),
        "personal": "1.*",
        "clients_per_round": 1,
        "algorithm": fewsync.FedAdam(),
    },
    "target": {
        "privacy": Privacy(epsilon=3, repeatable=True),
        "personal": "1.*",
        "attack": robust.SignFlip([1]),
    },
    "robust": {
        "aggregator": robust.Median(bucket=2),
        "attack": robust.LittleIsEnough([1, 4], 1),
        "algorithm": fewsync.SCAFFOLD(),
    },
    "personal": {"personal": "3.*", "algorithm": fewsync.LocalAdam(), "finetune_epochs": 1},
    "ditto": {"algorithm": fewsync.Ditto(), "attack": robust.LabelFlip([2])},
}


def run(case, **more):
    options = {"algorithm": fewsync.FedAvg(), "rounds": 7, "clients_per_round": 5, "batch_size": 4}
    options |= {"client_test": TESTS, "eval_every": 2, "diagnostics": True, "engine": "loop"}
    model, clients = make_mlp(nn.BatchNorm1d(8)), make_clients(SIZES)
    return fewsync.simulate(model, clients, **options | CASES[case] | more)


def assert_same_run(found, expected, tolerance):
    assert_same_history(found.history, expected.history)
    assert_same_model(found.model, expected.model, tolerance)
    for client in range(len(SIZES)):
        assert_same_model(found.client_model(client), expected.client_model(client), tolerance)
        assert found.client_scores[client] == pytest.approx(expected.client_scores[client])


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_one_process(case, two_ranks):
    expected = run(case)
    for found in two_ranks(lambda rank: run(case)):
        assert_same_run(found, expected, 1e-8)


def test_ranks_share_what_they_draw_from_the_systems_entropy(two_ranks):
    options = {"privacy": Privacy(0.1, 0.05, adaptive=True), "clients_per_round": 4, "rounds": 3}
    one, other = two_ranks(lambda rank: run("private", drop_rate=0.3, **options))
    assert_same_run(one, other, 0)


def _killed_in_round_five(case, folder):
    def kill(record, model):
        if record["round"] == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    run(case, checkpoint=folder, checkpoint_every=3, callbacks=[kill])


@pytest.mark.parametrize("case", CASES)
def test_a_killed_run_resumes_to_the_same_numbers(case, tmp_path):
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_killed_in_round_five, args=(case, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    expected = run(case)
    for _ in range(2):  # The second time, it has already ended.
        assert_same_run(run(case, checkpoint=tmp_path, resume=True), expected, 0)


def test_an_extended_run_counts_all_its_rounds(tmp_path):
    options = {"clients_per_round": 8, "privacy": Privacy(1, 2, repeatable=True)}
    run("private", rounds=5, checkpoint=tmp_path, **options)
    extended = run("private", checkpoint=tmp_path, resume=True, **options)
    assert without_seconds(extended.history) == without_seconds(run("private", **options).history)


@pytest.mark.parametrize(
    "setting",
    [
        {"privacy": Privacy(1, 0)},
        {"aggregator": robust.Median()},
        {"attack": robust.Mimic([0])},
        {"personal": "0.*"},
        {"client_test": TESTS},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_resumed_run_can_neither_gain_nor_lose_one(setting, tmp_path):
    def part(folder, options):
        problem = make_mlp(), make_clients(SIZES), fewsync.FedAvg()
        fewsync.simulate(*problem, rounds=1, checkpoint=tmp_path / folder, resume=True, **options)

    for folder, first, second in (("gains", {}, setting), ("loses", setting, {})):
        part(folder, first)
        with pytest.raises(fewsync.InputError, match="changed since the run began"):
            part(folder, second)
