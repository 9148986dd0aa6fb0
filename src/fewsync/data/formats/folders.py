"""Reads images from a folder for each class, which may be inside `train/` and `test/` folders."""

import re
from pathlib import Path

import numpy as np

from fewsync.core.errors import InputError
from fewsync.data.files import File, in_folder, is_litter, subfolders
from fewsync.data.images import is_image
from fewsync.data.options import ReadOptions
from fewsync.data.raw import Images, Labels, RawData

Classes = dict[str, list[File]]

TRAIN, TEST, VALIDATION = "train(ing)?", "test(ing)?", "val(id(ation)?)?|dev"


def read_folders(root: Path, options: ReadOptions) -> RawData:
    train, test, note = _find(root, fewest=2 if options.site is None else 1)
    options.allow_only(because="the data is folders of pictures")
    if unknown := sorted(test.keys() - train.keys()):
        raise InputError(f"In {root}, the class {unknown[0]!r} has test pictures but no others.")
    names = tuple(sorted(train))
    rows = [
        (file, label, is_test)
        for is_test, classes in enumerate([train, test])
        for label, name in enumerate(names)
        for file in classes.get(name, [])
    ]
    files, labels, is_test = zip(*rows, strict=True)
    return RawData(
        Images(files, str(root)),
        Labels(names, np.array(labels)),
        np.array(is_test, np.bool_) if test else None,
        notes=[note, *_left_out(root, {file.path for file in files})],
    )


def has_classes(root: Path) -> bool:
    """Returns whether `root` holds folders of images that can be read as classes."""
    try:
        _find(root)
    except InputError:
        return False
    return True


def _find(root: Path, fewest: int = 2) -> tuple[Classes, Classes, str]:
    """Returns the training images and the test images by class, and a note on where they are.

    There must be at least `fewest` classes.
    """
    folders = subfolders(root)
    # A folder called `train` with no classes in it is itself a class, perhaps beside `car`.
    train, training = _first_with_classes(folders, TRAIN)
    if len(training) >= fewest:
        test, testing = _first_with_classes(folders, TEST, VALIDATION)
        tests = f", and {test}/ is the test set" if testing else ""
        return training, testing, f"Each folder in {train}/ is a class{tests}."
    classes = _classes(root)
    if classes and len(folders) == 1 and subfolders(folders[0]):
        return _find(folders[0], fewest)  # Archives often unpack into one extra folder.
    if len(classes) < fewest or all(is_named(name, TRAIN, TEST, VALIDATION) for name in classes):
        raise InputError(
            f"Found no data set in {root}. Pictures need a folder for each of at least two "
            "classes, such as cat/ and dog/ or train/cat/ and train/dog/. LEAF's layout needs "
            "JSON files in train/. A folder with one file per client needs at least two tables, "
            "NPZ files or .libsvm files. For a single table, NPZ, LIBSVM or text file, give the "
            "file itself."
        )
    return classes, {}, f"Each folder in {root.name}/ is a class."


def _first_with_classes(folders: list[Path], *patterns: str) -> tuple[str, Classes]:
    for folder in (f for pattern in patterns for f in folders if is_named(f.name, pattern)):
        classes = _classes(folder)
        # Unlabelled test images often sit in one folder, such as `images` or `unknown`.
        if len(classes) > 1 or any(_trained_on(name, folders) for name in classes):
            return folder.name, classes
    return "", {}


def _trained_on(name: str, folders: list[Path]) -> bool:
    return any((folder / name).is_dir() for folder in folders if is_named(folder.name, TRAIN))


def is_named(name: str, *patterns: str) -> bool:
    """Returns whether a word in the name matches a pattern, as `train` does in `seg_train`."""
    return any(re.fullmatch("|".join(patterns), word) for word in re.split("[^a-z]", name.lower()))


def _classes(parent: Path) -> Classes:
    found = {folder.name: list(in_folder(folder, is_image)) for folder in subfolders(parent)}
    return {name: files for name, files in found.items() if files}


def _left_out(root: Path, used: set[Path]) -> list[str]:
    present = in_folder(root, lambda name: not is_litter(name))
    unused = [file.path.relative_to(root) for file in present if file.path not in used]
    return [f"Files left out: {len(unused):,}, such as {unused[0]}."] if unused else []
