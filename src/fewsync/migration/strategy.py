"""Upgrades the checkpoint that a Flower `Strategy` of fewsync 0.1 saved."""

from statistics import fmean
from typing import Any

from flwr.common.constant import SUPERLINK_NODE_ID

from fewsync.rounds.server import FAILURES_TO_STOP


def checkpoint_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Fills in the fields that 0.1 did not save, and drops the SuperLink from among the nodes."""
    nodes = {
        key: node
        for key, node in fields["nodes"].items()
        if int(key) != SUPERLINK_NODE_ID or node["examples"] is not None
    }
    pool = fields.get("pool") or _pool(nodes, fields["identity"])
    return {"new_buffers": []} | fields | {"nodes": nodes, "pool": pool}


def _pool(nodes: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `Pool` whose members are all the nodes that have ever counted."""
    by_examples = identity["weighting"] == "examples" and not identity.get("aggregator")
    weights = {
        key: node["examples"] if by_examples else float(node["examples"] > 0)
        for key, node in nodes.items()
        if node["examples"] is not None
    }
    members = [(int(key), weights.get(key, 0)) for key, node in nodes.items() if node["last_used"]]
    total = fmean(weights.values()) * len(nodes) if members else 0.0
    return {"id": 0, "members": members, "total": total, "misses": [], "patience": FAILURES_TO_STOP}
