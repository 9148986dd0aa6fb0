import pytest
import torch

import fewsync
from fewsync.rounds.compress import BFloat16, Int8
from tests.support import flat, make_clients, make_mlp


def random(size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def sent(codec, values, residuals=None):
    rows = codec.encode(values, "x", {} if residuals is None else residuals)
    return codec.decode(rows)[: len(values)]


def test_bf16_rounds_as_torch_does():
    assert torch.equal(sent(BFloat16(), random(300)), random(300).bfloat16().float())


def test_int8_errs_by_half_a_level_of_each_block():
    values = torch.cat([random(256), 1e-6 * random(256), torch.zeros(256)])
    errors = (sent(Int8(), values) - values).view(3, 256).abs().amax(1)
    assert (errors <= values.view(3, 256).abs().amax(1) / 253).all()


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


def test_a_non_finite_upload_stays_non_finite():
    values = random(256).index_fill_(0, torch.tensor(3), torch.nan)
    assert not sent(Int8(), values).isfinite().all()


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
