"""Reads NumPy's NPZ files, without ever unpickling anything."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.files import check_memory, reading
from fewsync.data.formats.sites import Sites, clients_of
from fewsync.data.options import ReadOptions
from fewsync.data.raw import Numbers, RawData, labels_in, targets_in
from fewsync.data.splits import Mask

_INPUTS = ("x", "inputs", "features", "images", "data", "arr_0")
_TARGETS = ("y", "targets", "target", "labels", "label", "arr_1")
_CLIENTS = ("clients", "client", "client_ids", "client_id", "users")
_TESTS = ("test", "val", "valid", "validation")


class _Loaded(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    """Inputs, targets and any clients, with the test rows last."""
    is_test: Mask
    note: str


def read_npz(source: Path | Sites, options: ReadOptions) -> RawData:
    options.allow_only("target", "client_column", because="an NPZ file holds arrays")
    paths = [source] if isinstance(source, Path) else list(source.values())
    files, held = list[_Loaded](), 0
    for path in paths:
        with reading(path):
            files.append(_load(path, options))
            _check_alike(files[-1], files[0], paths[0])
        held += files[-1].arrays["inputs"].nbytes
        check_memory([held], item_bytes=1)
    whole = {
        role: np.concatenate([file.arrays.pop(role) for file in files])
        for role in list(files[0].arrays)
    }
    is_test = np.concatenate([file.is_test for file in files])
    notes = [f"NPZ: {files[0].note}."]
    clients = labels_in(whole["clients"], "client ids") if "clients" in whole else None
    by_file = False
    if clients is None and not isinstance(source, Path):
        clients, by_file = clients_of(source, [len(file.is_test) for file in files]), True
        notes.append(f"Each of {len(files):,} files is a client.")
    inputs, targets = Numbers(whole["inputs"]), targets_in(whole["targets"])
    own_test = is_test if is_test.any() else None
    name = options.target or ""
    return RawData(inputs, targets, own_test, clients, notes, name, clients_are_files=by_file)


def read_new_arrays(path: Path) -> NDArray[Any]:
    """Returns an NPY file's array, or an NPZ file's inputs. The file needs no targets."""
    with reading(path):
        if path.suffix.lower() == ".npy":
            return np.asarray(npy.open_memmap(path, "r"))
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            inputs = [key for key in keys if len(keys) == 1 or _split_and_stem(key)[1] in _INPUTS]
            if len(inputs) != 1:
                raise InputError(
                    f"it needs one array of inputs, such as 'x'; its keys are {', '.join(keys)}"
                )
            _shape(archive, inputs[0])
            return _array(archive, inputs[0])


def _load(path: Path, options: ReadOptions) -> _Loaded:
    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        chosen = _choose(keys, options)
        _check_headers(archive, chosen)
        arrays = {role: [_array(archive, key) for key in pair] for role, pair in chosen.items()}
    sizes = [len(array) for array in arrays["inputs"]]
    note = "; ".join(f"{role} from {' and '.join(pair)}" for role, pair in chosen.items())
    if unused := [key for key in keys if not any(key in pair for pair in chosen.values())]:
        note += f"; not used: {', '.join(unused)}"
    whole = {role: np.concatenate(arrays.pop(role)) for role in chosen}
    return _Loaded(whole, np.repeat([False, True][: len(sizes)], sizes), note)


def _check_alike(file: _Loaded, first: _Loaded, first_path: Path) -> None:
    def traits(of: _Loaded) -> list[str]:
        said = [f"{'a' if of.is_test.any() else 'no'} test set"]
        said.append("client ids" if "clients" in of.arrays else "no client ids")
        for role, array in of.arrays.items():
            kind = "text" if array.dtype.kind in "SU" else "numbers"
            # Bytes from 0 to 255 must not be mixed with another file's floats from 0 to 1.
            is_pixels = role == "inputs" and array.dtype == np.uint8 and array.ndim > 2
            shape = array.shape[1:]
            said.append(f"{role} of {'bytes' if is_pixels else kind} in rows of shape {shape}")
        return said

    for mine, other in zip(traits(file), traits(first), strict=True):
        if mine != other:
            raise InputError(f"it has {mine}, but {first_path} has {other}")


def _choose(keys: list[str], options: ReadOptions) -> dict[str, list[str]]:
    """Returns the training key and any test key for the inputs, the targets and any clients."""
    parsed = {_split_and_stem(key): key for key in keys}

    def find(split: str, stems: Sequence[str]) -> str | None:
        return next((parsed[split, stem] for stem in stems if (split, stem) in parsed), None)

    def stems(given: str | None, usual: Sequence[str]) -> Sequence[str]:
        return usual if given is None else [_split_and_stem(given)[1]]

    splits = ["train", *[split for split in _TESTS if find(split, _INPUTS)][:1]]
    roles = {"inputs": _INPUTS, "targets": stems(options.target, _TARGETS)}
    clients = stems(options.client_column, _CLIENTS)
    if find("train", clients) or (options.client_column is not None and options.site is None):
        roles["clients"] = clients
    chosen: dict[str, list[str]] = {role: [] for role in roles}
    for split in splits:
        for role, names in roles.items():
            if (key := find(split, names)) is None:
                suffix = "" if len(splits) == 1 else f"_{split}"
                raise InputError(
                    f"it has no {role} under a key such as {names[0] + suffix!r}; "
                    f"its keys are {', '.join(keys) or 'none'}"
                )
            chosen[role].append(key)
    return chosen


def _split_and_stem(key: str) -> tuple[str, str]:
    """Splits a key, so that `X_test`, `test_x` and `testX` all give ("test", "x").

    A key that names no split belongs to "train".
    """
    splits = "|".join(sorted(["train", *_TESTS], key=len, reverse=True))
    for pattern in ("(?P<split>{})[-_]?(?P<stem>.+)", "(?P<stem>.+?)[-_]?(?P<split>{})"):
        if match := re.fullmatch(pattern.format(splits), key.lower()):
            return match["split"], match["stem"]
    return "train", key.lower()


def _check_headers(archive: zipfile.ZipFile, chosen: dict[str, list[str]]) -> None:
    """Checks the arrays' shapes and types from their headers, before any array is decompressed."""
    shapes = {key: _shape(archive, key) for pair in chosen.values() for key in pair}
    for train, *test in chosen.values():
        if test and shapes[train][1:] != shapes[test[0]][1:]:
            raise InputError(f"{train} has shape {shapes[train]}, but {test[0]} {shapes[test[0]]}")
    for inputs, *others in zip(*chosen.values(), strict=True):
        for key in others:
            if shapes[key][0] != shapes[inputs][0]:
                raise InputError(
                    f"{inputs} has {shapes[inputs][0]:,} rows, but {key} has {shapes[key][0]:,}"
                )


def _shape(archive: zipfile.ZipFile, key: str) -> tuple[int, ...]:
    with archive.open(f"{key}.npy") as stream:
        is_first = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
    if dtype.hasobject:
        raise InputError(f"{key} holds pickled objects, which could run code; save plain arrays")
    if dtype.kind not in "biufSU" or not shape or min(shape) < 1:
        raise InputError(f"{key} must have rows of numbers or text, not {dtype} of shape {shape}")
    check_memory(shape, max(dtype.itemsize, 4))
    return shape


def _array(archive: zipfile.ZipFile, key: str) -> NDArray[Any]:
    with archive.open(f"{key}.npy") as stream:
        return npy.read_array(stream, allow_pickle=False)
