"""Implements `sync_every="auto"`: the shortest round in which syncs take a tenth of the time."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

logger = logging.getLogger("fewsync")

_WORK_PER_WAIT = 9
_FIRST_ROUND = 4


class Times(NamedTuple):
    """One rank's timings in seconds. Each is 0 until the rank has measured it."""

    step: float = 0.0
    headers: float = 0.0
    """The wait for every rank's header. For the last rank to arrive, this is the latency."""
    transfer: float = 0.0
    local: float = 0.0
    """The time that a sync spends computing, which overlap does not hide."""


def round_lengths(everyone: Sequence[Times], overlap: int, same_for_all: bool) -> list[int] | None:
    """Returns each rank's steps per round, or None if no sync has been timed yet.

    Slower ranks get fewer steps, so that all end together, unless `same_for_all` is true.
    """
    known = [times for times in everyone if times.step and times.transfer]
    if not known:
        return None
    steps = [times.step for times in everyone if times.step]
    step = max(steps) if same_for_all else min(steps)
    network = min(times.headers for times in known) + max(times.transfer for times in known)
    wait = max(times.local for times in known) + max(0.0, network - overlap * step)
    most = max(overlap, math.ceil(_WORK_PER_WAIT * wait / step), round(max(steps) / step))
    return [
        max(1, round(most * step / times.step)) if times.step and not same_for_all else most
        for times in everyone
    ]


class AutoSync:
    """Keeps this rank's recent times, and the `length` of its rounds."""

    def __init__(self, overlap: int) -> None:
        self.length, self._overlap, self._logged = max(_FIRST_ROUND, overlap), overlap, 0
        self.same_for_all = False
        """Whether all ranks take rounds of one length. A loop with its own collectives needs this.

        Rounds of different lengths would deadlock such a loop.
        """
        # A median ignores a pause for evaluation, and the slow first steps.
        self._recent = {name: deque[float](maxlen=3) for name in Times._fields}

    def measured(self, **seconds: float) -> None:
        for name, value in seconds.items():
            self._recent[name].append(value)

    def times(self) -> Times:
        return Times._make(median_low(recent or [0.0]) for recent in self._recent.values())

    def agree(self, everyone: Sequence[Sequence[float]], rank: int, logs: bool = False) -> None:
        """Sets `length` from all ranks' times. Every rank computes the same lengths from them."""
        times = [Times._make(row) for row in everyone]
        if (lengths := round_lengths(times, self._overlap, self.same_for_all)) is None:
            return
        self.length = lengths[rank]
        if logs and abs(max(lengths) - self._logged) > max(1, self._logged / 2):
            self._logged = max(lengths)
            transfer = max(each.transfer for each in times)
            logger.warning(
                "fewsync: a sync takes %.2g s, so sync_every is now %s.",
                transfer,
                lengths[0] if len(set(lengths)) == 1 else f"{lengths}, by rank",
            )
