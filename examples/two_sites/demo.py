"""Two sites fine-tune distilgpt2 across 10 Mbit/s, and the second is killed and started again.

    python -m examples.two_sites.demo tinyshakespeare.txt

The sites are network namespaces, so it needs Linux, root and iproute2. Each runs `train.py` on half
of the text. The model (350 MB) is downloaded first, since the sites can reach only each other.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.slow_link import slow_link

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=96)
arguments = parser.parse_args()
for part in (AutoTokenizer, AutoModelForCausalLM):
    part.from_pretrained("distilbert/distilgpt2")
QUIET = "RUST_LOG=error", "TORCH_CPP_LOG_LEVEL=ERROR", "TRANSFORMERS_VERBOSITY=error"
ALONE = "OMP_NUM_THREADS=1", "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_PROGRESS_BARS=1"


def start(host, *command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(host.command(*QUIET, *ALONE, *map(str, command)), **pipes)
    cleanup.enter_context(process)
    cleanup.callback(process.kill)
    return process


def start_site(number):
    script, text = Path(__file__).with_name("train.py"), folder / f"{number}.txt"
    options = "--lighthouse", lighthouse, "--test", folder / "test.txt", "--steps", arguments.steps
    return start(hosts[number], sys.executable, script, text, *options, "--out", folder / "out")


def show(number, site, until=float("inf")):
    for line in site.stdout:
        print(f"site {number}: {line}", end="", flush=True)
        if line.startswith("step") and int(line.split()[1].rstrip(":")) >= until:
            return


with ExitStack() as cleanup:
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    text = arguments.text.read_text(encoding="utf-8")
    share = len(text) * 95 // 200
    parts = {"0": text[:share], "1": text[share : 2 * share], "test": text[2 * share :]}
    for name, part in parts.items():
        (folder / f"{name}.txt").write_text(part, encoding="utf-8")

    os.environ["FEWSYNC_SECRET"] = secrets.token_hex()  # Both sites inherit it.
    hosts = cleanup.enter_context(slow_link("10mbit"))
    lighthouse = f"{hosts[0].address}:29510"
    server = Path(sys.executable).with_name("torchft_lighthouse")
    start(hosts[0], server, "--min_replicas", 1, "--bind", lighthouse)
    first, second = start_site(0), start_site(1)
    (printing := threading.Thread(target=show, args=(0, first))).start()
    show(1, second, until=arguments.steps / 4)
    second.kill()
    print("Site 1 is killed, and starts again with no checkpoint.", flush=True)
    show(1, second := start_site(1))
    printing.join()
    print(f"{sum(host.bytes_sent() for host in hosts) / 1e6:.1f} MB crossed the link.")
    sys.exit(first.wait() or second.wait())
