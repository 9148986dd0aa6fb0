"""From traced operations to statements. Each module registers the rules for a family of them."""

from fewsync.engines.compiled.lowering import (  # noqa: F401
    convolution,
    indexing,
    losses,
    normalisations,
    pointwise,
    pooling,
    products,
    reductions,
    resampling,
)
from fewsync.engines.compiled.lowering.rules import Lowering, Place, has_rule

__all__ = ["Lowering", "Place", "has_rule"]
