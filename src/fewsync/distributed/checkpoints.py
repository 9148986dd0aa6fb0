"""Adds fewsync's own state to an optimizer's state dict, and reads it back.

`torch.distributed.checkpoint` assumes that values with the same key are equal on all ranks, and
stores only one of them. It also loads only the keys that a new optimizer has, keeps only the state
and the parameter groups, and treats a tuple as a single value. So the first parameter group carries
the rank's whole state as a tuple, under a key that is unique to the rank. This copies no tensor.
"""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import trainable_parameters
from fewsync.core.settings import check_same
from fewsync.core.state import State
from fewsync.core.version import FORMAT, check_format


class NeverEmpty(ChainMap[Any, Any]):
    """A view of an optimizer's state that is truthy even when it is empty.

    `torch.distributed.checkpoint` calls `step` on any optimizer whose state is empty.
    """

    def __bool__(self) -> bool:
        return True


class Saved(NamedTuple):
    """A `LocalOptimizer`'s state dict, taken apart."""

    torch_state: dict[str, Any]
    own: dict[str, Any]
    weights: State
    """This rank's weights, if the model's state dict may hold another rank's."""


def local_weights(model: nn.Module) -> State:
    """Returns all that local steps change: the trainable parameters and shared buffers."""
    tensors = shared_buffers(model) | {n: p for n, p in model.named_parameters() if p.requires_grad}
    return {name: tensor.detach() for name, tensor in tensors.items()}


def add_own_part(saved: dict[str, Any], own: dict[str, Any], weights: State) -> dict[str, Any]:
    """Returns the state dict `saved`, with `own` and this rank's own `weights` added."""
    own = own | {"format_version": FORMAT}
    first, *others = saved["param_groups"]
    carried: dict[str, Any] = {"fewsync": (own, dict(saved["state"]))}
    if key := _rank_key():
        carried[key] = (*carried["fewsync"], saved["param_groups"], weights)
    # A checkpoint stores the entries of "training" one by one, so a new optimizer must not ask for
    # a key of that name.
    shown = own if own["training"] else {n: v for n, v in own.items() if n != "training"}
    return saved | {"param_groups": [first | carried, *others], "fewsync": shown}


def split_own_part(state_dict: Mapping[str, Any]) -> Saved:
    """Undoes `add_own_part`, even after a trip through `torch.distributed.checkpoint`."""
    rest = dict(state_dict)
    rest["param_groups"] = groups = [dict(group) for group in rest.get("param_groups", [{}])]
    carried = {key: groups[0].pop(key) for key in list(groups[0]) if key.startswith("fewsync")}
    own = rest.pop("fewsync", None)
    if own is None and not carried:
        raise InputError(
            "This state is not a LocalOptimizer's. If it is the inner optimizer's, load it there."
        )
    if own is not None and (not carried or own is carried["fewsync"][0]):
        return Saved(rest, own, {})

    # The state has been through `torch.distributed.checkpoint`, so the rest may be any rank's.
    weights: State = {}
    if (entry := carried.get(_rank_key())) and entry[0]["training"]:
        own, rest["state"], groups, weights = entry
    else:
        own, rest["state"] = carried["fewsync"]
    places = iter(range(sum(len(group["params"]) for group in groups)))
    # The checkpoint may also have replaced the parameters' indices with their names.
    rest["param_groups"] = [g | {"params": [next(places) for _ in g["params"]]} for g in groups]
    return Saved(rest, own, weights)


def _rank_key() -> str:
    """Returns the key of this rank's state, or "" if there is only one rank.

    If a checkpoint lacks the key, torch's error shows only the key, so the key includes the remedy.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return ""
    remedy = "if missing, load with planner=DefaultLoadPlanner(allow_partial_load=True)"
    return f"fewsync_rank_{dist.get_rank()} ({remedy})"


def set_local_weights(model: nn.Module, weights: State) -> None:
    """Loads into `model` the `weights` that `local_weights` returned."""
    parameters = dict(model.named_parameters())
    device = next(iter(trainable_parameters(model).values())).device
    for name in weights.keys() & parameters.keys():
        parameters[name].data.copy_(weights[name])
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


def check_saved(own: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Refuses the saved state `own` unless it fits the optimizer that `ours` describes."""
    check_format(own["format_version"], "The optimizer's state")
    identity, rank, ranks = ours["identity"], ours["rank"], ours["ranks"]
    for (_, was), (name, now) in zip(own["parameters"], ours["parameters"], strict=False):
        if was != now:
            raise InputError(f"Cannot resume this optimizer: {name} was {was}, and is now {now}.")
    check_same({"personal": None} | own["identity"], identity, "this optimizer")
    training = own["training"]
    if not training or (own["rank"], own["ranks"]) == (rank, ranks):
        return
    if "personal" in identity and own["rank"] != rank:
        raise InputError(
            f"This state holds rank {own['rank']}'s personal tensors. Save one for each rank."
        )
    mid_round = training["progress"]["steps"] or "flight" in training
    if mid_round and not training.get("from_last_sync"):
        raise InputError(
            f"Rank {own['rank']} saved this state in mid-round, where each rank's differs. Resume "
            "each rank from its own state, on as many ranks as saved it, or call optimizer.sync() "
            "before saving."
        )


def rewind_to_last_sync(state_dict: dict[str, Any]) -> int:
    """Marks a state so that any rank may resume from its last sync. Returns the steps dropped."""
    if (training := state_dict["fewsync"].get("training")) is None:
        return 0
    training["from_last_sync"] = True
    return int(training["progress"]["steps"])
