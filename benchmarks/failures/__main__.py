"""Run it as root with `python -m benchmarks.failures`. It fails if the sites end apart."""

import argparse
import multiprocessing
import sys

from benchmarks.failures.cluster import Cluster
from benchmarks.failures.scenarios import SCENARIOS, begin, cost_of
from benchmarks.failures.site import Job

JOBS = {
    "fedavg": Job("fedavg"),
    "local-adam-int8": Job("local-adam", {"bias_correction": True}, {"compression": "int8"}),
    "sparseloco": Job("sparseloco", {"retain": 0.5}),
    "sparseloco-overlap": Job("sparseloco", {"retain": 0.5}, {"overlap": 4}),
    "diloco-auto": Job("diloco", {}, {"sync_every": "auto", "compression": "int8"}),
    "fsdp-fedavg": Job("fedavg", ranks=2, sharded=True),
    "fsdp-local-adam-int8": Job(
        "local-adam", {"bias_correction": True}, {"compression": "int8"}, ranks=2, sharded=True
    ),
    "ddp-sparseloco-overlap": Job("sparseloco", {"retain": 0.5}, {"overlap": 4}, ranks=2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB", help=", ".join(JOBS))
    names = [scenario.__name__ for scenario in SCENARIOS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.fsdp", "fewsync._api", "torchft"]
    )
    for name in arguments.jobs:
        with Cluster(JOBS[name]) as cluster:
            begin(cluster)
            for scenario in (s for s in SCENARIOS if s.__name__ in {names[0], *arguments.only}):
                pause, lost = cost_of(scenario, cluster)
                print(f"{name}, {scenario.__name__}: {pause:.1f} s, {lost} rounds lost", flush=True)
            ends = cluster.finish()
        if len({end["weights"] for end in ends}) > 1:
            sys.exit(f"{name}: the sites ended with different weights.")
        print(f"{name}: identical weights after {ends[0]['step']} steps", flush=True)
        if name.endswith("fedavg"):
            print(f"{name}: {ends[0]['odometer']:.1f} of them reached the model", flush=True)


if __name__ == "__main__":
    main()
