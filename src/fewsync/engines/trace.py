"""Records the torch operations that really run, beneath Python, modules and autograd.

A trace identifies each tensor by the memory that it views, so aliases and in-place writes are
explicit. Python floats are stored apart from the operations, so that the same operations serve
every learning rate and setting.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewsync.core.torch_internals import TorchDispatchMode, decompositions

aten = torch.ops.aten

_MAX_OPERATIONS = 20_000
_READS_VALUES = "a tensor's value is read in Python, as in a branch on data"


class Unsupported(Exception):
    """Raised if a faster engine cannot be trusted with a job. The message says why."""


class NoGraph(Unsupported):
    """Raised if no fixed sequence of operations would do, as when they depend on the data."""


def first_line(error: Exception) -> str:
    """Returns the first sentence of an error's message, or its type if it has no message."""
    return str(error).strip().split("\n")[0].split(". ")[0] or type(error).__name__


class Value(NamedTuple):
    """A tensor in a trace: a strided view of a numbered block of memory, counted in elements."""

    memory: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class NumberSlot:
    """A Python float in a trace, given by its index in `Trace.numbers`."""

    index: int


def leaves(items: tuple[Any, ...]) -> list[Any]:
    """Returns the items of nested tuples as one flat list."""
    found = []
    for item in items:
        found += leaves(item) if type(item) is tuple else [item]
    return found


class Operation(NamedTuple):
    """One recorded call of `target`.

    Its tensors are `Value`s, and most of its floats `NumberSlot`s.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Value | None, ...]
    written: tuple[Value, ...]
    """The arguments that the operation changes in place."""

    @property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if type(leaf) is Value]

    @property
    def is_view(self) -> bool:
        return getattr(self.target, "is_view", False) or self.target is aten._unsafe_view.default


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """The size in bytes of each block of memory."""
    constants: dict[Value, Tensor] = field(default_factory=dict)
    """Tensors that are neither inputs nor results, such as frozen weights.

    Their current values are read each time that the trace runs.
    """

    def is_same_as(self, other: "Trace") -> bool:
        pairs = zip(self.constants.values(), other.constants.values(), strict=False)
        return (
            self.operations == other.operations
            and str(self.numbers) == str(other.numbers)  # NaN is then equal to itself.
            and all(a.data_ptr() == b.data_ptr() or a.equal(b) for a, b in pairs)
        )


class OperationMode(TorchDispatchMode):
    """A `TorchDispatchMode` that does not make torch import its compiler."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.


@cache
def _writable(target: Any) -> list[tuple[int, str]]:
    arguments = enumerate(target._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def written_by(target: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Returns the tensors that an operation changes in place."""
    if target in _BATCH_NORMS:  # Their schemas do not mark the running statistics as written.
        found = list(args[3:5]) if args[5] else []
    else:
        found = [args[i] if i < len(args) else kwargs.get(name) for i, name in _writable(target)]
    flat = (each for item in found for each in (item if isinstance(item, list) else [item]))
    return [item for item in flat if isinstance(item, Tensor)]


_BATCH_NORMS = aten.native_batch_norm.default, aten.cudnn_batch_norm.default
_RESHAPES_IN_PLACE = {
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.transpose_.default: aten.transpose.int,
    aten.t_.default: aten.t.default,
    aten.as_strided_.default: aten.as_strided.default,
}
# The floats of these operations select a formula, so they stay in the trace as literals.
_LITERAL = {aten.pow.Tensor_Scalar, aten.pow_.Scalar, aten.linalg_vector_norm.default}


@cache
def _is_suspect(target: Any) -> bool:
    tags = torch.Tag
    suspect = tags.data_dependent_output, tags.dynamic_output_shape, tags.nondeterministic_seeded
    return any(tag in target.tags for tag in (*suspect, tags.inplace_view))


def _check(target: Any, args: Any, kwargs: Any) -> None:
    """Raises `Unsupported` if the operation is random, or its effect cannot be known in advance."""
    if target is aten.index.Tensor:
        if any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1]):
            raise Unsupported("indexing by a mask gives a shape that depends on the data")
    elif torch.Tag.data_dependent_output in target.tags:
        raise NoGraph(_READS_VALUES)
    elif torch.Tag.nondeterministic_seeded in target.tags:
        given = dict(zip((a.name for a in target._schema.arguments), args, strict=False)) | kwargs
        if "attention" not in str(target) or given.get("dropout_p"):
            raise NoGraph(f"{target} makes random draws other than plain dropout")
    elif target not in _RESHAPES_IN_PLACE:
        raise Unsupported(f"{target} gives a shape that is not known beforehand")


_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__"}
_CONVERSIONS = {"item", "__float__", "__int__", "__index__", "__bool__", "__complex__"}


class _Escapes(TorchFunctionMode):
    """Refuses the calls that move values into or out of a tensor without a recorded operation."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, recorder = getattr(func, "__name__", ""), self._recorder
        if name in _EXPORTS or (name in _CONVERSIONS and recorder.varies(args[0])):
            recorder.refuse(NoGraph(_READS_VALUES))
        if name == "__set__" and func.__self__ is Tensor.data:
            recorder.refuse(Unsupported("a tensor's .data is assigned"))
        made = recorder.constants_made
        result = func(*args, **kwargs or {})
        # torch makes a new constant of a list of tensors, as in `torch.tensor` or in an index.
        if recorder.constants_made != made:
            given = (*args, *(kwargs or {}).values())
            lists = given[1] if name.endswith("item__") and type(given[1]) is tuple else given
            if any(map(recorder.varies, _listed_tensors(lists))):
                recorder.refuse(NoGraph(_READS_VALUES))
        return result


def _listed_tensors(items: Any, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(items, list | tuple):
        for item in items:
            yield from _listed_tensors(item, depth + 1)
    elif depth > 1 and isinstance(items, Tensor):
        yield items


class Recorder(OperationMode):
    """Records operations into `trace`.

    If `is_wanted` returns False for an operation, torch's decomposition of it is recorded instead.
    """

    def __init__(self, is_wanted: Callable[[Any], bool] = lambda _: True) -> None:
        super().__init__()
        self.trace, self._is_wanted = Trace(), is_wanted
        self._memories: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._outside: set[int] = set()
        self._fixed: set[int] = set()
        """The blocks whose values follow from shapes alone, such as an `arange`.

        Python may read them.
        """
        self._refusal: Unsupported | None = None
        self._is_paused = False
        self.constants_made = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records the operations that run in this context."""
        with _Escapes(self), self:
            yield
        if self._refusal is not None:  # The user's code caught the refusal, so raise it again.
            raise self._refusal

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def cut(self) -> int:
        """Ends a part of the trace that may run any number of times.

        Returns the index of the next part's first operation.
        """
        self._fixed.clear()
        return len(self.trace.operations)

    def varies(self, tensor: Tensor) -> bool:
        """Returns whether the tensor's values may differ from one run of the trace to the next."""
        return self.value(tensor).memory not in self._fixed

    def refuse(self, refusal: Unsupported) -> None:
        """Raises `refusal`, and remembers it in case the user's code catches it."""
        self._refusal = refusal
        raise refusal

    def input(self, tensor: Tensor) -> Value:
        """Declares `tensor` as an input, which whoever runs the trace provides, and returns its
        value."""
        return self._describe(tensor, is_known=True)

    def value(self, tensor: Tensor) -> Value:
        """Returns the value for `tensor`, which becomes a constant unless it is already known."""
        return self._describe(tensor, is_known=False)

    def note(self, target: Any, *args: Any, written: tuple[Tensor, ...] = ()) -> None:
        """Records a placeholder operation, without running anything."""
        changed = tuple(map(self.value, written))
        self._fixed -= {value.memory for value in changed}
        self.trace.operations.append(Operation(target, self._encode(args, False), (), (), changed))

    def _describe(self, tensor: Tensor, is_known: bool) -> Value:
        with torch._C.DisableTorchFunction():
            is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
            if not is_plain or tensor.layout != torch.strided or tensor.is_nested:
                self.refuse(Unsupported("a tensor is sparse, nested or of a class of its own"))
            if tensor.is_complex() or tensor.is_quantized:
                self.refuse(Unsupported(f"a tensor is {tensor.dtype}"))
            storage = tensor.untyped_storage()
            if (memory := self._memories.get(storage)) is None:
                memory = self._memories[storage] = len(self.trace.sizes)
                self.trace.sizes.append(0)
                if not is_known:
                    self._outside.add(memory)
            self.trace.sizes[memory] = storage.nbytes()  # `out=` may have resized it.
            offset = int(tensor.storage_offset())
            value = Value(memory, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)
            if memory in self._outside and not is_known:
                if tensor.requires_grad and torch.is_grad_enabled():
                    self.refuse(Unsupported("a tensor needs a gradient, but is not the model's"))
                # A detached tensor keeps this memory even if the user's tensor is given other
                # memory.
                self.trace.constants.setdefault(value, tensor.detach())
        return value

    def _encode(self, item: Any, is_literal: bool) -> Any:
        if isinstance(item, Tensor):
            return self.value(item)
        if isinstance(item, list | tuple):
            return tuple(self._encode(each, is_literal) for each in item)
        if isinstance(item, float) and not is_literal:
            self.trace.numbers.append(item)
            return NumberSlot(len(self.trace.numbers) - 1)
        return item

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or func is aten.detach.default or func.namespace == "profiler":
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default and not self.varies(args[0]):
            return func(*args)
        is_new = func is aten.lift_fresh.default  # a constant, which may then be changed in place
        self.constants_made += is_new
        func = aten.clone.default if is_new else func
        try:
            if _is_suspect(func):
                _check(func, args, kwargs)
            if len(self.trace.operations) > _MAX_OPERATIONS:
                raise Unsupported(f"there are more than {_MAX_OPERATIONS:,} operations in a step")
        except Unsupported as refusal:
            self.refuse(refusal)
        target = _RESHAPES_IN_PLACE.get(func, func)
        if not self._is_wanted(target):
            return self._decomposed(func, args, kwargs)
        written = tuple(map(self.value, written_by(target, args, kwargs)))
        if any(value.memory in self._outside for value in written):
            self.refuse(Unsupported(f"{func} changes a tensor that is no buffer of the model"))
        is_literal = func in _LITERAL
        encoded = self._encode(args, is_literal)
        named = tuple((name, self._encode(item, is_literal)) for name, item in kwargs.items())
        result = self._run(func, args, kwargs)
        results = result if isinstance(result, list | tuple) else (result,)
        values = tuple(self.input(r) if isinstance(r, Tensor) else None for r in results)
        operation = Operation(target, encoded, named, values, written)
        self.trace.operations.append(operation)
        made = {value.memory for value in (*values, *written) if value is not None}
        is_fixed = is_new or all(value.memory in self._fixed for value in operation.operands)
        (self._fixed.update if is_fixed else self._fixed.difference_update)(made)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = NotImplemented
        # A refusal should name this operation, which the user knows, and not one of its parts.
        with suppress(Unsupported), self:
            result = decompositions.get(func, func.decompose)(*args, **kwargs)
        if result is NotImplemented:
            self.refuse(Unsupported(f"{func} has no kernel"))
        return result
