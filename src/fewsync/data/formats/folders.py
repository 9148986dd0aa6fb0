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
_BY_FOLDER = "folder"
_ONLY_BY_FOLDER = (
    f"the data is folders of pictures (client_column={_BY_FOLDER!r} makes each subfolder a client)"
)


def read_folders(root: Path, options: ReadOptions) -> RawData:
    """Reads a folder of classes or, if `client_column` says so, one such folder for each client."""
    by_client = options.client_column == _BY_FOLDER
    homes = {folder.name: folder for folder in subfolders(root)} if by_client else {"": root}
    if options.site is not None:
        own = homes.get(options.site)
        homes = {options.site: own if own and subfolders(own) else root}
    has_clients = by_client or options.site is not None
    found = {name: _find(home, 1 if has_clients else 2) for name, home in homes.items()}
    options.allow_only(*["client_column"] * by_client, because=_ONLY_BY_FOLDER)
    names = {name for train, _, _ in found.values() for name in train}
    tested = {name for _, test, _ in found.values() for name in test}
    if (unknown := sorted(tested - names)) and options.site is None:
        raise InputError(f"In {root}, the class {unknown[0]!r} has test pictures but no others.")
    if len(names) < 2 and options.site is None:
        raise InputError(f"The clients in {root} need at least two classes among them.")
    with_tests = [name for name, (_, test, _) in found.items() if test]
    if 0 < len(with_tests) < len(found):
        raise InputError(f"In {root}, {with_tests[0]} has a test set, but other clients have none.")
    ordered = tuple(sorted(names | tested))
    rows = [
        (file, label, is_test, client)
        for client, (train, test, _) in enumerate(found.values())
        for is_test, classes in enumerate([train, test])
        for label, name in enumerate(ordered)
        for file in classes.get(name, [])
    ]
    files, labels, is_test, owners = zip(*rows, strict=True)
    note = found[""][2] if "" in found else "Each client has a folder for each of its classes."
    return RawData(
        Images(files, str(root)),
        Labels(ordered, np.array(labels)),
        np.array(is_test, np.bool_) if with_tests else None,
        Labels(tuple(found), np.array(owners)) if has_clients else None,
        notes=[note, *_left_out(root, {file.path for file in files})],
        clients_are_files=has_clients,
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
            "NPZ, .libsvm or .txt files. For a single table, NPZ, LIBSVM or text file, give the "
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
