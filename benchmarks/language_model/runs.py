"""Training runs on two ranks. Each is made once, and kept in a file."""

import hashlib
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen

from benchmarks.slow_link import slow_link

LINKS = {"tuning": ("1gbit",), "final": ("1gbit",), "timed": ("10mbit", "4kb")}
"""Each stage's rate and burst. A large burst would let much of a short message through at once."""


class Runs(ExitStack):
    def __init__(self, text: Path, folder: Path) -> None:
        super().__init__()
        self._text, self._folder = text, folder
        self._checksum = hashlib.sha256(text.read_bytes()).hexdigest()
        self._ranks: dict[str, list[Popen]] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def result(self, **run: object) -> dict:
        """Returns what `rank.train` measures with these arguments."""
        key = hashlib.sha256(json.dumps([self._checksum, run], sort_keys=True).encode())
        path = self._folder / f"{run['stage']}-{key.hexdigest()[:16]}.json"
        if not path.exists():
            result = self._train(run)
            print(record := json.dumps({"run": run, "result": result}), file=sys.stderr)
            if result.get("too_slow"):  # It is not kept, so that the next command tries again.
                return result
            path.with_suffix(".partial").write_text(record + "\n")
            path.with_suffix(".partial").replace(path)
        return json.loads(path.read_text())["result"]

    def _train(self, run: dict) -> dict:
        if (stage := run["stage"]) not in self._ranks:
            self._ranks[stage] = self._start(stage)
        for rank in self._ranks[stage]:
            print(json.dumps(run), file=rank.stdin, flush=True)
        answers = [rank.stdout.readline() for rank in self._ranks[stage]]
        if not all(answers):
            sys.exit("A rank failed.")
        first, second = map(json.loads, answers)
        return first | {"core_seconds": first["core_seconds"] + second["core_seconds"]}

    def _start(self, stage: str) -> list[Popen]:
        hosts, ranks = self.enter_context(slow_link(*LINKS[stage], name=stage)), []
        if stage == "tuning":  # Only the loss matters, and one host's own traffic costs the least.
            hosts = hosts[0], hosts[0]
        for rank, host in enumerate(hosts):
            command = host.command(
                *(f"MASTER_ADDR={hosts[0].address}", "MASTER_PORT=29500"),
                *(f"OWN_ADDR={host.address}", "WORLD_SIZE=2", f"RANK={rank}"),
                "RUST_LOG=error",  # torchft's
                # Otherwise glibc hands back each step's memory, and takes it again.
                *(f"MALLOC_{limit}_THRESHOLD_={32 << 20}" for limit in ("MMAP", "TRIM")),
                *(sys.executable, "-m", "benchmarks.language_model.rank", str(self._text)),
            )
            ranks.append(self.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True)))
            self.callback(ranks[-1].kill)
        return ranks
