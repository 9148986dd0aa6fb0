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
from fewsync.core.layers import model_layout
from fewsync.core.layout import Layout

__all__ = [
    "Algorithm",
    "Composed",
    "Forward",
    "Gradient",
    "Layout",
    "LocalSteps",
    "Packing",
    "Round",
    "Upload",
    "Worker",
    "model_layout",
]
