"""The table of rules, and the walk over a trace that applies them.

A rule is called as ``rule(lowering, out, **arguments)``, with the names of the operation's schema
(`self` and `input` are `x`), and serves every overload whose arguments it takes. An argument that
it does not name therefore stops the lowering, and is never ignored. Results keep the layout that
torch gave them, so a view costs nothing.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch

from fewsync.engines.compiled.expressions import (
    Constant,
    Expression,
    Operand,
    ScratchBuffer,
    View,
    checked,
)
from fewsync.engines.compiled.statements import Builder, Statement
from fewsync.engines.trace import NumberSlot, Operation, Unsupported, Value, aten

Rule = TypeVar("Rule", bound=Callable[..., object])
Fact = TypeVar("Fact")

_RULES: dict[str, list[Callable[..., object]]] = {}
# The result's own dtype and strides say all that these do.
_IMPLIED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "size"}
_RENAMED = {"self": "x", "input": "x", "grad_output": "grad", "grad_out": "grad"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names:
            _RULES.setdefault(name, []).append(function)
        return function

    return register


@cache
def _arguments(target: Any) -> list[tuple[int, Any, str]]:
    listed = enumerate(target._schema.arguments)
    kept = ((at, each) for at, each in listed if not each.is_out and each.name not in _IMPLIED)
    return [(at, each, _RENAMED.get(each.name, each.name)) for at, each in kept]


@cache
def _rule_for(target: Any) -> Callable[..., object] | None:
    names = {name: None for _, _, name in _arguments(target)}
    family = target.overloadpacket.__name__.removesuffix("_")
    for function in _RULES.get(family, []) if target.namespace == "aten" else []:
        try:
            inspect.signature(function).bind(None, None, **names)
        except TypeError:
            continue
        return function
    return None


@cache
def _is_view(target: Any) -> bool:
    """A composite, such as `reshape`, may be marked as one and yet copy."""
    if target.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return False
    unmarked = aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes
    reinterprets = target in (aten.view.dtype, aten._neg_view.default)
    return (target.is_view and not reinterprets) or target.overloadpacket in unmarked


def has_rule(target: Any) -> bool:
    return _is_view(target) or _rule_for(target) is not None


class Location(NamedTuple):
    """Where a trace's block of memory begins, in elements."""

    memory: Hashable
    offset: int = 0


class Lowering(Builder):
    """For a trace with blocks of these `sizes`. Those that have no place are temporaries."""

    def __init__(
        self, sizes: Sequence[int], locations: dict[int, Location], numbers: Sequence[Expression]
    ) -> None:
        super().__init__()
        self._sizes, self._locations, self._numbers = sizes, locations, numbers
        self.sparse: set[Hashable] = set()
        """Memory that is likely to be half zeros. It is only a hint."""
        self._writes: Counter[Hashable] = Counter()
        self._facts: dict[tuple[View, type], tuple[Any, list[tuple[Hashable, int]]]] = {}

    def view(self, value: Value) -> View:
        if value.memory not in self._locations:
            self._locations[value.memory] = Location(ScratchBuffer(self._sizes[value.memory]))
        memory, start = self._locations[value.memory]
        return View(memory, start + value.offset, value.shape, value.strides, checked(value.dtype))

    def decoded(self, item: Any) -> Any:
        if type(item) is Value:
            return self.view(item)
        if type(item) is NumberSlot:
            return self._numbers[item.index]
        return tuple(map(self.decoded, item)) if type(item) is tuple else item

    def lower(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            if not _is_view(operation.target):
                self._lower(operation)

    def _lower(self, operation: Operation) -> None:
        target, args, kwargs = operation.target, operation.args, dict(operation.kwargs)
        if (function := _rule_for(target)) is None:
            raise Unsupported(f"{target} has no kernel")
        named = {
            name: self.decoded(
                args[at] if at < len(args) else kwargs.get(argument.name, argument.default_value)
            )
            for at, argument, name in _arguments(target)
        }
        results = self.decoded(operation.results)
        try:
            function(self, results[0] if len(results) == 1 else results, **named)
        except Unsupported as reason:
            raise Unsupported(f"{target} has no kernel for {reason}") from None

    def assign(self, target: View, value: Operand, combine: str | None = None) -> View:
        if isinstance(value, Expression) and any(
            view.overlaps(target) and view != target for view in value.views()
        ):
            value = self.new(value)  # An element might be read after it is written.
        self.wrote(target)
        return super().assign(target, value, combine)

    def emit(self, statement: Statement) -> None:
        for view in statement.writes:
            self.wrote(view)
        self.statements.append(statement)

    def wrote(self, view: View) -> None:
        self._writes[view.memory] += 1

    def remember(self, view: View, fact: object, *sources: View) -> None:
        """Tell later rules how `view` came about. If one goes to the sources instead, the
        statements that made `view` may turn out to be dead, and are then dropped."""
        versions = [(each.memory, self._writes[each.memory]) for each in (view, *sources)]
        self._facts[view, type(fact)] = fact, versions

    def recall(self, view: View, kind: type[Fact]) -> Fact | None:
        """None once `view` or a source has been written to."""
        fact, versions = self._facts.get((view, kind), (None, []))
        return fact if all(self._writes[memory] == count for memory, count in versions) else None

    def copy(self, out: View, source: View) -> None:
        if source.dtype == out.dtype and source.shape == out.shape:
            source = self.recall(source, View) or source
            self.remember(self.assign(out, source), source, source)
        else:
            self.assign(out, source)


def number(value: Operand, dtype: torch.dtype) -> Expression:
    """An argument that may be a tensor, a float or an integer."""
    return value.to(dtype) if isinstance(value, Expression) else Constant(value, dtype)


def axes_of(dim: int | Iterable[int] | None, x: View) -> list[int]:
    """None or nothing means all."""
    listed = [dim] if isinstance(dim, int) else list(dim or range(len(x.shape)))
    return sorted(axis % len(x.shape) for axis in listed) if x.shape else []


def kept(out: View, x: View, axes: Iterable[int]) -> View:
    """The result of a reduction of `x`, with the reduced axes in their places."""
    if len(out.shape) < len(x.shape):
        for axis in axes:
            out = out.unsqueeze(axis)
    return out
