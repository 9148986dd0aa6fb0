import math

import pytest
import torch

import fewsync
from benchmarks.sync_cost import Launches
from fewsync.rounds import compress
from fewsync.rounds.compress import BFloat16, Int8, Uplink
from tests.support import flat, make_clients, make_mlp


def random(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def sent(codec, values, residuals=None):
    rows = codec.encode(values, "x", {} if residuals is None else residuals)
    return codec.decode(rows)[: len(values)]


def test_bf16_rounds_as_torch_does():
    assert torch.equal(sent(BFloat16(), random(300)), random(300).bfloat16().float())


def plain_int8(values, residual):
    """Returns what arrives and the new residual, a block at a time."""
    arrived, errors = [], []
    for own, carried in zip(values.split(256), residual.split(256), strict=True):
        wanted = (own + carried).float()
        if own.min() >= 0:
            wanted = wanted.maximum(own.float() / 2)
            levels = ((wanted / wanted.max()).log2() * 6 + 127).round().clamp(min=-127)
            arrived.append((((levels - 127) / 6).exp2() * wanted.max()).where(wanted > 0, 0))
        else:
            scale = wanted.abs().max()
            arrived.append((wanted / scale * 127).round() * (scale / 127))
        errors.append(wanted - arrived[-1])
    return torch.cat(arrived), torch.cat(errors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("slab", [256, 768])
def test_int8_equals_a_plain_loop_over_the_blocks(dtype, slab, monkeypatch):
    monkeypatch.setattr(compress, "slab_length", lambda *_: slab)
    squares = (random(256) * 8).exp().index_fill(0, torch.tensor(9), 0)
    blocks = random(256), squares, torch.zeros(256), 1e-6 * random(256 + 64)
    values, residuals, residual = torch.cat(blocks).to(dtype), {}, torch.zeros(4 * 256 + 64)
    for factor in (1, 1e-3, -1):
        expected, residual = plain_int8(values * factor, residual)
        old, before = residuals.get("x", residual), residuals.get("x", residual).clone()
        assert torch.equal(sent(Int8(), values * factor, residuals), expected)
        assert torch.equal(residuals["x"], residual)
        assert torch.equal(old, before)


@pytest.mark.parametrize("compression", ["bf16", "int8"])
@pytest.mark.parametrize("size", [0, 1, 700])
def test_rows_add_up_in_order(compression, size, monkeypatch):
    monkeypatch.setattr(compress, "slab_length", lambda *_: 512)
    uplink = Uplink(compression)
    rows = torch.stack([uplink.codec.encode(random(size, seed), "x", {}) for seed in range(3)])
    total = uplink.codec.decode_sum(rows, torch.empty(256 * math.ceil(size / 256)).double())
    assert torch.equal(total, sum(uplink.codec.decode(own).double() for own in rows))


def test_a_larger_model_takes_no_more_launches():
    counts = []
    for size in (1 << 28, 1 << 33):
        values = torch.empty(size, device="meta")
        with Launches() as launches:
            sent(Int8(), values)
        counts.append(launches.count)
    assert counts[0] == counts[1] < 1200


def test_error_feedback_loses_nothing_in_the_long_run():
    values, residuals = torch.cat([torch.tensor([-100.0]), 0.01 * random(299)]), {}
    total = sum(sent(Int8(), values, residuals) for _ in range(200))
    torch.testing.assert_close(total + residuals["x"], 200 * values, rtol=1e-4, atol=1e-3)
    assert not sent(Int8(), values)[1:256].any()


def test_second_moments_keep_their_size_and_sign():
    residuals = {}
    v = (random(512) * 3).exp()
    assert ((sent(Int8(), v, residuals) / v - 1).abs() < 0.06).all()
    assert (sent(Int8(), v / 1000, residuals) > 0).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_upload_stays_non_finite(bad):
    for values in (random(256), random(256).abs()):
        assert not sent(Int8(), values.index_fill_(0, torch.tensor(3), bad)).isfinite().all()


@pytest.mark.parametrize(("compression", "block_bytes"), [("bf16", 512), ("int8", 260)])
def test_the_simulator_counts_compressed_bytes_and_still_trains(compression, block_bytes):
    model, clients = make_mlp(width=100).float(), make_clients([20] * 4, dtype=torch.float32)
    exact, coarse = (
        fewsync.simulate(model, clients, fewsync.LocalAdam(), rounds=10, compression=each)
        for each in (None, compression)
    )
    assert coarse.history[0]["bytes_up"] == 4 * 3 * 4 * block_bytes  # 803 values fill 4 blocks
    error = (flat(coarse.model) - flat(exact.model)).norm()
    assert 0 < error < 0.03 * (flat(exact.model) - flat(model)).norm()
