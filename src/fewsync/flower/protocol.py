"""What the strategy and `train` say to each other, beside the records that stock clients read."""

import logging
import re
import zlib
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field

from flwr.app import ConfigRecord, RecordDict
from torch import Tensor

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout

INSTRUCTIONS = "fewsync.task"
"""To a node: its `Instructions`."""
BROADCAST = "fewsync.broadcast"
"""To a node: what the algorithm sends besides the model, if anything."""
UPDATE = "fewsync.update"
"""From a node: the algorithm's upload and the buffers' changes, in place of a state dict."""
LOST = "fewsync.lost"
"""From a node: an empty record, if it lacked the memory that the server expected it to have."""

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
    personal: list[str] = field(default_factory=list)
    """The patterns of the tensors that the node is to keep."""
    pool: int = 0
    """If this is not what the node's memory was made under, the algorithm's memory starts anew."""

    def records(self, config_key: str, config: ConfigRecord) -> dict[str, ConfigRecord]:
        # Unused fields are left out, since nodes on an older fewsync would reject them.
        fields = {n: v for n, v in asdict(self).items() if v or n not in ("personal", "pool")}
        return {config_key: config, INSTRUCTIONS: ConfigRecord(fields)}

    @staticmethod
    def read(content: RecordDict) -> "Instructions":
        if INSTRUCTIONS in content.config_records:
            return Instructions(**content.config_records[INSTRUCTIONS])  # type: ignore[arg-type]
        raise InputError("fewsync.flower.train answers only a fewsync.flower.Strategy's training.")


def describe(algorithm: Algorithm) -> str:
    """The class and its settings, the same in every process even if a setting is a function."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(algorithm))


def check_same_trainable(
    parameters: Iterable[tuple[str, Tensor]], trained: Collection[str]
) -> None:
    """Refuse a parameter that was frozen or unfrozen since both sides agreed on the `trained`."""
    for name, parameter in parameters:
        if parameter.requires_grad != (name in trained):
            raise InputError(
                f"{name} was {'unfrozen' if parameter.requires_grad else 'frozen'} during the run, "
                "but a Strategy trains the parameters that it began with. Make a new Strategy from "
                "the changed model, and change the nodes' models alike."
            )


def fingerprint(layout: Layout) -> int:
    """Equal for two models whose flat vectors mean the same."""
    shapes = [list(shape) for shape in layout.shapes]
    return zlib.crc32(repr((layout.names, shapes)).encode())
