"""Whatever a subclass overrides acts, and an algorithm knows which settings its caller chose."""

import copy
import pickle
from dataclasses import dataclass, fields, replace

import pytest

import fewsync
from fewsync.algorithms.catalogue import ALGORITHMS
from tests.support import flat, make_clients, make_mlp

BUILT_IN = list(dict.fromkeys(ALGORITHMS.values()))


def distance_moved(algorithm):
    result = fewsync.simulate(make_mlp(), make_clients([6, 7]), algorithm, rounds=2, local_steps=2)
    return (flat(result.model) - flat(make_mlp())).abs().max().item()


@pytest.mark.parametrize("hook", ["prepare", "clip"])
@pytest.mark.parametrize("base", BUILT_IN)
def test_a_hook_that_zeroes_the_gradient_stops_all_movement(base, hook):
    still = type("Still", (base,), {hook: lambda self, g, *_: g.zero_()})
    assert distance_moved(still()) == 0


@pytest.mark.parametrize("hook", ["start", "begin", "step", "prepare", "clip"])
def test_no_shortcut_is_offered_past_an_overridden_hook(hook):
    assert fewsync.FedAvg().only_descends
    assert not type("Mine", (fewsync.FedAvg,), {hook: lambda *_: None})().only_descends


def with_setting(base, name):
    namespace = {"__annotations__": {name: float}, name: 1.0}
    return dataclass(frozen=True, kw_only=True)(type("Mine", (base,), namespace))


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (fewsync.LocalAdam, "clip"),
        (fewsync.DiLoCo, "clip"),
        (fewsync.FedAvg, "clip"),
        (fewsync.FedAvg, "start"),
        (fewsync.FedAvg, "asynchrony"),
        (fewsync.LocalAdam, "prepare"),
        (fewsync.MinibatchSGD, "prepare"),
        (fewsync.FedAvg, "server_rate"),
        (fewsync.FedAvg, "state_policy"),
    ],
)
def test_a_setting_that_hides_a_hook_is_named(base, name):
    with pytest.raises(fewsync.InputError, match=f"Mine has a setting called {name}"):
        with_setting(base, name)()


def given(algorithm):
    return {field.name for field in fields(algorithm) if algorithm.was_given(field.name)}


@pytest.mark.parametrize("via", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
@pytest.mark.parametrize("cls", BUILT_IN)
def test_a_copy_knows_what_the_original_was_given(cls, via):
    assert given(via(cls())) == set()
    assert given(via(cls(weight_decay=0.0))) == {"weight_decay"}


def test_a_setting_that_equals_its_default_was_still_given():
    assert given(fewsync.LocalAdam(lr=1e-3, bias_correction=False)) == {"lr", "bias_correction"}
    assert "lr" in given(replace(fewsync.FedAvg(), lr=fewsync.FedAvg().lr))
