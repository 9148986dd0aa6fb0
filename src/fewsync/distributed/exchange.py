"""The part of a sync that crosses the link: ranks say where they stand, and add up their updates.

It touches neither the model nor the optimizer, so it may run beside training.
"""

import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm
from fewsync.core.state import State, prefixed, under
from fewsync.distributed import moments
from fewsync.distributed.link import Link, SyncError
from fewsync.distributed.moments import Moments, Slot
from fewsync.distributed.sums import Summation
from fewsync.rounds.aggregate import Update, check_same_shape
from fewsync.rounds.server import Server

Shapes: TypeAlias = dict[str, tuple[list[int], str]]


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    """In a form that survives JSON."""
    return {n: (list(t.shape), str(t.dtype).removeprefix("torch.")) for n, t in tensors.items()}


class Shared(NamedTuple):
    """What all ranks hold alike."""

    server: Server
    steps: int = 0
    """The length of the run: the sum of each round's longest."""
    version: str = ""
    """Under a lighthouse, names the history that led here."""

    def tensors(self) -> State:
        x, buffers, state = self.server.x, self.server.buffers, self.server.state
        return {"x": x} | prefixed("buffers", buffers) | prefixed("server", state)

    @classmethod
    def of(cls, algorithm: Algorithm, tensors: State, rounds: int, steps: int) -> "Shared":
        buffers, state = under("buffers", tensors), under("server", tensors)
        return cls(Server(algorithm, tensors["x"], buffers, state, rounds), steps)


class Status(NamedTuple):
    """What ranks tell one another before they send anything large."""

    round: float
    ticks: float = 0
    counts: float = False
    failed: float = False
    finished: float = False
    shapes: float = 0
    """A checksum of the update's names and shapes."""
    settings: Sequence[float] = ()
    """Each parameter group's rate, and then each one's weight decay."""
    times: Sequence[float] = ()


@dataclass
class Offer:
    """One rank's side. `update` and `residuals` are the exchange's to overwrite."""

    shared: Shared
    status: Status
    update: Update = field(default_factory=dict)
    moments: Moments = field(default_factory=dict)
    residuals: State = field(default_factory=dict)


@dataclass
class Outcome:
    shared: Shared
    """What the sums apply to. It is another site's if this one was behind."""
    rank: int
    names: list[str]
    statuses: list[Status]
    sums: Update = field(default_factory=dict)
    moments: Moments = field(default_factory=dict)
    """The means."""
    residuals: State = field(default_factory=dict)
    nbytes: int = 0
    seconds: tuple[float, float] = (0.0, 0.0)
    """Until every rank had spoken, and from then on."""


def gather_statuses(link: Link, own: Status) -> list[Status]:
    *fixed, settings, times = own
    row = torch.tensor([*fixed, *settings, *times], dtype=torch.float64)
    parts = link.gather_tensor(row).split([len(fixed), len(settings), len(times)], dim=1)
    rows = zip(*(part.tolist() for part in parts), strict=True)
    statuses = [Status._make([*first, *rest]) for first, *rest in rows]
    rounds = [int(status.round) for status in statuses]
    if len(set(rounds)) > 1:
        places = [f"is in round {number}" if number else "has no checkpoint" for number in rounds]
        listed = "; ".join(map(" ".join, zip(link.names, places, strict=True)))
        raise SyncError(f"The ranks are out of step ({listed}). Resume all from the same step.")
    return statuses


def exchange(link: Link, summation: Summation, offer: Offer) -> Outcome:
    began = time.perf_counter()
    slots = {slot: value.shape for slot, value in offer.moments.items()}
    shapes = [shapes_of(offer.update), [(*slot, list(slots[slot])) for slot in sorted(slots)]]
    own = offer.status._replace(shapes=zlib.crc32(str(shapes).encode()))
    statuses = gather_statuses(link, own)
    outcome = Outcome(offer.shared, link.rank, link.names, statuses, residuals=offer.residuals)
    if not any(status.counts for status in statuses):
        return outcome

    met, x, outcome.sums = time.perf_counter(), offer.shared.server.x, offer.update
    if len({status.shapes for status in statuses}) > 1:
        updates, held = zip(*link.gather(shapes), strict=True)
        outcome.sums = _in_common_shapes(offer.update, updates, x)
        slots = _common_slots(held)
    vectors = moments.flattened(offer.moments, slots, x)
    # A rank that does not count sends zeros, with none of its past rounding errors.
    residuals = offer.residuals if own.counts else None
    outcome.nbytes = summation(link, outcome.sums | vectors, residuals)
    outcome.moments = moments.means(vectors, slots)
    outcome.seconds = met - began, time.perf_counter() - met
    return outcome


def _in_common_shapes(update: Update, everyones: Sequence[Shapes], x: Tensor) -> Update:
    """`update`, in the order of all ranks, with zeros for what only others have."""
    common: dict[str, tuple[torch.Size, torch.dtype]] = {}
    for shapes in everyones:
        for name, (shape, dtype) in shapes.items():
            size = torch.Size(shape)
            check_same_shape(name, common.setdefault(name, (size, getattr(torch, dtype)))[0], size)
    return {
        name: update[name] if name in update else x.new_zeros(size, dtype=dtype)
        for name, (size, dtype) in common.items()
    }


def _common_slots(everyones: Sequence[list[tuple[str, int, list[int]]]]) -> dict[Slot, torch.Size]:
    """An optimizer makes its state as gradients come, so ranks may hold different entries."""
    return {(name, place): torch.Size(shape) for held in everyones for name, place, shape in held}
