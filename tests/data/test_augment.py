from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch

from fewsync.core.errors import InputError
from fewsync.data import FlipCrop


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_outcomes_are_flips_and_crops_at_the_stated_rates():
    image = np.arange(1, 41, dtype=np.float32).reshape(2, 4, 5)
    expected = {}
    for view, top, left in product([image, image[..., ::-1]], range(3), range(3)):
        crop = np.pad(view, [(0, 0), (1, 1), (1, 1)])[:, top : top + 4, left : left + 5]
        expected[crop.tobytes()] = (1 / 9 + (top == left == 1)) / 4
    batch = FlipCrop(padding=1)(torch.tensor(image).expand(20_000, 2, 4, 5), seeded(0))
    counts = Counter(example.tobytes() for example in batch.numpy())
    assert {key: n / 20_000 for key, n in counts.items()} == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("size", [0, 1, 9])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_each_example_keeps_its_place(size, dtype):
    inputs = torch.arange(1, size + 1).view(-1, 1, 1, 1).expand(-1, 3, 6, 6).to(dtype)
    for seed in range(6):
        batch = FlipCrop()(inputs, seeded(seed))
        assert (batch.shape, batch.dtype) == (inputs.shape, dtype)
        assert batch.amax((1, 2, 3)).tolist() == list(range(1, size + 1))


def test_only_the_generator_is_used_or_changed():
    inputs = torch.randn(16, 3, 8, 8, generator=seeded(0))
    original, state = inputs.clone(), torch.get_rng_state()
    first, again, other = (FlipCrop()(inputs, seeded(seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(inputs, original)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("padding", [0, 2])
def test_the_memory_layout_does_not_matter(padding):
    inputs = torch.randn(10, 5, 6, 3, generator=seeded(0))[2:].permute(0, 3, 1, 2)
    augment = FlipCrop(padding)
    assert torch.equal(augment(inputs, seeded(0)), augment(inputs.contiguous(), seeded(0)))


def test_nothing_is_read_back_from_the_device():
    # A meta tensor has no values, so any read would raise.
    assert FlipCrop()(torch.empty(8, 3, 8, 8, device="meta"), seeded(0)).is_meta


def test_wrong_arguments_are_refused():
    with pytest.raises(InputError, match="padding"):
        FlipCrop(-1)
    with pytest.raises(InputError, match="NCHW"):
        FlipCrop()(torch.zeros(8, 64), seeded(0))
