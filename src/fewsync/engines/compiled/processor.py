"""Describes the CPU that kernels are compiled for."""

import os
import platform
from functools import cache
from typing import NamedTuple

import torch


class Processor(NamedTuple):
    """LLVM's name and features for a CPU, and the size and number of its vector registers."""

    cpu: str
    features: str
    vector_bytes: int
    registers: int

    def lanes(self, dtype: torch.dtype) -> int:
        """Returns how many elements of `dtype` a kernel puts in one vector."""
        return max(4, self.vector_bytes // dtype.itemsize)


@cache
def processor() -> Processor:
    """Describes this CPU. Like torch, it keeps to AVX2 if ATEN_CPU_CAPABILITY is "avx2"."""
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    cpu, listed = binding.get_host_cpu_name(), features.flatten()
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return Processor(cpu, listed, 16, 32)
    if features.get("avx2") and os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":
        return Processor("x86-64-v3", "", 32, 16)
    if features.get("avx512vl"):
        return Processor(cpu, listed, 64, 32)
    return Processor(cpu, listed, 32 if features.get("avx") else 16, 16)
