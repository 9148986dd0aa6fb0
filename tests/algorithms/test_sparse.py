import pytest
import torch

import fewsync
from benchmarks.sync_cost import Launches
from fewsync.algorithms import sparse, sparseloco
from fewsync.algorithms.interface import Round, Worker
from fewsync.algorithms.sparse import CHUNK, Sparse
from fewsync.core.errors import InputError
from tests.contracts.reference import largest_quantised


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def sent_and_error(change):
    worker = Worker(torch.zeros_like(change), change.clone(), {}, {}, Round(1, 0.1))
    worker.memory["error"] = error = torch.zeros_like(change)
    return fewsync.SparseLoCo().finish(worker)["delta"], error


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(sparse, "slab_length", lambda *_: CHUNK)
    monkeypatch.setattr(sparseloco, "slab_length", lambda *_: 2 * CHUNK)


def test_each_worker_of_a_stack_sends_its_own_largest(small_slabs):
    change = random(2, 3 * CHUNK + 70)
    change[1, CHUNK + 9 : 2 * CHUNK] = 0
    sent, error = sent_and_error(change)
    for own, found in zip(change, sent, strict=True):
        torch.testing.assert_close(found, largest_quantised(own, 1 / 32, 2), rtol=1e-14, atol=0)
        assert torch.equal(found, sent_and_error(own)[0])
    assert torch.equal(error, change - sent)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_ties_fall_as_in_topk(dtype):
    values = random(2, CHUNK).mul(2).round().to(dtype)
    places = values.abs().topk(128, sorted=False).indices
    expected = torch.zeros_like(values).scatter(1, places, values.gather(1, places))
    assert torch.equal(Sparse(1 / 32, None).largest(values, torch.empty_like(values)), expected)


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_arrives_so(bad):
    sent, _ = sent_and_error(random(CHUNK + 70).index_fill(0, torch.tensor(5), bad))
    packing = Sparse(1 / 32, 2)
    arrived = packing.add(packing.pack(sent)[None], torch.zeros_like(sent))
    assert not arrived[5].isfinite()
    assert arrived[CHUNK:].isfinite().all()


@pytest.mark.parametrize("bits", [1, 2, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [0, 1, 2 * CHUNK + 70])
def test_messages_add_up_exactly(size, dtype, bits, small_slabs):
    values, packing = random(3, size).to(dtype), Sparse(0.003, bits)
    values[1, 4:], values[2] = 0, 0
    sent = packing.largest(values, torch.empty_like(values))
    messages = torch.stack([packing.pack(own) for own in sent])
    assert messages.shape[1] == packing.nbytes(sent[0])
    assert torch.equal(packing.add(messages, values[0].clone()), values[0] + sent[0] + sent[1])


@pytest.mark.parametrize(
    ("bits", "values"), [(None, [1, 1, 1, 1]), (1, [1, 0, -2, 0]), (2, [1, 2, 0, 3])]
)
def test_an_upload_that_does_not_fit_is_refused(bits, values):
    with pytest.raises(InputError, match="more values, or more magnitudes"):
        Sparse(0.75, bits).pack(torch.tensor(values).float())


def test_a_larger_model_takes_no_more_launches():
    counts = []
    for size in (1 << 28, 1 << 33):
        change = torch.empty(size, device="meta")
        with Launches() as launches:
            sent_and_error(change)
        counts.append(launches.count)
    assert counts[0] == counts[1] < 500
