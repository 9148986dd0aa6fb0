"""Reads Tiny-ImageNet. Its `test/` has no labels, so `val/` is the test set."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fewsync.core.errors import InputError
from fewsync.data.files import File, in_archive, in_folder, reading
from fewsync.data.images import is_image
from fewsync.data.published.locate import FileSet, locate
from fewsync.data.raw import Images, Labels, RawData

_NAME = "tiny-imagenet"
IDS = "wnids.txt"
_WORDS, _ANNOTATIONS = "words.txt", "val_annotations.txt"


def read_tiny_imagenet(root: Path) -> RawData:
    (id_file,) = locate(root.resolve(), FileSet(_NAME, [[IDS]], _named_for))
    base = id_file.path.parent
    files = _beside(id_file, lambda name: is_image(name) or name in (_WORDS, _ANNOTATIONS))
    # Sorted as in torchvision's ImageFolder, so that labels agree with other people's.
    ids = sorted(_columns(id_file))
    label_of = {wnid: label for label, wnid in enumerate(ids)}
    words, annotated = _columns(files.get((_WORDS,))), _columns(files.get(("val", _ANNOTATIONS)))

    images, labels, is_test = [], [], []
    for parts, file in sorted(files.items()):
        if parts[0] in ("train", "val") and is_image(parts[-1]):
            # Many people have moved the flat `val/` into a folder for each class.
            wnid = next((part for part in parts if part in label_of), annotated.get(parts[-1]))
            if wnid not in label_of:
                raise InputError(
                    f"{file.path} has no class from {IDS}, by its folder or by {_ANNOTATIONS}."
                )
            images.append(file)
            labels.append(label_of[wnid])
            is_test.append(parts[0] == "val")
    trained = {label for label, tests in zip(labels, is_test, strict=True) if not tests}
    if missing := [wnid for wnid in ids if label_of[wnid] not in trained]:
        raise InputError(f"{base / 'train'} has no pictures of {missing[0]}, which {IDS} lists.")
    if not any(is_test):
        raise InputError(f"{base / 'val'} has no pictures, and it is the test set.")
    return RawData(
        Images(images, str(base), (64, 64)),
        Labels(tuple(words.get(i, i).partition(",")[0] for i in ids), np.array(labels)),
        np.array(is_test),
        notes=["val/ is the test set, since test/ has no labels."],
    )


def _beside(file: File, wanted: Callable[[str], bool]) -> dict[tuple[str, ...], File]:
    """Returns the wanted files in and below the folder of `file`, by their paths from there."""
    folder, base = file.path.parent, file.path.parent.parts
    archive = None if file.stored_in == file.path else file.stored_in
    found = in_archive(archive, wanted) if archive else in_folder(folder, wanted)
    return {f.path.parts[len(base) :]: f for f in found if f.path.parts[: len(base)] == base}


def _columns(file: File | None) -> dict[str, str]:
    """Maps the first cell of each tab-separated line to the second, or to itself if it is alone."""
    if file is None:
        return {}
    with reading(file.path):
        lines = map(str.strip, file.read().decode("utf-8-sig").splitlines())
    return {cells[0]: cells[:2][-1] for cells in (line.split("\t") for line in lines if line)}


def _named_for(title: str) -> str | None:
    return _NAME if re.search("tiny[-_]?imagenet", title) else None
