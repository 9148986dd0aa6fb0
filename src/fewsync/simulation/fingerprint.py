"""Fingerprints of the user's code and objects, which detect edits before a run resumes.

A fingerprint is a hash of an object's values, its class's code, and whatever that code can reach:
helper functions in any module, constants and closures. The user's code is hashed by its bytecode,
so comments and docstrings do not matter. An installed library's code is hashed by its name.

Run folders store these hashes. A change to what is hashed, or to its order, therefore makes stored
runs look edited, and needs a new format with an upgrade in `migration`.
"""

import hashlib
import importlib.util
import random
import re
import zlib
from argparse import Namespace
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, cached_property, partial
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.adapters.bytecode import APPEND, Import, Lookups, summary_of
from fewsync.adapters.objects import (
    COLLECTIONS,
    HOOKS,
    SITE_PACKAGES,
    WRAPPERS,
    children,
    is_library,
    is_users,
    package_of,
)
from fewsync.core.errors import InputError
from fewsync.core.storage import checksum

Fingerprints: TypeAlias = dict[str, list[int]]
"""For each name, the fingerprint from when the run began and from when it last stopped.

The two differ if the run itself changes what the code reads, such as an aggregator's momentum.
"""

CALLBACKS = "a callback"
"""The prefix of the names of callbacks' fingerprints.

A callback is checked only if it changes the model, since most callbacks only observe.
"""

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype})
_DATA = frozenset({Tensor, nn.Parameter, np.ndarray, list, tuple, dict})
_READS_EVERYTHING = {"vars", "__dict__", "asdict", "astuple", "globals"}
_CALLED_BY_TORCH = {"right_inverse"}
"""Methods that torch looks for, though no base class of its own declares them."""
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def fingerprints(
    things: Mapping[str, Any], model: nn.Module | None = None, *, draws: bool = True
) -> dict[str, int]:
    """Returns a hash of each of `things`, which is the same in any process until it is edited.

    Args:
        things: The functions, classes or objects to hash, by name.
        model: The model that trains. Its tensors' values are left out, since a checkpoint replaces
            them, and a program need not seed them.
        draws: Whether to include the states of random generators.
    """
    hasher = _Hasher(model, draws)
    while True:
        # Which attributes are hashed depends on the names that the code reads, and hashing them can
        # reveal more code. Repeat until no new name appears.
        known = len(hasher.read)
        found = {name: hasher.digest(thing) for name, thing in things.items()}
        if len(hasher.read) == known:
            return found


def fingerprint(thing: Any, *, draws: bool = True) -> int:
    return fingerprints({"": thing}, draws=draws)[""]


def with_latest(stored: Fingerprints, now: Mapping[str, int]) -> Fingerprints:
    """Returns the fingerprints to save when a run stops.

    Each name in `stored` keeps its fingerprint from when the run began. Its fingerprint in `now`
    follows that one if they differ, and replaces the one from any earlier stop.
    """
    return {
        name: list(dict.fromkeys([values[0], now[name]])) if name in now else values
        for name, values in stored.items()
    }


def check_unchanged(stored: Fingerprints, now: Mapping[str, int], place: object) -> None:
    """Refuses to resume the work in `place` if a fingerprint in `now` differs from those stored."""
    for name, value in now.items():
        if value not in stored.get(name, [value]):
            raise InputError(
                f"Cannot resume {place}: {name} changed since the run began, in its code or in a "
                "value that it holds or reads. Undo the change, or use another folder. Whatever is "
                "random must be seeded, and the version of Python must stay the same."
            )


def code_that_changes(callbacks: Iterable[Any]) -> list[int]:
    """Returns a fingerprint of the code of each callback that looks as if it changes something.

    Such code assigns to an attribute of another object, or calls a method that works in place.
    """
    found = []
    for callback in callbacks:
        function = callback.func if isinstance(callback, partial) else callback
        function = function if hasattr(function, "__code__") else type(function).__call__
        function = getattr(function, "__func__", function)
        if isinstance(function, FunctionType) and _is_editable(package_of(function)):
            code = function.__code__
            found += [fingerprint(code)] if summary_of(code).modifies else []
    return found


class _Hasher:
    """Hashes an object together with everything that it can reach."""

    def __init__(self, model: nn.Module | None, draws: bool) -> None:
        self.read = set(_CALLED_BY_TORCH)
        """The names of the attributes that the code seen so far may read."""
        own = () if model is None else (*model.modules(), *model.parameters(), *model.buffers())
        self._of_model, self._draws = set(map(id, own)), draws
        self._data: dict[int, tuple[Any, int]] = {}
        """The cached digests of objects that hold no code."""

    def digest(self, root: Any) -> int:
        """Returns the hash of `root`.

        It visits each object once, and does not use recursion, since objects may nest to any depth.
        """
        seen: dict[int, tuple[Any, Any]] = {}

        def hashed(thing: Any) -> Generator[Any, Any, int]:
            seen[id(thing)] = thing, "a cycle"  # Holding the object keeps its id from being reused.
            tokens, is_data = [], type(thing) in _DATA
            for part in self._parts(thing):
                if type(part) in _PLAIN:
                    tokens.append(part)
                    continue
                known = self._data.get(id(part)) or seen.get(id(part))
                tokens.append([known[1] if known else (yield part)])
                is_data = is_data and id(part) in self._data
            digest = int.from_bytes(hashlib.blake2b(ascii(tokens).encode(), digest_size=6).digest())
            (self._data if is_data else seen)[id(thing)] = thing, digest
            return digest

        stack, answer = [hashed([root])], None
        while stack:
            try:
                stack.append(hashed(stack[-1].send(answer)))
                answer = None
            except StopIteration as end:
                answer = end.value
                stack.pop()
        return int(answer or 0)

    def _parts(self, thing: Any) -> Iterable[Any]:
        """Returns the values whose hashes make up the hash of `thing`."""
        if (contents := self._contents(thing)) is not None:
            return contents
        items, attributes, variables = children(thing, _is_editable)
        if isinstance(thing, MethodType):
            self.read.add(thing.__name__)
        match thing:
            case Tensor():
                return *self._of_tensor(thing), *items
            case nn.Module():
                return self._of_module(thing, attributes)
            case set() | frozenset():
                return sorted(map(self.digest, items))
            case _ if isinstance(thing, (Mapping, *COLLECTIONS)):
                return (*items, type(thing)) if _is_editable(package_of(type(thing))) else items
            case _ if isinstance(thing, WRAPPERS):
                return items
            case type() if _is_editable(package_of(thing)):
                return thing.__name__, items, self._of_class(thing, attributes)
            case type():
                return thing.__qualname__, items
            case FunctionType() if _is_editable(package_of(thing)):
                used = self._used_by(thing, variables)
                return thing.__code__, *items, self._those_read(attributes), *used
            case FunctionType():
                return thing.__code__.co_qualname, attributes.get("__wrapped__") or variables
            case ModuleType() if _is_editable(package_of(thing)):
                return (self._those_read(attributes),)
            case ModuleType():
                return (thing.__name__,)
        return self._of_object(thing, attributes)

    def _contents(self, thing: Any) -> Iterable[Any] | None:
        """Returns the values to hash for an object whose data is not in its items or attributes.

        Examples are an array, a path and a random generator. Returns None for any other object.
        """
        match thing:
            case np.ndarray() if thing.dtype != object:
                return str(thing.dtype), *thing.shape, zlib.crc32(thing.tobytes())
            case np.ndarray() | np.generic():
                return (thing.tolist(),)
            case Enum() | PurePath() | slice() | re.Pattern() | Number() | str():
                return (repr(thing),)
            case CodeType():
                return summary_of(thing).instructions
            case np.random.Generator() if self._draws:
                return (thing.bit_generator.state,)
            case np.random.RandomState() | torch.Generator() if self._draws:
                return (thing.get_state(),)
            case random.Random() if self._draws:
                return (thing.getstate(),)
        if package_of(type(thing)) == "pandas" and hasattr(thing, "to_numpy"):
            return thing.to_numpy(), [axis.to_numpy() for axis in getattr(thing, "axes", ())]
        return None

    def _of_tensor(self, tensor: Tensor) -> Iterable[Any]:
        if nn.parameter.is_lazy(tensor):
            return ()
        follows_weights = id(tensor) in self._of_model or tensor.grad_fn is not None
        values = None if follows_weights else checksum([tensor])
        return tensor.dtype, *tensor.shape, tensor.requires_grad, values

    def _of_module(self, module: nn.Module, attributes: Mapping[str, Any]) -> Iterable[Any]:
        parameters = dict(module.named_parameters(recurse=False))
        # Pruning and the older weight norms cache a tensor such as `weight`, which they compute
        # from parameters such as `weight_orig`.
        derived = {name.rpartition("_")[0] for name in parameters}
        values = {
            name: value
            for name, value in self._visible(module, attributes).items()
            if name not in _OF_EVERY_MODULE and not (name in derived and isinstance(value, Tensor))
        }
        mode = None if id(module) in self._of_model else module.training
        hooks = [list(getattr(module, name).values()) for name in HOOKS]
        tensors = parameters, dict(module.named_buffers(recurse=False))
        return type(module), values, mode, hooks, tensors, dict(module._modules), _script(module)

    def _of_object(self, thing: Any, attributes: Mapping[str, Any]) -> Iterable[Any]:
        cls = type(thing)
        is_foreign = not _is_editable(package_of(cls))
        if is_foreign and any(callable(getattr(cls, name, None)) for name in ("close", "log")):
            return (cls,)  # A file, a logger or a progress bar is where output goes.
        values = self._visible(thing, attributes)
        is_plain = all(_is_editable(package_of(base)) for base in cls.__mro__[:-1])
        if is_plain or isinstance(thing, Namespace | SimpleNamespace):
            values = self._those_read(values)
        elif is_foreign and is_dataclass(thing):
            # Skip defaults, so that a field which a later release adds changes nothing.
            for field in fields(thing):
                value = values.get(field.name, ...)
                if type(value) in _PLAIN and value == field.default:
                    del values[field.name]
        name = getattr(thing, "__name__", None) if is_foreign and callable(thing) else None
        return cls, name, values, _script(thing)

    def _visible(self, thing: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Returns an object's attributes, without caches or private ones that no code reads."""
        return {
            name: value
            for name, value in sorted(attributes.items())
            if (not name.startswith("_") or name in self.read or name == "__wrapped__")
            and not isinstance(getattr(type(thing), name, None), cached_property)
        }

    def _those_read(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the entries of `values` whose names the user's code may read.

        Unread entries of a module, or of settings such as `args`, cannot change a run.
        """
        return {
            name: value
            for name, value in sorted(values.items())
            if not name.startswith("__") and self._is_read(name, value)
        }

    def _is_read(self, name: str, value: Any) -> bool:
        is_looked_up = "getattr" in self.read and isinstance(value, FunctionType)
        return name in self.read or is_looked_up or not self.read.isdisjoint(_READS_EVERYTHING)

    def _of_class(self, cls: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the attributes of a class that the user's code, Python or a library may use."""
        libraries = [base for base in cls.__mro__ if not _is_editable(package_of(base))]

        def counts(name: str, value: Any) -> bool:
            if name.startswith("__"):
                is_written = isinstance(value, FunctionType) and not (
                    is_dataclass(cls) and value.__code__.co_filename == "<string>"
                )
                return is_written and name not in ("__repr__", "__str__", "__annotate_func__")
            is_inherited = any(name in vars(base) for base in libraries)
            return is_inherited or self._is_read(name, value)

        return {name: value for name, value in sorted(attributes.items()) if counts(name, value)}

    def _used_by(self, function: FunctionType, variables: Mapping[str, Any]) -> Iterable[Any]:
        """Yields the values that a function takes from outside, and notes the names it reads."""
        summary, scope = summary_of(function.__code__), function.__globals__
        self.read.update(summary.reads)
        for reference in summary.references:
            if isinstance(reference, Import):
                yield _imported(reference, scope.get("__package__"))
                continue
            if reference.name in ("getattr", *_READS_EVERYTHING):
                self.read.add(reference.name)
            if reference.name == "globals":
                yield self._those_read(scope)
            yield _looked_up(variables.get(reference.name), reference.lookups)


def _looked_up(value: Any, lookups: Lookups) -> Any:
    """Returns the one entry that an expression such as ``utils.scale`` or ``config["lr"]`` reads.

    The other entries may then change without changing the fingerprint. A list that is only appended
    to, such as a log, is not read at all.
    """
    for kind, key in lookups:
        if (kind, key) == APPEND and isinstance(value, list):
            return None
        if kind == "[]" and isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, ModuleType) and key in children(value, _is_editable).attributes:
            value = vars(value)[key]
        else:
            break
    return value


def _script(thing: Any) -> str | None:
    """Returns the code that torch generated, without TorchScript's numbering of classes."""
    if isinstance(thing, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.fx.GraphModule):
        return re.sub(r"___torch_mangle_\d+\.", "", getattr(thing, "code", ""))
    return None


def _imported(statement: Import, package: str | None) -> ModuleType | None:
    """Returns the module that an import inside a function loads, if it is the user's own code."""
    name, fromlist, level = statement
    with suppress(ImportError, ValueError):  # The function may never reach that line.
        top = name.partition(".")[0]
        # A library is recognised by its place, since importing it could take long.
        spec = None if level else importlib.util.find_spec(top)
        places = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
        is_own = any(not is_library(top, place) for place in places)
        if level or is_own or top in _installed_from_source():
            return __import__(name, {"__package__": package}, None, fromlist, level)
    return None


def _is_editable(package: str) -> bool:
    """Returns whether the user may have edited a package's code since the run began."""
    return is_users(package) or package in _installed_from_source()


@cache
def _installed_from_source() -> set[str]:
    """Returns the packages installed from a folder or a repository, which may be the user's own."""
    found = set()
    for folder in SITE_PACKAGES:
        for origin in Path(folder).glob("*.dist-info/direct_url.json"):
            # conda's packages record the folder that they were built in.
            with suppress(OSError):
                is_source = "archive_info" not in origin.read_text(encoding="utf-8")
                if is_source and "conda" not in origin.with_name("INSTALLER").read_text():
                    lines = origin.with_name("RECORD").read_text(encoding="utf-8").splitlines()
                    found |= {re.split("[/,.]", line)[0] for line in lines}
    return found - {"torch", "numpy", "fewsync"}
