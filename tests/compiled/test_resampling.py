"""Padding from the edges, upsampling, adaptive averages and weight norm, against autograd."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.engines.trace import Unsupported
from tests.compiled.test_operations import Applied, check, compiled
from tests.support import flat

SEQUENCES, IMAGES, VOLUMES = (2, 3, 7), (2, 19, 5, 7), (2, 2, 3, 5, 4)


def channels_last(images):
    return images.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize(
    ("shape", "padding"),
    [
        (SEQUENCES, (6, 2)),
        ((3, 40), (0, 33)),
        (IMAGES, (2, 1, 0, 4)),
        ((3, 5, 7), (-2, 3, 1, -1)),
        (VOLUMES, (1, 2, 3, 0, 2, 1)),
    ],
)
def test_padding(shape, padding, mode):
    check(lambda x: F.pad(x, padding, mode), shape)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("shape", "target"),
    [
        (SEQUENCES, {"size": 40}),
        (IMAGES, {"scale_factor": 2}),
        (IMAGES, {"size": (8, 3)}),
        # These scales pick other places than the ratios of the sizes would.
        (IMAGES, {"scale_factor": (1.7, 2.55)}),
        (VOLUMES, {"scale_factor": (3, 0.5, 1.7)}),
    ],
)
def test_upsampling(shape, target, mode):
    check(partial(F.interpolate, mode=mode, **target), shape)


def test_upsampling_is_refused_where_torch_has_two_answers():
    # Five places become ten, which some of torch's kernels take for a scale of exactly 2.
    with pytest.raises(Unsupported, match="disagree"):
        compiled(Applied(partial(F.interpolate, scale_factor=2.15), [(1, 2, 5)]))


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        (SEQUENCES, [3]),
        (IMAGES, [3, 4]),
        (IMAGES, [7, 9]),
        ((2, 3, 1, 1), [7, 7]),
        ((3, 6, 7), [2, 3]),
        ((2, 3, 6, 8), [3, 2]),
        ((1, 2, 40, 36), [2, 1]),
        (VOLUMES, [2, 3, 3]),
        (VOLUMES, [3, 1, 2]),
    ],
)
def test_adaptive_averages(shape, size):
    pool = getattr(F, f"adaptive_avg_pool{len(size)}d")
    check(lambda x: pool(x, size), shape)


@pytest.mark.parametrize(
    "layer",
    [
        nn.ReflectionPad2d(2),
        nn.ReplicationPad2d(2),
        nn.Upsample(scale_factor=3),
        nn.AdaptiveAvgPool2d((3, 4)),
        nn.AdaptiveAvgPool2d((2, 3)),
    ],
    ids=str,
)
def test_other_layouts(layer):
    check(lambda x: layer(channels_last(x)) * layer(x.mT.contiguous().mT), (2, 19, 4, 6))


@pytest.mark.parametrize(
    ("shape", "dim"), [((4, 19), 0), ((4, 19), 1), (IMAGES, 0), (IMAGES, 1), (IMAGES, 3), ((5,), 0)]
)
def test_weight_norm(shape, dim):
    lengths = [size if axis == dim else 1 for axis, size in enumerate(shape)]
    check(lambda v, g: torch._weight_norm(v, g, dim), shape, lengths)


def test_a_model_of_these_layers_trains_as_on_the_loop():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="replicate"),
        nn.Upsample(scale_factor=2),
        nn.utils.parametrizations.weight_norm(
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")
        ),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Linear(36, 3),
    )
    clients = [(torch.randn(8, 2, 5, 4), torch.randint(3, (8,))) for _ in range(2)]
    run = partial(fewsync.simulate, model, clients, fewsync.FedAvg(lr=0.1), rounds=2, batch_size=4)
    found, expected = run(engine="compiled"), run(engine="loop")
    assert found.engine == "compiled"
    torch.testing.assert_close(flat(found.model), flat(expected.model))
