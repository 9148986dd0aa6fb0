"""Training over `torch.distributed`, in which each rank runs a worker and a copy of the server.

These modules lead from `LocalOptimizer.step` to the bytes that are sent:

    optimizer    the torch interface, and the ranks' common start
    driver       counts steps, ends a round when it is due, and steps the server on the sum
    client       this rank's local steps, by the algorithm or by `inner`, and its update
    sync         a small header from each rank, and then the sum of their updates
    all_reduce   that sum, compressed and in buckets

`core.transport` sends and receives, with a timeout. `overlap` runs `sync` in a thread.

`lighthouse` runs `sync` among whichever sites are alive. `secret` authenticates the sites, `quorum`
decides whose model they continue from, and `schedule` advances a late site's learning-rate
schedulers.
"""
