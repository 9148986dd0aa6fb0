"""The kernel of an `ElementLoop`: nested loops, with the innermost vectorised where possible."""

import struct
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fewsync.engines.compiled.expressions import Apply, Constant, Expression, View
from fewsync.engines.compiled.kernels.arithmetic import OWN, compute
from fewsync.engines.compiled.kernels.function import FAULT, TYPES, Function, Register
from fewsync.engines.compiled.processor import processor
from fewsync.engines.compiled.statements import Call, ElementLoop, collapsed, is_vector

_LONG = 1024
"""A reduction of at least this length uses several vectors of partial results, so that an addition
need not wait for the previous one."""

Node = tuple[Any, ...]
"""An expression tree without sizes or values, so that similar loops share a kernel.

A node is ("operand", number), ("constant", number, element) or (function, element, *nodes).
"""


class _Operand(NamedTuple):
    element: str
    moves: bool
    """Whether the operand's address changes along the innermost axis."""
    indices: tuple[int, ...]
    is_in_memory: bool
    """Whether the kernel loads or stores the operand. If not, it lives only in a register."""


class _Assignment(NamedTuple):
    target: int
    value: Node
    combine: str | None
    is_stored: bool


def loop_call(loop: ElementLoop) -> Call:
    """Returns the call that runs `loop`. Sizes, strides and constants become its arguments."""
    loop = collapsed(loop)
    lanes = processor().lanes(torch.float32) if is_vector(loop) else 0
    if not loop.shape:
        loop = loop.map(lambda view: view.expand((1,)))
    elif not lanes and loop.shape[-1] < 8:
        axes = sorted(range(len(loop.shape)), key=lambda axis: loop.shape[axis] >= 8)
        loop = loop.map(lambda view: view.permute(*axes))
    if loop.shape[-1] >= _LONG and any(not view.strides[-1] for view in loop.writes):
        lanes *= 4
    elif loop.shape[-1] >= 16 * lanes and any(_is_slow(each.value) for each in loop.assignments):
        lanes *= 2  # Two chains of dependent instructions then overlap, which hides their latency.

    numbers: dict[View, int] = {}
    in_memory: set[View] = set()
    constants: dict[Constant, int] = {}

    def number(view: View, is_accessed: bool) -> int:
        for index in view.indices:
            number(index.positions, True)
        if is_accessed:
            in_memory.add(view)
        return numbers.setdefault(view, len(numbers))

    def node(part: Expression) -> Node:
        if isinstance(part, Apply):
            return part.name, TYPES[part.dtype], *map(node, part.operands)
        if isinstance(part, Constant):
            return "constant", constants.setdefault(part, len(constants)), TYPES[part.dtype]
        assert isinstance(part, View)
        return "operand", number(part, part not in numbers)

    assignments = []
    for view, value, combine, is_stored in loop.assignments:
        tree, is_read = node(value), combine is not None and view not in numbers
        assignments.append(
            _Assignment(number(view, is_stored or is_read), tree, combine, is_stored)
        )
    operands = tuple(
        _Operand(
            TYPES[view.dtype],
            any(each.strides[-1] for each in view.views()),
            tuple(numbers[index.positions] for index in view.indices),
            view in in_memory,
        )
        for view in numbers
    )
    elements = tuple(TYPES[constant.dtype] for constant in constants)
    views = [view for view in numbers if view in in_memory]
    integers = [*loop.shape, *map(_bits, constants)]
    for view in views:
        integers += [*view.strides, *(n for index in view.indices for n in index[1:])]
    kernel = LoopKernel(len(loop.shape), lanes, operands, elements, tuple(assignments))
    return Call(kernel, views, integers)


def _is_slow(value: Expression) -> bool:
    return isinstance(value, Apply) and (value.name in OWN or any(map(_is_slow, value.operands)))


def _bits(constant: Constant) -> int:
    if not constant.dtype.is_floating_point:
        return int(constant.value)
    return int(struct.unpack("q", struct.pack("d", constant.value))[0])


@dataclass(frozen=True)
class LoopKernel:
    """Describes a loop's kernel. Loops with equal descriptions share their machine code."""

    rank: int
    lanes: int
    operands: tuple[_Operand, ...]
    constants: tuple[str, ...]
    assignments: tuple[_Assignment, ...]

    def code(self) -> str:
        return _Writer(self).code()


class _Writer:
    def __init__(self, kernel: LoopKernel) -> None:
        self.kernel, self.f = kernel, (f := Function())
        self.operands = {n: each for n, each in enumerate(kernel.operands) if each.is_in_memory}
        self.pointers = {n: f.address() for n in self.operands}
        self.shape = [f.argument() for _ in range(kernel.rank)]
        self.constants = [self._constant(element) for element in kernel.constants]
        self.strides, self.limits = {}, {}
        for n, operand in self.operands.items():
            self.strides[n] = [f.argument() for _ in range(kernel.rank)]
            self.limits[n] = [(f.argument(), f.argument()) for _ in operand.indices]
        self.written = {each.target for each in kernel.assignments}
        # These targets stay in a register for the whole innermost loop.
        self.totals = [
            each
            for each in kernel.assignments
            if each.combine and not kernel.operands[each.target].moves
        ]

    def _constant(self, element: str) -> Register:
        value = self.f.argument()
        if element in ("float", "double"):
            value = self.f.convert("bitcast", value, "double")
        return compute(self.f, "cast", [value], element)

    def code(self) -> str:
        f = self.f
        with ExitStack() as loops:
            for axis, size in enumerate(self.shape[:-1]):
                index = loops.enter_context(f.loop(0, size)).index
                for n, operand in self.operands.items():
                    step = f.mul(index, self.strides[n][axis])
                    self.pointers[n] = f.offset(self.pointers[n], _stored(operand.element), step)
            self._innermost()
        return f.code()

    def _innermost(self) -> None:
        f, lanes, size = self.f, self.kernel.lanes, self.shape[-1]
        self.rows = {n: self._indexed(n, None) for n in self.operands}
        self.fixed: dict[Node, Register] = {}
        for each in self.kernel.assignments:
            self._hoist(each.value)
        totals = [self._identity(each) for each in self.totals]
        whole = f.binary("and", size, -lanes) if lanes else size
        with f.loop(0, whole, lanes or 1, totals) as iteration:
            iteration.values = self._body(iteration.index, None, iteration.values)
        if lanes:
            with f.loop(whole, size, lanes, iteration.values) as iteration:
                mask = f.mask(f.binary("sub", size, whole), lanes)
                iteration.values = self._body(iteration.index, mask, iteration.values)
        for (n, _, combine, _), total in zip(self.totals, iteration.values, strict=True):
            while total.lanes > 1:
                half = total.lanes // 2
                halves = [f.shuffle(total, total, range(at, at + half)) for at in (0, half)]
                total = compute(f, str(combine), halves, total.element)
            if lanes:
                total = f.emit(f"extractelement {total}, i32 0", total.element)
            both = self._load(n, self.rows[n], 0, None), total
            self._store(self.rows[n], compute(f, str(combine), both, total.element), None)

    def _identity(self, total: _Assignment) -> Register:
        """Returns the initial value of a reduction.

        A maximum or a minimum starts from the target's current value, which works for any type.
        """
        n, lanes = total.target, self.kernel.lanes
        if total.combine == "add":
            return Register("zeroinitializer", self.operands[n].element, lanes)
        return self.f.splat(self._load(n, self.rows[n], 0, None), lanes)

    def _indexed(self, n: int, at: Register | None) -> Register:
        """Returns operand `n`'s pointer with its indirect lookups applied, after a bounds check.

        If `at` is None, it applies the lookups that are constant along the innermost axis.
        Otherwise it applies the remaining lookups, at position `at` of that axis.
        """
        f, operand = self.f, self.operands[n]
        pointer = self.pointers[n] if at is None else self.rows[n]
        for source, (stride, bound) in zip(operand.indices, self.limits[n], strict=True):
            if self.operands[source].moves == (at is not None):
                place = self.pointers[source] if at is None else self._place(source, at)
                position = compute(f, "cast", [self._load(source, place, 0, None)], "i64")
                with f.only_if(is_wrong := f.compare("uge", position, bound)):
                    f.store(f.offset(f.bases, "i64", FAULT), position.constant(1))
                step = f.mul(f.select(is_wrong, position.constant(0), position), stride)
                pointer = f.offset(pointer, _stored(operand.element), step)
        return pointer

    def _place(self, n: int, at: Register) -> Register:
        step = at if self.kernel.lanes else self.f.mul(at, self.strides[n][-1])
        return self.f.offset(self._indexed(n, at), _stored(self.operands[n].element), step)

    def _load(self, n: int, place: Register, lanes: int, mask: Register | None) -> Register:
        element = self.operands[n].element
        return compute(self.f, "cast", [self.f.load(place, _stored(element), lanes, mask)], element)

    def _store(self, place: Register, value: Register, mask: Register | None) -> None:
        self.f.store(place, compute(self.f, "cast", [value], _stored(value.element)), mask)

    def _is_fixed(self, node: Node) -> bool:
        if node[0] == "operand":
            return not self.kernel.operands[node[1]].moves and node[1] not in self.written
        return node[0] == "constant" or all(map(self._is_fixed, node[2:]))

    def _hoist(self, node: Node) -> None:
        """Computes, before the innermost loop, each part of `node` that is constant within it."""

        def scalar(part: Node) -> Register:
            if part[0] == "operand":
                return self._load(part[1], self.rows[part[1]], 0, None)
            if part[0] == "constant":
                return self.constants[part[1]]
            return compute(self.f, part[0], list(map(scalar, part[2:])), part[1])

        if self._is_fixed(node):
            self.fixed[node] = self.f.splat(scalar(node), self.kernel.lanes)
        else:
            for part in node[2:]:
                self._hoist(part)

    def _body(self, at: Register, mask: Register | None, totals: list[Register]) -> list[Register]:
        """Emits the assignments at position `at`, and returns the reductions' new totals."""
        f, lanes, known = self.f, self.kernel.lanes, dict(self.fixed)
        results: list[Register] = []

        def value(node: Node) -> Register:
            if node not in known and node[0] == "operand":
                known[node] = self._load(node[1], self._place(node[1], at), lanes, mask)
            return known.get(node) or compute(f, node[0], list(map(value, node[2:])), node[1])

        for each in self.kernel.assignments:
            n, result = each.target, value(each.value)
            if each in self.totals:
                before = totals[len(results)]
                after = compute(f, str(each.combine), [before, result], result.element)
                results.append(after if mask is None else f.select(mask, after, before))
                continue
            if each.combine:
                result = compute(f, each.combine, [value(("operand", n)), result], result.element)
            known["operand", n] = result
            if each.is_stored:
                self._store(self._place(n, at), result, mask)
        return results


def _stored(element: str) -> str:
    """Returns the type that `element` has in memory, where a boolean takes a byte."""
    return "i8" if element == "i1" else element
