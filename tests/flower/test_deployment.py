"""The example app, on a real SuperLink and two SuperNodes."""

import importlib
import os
import socket
import subprocess
import sysconfig
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

import fewsync
from fewsync.flower import Strategy
from tests.flower.support import with_arrays
from tests.support import assert_same_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower"
HOST = "127.0.0.1"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [held.getsockname()[1] for held in sockets]


class Deployment:
    def __init__(self, home):
        self._home, self._started = home, []
        self._environment = os.environ | {
            "FLWR_HOME": str(home),
            "OMP_NUM_THREADS": "1",
            # Flower starts its own programs by name.
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        }

    def start(self, *command):
        with (self._home / "output.log").open("a") as log:
            process = psutil.Popen(
                command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._started.append(process)
        return process

    def serve(self, program, port, *arguments):
        return self.start(program, "--insecure", "--host", HOST, "--port", str(port), *arguments)

    def wait_for(self, port):
        deadline = time.monotonic() + 120
        while (HOST, port) not in self.listening():
            alive = all(process.poll() is None for process in self._started)
            if not alive or time.monotonic() > deadline:
                pytest.fail(f"Nothing listens on port {port}.\n{self.output()}")
            time.sleep(0.2)

    def listening(self):
        found = set()
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                found |= {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
        return found

    def output(self):
        return (self._home / "output.log").read_text()

    def stop(self):
        processes = self._processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)

    def _processes(self):
        """With their descendants, which Flower puts in process groups of their own."""
        running = [process for process in self._started if process.poll() is None]
        return running + [child for parent in running for child in parent.children(recursive=True)]


@pytest.fixture
def deployment(tmp_path):
    deployment = Deployment(tmp_path)
    yield deployment
    deployment.stop()


@pytest.mark.slow
def test_the_example_matches_the_simulator(deployment, tmp_path, monkeypatch):
    link, *nodes = ports = free_ports(3)
    connection = f'[superlink.loopback]\naddress = "{HOST}:{link}"\ninsecure = true\n'
    (tmp_path / "config.toml").write_text(connection)
    deployment.serve("flower-superlink", link, "--disable-runtime-dependency-installation")
    deployment.wait_for(link)
    for site, port in enumerate(nodes):
        arguments = "--superlink", f"{HOST}:{link}", "--node-config", f"site={site}"
        deployment.serve("flower-supernode", port, *arguments)
    for port in nodes:
        deployment.wait_for(port)
    assert deployment.listening() == {(HOST, port) for port in ports}

    # SCAFFOLD's second round needs the server's broadcast, and each node's memory of the first.
    saved = tmp_path / "server.safetensors"
    config = f"algorithm='scaffold' lr=0.1 rounds=2 batch-size=2000 checkpoint='{saved}'"
    run = deployment.start("flwr", "run", EXAMPLE, "loopback", "--stream", "--run-config", config)
    run.wait(timeout=300)
    assert "Strategy execution finished" in deployment.output()

    monkeypatch.syspath_prepend(EXAMPLE)
    task = importlib.import_module("digits_app.task")
    algorithm, model = fewsync.SCAFFOLD(lr=0.1), task.make_model()
    expected = fewsync.simulate(
        model, task.load_sites(2), algorithm, rounds=2, local_epochs=2, batch_size=None
    )
    found = with_arrays(model, Strategy(algorithm, model).load(saved))
    assert_same_model(found, expected.model, tolerance=1e-6)
