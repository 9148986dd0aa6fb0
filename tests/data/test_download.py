import dataclasses
import hashlib
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest

from fewsync.core.errors import InputError
from fewsync.data import DATASETS, load

LABELS = "train-labels-idx1-ubyte.gz"


@pytest.fixture
def mirror(tmp_path, write_mnist, monkeypatch):
    """A small MNIST on a loopback server, in place of the official one."""
    served, cache = tmp_path / "served", tmp_path / "cache"
    sample, requests = write_mnist(served, suffix=".gz"), []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=served))
    entry = dataclasses.replace(
        DATASETS["mnist"],
        url=f"http://127.0.0.1:{server.server_port}",
        sha256={
            name: hashlib.sha256((served / name).read_bytes()).hexdigest()
            for name in DATASETS["mnist"].sha256
        },
    )
    monkeypatch.setitem(DATASETS, "mnist", entry)
    monkeypatch.setenv("FEWSYNC_CACHE", str(cache))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield SimpleNamespace(sample=sample, served=served, cache=cache, requests=requests)
        server.shutdown()


def test_each_file_is_fetched_once(mirror):
    mirror.sample.assert_loaded(load("mnist"))
    mirror.sample.assert_loaded(load("mnist"))
    assert len(mirror.requests) == 4


def test_a_damaged_file_in_the_cache_is_fetched_again(mirror):
    load("mnist")
    (mirror.cache / "mnist" / LABELS).write_bytes(b"damaged")
    mirror.sample.assert_loaded(load("mnist"))
    assert mirror.requests[4:] == [f"/{LABELS}"]


def test_a_wrong_checksum_is_refused_and_not_kept(mirror):
    (mirror.served / LABELS).write_bytes(b"something else")
    with pytest.raises(InputError, match=f"{LABELS}.*checksum"):
        load("mnist")
    assert not (mirror.cache / "mnist" / LABELS).exists()


def test_a_file_that_has_gone_from_the_server_is_named(mirror):
    (mirror.served / LABELS).unlink()
    with pytest.raises(InputError, match=f"{LABELS}: 404"):
        load("mnist")


def test_being_offline_points_to_the_data_flag(mirror, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setitem(DATASETS, "mnist", dataclasses.replace(DATASETS["mnist"], url=url))
        with pytest.raises(InputError, match=r"refused.*--data"):
            load("mnist")


def test_an_unusable_cache_points_to_its_variable(mirror):
    mirror.cache.write_text("a file, not a folder")
    with pytest.raises(InputError, match="FEWSYNC_CACHE"):
        load("mnist")
