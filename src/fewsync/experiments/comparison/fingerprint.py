"""Checksums of objects in memory, which notice an edit in a notebook and survive its restart."""

import dis
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from fewsync.core.storage import checksum

_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, range)


def fingerprint(thing: Any) -> int:
    """The user's own code counts by its bytecode and by what it refers to, a library's by name."""
    total = 0
    for token in _tokens(thing, ()):
        total = zlib.crc32(ascii(token).encode(), total)
    return total


@cache
def _libraries() -> list[Path]:
    places = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [*map(Path, places), Path(__file__).parents[2]]


def _is_users(module: str | None) -> bool:
    if module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None)
    return file is not None and not any(map(Path(file).is_relative_to, _libraries()))


def _tokens(thing: Any, within: tuple[int, ...]) -> Iterator[Any]:
    if isinstance(thing, _PLAIN):
        yield thing
    elif isinstance(thing, Tensor):
        yield None if nn.parameter.is_lazy(thing) else (thing.shape, checksum([thing]))
        yield thing.requires_grad
    elif isinstance(thing, np.ndarray) and thing.dtype != object:
        yield thing.shape, zlib.crc32(thing.tobytes())
    elif isinstance(thing, set | frozenset):
        yield sorted(map(fingerprint, thing))
    elif id(thing) not in within:
        yield "("
        for part in _parts(thing):
            yield from _tokens(part, (*within, id(thing)))
        yield ")"


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, Mapping):
        return [part for item in thing.items() for part in item]
    if isinstance(thing, list | tuple | np.ndarray):
        return list(thing)
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_names, thing.co_consts]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, ModuleType):
        return [thing.__name__]
    if isinstance(thing, FunctionType):
        return _of_function(thing)
    if isinstance(thing, type):
        return _of_class(thing)
    return [type(thing), getattr(thing, "__name__", None), _state(thing)]


def _of_function(function: FunctionType) -> list[Any]:
    if not _is_users(function.__module__):
        return [function.__qualname__, getattr(function, "__wrapped__", None)]

    def names(code: CodeType) -> list[str]:
        inner = (each for each in code.co_consts if isinstance(each, CodeType))
        loaded = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
        return loaded + [name for each in inner for name in names(each)]

    used = [function.__globals__.get(name) for name in dict.fromkeys(names(function.__code__))]
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used, held]


def _of_class(cls: type) -> list[Any]:
    if not _is_users(cls.__module__):
        return [cls.__qualname__]
    # What dataclasses and pickling add is left out.
    written = {
        name: value
        for name, value in sorted(vars(cls).items())
        if not name.startswith("__") or name in ("__init__", "__post_init__", "__call__")
    }
    if is_dataclass(cls):
        written.pop("__init__", None)
    return [cls.__name__, cls.__bases__, written]


def _state(thing: Any) -> Any:
    if is_dataclass(thing):
        return {field.name: getattr(thing, field.name) for field in fields(thing)}
    public = {n: v for n, v in getattr(thing, "__dict__", {}).items() if not n.startswith("_")}
    if isinstance(thing, nn.Module):
        own = thing.named_parameters(recurse=False), thing.named_buffers(recurse=False)
        hooks = [*thing._forward_pre_hooks.values(), *thing._forward_hooks.values()]
        return [public, *map(dict, own), dict(thing.named_children()), hooks]
    if _is_users(type(thing).__module__):
        return public
    # A library's object, such as a logger, may lead to anything.
    return {n: v for n, v in public.items() if isinstance(v, (*_PLAIN, Tensor, np.ndarray))}
