"""Finds one data set's files under a path that may hold other data sets too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fewsync.core.errors import InputError
from fewsync.data.files import ARCHIVE_SUFFIXES, MAX_DEPTH, File, in_archive, in_folder


@dataclass(frozen=True)
class FileSet:
    """How to recognise a data set on disk."""

    name: str
    versions: Sequence[Sequence[str]]
    """The file names of each published version, the preferred one first."""
    named_for: Callable[[str], str | None]
    """Maps a folder's or archive's lower-case name to the data set that it suggests, if any."""

    def has(self, file_name: str) -> bool:
        return any(_plain(file_name) in version for version in self.versions)


@dataclass(frozen=True)
class _Copy:
    """The files that one folder has and lacks, for the version of which it has the most files."""

    folder: Path
    named_for: str | None
    files: list[File]
    missing: list[str]


def locate(root: Path, wanted: FileSet) -> list[File]:
    """Returns the files of one version, in the order of its names, from a folder or an archive."""
    copies = _search(root, wanted)
    named = [copy for copy in copies if copy.named_for == wanted.name]
    candidates = named or [copy for copy in copies if copy.named_for is None]
    if not candidates:
        others = "".join(f" {copy.folder} is named for {copy.named_for}." for copy in copies)
        expected = "; or ".join(", ".join(version) for version in wanted.versions)
        raise InputError(
            f"No {wanted.name} in {root} or up to {MAX_DEPTH} folders below it.{others} "
            f"Expected the files {expected}."
        )
    whole = [copy for copy in candidates if not copy.missing]
    if not whole:
        nearest = max(candidates, key=lambda copy: len(copy.files))
        raise InputError(f"{nearest.folder} lacks {', '.join(nearest.missing)} of {wanted.name}.")
    if len(whole) > 1 and not named:
        folders = ", ".join(str(copy.folder) for copy in whole)
        raise InputError(f"Any of these could be {wanted.name}: {folders}. Give the one you mean.")
    return whole[0].files


def _search(root: Path, wanted: FileSet) -> list[_Copy]:
    if not root.is_dir():
        return _by_folder(in_archive(root, wanted.has), root, wanted)

    def is_relevant(name: str) -> bool:
        return wanted.has(name) or is_own_archive(name)

    def is_own_archive(name: str) -> bool:
        return name.endswith(ARCHIVE_SUFFIXES) and wanted.named_for(name.lower()) == wanted.name

    found = list(in_folder(root, is_relevant))
    copies = _by_folder((file for file in found if wanted.has(file.path.name)), root, wanted)
    for archive in (file.path for file in found if is_own_archive(file.path.name)):
        if any(copy.named_for == wanted.name and not copy.missing for copy in copies):
            break
        copies += _by_folder(in_archive(archive, wanted.has), root, wanted)
    return copies


def _by_folder(files: Iterable[File], root: Path, wanted: FileSet) -> list[_Copy]:
    folders: defaultdict[Path, dict[str, File]] = defaultdict(dict)
    for file in files:
        folders[file.path.parent].setdefault(_plain(file.path.name), file)
    copies = []
    for folder, held in folders.items():
        version = max(wanted.versions, key=lambda names: sum(name in held for name in names))
        # Only names below the root count: the user has vouched for the root itself.
        titles = (wanted.named_for(part.lower()) for part in folder.relative_to(root).parts[::-1])
        copies.append(
            _Copy(
                folder,
                named_for=next(filter(None, titles), None),
                files=[held[name] for name in version if name in held],
                missing=[name for name in version if name not in held],
            )
        )
    return copies


def _plain(file_name: str) -> str:
    """Returns one spelling for `train-images-idx3-ubyte.gz` and `train-images.idx3-ubyte`."""
    return file_name.replace(".idx", "-idx").replace("ubyte.gz", "ubyte")
