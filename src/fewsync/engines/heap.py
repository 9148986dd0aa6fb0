"""When glibc gives freed memory back to the system. No setting of its is changed."""

import ctypes
import platform

import torch

_LARGE_BYTES = 16 << 20


def keep_freed_memory() -> None:
    """It hands a freed block back, to fault it in anew at the next step, unless it has seen a
    larger one freed. So free the largest that counts."""
    torch.empty(31 << 20, dtype=torch.uint8)


def return_freed_memory(model_bytes: int) -> None:
    """It seldom reuses the gaps that copies of a large model leave, as those are aligned."""
    if model_bytes >= _LARGE_BYTES and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
