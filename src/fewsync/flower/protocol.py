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

INSTRUCTIONS = "fewsync.task"
"""To a node: its `Instructions`."""
BROADCAST = "fewsync.broadcast"
"""To a node: what the algorithm sends besides the model, if anything."""
UPDATE = "fewsync.update"
"""From a node: the algorithm's upload and the buffers' changes, in place of a state dict."""

LATEST = -1
"""As `Instructions.last_used`: the server has kept no record, so use the latest memory."""

# A child of Flower's logger, so that its lines appear wherever Flower's do.
logger = logging.getLogger("flwr.fewsync")


@dataclass(frozen=True)
class Instructions:
    """What one node is to do in one round. The fields' names travel, so they must not change."""

    algorithm: str
    """From `describe`. The node checks it against its own."""
    layout: int
    """From `fingerprint`, likewise."""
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
    """Use a stock client's messages, as Flower's clipping needs: one config, one state dict."""
    personal: list[str] = field(default_factory=list)
    """The patterns of the tensors that the node is to keep."""

    def records(self, config_key: str, config: ConfigRecord) -> dict[str, ConfigRecord]:
        # An empty `personal` is left out, since nodes on an older fewsync would reject the field.
        fields = {name: v for name, v in asdict(self).items() if name != "personal" or v}
        if self.as_stock:
            return {config_key: ConfigRecord({**config, INSTRUCTIONS: json.dumps(fields)})}
        return {config_key: config, INSTRUCTIONS: ConfigRecord(fields)}

    @staticmethod
    def read(content: RecordDict) -> "Instructions":
        for key, record in content.config_records.items():
            if key == INSTRUCTIONS:
                return Instructions(**record)  # type: ignore[arg-type]
            if INSTRUCTIONS in record:
                return Instructions(**json.loads(str(record[INSTRUCTIONS])))
        raise InputError("fewsync.flower.train answers only a fewsync.flower.Strategy's training.")


def describe(algorithm: Algorithm) -> str:
    """The class and its settings, the same in every process even if a setting is a function."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(algorithm))


def fingerprint(layout: Layout) -> int:
    """Equal for two models whose flat vectors mean the same."""
    shapes = [list(shape) for shape in layout.shapes]
    return zlib.crc32(repr((layout.names, shapes)).encode())
