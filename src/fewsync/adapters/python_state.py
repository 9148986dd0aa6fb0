"""Takes snapshots of the Python values that a model or a loss can reach.

Those values are attributes, closures and the globals that the code names. Comparing snapshots shows
whether a forward pass or a callback has changed something that a replica or a trace would miss. A
snapshot also shows whether a loss refers to the caller's own model.
"""

import dis
import random
import sys
import sysconfig
import weakref
import zlib
from abc import ABCMeta
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from io import IOBase
from itertools import islice
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.core.storage import checksum

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_COLLECTIONS = frozenset({dict, OrderedDict, list, tuple, set})
_TABLES = frozenset(n for n, v in vars(nn.Module()).items() if type(v) in _COLLECTIONS)
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "isinstance", "len"),
    *("list", "map", "max", "min", "range", "reversed", "slice", "sorted", "str", "sum", "super"),
    *("tuple", "zip", "AssertionError", "NotImplementedError", "TypeError", "ValueError"),
}
_MAX_ITEMS = 1000
"""Only this many items of a collection are followed, since a longer one is likely to be data."""
_MAX_OBJECTS = 200_000
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[1]),
)


@dataclass(frozen=True)
class _Methods:
    """Stands for the class of an existing module, whose `__init__` no longer matters."""

    cls: type


_methods_of: Callable[[type], _Methods] = cache(_Methods)


class PythonState:
    """A snapshot of everything that `roots` reach. Two are equal if nothing changed in between.

    The values of parameters and buffers are left out, since training is expected to change them.
    What the roots hold as data is *inside*, and each copy of a model has its own. What only code
    reaches, through a global or a closure, is *outside*, and all the copies share it.

    Args:
        stop_at: The walk does not look into the objects that have these ids.
        with_code: If this is true, the walk follows functions and classes to what they refer to.
        with_contents: If this is true, the snapshot covers the whole contents of the arrays, the
            collections and the tensors other than parameters that are inside.
    """

    def __init__(
        self,
        *roots: Any,
        stop_at: Container[int] = (),
        with_code: bool = True,
        with_contents: bool = False,
    ) -> None:
        self._with_code, self._with_contents = with_code, with_contents
        self.objects: dict[int, Any] = {}
        """Every object that was reached, by its `id`. Holding them keeps their ids unique."""
        self.is_stock = True
        """Whether all the code belongs to torch or fewsync, and so has no hidden state."""
        self.is_closed = True
        """Whether the user's code, if there is any, can read only what the snapshot covers."""
        self.has_iterator = False
        """Whether an iterator was reached. It could advance without changing the snapshot."""
        self._values: list[Any] = []
        self._is_outside = False
        behind_code: list[Any] = []
        self._walk(list(roots), behind_code, stop_at)
        self._inside, self._values = self._values, []
        self._is_outside, self._with_contents = True, False
        self._walk(behind_code, behind_code, stop_at)

    def _walk(self, waiting: list[Any], behind_code: list[Any], stop_at: Container[int]) -> None:
        while waiting and len(self.objects) < _MAX_OBJECTS:
            item = waiting.pop()
            if type(item) in _PLAIN:
                self._values.append(item)
            elif type(item) in _COLLECTIONS and not item:
                self._values.append(())
                self.objects[id(item)] = item
            else:
                self._values.append(id(item))
                if id(item) not in self.objects:
                    self.objects[id(item)] = item
                    if id(item) not in stop_at:
                        is_code = type(item) is FunctionType or isinstance(item, type | _Methods)
                        (behind_code if is_code else waiting).extend(self._parts(item))
        self.is_closed &= not waiting

    def is_same_inside(self, other: "PythonState") -> bool:
        return self._inside == other._inside

    def is_same_outside(self, other: "PythonState") -> bool:
        return self._values == other._values

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PythonState):
            return False
        return self.is_same_inside(other) and self.is_same_outside(other)

    def _tensor_parts(self, item: Tensor) -> Iterable[Any]:
        # A parameter may be huge, so its contents are never read. Changes to the model's own
        # trainable parameters are expected, and do not count.
        is_parameter = isinstance(item, nn.Parameter)
        is_frozen = self._with_contents and not item.requires_grad
        is_counted = not is_parameter or is_frozen or self._is_outside
        if is_counted and type(item.data) is Tensor and item.layout == torch.strided:
            self._values.append((item.data_ptr(), item.shape, item.stride()))
            if self._with_contents and not (is_parameter or item.is_meta or item.is_quantized):
                self._values.append(checksum([item]))
        version = is_counted and not item.is_inference() and item._version
        hooks = item._backward_hooks, item._post_accumulate_grad_hooks
        return version, item.requires_grad, *hooks, *vars(item).values()

    def _parts(self, item: Any) -> Iterable[Any]:
        if isinstance(item, Tensor):
            return self._tensor_parts(item)
        if isinstance(item, nn.Module):
            self._values += [(name, b is None) for name, b in item._buffers.items()]
            held = vars(item).items()
            # Most of what a module holds is its many empty tables of hooks.
            return [
                _methods_of(type(item)),
                *[v for n, v in held if n not in _TABLES or (v and n != "_buffers")],
            ]
        if isinstance(item, dict | list | tuple | set | frozenset | deque):
            self.is_closed &= len(item) <= _MAX_ITEMS and (
                type(item) in _COLLECTIONS or isinstance(item, tuple)
            )
            values = item.values() if isinstance(item, dict) else item
            if isinstance(item, dict):
                self._values.append(hash(tuple(islice(item, _MAX_ITEMS))))
            if self._with_contents and len(item) > _MAX_ITEMS:
                self._values.append(hash(tuple(v if type(v) in _PLAIN else id(v) for v in values)))
            return len(item), *islice(values, _MAX_ITEMS)
        if isinstance(item, MethodType):
            return item.__self__, item.__func__
        if isinstance(item, partial):
            return item.func, item.args, item.keywords
        if isinstance(item, staticmethod | classmethod):
            return (item.__func__,)
        # An RNN holds weak references to its weights.
        if type(item) is weakref.ref and isinstance(target := item(), Tensor):
            return (target,)
        if isinstance(item, property):
            return (item.fget,)
        if isinstance(item, FunctionType | type | _Methods):
            code = item.cls if isinstance(item, _Methods) else item
            self.is_stock &= (is_stock := _is_stock(code.__module__))
            self.is_closed &= is_stock or _is_closed(code)
            if not self._with_code:
                return ()
            return (
                _class_parts(code, code is not item)
                if isinstance(code, type)
                else _function_parts(code)
            )
        return self._object_parts(item)

    def _object_parts(self, item: Any) -> Iterable[Any]:
        self.is_closed &= _is_transparent(item)
        if isinstance(item, np.ndarray | np.generic):
            is_read = self._with_contents or item.size <= _MAX_ITEMS
            return (zlib.crc32(item.tobytes()) if is_read else None,)
        if isinstance(item, np.random.Generator):
            return (str(item.bit_generator.state),)
        if isinstance(item, random.Random):
            return (hash(item.getstate()),)
        if isinstance(item, ModuleType):
            return ()
        self.has_iterator |= isinstance(item, Iterator) and not isinstance(item, IOBase)
        attributes = getattr(item, "__dict__", {}).values()
        self.is_stock &= _is_stock(type(item).__module__)
        if isinstance(item, SimpleNamespace) or _is_users(type(item).__module__):
            slots = (slot for base in type(item).__mro__ for slot in _slots_of(base))
            return type(item), *attributes, *(getattr(item, slot, None) for slot in slots)
        # A library's object, such as a logger, may lead anywhere, so only its plain values count.
        return [value for value in attributes if type(value) in _PLAIN]


def _slots_of(cls: type) -> list[str]:
    return [name for name, value in vars(cls).items() if type(value) is MemberDescriptorType]


def _is_stock(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("torch", "fewsync", "builtins")


def _is_transparent(item: Any) -> bool:
    """Returns whether `item` is known to have no state that a snapshot would miss."""
    if isinstance(item, ModuleType):
        return item.__name__.partition(".")[0] in ("torch", "math")
    if isinstance(item, BuiltinFunctionType):
        return str(item.__module__).partition(".")[0] in ("torch", "math")
    # The class of a user's object is checked separately.
    is_known = isinstance(item, SimpleNamespace | GetSetDescriptorType | GenericAlias)
    return is_known or _is_users(type(item).__module__)


def _is_closed(code: FunctionType | type) -> bool:
    """Returns whether a function or a class can read only the values that a snapshot lists."""
    if isinstance(code, type):
        has_hidden_state = hasattr(code, "__slots__") or type(code) not in (type, ABCMeta)
        is_wrapped = code.__mro__[-2].__module__ == "builtins"
        return _is_users(code.__module__) and not (has_hidden_state or is_wrapped)
    if code.__code__.co_filename.startswith(_LIBRARIES):
        return False
    names, known = _names_in(code.__code__)[0], code.__globals__
    modules = (known[name] for name in names if isinstance(known.get(name), ModuleType))
    return {*names} - known.keys() <= _PURE_BUILTINS and all(map(_is_transparent, modules))


@cache
def _is_users(module: str) -> bool:
    """Returns whether the module of this name is the user's own, and not part of a library."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return module not in sys.builtin_module_names and not str(file).startswith(_LIBRARIES)


def _class_parts(cls: type, is_built: bool) -> Iterable[Any]:
    if not _is_users(cls.__module__):
        return ()
    # Copying an instance adds `__slotnames__`.
    skipped = ("__slotnames__", "__init__") if is_built else ("__slotnames__",)
    bases = map(_methods_of, cls.__bases__) if is_built else cls.__bases__
    return *bases, *(value for name, value in vars(cls).items() if name not in skipped)


def _function_parts(function: FunctionType) -> Iterable[Any]:
    parts = [function.__defaults__, function.__kwdefaults__, *vars(function).values()]
    for cell in function.__closure__ or ():
        try:
            parts.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            parts.append(None)
    if not function.__code__.co_filename.startswith(_LIBRARIES):
        global_names, attributes = _names_in(function.__code__)
        for value in map(function.__globals__.get, global_names):
            if isinstance(value, ModuleType) and _is_users(value.__name__):
                parts += map(vars(value).get, attributes)
            else:
                parts.append(value)
    return parts


@cache
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Returns the globals that `code` uses, and all its names, including attributes."""
    instructions = list(dis.get_instructions(code))
    global_names = [i.argval for i in instructions if i.opname.endswith("_GLOBAL")]
    global_names += ["__import__" for i in instructions if i.opname == "IMPORT_NAME"]
    names = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            global_names += _names_in(inner)[0]
            names += _names_in(inner)[1]
    return global_names, names
