"""Training runs on the two ends of a link. Each is made once, and kept in a file."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen

from benchmarks.slow_link import slow_link


class Runs(ExitStack):
    def __init__(self, text: Path, file: Path) -> None:
        super().__init__()
        self._text, self._file = text, file
        self._ranks: dict[str, list[Popen]] = {}

    def result(self, run: dict, link: str) -> dict:
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        for kept in map(json.loads, lines):
            if (kept["run"], kept["link"]) == (run, link):
                return kept["result"]
        result = self._train(run, link)
        line = json.dumps({"run": run, "link": link, "result": result})
        print(line, file=sys.stderr)
        with self._file.open("a") as file:
            print(line, file=file)
        return result

    def _train(self, run: dict, link: str) -> dict:
        if link not in self._ranks:
            self._ranks[link] = self._start(link)
        for rank in self._ranks[link]:
            print(json.dumps(run), file=rank.stdin, flush=True)
        answers = [rank.stdout.readline() for rank in self._ranks[link]]
        if not all(answers):
            sys.exit("A rank failed.")
        return json.loads(answers[0])

    def _start(self, link: str) -> list[Popen]:
        hosts, ranks = self.enter_context(slow_link(link)), []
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
