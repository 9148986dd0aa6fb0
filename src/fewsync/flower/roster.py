"""What the server knows of its nodes."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, TypeAlias

from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.algorithms.rehearsal import blank_upload
from fewsync.flower.protocol import logger

Weighting: TypeAlias = Literal["examples", "uniform"]


@dataclass
class Node:
    examples: float | None = None
    """None until the node has said."""
    last_used: int = 0
    """See `Task.last_used`."""


class Roster:
    """Every node that has connected. One that goes offline is still a client of the federation."""

    def __init__(self, weighting: Weighting) -> None:
        self._weighting = weighting
        self.nodes: dict[int, Node] = {}

    def enrol(self, node_ids: Iterable[int]) -> None:
        for node_id in node_ids:
            self.nodes.setdefault(node_id, Node())

    def unsized(self) -> set[int]:
        return {node_id for node_id, node in self.nodes.items() if node.examples is None}

    def weight(self, examples: float) -> float:
        return examples if self._weighting == "examples" else float(examples > 0)

    def share(self, cohort: Iterable[int]) -> float:
        """The cohort's share of all clients' weight."""
        known = {
            node_id: self.weight(node.examples)
            for node_id, node in self.nodes.items()
            if node.examples is not None
        }
        if silent := sorted(self.unsized()):
            logger.warning("fewsync: nodes %s gave no size, and are taken to be average.", silent)
        return sum(known[node_id] for node_id in cohort) / (fmean(known.values()) * len(self.nodes))


def asks_for_share(algorithm: Algorithm, x: Tensor) -> bool:
    """Whether the server's step, in a dry run, calls `Round.share`."""
    asked = False

    def share() -> float:
        nonlocal asked
        asked = True
        return 1.0

    round, state = Round(1, algorithm.lr, share=share), algorithm.init_server(x)
    upload = blank_upload(algorithm, x, algorithm.broadcast(state, round), round)
    algorithm.apply(x.clone(), state, upload, round)
    return asked
