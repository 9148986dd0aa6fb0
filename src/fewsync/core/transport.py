"""Sends messages between ranks, as tensors and JSON. Nothing is pickled.

Each message goes directly to its receiver, so a rank knows which rank it is waiting for.

Ranks wait for one another at the small messages, so those go by gloo if the group has it. A timeout
in gloo raises an error, whereas NCCL's watchdog ends the process.
"""

import copy
import itertools
import json
import logging
import math
import re
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.layout import describe_tensors
from fewsync.core.ranks import PATIENCE, backends_of, launched_group, local_gpu
from fewsync.core.storage import checksum

logger = logging.getLogger("fewsync")

Key = TypeVar("Key")
Value = TypeVar("Value")

_PIECE = 1 << 18
"""The number of bytes that one wait covers.

A timeout then limits how long the link may be silent, and not how long a whole transfer may take.
"""
_FIRST_TAG = 0x5EF00
_TAGS = itertools.count(_FIRST_TAG + 1)


class SyncError(FewsyncError, RuntimeError):
    """Raised when the ranks of a `LocalOptimizer`, or of a simulation, cannot synchronise.

    `step`, `sync` and `finish` raise this error if another rank has died or has been silent for
    `timeout`, if the ranks resumed from different rounds, or if five rounds in a row gave no finite
    step. The message names the rank or the likely cause. The model keeps its weights from the last
    sync. A simulation can raise this error only under `torchrun`.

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


class Transport:
    """Exchanges messages among a group's ranks, apart from the script's own collectives.

    Each transport uses its own tag. Every rank must call the same methods in the same order.

    Args:
        group: The process group. With None, this process is the only rank.
        timeout: The seconds of silence after which a transfer fails. The default is the group's
            timeout.
        names: The name of each rank in warnings and errors.
        members: The ranks of the group that take part, in order. By default, all do.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        timeout: float | None,
        names: Sequence[str] = (),
        members: Sequence[int] | None = None,
    ) -> None:
        self.group = group
        self._set_members(members or range(1 if group is None else group.size()), names)
        self.error = SyncError
        """The class of the error that a failed transfer raises."""
        self.waiting_since = math.inf
        """When the current transfer last made progress, by `time.monotonic`."""
        self.has_gloo = True
        self.reports_waits = True
        """Whether to log whom this rank is waiting for, once nothing has moved for a while."""
        self._gpu: torch.device | None = None
        """The GPU from which NCCL sends tensors, or None if they go by gloo."""
        self._timeout, self._tag = timeout, _FIRST_TAG
        # For the thread that reports a long wait.
        self._awaited: int | None = None
        self._pieces_done = 0

    def _set_members(self, members: Sequence[int], names: Sequence[str]) -> None:
        self._members, self.size = list(members), len(members)
        self.rank = self._members.index(0 if self.group is None else self.group.rank())
        self.names = list(names) or [f"rank {rank}" for rank in range(self.size)]
        self._others = [rank for rank in range(self.size) if rank != self.rank]

    @classmethod
    def over(
        cls,
        group: "dist.ProcessGroup | None",
        timeout: float | None,
        device: torch.device,
        members: Sequence[int] | None = None,
    ) -> "Transport":
        """Returns a transport over a torch process group. `device` holds this rank's model."""
        transport = cls(group, timeout, members=members)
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

    @classmethod
    def for_simulation(cls, distributed: bool, device: torch.device) -> "Transport":
        """Returns a transport over the launched ranks if `distributed`, or else for one rank."""
        transport = cls.over(launched_group(device) if distributed else None, None, device)
        transport.prefer_nccl(device)
        transport.reports_waits = False  # It is usual to wait here, as while rank 0 evaluates.
        return transport

    def among(self, ranks: Sequence[int], names: Sequence[str]) -> "Transport":
        """Returns a transport among some `ranks` of this one, which must then go unused."""
        part = copy.copy(self)
        part._set_members([self._members[rank] for rank in ranks], names)
        return part

    def for_background(self) -> "Transport":
        """Returns a second transport among these ranks, which another thread may use at any time.

        NCCL orders its calls, so the new transport uses gloo. If the group has none, the ranks
        connect again. Every rank must call this.
        """
        tag, prefix = self.gather((next(_TAGS), uuid.uuid4().hex))[0]
        other = copy.copy(self)
        other._tag, other._gpu, other.has_gloo = tag, None, True
        if not self.has_gloo:
            group: Any = self.group
            store = dist.PrefixStore(f"fewsync/{prefix}", group.get_group_store())  # type: ignore[attr-defined]
            other.group = dist.ProcessGroupGloo(store, self.rank, self.size)  # type: ignore[assignment,call-arg]
            other._set_members(range(self.size), self.names)
        return other

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def owns(self, client: int) -> bool:
        """Returns whether this rank is the one that keeps the state of a simulated `client`."""
        return client % self.size == self.rank

    def prefer_nccl(self, device: torch.device) -> None:
        """Switches to NCCL for tensors if all ranks can use it.

        Every rank must call this, after its model is on `device`.
        """
        can = self._backends().get(device.type, "gloo") != "gloo"
        if self.has_gloo and all(self.gather(can)):
            self._gpu = device

    def _backends(self) -> dict[str, str]:
        return {"cpu": "gloo"} if self.group is None or self.size == 1 else backends_of(self.group)

    def gather(self, own: Any, receivers: Collection[int] | None = None) -> list[Any]:
        """Returns every rank's value. A rank that is not among `receivers` gets an empty list.

        A value is JSON, a tensor or a `FewsyncError`, or any nesting of lists, tuples and dicts of
        those. Tensors arrive on the CPU, and a named tuple arrives as a plain one.
        """
        return self._gather_packed(pack(own), receivers) if self._others else [own]

    def gather_dicts(
        self, own: dict[Key, Value], receivers: Collection[int] | None = None
    ) -> dict[Key, Value]:
        """Returns the entries of all ranks' dicts on the `receivers`, and none on other ranks."""
        return {key: value for part in self.gather(own, receivers) for key, value in part.items()}

    def from_leader(self, compute: Callable[[], Value]) -> Value:
        """Calls `compute` on rank 0. Every rank returns its result, or raises its `FewsyncError`.

        The result must be something that `gather` can send.
        """
        if self.size == 1:
            return compute()
        try:
            result = compute() if self.leads else None
            message = pack(result)
        except FewsyncError as error:
            self.gather(error)
            raise
        first = self._gather_packed(message)[0]
        if isinstance(first, FewsyncError):
            raise first
        return cast(Value, result if self.leads else first)

    def _gather_packed(self, own: Tensor, receivers: Collection[int] | None = None) -> list[Any]:
        """Gathers values as `gather` does, for a value that `pack` has already encoded."""
        receivers = range(self.size) if receivers is None else receivers
        lengths = self.gather_tensor(torch.tensor(len(own)), small=True).tolist()
        senders = range(self.size) if self.rank in receivers else ()
        arriving = {rank: own.new_empty(lengths[rank]) for rank in senders if rank != self.rank}
        self.exchange({r: own for r in self._others if r in receivers}, arriving, small=True)
        return [unpack(arriving.get(rank, own)) for rank in senders]

    def check_agreement(
        self, settings: Mapping[str, Any], advice: str = "", model: nn.Module | None = None
    ) -> None:
        """Raises `InputError` on every rank if the ranks' settings or model structures differ."""
        described = [] if model is None else list(describe_tensors(model).items())
        (tensors, first), *others = self.gather((described, dict(settings)))
        leader = self.names[0]
        for rank, (their_tensors, other) in zip(self.names[1:], others, strict=True):
            # Tensors are matched by position, since a wrapper such as torch.compile renames them.
            for ours, theirs in itertools.zip_longest(tensors, their_tensors):
                if not (ours and theirs and ours[1] == theirs[1]):
                    here, there = (" as ".join(t or ["no more tensors"]) for t in (ours, theirs))
                    raise InputError(
                        f"The ranks must agree on the model's structure, but {leader} has {here}, "
                        f"where {rank} has {there}. {advice}".strip()
                    )
            for name in other | first:
                if other.get(name) != first.get(name):
                    raise InputError(
                        f"The ranks must agree, but {name} is {first.get(name)} on {leader} and "
                        f"{other.get(name)} on {rank}. {advice}".strip()
                    )

    def copy_from_first(self, tensors: Sequence[Tensor]) -> bool:
        """Copies rank 0's values into `tensors` on every rank, sending only those that differ.

        Returns whether this rank's values changed.
        """
        if self.size == 1:
            return False
        checksums = self.gather([checksum([tensor]) for tensor in tensors])
        for tensor, *each in zip(tensors, *checksums, strict=True):
            if len(set(each)) > 1:
                # Through `data`, so that a graph which the user has yet to differentiate survives.
                tensor.data.copy_(self.from_first(tensor.data))
        return bool(checksums[self.rank] != checksums[0])

    def from_first(self, tensor: Tensor) -> Tensor:
        """Returns rank 0's values of `tensor`, on every rank. It may overwrite `tensor`."""
        dense = tensor.contiguous()
        self.send(dense, 0, range(1, self.size))
        return dense

    def all_reduce(self, vector: Tensor) -> Tensor:
        """Returns the sum of `vector` over the ranks, and may overwrite `vector`.

        This uses the group's own collective. Unlike the other methods, it therefore must not run at
        the same time as the script's collectives on that group.
        """
        total = vector.to(self._gpu or "cpu")
        with self._on_own_gpu():
            dist.all_reduce(total, group=self.group)
        return total.to(vector.device)

    def gather_floats(self, own: Sequence[float]) -> list[list[float]]:
        """Returns every rank's numbers, in one round trip. All ranks must give the same count."""
        return self.gather_tensor(torch.tensor(own, dtype=torch.float64), small=True).tolist()

    def gather_tensor(self, own: Tensor, small: bool = False) -> Tensor:
        """Returns every rank's tensor, stacked along a new first axis."""
        everyone = own.new_empty(self.size, *own.shape)
        everyone[self.rank] = own
        if self._others:
            sent = everyone[self.rank].to(self._sending_gpu(small) or "cpu")  # once for all ranks
            arriving = {rank: everyone[rank] for rank in self._others}
            self.exchange(dict.fromkeys(self._others, sent), arriving, small)
        return everyone

    def all_to_all(self, shards: Tensor) -> Tensor:
        """Sends ``shards[r]`` to rank r, and returns the shards sent to this rank, stacked."""
        arrived = shards.clone()
        self.exchange({r: shards[r] for r in self._others}, {r: arrived[r] for r in self._others})
        return arrived

    def send(self, tensor: Tensor, source: int, receivers: Sequence[int]) -> None:
        """Overwrites `tensor` on the `receivers` with its value on the rank `source`.

        Every rank must call this. A rank that is not a receiver gets one byte of each megabyte, so
        that it does not time out while it waits.
        """
        whole = len(receivers) == self.size - 1
        for part in _bytes_of(tensor).split(max(1, tensor.nbytes) if whole else 4 * _PIECE):
            if self.rank == source:
                self.exchange({r: part if r in receivers else part[:1] for r in self._others}, {})
            else:
                self.exchange({}, {source: part if self.rank in receivers else part[:1].clone()})

    def _sending_gpu(self, small: bool) -> torch.device | None:
        return None if small and self.has_gloo else self._gpu

    def exchange(
        self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor], small: bool = False
    ) -> None:
        """Sends `outgoing` and fills `incoming`, which map ranks to contiguous tensors."""
        outgoing = {rank: tensor for rank, tensor in outgoing.items() if tensor.numel()}
        incoming = {rank: tensor for rank, tensor in incoming.items() if tensor.numel()}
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
                self._awaited, self.waiting_since = rank, time.monotonic()
                work.wait(*limit)
                self._pieces_done += 1
        for rank, target in targets.items():
            if arriving[rank] is not target:
                target.copy_(arriving[rank])

    def _start_by_gloo(
        self, sent: Mapping[int, Tensor], arriving: Mapping[int, Tensor]
    ) -> list[tuple[int | None, Any]]:
        """Starts every transfer. Returns each piece's rank and work, in the order to await them."""
        group: Any = self.group
        works = []
        # Post receives first, so that gloo's ready signal does not queue behind outgoing data.
        for call, tensors in (group.recv, arriving), (group.send, sent):
            for start in range(0, max(map(len, tensors.values()), default=0), _PIECE):
                for rank, tensor in tensors.items():
                    self._awaited = rank
                    if len(piece := tensor[start : start + _PIECE]):
                        works.append((start, rank, call([piece], self._members[rank], self._tag)))
        return [(rank, work) for _, rank, work in sorted(works, key=lambda entry: entry[0])]

    def _start_by_nccl(
        self, sent: Mapping[int, Tensor], arriving: Mapping[int, Tensor]
    ) -> list[tuple[int | None, Any]]:
        """Starts all transfers as one batch, or NCCL would deadlock. No work has a known rank."""
        group: Any = self.group
        batch = [
            dist.P2POp(call, tensor, dist.get_global_rank(group, self._members[rank]), group)
            for call, tensors in ((dist.irecv, arriving), (dist.isend, sent))
            for rank, tensor in tensors.items()
        ]
        self._awaited = None
        with self._on_own_gpu():
            return [(None, work) for work in dist.batch_isend_irecv(batch)]

    def _on_own_gpu(self) -> torch.cuda.device:
        """Returns a context that makes this rank's GPU current.

        NCCL hangs otherwise, and a script may not have set the device.
        """
        return torch.cuda.device(self._gpu if self._gpu and self._gpu.type == "cuda" else -1)

    def _nccl_timeout(self, gpu: torch.device) -> float:
        """Returns a timeout that raises an error before NCCL's watchdog ends the process."""
        group: Any = self.group
        watchdog: float = group._get_backend(gpu).options._timeout.total_seconds()
        return min(self._timeout or math.inf, 0.9 * watchdog)

    @contextmanager
    def _watched(self, timeout: float | None) -> Iterator[None]:
        """Logs the awaited rank if a transfer stalls, and turns a failure into a `SyncError`."""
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

        if self.reports_waits:
            threading.Thread(target=watch, args=(self._pieces_done,), daemon=True).start()
        try:
            yield
        except RuntimeError as error:
            if re.search("tim(ed|ing) out", str(error).lower()):  # gloo's words, and NCCL's
                limit = f"{timeout:g} s" if timeout else "the process group's timeout"
                what = f"Nothing came from {awaited()} for {limit}: it is frozen, cut off or busy."
            else:
                what = (
                    f"The sync with {awaited()} failed: another rank has died or left early, as a "
                    "LocalOptimizer does without finish(), or the network is down."
                )
            raise self.error(f"{what} The cause: {error}") from None
        finally:
            self.waiting_since = math.inf
            done.set()


def pack(value: Any) -> Tensor:
    """Encodes a value as bytes: the length of its JSON, the JSON, and its tensors' contents."""
    contents: list[Tensor] = []

    def encode(part: Any) -> Any:
        if isinstance(part, np.generic | np.ndarray):
            part = part.tolist()
        if part is None or isinstance(part, str | int | float):
            return part
        if isinstance(part, Tensor):
            dense = part.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            contents.append(_bytes_of(dense))
            return {"tensor": [str(part.dtype).removeprefix("torch."), list(part.shape)]}
        if isinstance(part, list):
            return list(map(encode, part))
        if isinstance(part, tuple):
            return {"tuple": list(map(encode, part))}
        if isinstance(part, Mapping):  # As pairs, since JSON would turn a key 3 into "3".
            return {"dict": [[encode(key), encode(item)] for key, item in part.items()]}
        if isinstance(part, FewsyncError):
            return {"error": [type(part).__name__, str(part)]}
        raise InputError(
            f"A {type(part).__name__} cannot be sent to another rank. Use numbers, strings and "
            "tensors, or lists and dicts of them."
        )

    text = bytearray(json.dumps(encode(value)).encode())
    length = torch.tensor([len(text)], device="cpu").view(torch.uint8)
    return torch.cat([length, torch.frombuffer(text, dtype=torch.uint8), *contents])


def unpack(message: Tensor) -> Any:
    """Decodes a message that `pack` encoded."""
    offset = 0

    def take(nbytes: int) -> Tensor:
        nonlocal offset
        offset += nbytes
        return message[offset - nbytes : offset].clone()

    def decode(tagged: dict[str, Any]) -> Any:
        ((kind, body),) = tagged.items()
        if kind == "tensor":
            tensor = torch.empty(body[1], dtype=getattr(torch, body[0]), device="cpu")
            _bytes_of(tensor).copy_(take(tensor.nbytes))
            return tensor
        if kind == "error":
            return _error_classes(FewsyncError).get(body[0], FewsyncError)(body[1])
        return tuple(body) if kind == "tuple" else dict(body)

    text = take(int(take(8).view(torch.int64)))
    return json.loads(text.numpy().tobytes(), object_hook=decode)


def _error_classes(base: type[FewsyncError]) -> dict[str, type[FewsyncError]]:
    classes = {base.__name__: base}
    for subclass in base.__subclasses__():
        classes |= _error_classes(subclass)
    return classes


def _own_gpu() -> torch.device:
    """Returns this rank's GPU, for a model that has not been moved there yet.

    NCCL fails if all ranks use the default, GPU 0.
    """
    index = torch.cuda.current_device() or (local_gpu() or 0) % torch.cuda.device_count()
    return torch.device("cuda", index)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
