"""Says which values of a flat vector each rank of a site holds, and moves them between the ranks.

A position always refers to the whole vector, as it would be if the model were not sharded.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fewsync.core.transport import Transport

Span: TypeAlias = tuple[int, int]


class Cut(NamedTuple):
    """How `size` consecutive values, such as one parameter's, are divided into shards.

    Shard s holds the value at i if ``bounds[s] <= (phase + i) % period < bounds[s + 1]``. For a
    matrix that is sharded by rows, the period is its size. By columns, it is the length of a row.
    """

    size: int
    period: int
    bounds: tuple[int, ...]
    phase: int = 0

    def held(self, shard: int) -> int:
        """Returns the number of values that `shard` holds."""
        low, high = self.bounds[shard : shard + 2]

        def before(stop: int) -> int:
            periods, rest = divmod(stop, self.period)
            return periods * (high - low) + min(max(rest, low), high)

        return before(self.phase + self.size) - before(self.phase)

    def part(self, start: int, stop: int) -> "Cut":
        start, stop = max(start, 0), min(stop, self.size)
        return self._replace(size=stop - start, phase=(self.phase + start) % self.period)

    def selector(self, shard: int, device: torch.device) -> slice | Tensor:
        """Returns the index that selects the values of `shard`."""
        low, high = self.bounds[shard : shard + 2]
        if self.phase + self.size <= self.period:
            return slice(max(low - self.phase, 0), max(high - self.phase, 0))
        row = torch.zeros(self.period, dtype=torch.bool, device=device)
        row[low:high] = True
        return row.roll(-self.phase).repeat(-(-self.size // self.period))[: self.size]


@dataclass(frozen=True, eq=False)
class Spread:
    """One shard of a flat vector. `local` holds the shard's values, in the vector's order."""

    local: Tensor
    cuts: tuple[Cut, ...]
    shard: int

    @cached_property
    def starts(self) -> list[int]:
        """Where each cut starts in the whole vector, followed by that vector's length."""
        return [0, *accumulate(cut.size for cut in self.cuts)]

    @cached_property
    def _local_starts(self) -> list[int]:
        return [0, *accumulate(cut.held(self.shard) for cut in self.cuts)]

    @property
    def size(self) -> int:
        return self.starts[-1]

    def held(self, shard: int) -> int:
        return sum(cut.held(shard) for cut in self.cuts)

    def cuts_between(self, start: int, stop: int) -> tuple[Cut, ...]:
        first, end = bisect_right(self.starts, start) - 1, bisect_left(self.starts, stop)
        touched = zip(self.cuts[first:end], self.starts[first:end], strict=True)
        return tuple(cut.part(start - at, stop - at) for cut, at in touched)

    def part(self, start: int, stop: int) -> "Spread":
        """Returns the vector's values from `start` to `stop`, with a view of `local`."""
        if (start, stop) == (0, self.size):
            return self
        if start == stop:
            return Spread(self.local[:0], (), self.shard)
        first, cuts = bisect_right(self.starts, start) - 1, self.cuts_between(start, stop)
        skipped = self.cuts[first].part(0, start - self.starts[first]).held(self.shard)
        length = sum(cut.held(self.shard) for cut in cuts)
        local = self.local.narrow(0, self._local_starts[first] + skipped, length)
        return Spread(local, cuts, self.shard)

    def select(self, whole: Tensor, shard: int) -> Tensor:
        """Returns a copy of the values that `shard` holds of the vector `whole`."""
        parts = zip(self.cuts, whole.split([cut.size for cut in self.cuts]), strict=True)
        return torch.cat(
            [whole[:0], *(part[cut.selector(shard, part.device)] for cut, part in parts)]
        )

    def place(self, values: Tensor, shard: int, whole: Tensor) -> None:
        """Writes the `values` of `shard` into the vector `whole`, which undoes `select`."""
        pieces = values.split([cut.held(shard) for cut in self.cuts])
        for cut, start, piece in zip(self.cuts, self.starts, pieces, strict=False):
            whole[start : start + cut.size][cut.selector(shard, whole.device)] = piece


class Shards:
    """The ranks among which vectors are spread. All must call the same methods in the same order.

    Args:
        transport: This connects the ranks.
        shard_of: This gives each rank's shard. Several ranks have the same shard under HSDP.
    """

    def __init__(self, transport: Transport, shard_of: Sequence[int]) -> None:
        self._transport = self.sync_transport = transport
        """A sync that runs beside the training needs its own transport, which replaces this."""
        self.rank, self.size = transport.rank, transport.size
        self.shard, self._shard_of = shard_of[self.rank], shard_of
        self._sources = [shard_of.index(shard) for shard in range(max(shard_of) + 1)]
        self._syncing_thread: int | None = None
        self.algorithm = "The algorithm"
        """The name under which an operation on these ranks' vectors is refused."""

    @property
    def transport(self) -> Transport:
        is_syncing = threading.get_ident() == self._syncing_thread
        return self.sync_transport if is_syncing else self._transport

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Makes this thread use `sync_transport`, within a `with` block."""
        before, self._syncing_thread = self._syncing_thread, threading.get_ident()
        try:
            yield
        finally:
            self._syncing_thread = before

    def source_of(self, rank: int) -> int:
        """Returns the first rank that holds the same shard as `rank`."""
        return self._sources[self._shard_of[rank]]

    def by_shard(self, own: Tensor) -> Tensor:
        """Returns every shard's value of the small tensor `own`, stacked along a new first axis."""
        return self.transport.gather_tensor(own)[self._sources]

    def collect(self, spread: Spread, spans: Sequence[Span] | None = None) -> Tensor:
        """Returns the whole vector, or on rank r its values in ``spans[r]``."""
        parts = [spread.part(*span) for span in spans] if spans else [spread] * self.size
        own, others = parts[self.rank], set(range(self.size)) - {self.rank}
        sent = {rank: parts[rank].local for rank in others if self.rank in self._sources}
        arriving = {
            source: own.local.new_empty(own.held(shard))
            for shard, source in enumerate(self._sources)
            if source != self.rank
        }
        self.transport.exchange(sent, arriving)
        whole = own.local.new_empty(own.size)
        for shard, source in enumerate(self._sources):
            own.place(arriving.pop(source, own.local), shard, whole)
        return whole

    def distribute(self, values: Tensor, spread: Spread, spans: Sequence[Span]) -> None:
        """Writes each rank's `values` into its span of the vector, which undoes `collect`."""
        parts = [spread.part(*span) for span in spans]
        own, others = parts[self.rank], set(range(self.size)) - {self.rank}
        pieces = [own.select(values, shard) for shard in range(len(self._sources))]
        own.local.copy_(pieces[self.shard])
        sent = {rank: pieces[self._shard_of[rank]] for rank in others}
        self.transport.exchange(sent, {rank: parts[rank].local for rank in others})
