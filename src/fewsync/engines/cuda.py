"""What training on an NVIDIA GPU needs: kernels that repeat, and CUDA graphs to launch them."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.utils.deterministic
from torch import Tensor

from fewsync.engines.replay import Replay
from fewsync.engines.trace import NoShortcut

_STREAMS = 8


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Asks torch for GPU kernels that give the same bits every time, as exact resuming needs.

    torch warns of any operation that has no such kernel.
    """
    if device.type != "cuda":
        yield
        return
    cudnn, memory = torch.backends.cudnn, torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    before = cudnn.benchmark, memory.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode(mode or "warn")
    cudnn.benchmark = memory.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, memory.fill_uninitialized_memory = before  # type: ignore[attr-defined]


class CudaGraphs:
    """Runs each `Replay` as a CUDA graph, so that the host launches a whole pass in one call.

    If `stacks`, all the clients share each kernel. Otherwise every client has its own kernels, and
    several clients run side by side on separate streams. That is faster for convolutions, which a
    stack turns into grouped ones.
    """

    def __init__(self, stacks: bool) -> None:
        self._stacks = stacks
        self._streams: list[_Stream] = []

    def __call__(
        self, replay: Replay, at: Tensor, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns what calling `replay` does."""
        width = len(at) if self._stacks and not replay.unbatchable else 1
        starts = range(0, len(at), width)
        while len(self._streams) < min(len(starts), _STREAMS):
            self._streams.append(_Stream(at.device))
        streams, main = self._streams[: len(starts)], torch.cuda.current_stream(at.device)
        losses, gradients = at.new_empty(len(at)), at.new_empty(at.shape)
        for each in streams:
            each.stream.wait_stream(main)
        try:
            for number, start in enumerate(starts):
                each, rows = streams[number % len(streams)], slice(start, start + width)
                with torch.cuda.stream(each.stream):
                    own = [x[rows] for x in inputs]
                    each.run(replay, at[rows], own, losses[rows], gradients[rows])
        finally:
            for each in streams:
                main.wait_stream(each.stream)
        return losses, gradients


class _Stream:
    """The CUDA graphs of one stream. They run in turn, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._vectors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._graphs: dict[Hashable, tuple[Callable[[], None], list[Tensor]]] = {}

    def run(
        self, replay: Replay, at: Tensor, inputs: list[Tensor], losses: Tensor, gradients: Tensor
    ) -> None:
        # A graph has fixed shapes and addresses. Stacks are rounded up to a power of two, so that
        # few graphs are needed. The spare rows hold earlier clients, and are never read.
        count = len(at)
        size = 1 << (count - 1).bit_length()
        if size not in self._vectors:
            weights = _padded(at, size)
            self._vectors[size] = weights, at.new_empty(size), torch.empty_like(weights)
        weights, own_losses, own_gradients = self._vectors[size]
        weights[:count].copy_(at)
        if (key := (replay, size, _precision())) not in self._graphs:
            fixed = [_padded(x, size) for x in inputs]
            work = partial(_replay_into, replay, weights, fixed, own_losses, own_gradients)
            is_on_gpu = replay.graph.trace.devices == {at.device}
            self._graphs[key] = self._captured(work) if is_on_gpu else work, fixed
        launch, fixed = self._graphs[key]
        for place, values in zip(fixed, inputs, strict=True):
            place[:count].copy_(values)
        launch()
        for place, buffer in zip(fixed, inputs[: len(replay.graph.buffers)], strict=False):
            buffer.copy_(place[:count])
        losses.copy_(own_losses[:count])
        gradients.copy_(own_gradients[:count])

    def _captured(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns `work` itself if it makes the host wait, which a CUDA graph cannot do."""
        try:
            with _waiting_forbidden():
                work()  # This also lets cuBLAS and cuDNN set themselves up.
        except NoShortcut:
            return work
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay


def _precision() -> Hashable:
    """Returns torch's TF32 settings. A CUDA graph keeps the kernels that they chose."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # torch 2.9 and later
        return matmul.fp32_precision, cudnn.conv.fp32_precision
    return matmul.allow_tf32, cudnn.allow_tf32


def _padded(rows: Tensor, size: int) -> Tensor:
    return rows[:1].expand(size, *rows.shape[1:]).clone(memory_format=torch.contiguous_format)


def _replay_into(replay: Replay, at: Tensor, inputs: list[Tensor], *outputs: Tensor) -> None:
    for output, values in zip(outputs, replay(at, inputs), strict=True):
        output.copy_(values)


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
