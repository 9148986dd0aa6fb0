"""Finds and names the files in a folder that has one file for each client."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from fewsync.core.errors import InputError
from fewsync.data.files import is_litter, plain_suffix, reading, subfolders
from fewsync.data.formats.folders import TEST, TRAIN, VALIDATION, is_named
from fewsync.data.raw import Labels

Sites = dict[str, Path]
"""Each client's name and file, in the order of the names."""

_OFFICE_LOCK = "~$"


def files_by_client(folder: Path, suffixes: Collection[str]) -> list[tuple[str, Path]]:
    """Returns each client's name and file, or an empty list if there are fewer than two files.

    Clients are named after the files directly in `folder`. If there are no such files, the files in
    the subfolders are used, and each client is named after its subfolder.
    """

    def files_in(parent: Path) -> list[Path]:
        with reading(parent):
            return [
                path
                for path in parent.iterdir()
                if plain_suffix(path) in suffixes
                and not (is_litter(path.name) or path.name.startswith(_OFFICE_LOCK))
                and not path.is_dir()
            ]

    named = [(_stem(path), path) for path in files_in(folder)]
    named = named or [(own.name, path) for own in subfolders(folder) for path in files_in(own)]
    return sorted(named) if len(named) > 1 else []


def _stem(path: Path) -> str:
    return path.stem if path.suffix.lower() == plain_suffix(path) else Path(path.stem).stem


def as_sites(folder: Path, files: Sequence[tuple[str, Path]]) -> Sites:
    """Returns the files by client, or raises an error if they are clearly not one per client."""
    shown = [path.relative_to(folder).as_posix() for _, path in files]
    training = [name for name in shown if is_named(name, TRAIN)]
    testing = [name for name in shown if is_named(name, TEST, VALIDATION)]
    if training and testing:
        raise InputError(
            f"{training[0]} and {testing[0]} in {folder} look like a training and a test set, not "
            "like two clients. Give one file, or a folder with one file per client: test rows are "
            "held out from each."
        )
    seen: dict[str, str] = {}
    for (client, _), name in zip(files, shown, strict=True):
        if (other := seen.setdefault(client.casefold(), name)) != name:
            raise InputError(
                f"{other} and {name} in {folder} would both be the client {client!r}. "
                "Keep one file per client."
            )
    return dict(files)


def clients_of(sites: Sites, sizes: Sequence[int]) -> Labels:
    """Returns each row's client, given that the files' rows are concatenated and have `sizes`."""
    return Labels(tuple(sites), np.repeat(np.arange(len(sites)), sizes))
