"""Messages between ranks. Each goes straight to its rank, so a rank knows whom it waits for.

Small messages go by gloo wherever the group has it, since ranks wait for one another at those:
gloo's timeout raises an error, whereas NCCL's watchdog ends the process.
"""

import itertools
import json
import logging
import math
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.ranks import PATIENCE, Ranks, backends_of, local_gpu

logger = logging.getLogger("fewsync")

_PIECE = 1 << 18
"""The bytes that one wait covers, so that a timeout bounds silence and not a whole transfer."""
_FIRST_TAG = 0x5EF00
_TAGS = itertools.count(_FIRST_TAG + 1)


class SyncError(FewsyncError, RuntimeError):
    """The ranks of a `LocalOptimizer` could not synchronise.

    `step`, `sync` and `finish` raise it when another rank has died or has been silent for
    `timeout`, when the ranks resumed from different rounds, or when five rounds in a row gave no
    finite step. The message names the rank or the likely cause. The model is left at the last sync.

    Examples:
        >>> import torch, fewsync
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every=1)
        >>> try:
        ...     for _ in range(5):
        ...         model(torch.full((2,), torch.nan)).sum().backward()
        ...         optimizer.step()
        ... except fewsync.SyncError as error:
        ...     print(error)
        5 rounds in a row gave only NaN or infinite updates. ...
        >>> bool(model.weight.isfinite().all())
        True
    """


class Transport(Ranks):
    """Ranks that talk under a tag of their own, apart from a script's collectives on that group.

    Args:
        timeout: Seconds of silence after which a transfer fails. By default, the group's.
        names: What to call each rank in a message.
    """

    def __init__(
        self, group: "dist.ProcessGroup | None", timeout: float | None, names: Sequence[str] = ()
    ) -> None:
        # Not `Ranks.__init__`, which asks torch about the group: it does not know torchft's.
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.names = list(names) or [f"rank {rank}" for rank in range(self.size)]
        self.has_gloo = True
        self._gpu: torch.device | None = None
        """The device from which tensors go by NCCL, if they do."""
        self._timeout, self._tag = timeout, _FIRST_TAG
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        # For the thread that reports a long wait.
        self._awaited: int | None = None
        self._pieces_done = 0

    @classmethod
    def over(cls, ranks: Ranks, timeout: float | None, device: torch.device) -> "Transport":
        """Every rank calls this, with the device that its model is on."""
        transport = cls(ranks.group, timeout)
        backends = transport._backends()
        if "cpu" not in backends:
            if set(backends.values()) == {"gloo"}:  # as a bare `init_process_group()` on a Mac
                raise InputError(
                    f"The process group takes only {', '.join(backends)} tensors, which gloo "
                    'cannot send. Make it with init_process_group("gloo").'
                )
            transport.has_gloo = False
            transport._gpu = device if device.type in backends else _own_gpu()
        transport._tag = transport.gather(next(_TAGS))[0]
        return transport

    def prefer_nccl(self, device: torch.device) -> None:
        """Send tensors by NCCL if all ranks can. Each calls this, once its model is in place."""
        can = self._backends().get(device.type, "gloo") != "gloo"
        if self.has_gloo and all(self.gather(can)):
            self._gpu = device

    def _backends(self) -> dict[str, str]:
        return {"cpu": "gloo"} if self.group is None or self.size == 1 else backends_of(self.group)

    def gather(self, own: Any) -> list[Any]:
        """Every rank's value, which travels as JSON."""
        text = torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8)
        lengths = self.gather_tensor(torch.tensor(len(text)), small=True).tolist()
        texts = {rank: text.new_empty(lengths[rank]) for rank in self._others}
        self._transfer(dict.fromkeys(self._others, text), texts, small=True)
        return [json.loads(texts.get(rank, text).numpy().tobytes()) for rank in range(self.size)]

    def gather_floats(self, own: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers, in one round trip. All must give as many."""
        return self.gather_tensor(torch.tensor(own, dtype=torch.float64), small=True).tolist()

    def gather_tensor(self, own: Tensor, small: bool = False) -> Tensor:
        """Every rank's tensor, stacked."""
        everyone = own.new_empty(self.size, *own.shape)
        everyone[self.rank] = own
        if self._others:
            sent = everyone[self.rank].to(self._sending_gpu(small) or "cpu")  # once for all ranks
            arriving = {rank: everyone[rank] for rank in self._others}
            self._transfer(dict.fromkeys(self._others, sent), arriving, small)
        return everyone

    def all_to_all(self, shards: Tensor) -> Tensor:
        """Each rank's shard for this one, stacked."""
        arrived = shards.clone()
        self._transfer({r: shards[r] for r in self._others}, {r: arrived[r] for r in self._others})
        return arrived

    def from_first(self, tensor: Tensor) -> Tensor:
        dense = tensor.contiguous()
        self.send(dense, 0, range(1, self.size))
        return dense

    def send(self, tensor: Tensor, source: int, receivers: Sequence[int]) -> None:
        """Overwrite the receivers' `tensor` with the source's. Every rank calls this.

        Any other rank gets one byte of each megabyte, so that it does not time out meanwhile.
        """
        whole = len(receivers) == self.size - 1
        for part in _bytes_of(tensor).split(max(1, tensor.nbytes) if whole else 4 * _PIECE):
            if self.rank == source:
                self._transfer({r: part if r in receivers else part[:1] for r in self._others}, {})
            else:
                self._transfer({}, {source: part if self.rank in receivers else part[:1].clone()})

    def _sending_gpu(self, small: bool) -> torch.device | None:
        return None if small and self.has_gloo else self._gpu

    def _transfer(
        self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], small: bool = False
    ) -> None:
        """Send each rank its tensor, and fill the tensor for each. All are contiguous."""
        if not outgoing and not incoming:
            return
        gpu = self._sending_gpu(small)
        device = gpu or torch.device("cpu")
        sent = {rank: _bytes_of(tensor).to(device) for rank, tensor in outgoing.items()}
        targets = {rank: _bytes_of(tensor) for rank, tensor in incoming.items()}
        arriving = {
            rank: t if t.device == device else torch.empty_like(t, device=device)
            for rank, t in targets.items()
        }
        timeout = self._timeout if gpu is None else self._nccl_timeout(gpu)
        limit = () if timeout is None else (timedelta(seconds=timeout),)
        start = self._start_by_gloo if gpu is None else self._start_by_nccl
        with self._watched(timeout):
            for rank, work in start(sent, arriving):
                self._awaited = rank
                work.wait(*limit)
                self._pieces_done += 1
        for rank, target in targets.items():
            if arriving[rank] is not target:
                target.copy_(arriving[rank])

    def _start_by_gloo(
        self, sent: Mapping[int, Tensor], arriving: Mapping[int, Tensor]
    ) -> list[tuple[int | None, Any]]:
        """Start every transfer. Returns each piece's rank and work, in the order to await them."""
        group: Any = self.group
        works = []
        # Receiving comes first: gloo's word that a rank is ready must not queue behind its data.
        for call, tensors in (group.recv, arriving), (group.send, sent):
            for start in range(0, max(map(len, tensors.values()), default=0), _PIECE):
                for rank, tensor in tensors.items():
                    self._awaited = rank
                    if len(piece := tensor[start : start + _PIECE]):
                        works.append((start, rank, call([piece], rank, self._tag)))
        return [(rank, work) for _, rank, work in sorted(works, key=lambda entry: entry[0])]

    def _start_by_nccl(
        self, sent: Mapping[int, Tensor], arriving: Mapping[int, Tensor]
    ) -> list[tuple[int | None, Any]]:
        """NCCL deadlocks unless the transfers start as one batch, so no rank can be named."""
        group: Any = self.group
        batch = [
            dist.P2POp(call, tensor, dist.get_global_rank(group, rank), group)
            for call, tensors in ((dist.irecv, arriving), (dist.isend, sent))
            for rank, tensor in tensors.items()
        ]
        self._awaited = None
        # It also hangs unless this is the current GPU, which a script need not have set.
        with torch.cuda.device(self._gpu if self._gpu and self._gpu.type == "cuda" else -1):
            return [(None, work) for work in dist.batch_isend_irecv(batch)]

    def _nccl_timeout(self, gpu: torch.device) -> float:
        """A wait with a limit raises, but only if it ends before the group's watchdog strikes."""
        group: Any = self.group
        watchdog: float = group._get_backend(gpu).options._timeout.total_seconds()
        return min(self._timeout or math.inf, 0.9 * watchdog)

    @contextmanager
    def _watched(self, timeout: float | None) -> Iterator[None]:
        """Say who is awaited once nothing has moved for a while, and explain a failure."""
        done, patience = threading.Event(), min(PATIENCE, (timeout or 2 * PATIENCE) / 2)

        def awaited() -> str:
            return "another rank" if self._awaited is None else self.names[self._awaited]

        def watch(pieces: int) -> None:
            while not done.wait(patience):
                if pieces == self._pieces_done:
                    logger.warning(
                        "fewsync: %s is waiting for %s.", self.names[self.rank], awaited()
                    )
                    return
                pieces = self._pieces_done

        threading.Thread(target=watch, args=(self._pieces_done,), daemon=True).start()
        try:
            yield
        except RuntimeError as error:
            if re.search("tim(ed|ing) out", str(error).lower()):  # gloo's words, and NCCL's
                limit = f"{timeout:g} s" if timeout else "the process group's timeout"
                what = f"Nothing came from {awaited()} for {limit}: it is frozen, cut off or busy."
            else:
                what = (
                    f"The sync with {awaited()} failed: another rank has died, or left without "
                    "calling finish(), or the network is down."
                )
            raise SyncError(f"{what} The cause: {error}") from None
        finally:
            done.set()


def _own_gpu() -> torch.device:
    """For a model that has yet to move there. NCCL fails if all ranks take the default, GPU 0."""
    index = torch.cuda.current_device() or (local_gpu() or 0) % torch.cuda.device_count()
    return torch.device("cuda", index)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
