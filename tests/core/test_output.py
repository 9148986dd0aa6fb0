import hashlib

import pytest

from fewsync.core.errors import InputError
from fewsync.core.output import OutputFolder


def write_files(folder, files):
    OutputFolder(folder, "report").write(files)


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_report_replaces_an_earlier_one_and_nothing_else(tmp_path):
    write_files(tmp_path, {"index.html": b"1", "tables/old.csv": b"1", "tables/edited.csv": b"1"})
    (tmp_path / "tables/edited.csv").write_bytes(b"mine")
    (tmp_path / "notes.txt").write_bytes(b"mine")
    write_files(tmp_path, {"index.html": b"2", "tables/new.csv": b"2"})
    assert contents(tmp_path) == {
        "index.html": b"2",
        "tables/new.csv": b"2",
        "tables/edited.csv": b"mine",
        "notes.txt": b"mine",
    }


@pytest.mark.parametrize("after_a_report", [False, True])
def test_a_users_file_in_the_way_stops_everything(tmp_path, after_a_report):
    if after_a_report:
        write_files(tmp_path, {"index.html": b"1"})
    (tmp_path / "index.html").write_bytes(b"mine")
    with pytest.raises(InputError, match="another folder"):
        write_files(tmp_path, {"a.csv": b"2", "index.html": b"2"})
    with pytest.raises(InputError, match="Cannot write to the folder"):
        write_files(tmp_path / "index.html", {"a.csv": b"2"})
    assert contents(tmp_path) == {"index.html": b"mine"}


def test_a_ledger_cannot_delete_a_file_outside_its_folder(tmp_path):
    (tmp_path / "mine").write_bytes(b"1")
    folder = OutputFolder(tmp_path / "out", "report")
    folder.claim([])
    folder.ledger.write_text(f"{hashlib.sha256(b'1').hexdigest()}  ../mine\n")
    folder.write({"index.html": b"2"})
    assert (tmp_path / "mine").exists()
