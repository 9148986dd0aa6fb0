"""Runs a `Replay` as a CUDA graph, so that the host launches a whole pass in one call.

Python takes longer to launch a small kernel than a GPU takes to run it. A CUDA graph records the
launches once, with fixed shapes and addresses, and then repeats them without Python.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.engines.replay import Replay
from fewsync.engines.trace import Unsupported, first_line

_MAX_STREAMS = 8
_SETTINGS_LOCK = threading.Lock()
"""Preparing a graph changes settings of the whole process, which the GPUs' threads share."""


class CudaGraphs:
    """Differentiates a stack of clients on one GPU.

    If `shares_kernels` is true, each kernel works on all the clients. Otherwise every client has
    kernels of its own, and several clients run side by side on separate streams.
    """

    def __init__(self, shares_kernels: bool) -> None:
        self._shares_kernels = shares_kernels
        self._streams: list[_Stream] = []

    def __call__(
        self, replay: Replay, at: Tensor, inputs: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns what ``replay(at, inputs)`` would. Only the buffers among `inputs` change."""
        width = len(at) if self._shares_kernels else 1
        losses, gradients = at.new_empty(len(at)), at.new_empty(at.shape)
        parts = list(zip(*(x.split(width) for x in (at, losses, gradients, *inputs)), strict=True))
        while len(self._streams) < min(len(parts), _MAX_STREAMS):
            self._streams.append(_Stream(at.device))
        streams, main = self._streams[: len(parts)], torch.cuda.current_stream(at.device)
        for each in streams:
            each.stream.wait_stream(main)
        try:
            for number, part in enumerate(parts):
                each = streams[number % len(streams)]
                with torch.cuda.stream(each.stream):
                    each.run(replay, *part)
        finally:
            for each in streams:
                main.wait_stream(each.stream)
        return losses, gradients


@dataclass
class _Pass:
    """A forward and backward pass whose inputs and outputs stay at fixed addresses."""

    replay: Replay
    at: Tensor
    losses: Tensor
    gradients: Tensor
    inputs: list[Tensor]
    can_be_captured: bool | None = None
    """This is None until the pass has run once."""
    graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        losses, gradients = self.replay(self.at, self.inputs)
        self.losses.copy_(losses)
        self.gradients.copy_(gradients)


class _Stream:
    """The passes that run on one stream. They run in turn, so they share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._vectors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self._passes: dict[Hashable, _Pass] = {}

    def run(
        self, replay: Replay, at: Tensor, losses: Tensor, gradients: Tensor, *inputs: Tensor
    ) -> None:
        """Writes the clients' `losses` and `gradients`, and updates the buffers among `inputs`."""
        count, buffers = len(at), len(replay.graph.buffers)
        fixed = self._pass_for(replay, at, inputs)
        rows = [x if len(x) == count else x[:count] for x in (fixed.at, *fixed.inputs)]
        _copy(rows, (at, *inputs))
        self._launch(fixed)
        results = fixed.losses[:count], fixed.gradients[:count], *rows[1 : 1 + buffers]
        _copy((losses, gradients, *inputs[:buffers]), results)

    def _pass_for(self, replay: Replay, at: Tensor, inputs: Sequence[Tensor]) -> _Pass:
        # Stacks are rounded up to a power of two, so that few graphs are needed. The spare rows
        # hold earlier clients, and their results are never read.
        size = 1 << (len(at) - 1).bit_length()
        if size not in self._vectors:
            weights = _repeated(at[0], size)
            self._vectors[size] = weights, at.new_empty(size), torch.empty_like(weights)
        if (key := (replay, size, _precision())) not in self._passes:
            fixed = [_repeated(x[0], size) for x in inputs]
            self._passes[key] = _Pass(replay, *self._vectors[size], fixed)
        return self._passes[key]

    def _launch(self, fixed: _Pass) -> None:
        """Runs a pass plainly the first time, which sets up cuDNN, and as a graph after that."""
        if fixed.can_be_captured is None:
            # A graph would freeze the value of a tensor on the host, and cannot wait for the GPU.
            is_on_gpu = fixed.replay.graph.trace.devices == {fixed.at.device}
            fixed.can_be_captured = not _waits(fixed) and is_on_gpu
        elif not fixed.can_be_captured:
            fixed()
        else:
            fixed.graph = fixed.graph or self._captured(fixed)
            fixed.graph.replay()

    def _captured(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        try:
            with _SETTINGS_LOCK, _fit_for_capture():
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            raise Unsupported(f"CUDA cannot capture its kernels ({first_line(error)})") from error
        return graph


@contextmanager
def _fit_for_capture() -> Iterator[None]:
    """Keeps a new graph from depending on, or being disturbed by, the end of an older graph."""
    with ExitStack() as restore:
        # Destroying a graph during a capture, as the garbage collector might, spoils the capture.
        if gc.isenabled():
            gc.disable()
            restore.callback(gc.enable)
        # torch frees a stream's cuBLAS workspace when any graph of that stream is destroyed, even
        # if others still use it. A workspace that is made during the capture lies in our own pool.
        torch._C._cuda_clearCublasWorkspaces()
        restore.callback(torch._C._cuda_clearCublasWorkspaces)
        yield


def _waits(work: Callable[[], None]) -> bool:
    """Runs `work`, and returns whether it made the host wait for the GPU."""
    with _SETTINGS_LOCK, warnings.catch_warnings(record=True, action="always") as caught:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(before or "warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _precision() -> Hashable:
    """Returns torch's TF32 settings. A CUDA graph keeps the kernels that they chose."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # torch 2.9 and later
        return matmul.fp32_precision, cudnn.conv.fp32_precision
    return matmul.allow_tf32, cudnn.allow_tf32


def _repeated(row: Tensor, count: int) -> Tensor:
    return row.expand(count, *row.shape).clone(memory_format=torch.contiguous_format)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source into its target, with one call for each dtype."""
    for dtype in {target.dtype for target in targets}:
        alike = [[x for x in tensors if x.dtype == dtype] for tensors in (targets, sources)]
        torch._foreach_copy_(alike[0], alike[1])
