"""Lowers traced operations to statements. Each module registers the rules for one family."""

from fewsync.engines.compiled.lowering import (  # noqa: F401
    convolution,
    indexing,
    losses,
    matmul,
    normalisations,
    pointwise,
    pooling,
    reductions,
    resampling,
)
from fewsync.engines.compiled.lowering.rules import Location, Lowering, has_rule

__all__ = ["Location", "Lowering", "has_rule"]
