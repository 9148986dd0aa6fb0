"""The ranks of a process group, and the few things that every user of one needs."""

import atexit
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.storage import checksum

logger = logging.getLogger("fewsync")

PATIENCE = 10.0
"""Seconds after which a rank says whom it is waiting for."""


class Ranks:
    """With no `group`, this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self.group, self.device = group, device
        """Where the tensors of a collective call must be."""
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        if group is not None and device.type == "cpu" and "cpu" not in backends_of(group):
            self.device = torch.device("cuda", torch.cuda.current_device())

    def gather(self, own: Any) -> list[Any]:
        """Every rank's object. They travel pickled: ranks trust one another."""
        everyone = [own] * self.size
        if self.size > 1:
            # NCCL takes objects through the current GPU, which a script need not have set.
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                dist.all_gather_object(everyone, own, group=self.group)
        return everyone

    def from_first(self, tensor: Tensor) -> Tensor:
        """The first rank's values. It may overwrite `tensor`."""
        assert self.group is not None
        dense = tensor.to(self.device).contiguous()
        source = dist.get_global_rank(self.group, 0)
        dist.broadcast(dense.view(-1).view(torch.uint8), source, group=self.group)
        return dense

    def check_agreement(self, settings: Mapping[str, Any], advice: str = "") -> None:
        first, *others = self.gather(dict(settings))
        for rank, other in enumerate(others, start=1):
            for name, value in other.items():
                if value != first.get(name):
                    raise InputError(
                        f"The ranks must agree, but {name} is {first.get(name)} on rank 0 and "
                        f"{value} on rank {rank}. {advice}".strip()
                    )

    def copy_from_first(self, tensors: Sequence[Tensor]) -> bool:
        """Give every rank the first one's values, sending only those that differ anywhere.

        Returns whether this rank's changed.
        """
        if self.size == 1:
            return False
        checksums = self.gather([checksum([tensor]) for tensor in tensors])
        for tensor, *each in zip(tensors, *checksums, strict=True):
            if len(set(each)) > 1:
                # Through `data`, so that a graph which the user has yet to differentiate survives.
                tensor.data.copy_(self.from_first(tensor.detach()))
        return bool(checksums[self.rank] != checksums[0])


def backends_of(group: "dist.ProcessGroup") -> dict[str, str]:
    """By type of device, such as ``{"cpu": "gloo", "cuda": "nccl"}``."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def local_gpu() -> int | None:
    """The GPU that is this rank's by `torchrun`'s convention."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def launched_ranks(device: torch.device, group: "dist.ProcessGroup | None" = None) -> Ranks:
    """`group`, or else all ranks. Under `torchrun`, this joins them if the script has not."""
    if not dist.is_available():
        return Ranks(None, device)
    if not dist.is_initialized() and {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= set(os.environ):
        if device.type == "cuda":
            torch.cuda.set_device(device)
        _join("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError("group must be a process group that this rank belongs to.")
    return Ranks(group or dist.group.WORLD, device)


def _join(backend: str) -> None:
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    # torchrun keeps its store across restarts, and ranks that read the last attempt's addresses
    # from it hang. Machines do not share a count of restarts, so the ranks agree on a new name.
    name = _offer_name(store, size) if rank == 0 else _accept_name(store, rank)
    store = dist.PrefixStore(f"fewsync/{name}", store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave)


def _offer_name(store: Any, size: int) -> str:
    """Offer a name to whichever process last said hello as each rank, until all have taken it."""
    name, awaited = uuid.uuid4().hex, set(range(1, size))
    for _ in _polls(store, lambda: f"ranks {sorted(awaited)}"):
        for rank in sorted(awaited):
            if process := _read(store, f"hello/{rank}"):
                store.set(f"fewsync/offer/{process}", name)
                if _read(store, f"taken/{process}") == name:
                    awaited.remove(rank)
        if not awaited:
            break
    store.set(f"fewsync/agreed/{name}", name)
    return name


def _accept_name(store: Any, rank: int) -> str:
    process = uuid.uuid4().hex
    store.set(f"fewsync/hello/{rank}", process)
    for _ in _polls(store, lambda: "the other ranks"):
        if name := _read(store, f"offer/{process}"):  # A first rank that restarts makes another.
            store.set(f"fewsync/taken/{process}", name)
            if _read(store, f"agreed/{name}"):
                break
    return name


def _read(store: Any, key: str) -> str:
    return store.get(f"fewsync/{key}").decode() if store.check([f"fewsync/{key}"]) else ""


def _polls(store: Any, awaited: Callable[[], str]) -> Iterator[None]:
    began, said = time.monotonic(), False
    while (waited := time.monotonic() - began) < store.timeout.total_seconds():
        yield
        if waited > PATIENCE and not said:
            logger.warning("fewsync: waiting for %s to start.", awaited())
            said = True
        time.sleep(min(1, 0.01 + waited / 20))
    raise FewsyncError(f"After {waited:.0f} s, {awaited()} have not started.")


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
