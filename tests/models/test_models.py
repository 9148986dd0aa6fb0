import pytest
import torch
from torch import nn

from fewsync.core.errors import InputError
from fewsync.models import MODELS, build


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("linear", (1, 28, 28), 7_850),
        ("mlp", (1, 28, 28), 199_210),
        ("cnn", (3, 32, 32), 797_962),
        ("resnet18", (3, 32, 32), 11_173_962),
    ],
)
def test_parameter_counts_are_the_published_ones(name, shape, parameters):
    assert sum(p.numel() for p in build(name, shape, 10).parameters()) == parameters


@pytest.mark.parametrize("name", MODELS)
def test_a_traced_model_gives_the_same_scores(name):
    shape = (2, 16, 23)
    torch.manual_seed(0)
    model, inputs = build(name, shape, 7), torch.randn(2, *shape)
    scores = model(inputs)
    assert scores.shape == (2, 7)
    assert torch.equal(torch.fx.symbolic_trace(model)(inputs), scores)


@pytest.mark.parametrize("name", ["linear", "mlp"])
def test_dense_models_take_rows_of_features(name):
    assert build(name, [13], 1)(torch.zeros(5, 13)).shape == (5, 1)


def test_resnet_uses_two_groups_and_shrinks_images_by_eight():
    model = build("resnet18", (3, 32, 32), 10)
    assert [m.num_groups for m in model.modules() if isinstance(m, nn.GroupNorm)] == [2] * 20
    assert model[:-3](torch.zeros(1, 3, 32, 32)).shape == (1, 512, 4, 4)


@pytest.mark.parametrize(
    ("name", "shape", "outputs", "message"),
    [
        ("cnn", (1, 8, 8), 10, "at least 16×16"),
        ("cnn", (1, 32, 15), 10, "at least 16×16"),
        ("resnet18", (64,), 10, "needs images"),
        ("mlp", (), 10, "positive sizes"),
        ("mlp", (0,), 10, "positive sizes"),
        ("linear", (4,), 0, "positive sizes"),
        ("resnet", (3, 32, 32), 10, "Did you mean 'resnet18'"),
    ],
)
def test_impossible_models_are_refused(name, shape, outputs, message):
    with pytest.raises(InputError, match=message):
        build(name, shape, outputs)
