"""A study in real processes, which talk through Flower with TLS on loopback."""

import multiprocessing
import os
import shlex
import shutil
import signal
import ssl
import time
from pathlib import Path

import httpx
import psutil
import pytest

from fewsync.cli import app
from fewsync.deployment.server import StudyRun
from fewsync.deployment.site import Site
from tests.command import fewsync, history
from tests.deployment.support import SETTINGS, SITES, assert_close_weights, deploy
from tests.ranks import free_port

pytestmark = pytest.mark.slow


def _command(folder, line, log, dies):
    """Runs the command, and is killed just after the nth call of a method if it `dies`."""
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if dies:
        (owner, name, nth), calls = dies, []
        method = getattr(owner, name)

        def fatal(*arguments):
            result = method(*arguments)
            if calls.append(name) or len(calls) == nth:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        fatal.__name__ = name
        setattr(owner, name, fatal)
    app(shlex.split(line))


@pytest.fixture
def start():
    processes = []

    def start(side, dies=None):
        own = f"join study/{side} --data data/{side}.csv"
        line = "serve study/server --out real" if side == "server" else own
        arguments = Path.cwd(), line, f"{side}.log", dies
        context = multiprocessing.get_context("forkserver")
        processes.append(context.Process(target=_command, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def logs():
    return "\n".join(f"{path}:\n{path.read_text()}" for path in Path().glob("*.log"))


def exit_code(process):
    process.join(120)
    assert process.exitcode is not None, logs()
    return process.exitcode


def wait_for(side, text):
    deadline, log = time.monotonic() + 120, Path(f"{side}.log")
    while not (log.exists() and text in log.read_text()):
        assert time.monotonic() < deadline, logs()
        time.sleep(0.05)


def listening(process):
    assert not psutil.Process(process.pid).children()  # So nothing can outlive the command.
    connections = psutil.Process(process.pid).net_connections()
    return [tuple(each.laddr) for each in connections if each.status == "LISTEN"]


def test_a_study_survives_kills_and_ends_with_the_simulations_weights(start, monkeypatch):
    settings, port = f"{SETTINGS} --algorithm scaffold", free_port()
    deploy(settings, port=port)
    cork, oslo = start("cork", dies=(Site, "train", 2)), start("oslo")
    server = start("server", dies=(StudyRun, "_step", 3))
    wait_for("server", "Waiting for york (not connected).")
    assert (listening(server), listening(oslo)) == ([("127.0.0.1", port)], [])
    york = start("york")
    assert exit_code(cork) == -signal.SIGKILL, logs()
    cork = start("cork")
    assert exit_code(server) == -signal.SIGKILL, logs()
    server = start("server")
    assert [exit_code(each) for each in (server, cork, oslo, york)] == [0] * 4, logs()

    monkeypatch.setattr("fewsync.deployment.site._SECONDS_AFTER_THE_END", 0)
    assert "has ended" in fewsync("join study/cork --data data/cork.csv")
    assert "saved in" in fewsync("serve study/server --out real")

    fewsync(f"run --data data {settings} --out simulated")
    assert_close_weights("real", "simulated")
    found, expected = ([r["test_loss"] for r in history(run)] for run in ("real", "simulated"))
    assert found == pytest.approx(expected, abs=1e-5)
    predictions = {
        fewsync(f"predict {folder} data/cork.csv")
        for folder in ("simulated", "real", *(f"study/{site}/model" for site in SITES))
    }
    assert len(predictions) == 1


def test_strangers_are_turned_away_and_ctrl_c_ends_each_side(start):
    deploy(SETTINGS, port=(port := free_port()))
    deploy(SETTINGS, out="other", port=port)
    server, oslo = start("server"), start("oslo")
    wait_for("server", "Waiting for cork, york (not connected).")

    join = "--data data/cork.csv"
    assert "does not have this study's certificate" in fewsync(f"join other/cork {join}", code=2)
    shutil.copy("other/cork/site.key", "study/cork")
    assert "turned this site away" in fewsync(f"join study/cork {join}", code=2)
    Path("study/cork/site.key").unlink()
    assert "site.key is missing" in fewsync(f"join study/cork {join}", code=2)
    assert "Another process" in fewsync(f"join study/oslo {join}", code=2)

    trusting = ssl.create_default_context(cafile="study/server/server.crt")
    headers = {"content-type": "application/protobuf"}
    with httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trusting) as client:
        statuses = {
            route: client.post(f"/v1/{route}", headers=headers).status_code
            for route in ("control/list-nodes", "fleet/register-node", "fleet/pull-messages")
        }
    assert list(statuses.values()) == [403, 403, 401]

    for side in (server, oslo):
        os.kill(side.pid, signal.SIGINT)
    assert (exit_code(server), exit_code(oslo)) == (130, 130), logs()
    assert "Traceback" not in logs()
