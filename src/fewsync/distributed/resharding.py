"""Turns a rank's state into plain tensors to save, and restores it on a site of any layout.

A `Sharded` tensor or a DTensor is saved as a *piece*. That is a dict of the rank's own values and
of the cuts that say where they lie in the whole tensor.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.distributed import fsdp
from fewsync.distributed.sharded import Sharded
from fewsync.distributed.site import Site
from fewsync.distributed.spread import Cut, Spread
from fewsync.rounds.compress import BLOCK

Path: TypeAlias = tuple[Any, ...]

_CUTS = "fewsync's cuts"
_BUFFER = "^(buffers/|personal/|sums/buffer/)"


def stored(state: dict[str, Any], site: Site) -> dict[str, Any]:
    """Returns `state` with a piece in the place of each sharded tensor. No values are copied."""

    def piece(path: Path, value: Any) -> Any:
        if isinstance(value, Sharded) and value.is_contiguous():
            cuts, local, axes = value.span.cuts, value.span.local, None
        elif isinstance(value, Tensor) and fsdp.mesh_of(value) is not None:
            value = fsdp.settled(value)
            cuts, axes = (fsdp.cut_of(value),), fsdp.sharded_axes(value)
            local = fsdp.local_of(value).detach().reshape(-1)
        else:
            return value.whole() if isinstance(value, Sharded) else value
        shard = min(site.shard, len(cuts[0].bounds) - 2)  # A replicated tensor has one shard.
        where = {_CUTS: list(map(tuple, cuts)), "shard": shard, "axes": axes}
        return where | {"shape": list(value.shape), "values": local}

    return _mapped(state, piece)


def revived(state: dict[str, Any], site: Site, device: torch.device) -> dict[str, Any]:
    """Undoes `stored`, on a site with the same layout as the one that saved `state`."""
    saver = state["own"]["site"]["rank"]
    for rank, other in enumerate(site.transport.gather(saver) if site.mesh is not None else ()):
        if other != rank:
            raise InputError(
                f"The state that the site's rank {rank} was given holds the shard of its rank "
                f"{other}. Save one for each rank, or use torch.distributed.checkpoint."
            )
    if saver != site.rank:
        drop_entries(state["own"], "residuals/")  # They belong to another share.

    def tensor(path: Path, value: Any) -> Any:
        if not _is_piece(value):
            return value
        if value["axes"] is None:
            return Sharded(_spread(value), site, value["shape"])
        return fsdp.as_dtensor(value["values"].to(device), value["shape"], site.mesh, value["axes"])

    return _mapped(state, tensor)


def outline(states: Sequence[dict[str, Any]], site: Site) -> dict[str, Any]:
    """Returns the state of the site's first rank on every rank, without its pieces' values."""

    def emptied(path: Path, value: Any) -> Any:
        return value | {"values": value["values"][:0]} if _is_piece(value) else value

    def first() -> dict[str, Any]:
        if not states:
            raise InputError("The checkpoint holds no state for this site, or for a first site.")
        return _mapped(min(states, key=lambda state: state["own"]["site"]["rank"]), emptied)

    return site.transport.from_leader(first)


def resharded(
    state: dict[str, Any],
    saved: Sequence[dict[str, Any]],
    site: Site,
    model: nn.Module,
    stepped: Sequence[Tensor],
) -> dict[str, Any]:
    """Fills in the outline `state` for this site's layout. Every rank of the site must call this.

    The ranks exchange one parameter's values at a time.

    Args:
        saved: These are the saved ranks' states that this rank has read.
        stepped: These are the parameters of the optimizer's groups, in order.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    named, device = dict(fsdp.unwrapped(model).named_parameters()), trained[0].device

    def parameter_at(path: Path) -> Tensor | None:
        if path[0] == "state":
            return stepped[path[1]]
        if path[0] == "weights":
            return named.get(path[1])
        kind, _, position = str(path[-1]).partition("/")
        return trained[int(position)] if kind == "remainders" else None

    def own_values(path: Path, value: Any, cuts: Sequence[Cut], shard: int) -> Tensor:
        kept, start = [], 0
        for cut in cuts:
            if _is_piece(value):
                pieces = [reduce(getitem, path, each) for each in saved]
                whole = _gathered(value, pieces, start, start + cut.size, site)
            else:
                whole = value.reshape(-1)[start : start + cut.size]
            kept.append(whole[cut.selector(shard, whole.device)].clone())
            start += cut.size
        return torch.cat(kept)

    def converted(path: Path, value: Any) -> Any:
        if not (_is_piece(value) or isinstance(value, Tensor)):
            return value
        shape = tuple(value["shape"] if _is_piece(value) else value.shape)
        size, like = math.prod(shape), parameter_at(path)
        if str(path[-1]).startswith("residuals/"):
            return value[slice(*site.shares(size, BLOCK)[site.rank])].clone()
        if like is not None and fsdp.mesh_of(like) and shape == like.shape:
            local = own_values(path, value, [fsdp.cut_of(like)], site.shard)
            return fsdp.as_dtensor(local.to(device), shape, site.mesh, fsdp.sharded_axes(like))
        if site.mesh is not None and like is None and shape == (sum(p.numel() for p in trained),):
            cuts = tuple(map(fsdp.cut_of, trained))
            return Sharded(
                Spread(own_values(path, value, cuts, site.shard), cuts, site.shard), site
            )
        if _is_piece(value):
            value = own_values(path, value, [Cut(size, max(size, 1), (0, size))], 0).view(shape)
        if site.mesh is not None and path[0] == "state" and shape:
            return fsdp.as_dtensor(value.to(device), shape, site.mesh, [None] * site.mesh.ndim)
        return value

    if state["own"]["site"]["layout"]:  # Its ranks each had a share of the rounding errors.
        drop_entries(state["own"], "residuals/")
    state = _mapped(state, converted)
    _rename_buffers(state["own"], model)
    return state


def drop_entries(own: Mapping[str, Any], *prefixes: str) -> None:
    """Removes the training's tensors whose names start with any of `prefixes`."""
    for part in _holders_of_tensors(own):
        part["tensors"] = {n: v for n, v in part["tensors"].items() if not n.startswith(prefixes)}


def _holders_of_tensors(own: Mapping[str, Any]) -> list[dict[str, Any]]:
    training = own["training"] or {}
    return list(filter(None, [training, training.get("flight")]))


def _rename_buffers(own: Mapping[str, Any], model: nn.Module) -> None:
    """Adds or removes the prefix that DistributedDataParallel puts on the buffers' names."""
    now = next(model.named_parameters())[0]
    was = own["parameters"][0][0] if own["parameters"] else now
    old, new = ("module." * (a == f"module.{b}") for a, b in ((was, now), (now, was)))
    for part in _holders_of_tensors(own):
        pattern = _BUFFER + re.escape(old)
        part["tensors"] = {re.sub(pattern, rf"\1{new}", n): v for n, v in part["tensors"].items()}


def _gathered(like: Any, pieces: Sequence[Any], start: int, stop: int, site: Site) -> Tensor:
    """Returns the saved tensor's values from `start` to `stop`, from all the ranks' `pieces`."""
    own = {piece["shard"]: _spread(piece).part(start, stop).local for piece in pieces}
    found, spread = site.transport.gather_dicts(own), _spread(like)
    if missing := set(range(len(spread.cuts[0].bounds) - 1)) - found.keys():
        raise InputError(
            f"This state was saved from a sharded model, and shard {min(missing)} is missing. To "
            "resume on fewer ranks, save and load with torch.distributed.checkpoint."
        )
    whole = spread.local.new_empty(stop - start, device="cpu")
    part = Spread(spread.local, spread.cuts_between(start, stop), spread.shard)
    for shard, values in found.items():
        part.place(values.cpu(), shard, whole)
    return whole


def _is_piece(value: Any) -> bool:
    return isinstance(value, dict) and _CUTS in value


def _spread(piece: Mapping[str, Any]) -> Spread:
    return Spread(piece["values"], tuple(Cut(*cut) for cut in piece[_CUTS]), piece["shard"])


def _mapped(
    tree: dict[str, Any], function: Callable[[Path, Any], Any], path: Path = ()
) -> dict[str, Any]:
    """Returns a copy of the nested dicts, in which `function` has replaced each other value."""
    return {
        key: _mapped(value, function, (*path, key))
        if isinstance(value, dict) and not _is_piece(value)
        else function((*path, key), value)
        for key, value in tree.items()
    }
