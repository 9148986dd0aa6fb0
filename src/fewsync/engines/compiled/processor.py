"""The CPU that kernels are written for."""

import os
import platform
from functools import cache
from typing import NamedTuple

import torch


class Processor(NamedTuple):
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    def lanes(self, dtype: torch.dtype) -> int:
        return max(4, self.vector_bytes // dtype.itemsize)


@cache
def processor() -> Processor:
    """This CPU, or less of it if torch's own ATEN_CPU_CAPABILITY says so."""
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
