"""Training over `torch.distributed`, in which each rank runs a worker and a copy of the server.

These modules lead from `LocalOptimizer.step` to the bytes that are sent:

    optimizer    the torch interface, and the ranks' common start
    driver       counts steps, ends a round when it is due, and steps the server on the sum
    client       this rank's local steps, by the algorithm or by `inner`, and its update
    sync         a small header from each site, and then the sum of their updates
    site         this rank's share of each tensor, and the site's vote on each exchange
    all_reduce   the sum of a share over the peers, compressed and in buckets

`core.transport` sends and receives, with a timeout. `overlap` runs `sync` in a thread. `topology`
finds a rank's site and peers.

For a sharded model, `fsdp` ties the parameters' shards to one flat vector. `sharded` makes that
vector behave as a whole one, and `spread` moves its values between the site's ranks.

`elastic` runs `sync` among whichever sites are alive, which it learns from `lighthouse`. `secret`
authenticates the sites, `quorum` decides whose model they continue from, and `schedule` advances a
late site's learning-rate schedulers.

`checkpoints` saves a rank's state in a `parcel`, and `resharding` fits it to another layout.
"""
