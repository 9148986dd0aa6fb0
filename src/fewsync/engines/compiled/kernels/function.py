"""A small builder of functions in LLVM IR.

It writes the text itself, because `llvmlite.ir` takes several times as long to produce the same
text. Every process would pay for that, since a kernel's text is also its key in the disk cache.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

NAME = "KERNEL"
ABSOLUTE, FAULT, WORKSPACE, TEAM, FIRST_OF_ROW = range(5)
"""The slots of `bases`, the table of base addresses that every kernel receives.

`ABSOLUTE` holds zero, so that an offset from it is an absolute address. A kernel sets `FAULT` if an
index is out of range. `WORKSPACE` points to the scratch buffers, and `TEAM` to the integers that a
team of cores shares. The current row's arguments start at `FIRST_OF_ROW`.
"""
TYPES = {
    torch.bool: "i1",
    torch.uint8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float64: "double",
}
_SUFFIXES = {"float": "f32", "double": "f64"}


class Register(NamedTuple):
    """A value in LLVM IR: a scalar, or a vector whose lanes have the type `element`."""

    name: str
    element: str
    lanes: int = 0
    """The length of the vector, or 0 for a scalar."""

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in _SUFFIXES

    @property
    def suffix(self) -> str:
        """The type as it is spelt in the names of LLVM's intrinsics, such as "v8f32"."""
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.element, self.element)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def constant(self, value: float) -> "Register":
        """Returns `value` as a constant of this register's type."""
        text = str(int(value)) if not self.is_float else _hexadecimal(value, self.element)
        return self._replace(name=f"splat ({self.element} {text})" if self.lanes else text)


def _hexadecimal(value: float, element: str) -> str:
    if element == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", value).hex()


Integer = Register | int


def integer(value: Integer) -> Register:
    return value if isinstance(value, Register) else Register(str(value), "i64")


@dataclass
class Iteration:
    """The index of a loop, and the values that it carries from one iteration to the next.

    In the loop's body, assign the next iteration's values to `values`. After the loop, `values`
    holds the final ones.
    """

    index: Register
    values: list[Register]


class Function:
    """Builds the source of ``void kernel(i64* arguments, i64* bases)``.

    Most methods append instructions, and return the register that holds the result.
    """

    def __init__(self) -> None:
        self._lines, self._declared = ["entry:"], dict[str, None]()
        self._block, self._names, self._arguments = "entry", 0, 0
        self.bases = Register("%bases", "ptr")

    def code(self) -> str:
        attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        head = f"define void @{NAME}(ptr %arguments, ptr %bases) {attributes} {{"
        return "\n".join([*self._declared, head, *self._lines, "ret void", "}"])

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def emit(self, instruction: str, element: str, lanes: int = 0) -> Register:
        name = f"%{self._name()}"
        self._lines.append(instruction if element == "void" else f"{name} = {instruction}")
        return Register(name, element, lanes)

    def argument(self) -> Register:
        """Reads the kernel's next argument, as an integer."""
        self._arguments += 1
        place = self.offset(Register("%arguments", "ptr"), "i64", self._arguments - 1)
        return self.load(place, "i64")

    def address(self) -> Register:
        """Reads a pointer from the next two arguments: a slot of `bases`, and a byte offset."""
        base = self.load(self.offset(self.bases, "i64", self.argument()), "ptr")
        return self.offset(base, "i8", self.argument())

    def offset(self, pointer: Register, element: str, count: Integer) -> Register:
        return self.emit(f"getelementptr {element}, {pointer}, {integer(count)}", "ptr")

    def call(self, name: str, like: Register, *operands: Register) -> Register:
        """Calls the external function `name`, whose result has the type of `like`."""
        types = ", ".join(operand.type for operand in operands)
        self._declared[f"declare {like.type} @{name}({types})"] = None
        listed = ", ".join(map(str, operands))
        return self.emit(f"call {like.type} @{name}({listed})", like.element, like.lanes)

    def load(
        self, pointer: Register, element: str, lanes: int = 0, mask: Register | None = None
    ) -> Register:
        zero = Register("zeroinitializer", element, lanes)
        if mask is None:
            return self.emit(f"load {zero.type}, {pointer}, align 1", element, lanes)
        name = f"llvm.masked.load.{zero.suffix}.p0"
        return self.call(name, zero, pointer, Register("1", "i32"), mask, zero)

    def store(self, pointer: Register, value: Register, mask: Register | None = None) -> None:
        if mask is None:
            self.emit(f"store {value}, {pointer}, align 1", "void")
        else:
            name = f"llvm.masked.store.{value.suffix}.p0"
            self.call(name, Register("", "void"), value, pointer, Register("1", "i32"), mask)

    def prefetch(self, pointer: Register) -> None:
        """Asks for a cache line to be brought into the L2 cache. Any address is allowed."""
        options = (Register(str(n), "i32") for n in (0, 2, 1))
        self.call("llvm.prefetch.p0", Register("", "void"), pointer, *options)

    def binary(self, name: str, a: Integer, b: Register | float) -> Register:
        """Emits a binary instruction, such as "add".

        LLVM may contract float instructions into a fused multiply-add, but may not reorder them.
        """
        a = integer(a)
        b = b if isinstance(b, Register) else a.constant(b)
        name = f"f{name} contract" if a.is_float else name
        return self.emit(f"{name} {a}, {b.name}", a.element, a.lanes)

    def add(self, a: Integer, b: Register | float) -> Register:
        return self.binary("add", a, b)

    def mul(self, a: Integer, b: Register | float) -> Register:
        return self.binary("mul", a, b)

    def compare(self, predicate: str, a: Register, b: Register | float) -> Register:
        b = b if isinstance(b, Register) else a.constant(b)
        return self.emit(
            f"{'f' if a.is_float else 'i'}cmp {predicate} {a}, {b.name}", "i1", a.lanes
        )

    def select(self, condition: Register, yes: Register, no: Register) -> Register:
        return self.emit(f"select {condition}, {yes}, {no}", yes.element, yes.lanes)

    def minimum(self, a: Register, b: Register) -> Register:
        return self.select(self.compare("slt", a, b), a, b)

    def convert(self, how: str, value: Register, element: str) -> Register:
        result = Register("", element, value.lanes)
        return self.emit(f"{how} {value} to {result.type}", element, value.lanes)

    def shuffle(self, a: Register, b: Register, picks: Sequence[int]) -> Register:
        listed = ", ".join(f"i32 {pick}" for pick in picks)
        return self.emit(
            f"shufflevector {a}, {b}, <{len(picks)} x i32> <{listed}>", a.element, len(picks)
        )

    def splat(self, scalar: Register, lanes: int) -> Register:
        """Returns a vector with `scalar` in every lane, or `scalar` itself if `lanes` is 0."""
        if not lanes:
            return scalar
        one = self.emit(
            f"insertelement <1 x {scalar.element}> poison, {scalar}, i32 0", scalar.element, 1
        )
        return self.shuffle(one, one, [0] * lanes)

    def mask(self, count: Register, lanes: int) -> Register:
        """Returns a mask that selects the first `count` lanes."""
        listed = ", ".join(f"i32 {lane}" for lane in range(lanes))
        limit = self.splat(self.convert("trunc", count, "i32"), lanes)
        return self.compare("slt", Register(f"<{listed}>", "i32", lanes), limit)

    @contextmanager
    def loop(
        self,
        start: Integer,
        stop: Integer | Callable[[], Register],
        step: Integer = 1,
        values: Sequence[Register] = (),
    ) -> Iterator[Iteration]:
        """Emits a loop around the code of the `with` block, carrying `values` between iterations.

        `stop` is either the index to stop before, or a function that emits the condition to go on.
        """
        head, body, end = (self._name() for _ in range(3))
        firsts, before = [integer(start), *values], self._block
        self._lines += [f"br label %{head}", f"{head}:"]
        at = len(self._lines)
        index, *carried = (self.emit("phi", first.element, first.lanes) for first in firsts)
        goes_on = stop() if callable(stop) else self.compare("slt", index, integer(stop))
        self._lines += [f"br {goes_on}, label %{body}, label %{end}", f"{body}:"]
        self._block, iteration = body, Iteration(index, list(carried))
        yield iteration
        nexts = [self.add(index, integer(step)), *iteration.values]
        for number, (first, later) in enumerate(zip(firsts, nexts, strict=True)):
            sources = f"[{first.name}, %{before}], [{later.name}, %{self._block}]"
            self._lines[at + number] += f" {first.type} {sources}"
        self._lines += [f"br label %{head}", f"{end}:"]
        self._block, iteration.values = end, carried

    @contextmanager
    def only_if(self, condition: Register) -> Iterator[None]:
        """Makes the code of the `with` block run only if `condition` is true."""
        body, end = self._name(), self._name()
        self._lines += [f"br {condition}, label %{body}, label %{end}", f"{body}:"]
        self._block = body
        yield
        self._lines += [f"br label %{end}", f"{end}:"]
        self._block = end
