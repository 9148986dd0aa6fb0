"""CUDA graphs give what the same kernels give without them, and never hold a stale value."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fewsync.engines.choice import Chooser
from fewsync.engines.cuda_graphs import _Pass, _Stream, _waits
from tests.cuda.support import SIZES, make_cnn, make_transformer, needs_a_gpu, run
from tests.support import assert_same_model, flat, make_mlp

pytestmark = needs_a_gpu
JOBS = {
    "mlp": lambda: {"model": make_mlp(nn.Dropout())},
    "cnn": lambda: {"model": make_cnn(), "shape": (2, 8, 8)},
    "transformer": lambda: {"model": make_transformer(6), "shape": (6, 4)},
}


@pytest.fixture
def replays(monkeypatch):
    """A list that grows by one whenever a CUDA graph is launched."""
    replay, seen = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


@pytest.fixture(params=[True, False], ids=["shared kernels", "own kernels"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(Chooser, "_shares_kernels", lambda *_: request.param)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("job", JOBS)
def test_graphs_equal_the_loop_on_a_cpu(job, replays):
    options = JOBS[job]() | {"sizes": SIZES * 4, "clients_per_round": 13}
    found = run("fedsam", device="cuda", engine="batched", **options)
    assert replays
    assert_same_model(found.model, run("fedsam", engine="loop", **options).model, 1e-7)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("job", JOBS)
def test_a_graph_changes_no_bit(job, monkeypatch):
    options = JOBS[job]() | {"sizes": SIZES * 3, "device": "cuda", "engine": "batched"}
    options["model"].float()
    found = run(**options).model
    monkeypatch.setattr(_Stream, "_launch", lambda stream, fixed: fixed())
    assert_same_model(found, run(**options).model, tolerance=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_tensor_that_a_callback_changes_is_read_again(device, replays):
    def trained(engine):
        scale = torch.tensor(1.0, device=device)
        options = {
            "loss": lambda output, target: F.cross_entropy(output * scale, target),
            "callbacks": [lambda record, model: scale.mul_(0.5)],
        }
        return run(device="cuda", engine=engine, **options).model

    assert_same_model(trained("batched"), trained("loop"), 1e-7)
    assert bool(replays) == (device == "cuda")


def test_a_pass_that_makes_the_host_wait_is_not_captured(replays, monkeypatch):
    ones, call = torch.ones(3, device="cuda"), _Pass.__call__
    assert not _waits(ones.sum)
    monkeypatch.setattr(_Pass, "__call__", lambda fixed: (call(fixed), ones.tolist()))
    assert_same_model(run(device="cuda", engine="batched").model, run().model, 1e-7)
    assert not replays


@pytest.mark.falls_back
def test_a_failed_capture_leaves_a_gpu_that_works(monkeypatch, caplog):
    ones, call = torch.ones(3, device="cuda"), _Pass.__call__
    monkeypatch.setattr(_Pass, "__call__", lambda fixed: (call(fixed), ones.tolist()))
    monkeypatch.setattr("fewsync.engines.cuda_graphs._waits", lambda work: work())
    found = run(device="cuda")
    assert found.engine == "loop"
    assert "cannot capture" in caplog.text
    assert_same_model(found.model, run().model, 1e-7)
    assert torch.rand(9, device="cuda").std() > 0
    monkeypatch.undo()
    assert_same_model(run(device="cuda", engine="batched").model, found.model, 1e-7)


def test_a_run_is_not_disturbed_by_the_end_of_other_graphs():
    def other_runs(record, model):
        for _ in range(4):  # torch has 32 streams, so some of these runs share the first run's.
            run(model=make_cnn().float(), **job | {"rounds": 1})
        gc.collect()
        torch.cuda.empty_cache()

    job = {"shape": (2, 8, 8), "sizes": [8] * 9, "rounds": 3, "device": "cuda", "engine": "batched"}
    found, expected = (
        run(model=make_cnn().float(), callbacks=callbacks, **job).model
        for callbacks in ([other_runs], [])
    )
    assert torch.equal(flat(found), flat(expected))


def test_runs_give_their_memory_back():
    def reserved():
        run(model=make_cnn().float(), shape=(2, 8, 8), device="cuda", engine="batched")
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    first, *later = (reserved() for _ in range(4))
    assert max(later) <= first + (8 << 20)
