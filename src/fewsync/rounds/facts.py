"""The facts about its client that a worker is told, if the algorithm lists them in `asks_for`."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.seeding import preserved_generators
from fewsync.core.state import State


def facts_for(
    algorithm: Algorithm,
    like: Tensor,
    client: int = 0,
    examples: float = 1,
    full_loss: Callable[[], float] = lambda: 1.0,
) -> State:
    """Returns `Round.facts` for a worker, or a stack of workers, whose model is shaped as `like`.

    `full_loss` is called only if the algorithm asks for it. The defaults suit a run on dummy data.
    """
    facts, shape = {}, (*like.shape[:-1], 1)
    if "client" in algorithm.asks_for:
        facts["client"] = like.new_full(shape, client, dtype=torch.int64)
    if "examples" in algorithm.asks_for:
        facts["examples"] = like.new_full(shape, examples)
    if "full_loss" in algorithm.asks_for:
        facts["full_loss"] = like.new_full(shape, full_loss())
    return facts


def with_facts(round: Round, facts: State) -> Round:
    """Returns `round` as the worker with these `facts` sees it."""
    return replace(round, facts=facts) if facts else round


def evaluated(model: nn.Module, loss: Callable[[], float | Tensor], device: torch.device) -> float:
    """Calls `loss` in eval mode and without gradients, and then restores modes and random state."""
    modes = [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), preserved_generators(device):
            return float(loss())
    finally:
        for part, mode in modes:
            part.training = mode
