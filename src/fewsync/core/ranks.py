"""The ranks of a process group, and the few things that every user of one needs."""

import atexit
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.core.storage import checksum


class Ranks:
    """With no `group`, this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self.group, self.device = group, device
        """Where the tensors of a collective call must be."""
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        if group is not None and device.type == "cpu" and dist.get_backend(group) == "nccl":
            self.device = torch.device("cuda", torch.cuda.current_device())

    def gather(self, own: Any) -> list[Any]:
        """Every rank's object. They travel pickled: ranks trust one another."""
        everyone = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, own, group=self.group)
        return everyone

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
        if self.group is None or self.size == 1:
            return False
        checksums = self.gather([checksum([tensor]) for tensor in tensors])
        for tensor, *each in zip(tensors, *checksums, strict=True):
            if len(set(each)) > 1:
                dense = tensor.detach().to(self.device).contiguous()
                source = dist.get_global_rank(self.group, 0)
                dist.broadcast(dense.view(-1).view(torch.uint8), source, group=self.group)
                # Through `data`, so that a graph which the user has yet to differentiate survives.
                tensor.data.copy_(dense)
        return bool(checksums[self.rank] != checksums[0])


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
    # from it hang. Only under an elastic rendezvous can machines disagree on the attempt's number.
    elastic = os.environ.get("TORCHELASTIC_RUN_ID", "none") != "none"
    one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") if one_machine or not elastic else None
    store = dist.PrefixStore(f"fewsync/{attempt}", store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
