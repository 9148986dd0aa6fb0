"""The random draws of a measurement."""

from enum import IntEnum


class Stream(IntEnum):
    """Independent streams of one seed, numbered apart from those of training."""

    SAMPLE = 101
    BATCH = 102
    DIRECTIONS = 103
    LANCZOS = 104
    PROBES = 105
