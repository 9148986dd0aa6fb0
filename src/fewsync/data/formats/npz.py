"""NumPy's NPZ files. Nothing in one is ever unpickled."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.assembly.clients import clients_from
from fewsync.data.assembly.inputs import from_numbers
from fewsync.data.assembly.request import Request
from fewsync.data.assembly.rows import Rows, assemble
from fewsync.data.assembly.targets import targets_from
from fewsync.data.files import check_memory, reading
from fewsync.data.splits import Splits

_INPUTS = ("x", "inputs", "features", "images", "data", "arr_0")
_TARGETS = ("y", "targets", "target", "labels", "label", "arr_1")
_CLIENTS = ("clients", "client", "client_ids", "client_id", "users")
_TESTS = ("test", "val", "valid", "validation")


def read_npz(path: Path, request: Request) -> Splits:
    request.refuse("ignore", because="an NPZ file has no columns")
    with reading(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        chosen = _choose(keys, request)
        _check_headers(archive, chosen)
        arrays = {role: [_array(archive, key) for key in pair] for role, pair in chosen.items()}
    sizes = [len(array) for array in arrays["inputs"]]
    whole = {role: np.concatenate(arrays.pop(role)) for role in chosen}
    note = "; ".join(f"{role} from {' and '.join(pair)}" for role, pair in chosen.items())
    if unused := [key for key in keys if not any(key in pair for pair in chosen.values())]:
        note += f"; not used: {', '.join(unused)}"
    rows = Rows(
        from_numbers(whole["inputs"]),
        targets_from(whole["targets"], request.task),
        np.repeat([False, True], sizes) if len(sizes) == 2 else None,
        clients_from(whole["clients"]) if "clients" in whole else None,
        [f"NPZ: {note}."],
    )
    return assemble(rows, request)


def _choose(keys: list[str], request: Request) -> dict[str, list[str]]:
    """For inputs, targets and any clients: the key for training and, if there is one, testing."""
    parsed = {_split_and_stem(key): key for key in keys}

    def find(split: str, stems: Sequence[str]) -> str | None:
        return next((parsed[split, stem] for stem in stems if (split, stem) in parsed), None)

    def stems(given: str | None, usual: Sequence[str]) -> Sequence[str]:
        return usual if given is None else [_split_and_stem(given)[1]]

    splits = ["train", *[split for split in _TESTS if find(split, _INPUTS)][:1]]
    roles = {"inputs": _INPUTS, "targets": stems(request.target, _TARGETS)}
    if request.client_column is not None or find("train", _CLIENTS):
        roles["clients"] = stems(request.client_column, _CLIENTS)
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
    """`X_test`, `test_x` and `testX` all give ("test", "x"). With no split named, it is "train"."""
    splits = "|".join(sorted(["train", *_TESTS], key=len, reverse=True))
    for pattern in ("(?P<split>{})[-_]?(?P<stem>.+)", "(?P<stem>.+?)[-_]?(?P<split>{})"):
        if match := re.fullmatch(pattern.format(splits), key.lower()):
            return match["split"], match["stem"]
    return "train", key.lower()


def _check_headers(archive: zipfile.ZipFile, chosen: dict[str, list[str]]) -> None:
    """Everything that can be refused before any array is inflated."""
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
