import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fewsync.data import cache, files, load
from tests.tiny_data import write_tiny


@pytest.fixture(autouse=True)
def _cache_everything(monkeypatch):
    monkeypatch.setattr(cache, "MIN_SOURCE_BYTES", 0)


class Source:
    def __init__(self, path):
        self.path, self.decodes = path, 0
        path.write_bytes(b"first")

    def get(self):
        def decode():
            self.decodes += 1
            time.sleep(0.02)  # Gives any other thread its turn.
            return {"values": np.frombuffer(self.path.read_bytes(), np.uint8)}

        return cache.cached("name", [files.on_disk(self.path)], decode)["values"].tobytes()


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path / "source")


def test_runs_that_start_together_decode_once(source):
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(Source.get, [source] * 3)) == {b"first"}
    assert source.decodes == 1


def test_a_change_that_keeps_size_and_date_replaces_the_entry(source, cache_folder):
    source.get()
    before = source.path.stat()
    source.path.write_bytes(b"other")
    os.utime(source.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.get() == b"other"
    assert len(list(cache_folder.rglob("*.npz"))) == 1


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-30], lambda old: old.replace(b"first", b"worst")]
)
def test_a_damaged_entry_is_made_again(source, cache_folder, damage):
    source.get()
    (entry,) = cache_folder.rglob("*.npz")
    entry.write_bytes(damage(entry.read_bytes()))
    assert (source.get(), source.get(), source.decodes) == (b"first", b"first", 2)


def test_a_cache_that_cannot_be_made_only_warns(source, monkeypatch, caplog):
    monkeypatch.setenv("FEWSYNC_CACHE", str(source.path / "below a file"))
    assert source.get() == b"first"
    assert "FEWSYNC_CACHE" in caplog.text


def test_a_full_disk_only_warns_and_leaves_nothing(source, cache_folder, monkeypatch, caplog):
    def fill(path, **_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill)
    assert source.get() == b"first"
    assert "No space left" in caplog.text
    assert not list(cache_folder.rglob("*.npz*"))


@pytest.mark.parametrize("name", ["femnist", "celeba", "shakespeare"])
def test_a_second_load_is_the_same_and_reads_no_source(tmp_path, monkeypatch, name):
    first = load(name, write_tiny(name, tmp_path))
    monkeypatch.setattr(files, "_read_file", lambda path: pytest.fail(f"read {path} again"))
    second = load(name, tmp_path)
    assert all(map(torch.equal, first.train + first.test, second.train + second.test))
    assert first.owners.names == second.owners.names


def test_only_the_owner_can_read_an_entry(source, cache_folder):
    (cache_folder / "decoded").mkdir(parents=True, exist_ok=True)
    (cache_folder / "decoded").chmod(0o755)
    source.get()
    (entry,) = cache_folder.rglob("*.npz")
    assert [path.stat().st_mode & 0o777 for path in (entry.parent, entry)] == [0o700, 0o600]
