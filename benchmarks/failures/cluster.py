"""The processes and the network, with the means to break them. It needs root and iproute2."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.failures import site
from benchmarks.slow_link import DEVICE, Host

_PATIENCE = 120


class Site:
    """A site's processes. Its first rank reports, and its last rank takes any blow."""

    def __init__(self, host: Host, lighthouse: str, job: site.Job, seed: int) -> None:
        context, self._folder = (
            multiprocessing.get_context("forkserver"),
            tempfile.TemporaryDirectory(),
        )
        self._pipes, self.processes = [], []
        for rank in range(job.ranks):
            ours, theirs = context.Pipe()
            arguments = host.namespace, lighthouse, job, seed, f"{self._folder.name}/store", rank
            self.processes.append(
                context.Process(target=site.run, args=(*arguments, theirs), daemon=True)
            )
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self.victim = self.processes[-1]
        self.by_rank: list[list[dict]] = [[] for _ in self.processes]
        self.reports = self.by_rank[0]

    def order(self, name: str, value: object = True, everyone: bool = False) -> None:
        for pipe in self._pipes if everyone else self._pipes[-1:]:
            pipe.send({name: value})

    def listen(self) -> None:
        for pipe, reports in zip(self._pipes, self.by_rank, strict=True):
            with suppress(EOFError, ConnectionResetError):
                while pipe.poll():
                    reports.append(pipe.recv())

    @property
    def step(self) -> int:
        return self.reports[-1]["step"] if self.reports else 0

    @property
    def lines(self) -> list[str]:
        return [line for report in self.reports for line in report["lines"]]

    @property
    def company(self) -> int:
        """The sites in its last sync."""
        return len(self.reports[-1]["sites"]) if self.reports else 0

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


class Cluster(ExitStack):
    """The namespaces hold nothing but a bridge among them, so they can reach no other host."""

    def __init__(self, job: site.Job, rate: str = "10mbit") -> None:
        super().__init__()
        self.job, self._rate, self._started = job, rate, 0
        self.sites: dict[int, Site] = {}
        hosts = [Host(f"fewsync-{os.getpid()}-site{n}", f"10.78.0.{n + 1}") for n in range(4)]
        *self.hosts, self.hub = hosts
        self.address = f"{self.hub.address}:29510"

    def __enter__(self) -> "Cluster":
        with ExitStack() as cleanup:
            for host in (self.hub, *self.hosts):
                subprocess.run(["ip", "netns", "add", host.namespace], check=True)
                cleanup.callback(subprocess.run, ["ip", "netns", "delete", host.namespace])
                if host is self.hub:
                    host.run(f"ip link add {DEVICE} type bridge")
                else:
                    port = f"port{self.hosts.index(host)}"
                    peer = f"peer name {port} netns {self.hub.namespace}"
                    host.run(f"ip link add {DEVICE} type veth {peer}")
                    self.hub.run(f"ip link set {port} master {DEVICE} up")
                    shape = f"tbf rate {self._rate} burst 64kb latency 50ms"
                    host.run(f"tc qdisc add dev {DEVICE} root {shape}")
                host.run(f"ip address add {host.address}/24 dev {DEVICE}")
                host.run("ip link set lo up")
                host.run(f"ip link set {DEVICE} up")
            self.push(cleanup.pop_all())
        return self

    def start_lighthouse(self) -> None:
        """torchft's own server, with its defaults, but for a heartbeat of half the timeout."""
        program = str(Path(sys.executable).with_name("torchft_lighthouse"))
        flags = f"--bind {self.address} --min_replicas 1"
        flags += f" --heartbeat_timeout_ms {self.job.timeout * 500:.0f}"
        command = self.hub.command(program, *flags.split())
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.lighthouse = self.enter_context(subprocess.Popen(command, **quiet))
        self.callback(self.lighthouse.kill)
        self.until(lambda: self.address in self.hub.run("ss -ltn"))
        self.lighthouse_since = time.monotonic()

    def start(self, number: int, job: site.Job | None = None) -> Site:
        self._started += 1
        self.sites[number] = Site(self.hosts[number], self.address, job or self.job, self._started)
        self.callback(self.sites[number].close)
        return self.sites[number]

    def connect(self, number: int, connected: bool) -> None:
        """A site that is cut off loses every packet, and is told nothing."""
        self.hub.run(f"ip link set port{number} {f'master {DEVICE}' if connected else 'nomaster'}")

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError({number: s.lines for number, s in self.sites.items()})
            time.sleep(0.02)
            for each in self.sites.values():
                each.listen()

    def run_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end)

    def advance(self, steps: int) -> None:
        """Until the first site has taken that many more."""
        goal = self.sites[0].step + steps
        self.until(lambda: self.sites[0].step >= goal)

    def gather(self) -> None:
        """Until all are in one run, and level."""

        def together() -> bool:
            steps = [each.step for each in self.sites.values()]
            complete = all(each.company == len(self.sites) for each in self.sites.values())
            return complete and max(steps) - min(steps) < 10

        self.until(together)

    def finish(self) -> list[dict]:
        last = max(each.step for each in self.sites.values()) + 20
        for each in self.sites.values():
            each.order("last step", last, everyone=True)
        ranks = [reports for each in self.sites.values() for reports in each.by_rank]
        self.until(lambda: all("weights" in reports[-1] for reports in ranks))
        return [reports[-1] for reports in ranks]
