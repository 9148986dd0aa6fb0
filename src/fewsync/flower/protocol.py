"""What the strategy and `train` say to each other, beside the records that stock clients read."""

import logging
import re
import zlib
from dataclasses import dataclass

from fewsync.algorithms.interface import Algorithm
from fewsync.core.layout import Layout
from fewsync.core.state import State, prefixed

TASK = "fewsync.task"
"""To a node: its `Task`."""
BROADCAST = "fewsync.broadcast"
"""To a node: what the algorithm sends besides the model, if anything."""
UPDATE = "fewsync.update"
"""From a node: the algorithm's upload and the buffers' changes, in place of a state dict."""

# A child of Flower's logger, so that its lines appear wherever Flower's do.
logger = logging.getLogger("flwr.fewsync")


@dataclass(frozen=True)
class Task:
    """One node's orders for one round."""

    algorithm: str
    layout: int
    arrays_key: str
    examples_key: str
    number: int
    """`Round.number`."""
    lr: float
    last_used: int
    """The `number` of this node's last update that the server used, or 0."""
    count_only: bool
    """The node is outside the cohort, and is only asked how many examples it has."""


def as_update(upload: State, buffer_changes: State) -> State:
    return prefixed("upload", upload) | prefixed("buffer", buffer_changes)


def describe(algorithm: Algorithm) -> str:
    """The class and its settings, the same in every process even if a setting is a function."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(algorithm))


def fingerprint(layout: Layout) -> int:
    """Equal for two models whose flat vectors mean the same."""
    shapes = [list(shape) for shape in layout.shapes]
    return zlib.crc32(repr((layout.names, shapes)).encode())
