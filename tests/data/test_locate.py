import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from fewsync.core.errors import InputError
from fewsync.data import files, load


def pack(folder, archive, kind):
    """Replace a folder by an archive of it."""
    packed = shutil.make_archive(archive, kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    return Path(packed)


def test_a_torchvision_root_gives_each_data_set_its_own_files(tmp_path, write_mnist, write_cifar):
    write_mnist(tmp_path / "KMNIST/raw", seed=1)
    samples = {
        "mnist": write_mnist(tmp_path / "MNIST/raw", seed=2),
        "fashion-mnist": write_mnist(tmp_path / "FashionMNIST/raw", seed=3),
        "cifar-10": write_cifar(tmp_path / "cifar-10-batches-py", 10, binary=False),
        "cifar-100": write_cifar(tmp_path / "cifar-100-python", 100, binary=False),
    }
    (tmp_path / "cifar-10-python.tar.gz").write_text("not opened, since the files are beside it")
    for name, sample in samples.items():
        sample.assert_loaded(load(name, tmp_path))


def test_another_data_set_is_not_taken_for_the_missing_one(tmp_path, write_mnist):
    write_mnist(tmp_path / "FashionMNIST/raw")
    with pytest.raises(InputError, match=r"No mnist in .* is named for fashion-mnist"):
        load("mnist", tmp_path)


def test_copies_that_no_name_tells_apart_are_listed(tmp_path, write_mnist):
    write_mnist(tmp_path / "first")
    write_mnist(tmp_path / "second")
    with pytest.raises(InputError, match=r"could be mnist: .*first, .*second"):
        load("mnist", tmp_path)


def test_home_is_expanded_and_links_are_followed(tmp_path, write_mnist, monkeypatch):
    sample = write_mnist(tmp_path / "disk/MNIST/raw")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/linked").symlink_to(tmp_path / "disk")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    monkeypatch.setenv("HOME", str(tmp_path))
    sample.assert_loaded(load("mnist", "~/data"))


def test_a_missing_file_is_named(tmp_path, write_cifar):
    write_cifar(tmp_path)
    (tmp_path / "data_batch_3.bin").unlink()
    with pytest.raises(InputError, match=r"lacks data_batch_3\.bin"):
        load("cifar-10", tmp_path)


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_archives_are_read_in_place(tmp_path, write_cifar, kind):
    sample = write_cifar(tmp_path / "batches")
    archive = pack(tmp_path / "batches", tmp_path / "cifar-10-binary", kind)
    sample.assert_loaded(load("cifar-10", archive))
    sample.assert_loaded(load("cifar-10", tmp_path))
    assert list(tmp_path.iterdir()) == [archive]


def test_one_archive_may_hold_both_mnists(tmp_path, write_mnist):
    names = ["mnist", "fashion-mnist"]
    samples = [
        write_mnist(tmp_path / "all" / n, seed, suffix=".gz") for seed, n in enumerate(names)
    ]
    archive = pack(tmp_path / "all", tmp_path / "both", "zip")
    for name, sample in zip(names, samples, strict=True):
        sample.assert_loaded(load(name, archive))


@pytest.mark.parametrize("kind", ["gztar", "bztar", "xztar", "zip"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda old: old[:30],
        lambda old: old[: len(old) // 2],
        lambda old: old[:-2000] + bytes([old[-2000] ^ 1]) + old[-1999:],
    ],
    ids=["start only", "half", "one bit"],
)
def test_a_damaged_archive_is_named(tmp_path, write_cifar, kind, damage):
    write_cifar(tmp_path / "batches")
    archive = pack(tmp_path / "batches", tmp_path / "copy", kind)
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(InputError, match=f"Cannot read .*{archive.name}"):
        load("cifar-10", archive)


@pytest.mark.parametrize("kind", [None, "gztar", "zip"])
def test_a_file_past_the_limit_is_refused(tmp_path, write_cifar, monkeypatch, kind):
    root = tmp_path / "batches"
    write_cifar(root)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 20_000)
    with pytest.raises(InputError, match=r"test_batch\.bin.* past the limit of 20,000"):
        load("cifar-10", pack(root, tmp_path / "copy", kind) if kind else root)


def test_a_huge_tar_is_refused_from_its_header(tmp_path):
    member = tarfile.TarInfo("padding")
    member.size = 2**32
    (tmp_path / "copy.tar").write_bytes(member.tobuf())
    with pytest.raises(InputError, match=r"copy\.tar: it expands past the limit"):
        load("cifar-10", tmp_path / "copy.tar")


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_members_that_point_outside_their_archive_are_never_written(tmp_path, write_cifar, kind):
    sample = write_cifar(tmp_path / "batches")
    archive = tmp_path / f"inner/copy.{kind}"
    archive.parent.mkdir()
    with tarfile.open(archive, "w") if kind == "tar" else zipfile.ZipFile(archive, "w") as packed:
        add = packed.add if kind == "tar" else packed.write
        for path in (tmp_path / "batches").iterdir():
            add(path, f"../escaped/{path.name}")
    before = set(tmp_path.rglob("*"))
    sample.assert_loaded(load("cifar-10", archive))
    assert set(tmp_path.rglob("*")) == before
