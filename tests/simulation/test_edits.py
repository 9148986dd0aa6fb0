"""After an edit to code or data, a stored run is refused. After a harmless one, it resumes."""

import importlib
import json
import subprocess
import sys
from collections import OrderedDict, UserList, deque
from fractions import Fraction
from types import MappingProxyType

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fewsync
from fewsync.simulation.fingerprint import fingerprint
from tests.support import assert_same_model

HELPERS = """
WIDTH = 1.5
def squash(x): return (x * WIDTH).tanh()
def late(): return 1.0
def unrelated(): return 5
"""
PROGRAM = """
import argparse, functools, torch, fewsync, edited_helpers
from torch import nn

args = argparse.Namespace(rounds=2, smoothing=0.1)
config = {"rounds": 2, "floor": 0.5}
calls = []

class Net(nn.Module):
    gain = 2.0
    def __init__(self, shift):
        super().__init__()
        self.layer = nn.utils.spectral_norm(nn.Linear(4, 3))
        self.act, self._shift = nn.LeakyReLU(0.2), shift
        self.register_buffer("offset", torch.tensor(shift / 2))
    def forward(self, x):
        return self.act(edited_helpers.squash(self.layer(x))) * self.gain + self._shift
    def plot(self):
        return "a figure"

def loss(output, target):
    calls.append(1)
    return nn.functional.cross_entropy(output, target, label_smoothing=args.smoothing)

@functools.cache
def schedule(round):
    from edited_helpers import late
    return max(late() / round, config["floor"])

class Mine(fewsync.FedAvg):
    def step(self, worker, gradient):
        worker.y -= worker.round.lr * gradient(worker.y).clamp(-3, 3)

def jitter(size, inputs, generator):
    return inputs + size * torch.randn(inputs.shape, generator=generator)

def train(folder):
    model = Net(0.25)
    clients = [(torch.eye(4), torch.arange(4) % 3)] * 3
    return fewsync.simulate(
        model, clients, Mine(), rounds=args.rounds, loss=loss, lr_schedule=schedule,
        sampler=lambda round, rng: [i for i in range(3) if i in {0, 2}],
        augment=functools.partial(jitter, 0.01), test=clients[0], engine="loop",
        metrics={"top": lambda outputs, targets: outputs.amax()}, checkpoint=folder, resume=True,
    )
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Runs the program from its source, with some text replaced, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(old="", new=""):
        assert old in HELPERS + PROGRAM
        (tmp_path / "edited_helpers.py").write_text(HELPERS.replace(old, new))
        sys.modules.pop("edited_helpers", None)
        importlib.invalidate_caches()
        names = {"__name__": "__main__"}
        exec(PROGRAM.replace(old, new), names)
        return names["train"](tmp_path / "run"), names

    yield run
    sys.modules.pop("edited_helpers", None)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("WIDTH = 1.5", "WIDTH = 1.6", "the model"),
        (".tanh()", ".sin()", "the model"),
        ("gain = 2.0", "gain = 3.0", "the model"),
        ("LeakyReLU(0.2)", "LeakyReLU(0.3)", "the model"),
        ("Net(0.25)", "Net(0.5)", "the model"),
        ("Net(0.25)", "Net(0.25); model.offset += 1", "the buffer offset"),
        ("Net(0.25)", "Net(0.25); model.act.eval()", "layers in eval mode"),
        ("Net(0.25)", "Net(0.25); model.register_forward_hook(lambda *a: -a[2])", "the model"),
        ("smoothing=0.1", "smoothing=0.2", "the loss"),
        ("late(): return 1.0", "late(): return 2.0", "the lr_schedule"),
        ('"floor": 0.5', '"floor": 0.7', "the lr_schedule"),
        ("clamp(-3, 3)", "clamp(-2, 2)", "the algorithm"),
        ("{0, 2}", "{0, 1}", "the sampler"),
        ("jitter, 0.01", "jitter, 0.02", "the augment"),
        ("amax()", "amin()", "the metric top"),
    ],
)
def test_an_edit_that_matters_is_refused_by_name(program, old, new, named):
    program()
    with pytest.raises(fewsync.InputError, match=f"{named} changed"):
        program(old, new)


@pytest.mark.parametrize(
    ("old", "new", "rounds"),
    [
        ("", "", 2),
        ("rounds=2", "rounds=3", 3),
        ('"rounds": 2', '"rounds": 3', 2),
        ("    calls.append(1)", '    """Smoothed."""\n\n    # Why?\n    calls.append(\n1)', 2),
        ("return 5", "return 6", 2),
        ("a figure", "a better figure", 2),
        ('metrics={"top"', 'metrics={"new": lambda *_: 1, "top"', 2),
    ],
)
def test_a_harmless_edit_resumes(program, old, new, rounds):
    first = program()[0].history
    history = program(old, new)[0].history
    assert (history[:2], len(history)) == (first, rounds)


def test_a_run_that_changes_its_own_state_resumes_in_this_process_and_in_another(program, tmp_path):
    first, names = program()
    assert names["calls"]
    assert names["train"](tmp_path / "run").history == first.history
    script = tmp_path / "script.py"
    script.write_text(f"{PROGRAM}\nargs.rounds = 3\ntrain({str(tmp_path / 'run')!r})")
    subprocess.run([sys.executable, script], check=True)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert (list(map(json.loads, lines[:2])), len(lines)) == (first.history, 3)


@pytest.mark.parametrize("other", [{"data": [1, 3]}, {"data": [1, 2], "index": [1, 0]}])
def test_a_table_counts_by_its_values_and_its_index(other):
    assert fingerprint(pd.Series([1, 2])) == fingerprint(pd.Series([1, 2]))
    assert fingerprint(pd.Series([1, 2])) != fingerprint(pd.Series(**other))
    assert fingerprint(pd.DataFrame([1, 2])) != fingerprint(pd.DataFrame(**other))


def layers(*names):
    return nn.Sequential(OrderedDict((name, getattr(nn, name)()) for name in names))


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (Fraction, (1, 2), (1, 3)),
        (lambda rate: MappingProxyType({"rate": rate}), [1], [2]),
        (lambda *items: deque(items), (1, 2), (2, 1)),
        (layers, ("ReLU", "Tanh"), ("Tanh", "ReLU")),
        (lambda rate: nn.ModuleDict({"_hidden": nn.Dropout(rate)}), [0.1], [0.2]),
    ],
)
def test_a_fingerprint_follows_the_value(make, one, other):
    assert fingerprint(make(*one)) == fingerprint(make(*one)) != fingerprint(make(*other))


def test_a_fingerprint_survives_pickling_and_any_depth(program):
    names = program()[1]
    things = [names["Net"](0.25), names["loss"], names["Mine"]()]
    assert fingerprint(cloudpickle.loads(cloudpickle.dumps(things))) == fingerprint(things)
    deep, other = [1], [2]
    for _ in range(5000):
        deep, other = [deep], [other]
    assert fingerprint(deep) != fingerprint(other)


@pytest.mark.parametrize("transform", [torch.fx.symbolic_trace, torch.compile])
def test_a_transformed_model_counts_by_its_code(transform):
    def model(source):
        names = {"__name__": "__main__", "nn": nn}
        exec(f"class Net(nn.Module):\n def forward(self, x): return x.{source}()", names)
        return fingerprint(transform(names["Net"]()))

    assert model("relu") == model("relu") != model("tanh")


class Noisy(torch.utils.data.Dataset):
    """Any number of examples, which are made as they are asked for."""

    def __init__(self, size, changed=None, draw=torch.randn):
        self.size, self.changed, self.draw, self.loads = size, changed, draw, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads.append(index)
        return self.draw(4) + (index == self.changed), index % 3


def train(clients, folder, **options):
    torch.manual_seed(0)
    job = {"rounds": 2, "batch_size": 4, "engine": "loop", "checkpoint": folder} | options
    return fewsync.simulate(nn.Linear(4, 3), clients, fewsync.FedAvg(), resume=bool(folder), **job)


@pytest.mark.parametrize("where", ["list", "lazy", "test", "validation", "client_test"])
def test_one_changed_example_of_a_dataset_is_refused(where, tmp_path):
    def job(changed):
        clients = [Noisy(30) for _ in range(7)]
        sets = [*clients[:-1], Noisy(30, changed)]
        if where in ("list", "lazy"):
            return {"clients": UserList(sets) if where == "lazy" else sets}
        return {"clients": clients, where: sets if where == "client_test" else sets[-1]}

    train(folder=tmp_path, **job(None))
    with pytest.raises(fewsync.InputError, match="the data changed"):
        train(folder=tmp_path, **job(17))
    resumed = train(folder=tmp_path, rounds=3, **job(None))
    assert_same_model(resumed.model, train(folder=None, rounds=3, **job(None)).model, tolerance=0)


def test_a_lazy_client_of_tensors_counts_once_it_has_trained(tmp_path):
    clients = UserList((torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(20))
    options = {"sampler": lambda round, _: [10 + round]}
    train(clients, tmp_path, **options)
    clients[13][0][5] += 1
    resumed = train(clients, tmp_path, rounds=3, **options)
    assert_same_model(resumed.model, train(clients, None, rounds=3, **options).model, tolerance=0)
    clients[13][0][5] += 1
    with pytest.raises(fewsync.InputError, match=r"the data changed .* client 13"):
        train(clients, tmp_path, rounds=3, **options)


def test_checking_a_large_dataset_loads_no_more_than_training_does(tmp_path):
    plain, saved, resumed = (Noisy(10**5) for _ in range(3))
    for data, folder in ((plain, None), (saved, tmp_path), (resumed, tmp_path)):
        train([data], folder, local_steps=10)
    assert max(len(saved.loads), len(resumed.loads)) < 1.5 * len(plain.loads)


class OwnGenerator(torch.utils.data.Dataset):
    def __init__(self, inputs):
        self.inputs, self.random = inputs, np.random.default_rng()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + self.random.random(), index % 3


def test_a_dataset_that_never_loads_alike_counts_by_what_it_holds(tmp_path):
    inputs = torch.randn(12, 4)
    train([OwnGenerator(inputs)], tmp_path)
    assert train([OwnGenerator(inputs)], tmp_path, rounds=3).round == 3
    with pytest.raises(fewsync.InputError, match="the data changed"):
        train([OwnGenerator(inputs + 1)], tmp_path, rounds=3)


def test_full_is_a_batch_size(tmp_path):
    history = train([Noisy(30)], None, batch_size="full").history
    assert [record["gradient_evaluations"] for record in history] == [1, 1]
    with pytest.raises(fewsync.InputError, match="Did you mean 'full'"):
        train([Noisy(30)], None, batch_size="ful")
