"""Winograd's convolution and both its gradients, against torch's direct convolution."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fewsync
from fewsync.engines.compiled import convolutions, layers
from fewsync.engines.compiled.convolutions import winograd
from fewsync.engines.compiled.passes import optimised
from fewsync.engines.compiled.statements import BlockLoop, Transform
from tests.compiled.test_operations import Applied, check, compiled, statements_of
from tests.support import flat, make_clients

POINTS = {(2, 3, 1): 4, (4, 3, 1): 6, (2, 5, 1): 6, (2, 3, 2): 5, (4, 3, 2): 9, (2, 4, 2): 6}
"""By the side of a tile of the result, the filter's side and the stride."""


def tiles_of(function, *shapes):
    """The sides of the tiles of planes that a convolution's statements make."""
    statements = optimised(statements_of(Applied(function, shapes))[1])
    every = [
        s for each in statements for s in (each.body if isinstance(each, BlockLoop) else [each])
    ]
    return {max(len(s.matrix), len(s.matrix[0])) for s in every if isinstance(s, Transform)}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    scheme=st.sampled_from(list(POINTS)),
    by_images=st.booleans(),
    count=st.sampled_from([1, 3, 7]),
    channels=st.tuples(*[st.sampled_from([1, 5, 16, 24])] * 2),
    size=st.tuples(st.integers(5, 15), st.integers(5, 9)),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 1)),
    frozen=st.sampled_from([None, "images", "filters"]),
)
def test_any_sizes(scheme, by_images, count, channels, size, padding, frozen):
    side, taps, stride = scheme

    def convolve(x, weight, bias):
        x, weight = (
            each.detach() if name == frozen else each
            for name, each in (("images", x), ("filters", weight))
        )
        return F.conv2d(x, weight / taps**2, bias, stride, padding)

    shapes = (count, channels[0], *size), (channels[1], channels[0], taps, taps), channels[1:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions, "best_tile", lambda *_: side)
        patch.setattr(winograd, "_keeps_filters", lambda *_: by_images)
        patch.setattr(winograd, "_BLOCK", 10)
        patch.setattr(winograd, "_CHUNK_TILES", 4)
        assert tiles_of(convolve, *shapes) == {POINTS[scheme]}
        check(convolve, *shapes)


@pytest.mark.parametrize(
    ("images", "outputs", "tiles"),
    [((4, 64, 28, 28), 64, {6}), ((50, 512, 2, 2), 512, {4}), ((4, 3, 32, 32), 64, set())],
)
def test_the_tile_follows_the_sizes(images, outputs, tiles):
    found = tiles_of(lambda x, w: F.conv2d(x, w, padding=1), images, (outputs, images[1], 3, 3))
    assert found == tiles


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(64, 48, 3, padding=1),
        lambda: nn.Conv2d(64, 128, 5, bias=False),
        lambda: nn.Conv2d(64, 96, 3, 2, (1, 0)),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_evaluation_gives_torchs_values_in_torchs_layout(layer, layout):
    torch.manual_seed(0)
    convolve, x = layer(), torch.randn(9, 64, 23, 17).to(memory_format=layout)
    before = layers._program.cache_info().misses
    with torch.no_grad():
        expected = convolve(x)
        with layers.CompiledLayers():
            found = convolve(x)
    assert layers._program.cache_info().misses == before + 1
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5, check_stride=True)


def test_a_large_mean_keeps_float32s_precision():
    torch.manual_seed(0)
    model = Applied(lambda x, w: F.conv2d(x + 100, w, padding=1), [(4, 64, 16, 16), (64, 64, 3, 3)])
    found = compiled(model)[1]
    exact = torch.autograd.grad(model.double()(None), model.operands)
    for part, right in zip(found.split([each.numel() for each in exact]), exact, strict=True):
        assert (part - right.flatten()).norm() < 2e-5 * right.norm()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda channels: nn.GroupNorm(2, channels)])
def test_auto_compiles_a_network_of_large_filters_and_agrees_with_the_loop(norm):
    torch.manual_seed(0)
    widths = 3, 64, 256, 256
    parts = [
        layer
        for inputs, outputs in zip(widths, widths[1:], strict=False)  # noqa: RUF007
        for layer in (nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.GELU())
    ]
    model = nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 3))
    clients = make_clients([8, 8], (3, 7, 7), dtype=torch.float32)
    job = {"rounds": 1000, "batch_size": 4, "workers": 1, "callbacks": [lambda *_: True]}
    found, expected = (
        fewsync.simulate(model, clients, fewsync.FedAvg(), engine=engine, **job)
        for engine in ("auto", "loop")
    )
    assert found.engine == "compiled"
    change = flat(expected.model) - flat(model)
    assert (flat(found.model) - flat(expected.model)).norm() < 1e-4 * change.norm()
