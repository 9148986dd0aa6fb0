"""What `landscape` and `sharpness` have in common: their inputs, and leaving no trace."""

import copy
import random
from dataclasses import astuple

import numpy as np
import pytest
import torch
from torch import nn

from fewsync import InputError
from fewsync.core.seeding import GeneratorStates
from fewsync.geometry import landscape, sharpness
from tests.support import assert_same_model, make_clients, make_mlp

(DATA,) = make_clients([11])


@pytest.fixture(params=["landscape", "sharpness"])
def measure(request):
    def numbers(model, data=DATA, **options):
        if request.param == "landscape":
            return landscape(model, data, points=3, **options).surfaces["model"]
        return np.array(astuple(sharpness(model, data, probes=2, **options)))

    return numbers


class Restless(nn.Module):
    """Even in eval mode, it draws noise and changes its buffer and its input."""

    def __init__(self):
        super().__init__()
        self.body = make_mlp(nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        noise = torch.rand(()) + random.random() + np.random.rand()
        return self.body(inputs.mul_(2)) * (noise + self.calls)


def test_the_caller_sees_no_change(measure):
    model, data = Restless(), copy.deepcopy(DATA)
    model.body[2].eval()
    before, modes = copy.deepcopy(model), [part.training for part in model.modules()]
    generators = GeneratorStates()
    measure(model, data)
    assert not generators.have_moved()
    assert_same_model(model, before, tolerance=0)
    assert [part.training for part in model.modules()] == modes
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(data[0], DATA[0])


def test_a_restless_model_gives_a_smooth_surface():
    surface = landscape(Restless(), DATA, points=3, radius=1e-9).surfaces["model"]
    assert np.ptp(surface) < 1e-6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_result_depends_on_the_seed_alone(measure, mode):
    model = Restless()
    expected = measure(model)
    torch.manual_seed(99)
    with mode():
        np.testing.assert_allclose(measure(model), expected, rtol=1e-9)
    assert not np.allclose(measure(model, seed=1), expected)


class Keyed(nn.Sequential):
    def forward(self, features):
        return super().forward(features)


def test_data_in_every_form_gives_the_same(measure):
    model, (inputs, targets) = Keyed(*make_mlp()), DATA
    expected = measure(model, batch_size=4)
    for data in (
        list(zip(inputs, targets, strict=True)),
        (inputs.numpy(), targets.numpy()),
        {"features": inputs, "labels": targets},
    ):
        found = measure(model, data, batch_size=4, loss=nn.CrossEntropyLoss())
        np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_half_precision_is_measured_in_float32(measure):
    model, inputs = make_mlp().bfloat16(), DATA[0].bfloat16()
    found = measure(model, (inputs, DATA[1]))
    np.testing.assert_allclose(found, measure(model.float(), (inputs.float(), DATA[1])), rtol=1e-5)


def test_the_model_never_sees_more_than_a_batch(measure):
    model, sizes = make_mlp(), set()
    model.register_forward_pre_hook(lambda module, inputs: sizes.add(len(inputs[0])))
    measure(model, batch_size=4)
    assert sizes == {4, 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (DATA[0][:0], DATA[1][:0])}, "empty"),
        ({"data": (DATA[0][:, :2], DATA[1])}, r"fail on a batch \(\[11, 2\]"),
        ({"data": (DATA[0] * torch.nan, DATA[1])}, "The loss is nan"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "the batch's mean"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_bad_input_is_named(measure, options, message):
    with pytest.raises(InputError, match=message):
        measure(make_mlp(), **options)
