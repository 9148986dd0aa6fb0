"""Imports the user's code, even if files in different folders have the same names."""

import importlib
import importlib.util
import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from fewsync.core.errors import InputError

_set_aside: dict[Path, dict[str, ModuleType]] = {}
"""For each folder imported from, the modules whose names another folder has taken over."""
_sources: dict[Path, bytes] = {}
"""The contents of each of the user's files at the time when it was imported."""


def module_of(reference: str) -> ModuleType:
    """Imports the module of ``package.module:name`` or ``path/file.py:name``.

    The first form is also looked for in the current folder.
    """
    place = reference.rpartition(":")[0]
    _forget_edited()
    known = dict(sys.modules)
    try:
        if place.endswith(".py"):
            return _import_file(Path(place).expanduser().resolve())
        _enter(Path.cwd())
        return importlib.import_module(place)
    except Exception as error:
        raise InputError(f"Cannot import {reference}: {type(error).__name__}: {error}") from error
    finally:
        for name, module in list(sys.modules.items()):
            if module is not known.get(name) and (file := _users_file(name)):
                _sources.setdefault(file, _contents(file))


def _users_file(name: str) -> Path | None:
    """Returns a module's file if it was imported from one of the user's folders, or else None."""
    top = sys.modules.get(name.partition(".")[0])
    file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
    return Path(file) if file and top and _home(top) in _set_aside else None


def _contents(file: Path) -> bytes:
    with suppress(OSError):
        return file.read_bytes()
    return b""


def _forget_edited() -> None:
    """Unloads the user's modules if any has been edited, so that the next import reads the edit."""
    edited = [file for file, source in _sources.items() if _contents(file) != source]
    if not edited:
        return
    for file in edited:  # Python's own check misses an edit of the same size in the same second.
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()
    for modules in (sys.modules, *_set_aside.values()):
        for name, module in list(modules.items()):
            if Path(getattr(module, "__dict__", {}).get("__file__") or "") in _sources:
                del modules[name]
    _sources.clear()
    importlib.invalidate_caches()


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Maps each path to its file name, plus enough of its folder to tell equal names apart."""
    namesakes: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        file = Path(path).expanduser()
        namesakes[file.name][path] = file.parent.resolve() / file.name
    names: dict[str, str] = {}
    for files in namesakes.values():
        root = os.path.commonpath([file.parent for file in files.values()])
        names |= {path: file.relative_to(root).as_posix() for path, file in files.items()}
    return names


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise FileNotFoundError(f"there is no {file}.")
    _enter(file.parent)
    if _is_found_by_name(file):
        return importlib.import_module(file.stem)
    name = f"_user_{zlib.crc32(os.fsencode(file)):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        # Dataclasses look their module up while it runs.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _is_found_by_name(file: Path) -> bool:
    """Returns whether importing the file's name finds this file.

    It does not for `rule.v2.py`, or for `random.py`, whose name is taken.
    """
    if "." in file.stem or file.stem == "__main__":
        return False
    spec = importlib.util.find_spec(file.stem)
    return spec is not None and Path(spec.origin or "").resolve() == file


def _enter(folder: Path) -> None:
    """Makes imports find the modules in `folder` before those in the user's other folders."""
    if folder in _set_aside and sys.path[:1] == [str(folder)]:
        return
    ours = _set_aside.setdefault(folder, {})
    for name in {entry.stem for entry in folder.iterdir()} & sys.modules.keys():
        home = _home(sys.modules[name])
        if home in _set_aside and home != folder:
            for part in [part for part in sys.modules if part.partition(".")[0] == name]:
                _set_aside[home][part] = sys.modules.pop(part)
    sys.modules.update(ours)
    ours.clear()
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _home(module: ModuleType) -> Path | None:
    """Returns the folder that contains a top-level module or package."""
    place = next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None))
    return Path(place).parent if place else None
