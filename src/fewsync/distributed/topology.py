"""Finds this rank's site from its model, and its peers from `group`, and checks that they fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.ranks import launched_group
from fewsync.core.transport import Transport
from fewsync.distributed import fsdp
from fewsync.distributed.site import Site, SiteError

Value = TypeVar("Value")


def init_process_group(device: torch.device | str = "cpu") -> None:
    """Makes torch's default process group under `torchrun`, in a way that survives restarts.

    `LocalOptimizer` does this by itself. Call it only if you need the group earlier, to make a
    device mesh or a DistributedDataParallel. After `torchrun` has restarted its ranks, torch's own
    function can hang, because it finds their old addresses. This function does nothing if the group
    exists, or if the process was started alone.

    Args:
        device: This rank trains on this device. A CUDA device becomes the current one, and the
            group then has both NCCL and gloo.

    Examples:
        >>> import fewsync
        >>> fewsync.init_process_group("cpu")
    """
    launched_group(torch.device(device))


@dataclass
class Topology:
    """This rank's site, and the transport to its peers, which are one rank of each site."""

    site: Site
    peers: Transport
    number: int
    """A number for the site that no other site among the launched ranks has."""

    def check_agreement(self, settings: Mapping[str, Any], model: nn.Module) -> None:
        """Raises an `InputError` on every rank if any two differ in their settings or models."""
        for ranks in self.site.transport, self.peers:
            self.everywhere(lambda: ranks.check_agreement(settings, model=model))  # noqa: B023

    def everywhere(self, check: Callable[[], Value]) -> Value:
        return _everywhere(self.site.transport, self.peers, check)


def connect(
    model: nn.Module,
    group: "dist.ProcessGroup | None",
    name: str | None,
    timeout: float | None,
    device: torch.device,
) -> Topology:
    """Returns the topology of the ranks in `group`, or that of one site if `group` is None."""
    tensors = [tensor for tensor in model.parameters() if fsdp.mesh_of(tensor) is not None]
    mesh = max(map(fsdp.mesh_of, tensors), key=lambda mesh: mesh.size(), default=None)
    inside = _site_transport(model, mesh, device)
    across = Transport.over(group, timeout, device)
    _everywhere(inside, across, lambda: fsdp.check_sharding(model, mesh) if tensors else None)

    layout = f"{inside.size} whole copies" if inside.size > 1 else ""
    if mesh is not None:
        layout = f"shards on a mesh of shape {list(mesh.shape)} ("
        layout += _runs([fsdp.sharded_axes(tensor) for tensor in tensors]) + ")"
    shards, names, ranks = zip(
        *inside.gather([fsdp.shard_index(tensors[0]) if tensors else 0, name, _global_rank()]),
        strict=True,
    )
    everyone = across.gather((ranks, inside.rank, layout, name))
    seen = inside.gather(sorted({site for site, *_ in everyone}))
    members = _everywhere(inside, across, lambda: _peers(everyone, across.rank, seen, names))

    unnamed = "rank" if inside.size == 1 else "site"
    labels = [everyone[member][-1] or f"{unnamed} {i}" for i, member in enumerate(members)]
    peers = across.among(members, labels)
    is_everyone = group is not None and peers.size * inside.size == dist.get_world_size()
    site = Site(inside, shards, mesh, layout)
    return Topology(site, peers, peers.rank if is_everyone else min(ranks))


def _site_transport(model: nn.Module, mesh: Any, device: torch.device) -> Transport:
    """Connects the ranks that average the model's gradients at every step.

    These wait for one another as long as their process group allows, since one of them may be busy
    with a long transfer to its peers.
    """
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    group, members = None if wrapper is None else wrapper.process_group, None
    if mesh is not None and mesh.ndim == 1:
        group = mesh.get_group()
    elif mesh is not None:  # A mesh has a group for each dimension, and none for all of its ranks.
        group, members = dist.group.WORLD, mesh.mesh.flatten().tolist()
    transport = Transport.over(group, None, device, members)
    transport.names = [f"rank {rank}" for rank in transport.gather(_global_rank())]
    transport.error, transport.reports_waits = SiteError, False
    return transport


def _peers(everyone: list[Any], own: int, seen: list[Any], names: tuple[Any, ...]) -> list[int]:
    """Returns this rank's peers, as ranks of the group, in the order of their sites.

    Args:
        everyone: Each rank of the group gives its site's ranks, its own place among them, the
            site's layout and the site's name.
        own: This is this rank's place in the group.
        seen: Each rank of this site gives the sites that it found in its group.
        names: Each rank of this site gives the site's name.
    """
    site, place, layout, _ = everyone[own]
    sites = seen[place]
    for other, _, its_layout, _ in everyone:
        if its_layout != layout:
            here, there = (each or "one whole copy" for each in (layout, its_layout))
            raise InputError(
                f"Every site must hold the model in the same way, but the ranks {list(site)} have "
                f"{here}, and the ranks {list(other)} have {there}."
            )
    if len(sites) == 1 and len(everyone) > 1:
        raise InputError(
            f"The model already averages its gradients over the ranks {list(site)} at every step, "
            "and group has no other ranks, so there would be no local steps. If those ranks are "
            'one site, pass one rank from each site as group, as in mesh.get_group("peers"). If '
            "they are all the sites, give DistributedDataParallel or fully_shard only one site's "
            "ranks, which under HSDP include the replicas."
        )
    peers = {each: rank for rank, (each, at, *_) in enumerate(everyone) if at == place}
    if len(peers) < len(sites) or any(each != sites for each in seen):
        raise InputError(
            f"group does not fit the sites {[list(each) for each in sites]}. The first ranks of "
            "all sites must share a group, and so must their second ranks, and so on. With a mesh "
            'whose dimensions are ("peers", "site"), pass mesh.get_group("peers").'
        )
    if len(set(names)) > 1:
        raise InputError(f"The ranks {list(site)} are one site, but have the names {list(names)}.")
    given = [name for rank in peers.values() if (name := everyone[rank][-1])]
    if len(set(given)) < len(given):
        raise InputError(f"Each site needs a name of its own, but the names are {given}.")
    return sorted(peers.values()) if len(site) == 1 else [peers[each] for each in sites]


def _everywhere(inside: Transport, across: Transport, check: Callable[[], Value]) -> Value:
    """Returns the result of `check`, or raises its error on all ranks if it fails on any.

    No rank is then left waiting for one that has given up.
    """
    error = None
    try:
        value = check()
    except FewsyncError as raised:
        error = raised
    for ranks in inside, across, inside:
        heard = ranks.gather(error)
        error = error or next(filter(None, heard), None)
    if error is not None:
        raise error
    return value


def _global_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _runs(axes: list[list[int | None]]) -> str:
    """Describes every parameter's sharded axes briefly, in the parameters' order."""
    return ", ".join(
        f"{len(list(run))} parameters split along the axes {each}" for each, run in groupby(axes)
    )
