"""Lists the children of any Python object: the objects that it holds, or that its code refers to.

This is the only description of how users' objects link to each other. `PythonState` follows these
links to notice changes during a run, and `fingerprints` follows them to notice edits between runs.
Each of the two decides which children matter to it.
"""

import site
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial, partialmethod
from itertools import chain
from pathlib import Path
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewsync.adapters.bytecode import summary_of

COLLECTIONS = dict, list, tuple, set, frozenset, deque
WRAPPERS = MethodType, partial, partialmethod, staticmethod, classmethod, property, cached_property
"""The types that only wrap functions and their arguments, and have no state of their own."""
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
"""The attributes in which a module keeps the hooks that run during training."""
SITE_PACKAGES = *site.getsitepackages(), site.getusersitepackages()

_TABLES = frozenset(n for n, v in vars(nn.Module()).items() if isinstance(v, COLLECTIONS))
_TABLES_OF_ITEMS = frozenset({"_parameters", "_buffers", "_modules", *HOOKS})
_LIBRARIES: tuple[str | Path, ...] = (
    *SITE_PACKAGES,
    sysconfig.get_path("stdlib"),
    Path(torch.__file__).parent,
    Path(__file__).parents[1],
)


class Children(NamedTuple):
    """The objects that one object links to, apart from its class."""

    items: Iterable[Any] = ()
    """What any use of the object may depend on, such as a list's items or a module's layers."""
    attributes: Mapping[str, Any] = {}
    """What code reaches by name, as in ``thing.name``."""
    variables: Mapping[str, Any] = {}
    """For a function, the variables of its closure and the globals that its code names."""


def package_of(code: type | FunctionType | ModuleType) -> str:
    """Returns the name of the top-level package that defines a class, a function or a module."""
    if isinstance(code, FunctionType):  # `functools.wraps` overwrites a function's `__module__`.
        name = code.__globals__.get("__name__")
    else:
        name = code.__name__ if isinstance(code, ModuleType) else code.__module__
    return str(name).partition(".")[0]


def is_users(package: str) -> bool:
    """Returns whether a package is the user's own code, and not Python's or an installed one."""
    if package == "__main__" or package not in sys.modules:
        return True
    about = vars(sys.modules[package])
    place = about.get("__file__") or next(iter(about.get("__path__", ())), None)
    return not is_library(package, place)


@cache
def is_library(package: str, place: str | None) -> bool:
    """Returns whether the package in the file or folder `place` is Python's or an installed one."""
    if place in (None, "built-in", "frozen"):  # A module that was made by hand has no place either.
        return package in sys.stdlib_module_names
    return any(map(Path(str(place)).is_relative_to, _LIBRARIES))


def children(thing: Any, is_open: Callable[[str], bool] = is_users) -> Children:
    """Returns the children of `thing`.

    Args:
        thing: Any object.
        is_open: A function that says whether to look into the code of the package with a given
            name. The methods of other packages' classes are left out, and so are the globals of
            their functions.
    """
    match thing:
        case nn.Module():
            return _of_module(thing)
        case Tensor():
            before, after = thing._backward_hooks or {}, thing._post_accumulate_grad_hooks or {}
            return Children((*before.values(), *after.values()), vars(thing))
        case type() if is_open(package_of(thing)):
            return Children(thing.__bases__, vars(thing))
        case type():
            return _of_library_class(thing, is_open)
        case FunctionType():
            defaults = thing.__defaults__, thing.__kwdefaults__
            return Children(defaults, vars(thing), _variables(thing, is_open))
        case ModuleType():
            return Children((), vars(thing) if is_open(package_of(thing)) else {})
        case MethodType():
            return Children((thing.__func__, thing.__self__))
        case partial() | partialmethod():
            return Children((thing.func, thing.args, thing.keywords))
        case staticmethod() | classmethod():
            return Children((thing.__func__,))
        case property():
            return Children((thing.fget, thing.fset))
        case cached_property():
            return Children((thing.func,))
        case weakref.ref() if isinstance(thing(), Tensor):  # An RNN refers so to its weights.
            return Children((thing(),))
    attributes = getattr(thing, "__dict__", {})
    cls: type = type(thing)
    if slots := _slots(cls):
        attributes = {name: getattr(thing, name, None) for name in slots} | attributes
    if isinstance(thing, Mapping):
        return Children(chain.from_iterable(thing.items()), attributes)
    return Children(thing if isinstance(thing, COLLECTIONS) else (), attributes)


def _of_module(module: nn.Module) -> Children:
    """Lists buffers by name only, since a forward pass may replace their tensors."""
    items: list[Any] = [*chain(*module._parameters.items(), *module._modules.items())]
    for name, buffer in module._buffers.items():
        items += name, buffer is None
    attributes = {}
    for name, value in vars(module).items():
        if name not in _TABLES:
            attributes[name] = value
        elif value and name in HOOKS:  # The keys depend on how many hooks the process has made.
            items += name, *value.values()
        elif value and name not in _TABLES_OF_ITEMS:
            attributes[name] = value
    return Children(items, attributes)


@cache
def _of_library_class(cls: type, is_open: Callable[[str], bool]) -> Children:
    """Lists the user's classes among its bases, since torch subclasses them, as to parametrise."""
    return Children([base for base in cls.__mro__ if is_open(package_of(base))])


def _variables(function: FunctionType, is_open: Callable[[str], bool]) -> dict[str, Any]:
    code, found = function.__code__, {}
    if is_open(package_of(function)):
        summary = summary_of(code)
        found = {name: function.__globals__.get(name) for name in summary.globals}
        for name, value in list(found.items()):
            if isinstance(value, ModuleType) and is_open(package_of(value)):
                found |= {f"{name}.{entry}": vars(value).get(entry) for entry in summary.names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


@cache
def _slots(cls: type) -> list[str]:
    declared = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [n for each in declared for n, v in each.items() if type(v) is MemberDescriptorType]
