"""Two sites of two sharded ranks train across 10 Mbit/s, and one rank of the second is killed.

    python -m examples.sharded_sites.demo tinyshakespeare.txt

The sites are network namespaces, so it needs Linux, root and iproute2. It fails unless the second
site drops out and comes back, and all four ranks end with the same weights.
"""

import argparse
import os
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

from benchmarks.slow_link import slow_link

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=1152)
arguments = parser.parse_args()
QUIET = "RUST_LOG=error", "TORCH_CPP_LOG_LEVEL=ERROR", "OMP_NUM_THREADS=1"
SHOWN = "step ", "rank ", "fewsync: "


def start(host, *command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(host.command(*QUIET, *map(str, command)), **pipes)
    cleanup.enter_context(process)
    cleanup.callback(process.terminate)  # torchrun then ends its ranks.
    return process


def start_site(host, name):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    torchrun += "--master-addr=127.0.0.1", "--max-restarts=1"
    options = "--site", name, "--lighthouse", lighthouse, "--steps", arguments.steps
    return start(host, *torchrun, "-m", "examples.sharded_sites.train", arguments.text, *options)


def follow(name, launcher, kills=False):
    """Prints and returns a site's output. If it `kills`, a rank dies once both sites are in."""
    lines = []
    for line in launcher.stdout:
        lines.append(line.strip())
        if line.startswith(SHOWN):
            print(f"{time.monotonic() - began:5.1f} s, {name}: {line}", end="", flush=True)
        if kills and line.endswith("cork, york\n"):
            ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
            os.kill(int(ranks[-1]), signal.SIGKILL)
            print(f"{time.monotonic() - began:5.1f} s: one rank of {name} is killed.", flush=True)
            kills = False
    if launcher.wait():
        print(f"{name} failed:", *lines[-60:], sep="\n")
    return lines


with ThreadPoolExecutor() as pool, ExitStack() as cleanup:
    os.environ["FEWSYNC_SECRET"] = secrets.token_hex()  # Both sites inherit it.
    hosts, began = cleanup.enter_context(slow_link("10mbit")), time.monotonic()
    lighthouse = f"{hosts[0].address}:29510"
    server = Path(sys.executable).with_name("torchft_lighthouse")
    start(hosts[0], server, "--min_replicas", 1, "--bind", lighthouse)
    cork = pool.submit(follow, "cork", start_site(hosts[0], "cork"))
    york = pool.submit(follow, "york", start_site(hosts[1], "york"), kills=True)
    cork, york = cork.result(), york.result()
    print(f"{sum(host.bytes_sent() for host in hosts) / 1e6:.1f} MB crossed the link.")

company = [key for key, _ in groupby("york" in line for line in cork if line.startswith("step "))]
if company[-3:] != [True, False, True]:
    sys.exit("york did not drop out and come back before the run ended. Raise --steps.")
ends = [line.split()[-1] for line in cork + york if " ends with " in line]
if len(ends) < 4 or len(set(ends)) > 1:
    sys.exit("The ranks did not all end with the same weights.")
print("york dropped out and came back, and all four ranks ended with the same weights.")
