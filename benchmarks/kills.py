"""Kill runs and comparisons at random moments, resume them, and compare with unbroken ones.

Run it with `python -m benchmarks.kills`. It fails if any result differs.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

SETTINGS = "--clients-per-round 5 --set checkpoint_every=2 --set batch_size=16"
JOBS = {
    "run": f"{SETTINGS} --algorithm scaffold --set compression=int8 --rounds 150",
    "compare": f"{SETTINGS} --algorithms fedadamom,local-adam --seeds 2 --trials 3 --rounds 30",
}
SETTINGS_FILE = {"run": "config.toml", "compare": "comparison.toml"}


def start(kind: str, folder: Path) -> subprocess.Popen:
    begun = (folder / SETTINGS_FILE[kind]).exists()
    arguments = ["--resume", folder] if begun else [*JOBS[kind].split(), "--out", folder]
    # New processes would be killed in their imports. The tests kill a comparison that has some.
    arguments += ["--jobs", "1"] if kind == "compare" else []
    command = [sys.executable, "-m", "fewsync", kind, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def complete(kind: str, folder: Path, kills: int, draws: random.Random) -> int:
    """Bring a job to its end through at most `kills` kills, and return how many it took."""

    def last_write() -> int:
        settings = folder / SETTINGS_FILE[kind]  # Each start writes it anew.
        return settings.stat().st_mtime_ns if settings.exists() else 0

    for taken in range(kills + 1):
        before = last_write()
        with start(kind, folder) as process:
            if taken < kills:
                # Most of a short job's life is imports, in which a kill would prove nothing.
                while process.poll() is None and last_write() == before:
                    time.sleep(0.01)
                time.sleep(draws.uniform(0, 1.5))
                process.send_signal(draws.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
            output = process.communicate()[0]
        if process.returncode == 0:
            break
        if "Traceback" in output or "Error" in output:
            sys.exit(f"After {taken} kills:\n{output}")
    return taken


def results(folder: Path) -> dict[str, object]:
    found: dict[str, object] = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.name == "metrics.jsonl":
            found[name] = [json.loads(line) | {"seconds": 0} for line in path.open()]
        elif path.suffix == ".safetensors":
            tensors = load_file(path).items()
            found[name] = {
                key: x.reshape(-1).view(torch.uint8).numpy().tobytes() for key, x in tensors
            }
        elif path.name in ("outcome.json", "tuning.json"):
            found[name] = path.read_text()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25, help="of runs, and of comparisons")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draws = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        for kind in JOBS:
            complete(kind, whole := Path(scratch, kind), 0, draws)
            left, jobs = arguments.kills, 0
            while left:
                left -= complete(kind, broken := Path(scratch, f"{kind}-{jobs}"), left, draws)
                jobs += 1
                if results(broken) != results(whole):
                    sys.exit(f"A killed {kind} ended with other results than an unbroken one.")
            print(f"{kind}: {arguments.kills} kills over {jobs} jobs, all identical", flush=True)


if __name__ == "__main__":
    main()
