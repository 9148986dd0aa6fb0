"""Controls when glibc's allocator returns freed memory to the system."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_LARGE_BYTES = 16 << 20


def keep_freed_memory() -> None:
    """Makes glibc keep freed blocks, instead of returning them and faulting them in at each step.

    glibc keeps blocks up to the size of the largest that it has seen freed, to a limit of 32 MiB.
    This function therefore allocates and frees a block just under that limit.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


@contextmanager
def workspaces_kept(model: torch.nn.Module) -> Iterator[None]:
    """Makes glibc keep more freed memory while a large or a recurrent model trains.

    For those models `keep_freed_memory` is not enough, and page faults take up to a third of a
    step. glibc's settings are changed only for them, and are set back afterwards.
    """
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
    """Returns the heap's free memory to the system, if the model is large.

    glibc seldom reuses the gaps that copies of a large model leave, because those copies are
    aligned.
    """
    if model_bytes >= _LARGE_BYTES and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
