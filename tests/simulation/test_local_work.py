"""Local work that differs by client, and the virtual clock that all methods share."""

from collections import UserList

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.core.clock import with_large_delays
from fewsync.core.errors import InputError
from fewsync.runs.private import public_settings
from fewsync.simulation.schedule import training_times
from tests import command
from tests.support import ENGINES, flat, make_clients

SIZES, WORK = [5, 0, 8, 3], [3, 9, 1, 2]  # The empty client must not shift the others' entries.


def run(clients, algorithm=None, **options):
    torch.manual_seed(0)
    model = nn.Linear(4, 3, bias=False).double()
    options = {"rounds": 2, "engine": "loop"} | options
    return model, fewsync.simulate(model, clients, algorithm or fewsync.FedAvg(lr=0.1), **options)


@pytest.mark.parametrize(
    ("engine", "kind"), [*((engine, list) for engine in ENGINES), ("loop", UserList)]
)
def test_each_client_takes_its_own_steps(engine, kind):
    clients = make_clients(SIZES)
    model, result = run(kind(clients), local_steps=WORK, batch_size=None, engine=engine)
    x = model.weight.detach()
    for _ in range(2):
        total = torch.zeros_like(x)
        for (inputs, targets), steps in zip(clients, WORK, strict=True):
            y = x.clone().requires_grad_()
            for _ in range(steps if len(targets) else 0):
                y = y - 0.1 * torch.autograd.grad(F.cross_entropy(inputs @ y.T, targets), y)[0]
            total += len(targets) * y.detach()
        x = total / sum(SIZES)
    torch.testing.assert_close(flat(result.model), x.flatten(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor])
def test_epochs_count_each_clients_own_batches(form):
    _, result = run(make_clients(SIZES), local_epochs=form(WORK), batch_size=2)
    assert result.history[0]["gradient_evaluations"] == 3 * 3 + 1 * 4 + 2 * 2


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        ([1, 2], "has 2 values, but there are 4 clients"),
        ([1, 0, 1, 1], r"local_steps\[1\] must be in"),
        ([1, 1.5, 1, 1], "whole number"),
        ([], "is empty"),
        ("1234", "whole number"),
    ],
)
def test_bad_lists_are_refused(work, cause):
    with pytest.raises(InputError, match=cause):
        run(make_clients(SIZES), local_steps=work)


def test_a_run_resumes_only_with_the_same_list_and_keeps_its_clock(tmp_path):
    clients, stored = make_clients(SIZES), {"checkpoint": tmp_path, "resume": True}
    run(clients, local_steps=tuple(WORK), rounds=1, **stored)
    with pytest.raises(InputError, match="local_steps changed"):
        run(clients, local_steps=[1, 1, 1, 1], **stored)
    resumed, whole = run(clients, local_steps=WORK, **stored)[1], run(clients, local_steps=WORK)[1]
    assert torch.equal(flat(resumed.model), flat(whole.model))
    assert resumed.history[-1]["virtual_time"] == whole.history[-1]["virtual_time"]


def test_a_toml_file_gives_the_list_and_the_split_by_class(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.toml").write_text(
        'clients = 3\nlocal_steps = [1, 2, 4]\npartition = "dirichlet-by-class"\n'
    )
    command.fewsync("run a.toml --rounds 1 --model linear --set engine=loop --out run")
    assert command.history("run")[0]["gradient_evaluations"] == 7
    assert command.read("run/config.toml")["local_steps"] == [1, 2, 4]
    parts = fewsync.data.dirichlet_by_class(fewsync.data.load("digits").train[1], 3, 0.3)
    sizes = [client["examples"] for client in command.read("run/outcome.json")["clients"]]
    assert sizes == list(map(len, parts))
    assert "has 3 values" in command.fewsync("run a.toml --clients 4 --out other", code=2)


def test_a_private_run_withholds_work_by_client():
    assert public_settings({"local_steps": [3, 40]}) == {"local_steps": "withheld"}
    assert public_settings({"local_steps": 3}) == {"local_steps": 3}


def clock(algorithm, **options):
    history = run(make_clients([2] * 80), algorithm, rounds=12, **options)[1].history
    return np.array([record["virtual_time"] for record in history])


def test_a_synchronous_round_lasts_as_long_as_an_asynchronous_one_that_waits_for_all():
    mild = clock(fewsync.FedAdam(), clients_per_round=4)
    assert mild.tolist() == clock(fewsync.FedBuff(), clients_per_round=4).tolist()
    large = clock(fewsync.FedBuff(delays="large"), clients_per_round=4)
    assert large[-1] > 2 * mild[-1]
    assert with_large_delays(np.diff(mild, prepend=0)).cumsum() == pytest.approx(large)


def test_a_samplers_round_waits_for_its_slowest_client():
    slowest = [max(training_times([3, 7], number, 0, False)) for number in range(1, 13)]
    assert clock(fewsync.FedAvg(), sampler=lambda *_: [7, 3]) == pytest.approx(np.cumsum(slowest))
