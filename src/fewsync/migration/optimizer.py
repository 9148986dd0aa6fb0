"""Upgrades what a `LocalOptimizer` of fewsync 0.1 saved in its state dict."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.layout import Layout, structure_of
from fewsync.core.settings import check_same
from fewsync.core.state import State, prefixed, under
from fewsync.rounds.client import Client
from fewsync.rounds.server import Broadcast

_STRUCTURE = "the model's structure"


def rank_state(state_dict: Mapping[str, Any], carried: Any) -> dict[str, Any] | None:
    """Returns the rank's state from a state dict of 0.1, or None if it is not a LocalOptimizer's.

    That release kept its own part under "fewsync", and `carried` it in the first parameter group
    too, together with the inner optimizer's state. Every rank held the whole model.
    """
    own, state = state_dict.get("fewsync"), state_dict.get("state")
    if own is None and carried is None:
        return None
    own, state = carried if own is None else (own, state)
    site = {"layout": "", "rank": 0, "number": None}
    return {"own": own | {"site": site}, "state": state, "weights": {}}


def own_part(own: dict[str, Any], model: nn.Module, ranks: int, length: int) -> dict[str, Any]:
    """Upgrades fewsync's own part of a state dict, or refuses it if it is for another `model`.

    The earliest files record neither the number of ranks nor the run's steps. They are taken to
    come from as many `ranks` as there are now, and from rounds of `length` steps.
    """
    if own["format_version"] > 1:
        return own
    identity = dict(own["identity"])
    structure = structure_of(model)
    saved = identity.pop(_STRUCTURE, structure)
    check_same({_STRUCTURE: saved}, {_STRUCTURE: structure}, "this optimizer")
    if training := own["training"]:
        steps = (training["progress"]["round"] - 1) * length
        progress = {"shared_steps": steps, "length": None, "history": []} | training["progress"]
        training = training | {"progress": progress}
        if "flight" in training:
            training["flight"] = {"history": []} | training["flight"]
    return {"parameters": (), "ranks": ranks} | own | {"identity": identity, "training": training}


def add_state_of_hooks(
    own: dict[str, Any], algorithm: Algorithm, layout: Layout, lr: float
) -> dict[str, Any]:
    """Adds the state of the algorithm's hooks, which 0.1 did not save beside an inner optimizer.

    That state starts afresh, in a round whose learning rate is `lr`.
    """
    if own["format_version"] > 1 or not (training := own["training"]):
        return own
    tensors: State = training["tensors"]
    x = tensors["x"]
    tensors = prefixed("server", algorithm.init_server(x)) | tensors
    if not under("worker/memory", tensors) | under("worker/state", tensors):
        round = Round(training["progress"]["round"], lr, layout=layout)
        sent = Broadcast(x, {}, algorithm.broadcast(under("server", tensors), round))
        if "worker/x" in tensors:
            sent = Broadcast(tensors["worker/x"], {}, under("worker/received", tensors))
        worker = Client.start(algorithm, sent, x.clone(), algorithm.init_memory(x), round).worker
        tensors |= prefixed("worker/memory", worker.memory) | prefixed("worker/state", worker.state)
    return own | {"training": training | {"tensors": tensors}}
