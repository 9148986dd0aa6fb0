"""Finds the process group of a launch, and joins it if the script has not."""

import atexit
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.launch import launch_size

logger = logging.getLogger("fewsync")

PATIENCE = 10.0
"""The number of seconds after which a rank logs which ranks it is waiting for."""


def backends_of(group: "dist.ProcessGroup") -> dict[str, str]:
    """Returns the group's backend by device type, such as ``{"cpu": "gloo", "cuda": "nccl"}``."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def local_gpu() -> int | None:
    """Returns this rank's GPU index by `torchrun`'s convention, or None outside `torchrun`."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def launched_group(
    device: torch.device, group: "dist.ProcessGroup | None" = None
) -> "dist.ProcessGroup | None":
    """Returns `group`, or else the group of all ranks, or None for a process that runs alone.

    Under `torchrun`, this initialises the process group if the script has not.
    """
    if dist.is_available():
        if not dist.is_initialized() and {"WORLD_SIZE", "RANK", "MASTER_ADDR"} <= set(os.environ):
            if device.type == "cuda":
                torch.cuda.set_device(device)
            _join("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise InputError(
                "group must be a process group that this rank belongs to, such as the result of "
                'mesh.get_group("peers").'
            )
        if dist.is_initialized():
            return group or dist.group.WORLD
    variable, size = launch_size()
    if size > 1:
        raise InputError(
            f"This process is one of {size} ({variable}={size}), but there is no process group, so "
            "each would train alone. Start them with torchrun, or call "
            "torch.distributed.init_process_group first. If they are meant to be separate runs, "
            "set WORLD_SIZE=1."
        )
    return None


def _join(backend: str) -> None:
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    # torchrun keeps its store across restarts, and ranks that read the last attempt's addresses
    # from it hang. Machines do not share a count of restarts, so the ranks agree on a new name.
    name = _offer_name(store, size) if rank == 0 else _accept_name(store, rank)
    store = dist.PrefixStore(f"fewsync/{name}", store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave)


def _offer_name(store: Any, size: int) -> str:
    """Offers a new name to the latest process of each rank, and returns it once all accept."""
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
        if name := _read(store, f"offer/{process}"):  # If rank 0 restarts, it offers a new name.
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
