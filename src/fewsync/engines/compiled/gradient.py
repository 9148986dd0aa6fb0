"""Lowers a model's graph to the statements that run inside one of the algorithm's steps.

`gradient` stores the gradient in a flat vector. `descent` takes a step of SGD instead, and avoids
storing the gradient where it can.
"""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from fewsync.adapters.randomness import is_kept
from fewsync.engines.compiled.expressions import (
    Argument,
    Constant,
    Index,
    View,
    dense,
    positions,
    where,
)
from fewsync.engines.compiled.lowering import Location, Lowering
from fewsync.engines.compiled.statements import (
    ConvolutionGradient,
    ElementLoop,
    Matmul,
    Statement,
    conflict,
)
from fewsync.engines.compiled.windows import as_images
from fewsync.engines.graphs import Graph, Mask
from fewsync.engines.trace import Operation, Unsupported, Value

INDICES, SEED, FIRST_TENSOR = 2, 3, 4
"""The columns of a step's row with the addresses of its examples' indices, seed and tensors."""


@dataclass(frozen=True)
class Frozen:
    """Names a block of a graph's memory that holds a constant, such as a frozen weight."""

    memory: int


class GraphStructure(NamedTuple):
    """The parts of a `Graph` that determine its compiled code.

    It is hashable, so that equal models share their code.
    """

    operations: tuple[Operation, ...]
    numbers: tuple[float, ...]
    sizes: tuple[int, ...]
    constants: frozenset[int]
    parameters: tuple[Value, ...]
    buffers: tuple[tuple[str, Value], ...]
    batch: tuple[Value, ...]
    masks: tuple[Mask, ...]
    loss: Value
    gradients: tuple[Value | None, ...]
    gathers: bool
    """Whether a step receives a client's whole tensors and some indices, instead of a batch."""

    @classmethod
    def of(cls, graph: Graph, gathers: bool) -> Self:
        trace = graph.trace
        return cls(
            tuple(trace.operations),
            tuple(trace.numbers),
            tuple(trace.sizes),
            frozenset(value.memory for value in trace.constants),
            tuple(graph.parameters),
            tuple(graph.buffers.items()),
            tuple(graph.batch),
            tuple(graph.masks),
            graph.loss,
            tuple(graph.gradients),
            gathers,
        )

    def parts(self, flat: View) -> list[View]:
        """Returns each parameter's view of the vector `flat`."""
        parts, start = [], flat.offset
        for parameter in self.parameters:
            parts.append(dense(flat.memory, parameter.shape, flat.dtype, start))
            start += parts[-1].size
        return parts


class GradientInputs(NamedTuple):
    """The views that a step provides for one evaluation of the gradient."""

    at: View
    """The flat weights at which the gradient is taken."""
    buffers: dict[str, View]
    loss: View
    """Where to write the loss."""
    is_first: bool = True
    """Whether this is the step's first gradient, which alone may change the model's buffers."""


def gradient(graph: GraphStructure, call: GradientInputs, g: View) -> list[Statement]:
    """Returns statements that write the gradient at `call.at` to the flat vector `g`."""
    lowering, locations = _begun(graph, call)
    parts = graph.parts(g)
    for value, part in zip(graph.gradients, parts, strict=True):
        if value is not None and value.memory not in locations and _fills(graph, value):
            locations[value.memory] = Location(part.memory, part.offset)
    for found, part in zip(_finished(lowering, graph, call), parts, strict=True):
        if found != part:
            lowering.assign(part, found or 0)
    return lowering.statements


def descent(
    graph: GraphStructure, call: GradientInputs, scale: View, keep: View | None
) -> list[Statement]:
    """Returns statements that compute y = keep · y + scale · gradient, where y is `call.at`.

    A `keep` of None stands for 1.
    """
    lowering, _ = _begun(graph, call)
    gradients, parts = _finished(lowering, graph, call), graph.parts(call.at)
    statements = lowering.statements
    memories, uses = Counter(g.memory for g in gradients if g), _Uses(statements, parts)
    gradients = [
        lowering.new(found) if found and found.memory == call.at.memory else found
        for found in gradients
    ]
    for found, value, y in zip(gradients, graph.gradients, parts, strict=True):
        is_own = found and value and _fills(graph, value) and memories[found.memory] == 1
        makers = uses.makers(found.memory) if found and is_own else []
        # If the statement that computes a gradient can also update y, no gradient is stored.
        if found and is_own and (place := uses.only_use(found.memory)) is not None:
            stepping = _stepping(statements[place], found, y, scale, keep)
            if stepping and uses.is_unused_after(y, place):
                statements[place] = stepping
                continue
            # The update can run at the end, after the last use of y.
            if isinstance(stepping, Matmul) and makers:
                statements.append(stepping)
                continue
        match makers:
            case [ElementLoop(_, [zeros]), ElementLoop(shape, [rows])] if (
                zeros.value == Constant(0, y.dtype)
                and rows.combine == "add"
                and rows.target.indices
            ) and zeros.target.size == y.size:
                if keep is not None:
                    lowering.assign(y, y * keep.to(y.dtype))
                value_times = rows.value * scale.expand(shape).to(y.dtype)
                lowering.assign(_moved(rows.target, y), value_times, "add")
            case _:
                stays = y if keep is None else y * keep.to(y.dtype)
                if found or keep:
                    lowering.assign(y, stays + found * scale.to(y.dtype) if found else stays)
    return lowering.statements


def _stepping(
    maker: Statement, gradient: View, y: View, scale: View, keep: View | None
) -> Statement | None:
    """Rewrites `maker` to update `y` instead of storing `gradient`, or else returns None."""
    match maker:
        case Matmul(out, a, b, None) if out.size == y.size and not (y.overlaps(a) or y.overlaps(b)):
            return replace(maker, out=_moved(out, y), addend=_moved(out, y), scale=scale, keep=keep)
        case ConvolutionGradient(of_filters=View() as out, filters=filters):
            if out.memory == gradient.memory and _moved(out, y) == filters == as_images(y):
                return replace(maker, of_filters=filters, scale=scale, keep=keep)
    return None


def _moved(view: View, y: View) -> View:
    """Returns the view of the parameter `y` that corresponds to a `view` of its gradient."""
    return replace(view, memory=y.memory, offset=y.offset + view.offset)


class _Uses:
    """An index of the statements that touch each block of memory, and each parameter.

    The list of statements may grow between queries.
    """

    def __init__(self, statements: Sequence[Statement], parameters: Sequence[View]) -> None:
        self._statements, self._indexed = statements, 0
        self._positions: defaultdict[Hashable, set[int]] = defaultdict(set)
        self._vector, self._starts = parameters[0].memory, [each.offset for each in parameters]

    def _key(self, view: View) -> Hashable:
        if view.memory != self._vector:
            return view.memory
        return view.memory, bisect(self._starts, view.offset)

    def _index(self) -> None:
        for position in range(self._indexed, len(self._statements)):
            for view in (*self._statements[position].reads, *self._statements[position].writes):
                self._positions[self._key(view)].add(position)
        self._indexed = len(self._statements)

    def only_use(self, memory: Hashable) -> int | None:
        """Returns the position of the statement that touches `memory`, if there is just one."""
        self._index()
        return min(self._positions[memory]) if len(self._positions[memory]) == 1 else None

    def is_unused_after(self, parameter: View, position: int) -> bool:
        self._index()
        return all(n <= position for n in self._positions[self._key(parameter)])

    def makers(self, memory: Hashable) -> list[Statement]:
        """Returns the statements that write `memory`, if the last could be moved to the end.

        Otherwise it returns an empty list.
        """
        self._index()
        statements, touching = self._statements, sorted(self._positions[memory])
        found = [n for n in touching if any(v.memory == memory for v in statements[n].writes)]
        if not found:
            return []
        last = statements[found[-1]]
        near = (n for view in (*last.reads, *last.writes) for n in self._positions[self._key(view)])
        if any(n > found[-1] and conflict(last, statements[n]) for n in near):
            return []
        return [statements[n] for n in found]


def _fills(graph: GraphStructure, value: Value) -> bool:
    """Returns whether `value` is contiguous, and covers its whole block of memory."""
    view = View(None, *value[1:])
    return view.is_contiguous and view.size * value.dtype.itemsize == graph.sizes[value.memory]


def _begun(graph: GraphStructure, call: GradientInputs) -> tuple[Lowering, dict[int, Location]]:
    """Starts to lower `graph`, by locating its parameters and buffers and copying in its batch.

    Returns the lowering, and its table of locations, to which the caller may still add.
    """
    locations = {memory: Location(Frozen(memory)) for memory in graph.constants}
    numbers = [Constant(number, torch.float64) for number in graph.numbers]
    lowering = Lowering(graph.sizes, locations, numbers)

    def place(value: Value, view: View) -> None:
        own = Location(view.memory, view.offset - value.offset)
        is_alike = View(None, *value[1:]).is_contiguous and value.dtype == view.dtype
        if not is_alike or locations.setdefault(value.memory, own) != own:
            raise Unsupported("a buffer shares its memory, or does not lie in order")

    for value, part in zip(graph.parameters, graph.parts(call.at), strict=True):
        place(value, part)
    for name, value in graph.buffers:
        place(value, call.buffers[name] if call.is_first else lowering.new(call.buffers[name]))
    for column, value in enumerate(graph.batch, FIRST_TENSOR):
        source = dense(Argument(column), value.shape, value.dtype)
        if graph.gathers:
            indices = dense(Argument(INDICES), value.shape[:1], torch.int64)
            rows = Index(indices.unsqueeze(1, len(value.shape) - 1), source.strides[0], 2**62)
            source = source.select(0, 0).unsqueeze(0).at(rows)
        lowering.assign(lowering.view(value), source)
    return lowering, locations


def _draw(lowering: Lowering, number: int, mask: Mask) -> None:
    """Adds the statement that fills a dropout mask from the step's seed."""
    out = lowering.view(mask.value)
    low, high = (dense(Argument(SEED), (), torch.int32, half) for half in range(2))
    kept = is_kept(positions(out.size, torch.int32), low, high, number, mask.keep)
    lowering.assign(out.reshape(out.size), where(kept, Constant(1 / mask.keep, out.dtype), 0))


def _finished(lowering: Lowering, graph: GraphStructure, call: GradientInputs) -> list[View | None]:
    """Lowers the graph's operations, and returns each parameter's gradient, if it has one."""
    masks = {mask.value.memory: (number, mask) for number, mask in enumerate(graph.masks, 1)}
    for operation in graph.operations:
        for operand in operation.operands if masks else ():
            # A mask is drawn just before its first use, so that the two loops can be fused.
            if operand.memory in masks:
                _draw(lowering, *masks.pop(operand.memory))
        lowering.lower([operation])
    lowering.assign(call.loss, lowering.view(graph.loss))
    return [value and lowering.view(value) for value in graph.gradients]
