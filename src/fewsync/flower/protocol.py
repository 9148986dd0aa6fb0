"""What the strategy and `train` say to each other, beside the records that stock clients read."""

import json
import logging
import re
import zlib
from dataclasses import asdict, dataclass, field

from flwr.app import ConfigRecord, RecordDict

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout

TASK = "fewsync.task"
"""To a node: its `Task`."""
BROADCAST = "fewsync.broadcast"
"""To a node: what the algorithm sends besides the model, if anything."""
UPDATE = "fewsync.update"
"""From a node: the algorithm's upload and the buffers' changes, in place of a state dict."""

LATEST = -1
"""As `Task.last_used`: the server has kept no record, so the node's latest memory stands."""

# A child of Flower's logger, so that its lines appear wherever Flower's do.
logger = logging.getLogger("flwr.fewsync")


@dataclass(frozen=True)
class Task:
    """What one node is to do in one round."""

    algorithm: str
    layout: int
    arrays_key: str
    examples_key: str
    number: int
    """`Round.number`."""
    lr: float
    last_used: int
    """The `number` of this node's last update that the server used, 0 for none, or `LATEST`."""
    count_only: bool
    """The node is outside the cohort, and is only asked how many examples it has."""
    new_buffers: list[str] = field(default_factory=list)
    """Buffers that a forward pass made in an earlier round, and that a fresh model lacks."""
    as_stock: bool = False
    """Flower's clipping needs the form of its own messages: one config out, a state dict back."""
    personal: list[str] = field(default_factory=list)
    """The patterns of the tensors that the node is to keep."""

    def records(self, config_key: str, config: ConfigRecord) -> dict[str, ConfigRecord]:
        # Without it where it is empty, for nodes that run an older fewsync.
        fields = {name: v for name, v in asdict(self).items() if name != "personal" or v}
        if self.as_stock:
            return {config_key: ConfigRecord({**config, TASK: json.dumps(fields)})}
        return {config_key: config, TASK: ConfigRecord(fields)}

    @staticmethod
    def read(content: RecordDict) -> "Task":
        for key, record in content.config_records.items():
            if key == TASK:
                return Task(**record)  # type: ignore[arg-type]
            if TASK in record:
                return Task(**json.loads(str(record[TASK])))
        raise InputError("fewsync.flower.train answers only a fewsync.flower.Strategy's training.")


def describe(algorithm: Algorithm) -> str:
    """The class and its settings, the same in every process even if a setting is a function."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(algorithm))


def fingerprint(layout: Layout) -> int:
    """Equal for two models whose flat vectors mean the same."""
    shapes = [list(shape) for shape in layout.shapes]
    return zlib.crc32(repr((layout.names, shapes)).encode())
