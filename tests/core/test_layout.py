import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewsync.core.buffers import buffer_changes, changed_buffers
from fewsync.core.layout import layout_of
from fewsync.core.seeding import scramble

shapes = st.lists(st.lists(st.integers(0, 4), max_size=3), min_size=1, max_size=5)


@settings(derandomize=True, deadline=None)
@given(shapes, st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
def test_views_undo_flatten_for_one_worker_and_for_a_stack(shapes, dtype):
    random = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape[::-1], generator=random).to(dtype) for shape in shapes]
    tensors = [tensor.permute(list(range(tensor.dim()))[::-1]) for tensor in tensors]
    layout = layout_of({str(i): tensor for i, tensor in enumerate(tensors)})
    flat = layout.flatten(tensors)
    assert flat.dtype.itemsize >= 4
    for tensor, view, rows in zip(
        tensors, layout.split(flat), layout.split(flat.expand(2, -1)), strict=True
    ):
        assert torch.equal(view.to(dtype), tensor)
        assert torch.equal(rows[1], view)


def test_integers_round_and_booleans_follow_the_majority():
    before = {"count": torch.tensor(200, dtype=torch.uint8), "flags": torch.tensor([True, False])}
    after = {
        "count": torch.tensor([10, 11, 11], dtype=torch.uint8),
        "flags": torch.tensor([[False, True], [False, False], [True, False]]),
    }
    means = {name: change.mean(0) for name, change in buffer_changes(after, before).items()}
    expected = {"count": torch.tensor(11, dtype=torch.uint8), "flags": torch.tensor([False, False])}
    torch.testing.assert_close(changed_buffers(before, means), expected)


def test_scramble_is_splitmix64_on_integers_and_arrays():
    states, published = [0, 0x9E3779B97F4A7C15], [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert [scramble(state) for state in states] == published
    assert scramble(np.array(states, dtype=np.uint64)).tolist() == published
