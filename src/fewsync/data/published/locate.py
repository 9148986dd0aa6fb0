"""Finding one data set's files under a path that may hold others too."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fewsync.core.errors import InputError
from fewsync.data.files import ARCHIVE_SUFFIXES, MAX_DEPTH, File, in_archive, in_folder


@dataclass(frozen=True)
class Layout:
    """How to recognise a data set on disk."""

    name: str
    versions: Sequence[Sequence[str]]
    """The file names of each published version, the preferred one first."""
    named_for: Callable[[str], str | None]
    """The data set, if any, that a folder or an archive with this lower-case name is named for."""

    def wants(self, file_name: str) -> bool:
        return any(_plain(file_name) in version for version in self.versions)


@dataclass(frozen=True)
class _Copy:
    """What one folder holds of the version that it comes nearest to."""

    folder: Path
    named_for: str | None
    files: list[File]
    missing: list[str]


def locate(root: Path, layout: Layout) -> list[File]:
    """The files of one version, in the layout's order, from a folder or an archive."""
    copies = _search(root, layout)
    named = [copy for copy in copies if copy.named_for == layout.name]
    candidates = named or [copy for copy in copies if copy.named_for is None]
    if not candidates:
        others = "".join(f" {copy.folder} is named for {copy.named_for}." for copy in copies)
        expected = "; or ".join(", ".join(version) for version in layout.versions)
        raise InputError(
            f"No {layout.name} in {root} or up to {MAX_DEPTH} folders below it.{others} "
            f"Expected the files {expected}."
        )
    whole = [copy for copy in candidates if not copy.missing]
    if not whole:
        nearest = max(candidates, key=lambda copy: len(copy.files))
        raise InputError(f"{nearest.folder} lacks {', '.join(nearest.missing)} of {layout.name}.")
    if len(whole) > 1 and not named:
        folders = ", ".join(str(copy.folder) for copy in whole)
        raise InputError(f"Any of these could be {layout.name}: {folders}. Give the one you mean.")
    return whole[0].files


def _search(root: Path, layout: Layout) -> list[_Copy]:
    if not root.is_dir():
        return _by_folder(in_archive(root, layout.wants), root, layout)

    def wanted(name: str) -> bool:
        return layout.wants(name) or is_own_archive(name)

    def is_own_archive(name: str) -> bool:
        return name.endswith(ARCHIVE_SUFFIXES) and layout.named_for(name.lower()) == layout.name

    found = list(in_folder(root, wanted))
    copies = _by_folder((file for file in found if layout.wants(file.path.name)), root, layout)
    for archive in (file.path for file in found if is_own_archive(file.path.name)):
        if any(copy.named_for == layout.name and not copy.missing for copy in copies):
            break
        copies += _by_folder(in_archive(archive, layout.wants), root, layout)
    return copies


def _by_folder(files: Iterable[File], root: Path, layout: Layout) -> list[_Copy]:
    folders: defaultdict[Path, dict[str, File]] = defaultdict(dict)
    for file in files:
        folders[file.path.parent].setdefault(_plain(file.path.name), file)
    copies = []
    for folder, held in folders.items():
        version = max(layout.versions, key=lambda names: sum(name in held for name in names))
        # Only names below the root count: the user has vouched for the root itself.
        titles = (layout.named_for(part.lower()) for part in folder.relative_to(root).parts[::-1])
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
    """One spelling for `train-images-idx3-ubyte.gz` and `train-images.idx3-ubyte`."""
    return file_name.replace(".idx", "-idx").replace("ubyte.gz", "ubyte")
