import shutil

import numpy as np
import pytest
import torch

from fewsync.core.errors import InputError
from fewsync.data import load
from tests.tiny_data import write_picture

LEVELS = {"n30": 240, "n10": 10, "n20": 120}


@pytest.fixture
def folder(tmp_path):
    """Each class is of one brightness, in grey JPEGs and in colour ones."""
    base = tmp_path / "tiny-imagenet-200"
    for number, (wnid, level) in enumerate(LEVELS.items()):
        grey, colour = np.full((64, 64), level, np.uint8), np.full((64, 64, 3), level, np.uint8)
        write_picture(base / f"train/{wnid}/images/{wnid}_0.JPEG", grey)
        write_picture(base / f"train/{wnid}/images/{wnid}_1.JPEG", colour)
        write_picture(base / f"val/images/val_{number}.JPEG", grey)
        write_picture(base / f"test/images/test_{number}.JPEG", colour)
    (base / "wnids.txt").write_text("\r\n".join(LEVELS) + "\r\n")
    (base / "words.txt").write_text("n05\tunused\nn10\tdark, dim\nn20\tmiddle\nn30\tlight\n")
    lines = (f"val_{number}.JPEG\t{wnid}\t0\t0\t9\t9\n" for number, wnid in enumerate(LEVELS))
    (base / "val/val_annotations.txt").write_text("".join(lines))
    return base


def assert_loaded(splits):
    assert splits.class_names == ("dark", "middle", "light")
    assert (splits.train[0].shape, splits.test[0].shape) == ((6, 3, 64, 64), (3, 3, 64, 64))
    levels = torch.tensor([10.0, 120, 240])
    expected = (levels - levels.mean()) / levels.std(correction=0)
    for inputs, targets in (splits.train, splits.test):
        torch.testing.assert_close(inputs.mean((1, 2, 3)), expected[targets], atol=0.02, rtol=0)


def test_val_is_the_test_set_with_the_same_labels(folder):
    assert_loaded(load("tiny-imagenet", folder))
    assert_loaded(load("tiny-imagenet", folder.parent))


def test_a_val_that_was_sorted_into_classes_loads_too(folder):
    for number, wnid in enumerate(LEVELS):
        (folder / "val" / wnid).mkdir()
        shutil.move(folder / f"val/images/val_{number}.JPEG", folder / "val" / wnid)
    (folder / "val/val_annotations.txt").unlink()
    assert_loaded(load("tiny-imagenet", folder))


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_the_archive_is_read_in_place(folder, kind):
    archive = shutil.make_archive(folder, kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    assert_loaded(load("tiny-imagenet", archive))
    assert_loaded(load("tiny-imagenet", folder.parent))


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("train/n20", "no pictures of n20"),
        ("val/images", "val has no pictures"),
        ("val/val_annotations.txt", "val_0.JPEG has no class"),
        ("wnids.txt", "Expected the files wnids.txt"),
    ],
)
def test_what_is_missing_is_named(folder, lost, message):
    (folder / lost).rename(folder / "elsewhere")
    with pytest.raises(InputError, match=message):
        load("tiny-imagenet", folder)


def test_the_real_tiny_imagenet(real_data):
    splits = load("tiny-imagenet", real_data)
    assert splits.class_names[:3] == ("Egyptian cat", "reel", "rocking chair")
    assert (splits.train[0].shape, len(splits.test[1])) == ((24, 3, 64, 64), 12)
    assert splits.test[1][0] == 1  # val_1.JPEG is a reel.
