"""Kill runs and comparisons at random moments, resume them, and compare with unbroken ones.

Run it with `python -m benchmarks.kills`. It fails if any result differs.
"""

import argparse
import json
import os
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
COMPILED = f"run {SETTINGS} --set engine=compiled --rounds 150"
JOBS = {
    "run": f"run {SETTINGS} --algorithm scaffold --set compression=int8 --rounds 150",
    "private": f"{COMPILED} --set privacy_noise_multiplier=0.3 --set privacy_adaptive=true "
    "--set privacy_repeatable=true",
    "personal": f"{COMPILED} --algorithm local-adam --set personal=5.*",
    "compare": f"compare {SETTINGS} --algorithms fedadamom,local-adam --seeds 2 --trials 3 "
    "--rounds 30",
}


def settings_file(job: str, folder: Path) -> Path:
    return folder / ("comparison.toml" if job == "compare" else "config.toml")


def start(job: str, folder: Path) -> subprocess.Popen:
    subcommand, *flags = JOBS[job].split()
    begun = settings_file(job, folder).exists()
    arguments = ["--resume", folder] if begun else [*flags, "--out", folder]
    # New processes would be killed in their imports. The tests kill a comparison that has some.
    arguments += ["--jobs", "1"] if job == "compare" else []
    return subprocess.Popen(
        [sys.executable, "-m", "fewsync", subcommand, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # The compiler's cache starts empty, so that kills also land while it is being filled.
        env=os.environ | {"FEWSYNC_CACHE": f"{folder}-cache"},
    )


def complete(job: str, folder: Path, kills: int, draws: random.Random) -> int:
    """Bring a job to its end through at most `kills` kills, and return how many it took."""

    def last_write() -> int:
        settings = settings_file(job, folder)  # Each start writes it anew.
        return settings.stat().st_mtime_ns if settings.exists() else 0

    for taken in range(kills + 1):
        before = last_write()
        with start(job, folder) as process:
            if taken < kills:
                # Most of a short job's life is imports, in which a kill would prove nothing.
                while process.poll() is None and last_write() == before:
                    time.sleep(0.01)
                time.sleep(draws.uniform(0, 3))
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
    parser.add_argument("--kills", type=int, default=25, help="of each job")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draws = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        for job in arguments.jobs:
            complete(job, whole := Path(scratch, job), 0, draws)
            left, tries = arguments.kills, 0
            while left:
                left -= complete(job, broken := Path(scratch, f"{job}-{tries}"), left, draws)
                tries += 1
                if results(broken) != results(whole):
                    sys.exit(f"The killed job {job!r} ended otherwise than an unbroken one.")
            print(f"{job}: {arguments.kills} kills over {tries} tries, all identical", flush=True)


if __name__ == "__main__":
    main()
