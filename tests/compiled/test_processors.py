"""The kernels for other CPUs than this one. LLVM builds vectors of any width from those it has."""

import pytest
import torch.nn.functional as F

from fewsync.engines.compiled import jit, processor
from tests.compiled.test_operations import check


@pytest.fixture(params=[(64, 32), (32, 16), (16, 32)], ids=["avx512", "avx2", "neon"])
def other_processor(request, monkeypatch):
    jit.check_compiler()
    other = processor.Processor(*processor.processor()[:2], *request.param)
    monkeypatch.setattr(processor, "Processor", lambda *_: other)
    processor.processor.cache_clear()
    yield
    processor.processor.cache_clear()


def test_every_kind_of_kernel(other_processor):
    def network(x, first, second, dense):
        x = F.group_norm(F.conv2d(x, first / 5, padding=1), 2)
        x = F.gelu(F.conv2d(x, second / 20, padding=1))
        pooled = F.max_pool2d(F.conv2d(x, second / 20), 2).sum()
        return F.linear(x.permute(0, 2, 3, 1).flatten(0, 2), dense / 7).softmax(1) + pooled / 1000

    check(network, (3, 3, 8, 8), (48, 3, 3, 3), (48, 48, 3, 3), (150, 48))
