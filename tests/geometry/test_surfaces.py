"""Loss surfaces and their figures."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fewsync import InputError
from fewsync.geometry import Landscape, landscape
from tests.support import make_clients, make_mlp

pytestmark = pytest.mark.draws

(DATA,) = make_clients([23])
AXIS = np.linspace(-1, 1, 21)
RADIUS_SQUARED = np.add.outer(AXIS**2, AXIS**2)


def directions_of(model, data, **options):
    """The two directions by tensor, read off the weights that the forward pass sees."""
    seen = []

    def note(module, inputs):
        seen.append({name: p.detach().clone() for name, p in module.named_parameters()})

    with model.register_forward_pre_hook(note):
        landscape(model, data, points=3, **options)
    _, _, _, _, centre, right, _, up, _ = seen[-9:]
    return [{name: moved[name] - centre[name] for name in centre} for moved in (right, up)]


def test_each_filter_moves_by_its_own_norm_and_nothing_else_moves():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 4), nn.Linear(4, 3)
    model = nn.Sequential(*layers).double()
    model[4].weight.requires_grad_(False)
    model[0].weight.data[1] = 0
    (data,) = make_clients([5], shape=(2, 2, 2))
    first, second = directions_of(model, data)
    assert not torch.allclose(first["3.weight"], second["3.weight"])
    for direction in (first, second):
        for name, weight in model.named_parameters():
            if name in ("0.weight", "3.weight"):
                norms = (tensor.flatten(1).norm(dim=1) for tensor in (direction[name], weight))
                torch.testing.assert_close(*norms)
            else:
                assert not direction[name].any(), name


def test_models_share_their_draws_and_the_seed_decides_them():
    def unit(model, seed):
        return F.normalize(directions_of(model, DATA, seed=seed)[0]["0.weight"])

    torch.testing.assert_close(unit(make_mlp(seed=0), 5), unit(make_mlp(seed=1), 5))
    assert not torch.allclose(unit(make_mlp(), 5), unit(make_mlp(), 6))


@pytest.mark.parametrize("batch_size", [7, 100])
def test_the_surface_is_the_loss_of_the_moved_model(batch_size):
    shared = nn.Linear(8, 8)
    model = make_mlp(shared, nn.BatchNorm1d(8), nn.Dropout(0.5), shared)
    model(DATA[0] * 3)
    first, second = directions_of(model, DATA)
    found = landscape(
        {"a": make_mlp(nn.Linear(8, 8), nn.BatchNorm1d(8), seed=1), "b": model},
        DATA,
        points=5,
        radius=0.5,
        batch_size=batch_size,
    )
    assert found.axis.tolist() == [-0.5, -0.25, 0, 0.25, 0.5]
    for (row, column), loss in np.ndenumerate(found.surfaces["b"]):
        moved = copy.deepcopy(model).eval()
        for name, weight in moved.named_parameters():
            weight.data += found.axis[column] * first[name] + found.axis[row] * second[name]
        assert loss == pytest.approx(F.cross_entropy(moved(DATA[0]), DATA[1]).item(), rel=1e-12)


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({"a": make_mlp(), "b": make_mlp(width=9)}, {}, "a and b differ in shape"),
        ({}, {}, "1 to 64 models"),
        ([make_mlp()], {}, "Expected a torch.nn.Module, not list"),
        (nn.LayerNorm(4), {}, "no filters"),
        (make_mlp(), {"points": 4}, "odd"),
        (make_mlp(), {"points": 10**6 + 1}, "points must be in"),
        (make_mlp(), {"radius": float("nan")}, "radius must be above 0"),
    ],
)
def test_bad_requests_are_named(models, options, message):
    with pytest.raises(InputError, match=message):
        landscape(models, DATA, **options)


def test_every_panel_has_the_same_scale():
    found = Landscape(AXIS, {"flat": 1 + RADIUS_SQUARED, "steep": 0.5 + 9 * RADIUS_SQUARED})
    assert [axes.get_zlim() for axes in found.plot_3d().axes[:2]] == [(0.5, 18.5)] * 2
    flat, steep = (axes.collections[0].levels for axes in found.plot_contours().axes[:2])
    assert flat.tolist() == steep.tolist()
    assert (flat[0], flat[-1]) == (0.5, 18.5)


def test_the_slice_follows_the_first_direction():
    found = Landscape(AXIS, {"tilted": np.add.outer(10 * AXIS, AXIS)})
    np.testing.assert_allclose(found.plot_slice().axes[0].lines[0].get_ydata(), AXIS)


def test_a_loss_that_overflows_is_kept_in_the_numbers():
    def loss(output, target):
        return output.square().mean().exp()

    surface = landscape(make_mlp(), DATA, loss=loss, points=3, radius=1e4).surfaces["model"]
    assert np.isfinite(surface[1, 1])
    assert np.isinf(surface[0, 0])


def test_wild_losses_at_the_edges_leave_the_bowl_visible():
    wild = 1 + RADIUS_SQUARED
    wild[0], wild[-1], wild[:, 0], wild[:, -1] = np.nan, np.inf, 1e30, -np.inf
    found = Landscape(AXIS, {"wild": wild})
    solid = found.plot_3d()
    assert solid.axes[0].get_zlim()[1] < 20
    assert "cut off" in solid.axes[1].get_ylabel()
    assert found.plot_contours().axes[0].collections[0].levels[-1] < 20
    assert found.plot_slice().axes[0].get_ylim()[1] < 20


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plot", [Landscape.plot_3d, Landscape.plot_contours, Landscape.plot_slice])
def test_a_level_surface_with_an_awkward_name_is_drawn(plot):
    figure = plot(Landscape(AXIS[::10], {r"_$\nonsense$": np.zeros((3, 3))}))
    figure.savefig(io.BytesIO(), dpi=30)
    labels = figure.legends[0].get_texts() if figure.legends else [figure.axes[0].title]
    assert "nonsense" in labels[0].get_text()
