"""One sync: the ranks gather a small header from each, and then add up their updates.

Each rank of a site sends its share of the site's update to its peers. The site's ranks agree on one
header beforehand, and on whether each exchange succeeded.

A sync touches neither the model nor the optimizer, so it may run in a thread during training.
"""

import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm
from fewsync.core.layout import Layout
from fewsync.core.state import State, prefixed, under
from fewsync.core.transport import SyncError, Transport
from fewsync.distributed.all_reduce import SMALL, AllReduce
from fewsync.distributed.inner import InnerTensors, Slot, flattened, mean_state
from fewsync.distributed.quorum import History
from fewsync.distributed.schedule import Place
from fewsync.distributed.site import Site
from fewsync.rounds.aggregate import Update, check_same_shape
from fewsync.rounds.server import Server

Shapes: TypeAlias = dict[str, tuple[list[int], str]]


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    """Returns each tensor's shape and dtype, in a form that JSON can carry."""
    return {n: (list(t.shape), str(t.dtype).removeprefix("torch.")) for n, t in tensors.items()}


class GlobalState(NamedTuple):
    """The server and the run's progress, of which every rank holds the same copy."""

    server: Server
    steps: int = 0
    """The run's steps so far. Each round adds the steps of the rank that took the most."""
    version: str = ""
    """Under a lighthouse, two sites have the same version only if they had the same syncs."""
    history: History = History()

    def tensors(self) -> State:
        x, buffers, state = self.server.x, self.server.buffers, self.server.state
        return {"x": x} | prefixed("buffers", buffers) | prefixed("server", state)

    @classmethod
    def of(
        cls, algorithm: Algorithm, layout: Layout, tensors: State, rounds: int, steps: int
    ) -> "GlobalState":
        buffers, state = under("buffers", tensors), under("server", tensors)
        return cls(Server(algorithm, layout, tensors["x"], buffers, state, rounds), steps)


class SyncHeader(NamedTuple):
    """What a rank tells the others before it sends anything large. It is sent as floats.

    A checkpoint stores the fields in this order.
    """

    round: float
    """The round that the rank is in, 0 if it has yet to start, or -1 if its site's ranks differ."""
    calls: float = 0
    """The rank's calls of `step` in this round, including skipped steps."""
    has_update: float = False
    failed: float = False
    """Whether the rank took steps, but its update was not finite."""
    finished: float = False
    shapes: float = 0
    """A checksum of the update's names, shapes and dtypes."""
    rates_and_decays: Sequence[float] = ()
    times: Sequence[float] = ()
    """The rank's `Times`, under ``sync_every="auto"``."""
    weight: float = 1
    """The rank's weight in the mean."""


@dataclass
class SyncRequest:
    """One rank's input to a sync. The sync may overwrite `update` and `residuals`."""

    global_state: GlobalState
    header: SyncHeader
    update: Update = field(default_factory=dict)
    inner_tensors: InnerTensors = field(default_factory=dict)
    residuals: State = field(default_factory=dict)
    """The rounding errors of earlier uploads, for compression with error feedback."""
    place: Place | None = None
    """This rank's position in the learning-rate schedule, for a site that has to catch up."""


@dataclass
class SyncResult:
    """One rank's output from a sync, with every rank's header and the sum of their updates."""

    global_state: GlobalState
    """The state that the sums apply to. It comes from another site if this site was behind."""
    rank: int
    names: list[str]
    headers: list[SyncHeader]
    sums: Update = field(default_factory=dict)
    inner_tensors: InnerTensors = field(default_factory=dict)
    """The inner optimizer's state, averaged over the ranks."""
    residuals: State = field(default_factory=dict)
    nbytes: int = 0
    seconds: tuple[float, float] = (0.0, 0.0)
    """The wait for every rank's header, and the time that the sum then took."""
    place: Place | None = None
    """The run's position in the learning-rate schedule, if this site was behind."""
    uploads: list[State] = field(default_factory=list)
    """Each rank's upload, if the algorithm takes single uploads. They are then not in `sums`."""


def site_header(site: Site, own: SyncHeader) -> SyncHeader:
    """Returns the header that all of a site's ranks send. It has an update only if all have one."""
    if site.size == 1:
        return own
    first, *_ = headers = _gathered(site.transport, own)
    return first._replace(
        round=first.round if all(header.round == first.round for header in headers) else -1,
        has_update=all(header.has_update for header in headers),
        failed=any(header.failed for header in headers),
    )


def gather_headers(site: Site, peers: Transport, own: SyncHeader) -> list[SyncHeader]:
    """Returns every site's header, or raises a `SyncError` if any two ranks' rounds differ."""
    headers = site.together(partial(_gathered, peers, site_header(site, own)))
    rounds = [int(header.round) for header in headers]
    if len(set(rounds)) > 1 or -1 in rounds:
        special = {0: "has no checkpoint", -1: "has ranks in different rounds"}
        places = [special.get(number, f"is in round {number}") for number in rounds]
        listed = "; ".join(map(" ".join, zip(peers.names, places, strict=True)))
        raise SyncError(f"The ranks are out of step ({listed}). Resume all from the same step.")
    return headers


def _gathered(transport: Transport, own: SyncHeader) -> list[SyncHeader]:
    *scalars, rates, times, weight = own
    i, j = len(scalars), len(scalars) + len(rates)
    rows = transport.gather_floats([*scalars, *rates, *times, weight])
    return [SyncHeader._make([*row[:i], row[i:j], row[j:-1], row[-1]]) for row in rows]


def relative_weights(headers: Sequence[SyncHeader]) -> list[float]:
    """Returns each rank's factor in the sums. The factors of the ranks that count average to 1."""
    counted = [header.weight for header in headers if header.has_update]
    return [header.weight * len(counted) / sum(counted) for header in headers]


def synchronise(
    site: Site, peers: Transport, all_reduce: AllReduce, request: SyncRequest
) -> SyncResult:
    """Exchanges headers with the other sites, and then sums the updates if there are any."""
    with site.syncing():
        began = time.perf_counter()
        update, inner_tensors = request.update, request.inner_tensors
        own = request.header._replace(
            shapes=zlib.crc32(str(_shapes(update, inner_tensors)).encode())
        )
        headers = gather_headers(site, peers, own)
        result = SyncResult(
            request.global_state, peers.rank, peers.names, headers, residuals=request.residuals
        )
        if not any(header.has_update for header in headers):
            return result

        gathered, x = time.perf_counter(), request.global_state.server.x
        slots = {slot: value.shape for slot, value in inner_tensors.items()}
        if not headers[peers.rank].has_update:
            update, inner_tensors = {}, {}
        if len({(header.shapes, header.has_update) for header in headers}) > 1:
            shapes = [*_shapes(update, inner_tensors), has_float64(x)]
            updates, held, float64 = zip(*site.together(partial(peers.gather, shapes)), strict=True)
            update, slots = _in_common_shapes(update, updates, x, all(float64)), _common_slots(held)
        if len(set(weights := relative_weights(headers))) > 1:
            all_reduce = replace(all_reduce, weights=weights)
        # A site with no update sends zeros, and keeps its rounding errors for a later round.
        residuals = request.residuals if headers[peers.rank].has_update else None
        if all_reduce.uplink.gathers:
            upload, update = under("upload", update), prefixed("buffer", under("buffer", update))
            result.uploads, result.nbytes = gather_uploads(
                site, peers, all_reduce, upload, residuals
            )
        vectors = flattened(inner_tensors, slots, x)
        result.nbytes += add_up(site, peers, all_reduce, update | vectors, residuals)
        result.sums, result.inner_tensors = update, mean_state(vectors, slots)
        result.seconds = gathered - began, time.perf_counter() - gathered
        return result


def add_up(
    site: Site, peers: Transport, all_reduce: AllReduce, tensors: State, residuals: State | None
) -> int:
    """Replaces `tensors` with their sums over the sites, and returns this rank's bytes."""
    # The share of a sharded tensor is a copy, so large tensors take turns.
    turns = [{name: tensor} for name, tensor in tensors.items() if tensor.nbytes > SMALL]
    turns.append({name: tensor for name, tensor in tensors.items() if tensor.nbytes <= SMALL})
    nbytes = 0
    for turn in turns:
        units = {name: all_reduce.unit(name, tensor) for name, tensor in turn.items()}
        shares = {name: site.take(tensor, units[name]) for name, tensor in turn.items()}
        nbytes += site.together(partial(all_reduce, peers, _not_empty(shares), residuals))
        for name, tensor in turn.items():
            site.put(shares.pop(name), tensor, units[name])
    return nbytes


def gather_uploads(
    site: Site, peers: Transport, all_reduce: AllReduce, upload: State, residuals: State | None
) -> tuple[list[State], int]:
    """Returns every site's `upload`, and the bytes of this rank's share of its own."""
    units = {name: all_reduce.unit(f"upload/{name}", tensor) for name, tensor in upload.items()}
    own = {name: site.take(tensor, units[name]) for name, tensor in upload.items()}
    uploads, nbytes = site.together(partial(all_reduce.gather, peers, _not_empty(own), residuals))
    for arrived in uploads:
        for name, like in upload.items():
            share, arrived[name] = arrived.get(name, own[name]), torch.empty_like(like)
            site.put(share, arrived[name], units[name])
    return uploads, nbytes


def _not_empty(shares: State) -> State:
    return {name: share for name, share in shares.items() if share.numel()}


def _shapes(update: Update, inner_tensors: InnerTensors) -> list[Any]:
    slots = [(*slot, list(inner_tensors[slot].shape)) for slot in sorted(inner_tensors)]
    return [shapes_of(update), slots]


def has_float64(x: Tensor) -> bool:
    """Returns whether the device of `x` supports float64.

    Apple's GPUs do not, so on them the change to an integer buffer is a float32.
    """
    return not x.is_mps


def _in_common_shapes(
    update: Update, everyones: Sequence[Shapes], x: Tensor, float64: bool
) -> Update:
    """Returns `update` in the ranks' common order and dtypes, with zeros for entries it lacks."""
    common: dict[str, tuple[torch.Size, torch.dtype]] = {}
    for shapes in everyones:
        for name, (shape, dtype) in shapes.items():
            size = torch.Size(shape)
            dtype = "float32" if dtype == "float64" and not float64 else dtype
            check_same_shape(name, common.setdefault(name, (size, getattr(torch, dtype)))[0], size)
    return {
        name: update[name].to(dtype) if name in update else x.new_zeros(size, dtype=dtype)
        for name, (size, dtype) in common.items()
    }


def _common_slots(everyones: Sequence[list[tuple[str, int, list[int]]]]) -> dict[Slot, torch.Size]:
    """Returns the shape of every entry of optimizer state that any rank holds.

    An optimizer creates its state as gradients arrive, so ranks may hold different entries.
    """
    return {(name, place): torch.Size(shape) for held in everyones for name, place, shape in held}
