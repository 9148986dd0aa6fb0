"""Messages between ranks. Each goes straight to its rank, so a rank knows whom it waits for."""

import itertools
import json
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fewsync.core.errors import FewsyncError
from fewsync.core.ranks import PATIENCE, Ranks, backends_of

logger = logging.getLogger("fewsync")

_PIECE = 1 << 18
"""The bytes that one wait covers, so that a timeout bounds silence and not a whole transfer."""
_FIRST_TAG = 0x5EF00
_TAGS = itertools.count(_FIRST_TAG + 1)


class SyncError(FewsyncError, RuntimeError):
    """The ranks could not synchronise."""


class Link(Ranks):
    """Ranks that talk under a tag of their own, apart from a script's collectives on that group.

    Args:
        timeout: Seconds of silence that it bears. By default, the group's.
        names: What to call each rank in a message.
        nccl: The device through which tensors go by NCCL. Without it, they go by gloo.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        timeout: float | None,
        names: Sequence[str] = (),
        nccl: torch.device | None = None,
    ) -> None:
        self.group, self.device = group, nccl or torch.device("cpu")
        self.on_gloo = nccl is None
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.names = list(names) or [f"rank {rank}" for rank in range(self.size)]
        self._timeout, self._tag, self._pieces = timeout, _FIRST_TAG, 0
        self._awaited = -1
        self._others = [rank for rank in range(self.size) if rank != self.rank]

    @classmethod
    def over(cls, ranks: Ranks, timeout: float | None, on_host: bool = False) -> "Link":
        """Every rank calls this. `on_host` avoids NCCL, where the group has another backend."""
        backends = {"cpu": "gloo"} if ranks.group is None else backends_of(ranks.group)
        direct = backends.get(ranks.device.type, "gloo") != "gloo"
        nccl = ranks.device if direct and not (on_host and "cpu" in backends) else None
        link = cls(ranks.group, timeout, nccl=nccl)
        link._tag = link.gather(next(_TAGS))[0]
        return link

    def gather(self, own: Any) -> list[Any]:
        """Every rank's value, which travels as JSON."""
        text = torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8)
        lengths = self.gather_tensor(torch.tensor(len(text))).tolist()
        texts = {rank: text.new_empty(lengths[rank]) for rank in self._others}
        self._exchange(dict.fromkeys(self._others, text), texts)
        return [json.loads(texts.get(rank, text).numpy().tobytes()) for rank in range(self.size)]

    def gather_tensor(self, own: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        everyone = own.new_empty(self.size, *own.shape)
        everyone[self.rank] = own
        sent = everyone[self.rank].to(self.device)
        self._exchange(dict.fromkeys(self._others, sent), {r: everyone[r] for r in self._others})
        return everyone

    def all_to_all(self, shards: Tensor) -> Tensor:
        """Each rank's shard for this one, stacked."""
        arrived = shards.clone()
        self._exchange({r: shards[r] for r in self._others}, {r: arrived[r] for r in self._others})
        return arrived

    def from_first(self, tensor: Tensor) -> Tensor:
        dense = tensor.contiguous()
        self.send(dense, 0, range(1, self.size))
        return dense

    def send(self, tensor: Tensor, source: int, receivers: Sequence[int]) -> None:
        """Overwrite the receivers' `tensor` with the source's. Every rank calls this.

        A rank that needs none of it gets a byte of each megabyte, and so hears no silence.
        """
        whole = len(receivers) == self.size - 1
        for part in _bytes_of(tensor).split(max(1, tensor.nbytes) if whole else 4 * _PIECE):
            if self.rank == source:
                self._exchange({r: part if r in receivers else part[:1] for r in self._others}, {})
            else:
                self._exchange({}, {source: part if self.rank in receivers else part[:1].clone()})

    def _exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Send each rank its tensor, and fill the tensor for each. All are contiguous."""
        if not outgoing and not incoming:
            return
        sent = {rank: _bytes_of(tensor).to(self.device) for rank, tensor in outgoing.items()}
        targets = {rank: _bytes_of(tensor) for rank, tensor in incoming.items()}
        arriving = {
            rank: t if t.device == self.device else torch.empty_like(t, device=self.device)
            for rank, t in targets.items()
        }
        limit = () if self._timeout is None else (timedelta(seconds=self._timeout),)
        with self._watched():
            for rank, work in self._post(sent, arriving):
                self._awaited = rank
                work.wait(*limit)
                self._pieces += 1
        for rank, target in targets.items():
            if arriving[rank] is not target:
                target.copy_(arriving[rank])

    def _post(
        self, sent: Mapping[int, Tensor], arriving: Mapping[int, Tensor]
    ) -> list[tuple[int, Any]]:
        """Start every transfer. Returns each one's rank and work, in the order to await them."""
        group: Any = self.group
        if not self.on_gloo:  # NCCL deadlocks unless they start as one batch.
            kinds = (dist.irecv, arriving), (dist.isend, sent)
            batch = [
                dist.P2POp(call, tensor, dist.get_global_rank(group, rank), group)
                for call, tensors in kinds
                for rank, tensor in tensors.items()
            ]
            self._awaited = -1
            return [(-1, work) for work in dist.batch_isend_irecv(batch)]
        works = []
        # Receiving comes first: gloo's word that a rank is ready must not queue behind its data.
        for call, tensors in (group.recv, arriving), (group.send, sent):
            for start in range(0, max(map(len, tensors.values()), default=0), _PIECE):
                for rank, tensor in tensors.items():
                    self._awaited = rank
                    if len(piece := tensor[start : start + _PIECE]):
                        works.append((start, rank, call([piece], rank, self._tag)))
        return [(rank, work) for _, rank, work in sorted(works, key=lambda entry: entry[0])]

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Say who is awaited once nothing has moved for a while, and explain a failure."""
        done, patience = threading.Event(), min(PATIENCE, (self._timeout or 2 * PATIENCE) / 2)

        def awaited() -> str:
            return "another rank" if self._awaited < 0 else self.names[self._awaited]

        def watch(pieces: int) -> None:
            while not done.wait(patience):
                if pieces == self._pieces:
                    logger.warning(
                        "fewsync: %s is waiting for %s.", self.names[self.rank], awaited()
                    )
                    return
                pieces = self._pieces

        threading.Thread(target=watch, args=(self._pieces,), daemon=True).start()
        try:
            yield
        except RuntimeError as error:
            if "timed out" in str(error).lower():
                limit = f"{self._timeout:g} s" if self._timeout else "the process group's timeout"
                what = f"Nothing came from {awaited()} for {limit}: it is frozen, cut off or busy."
            else:
                what = (
                    f"The sync with {awaited()} failed: another rank has died, or left without "
                    "calling finish(), or the network is down."
                )
            raise SyncError(f"{what} The cause: {error}") from None
        finally:
            done.set()


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
