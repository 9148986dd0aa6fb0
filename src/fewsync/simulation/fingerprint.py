"""Fingerprints of the user's code and objects, which detect edits before a run resumes.

A fingerprint is a hash of an object's values, its class's code, and whatever that code can reach:
helper functions in any module, constants and closures. The user's code is hashed by its bytecode,
so comments and docstrings do not matter. An installed library's code is hashed by its name.
"""

import dis
import hashlib
import importlib.util
import random
import re
import site
import sys
import sysconfig
import zlib
from argparse import Namespace
from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, cached_property, partial, partialmethod
from itertools import pairwise
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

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
_READS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_READS_EVERYTHING = {"vars", "__dict__", "asdict", "astuple", "globals"}
_CALLED_BY_TORCH = {"right_inverse"}
"""Methods that torch looks for, though no base class of its own declares them."""
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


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
    walk = _Walk(model, draws)
    while True:
        # Which attributes are hashed depends on the names that the code reads, and hashing them can
        # reveal more code. Repeat until no new name appears.
        known = len(walk.read)
        found = {name: walk.digest(thing) for name, thing in things.items()}
        if len(walk.read) == known:
            return found


def fingerprint(thing: Any, *, draws: bool = True) -> int:
    return fingerprints({"": thing}, draws=draws)[""]


def with_latest(stored: Fingerprints, now: Mapping[str, int]) -> Fingerprints:
    """Returns `stored`, keeping each first fingerprint and taking the latest one from `now`."""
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
        code = getattr(function, "__code__", None)
        if code is not None and _is_users_file(code.co_filename):
            pairs = (pair for inner in _nested(code) for pair in pairwise(_instructions(inner)))
            if any(_changes(before, step) for before, step in pairs):
                found.append(fingerprint(code))
    return found


def _changes(before: dis.Instruction, step: dis.Instruction) -> bool:
    if step.opname == "STORE_ATTR":
        return "self" not in before.argrepr
    is_named = step.opname in _READS or step.opname == "LOAD_GLOBAL"
    return is_named and bool(re.fullmatch(r"setattr|[a-z]\w*[a-z]_", step.argval))


class _Walk:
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
        match thing:
            case Tensor():
                return self._of_tensor(thing)
            case np.ndarray() if thing.dtype != object:
                return str(thing.dtype), *thing.shape, zlib.crc32(thing.tobytes())
            case np.ndarray() | np.generic():
                return (thing.tolist(),)
            case Enum() | PurePath() | slice() | re.Pattern() | int() | float() | str():
                return (repr(thing),)
            case set() | frozenset():
                return sorted(map(self.digest, thing))
            case nn.Module():
                return self._of_module(thing)
            case Mapping():
                return [part for item in thing.items() for part in item] + self._own_class(thing)
            case list() | tuple() | deque():
                return [*thing, *self._own_class(thing)]
            case CodeType():
                return self._of_code(thing)
            case FunctionType():
                return self._of_function(thing)
            case type():
                return self._of_class(thing)
            case ModuleType():
                is_users = _is_users_module(thing.__name__)
                return (self._those_read(vars(thing)) if is_users else thing.__name__,)
            case partial() | partialmethod():
                return thing.func, thing.args, thing.keywords
            case MethodType():
                self.read.add(thing.__name__)
                return thing.__func__, thing.__self__
            case staticmethod() | classmethod():
                return (thing.__func__,)
            case property():
                return thing.fget, thing.fset
            case cached_property():
                return (thing.func,)
            case np.random.Generator() if self._draws:
                return (thing.bit_generator.state,)
            case np.random.RandomState() | torch.Generator() if self._draws:
                return (thing.get_state(),)
            case random.Random() if self._draws:
                return (thing.getstate(),)
        return self._of_object(thing)

    def _own_class(self, thing: Any) -> list[Any]:
        return [type(thing)] if _is_users_module(type(thing).__module__) else []

    def _of_tensor(self, tensor: Tensor) -> Iterable[Any]:
        if nn.parameter.is_lazy(tensor):
            return ()
        follows_weights = id(tensor) in self._of_model or tensor.grad_fn is not None
        values = None if follows_weights else checksum([tensor])
        hooks = (tensor._backward_hooks or {}).values()
        return tensor.dtype, *tensor.shape, tensor.requires_grad, values, *hooks

    def _of_module(self, module: nn.Module) -> Iterable[Any]:
        parameters = dict(module.named_parameters(recurse=False))
        # Pruning and the older weight norms cache a tensor such as `weight`, which they compute
        # from parameters such as `weight_orig`.
        derived = {name.rpartition("_")[0] for name in parameters}
        values = {
            name: value
            for name, value in self._attributes(module).items()
            if name not in _OF_EVERY_MODULE and not (name in derived and isinstance(value, Tensor))
        }
        # Leave out the hooks' keys, which depend on how many hooks the process has made.
        hooks = [list(getattr(module, name).values()) for name in _HOOKS]
        mode = None if id(module) in self._of_model else module.training
        tensors = parameters, dict(module.named_buffers(recurse=False))
        return type(module), values, mode, hooks, tensors, dict(module._modules), _script(module)

    def _of_object(self, thing: Any) -> Iterable[Any]:
        cls = type(thing)
        if cls.__module__.partition(".")[0] == "pandas" and hasattr(thing, "to_numpy"):
            return thing.to_numpy(), [axis.to_numpy() for axis in getattr(thing, "axes", ())]
        is_library = not _is_users_module(cls.__module__)
        if is_library and any(callable(getattr(cls, name, None)) for name in ("close", "log")):
            return (cls,)  # A file, a logger or a progress bar is where output goes.
        values = self._attributes(thing)
        is_plain = all(_is_users_module(base.__module__) for base in cls.__mro__[:-1])
        if is_plain or isinstance(thing, Namespace | SimpleNamespace):
            values = self._those_read(values)
        elif is_library and is_dataclass(thing):
            # Skip defaults, so that a field which a later release adds changes nothing.
            for field in fields(thing):
                value = values.get(field.name)
                if type(value) in _PLAIN and value == field.default:
                    del values[field.name]
        name = getattr(thing, "__name__", None) if is_library and callable(thing) else None
        return cls, name, values, _script(thing)

    def _attributes(self, thing: Any) -> dict[str, Any]:
        """Returns an object's attributes, without caches or private ones that no code reads."""
        cls = type(thing)
        slots = (name for base in cls.__mro__ for name in vars(base).get("__slots__", ()))
        values = {name: getattr(thing, name, None) for name in slots if not name.startswith("__")}
        values |= getattr(thing, "__dict__", {})
        return {
            name: value
            for name, value in sorted(values.items())
            if (not name.startswith("_") or name in self.read or name == "__wrapped__")
            and not isinstance(getattr(cls, name, None), cached_property)
        }

    def _those_read(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the entries that the code reads.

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

    def _of_class(self, cls: type) -> Iterable[Any]:
        if not _is_users_module(cls.__module__):
            # torch makes subclasses of the user's, as for a parametrisation.
            return cls.__qualname__, [c for c in cls.__mro__ if _is_users_module(c.__module__)]
        libraries = [base for base in cls.__mro__ if not _is_users_module(base.__module__)]

        def counts(name: str, value: Any) -> bool:
            if name.startswith("__"):
                is_written = isinstance(value, FunctionType) and not (
                    is_dataclass(cls) and value.__code__.co_filename == "<string>"
                )
                return is_written and name not in ("__repr__", "__str__", "__annotate_func__")
            is_inherited = any(name in vars(base) for base in libraries)
            return is_inherited or self._is_read(name, value)

        written = {name: value for name, value in sorted(vars(cls).items()) if counts(name, value)}
        return cls.__name__, cls.__bases__, written

    def _of_function(self, function: FunctionType) -> Iterable[Any]:
        code, variables = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                variables[name] = cell.cell_contents
        if not _is_users_file(code.co_filename):
            wrapped = getattr(function, "__wrapped__", None)
            return code.co_qualname, wrapped or variables
        parts: list[Any] = [code, function.__defaults__, function.__kwdefaults__]
        parts.append(self._those_read(vars(function)))
        for inner in _nested(code):
            steps = _instructions(inner)
            for at, step in enumerate(steps):
                if step.opname == "IMPORT_NAME":
                    package = function.__globals__.get("__package__")
                    level, names = steps[at - 2].argval, steps[at - 1].argval
                    parts.append(_users_import(step.argval, package, names, level))
                elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
                    scope = variables if step.opname == "LOAD_DEREF" else function.__globals__
                    if step.argval in _READS_EVERYTHING | {"getattr"}:
                        self.read.add(step.argval)
                    if step.argval == "globals":
                        parts.append(self._those_read(scope))
                    parts.append(_looked_up(scope.get(step.argval), steps[at + 1 : at + 8]))
        return parts

    def _of_code(self, code: CodeType) -> Iterable[Any]:
        """Returns the instructions, without line numbers or offsets, which reformatting moves."""
        steps = _instructions(code)
        place = partial(bisect_left, [step.offset for step in steps])
        parts: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        for at, step in enumerate(steps):
            is_jump = step.opcode in dis.hasjrel
            value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            parts += step.opname, place(value) if is_jump else value
            is_read = step.opname in _READS and not _only_appends(steps[at + 1 : at + 2])
            if isinstance(value, str) and (is_read or step.opname == "LOAD_CONST"):
                self.read.add(value)  # A string may be the name that `getattr` is given.
        handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        return [*parts, *(place(offset) for handler in handlers for offset in handler[:3])]


@cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [
        step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")
    ]


def _nested(code: CodeType) -> list[CodeType]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(each for constant in inner for each in _nested(constant))]


def _only_appends(following: list[dis.Instruction]) -> bool:
    """Returns whether the value just loaded is only appended to, like a log, and so is not read."""
    return any(step.opname in _READS and step.argval == "append" for step in following[:1])


def _looked_up(value: Any, following: list[dis.Instruction]) -> Any:
    """Returns the one entry that a lookup such as ``utils.scale`` or ``config["lr"]`` reads.

    The other entries may then change without changing the fingerprint.
    """
    if isinstance(value, list) and _only_appends(following):
        return None
    if isinstance(value, ModuleType) and following and following[0].opname in _READS:
        if _is_users_module(value.__name__) and following[0].argval in vars(value):
            return _looked_up(vars(value)[following[0].argval], following[1:])
    elif isinstance(value, dict) and following[1:] and following[0].opname == "LOAD_CONST":
        key, use = following[:2]
        if use.opname == "BINARY_SUBSCR" or use.argrepr == "[]":
            return _looked_up(value.get(key.argval), following[2:])
    return value


def _script(thing: Any) -> str | None:
    """Returns the code that torch generated, without TorchScript's numbering of classes."""
    if isinstance(thing, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch.fx.GraphModule):
        return re.sub(r"___torch_mangle_\d+\.", "", getattr(thing, "code", ""))
    return None


def _users_import(name: str, package: str | None, names: Any, level: int) -> ModuleType | None:
    """Returns the module that an import inside a function loads, if it is the user's own code."""
    with suppress(ImportError, ValueError):  # The function may never reach that line.
        spec = None if level else importlib.util.find_spec(name.partition(".")[0])
        places = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
        if level or any(_is_users_file(str(place)) for place in places):
            return __import__(name, {"__package__": package}, None, names, level)
    return None


def _is_users_module(name: str | None) -> bool:
    if name == "__main__" or name not in sys.modules:
        return True
    about = vars(sys.modules[name])
    place = about.get("__file__") or next(iter(about.get("__path__", ())), None)
    if place is None:  # It is built into Python or an extension, or else was made by hand.
        top = name.partition(".")[0]
        return top not in sys.stdlib_module_names and (top == name or _is_users_module(top))
    return _is_users_file(place) and ("." not in name or _is_users_module(name.partition(".")[0]))


@cache
def _is_users_file(name: str) -> bool:
    if name.startswith("<frozen") or name in ("built-in", "frozen"):
        return False
    file = Path(name)
    if file.is_relative_to(Path(__file__).parents[1]):
        return False
    for folder in map(Path, (*site.getsitepackages(), site.getusersitepackages())):
        if file.is_relative_to(folder):
            return file.relative_to(folder).parts[0] in _installed_from_source(folder)
    return not file.is_relative_to(sysconfig.get_path("stdlib"))


@cache
def _installed_from_source(folder: Path) -> set[str]:
    """Returns the packages installed from a folder or a repository, which may be the user's own."""
    found = set()
    for origin in folder.glob("*.dist-info/direct_url.json"):
        # conda's packages record the folder that they were built in.
        with suppress(OSError):
            is_source = "archive_info" not in origin.read_text(encoding="utf-8")
            if is_source and "conda" not in origin.with_name("INSTALLER").read_text():
                lines = origin.with_name("RECORD").read_text(encoding="utf-8").splitlines()
                found |= {re.split("[/,]", line)[0] for line in lines}
    return found - {"torch", "numpy"}
