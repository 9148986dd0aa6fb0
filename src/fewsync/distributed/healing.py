"""Which site's model is the run's, and how it reaches the sites that are behind."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fewsync.distributed.exchange import Shared, shapes_of
from fewsync.distributed.link import Link


def leader_of(sites: Mapping[str, Mapping[str, Any]]) -> str:
    """The site that has come furthest. Of histories as long, the one that most sites share."""
    sharing = Counter((site["version"], site["settings"]) for site in sites.values())

    def standing(name: str) -> tuple[Any, ...]:
        site = sites[name]
        return site["progress"], sharing[site["version"], site["settings"]], name

    return max(sites, key=standing)


def healed(link: Link, own: Shared, leader: int, behind: Sequence[int]) -> Shared:
    """Every site calls this. Those `behind` get the leader's state, as plain tensors."""
    tensors, server = own.tensors(), own.server
    header = [shapes_of(tensors), server.steps, own.steps] if link.rank == leader else None
    shapes, rounds, steps = link.gather(header)[leader]
    if link.rank in behind:
        tensors = {
            name: server.x.new_empty(shape, dtype=getattr(torch, dtype))
            for name, (shape, dtype) in shapes.items()
        }
    for name in shapes:
        link.send(tensors[name].contiguous(), leader, behind)
    return Shared.of(server.algorithm, tensors, rounds, steps) if link.rank in behind else own
