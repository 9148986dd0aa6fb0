"""The registry of lowering rules, and the class that applies them to a trace.

A lowering rule is called as ``rule(lowering, out, **arguments)``, and adds the statements that
write `out`. The arguments have the names in the operation's schema, except that `self` and `input`
become `x`, and `grad_output` and `grad_out` become `grad`. A rule serves every overload whose
arguments it accepts. An overload with any other argument has no rule, so no argument is silently
ignored. Results keep the layout that torch gave them, so a view needs no statement.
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
# Rules do not receive these arguments, because the result's view already reflects them.
_IMPLIED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "size"}
_RENAMED = {"self": "x", "input": "x", "grad_output": "grad", "grad_out": "grad"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Returns a decorator that registers a lowering rule for the aten operations called `names`.

    The rule also serves their in-place forms, such as `add_` for "add".
    """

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
    """Returns whether the operation only makes a view, and so needs no statement.

    A composite operation, such as `reshape`, does not count: it is marked as a view, but may copy.
    """
    if target.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return False
    unmarked = aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes
    reinterprets = target in (aten.view.dtype, aten._neg_view.default)
    return (target.is_view and not reinterprets) or target.overloadpacket in unmarked


def has_rule(target: Any) -> bool:
    """Returns whether the operation `target` can be lowered without being decomposed."""
    return _is_view(target) or _rule_for(target) is not None


class Location(NamedTuple):
    """Where a block of a trace's memory begins: a key of memory, and an offset in elements."""

    memory: Hashable
    offset: int = 0


class Lowering(Builder):
    """Builds the statements for a trace.

    A trace numbers the blocks of memory that its tensors view, and the Python floats that its
    operations receive. Each argument is indexed by those numbers.

    Args:
        sizes: The size of each block, in bytes.
        locations: Where the blocks that already have a place are, such as the weights. Any other
            block gets a new `ScratchBuffer`.
        numbers: The expression that gives each float's value.
    """

    def __init__(
        self, sizes: Sequence[int], locations: dict[int, Location], numbers: Sequence[Expression]
    ) -> None:
        super().__init__()
        self._sizes, self._locations, self._numbers = sizes, locations, numbers
        self.sparse: set[Hashable] = set()
        """The memory that is likely to be about half zeros. This is only a hint for speed."""
        self._writes: Counter[Hashable] = Counter()
        self._facts: dict[tuple[View, type], tuple[Any, list[tuple[Hashable, int]]]] = {}

    def view(self, value: Value) -> View:
        """Returns the view that corresponds to a tensor of the trace."""
        if value.memory not in self._locations:
            self._locations[value.memory] = Location(ScratchBuffer(self._sizes[value.memory]))
        memory, start = self._locations[value.memory]
        return View(memory, start + value.offset, value.shape, value.strides, checked(value.dtype))

    def decoded(self, item: Any) -> Any:
        """Returns a traced argument with its tensors as views, and its floats as expressions."""
        if type(item) is Value:
            return self.view(item)
        if type(item) is NumberSlot:
            return self._numbers[item.index]
        return tuple(map(self.decoded, item)) if type(item) is tuple else item

    def lower(self, operations: Iterable[Operation]) -> None:
        """Adds the statements for `operations`, or raises `Unsupported`."""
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
        """Notes a write to the memory of `view`, which invalidates the facts about that memory."""
        self._writes[view.memory] += 1

    def remember(self, view: View, fact: object, *sources: View) -> None:
        """Records a fact about how `view` was computed from `sources`, for later rules to `recall`.

        A later rule may then read the sources instead. If nothing else reads `view`, the statements
        that computed it are dropped.
        """
        versions = [(each.memory, self._writes[each.memory]) for each in (view, *sources)]
        self._facts[view, type(fact)] = fact, versions

    def recall(self, view: View, kind: type[Fact]) -> Fact | None:
        """Returns the fact of type `kind` about `view`.

        Returns None if there is no such fact, or if `view` or a source has since been written to.
        """
        fact, versions = self._facts.get((view, kind), (None, []))
        return fact if all(self._writes[memory] == count for memory, count in versions) else None

    def copy(self, out: View, source: View) -> None:
        """Copies `source` to `out`. A copy of an unchanged copy reads the original instead."""
        if source.dtype == out.dtype and source.shape == out.shape:
            source = self.recall(source, View) or source
            self.remember(self.assign(out, source), source, source)
        else:
            self.assign(out, source)


def number(value: Operand, dtype: torch.dtype) -> Expression:
    """Converts an expression, a float or an integer to an expression of `dtype`."""
    return value.to(dtype) if isinstance(value, Expression) else Constant(value, dtype)


def axes_of(dim: int | Iterable[int] | None, x: View) -> list[int]:
    """Returns the sorted, non-negative axes of `x` that `dim` names. None or () names them all."""
    listed = [dim] if isinstance(dim, int) else list(dim or range(len(x.shape)))
    return sorted(axis % len(x.shape) for axis in listed) if x.shape else []


def kept(out: View, x: View, axes: Iterable[int]) -> View:
    """Returns `out`, the result of reducing `x`, with the reduced `axes` present with size 1."""
    if len(out.shape) < len(x.shape):
        for axis in axes:
            out = out.unsqueeze(axis)
    return out
