"""Start pfl, as one process or as one rank a core.

The ranks start without torchrun, whose own process would count against pfl's start-up time and
memory, and whose rendezvous listens on every interface.
"""

import os
import socket
import subprocess
import sys

from benchmarks.speed.runners.job import Job, cores

LOOPBACK = "127.0.0.1"


def train(job: Job) -> None:
    # Importing pfl joins the process group, so it has to wait until the group is described.
    from benchmarks.speed.runners import pfl_training

    pfl_training.run(job)


def lead_ranks(job: Job) -> None:
    """Start the other ranks, host their rendezvous, and train as rank 0."""
    ranks = job.parallel_clients
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    os.environ.update(
        MASTER_ADDR=LOOPBACK,
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        OMP_NUM_THREADS=str(cores() // ranks),
        WORLD_SIZE=str(ranks),
        RANK="0",
        TORCHELASTIC_RUN_ID="speed",  # how pfl recognises a distributed run
        TORCHELASTIC_USE_AGENT_STORE="True",  # join the store below, and open no other
    )
    others = [
        subprocess.Popen(sys.orig_argv, env=os.environ | {"RANK": str(rank)})
        for rank in range(1, ranks)
    ]

    # Late, so that it sees the thread count and all the ranks import torch at the same time.
    from torch.distributed import TCPStore

    _store = TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    train(job)
    if any(rank.wait() for rank in others):
        raise RuntimeError("a rank failed")


if __name__ == "__main__":
    job = Job.receive()
    if job.variant == "processes" and "RANK" not in os.environ:
        lead_ranks(job)
    else:
        train(job)
