import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from fewsync.core.errors import InputError
from fewsync.data import read
from tests.tiny_data import write_picture

LEVELS = {"cat": 20, "dog": 220}


def write_classes(folder, count=5, shape=(16, 20, 3), levels=LEVELS):
    for name, level in levels.items():
        for n in range(count):
            write_picture(folder / name / f"{n}.png", np.full(shape, level, np.uint8))


def assert_bright_is_dog(splits):
    assert splits.class_names == ("cat", "dog")
    for inputs, targets in (splits.train, splits.test):
        assert torch.equal(inputs.mean((1, 2, 3)) > 0, targets == 1)


def test_a_share_of_each_class_is_held_out_and_stray_files_change_nothing(tmp_path):
    write_classes(tmp_path / "pets")
    clean = read(tmp_path / "pets")
    assert_bright_is_dog(clean)
    assert (clean.train[0].shape, clean.model) == ((8, 3, 16, 20), "cnn")
    assert clean.test[1].tolist() == [0, 1]

    write_classes(tmp_path / "pets", levels={".ipynb_checkpoints": 0, "__MACOSX": 0})
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._0.png", "dog/photo.heic"):
        (tmp_path / "pets" / name).write_bytes(b"\0")
    littered = read(tmp_path)
    assert torch.equal(littered.train[0], clean.train[0])
    assert "Files left out: 1, such as pets/dog/photo.heic." in littered.notes


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Training", "val"), ("seg_train", "seg_test")]
)
def test_folders_for_training_and_testing_are_kept_apart(tmp_path, train, test):
    write_classes(tmp_path / train, count=3)
    write_classes(tmp_path / test, count=2, levels={"dog": 220})
    splits = read(tmp_path)
    assert_bright_is_dog(splits)
    assert (len(splits.train[1]), splits.test[1].tolist()) == (6, [1, 1])
    with pytest.raises(InputError, match=r"test_share does not apply.*of its own"):
        read(tmp_path, test_share=0.5)


def test_an_unlabelled_test_folder_gives_way_to_val(tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "val", count=1)
    write_classes(tmp_path / "test", levels={"images": 0})
    assert read(tmp_path).test[1].tolist() == [0, 1]


def test_train_may_be_a_class(tmp_path):
    write_classes(tmp_path, levels={"car": 0, "train": 9})
    assert read(tmp_path).class_names == ("car", "train")


def test_grey_pictures_have_one_channel_and_large_ones_shrink(tmp_path):
    write_classes(tmp_path, shape=(100, 200))
    assert read(tmp_path).train[0].shape[1:] == (1, 32, 64)


def test_every_mode_size_and_rotation_gives_the_same_picture(tmp_path):
    levels = np.full((16, 32), 255, np.uint8)
    levels[:8, :16] = 100
    plain = Image.fromarray(levels)
    sideways = Image.Exif()
    sideways[0x0112] = 6  # To be turned clockwise.
    clear = np.dstack([np.where(levels == 255, 0, levels), np.where(levels == 255, 0, 255)])
    variants = {
        "palette.gif": (plain.convert("P"), {}),
        "cmyk.JPG": (plain.convert("CMYK"), {"quality": 100}),
        "large.bmp": (plain.resize((320, 160), Image.Resampling.NEAREST), {}),
        "deep.png": (Image.fromarray(levels.astype(np.uint16) * 257), {}),
        "clear.png": (Image.fromarray(clear.astype(np.uint8)), {}),
        "phone.jpg": (plain.rotate(90, expand=True), {"exif": sideways, "quality": 100}),
        "scan.tif": (plain.rotate(90, expand=True), {"exif": sideways}),
    }
    write_picture(tmp_path / "train/a/0.png", levels)
    write_picture(tmp_path / "train/b/0.png", levels)
    (tmp_path / "test/a").mkdir(parents=True)
    for name, (picture, options) in variants.items():
        picture.save(tmp_path / "test/a" / name, **options)
    splits = read(tmp_path)
    errors = (splits.test[0] - splits.train[0][0]).abs().mean((1, 2, 3))
    assert len(errors) == len(variants)
    assert errors.max() < 0.05, dict(zip(sorted(variants), errors, strict=True))


def encoded(picture, format):
    stream = io.BytesIO()
    picture.save(stream, format)
    return stream.getvalue()


def declaring(side):
    png = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a picture"),
        (encoded(Image.new("L", (8, 8)), "EPS"), "not a picture"),
        (encoded(Image.linear_gradient("L"), "JPEG")[:-500], "truncated"),
        (encoded(Image.new("F", (8, 8)), "TIFF"), "not of 8 or 16 bits"),
        (declaring(100_000), "exceeds limit"),
    ],
    ids=["empty", "PostScript", "truncated", "floats", "bomb"],
)
def test_a_bad_picture_is_named(tmp_path, content, cause):
    write_classes(tmp_path)
    (tmp_path / "cat/bad.jpg").write_bytes(content)
    with pytest.raises(InputError, match=f"cat/bad.jpg: .*{cause}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["."], "a folder for each of at least two"),
        (["cat"], "a folder for each of at least two"),
        (["train", "test"], "a folder for each of at least two"),
        (["train/cat", "train/dog", "test/cat", "test/Dog"], "'Dog' has test pictures but no"),
    ],
)
def test_folders_that_give_no_classes_are_refused(tmp_path, folders, message):
    write_classes(tmp_path, levels=dict.fromkeys(folders, 0))
    with pytest.raises(InputError, match=message):
        read(tmp_path)
