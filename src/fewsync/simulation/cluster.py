"""The ranks that share a simulation under `torchrun`. Alone, every method here is trivial."""

import atexit
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.state import State
from fewsync.simulation.examples import CPU
from fewsync.simulation.totals import Totals

Value = TypeVar("Value")


def local_gpu() -> int | None:
    """The GPU that is this rank's by `torchrun`'s convention."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Cluster:
    def __init__(self, distributed: bool, device: torch.device) -> None:
        self.rank, self.size, self._device = 0, 1, device
        if not distributed or not dist.is_available():
            return
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def owns(self, client: int) -> bool:
        return client % self.size == self.rank

    def from_leader(self, compute: Callable[[], Value]) -> Value:
        """Call `compute` on rank 0. Every rank gets its result, or its `FewsyncError`."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None]
        if self.leads:
            try:
                box[0] = compute()
            except FewsyncError as error:
                box[0] = error
        dist.broadcast_object_list(box)
        if isinstance(box[0], FewsyncError):
            raise box[0]
        return cast(Value, box[0])

    def check_agreement(self, description: dict[str, Any]) -> None:
        everyone: list[Any] = [description] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, description)
        for rank, other in enumerate(everyone):
            for name, value in other.items():
                if value != everyone[0].get(name):
                    raise InputError(
                        f"Ranks share one simulation, but {name} is {everyone[0].get(name)} on "
                        f"rank 0 and {value} on rank {rank}. To run apart, pass distributed=False."
                    )

    def copy_leaders_weights(self, model: nn.Module) -> None:
        for tensor in (*model.parameters(), *model.buffers()):
            dense = tensor.detach().to(self._device).contiguous()
            dist.broadcast(dense.view(-1).view(torch.uint8), 0)
            tensor.detach().copy_(dense)

    def reduce(self, totals: Totals, blank: Callable[[], State], dtype: torch.dtype) -> None:
        """Sum `totals` over the ranks, in one all-reduce. `blank` gives zeros to an idle rank."""
        if self.size == 1:
            return
        sums = dict(sorted((totals.sums or blank()).items()))
        # One rank alone fills each cell of the table, so two floats carry it without loss.
        coarse = totals.table.to(dtype)
        parts = [*sums.values(), coarse, totals.table - coarse]
        message = torch.cat([part.flatten().to(dtype) for part in parts])
        dist.all_reduce(message)
        pieces = message.split([part.numel() for part in parts])
        *summed, coarse, fine = (
            piece.view(p.shape) for piece, p in zip(pieces, parts, strict=True)
        )
        totals.sums = dict(zip(sums, summed, strict=True))
        totals.table = coarse.double() + fine

    def gather_memories(self, own: dict[int, State]) -> dict[int, State]:
        """Every rank's clients' state, on rank 0."""
        if self.size == 1:
            return own
        on_host = {
            client: {n: v.to(CPU) for n, v in state.items()} for client, state in own.items()
        }
        parts: list[Any] = [{}] * self.size
        dist.gather_object(on_host, parts if self.leads else None)
        return {client: state for part in parts for client, state in part.items()}
