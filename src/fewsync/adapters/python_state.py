"""Takes snapshots of the Python values that a model or a loss can reach.

Those values are attributes, closures and the globals that the code names. Comparing snapshots shows
whether a forward pass or a callback has changed something that a replica or a trace would miss. A
snapshot also shows whether a loss refers to the caller's own model.
"""

import random
import weakref
import zlib
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from io import IOBase
from itertools import islice
from types import (
    BuiltinFunctionType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.adapters.bytecode import Import, summary_of
from fewsync.adapters.objects import COLLECTIONS, WRAPPERS, children, is_users, package_of
from fewsync.core.storage import checksum

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_PLAIN_COLLECTIONS = frozenset({dict, OrderedDict, list, tuple, set})
_STOCK = frozenset({"torch", "fewsync", "builtins"})
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "isinstance", "len"),
    *("list", "map", "max", "min", "range", "reversed", "slice", "sorted", "str", "sum", "super"),
    *("tuple", "zip", "AssertionError", "NotImplementedError", "TypeError", "ValueError"),
}
_MAX_ITEMS = 1000
"""Only this many items of a collection are followed, since a longer one is likely to be data."""
_MAX_OBJECTS = 200_000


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
            elif type(item) in _PLAIN_COLLECTIONS and not item:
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

    def _parts(self, item: Any) -> Iterable[Any]:
        """Returns the children of `item` that the snapshot follows, and notes what it holds."""
        if isinstance(item, FunctionType | type | _Methods):
            return self._code_parts(item)
        items, attributes, _ = children(item)
        if isinstance(item, nn.Module):
            return _methods_of(type(item)), *items, *attributes.values()
        if isinstance(item, Tensor):
            self._note_tensor(item)
            return *items, *attributes.values()
        if isinstance(item, COLLECTIONS):
            items = self._first_items(item, items)
            if isinstance(item, tuple) or type(item) in _PLAIN_COLLECTIONS:
                return items
            return *items, *self._object_parts(item, attributes)
        if isinstance(item, WRAPPERS) or (isinstance(item, weakref.ref) and items):
            return items
        return self._object_parts(item, attributes)

    def _object_parts(self, item: Any, attributes: Mapping[str, Any]) -> Iterable[Any]:
        self.is_closed &= _is_transparent(item)
        if isinstance(item, np.ndarray | np.generic):
            is_read = self._with_contents or item.size <= _MAX_ITEMS
            return (zlib.crc32(item.tobytes()) if is_read else None,)
        if isinstance(item, np.random.Generator):
            return (str(item.bit_generator.state),)
        if isinstance(item, random.Random):
            return (hash(item.getstate()),)
        if isinstance(item, ModuleType):  # A function's children include the entries that it uses.
            return ()
        self.has_iterator |= isinstance(item, Iterator) and not isinstance(item, IOBase)
        package = package_of(type(item))
        self.is_stock &= package in _STOCK
        if isinstance(item, SimpleNamespace) or is_users(package):
            return type(item), *attributes.values()
        # A library's object, such as a logger, may lead anywhere, so only its plain values count.
        # Its slots are left out, since they often hold caches.
        return [value for value in getattr(item, "__dict__", {}).values() if type(value) in _PLAIN]

    def _note_tensor(self, item: Tensor) -> None:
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
        self._values.append((version, item.requires_grad))

    def _first_items(self, collection: Any, items: Iterable[Any]) -> Iterable[Any]:
        self._values.append(len(collection))
        if len(collection) <= _MAX_ITEMS:
            return items
        self.is_closed = False
        if self._with_contents:
            items = list(items)
            self._values.append(hash(tuple(v if type(v) in _PLAIN else id(v) for v in items)))
        return islice(items, _MAX_ITEMS * (2 if isinstance(collection, dict) else 1))

    def _code_parts(self, item: FunctionType | type | _Methods) -> Iterable[Any]:
        code = item.cls if isinstance(item, _Methods) else item
        if (package := package_of(code)) not in _STOCK:
            self.is_stock = False
            self.is_closed &= is_users(package) and _is_closed(code)
        if not self._with_code:
            return ()
        items, attributes, variables = children(code)
        skipped = ["__slotnames__"]  # Copying an instance adds this to its class.
        if isinstance(item, _Methods):
            items, skipped = map(_methods_of, items), [*skipped, "__init__"]
        named = [value for name, value in attributes.items() if name not in skipped]
        return *items, *named, *variables.values()


def _is_transparent(item: Any) -> bool:
    """Returns whether `item` is known to have no state that a snapshot would miss."""
    if isinstance(item, ModuleType):
        return package_of(item) in ("torch", "math")
    if isinstance(item, BuiltinFunctionType):
        return str(item.__module__).partition(".")[0] in ("torch", "math")
    # The class of a user's object is checked separately.
    is_known = isinstance(item, SimpleNamespace | GetSetDescriptorType | GenericAlias)
    return is_known or is_users(package_of(type(item)))


def _is_closed(code: FunctionType | type) -> bool:
    """Returns whether a function or a class of the user's can read nothing but its children."""
    if isinstance(code, type):
        has_hidden_state = hasattr(code, "__slots__") or type(code) not in (type, ABCMeta)
        return not has_hidden_state and code.__mro__[-2].__module__ != "builtins"
    summary = summary_of(code.__code__)
    builtins = {name for name in summary.globals if name not in code.__globals__}
    imports = any(isinstance(each, Import) for each in summary.references)
    return not imports and builtins <= _PURE_BUILTINS
