"""Sharpness, against the Hessian written out in full."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fewsync import InputError
from fewsync.geometry import landscape, sharpness
from tests.support import make_clients, make_mlp

(DATA,) = make_clients([23])
NOTHING = torch.zeros(1, 1), torch.zeros(1)


class Quadratic(nn.Module):
    def __init__(self, hessian):
        super().__init__()
        self.hessian = hessian
        self.x = nn.Parameter(torch.ones(len(hessian), dtype=torch.float64))

    def forward(self, inputs):
        return self.x @ self.hessian @ self.x / 2


def itself(output, target):
    return output


def exact_hessian(model, data, step=1e-5):
    """By central differences of the gradient, which needs no second derivative from torch."""
    parameters = [p for p in model.eval().parameters() if p.requires_grad]
    centre = nn.utils.parameters_to_vector(parameters).detach()

    def gradient(at):
        nn.utils.vector_to_parameters(at, parameters)
        loss = F.cross_entropy(model(data[0]), data[1])
        parts = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
        return torch.cat([part.to_dense().flatten() for part in parts])

    moves = torch.eye(len(centre), dtype=centre.dtype) * step
    rows = [gradient(centre + move) - gradient(centre - move) for move in moves]
    nn.utils.vector_to_parameters(centre, parameters)
    return torch.stack(rows) / (2 * step)


class Tokens(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.embedding, self.mixer = nn.Embedding(3, 2, sparse=True), mixer
        self.head, self.unused = nn.Linear(2, 3), nn.Linear(1, 1)

    def forward(self, tokens):
        mixed = self.mixer(self.embedding(tokens))
        return self.head((mixed[0] if isinstance(mixed, tuple) else mixed)[:, -1])


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]


def tied():
    shared = nn.Linear(3, 3)
    return make_mlp(shared, nn.Tanh(), shared, width=3), DATA


def frozen():
    model = make_mlp(width=3)
    model[0].requires_grad_(False)
    return model, DATA


def normalised():
    model = make_mlp(nn.BatchNorm1d(3), nn.Dropout(0.5), width=3)
    model(DATA[0] * 3)
    return model, DATA


def tokens(mixer):
    torch.manual_seed(0)
    return Tokens(mixer()).double(), (torch.randint(3, (23, 4)), DATA[1])


MODELS = {
    "groupnorm": lambda: (make_mlp(nn.GroupNorm(1, 6), width=6), DATA),
    "tied": tied,
    "frozen": frozen,
    "batchnorm and dropout": normalised,
    "lstm": lambda: tokens(lambda: nn.LSTM(2, 2, batch_first=True)),
    "attention": lambda: tokens(Attention),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float64) for name in MODELS), ("lstm", torch.float32)],
    ids=str,
)
def test_a_network_matches_its_exact_hessian(name, dtype):
    model, (inputs, targets) = MODELS[name]()
    hessian = exact_hessian(model, (inputs, targets))
    expected_loss = F.cross_entropy(model(inputs), targets).item()
    data = inputs.to(dtype) if inputs.is_floating_point() else inputs, targets
    found = sharpness(model.to(dtype).train(), data, batch_size=16, probes=60)
    assert found.loss == pytest.approx(expected_loss, rel=1e-5)
    eigenvalues = np.linalg.eigvalsh(hessian.detach().numpy())
    assert found.top_eigenvalue == pytest.approx(eigenvalues[-1], rel=1e-3)
    assert abs(found.trace - hessian.trace()) < 4 * found.trace_error < hessian.trace().abs()


@pytest.mark.parametrize(
    "eigenvalues",
    [
        [-50, -3, 0.5, 2],
        [-9, -4, -1],
        [-5, -2, 0, 0],
        [0, 0, 0],
        [-2, -2],
        [-7],
        [1e-20, 3e-20],
        [*range(-60, 2), 1.5],
    ],
    ids=lambda values: str(values[-4:]),
)
def test_the_top_eigenvalue_is_the_largest_by_value(eigenvalues):
    values = torch.tensor(eigenvalues, dtype=torch.float64)
    torch.manual_seed(0)
    turn, _ = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64))
    found = sharpness(Quadratic(turn * values @ turn.T), NOTHING, loss=itself)
    tolerance = 1e-4 * max(map(abs, eigenvalues))
    assert found.top_eigenvalue == pytest.approx(max(eigenvalues), abs=tolerance)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 30), st.integers(0, 1000))
def test_any_symmetric_matrix(size, seed):
    half = torch.from_numpy(np.random.default_rng(seed).normal(size=(size, size)))
    found = sharpness(Quadratic(half + half.T), NOTHING, loss=itself, probes=2, seed=seed)
    assert abs(found.top_eigenvalue - torch.linalg.eigvalsh(half + half.T)[-1]) < 0.01


def test_the_standard_error_is_that_of_hutchinsons_estimator():
    half = torch.from_numpy(np.random.default_rng(0).normal(size=(12, 12)))
    hessian = half + half.T
    variance = 2 * (hessian.square().sum() - hessian.diag().square().sum())
    found = sharpness(Quadratic(hessian), NOTHING, loss=itself, probes=400)
    assert found.trace_error == pytest.approx((variance.item() / 400) ** 0.5, rel=0.1)


def test_a_loss_that_is_linear_in_the_weights_has_no_curvature():
    found = sharpness(nn.Linear(4, 1).double(), DATA, loss=lambda output, _: output.mean())
    assert (found.top_eigenvalue, found.trace, found.trace_error) == (0, 0, 0)


def test_only_the_normalised_trace_survives_rescaling_a_relu_network():
    model = make_mlp()
    model[1] = nn.ReLU()
    before = sharpness(model, DATA)
    with torch.no_grad():
        model[0].weight *= 3
        model[0].bias *= 3
        model[2].weight /= 3
    after = sharpness(model, DATA)
    assert after.loss == pytest.approx(before.loss)
    assert after.trace > 2 * before.trace
    assert after.top_eigenvalue > 2 * before.top_eigenvalue
    assert after.normalised_trace == pytest.approx(before.normalised_trace, rel=1e-9)


def test_the_normalised_trace_is_the_mean_curvature_of_slices():
    torch.manual_seed(0)
    model, step = nn.Linear(4, 3).double(), 1e-3
    grids = [landscape(model, DATA, points=3, radius=step, seed=seed) for seed in range(150)]
    curvatures = [np.diff(grid.surfaces["model"][1], 2).item() / step**2 for grid in grids]
    found = sharpness(model, DATA, probes=200)
    assert found.normalised_trace == pytest.approx(np.mean(curvatures), rel=0.12)


def test_a_step_with_no_second_derivative_is_refused():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context, gradient):
            return 3 * context.saved_tensors[0] ** 2 * gradient

    def loss(output, target):
        return F.cross_entropy(Cube.apply(output), target)

    with pytest.raises(InputError, match="second derivative"):
        sharpness(make_mlp(), DATA, loss=loss)
