"""Reads FEMNIST, CelebA and Shakespeare, as LEAF's scripts write them (Caldas et al. 2018)."""

import string
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.files import MAX_DEPTH, reading
from fewsync.data.formats.leaf import Leaf, by_content, json_files, named_images, parse
from fewsync.data.options import ReadOptions
from fewsync.data.published.image_arrays import check_labels
from fewsync.data.raw import Labels, Numbers, RawData, Windows
from fewsync.data.text import next_codes, tokens

# The class names, in label order.
FEMNIST = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
CELEBA = ("not smiling", "smiling")
SHAKESPEARE = tuple(
    "\n !\"&'(),-.0123456789:;>?ABCDEFGHIJKLMNOPQRSTUVWXYZ[]abcdefghijklmnopqrstuvwxyz}"
)


def read_femnist(root: Path, options: ReadOptions) -> RawData:
    folder = _find("femnist", root)
    leaf = parse(folder, _femnist_pixels)
    targets = _labelled(folder, leaf, FEMNIST)
    return RawData(Numbers(leaf.inputs), targets, leaf.is_test, leaf.clients, leaf.notes)


def read_celeba(root: Path, options: ReadOptions) -> RawData:
    folder = _find("celeba", root)
    leaf = parse(folder, by_content)
    if leaf.inputs.dtype.kind != "U":
        raise InputError(f"{folder} is not celeba, whose inputs are the names of pictures.")
    # As float32, the whole set would take 16 GiB.
    images = named_images(folder, leaf.inputs, options)._replace(size=(84, 84), stay_bytes=True)
    targets = _labelled(folder, leaf, CELEBA)
    return RawData(images, targets, leaf.is_test, leaf.clients, leaf.notes)


def read_shakespeare(root: Path, options: ReadOptions) -> RawData:
    folder = _find("shakespeare", root)
    codes, following, is_test, clients, miscounts = parse(folder, by_content)
    if codes.dtype.kind != "u":
        raise InputError(f"{folder} is not shakespeare, whose inputs are windows of text.")
    windows, targets = tokens(codes, SHAKESPEARE), tokens(next_codes(following), SHAKESPEARE)
    del codes
    notes = []
    if windows.min() < 0 or targets.min() < 0:
        known, unknown = targets >= 0, windows < 0
        windows[unknown] = SHAKESPEARE.index(" ")
        notes.append(
            f"Characters outside LEAF's {len(SHAKESPEARE)} symbols: {unknown[known].sum():,} in "
            f"windows are read as spaces, and {(~known).sum():,} examples that have one as their "
            "target are left out."
        )
        windows, targets = windows[known], targets[known]
        is_test = None if is_test is None else is_test[known]
        clients = Labels(clients.names, clients.codes[known])
    classes = Labels(SHAKESPEARE, targets)
    return RawData(Windows(windows), classes, is_test, clients, notes + miscounts)


def _femnist_pixels(x: list[Any]) -> NDArray[np.uint8]:
    """Converts pixels to uint8. LEAF's floats are bytes divided by 255, so nothing is lost."""
    levels: NDArray[np.float32] = by_content(x)
    if levels.size != len(x) * 28 * 28 or not 0 <= levels.min() <= levels.max() <= 1:
        raise InputError("it is not femnist, whose inputs are 784 numbers from 0 to 1")
    return np.rint(levels * 255).astype(np.uint8).reshape(-1, 1, 28, 28)


def _labelled(folder: Path, leaf: Leaf, class_names: tuple[str, ...]) -> Labels:
    with reading(folder):
        labels = leaf.targets.astype(np.float64)
        if labels.ndim != 1 or not np.array_equal(labels, labels.round()):
            raise InputError("its labels are not whole numbers, one for each example")
        check_labels(labels, len(class_names))
    return Labels(class_names, labels)


def _find(name: str, root: Path) -> Path:
    """Returns the folder with `train/` and `test/`, which LEAF keeps in `data/<name>/data`."""
    root = root.resolve()
    if json_files(root / "train"):
        return root
    trains = (path for depth in range(MAX_DEPTH) for path in root.glob("*/" * depth + "*/train"))
    found = sorted(train.parent for train in trains if json_files(train))
    found = [folder for folder in found if name in str(folder.relative_to(root)).lower()] or found
    if not found:
        raise InputError(
            f"No {name} in {root} or up to {MAX_DEPTH} folders below it. "
            "Expected the folders train/ and test/, with the JSON files that LEAF's scripts write."
        )
    if len(found) > 1:
        folders = ", ".join(map(str, found))
        raise InputError(f"Any of these could be {name}: {folders}. Give the one you mean.")
    return found[0]
