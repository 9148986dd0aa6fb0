"""Reads LEAF's layout (Caldas et al. 2018): JSON files of users in `train/` and `test/`."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewsync.core.errors import InputError
from fewsync.data.cache import Decoded, cached, with_progress
from fewsync.data.files import File, check_memory, in_folder, is_litter, on_disk, reading
from fewsync.data.images import is_image
from fewsync.data.options import ReadOptions
from fewsync.data.raw import Images, Labels, Numbers, RawData, targets_in
from fewsync.data.splits import Mask
from fewsync.data.text import next_character, window_codes

Encode = Callable[[list[Any]], NDArray[Any]]
"""A function that converts one user's `x` to a compact array."""

_MAX_NAME_LENGTH = 255


class Leaf(NamedTuple):
    inputs: NDArray[Any]
    targets: NDArray[Any]
    is_test: Mask | None
    clients: Labels
    notes: list[str]


class _User(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]


def json_files(folder: Path) -> list[File]:
    return [on_disk(path) for path in sorted(folder.glob("*.json")) if not is_litter(path.name)]


def read_leaf(folder: Path, options: ReadOptions) -> RawData:
    options.allow_only(because="the data is in LEAF's layout")
    x, y, is_test, clients, miscounts = parse(folder, by_content)
    notes = ["LEAF's layout, with a client for each user.", *miscounts]
    if x.dtype.kind == "u":
        return RawData(*next_character(x, y), is_test, clients, notes, clients_are_numbered=True)
    inputs = named_images(folder, x, options) if x.dtype.kind == "U" else Numbers(x)
    return RawData(inputs, targets_in(y), is_test, clients, notes, clients_are_numbered=True)


def by_content(x: list[Any]) -> NDArray[Any]:
    """Converts image names to strings, text windows to unsigned codes, and numbers to float32."""
    if not all(isinstance(value, str) for value in x):
        return _numbers(x)
    return _names(x) if all(is_image(Path(name).name) for name in x) else window_codes(x)


def _numbers(x: list[Any]) -> NDArray[np.float32]:
    try:
        return np.array(x, np.float32)
    except (OverflowError, TypeError, ValueError):
        raise InputError("a user's x is not numbers in rows of one length") from None


def named_images(folder: Path, names: NDArray[np.str_], options: ReadOptions) -> Images:
    """Looks up each name among the images below `raw/`, so that no name can point outside it."""
    found = {file.path.name: file for file in in_folder(folder / "raw", is_image)}
    try:
        return Images([found[name] for name in names.tolist()], f"{folder} {options.max_clients}")
    except KeyError as error:
        raise InputError(f"The picture {error} is not in or below {folder / 'raw'}.") from None


def parse(folder: Path, encode: Encode) -> Leaf:
    """Returns every example in the folder, from the cache if possible.

    Only `user_data` is trusted, because `users` and `num_samples` are often wrong.
    """
    train, test = json_files(folder / "train"), json_files(folder / "test")

    def decode() -> Decoded:
        names, in_test, users = [], [], list[_User]()
        held, miscounts = 0, list[str]()
        for number, file in enumerate(with_progress(train + test, "Reading LEAF's files")):
            with reading(file.path):
                found, wrong = _users(file, encode)
                miscounts += [
                    f"{file.path.relative_to(folder).as_posix()} {each}" for each in wrong
                ]
                for name, user in found.items():
                    _check_alike(name, user, users[0] if users else user)
                    names.append(name)
                    in_test.append(number >= len(train))
                    users.append(user)
                    held += user.x.nbytes
            check_memory([held], item_bytes=1)
        if not users:
            raise InputError(f"The JSON files in {folder} hold no examples.")
        sizes = [len(user.y) for user in users]
        distinct, clients = np.unique(np.array(names), return_inverse=True)
        return {
            "inputs": np.concatenate([user.x for user in users]),
            "targets": np.concatenate([user.y for user in users]),
            "is_test": np.repeat(in_test, sizes),
            "clients": np.repeat(clients.astype(np.int32), sizes),
            "names": distinct,
            "notes": np.array(_about(miscounts), np.str_),
        }

    arrays = cached(f"leaf {encode.__name__} {folder}", train + test, decode)
    clients = Labels(tuple(arrays["names"].tolist()), arrays["clients"])
    is_test = arrays["is_test"] if test else None
    return Leaf(arrays["inputs"], arrays["targets"], is_test, clients, arrays["notes"].tolist())


def _users(file: File, encode: Encode) -> tuple[dict[str, _User], list[str]]:
    """Returns the users that have examples, and the mistakes in `users` and `num_samples`."""

    def compact(entry: dict[str, Any]) -> object:
        # Convert each user to arrays as soon as it is parsed, since Python floats take 32 bytes
        # each.
        x, y = entry.get("x"), entry.get("y")
        if not isinstance(x, list) or not isinstance(y, list):
            return entry
        if len(x) != len(y):
            raise InputError(f"a user has {len(x):,} values of x but {len(y):,} of y")
        return _User(encode(x), _labels(y)) if x else None

    try:
        content = json.loads(file.read(), object_hook=compact)
    except json.JSONDecodeError as error:
        raise InputError(f"it is truncated or not JSON ({error})") from None
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict):
        raise InputError("it has no 'user_data', so it is not in LEAF's layout")
    _check_lengths(list(users))
    for name, user in users.items():
        if not isinstance(user, _User | None):
            raise InputError(f"the user {name!r} lacks the lists x and y")
    held = {name: len(user.y) if user else 0 for name, user in users.items()}
    wrong = list(_miscounts(content.get("users"), content.get("num_samples"), held))
    return {name: user for name, user in users.items() if user}, wrong


def _miscounts(users: object, counts: object, held: dict[str, int]) -> Iterator[str]:
    names = list(map(str, users)) if isinstance(users, list) else list(held)
    yield from (f"lists {name!r}, who has no user_data" for name in names if name not in held)
    yield from (f"leaves {name!r} out of users" for name in sorted(held.keys() - names))
    if not isinstance(counts, list):
        return
    if len(counts) != len(names):
        yield f"has {len(counts):,} num_samples for {len(names):,} users"
        return
    for name, count in zip(names, counts, strict=True):
        if held.get(name, count) != count:
            yield f"counts {count} examples for {name!r}, who has {held[name]}"


def _about(miscounts: list[str]) -> list[str]:
    if not miscounts:
        return []
    more = f" (and {len(miscounts) - 1:,} more)" if len(miscounts) > 1 else ""
    return [f"users or num_samples disagree with user_data, which is used: {miscounts[0]}{more}."]


def _labels(y: list[Any]) -> NDArray[Any]:
    if all(isinstance(value, str) for value in y):
        return _names(y)
    try:
        return np.array(y, np.float64)
    except (OverflowError, TypeError, ValueError):
        raise InputError("a user's y is neither all numbers nor all text") from None


def _names(values: list[str]) -> NDArray[np.str_]:
    _check_lengths(values)
    return np.array(values)


def _check_lengths(values: list[str]) -> None:
    # A NumPy array pads every string to the length of the longest.
    if max(map(len, values), default=0) > _MAX_NAME_LENGTH:
        raise InputError(f"a name or label is past the limit of {_MAX_NAME_LENGTH} characters")


def _check_alike(name: str, user: _User, first: _User) -> None:
    for key, mine, other in zip(_User._fields, user, first, strict=True):
        if (mine.dtype.kind, mine.shape[1:]) != (other.dtype.kind, other.shape[1:]):
            raise InputError(f"the user {name!r} has {key} of another kind or size than the rest")
