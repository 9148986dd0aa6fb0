"""Real training over `torch.distributed`: each rank is a client, and holds the server too.

From `LocalOptimizer.step` to the bytes on the wire:

    optimizer    the torch interface, and the ranks' common start
    driver       counts steps, ends a round when it is due, and steps the server on the sum
    client       this rank's local steps, by the algorithm or by `inner`, and its update
    sync         a small header from each rank, and then the sum of their updates
    all_reduce   that sum, compressed and in buckets

`core.transport` sends and receives, with a timeout. `overlap` runs `sync` in a thread.

`lighthouse` runs `sync` among whichever sites are alive. `secret` keeps strangers out, `quorum`
decides whose model the sites go on from, and `schedule` moves a late site's schedulers.
"""
