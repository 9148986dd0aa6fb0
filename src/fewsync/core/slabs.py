"""Cuts a long vector into slabs, so that working on it needs no temporary as large as a model."""

import math

from torch import Tensor

_FITS_CACHE = 1 << 18
_MIN_ON_GPU = 1 << 24
_MAX_SLABS_ON_GPU = 16


def slab_length(vector: Tensor, unit: int, on_cpu: int = _FITS_CACHE) -> int:
    """Returns the length at which to split the last axis of `vector`, as a multiple of `unit`.

    On a CPU, a slab has about `on_cpu` values, so that by default it stays in the cache from one
    operation to the next. On a GPU, each operation is a launch, so the number of slabs is limited.
    """
    values = on_cpu if vector.is_cpu else max(_MIN_ON_GPU, vector.numel() / _MAX_SLABS_ON_GPU)
    return unit * math.ceil(values / unit / max(1, math.prod(vector.shape[:-1])))
