"""What the server knows of its nodes: their sizes, and whose memory is in the server's state."""

import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from statistics import fmean
from typing import Any, Literal, TypeAlias

from fewsync.algorithms.interface import Round
from fewsync.core.state import State
from fewsync.flower.global_model import GlobalModel
from fewsync.flower.protocol import LATEST, logger
from fewsync.flower.records import RecordError
from fewsync.rounds.client import blank_update
from fewsync.rounds.server import FAILURES_TO_STOP, Server

Weighting: TypeAlias = Literal["examples", "uniform"]

_MAX_LOSSES = 3
"""A node that loses its memory this many times in a row is left out, or resets would never end."""


@dataclass
class Node:
    examples: float | None = None
    """The node's number of examples, or None until the node has reported it."""
    last_used: int = 0
    """See `Instructions.last_used`."""
    client: int | None = None
    """The node's index, or None if a node with another id has taken its place."""


class NodeRegistry:
    """Records every node that has connected. A node that goes offline still counts as a client."""

    def __init__(self, weighting: Weighting) -> None:
        self._weighting = weighting
        self.nodes: dict[int, Node] = {}
        self.lacks_history = False
        """Whether nodes may have trained in rounds of which there is no record."""

    def register(self, node_ids: Iterable[int]) -> None:
        """Records these nodes, and gives each new one an index that no other node has."""
        free = None
        for node_id in node_ids:
            node = self.nodes.setdefault(
                node_id, Node(last_used=LATEST if self.lacks_history else 0)
            )
            if node.client is None:
                if free is None:
                    taken = (one.client for one in self.nodes.values() if one.client is not None)
                    free = count(max(taken, default=-1) + 1)
                node.client = next(free)

    def index_of(self, node_id: int) -> int:
        index = self.nodes[node_id].client
        assert index is not None
        return index

    def identify(
        self, claims: Mapping[int, int], senders: set[int], connected: set[int]
    ) -> set[int]:
        """Records the indices that nodes claim, and returns the `senders` that share an index.

        A SuperNode may get a new id when it restarts. A node that claims the index of one that has
        gone therefore takes its place.
        """
        for node_id, index in claims.items():
            self.nodes[node_id].client = index
        claimed, holders = set(claims.values()), Counter[int | None]()
        for node_id, node in self.nodes.items():
            # A node that has never replied may yet claim another index than the one it was given.
            if node_id in senders or (node_id in connected and node.examples is not None):
                holders[node.client] += 1
            elif node_id not in connected and node.client in claimed:
                node.client, node.examples = None, 0
        return {node_id for node_id in senders if holders[self.nodes[node_id].client] > 1}

    def client_count(self) -> int:
        """Returns the number of nodes, apart from those that are known to have no examples."""
        return sum(node.examples != 0 for node in self.nodes.values())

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

    round = Round(1, server.algorithm.lr, share=share, clients=1, layout=server.layout)
    server.unchecked_step(blank_update(server.algorithm, server.broadcast(round), round), round)
    return asked


class Pool:
    """Keeps the server's state equal to the mean of the nodes' memory, for SCAFFOLD and FedDyn.

    If the two differ, training converges to a wrong model. The server cannot take one node's memory
    out of the mean, because it never sees that memory. So when a node loses its memory, changes its
    size or leaves, the server and all the nodes reset their state, and continue from the current
    model.
    """

    def __init__(self, model: GlobalModel, registry: NodeRegistry) -> None:
        self._model, self._registry = model, registry
        self.id = 0
        """See `Instructions.pool`."""
        self._members: dict[int, float] = {}
        """The weight with which each node's memory is in the server's state."""
        self._total = 0.0
        """The total weight of all nodes, over which the server's state is a mean."""
        self._misses, self._losses = Counter[int](), Counter[int]()
        self._patience = FAILURES_TO_STOP
        """The rounds in a row that a node may miss before it is taken to have left."""

    def check(self, node: int) -> None:
        if self._losses[node] >= _MAX_LOSSES:
            raise RecordError("it keeps no memory between rounds. Give train its app's Context")

    def before_round(self, connected: Collection[int]) -> None:
        if self._members and self._members.keys().isdisjoint(connected):
            for node in self._registry.nodes.keys() - set(connected):
                self._registry.nodes[node].examples = 0
            self.restart("these are not the nodes that trained before")

    def rescaled(self) -> Server:
        """Returns the server with its mean rescaled to cover nodes that have since joined."""
        server, total = self._model.server, self._registry.total_weight()
        if not self._members or total == self._total:
            return server
        means = {
            name: initial.lerp(server.state[name], self._total / total)
            for name, initial in self._initial_state().items()
        }
        return replace(server, state=server.state | means)

    def after_round(self, used: list[int], lost: set[int], missed: set[int]) -> None:
        """Records the nodes whose update was `used`, and restarts if the mean is now wrong.

        The nodes in `lost` had lost their memory. The nodes in `missed` were offline, or were
        sampled but gave no usable update.
        """
        registry, members = self._registry, self._members
        for node in members.keys() & used:
            self._losses[node] = self._losses[node] + 1 if node in lost else 0
        reasons = [f"node {node} has lost its memory" for node in members.keys() & lost]
        reasons += [
            f"the size of node {node} has changed"
            for node, weight in members.items()
            if weight != registry.weight_of(node)
        ]
        if used:
            members |= {node: registry.weight_of(node) for node in used}
            self._total = registry.total_weight()
        for node in used:
            del self._misses[node]
        self._misses.update(missed)
        gone = {node for node in missed if self._misses[node] >= self._patience}
        for node in gone:  # A node counts again as soon as one of its updates is used.
            registry.nodes[node].examples = 0
        if gone := gone & members.keys():
            reasons.append(f"node {min(gone)} has missed {self._patience} rounds")
            self._patience *= 2  # Where nodes come and go all the time, restarts must die down.
        if reasons:
            self.restart(reasons[0])

    def restart(self, reason: str) -> None:
        server = self._model.server
        self._model.server = replace(server, state=server.state | self._initial_state())
        # The id is random, since a counter would repeat if a server resumed twice from one
        # checkpoint.
        self.id, self._members = secrets.randbits(62) + 1, {}
        logger.warning("fewsync: the memory of the server and all nodes starts anew: %s.", reason)

    def checkpoint(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "members": list(self._members.items()),
            "total": self._total,
            "misses": list(self._misses.items()),
            "patience": self._patience,
        }

    def resume(self, fields: Mapping[str, Any]) -> None:
        self.id, self._total, self._patience = fields["id"], fields["total"], fields["patience"]
        self._members, self._misses = dict(fields["members"]), Counter(dict(fields["misses"]))

    def _initial_state(self) -> State:
        """Returns the initial values of the server's entries that are means of nodes' memory.

        These are the entries that share a name with an entry of the memory, or all if none does.
        """
        algorithm, x = self._model.server.algorithm, self._model.server.x
        state, memory = algorithm.init_server(x), algorithm.init_memory(x)
        return {name: value for name, value in state.items() if name in memory} or state
