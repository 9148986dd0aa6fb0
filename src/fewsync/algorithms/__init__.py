"""The algorithms, each defined once, and the parts from which to write another."""

from fewsync.algorithms.interface import Algorithm, Forward, Gradient, Packing, Round, Worker
from fewsync.algorithms.local_steps import Composed, LocalSteps

__all__ = [
    "Algorithm",
    "Composed",
    "Forward",
    "Gradient",
    "LocalSteps",
    "Packing",
    "Round",
    "Worker",
]
