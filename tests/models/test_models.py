import pytest
import torch
from torch import nn

from fewsync.core.errors import InputError
from fewsync.models import MODELS, build

IMAGE_MODELS = [name for name in MODELS if name != "lstm"]


@pytest.mark.parametrize(
    ("name", "shape", "outputs", "parameters"),
    [
        ("linear", (1, 28, 28), 10, 7_850),
        ("mlp", (1, 28, 28), 10, 199_210),
        ("cnn", (3, 32, 32), 10, 797_962),
        ("resnet18", (3, 32, 32), 10, 11_173_962),
        ("resnet18-bn", (3, 32, 32), 10, 11_173_962),
        # DeiT-Ti's 5,717,416, less what its larger patches, 197 positions and 1,000 classes add.
        ("vit-tiny", (3, 32, 32), 10, 5_717_416 - (768 - 48 + 197 - 65) * 192 - 990 * 193),
        ("femnist-cnn", (1, 28, 28), 62, 6_603_710),
        # Convolutions, BatchNorm, and the dense layer from 1,152 values.
        ("celeba-cnn", (3, 84, 84), 2, 28 * 32 + 3 * 289 * 32 + 4 * 64 + 1_153 * 2),
        # The embedding, four gates with two biases each in both layers, and the dense layer.
        ("lstm", (80,), 80, 80 * 8 + 400 * (108 + 2) + 400 * (200 + 2) + 101 * 80),
    ],
)
def test_parameter_counts_are_the_published_ones(name, shape, outputs, parameters):
    assert sum(p.numel() for p in build(name, shape, outputs).parameters()) == parameters


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_bytes_are_pixels(name):
    model, white = build(name, (1, 16, 16), 3), torch.rand(2, 1, 16, 16) < 0.5
    torch.testing.assert_close(model(white.byte() * 255), model(white * 2.0 - 1))


def test_the_lstm_reads_each_window_alone_and_to_its_end():
    torch.manual_seed(0)
    model = build("lstm", [3], 300)
    windows = torch.tensor([[1, 2, 299], [1, 2, 4], [0, 2, 4]], dtype=torch.int16)
    scores = model(windows)
    torch.testing.assert_close(model(windows[1:2].long()), scores[1:2])
    assert len(scores.unique(dim=0)) == 3
    with pytest.raises(TypeError, match="as integers"):
        model(windows.float())


@pytest.mark.parametrize("name", IMAGE_MODELS)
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


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 10), (4, 8, 3)])
def test_the_vit_sees_every_pixel_of_its_own_image_and_no_other(shape):
    torch.manual_seed(0)
    images = torch.randn(2, *shape, requires_grad=True)
    build("vit-tiny", shape, 3)(images)[0, 0].backward()
    assert images.grad[0].all()
    assert not images.grad[1].any()


def test_the_vit_knows_where_a_patch_lies_and_starts_each_layer_differently():
    torch.manual_seed(0)
    model, images = build("vit-tiny", (1, 4, 8), 3), torch.randn(1, 1, 4, 8)
    assert not torch.allclose(model(images), model(images.roll(4, -1)), atol=1e-4)
    layers = [m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer)]
    assert len({layer.linear1.weight.sum().item() for layer in layers}) == 12


@pytest.mark.parametrize(
    ("name", "shape", "outputs", "message"),
    [
        ("cnn", (1, 8, 8), 10, "at least 16×16"),
        ("cnn", (1, 32, 15), 10, "at least 16×16"),
        ("resnet18", (64,), 10, "needs images"),
        ("lstm", (1, 8, 8), 10, "needs windows of text"),
        ("mlp", (), 10, "positive sizes"),
        ("mlp", (0,), 10, "positive sizes"),
        ("linear", (4,), 0, "positive sizes"),
        ("resnet", (3, 32, 32), 10, "Did you mean 'resnet18'"),
    ],
)
def test_impossible_models_are_refused(name, shape, outputs, message):
    with pytest.raises(InputError, match=message):
        build(name, shape, outputs)
