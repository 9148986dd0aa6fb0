"""Adds fewsync's own state to an optimizer's state dict, and reads it back.

`torch.distributed.checkpoint` keeps only an optimizer's state and parameter groups, and loads only
the keys that a new optimizer has. So the first parameter group carries the rank's whole state, in
one `Parcel`. That state is a dict with these entries:

    own       what describes the optimizer, and under "training" the driver's state
    state     the state of the inner optimizer
    groups    the parameter groups
    weights   the rank's own weights, if the model's state dict may come back with another site's
"""

import copy
from collections import ChainMap
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from fewsync.algorithms.interface import Algorithm
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import trainable_parameters
from fewsync.core.settings import check_same
from fewsync.core.state import State
from fewsync.core.version import FORMAT, check_format
from fewsync.distributed import fsdp, resharding
from fewsync.distributed.parcel import Address, Parcel
from fewsync.distributed.topology import Topology
from fewsync.migration import optimizer as migration


class NeverEmpty(ChainMap[Any, Any]):
    """A view of an optimizer's state that is truthy even when it is empty.

    `torch.distributed.checkpoint` calls `step` on any optimizer whose state is empty.
    """

    def __bool__(self) -> bool:
        return True


class Saved(NamedTuple):
    """What a rank finds in a `LocalOptimizer`'s state dict."""

    states: list[dict[str, Any]]
    """The states of saved ranks. There is one, unless the site's number of ranks has changed."""
    is_merged: bool
    """Whether `torch.distributed.checkpoint` has mixed the ranks' other values, such as weights."""


def local_weights(model: nn.Module) -> State:
    """Returns all that local steps change: the trainable parameters and shared buffers."""
    model = fsdp.unwrapped(model)
    tensors = shared_buffers(model) | {n: p for n, p in model.named_parameters() if p.requires_grad}
    return {name: tensor.detach() for name, tensor in tensors.items()}


def add_own_part(
    saved: dict[str, Any], own: dict[str, Any], weights: State, topology: Topology, maker: object
) -> dict[str, Any]:
    """Returns torch's state dict `saved`, with `own` and this rank's own `weights` added."""
    site, (first, *others) = topology.site, saved["param_groups"]
    place = {"layout": site.layout, "rank": site.rank, "number": topology.number}
    own = own | {"format_version": FORMAT, "site": place}
    state = {"own": own, "state": saved["state"], "weights": weights}
    state = resharding.stored(state, site) | {"groups": copy.deepcopy(saved["param_groups"])}
    parcel = Parcel.of([state], Address(topology.number, site.rank, site.size))
    parcel.maker = maker
    # The parcel's state is the one that is loaded. Sharded state is not stored a second time.
    shown = saved["state"] if site.mesh is None else {}
    return {"state": shown, "param_groups": [first | {"fewsync": parcel}, *others]}


def _own_groups(groups: list[dict[str, Any]], maker: object) -> list[dict[str, Any]]:
    """Returns those of the parameter `groups` that belong to the optimizer that `maker` identifies.

    If `set_state_dict` is given several new optimizers, it passes each of them the groups of all.
    """
    starts = [at for at, group in enumerate(groups) if "fewsync" in group]
    if len(starts) <= 1:
        return groups
    for start, stop in pairwise([*starts, len(groups)]):
        if maker is not None and getattr(groups[start]["fewsync"], "maker", None) is maker:
            return groups[start:stop]
    raise InputError(
        f"This state joins those of {len(starts)} LocalOptimizers, and fewsync cannot tell which "
        "part belongs to this optimizer. Call get_state_dict with the optimizers that are to "
        "resume, and load the checkpoint into the state dict that it returns. Or save each "
        "optimizer under a key of its own."
    )


def unpacked(state_dict: Mapping[str, Any], maker: object = None) -> Saved:
    """Undoes `add_own_part`, even after a trip through `torch.distributed.checkpoint`."""
    groups = [dict(group) for group in _own_groups(state_dict.get("param_groups", [{}]), maker)]
    carried = groups[0].pop("fewsync", None)
    if isinstance(carried, Parcel) and carried.was_loaded:
        return Saved(carried.states(), is_merged=True)
    if isinstance(carried, Parcel | Mapping):
        states = carried.states() if isinstance(carried, Parcel) else carried["states"]
        saved = Saved(states, is_merged=False)
    elif (state := migration.rank_state(state_dict, carried)) is not None:
        saved = Saved([state], is_merged=False)
    else:
        raise InputError(
            "This state is not a LocalOptimizer's, or flatten_optimizer_state_dict has dropped a "
            "part of it. If it is the inner optimizer's, load it there."
        )
    # The script may have edited the groups, and torch may have put names in place of the indices.
    places = iter(range(sum(len(group["params"]) for group in groups)))
    groups = [group | {"params": [next(places) for _ in group["params"]]} for group in groups]
    return saved._replace(states=[state | {"groups": groups} for state in saved.states])


def set_local_weights(model: nn.Module, weights: State) -> None:
    """Loads into `model` the `weights` that `local_weights` returned."""
    fsdp.reshard(model := fsdp.unwrapped(model))
    parameters = dict(model.named_parameters())
    device = next(iter(trainable_parameters(model).values())).device
    for name in weights.keys() & parameters.keys():
        fsdp.local_of(parameters[name]).data.copy_(fsdp.local_of(weights[name]))
    set_buffers(model, {n: value.to(device) for n, value in weights.items() if n not in parameters})


def keep_weights(model: nn.Module, weights: State) -> list[RemovableHandle]:
    """Loads `weights` into the model now, and once more after the model next loads a state dict.

    `set_state_dict` loads the model after the optimizer, from weights that another rank saved.
    """

    def restore(*_: Any) -> None:
        set_local_weights(model, weights)
        weights.clear()

    set_local_weights(model, weights)
    # A wrapper, such as DistributedDataParallel, may be loaded through the module inside it.
    modules = [model]
    while len(children := list(modules[-1].children())) == 1:
        modules += children
    # Call `nn.Module`'s method directly, since TorchScript modules disable their own.
    return [nn.Module.register_load_state_dict_post_hook(module, restore) for module in modules]


def check_saved(own: Mapping[str, Any], ours: Mapping[str, Any], algorithm: Algorithm) -> None:
    """Refuses the saved state `own` unless it fits the optimizer that `ours` describes."""
    check_format(own["format_version"], "The optimizer's state")
    identity, rank, ranks = ours["identity"], ours["rank"], ours["ranks"]
    for (_, was), (name, now) in zip(own["parameters"], ours["parameters"], strict=False):
        if was != now:
            raise InputError(f"Cannot resume this optimizer: {name} was {was}, and is now {now}.")
    if 0 < (was := len(own["parameters"])) != (now := len(ours["parameters"])):
        raise InputError(f"Cannot resume this optimizer: it had {was} parameters, and has {now}.")
    check_same({"personal": None} | own["identity"], identity, "this optimizer")
    training = own["training"]
    if not training or (own["rank"], own["ranks"]) == (rank, ranks):
        return
    if "personal" in identity and own["rank"] != rank:
        raise InputError(
            f"This state holds rank {own['rank']}'s personal tensors. Save one for each rank."
        )
    if algorithm.pools_memory and own["ranks"] != ranks:
        raise InputError(f"{type(algorithm).__name__} must resume on as many ranks as saved it.")
    mid_round = training["progress"]["steps"] or "flight" in training
    if mid_round and not training.get("from_last_sync"):
        worker = "site" if own["site"]["layout"] else "rank"
        raise InputError(
            f"{worker.title()} {own['rank']} of {own['ranks']} saved this state in mid-round, "
            f"where each {worker}'s differs, and this is {worker} {rank} of {ranks}. Resume each "
            f"from its own state, with as many {worker}s as before, or call optimizer.sync() "
            "before saving."
        )


def rewind_to_last_sync(state_dict: dict[str, Any]) -> int:
    """Marks a state so that any rank may resume from its last sync. Returns the steps dropped."""
    if (training := unpacked(state_dict).states[0]["own"]["training"]) is None:
        return 0
    training["from_last_sync"] = True
    return int(training["progress"]["steps"])
