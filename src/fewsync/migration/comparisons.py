"""How comparisons of format 1 recognised their code and their data, and what they searched.

The first time that such a comparison resumes, it is checked against these old fingerprints, and
current fingerprints then replace them. This module must compute them exactly as format 1 did.
"""

import dis
import site
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.adapters import examples
from fewsync.core.settings import check_same
from fewsync.core.storage import checksum
from fewsync.experiments.comparison.plan import Plan, PlannedMethod, Terms
from fewsync.experiments.comparison.search import Span
from fewsync.experiments.user_code import module_of, short_names
from fewsync.migration import other_data

_METHOD = "the method "
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, range)


def as_stored(plan: Plan, stored: Plan) -> Plan:
    """Returns `plan`, changed to choose rows and to search as the `stored` plan did.

    A method keeps its stored search space if that was a fixed grid over the default ranges.
    """
    before = {method.label: method.space for method in stored.methods}

    def kept(method: PlannedMethod) -> PlannedMethod:
        space = before.get(method.label, {})
        is_default = all(
            isinstance(span, Span) and replace(span, open=True) == method.space.get(name)
            for name, span in space.items()
        )
        return replace(method, space=space) if space and is_default else method

    plan = plan.sharing(data_version=stored.shared["data_version"])
    return replace(plan, methods=list(map(kept, plan.methods)))


def of_files(references: Iterable[str]) -> dict[str, int]:
    """Returns the fingerprints of the files that ``module:object`` references name."""
    files = filter(None, (getattr(module_of(name), "__file__", None) for name in references))
    return {
        f"the code in {name}": zlib.crc32(Path(file).read_bytes())
        for file, name in short_names(files).items()
    }


def of_objects(
    things: Iterable[tuple[str, Any]], data: Iterable[tuple[str, Sequence[examples.Examples]]]
) -> dict[str, int]:
    """Returns the fingerprints of the objects and the data that `fewsync.compare` was given."""
    found = {name: _fingerprint(thing) for name, thing in things}
    for name, sets in data:
        total = examples.fingerprint(sets)
        for each in sets:
            if each.size and not isinstance(each, examples.TensorExamples):
                total = checksum(each.take(torch.arange(min(each.size, 4)), seed=0).tensors, total)
        found[name] = _fingerprint([total, [each.batching for each in sets]])
    return found


def is_format_1(stored: Mapping[str, Any]) -> bool:
    """Returns whether a comparison's fingerprints are in format 1: numbers instead of lists."""
    return any(isinstance(value, int) for value in stored.values())


def edited(stored: Mapping[str, Any], now: Mapping[str, int], folder: Path) -> set[str]:
    """Returns the labels of the methods whose format 1 fingerprints have changed.

    Refuses to resume the comparison in `folder` if any other fingerprint has changed.
    """
    if stored.get("the data") != now.get("the data"):
        raise other_data(folder)
    methods = {name for name in now if name.startswith(_METHOD)}
    check_same(stored, {**stored, **{n: now[n] for n in now.keys() - methods}}, folder)
    return {name.removeprefix(_METHOD) for name in methods if stored.get(name) != now[name]}


def replanned(stored: Terms, now: Terms, plan: Plan) -> set[str]:
    """Returns the labels of the methods whose format 1 runs may not be those that `plan` asks for.

    Format 1 stored neither which trial won, nor the order of a grid of both lists and ranges.
    """
    return {
        method.label
        for method in plan.methods
        if stored.methods.get(method.label) != now.methods[method.label]
        or stored.settings["trials"] != now.settings["trials"]
        or len({type(values) for values in method.space.values()}) > 1
    }


def _fingerprint(thing: Any) -> int:
    """Hashes the user's code by its bytecode and what it refers to, and a library's by name."""
    total = 0
    for token in _tokens(thing, ()):
        total = zlib.crc32(ascii(token).encode(), total)
    return total


@cache
def _libraries() -> list[Path]:
    places = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [*map(Path, places), Path(__file__).parents[1]]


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
        yield sorted(map(_fingerprint, thing))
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
