"""What the server knows of its nodes."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, TypeAlias

from fewsync.algorithms.interface import Round
from fewsync.flower.protocol import LATEST, logger
from fewsync.rounds.client import blank_update
from fewsync.rounds.server import Server

Weighting: TypeAlias = Literal["examples", "uniform"]


@dataclass
class Node:
    examples: float | None = None
    """The node's number of examples, or None until the node has reported it."""
    last_used: int = 0
    """See `Instructions.last_used`."""


class NodeRegistry:
    """Records every node that has connected. A node that goes offline still counts as a client."""

    def __init__(self, weighting: Weighting) -> None:
        self._weighting = weighting
        self.nodes: dict[int, Node] = {}
        self.lacks_history = False
        """Whether nodes may have trained in rounds of which there is no record."""

    def register(self, node_ids: Iterable[int]) -> None:
        for node_id in node_ids:
            self.nodes.setdefault(node_id, Node(last_used=LATEST if self.lacks_history else 0))

    def of_unknown_size(self) -> set[int]:
        return {node_id for node_id, node in self.nodes.items() if node.examples is None}

    def weight(self, examples: float) -> float:
        return examples if self._weighting == "examples" else float(examples > 0)

    def weight_of(self, node_id: int) -> float:
        return self.weight(self.nodes[node_id].examples or 0)

    def total_weight(self) -> float:
        """Returns the weight of all nodes, taking a node of unknown size to be average."""
        known = sorted(self.nodes.keys() - self.of_unknown_size())
        return fmean(map(self.weight_of, known)) * len(self.nodes)

    def share(self, cohort: Iterable[int]) -> float:
        """Returns the cohort's weight divided by the weight of all nodes."""
        if silent := sorted(self.of_unknown_size()):
            logger.warning("fewsync: nodes %s gave no size, and are taken to be average.", silent)
        return sum(map(self.weight_of, cohort)) / self.total_weight()


def asks_for_share(server: Server) -> bool:
    """Returns whether the server's step calls `Round.share`, which a dry run finds out."""
    asked = False

    def share() -> float:
        nonlocal asked
        asked = True
        return 1.0

    round = Round(1, server.algorithm.lr, share=share)
    server.unchecked_step(blank_update(server.algorithm, server.broadcast(round), round), round)
    return asked
