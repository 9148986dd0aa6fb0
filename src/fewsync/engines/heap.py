"""When glibc gives freed memory back to the system."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_LARGE_BYTES = 16 << 20


def keep_freed_memory() -> None:
    """It hands a freed block back, to fault it in anew at the next step, unless it has seen a
    larger one freed. So free the largest that counts."""
    torch.empty(31 << 20, dtype=torch.uint8)


@contextmanager
def workspaces_kept(model: torch.nn.Module) -> Iterator[None]:
    """That is not enough for autograd on a large or a recurrent model, where page faults take up
    to a third of a step. Only for those are glibc's settings changed, and then set back."""
    is_recurrent = any(isinstance(part, torch.nn.RNNBase) for part in model.modules())
    is_large = sum(parameter.nbytes for parameter in model.parameters()) >= _LARGE_BYTES
    if not (is_recurrent or is_large) or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
    libc.mallopt(mmap_threshold, 32 << 20)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(top_pad, 64 << 20)
    try:
        yield
    finally:
        # The old values cannot be read. These are the ones that glibc settles on by itself in a
        # process that frees large tensors.
        libc.mallopt(trim_threshold, 64 << 20)
        libc.mallopt(top_pad, 128 << 10)
        libc.malloc_trim(0)


def return_freed_memory(model_bytes: int) -> None:
    """It seldom reuses the gaps that copies of a large model leave, as those are aligned."""
    if model_bytes >= _LARGE_BYTES and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
