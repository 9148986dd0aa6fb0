"""A `Sharded` tensor gives what a plain one gives, however it is cut."""

import random

import pytest
import torch
import torch.distributed as dist

import fewsync
from fewsync.core.transport import Transport
from fewsync.distributed.sharded import Sharded
from fewsync.distributed.spread import Cut, Shards, Spread

STAY_SHARDED = [
    lambda a, b: torch.where(a > b, a * 2, b.exp()).float(),
    lambda a, b: a.addcmul_(b, b.mean(-1, keepdim=True)).clamp_(max=b),
    lambda a, b: torch.div(a, a.norm() + b.abs().amax() + a.dot(b) + (a > 0).sum(), out=b),
    lambda a, b: a.new_zeros(a.shape).add_(torch.arange(len(a))),
    lambda a, b: a[5:17].view(3, 4).mul(b[5:17].view(3, 4)),
]
OTHERS = [
    lambda a, b: torch.tensor(a[3:].numpy().cumsum()),
    lambda a, b: a[2:].abs().view(torch.int64).topk(3).indices,
    lambda a, b: a[3:15].view(4, 3).mT @ b[7:19].view(4, 3),
    lambda a, b: a[2:14].view(3, 4).sum(0) + b[1:13].view(4, 3).norm(dim=1),
    lambda a, b: a[1:20:3].add_(b[:7]),
    lambda a, b: a[4:16].view(3, 4).mT.mul_(b[:3]),
    lambda a, b: a[6:18].sub_(b[5:17]),
    lambda a, b: a.scatter_(0, b.topk(5).indices, 0.0),
    lambda a, b: a.index_put_((b > 0,), a.median()),
    lambda a, b: torch.cat([a, b.cumsum(0)]),
    lambda a, b: torch.cumsum(a, 0, out=b),
    lambda a, b: torch.stack([a[9], a.std(), a[:12].view(12, 1).amin(0)[0], a.norm(p=0), a.min()]),
    lambda a, b: torch.tensor([a.equal(b), a.equal(a.clone()), *b[2:4].tolist(), a[-1].item()]),
    lambda a, b: torch.stack([b[:0].sum(), torch.linalg.vector_norm(a, 1)]),
]


def random_cuts(rng, shards):
    """Returns cuts, and the shard of each value, which is worked out without them."""
    cuts, owners = [], []
    while len(owners) < 24:
        outer, length, inner = rng.choice([1, 1, 3]), rng.randrange(5), rng.randrange(1, 4)
        edges = [0, *sorted(rng.choices(range(length + 1), k=shards - 1)), length]
        period = max(1, length * inner)
        cuts.append(Cut(outer * length * inner, period, tuple(edge * inner for edge in edges)))
        row = [s for s in range(shards) for _ in range((edges[s + 1] - edges[s]) * inner)]
        owners += row * outer
    return tuple(cuts), torch.tensor(owners)


@pytest.mark.parametrize("shard_of", [[0, 1, 2, 3], [0, 1, 0, 1]], ids=["FSDP", "HSDP"])
def test_every_operation_gives_the_unsharded_result(shard_of, four_ranks):
    def work(rank):
        transport = Transport(dist.group.WORLD, 60)
        transport.reports_waits = False
        shards = Shards(transport, shard_of)
        for seed in range(2):
            cuts, owners = random_cuts(random.Random(seed), max(shard_of) + 1)
            for operation in STAY_SHARDED + OTHERS:
                torch.manual_seed(seed)
                plain = torch.randn(2, len(owners), dtype=torch.float64)
                own = plain[:, owners == shards.shard]
                sharded = [Sharded(Spread(v.clone(), cuts, shards.shard), shards) for v in own]
                found, expected = operation(*sharded), operation(*plain)
                assert isinstance(found, Sharded) or operation in OTHERS
                found = found.whole() if isinstance(found, Sharded) else found
                torch.testing.assert_close(found, expected)
                after = torch.stack([each.spread.local for each in sharded])
                torch.testing.assert_close(after, plain[:, owners == shards.shard])
        for operation in (
            lambda a: a.unsqueeze_(0),
            lambda a: a.view(torch.int8),
        ):
            with pytest.raises(fewsync.InputError, match="cannot train a sharded model"):
                operation(sharded[0])

    four_ranks(work)
