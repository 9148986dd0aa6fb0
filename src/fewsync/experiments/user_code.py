"""Finds models and algorithms by name: built-in ones, or the user's own as ``module:object``.

The user's code is imported correctly even if files in different folders have the same names.
"""

import importlib
import importlib.util
import inspect
import logging
import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from fewsync import models
from fewsync.algorithms.catalogue import algorithm, configured
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import FewsyncError, InputError, unknown_name
from fewsync.experiments.baselines import BASELINES
from fewsync.experiments.variants import with_settings

_set_aside: dict[Path, dict[str, ModuleType]] = {}
"""For each folder imported from, the modules whose names another folder has taken over."""
_sources: dict[Path, bytes] = {}
"""The contents of each of the user's files at the time when it was imported."""


def is_code(name: str) -> bool:
    """Returns whether `name` refers to the user's own code. A built-in name has no colon."""
    return ":" in name


def not_trusted(folder: Path, model: str, aside: str = "") -> InputError:
    """Returns the error for a run whose model needs code that only its folder names."""
    return InputError(
        f"The model of {folder} is made by the code {model!r}, and fewsync runs no code that a "
        f"folder names. If you trust that code, pass it yourself with --model{aside}."
    )


def imported(reference: str) -> Any:
    """Imports and returns the object that ``module:object`` names."""
    module = module_of(reference)
    place, _, name = reference.rpartition(":")
    if not hasattr(module, name):
        public = (known for known in vars(module) if not known.startswith("_"))
        raise unknown_name(f"name in {Path(place).name.removesuffix('.py')}:", name, public)
    return getattr(module, name)


def find_algorithm(name: str, settings: Mapping[str, Any]) -> Algorithm:
    """Returns the algorithm that `name` refers to, with `settings` as its hyperparameters."""
    if name in BASELINES:
        return configured(BASELINES[name], dict(settings))
    if not is_code(name):
        return algorithm(name, **settings)
    found = imported(name)
    try:
        if isinstance(found, Algorithm):
            return with_settings(found, settings)
        if isinstance(found, type) and issubclass(found, Algorithm):
            return configured(found, dict(settings))
    except TypeError as error:
        raise InputError(f"Cannot make {name}: {error}") from error
    raise InputError(f"{name} must be a fewsync.Algorithm, or a subclass of it.")


def find_model(name: str, input_shape: Sequence[int], outputs: int) -> nn.Module:
    """Builds the model that `name` refers to.

    A user's function takes either no arguments, or the shape of one input and the number of
    outputs.
    """
    if not is_code(name):
        return models.build(name, input_shape, outputs)
    make = imported(name)
    try:
        parameters = inspect.signature(make).parameters.values()
        needs_sizes = any(
            p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters
        )
        model = make(tuple(input_shape), outputs) if needs_sizes else make()
    except FewsyncError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} failed: {error}. It should take no arguments, or (input_shape, outputs)."
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def check_name_clashes(
    reference: str, reserved: Collection[str], layers: Iterable[Mapping[str, Any]]
) -> None:
    """Warns if one of an algorithm's settings has a name that the command has `reserved`.

    In flags and files, such a name means the command's setting. Giving it under `hyperparameters`
    raises `InputError`.
    """
    remedy = "Rename the algorithm's, or set it in your code"
    algorithm = find_algorithm(reference, {})
    tables = [table for layer in layers if isinstance(table := layer.get("hyperparameters"), dict)]
    for name in (field.name for field in fields(algorithm) if field.name in reserved):
        clash = f"{type(algorithm).__name__} has a setting called {name}, and so has the command"
        if any(name in table for table in tables):
            raise InputError(f"{clash}, so it cannot be given as a hyperparameter. {remedy}.")
        logging.getLogger("fewsync").warning(
            f"{clash}. Flags and files set the command's, and the algorithm's stays at "
            f"{getattr(algorithm, name)!r}. {remedy}, to change it."
        )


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


def home_of(reference: str) -> Path | None:
    """Returns the user's folder that the code of `reference` is in, or None if it is installed."""
    module = module_of(reference)
    home = _home(sys.modules[module.__name__.partition(".")[0]])
    return home if home in _set_aside else None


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
