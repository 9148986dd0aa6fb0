"""The records that `Strategy` and `train` exchange, besides those that stock clients read."""

import logging
import re
import zlib
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass

from flwr.app import ConfigRecord, RecordDict
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, takes_uploads
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout

INSTRUCTIONS = "fewsync.task"
"""The key of the record that carries a node's `Instructions`."""
BROADCAST = "fewsync.broadcast"
"""The key of the record with whatever the algorithm sends to a node besides the model."""
UPDATE = "fewsync.update"
"""The key of a node's upload and buffer changes, which it sends instead of a state dict."""
LOST = "fewsync.lost"
"""The key of an empty record that a node sends if it lacks the memory that the server expects."""
CLIENT = "fewsync.client"
"""The key of the record in which a node gives its own "index", if its configuration has one."""

LATEST = -1
"""The `Instructions.last_used` that tells a node to use its latest memory, for lack of a record."""

# A child of Flower's logger, so that its lines appear wherever Flower's do.
logger = logging.getLogger("flwr.fewsync")


@dataclass(frozen=True)
class Instructions:
    """What one node is to do in one round."""

    algorithm: str
    """The server's algorithm, from `describe`, which the node checks against its own."""
    layout: int
    """The `fingerprint` of the server's model, which the node checks against its own."""
    arrays_key: str
    examples_key: str
    number: int
    """The round's number, as in `Round.number`."""
    lr: float
    last_used: int
    """The `number` of this node's last update that the server used, 0 for none, or `LATEST`."""
    count_only: bool
    """Whether the node is outside the cohort, and is only asked how many examples it has."""
    new_buffers: list[str]
    """Buffers that a forward pass made in an earlier round, and that a fresh model lacks."""
    personal: list[str]
    """The patterns of the tensors that the node is to keep."""
    pool: int
    """The id of the server's `Pool`. A node resets any memory that it saved under another id."""
    client: int = 0
    """The node's `Worker.client`, unless its own configuration has a "partition-id"."""

    def records(self, config_key: str, config: ConfigRecord) -> dict[str, ConfigRecord]:
        return {config_key: config, INSTRUCTIONS: ConfigRecord(asdict(self))}

    @staticmethod
    def read(content: RecordDict) -> "Instructions":
        if INSTRUCTIONS in content.config_records:
            return Instructions(**content.config_records[INSTRUCTIONS])  # type: ignore[arg-type]
        raise InputError("fewsync.flower.train answers only a fewsync.flower.Strategy's training.")


def needs_indices(algorithm: Algorithm) -> bool:
    """Returns whether the algorithm tells clients apart, so that each node needs its own index."""
    return "client" in algorithm.asks_for or takes_uploads(algorithm)


def describe(algorithm: Algorithm) -> str:
    """Returns the algorithm's repr without memory addresses, which differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(algorithm))


def check_same_trainable(
    parameters: Iterable[tuple[str, Tensor]], trained: Collection[str]
) -> None:
    """Refuses a parameter that was frozen or unfrozen after both sides agreed on `trained`."""
    for name, parameter in parameters:
        if parameter.requires_grad != (name in trained):
            raise InputError(
                f"{name} was {'unfrozen' if parameter.requires_grad else 'frozen'} during the run, "
                "but a Strategy trains the parameters that it began with. Make a new Strategy from "
                "the changed model, and change the nodes' models alike."
            )


def fingerprint(layout: Layout) -> int:
    """Returns a checksum of the parameters' names and shapes, to compare two models' layouts."""
    shapes = [list(shape) for shape in layout.shapes]
    return zlib.crc32(repr((layout.names, shapes)).encode())
