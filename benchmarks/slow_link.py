"""Two network namespaces joined by a link of limited rate. It needs Linux, root and iproute2."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

DEVICE = "link0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *arguments: str) -> list[str]:
        """`arguments` as a command that runs on this host, with gloo on the link."""
        inside = ["ip", "netns", "exec", self.namespace]
        return [*inside, "env", f"GLOO_SOCKET_IFNAME={DEVICE}", *arguments]

    def run(self, line: str) -> str:
        command = self.command(*line.split())
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def bytes_sent(self) -> int:
        """As the interface counts them, with every header."""
        return int(self.run(f"cat /sys/class/net/{DEVICE}/statistics/tx_bytes"))


@contextmanager
def slow_link(
    rate: str = "100mbit", burst: str = "64kb", name: str = "link"
) -> Iterator[tuple[Host, Host]]:
    """The namespaces hold nothing but the link, so nothing in them can reach any other host."""
    near, far = (Host(f"fewsync-{os.getpid()}-{name}-{n}", f"10.77.0.{n}") for n in (1, 2))
    with ExitStack() as cleanup:
        for host in (near, far):
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
        near.run(f"ip link add {DEVICE} type veth peer name {DEVICE} netns {far.namespace}")
        for host in (near, far):
            host.run(f"ip address add {host.address}/24 dev {DEVICE}")
            host.run("ip link set lo up")
            # With offloading, many packets would be counted under one header.
            host.run(f"ip link set {DEVICE} gso_max_segs 1 up")
            host.run(f"tc qdisc add dev {DEVICE} root tbf rate {rate} burst {burst} latency 50ms")
        yield near, far
