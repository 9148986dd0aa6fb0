"""The compiled engine as a whole: algorithms' hooks, sharing steps, the choice and the cache."""

import itertools
import os
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fewsync
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.engines.compiled import jit, worklist
from fewsync.engines.compiled.layers import _program as layer_program
from fewsync.engines.compiled.worklist import chunks
from tests.support import assert_same_history, assert_same_model, make_clients, make_mlp


def engine_that_agrees(algorithm, model=None, clients=None, **options):
    model, clients = model or make_mlp(), clients or make_clients([3, 9, 14])
    options = {"rounds": 3, "batch_size": 4, "workers": 2} | options
    expected, found = (
        fewsync.simulate(model, clients, algorithm, engine=engine, **options)
        for engine in ("loop", "compiled")
    )
    assert_same_model(found.model, expected.model, tolerance=1e-8)
    assert_same_history(found.history, expected.history)
    return found.engine


@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {"moon"}))
def test_every_algorithm_compiles(name):
    algorithm = fewsync.algorithm(name, clip_norm=0.5, weight_decay=0.01)
    model = make_mlp(nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten(), nn.Dropout())
    assert engine_that_agrees(algorithm, model, lr_decay=0.9, diagnostics=True) == "compiled"


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "int8"},
        {"clients_per_round": 2, "rounds": 5},
        {"personal": ["1.*"], "clients_per_round": 2},
        {"aggregator": fewsync.robust.Median()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_clients_keep_and_send(options):
    model = make_mlp(nn.BatchNorm1d(8))
    clients = make_clients([4, 10, 14])
    algorithm = fewsync.Composed(worker=fewsync.rules.SGDM(), state="keep")
    assert engine_that_agrees(algorithm, model, clients, **options) == "compiled"


class Reassigns(fewsync.FedAvg):
    def begin(self, worker):
        worker.state = {"before": worker.x, "m": torch.zeros_like(worker.y)}

    def step(self, worker, gradient):
        state = worker.state
        m = 0.9 * state["m"] + gradient(worker.y) - 0.1 * gradient(state["before"])
        worker.state = {"before": worker.y.clone(), "m": m}
        worker.y = worker.y - worker.round.lr * m / m.norm()

    def finish(self, worker):
        return {"delta": worker.y - worker.x}


class ReadsTheRound(fewsync.FedAvg):
    def step(self, worker, gradient):
        gradient.descend(worker.y, 0.1 / worker.round.number, 0.1 * (worker.round.number % 2))


@pytest.mark.parametrize("algorithm", [Reassigns, ReadsTheRound])
def test_a_users_own_step_compiles(algorithm):
    assert engine_that_agrees(algorithm()) == "compiled"


def test_a_value_that_a_callback_changes_reaches_the_step():
    @dataclass(frozen=True, kw_only=True)
    class Annealed(fewsync.FedAvg):
        factor: ClassVar[list] = [1.0]

        def step(self, worker, gradient):
            gradient.descend(worker.y, 0.1 * self.factor[0], 0)

    def anneal(record, model):
        Annealed.factor[0] = 0.5 ** (record["round"] % 3)

    assert engine_that_agrees(Annealed(), callbacks=[anneal]) == "compiled"


def counts_in_state(worker):
    worker.state.setdefault("steps", torch.zeros((), dtype=torch.float64))
    return worker.state["steps"].add_(1)


def counts_in_python(worker):
    worker.steps = getattr(worker, "steps", 0) + 1
    return worker.steps


def reads_its_count(worker):
    return worker.state["count"].add_(1).item()


def swaps(worker):
    worker.state["count"], worker.state["other"] = worker.state["other"], worker.state["count"]
    return worker.state["count"] + 1


@pytest.mark.parametrize("count", [counts_in_state, counts_in_python, reads_its_count, swaps])
@pytest.mark.falls_back
def test_steps_that_differ_within_a_round_fall_back(count, caplog):
    class Counts(Reassigns):
        def begin(self, worker):
            worker.state = {"count": torch.zeros(()), "other": torch.ones(())}

        def step(self, worker, gradient):
            worker.y.sub_(gradient(worker.y) * 0.1 / count(worker))

    assert engine_that_agrees(Counts()) == "loop"
    assert caplog.text.count("cannot be compiled") == 1


@pytest.mark.parametrize("draw", [lambda: random.random(), itertools.count(1).__next__])
@pytest.mark.falls_back
def test_a_step_that_draws_in_python_falls_back(draw):
    class Draws(fewsync.FedAvg):
        def step(self, worker, gradient):
            gradient.descend(worker.y, 0.001 * draw(), 0)

    result = fewsync.simulate(make_mlp(), make_clients([5]), Draws(), rounds=1, engine="compiled")
    assert result.engine == "loop"


@pytest.mark.falls_back
def test_what_has_no_kernel_is_named_in_one_line(caplog):
    class Sorts(nn.Module):
        def forward(self, x):
            return x.sort(1).values

    assert engine_that_agrees(fewsync.FedAvg(), make_mlp(Sorts())) == "loop"
    (line,) = caplog.messages
    assert "aten.sort" in line


def test_a_relayed_client_trains_as_any_other():
    algorithm = fewsync.Composed(worker=fewsync.rules.Adam(), state="keep", lr=0.01)
    assert engine_that_agrees(algorithm, clients=make_clients([40] * 3)) == "compiled"
    options = {"clients": make_clients([40] * 4), "workers": 3, "compression": "int8"}
    assert engine_that_agrees(algorithm, **options) == "compiled"


@pytest.mark.parametrize("augment", [None, lambda inputs, generator: inputs])
def test_calls_may_stop_anywhere_within_a_client(augment, monkeypatch):
    def weights():
        options = {"rounds": 2, "batch_size": 4, "workers": 2, "augment": augment}
        clients, algorithm = make_clients([3, 9, 14, 4, 21]), fewsync.FedAvg()
        model = make_mlp(nn.Dropout())
        result = fewsync.simulate(model, clients, algorithm, engine="compiled", **options)
        return torch.cat([p.flatten() for p in result.model.parameters()])

    in_one_call = weights()
    for nbytes in 1, 20_000:
        monkeypatch.setattr(worklist, "_CALL_BYTES", nbytes)
        assert torch.equal(weights(), in_one_call)


@settings(derandomize=True, deadline=None)
@given(steps=st.lists(st.integers(1, 30), min_size=1, max_size=9), threads=st.integers(1, 5))
def test_every_step_is_taken_once_and_no_thread_waits_in_a_ring(steps, threads):
    first = np.cumsum([0, *steps])
    ends = [first[part[-1] + 1] for part in np.array_split(range(len(steps)), threads) if len(part)]
    plans = chunks(np.ones(sum(steps)), first, ends)
    taken = [step for plan in plans for each in plan for step in range(each.begin, each.end)]
    assert sorted(taken) == list(range(sum(steps)))
    for thread, plan in enumerate(plans):
        whole_ends = {None: (True, True), thread: (True, False), thread - 1: (False, True)}
        for each in plan:
            assert (each.begin in first, each.end in first) == whole_ends[each.relay]
            assert each.relay != thread or each is plan[0]


def test_five_equal_clients_keep_two_threads_equally_busy():
    plans = chunks(np.ones(50), np.arange(6) * 10, [30, 50])
    assert [sum(each.end - each.begin for each in plan) for plan in plans] == [25, 25]


def test_auto_compiles_only_a_job_that_repays_it():
    def chosen(rounds, **more):
        clients, stop = make_clients([8] * 10), [lambda record, model: True]
        options = {"rounds": rounds, "batch_size": 4, "callbacks": stop} | more
        return fewsync.simulate(make_mlp(), clients, fewsync.FedAvg(), **options).engine

    assert (chosen(20), chosen(2000)) == ("batched", "compiled")
    assert chosen(20, sweep_rounds=2000) == "compiled"


def test_the_compiler_logs_its_statements(caplog):
    with caplog.at_level("DEBUG", "fewsync.compiler"):
        engine_that_agrees(fewsync.FedAvg(), make_mlp(width=37))
    assert re.search(r"\[1, 4, 37\] = t\d+\[1, 4, 4\] @ ", caplog.text)
    assert re.search(r"loop \[.*\]:\n  t\d+ = tanh\(t\d+\)", caplog.text)


def test_other_rates_and_settings_need_no_new_kernel():
    engine_that_agrees(fewsync.LocalAdam(lr=0.01, beta1=0.8, clip_norm=1.5))
    known = len(jit._LOADED)
    engine_that_agrees(fewsync.LocalAdam(lr=0.02, beta1=0.3, clip_norm=2.5), lr_decay=0.5)
    assert len(jit._LOADED) == known


_RUN = """
import torch, fewsync
from torch import nn
torch.manual_seed(0)
layers = nn.Conv2d(3, 20, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(180, 3)
clients = [(torch.randn(5, 3, 8, 8), torch.randint(3, (5,)))]
model = nn.Sequential(*layers)
result = fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=2, engine="compiled")
print(result.engine, result.history[-1]["train_loss"])
"""


@pytest.mark.slow
def test_the_cache_serves_parallel_runs_and_outlives_damage_on_narrower_vectors(tmp_path):
    environment = os.environ | {"FEWSYNC_CACHE": str(tmp_path), "ATEN_CPU_CAPABILITY": "avx2"}

    def start():
        command = [sys.executable, "-c", _RUN]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    first, second = (process.communicate()[0] for process in [start(), start()])
    assert first == second
    assert first.startswith("compiled")
    emptied, changed, swapped, *whole = files = sorted((tmp_path / "kernels").iterdir())
    contents, dates = [f.read_bytes() for f in files], [f.stat().st_mtime_ns for f in whole]
    emptied.write_bytes(b"")
    changed.write_bytes(contents[1][:200] + bytes(100) + contents[1][300:])
    swapped.write_bytes(contents[3])
    assert start().communicate()[0] == first
    assert [file.read_bytes() for file in files] == contents
    assert [file.stat().st_mtime_ns for file in whole] == dates


@pytest.mark.parametrize("opened", ["folder", "file", "owner"])
def test_code_that_others_could_have_written_is_not_loaded(opened, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSYNC_CACHE", str(tmp_path))
    jit._write("k0", b"code")
    assert jit._read("k0") == b"code"
    if opened == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        (tmp_path / ("kernels" if opened == "folder" else "kernels/k0")).chmod(0o770)
    assert jit._read("k0") is None


def test_a_failed_write_to_the_cache_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSYNC_CACHE", str(tmp_path))
    (tmp_path / "kernels/k0/in the way").mkdir(parents=True)
    jit._write("k0", b"code")
    assert [path.name for path in (tmp_path / "kernels").iterdir()] == ["k0"]


def test_evaluation_by_the_products_kernel_gives_torchs_scores():
    torch.manual_seed(0)
    layers = nn.Linear(300, 203), nn.ReLU(), nn.Linear(203, 150, bias=False), nn.Linear(150, 3)
    client, test = make_clients([4, 701], (300,), dtype=torch.float32)
    before = layer_program.cache_info().misses
    options = {"rounds": 1, "test": test, "engine": "compiled"}
    result = fewsync.simulate(nn.Sequential(*layers), [client], fewsync.FedAvg(), **options)
    assert layer_program.cache_info().misses == before + 2
    expected = nn.functional.cross_entropy(result.model(test[0]), test[1]).item()
    assert result.history[0]["test_loss"] == pytest.approx(expected, rel=1e-6)
