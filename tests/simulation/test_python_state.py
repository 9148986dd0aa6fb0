"""Losses, hooks and callbacks that reach a model, or change what its code reads."""

import functools
import itertools
import math
import os
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.adapters.python_state import PythonState
from tests.support import ENGINES, assert_same_model, flat, make_clients, make_mlp, plain_fedavg

every_engine = pytest.mark.parametrize("engine", ENGINES)
CLIENTS = make_clients([5, 7, 7])


def run(model, **options):
    defaults = {"rounds": 3, "local_steps": 2, "batch_size": None}
    return fewsync.simulate(model, CLIENTS, fewsync.FedAvg(), **defaults | options)


@every_engine
@pytest.mark.parametrize("way", ["argument", "model", "parameters", "loss module"])
def test_a_penalty_acts_on_the_model_in_training(way, engine):
    model = make_mlp()
    held = list(model.parameters())

    def penalised(output, target, parameters):
        return F.cross_entropy(output, target) + 0.05 * sum(p.square().sum() for p in parameters)

    class Penalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, output, target):
            return penalised(output, target, self.model.parameters())

    loss = {
        "argument": lambda output, target, model: penalised(output, target, model.parameters()),
        "model": lambda output, target: penalised(output, target, model.parameters()),
        "parameters": lambda output, target: penalised(output, target, held),
        "loss module": Penalised(),
    }[way]
    result = run(model, loss=loss, engine=engine, workers=2, test=CLIENTS[0])
    expected = plain_fedavg(model, CLIENTS, 3, 2, lr=0.1, weight_decay=0.1)
    assert_same_model(result.model, expected)
    assert result.engine == engine
    inputs, targets = CLIENTS[0]
    right = penalised(expected(inputs), targets, expected.parameters())
    assert result.history[-1]["test_loss"] == pytest.approx(right.item())
    assert_same_model(model, make_mlp(), tolerance=0)
    assert all(parameter.grad is None for parameter in held)


def test_a_hidden_way_to_the_callers_model_is_refused_with_the_remedy():
    model = make_mlp()
    hidden = itertools.repeat(model[0].weight)
    with pytest.raises(fewsync.InputError, match=r"loss\(output, target, model\)"):
        run(model, loss=lambda o, t: F.cross_entropy(o, t) + next(hidden).square().sum())
    assert model[0].weight.grad is None


class Scaled(nn.Module):
    def __init__(self, read=None):
        super().__init__()
        self.scale, self.read, self.lock = 1.0, read, threading.Lock()

    def forward(self, x):
        return x * (self.scale if self.read is None else self.read())


@every_engine
@pytest.mark.parametrize("place", ["callback's model", "caller's model", "closure", "out of sight"])
def test_a_value_that_a_callback_anneals(place, engine):
    values, local = {"scale": 1.0}, threading.local()
    hidden = values.get  # A snapshot does not look into a method that is written in C.
    readers = {"closure": lambda: values["scale"], "out of sight": lambda: hidden("scale")}
    model = make_mlp(Scaled(readers.get(place)))

    def anneal(record, shown):
        values["scale"] = local.scale = 1 + record["round"]
        if "model" in place:
            (model if "caller" in place else shown)[1].scale = values["scale"]

    expected = make_mlp(nn.Identity())
    for scale in (1, 2, 3):
        expected[1].forward = lambda x, scale=scale: x * scale
        expected = plain_fedavg(expected, CLIENTS, 1, 2, lr=0.1)
    result = run(model, callbacks=[anneal], engine=engine)
    torch.testing.assert_close(flat(result.model), flat(expected))
    assert result.engine == engine


SETTINGS = {"scale": 1.0}


def _imports():
    from os import environ

    return float(environ["SCALE"])


class _Slotted:
    __slots__ = ("scale",)


@pytest.mark.parametrize(
    ("read", "is_closed"),
    [
        (lambda: max(SETTINGS["scale"], math.pi, torch.pi), True),
        (lambda: float(os.environ["SCALE"]), False),
        (lambda: globals()["SETTINGS"]["scale"], False),
        (_imports, False),
        (time.time, False),
        (itertools.count().__next__, False),
        (lambda held=_Slotted(): held.scale, False),  # noqa: B008
        (lambda held=threading.local(): held.scale, False),  # noqa: B008
        (lambda held=[1.0] * 2000: held[-1], False),
    ],
)
def test_a_graph_goes_unchecked_only_if_the_model_can_read_nothing_else(read, is_closed):
    model = Scaled(read)
    del model.lock
    assert PythonState(vars(model), Scaled.forward).is_closed == is_closed


@every_engine
def test_dropout_that_is_switched_on_later(engine):
    def switch(record, model):
        model[1].p = 0.5

    found, expected = (
        run(make_mlp(nn.Dropout(0.0)), callbacks=[switch], engine=e) for e in (engine, "loop")
    )
    assert_same_model(found.model, expected.model)
    assert not torch.allclose(flat(found.model), flat(run(make_mlp(nn.Dropout(0.0))).model))


def test_a_branch_that_appears_later_falls_back_with_one_line(caplog):
    class Late(nn.Module):
        is_on = False

        def forward(self, x):
            return -x if self.is_on and x[0, 0] > 0 else x

    def switch(record, model):
        model[1].is_on = True

    found, expected = (
        run(make_mlp(Late()), callbacks=[switch], engine=e) for e in ("auto", "loop")
    )
    assert_same_model(found.model, expected.model)
    assert found.engine == "loop"
    assert ["branch on data" in line for line in caplog.messages] == [True]


def test_state_that_only_some_batch_leaves_does_not_reach_the_next_client():
    class Latch(nn.Module):
        factor = 1.0

        def forward(self, x):
            if len(x) == 5:
                self.factor = 2.0
            return x * self.factor

    model = make_mlp(Latch())
    assert_same_model(run(model).model, plain_fedavg(model, CLIENTS, 3, 2, lr=0.1))


def test_a_value_that_the_first_batch_sets_is_each_clients_own():
    class Centred(nn.Module):
        mean = None

        def forward(self, x):
            if self.mean is None:
                self.mean = x.mean().item()
            return x - self.mean

    model = make_mlp(Centred())
    assert_same_model(run(model).model, plain_fedavg(model, CLIENTS, 3, 2, lr=0.1))


def test_a_loss_reads_a_term_that_forward_left_in_the_callers_model():
    class Penalised(nn.Sequential):
        def forward(self, x):
            self.penalty = self[0](x).square().mean()
            return super().forward(x)

    class Explicit(nn.Sequential):
        def forward(self, x):
            return super().forward(x), self[0](x).square().mean()

    def loss(output, target):
        return F.cross_entropy(output[0], target) + output[1]

    model = Penalised(*make_mlp())
    found = run(model, loss=lambda output, target: loss((output, model.penalty), target))
    expected = plain_fedavg(Explicit(*make_mlp()), CLIENTS, 3, 2, loss, lr=0.1)
    assert_same_model(found.model, expected)
    assert not hasattr(model, "penalty")


def test_a_users_code_is_seen_through_a_wrapper_or_a_subclass_that_torch_made():
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x) * settings["scale"]

    @functools.wraps(F.cross_entropy)
    def loss(output, target):
        return F.cross_entropy(output, target) * settings["scale"]

    settings = {"scale": 1.0}
    for thing in (nn.utils.parametrizations.weight_norm(Layer(2, 2)), loss):
        before = PythonState(thing)
        assert not before.is_stock
        assert PythonState(thing) == before
        settings["scale"] += 1
        assert PythonState(thing) != before


def test_a_loss_reads_what_a_hook_has_kept():
    class Keeper:
        def __call__(self, module, inputs, output):
            self.features = output

    model, keeper = make_mlp(), Keeper()
    model[0].register_forward_hook(keeper)
    found = run(model, loss=lambda o, t: F.cross_entropy(o, t) + keeper.features.square().mean())

    class Explicit(nn.Sequential):
        def forward(self, x):
            return super().forward(x), self[0](x)

    def loss(output, target):
        return F.cross_entropy(output[0], target) + output[1].square().mean()

    expected = plain_fedavg(Explicit(*make_mlp()), CLIENTS, 3, 2, loss, lr=0.1)
    assert_same_model(found.model, expected)


def test_callbacks_score_the_model_as_the_history_does_and_change_nothing():
    model, (inputs, targets), scores = make_mlp(nn.BatchNorm1d(8), nn.Dropout()), CLIENTS[0], []

    def score(record, shown):
        scores.append(F.cross_entropy(shown(inputs), targets).item() - record["test_loss"])

    result = run(model, test=CLIENTS[0], callbacks=[score])
    assert scores == pytest.approx([0, 0, 0], abs=1e-12)
    assert_same_model(result.model, run(model).model, tolerance=0)
    assert result.model.training


def test_what_will_not_act_is_named(caplog):
    class Learned(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return F.cross_entropy(output * self.temperature, target)

    model = make_mlp(nn.Dropout().eval())
    run(model, loss=Learned())
    off, untrained = caplog.messages
    assert "dropout is off in 1" in off
    assert "temperature is not trained" in untrained


def with_closure(way):
    model = make_mlp()
    first, forward = model[0], model[0].forward
    if way == "patched forward":
        first.forward = lambda x: 2 * forward(x)
    elif way == "hook":
        model[1].register_forward_hook(lambda _, __, output: output * first.bias)
    elif way == "default":
        model[1].register_forward_hook(lambda _, __, output, bias=first.bias: output * bias)
    else:
        held = [first]
        model[1].register_forward_hook(lambda _, __, output: output * held[0].bias)
    return model


@pytest.mark.parametrize("way", ["patched forward", "hook", "default", "container"])
def test_the_result_computes_with_its_own_weights_or_says_that_it_cannot(way, caplog):
    (inputs, targets), expected = CLIENTS[0], with_closure(way)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(expected(inputs), targets).backward()
        optimizer.step()
    found = fewsync.simulate(with_closure(way), CLIENTS[:1], fewsync.FedAvg(), rounds=3).model
    assert_same_model(found, expected)
    assert ("load_state_dict" in caplog.text) == (way == "container")
    if way != "container":
        torch.testing.assert_close(found(inputs), expected(inputs))
