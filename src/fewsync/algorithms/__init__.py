"""The base classes and building blocks for writing your own algorithm."""

from fewsync.algorithms.interface import (
    Algorithm,
    Forward,
    Gradient,
    Packing,
    Round,
    Upload,
    Worker,
)
from fewsync.algorithms.local_steps import Composed, LocalSteps

__all__ = [
    "Algorithm",
    "Composed",
    "Forward",
    "Gradient",
    "LocalSteps",
    "Packing",
    "Round",
    "Upload",
    "Worker",
]
