"""The part of an optimizer's state dict that is fewsync's own, and where it is kept."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.settings import check_same
from fewsync.core.version import FORMAT, check_format


class NeverEmpty(ChainMap[Any, Any]):
    """`torch.distributed.checkpoint` takes a step of any optimizer whose state is empty."""

    def __bool__(self) -> bool:
        return True


def add_own_part(saved: dict[str, Any], training: Any, identity: Any, rank: int) -> dict[str, Any]:
    """`saved` is a torch optimizer's state dict."""
    own = {"format_version": FORMAT, "rank": rank, "training": training, "identity": identity}
    # `torch.distributed.checkpoint` keeps only the state and the groups, and loads only the keys
    # that a new optimizer has. A tuple it takes whole. No tensor is copied.
    first, *others = saved["param_groups"]
    groups = [first | {"fewsync": (own, dict(saved["state"]))}, *others]
    return saved | {"param_groups": groups, "fewsync": own}


def split_own_part(state_dict: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The torch optimizer's state dict, and fewsync's part."""
    rest = dict(state_dict)
    rest["param_groups"] = groups = [dict(group) for group in rest.get("param_groups", [{}])]
    own, carried = rest.pop("fewsync", None), groups[0].pop("fewsync", None)
    if own is None and carried is None:
        raise InputError(
            "This state is not a LocalOptimizer's. If it is the inner optimizer's, load it there."
        )
    if own is None:
        own, rest["state"] = carried
        places = iter(range(sum(len(group["params"]) for group in groups)))
        for group in groups:  # It has replaced the parameters' indices with their names.
            group["params"] = [next(places) for _ in group["params"]]
    return rest, own


def check_saved(own: Mapping[str, Any], identity: Mapping[str, Any], rank: int) -> None:
    check_format(own["format_version"], "The optimizer's state")
    check_same({"personal": None} | own["identity"], identity, "this optimizer")
    training = own["training"]
    if not training or own["rank"] == rank:
        return
    if "personal" in identity:
        raise InputError(
            f"This state holds rank {own['rank']}'s personal tensors. Save one for each rank."
        )
    mid_round = training["progress"]["steps"] or "flight" in training
    if mid_round and not training.get("from_last_sync"):
        raise InputError(
            f"Rank {own['rank']} saved this state in mid-round, where each rank's differs. "
            "Save one for each rank, or call optimizer.sync() before saving."
        )


def rewind_to_last_sync(state_dict: dict[str, Any]) -> int:
    """Mark a state so that any rank may go on from its last sync. Returns the steps this drops."""
    if (training := state_dict["fewsync"]["training"]) is None:
        return 0
    training["from_last_sync"] = True
    return int(training["progress"]["steps"])
