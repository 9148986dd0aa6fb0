"""Reads a function's bytecode, to learn what the function uses.

Source code would be easier to read, but a function from a prompt or from `exec` has none.
"""

import dis
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any, Literal, NamedTuple, TypeAlias

Lookups: TypeAlias = list[tuple[Literal[".", "[]"], Any]]
"""What follows a variable's name. ``a.b["c"]`` has the lookups ``[(".", "b"), ("[]", "c")]``."""

APPEND = (".", "append")
_READS_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_READS_VARIABLE = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}


class Variable(NamedTuple):
    """One read of a global or of a closure's variable, with the lookups that follow it."""

    name: str
    lookups: Lookups


class Import(NamedTuple):
    """One import inside a function, with the arguments that `__import__` takes."""

    name: str
    fromlist: Any
    level: int


@dataclass
class Summary:
    """What a function's code does, including the code of the functions that are nested in it."""

    instructions: list[Any] = field(default_factory=list)
    """The operations and their arguments, which comments, docstrings and formatting leave alone.
    A nested function appears as its code object."""
    names: list[str] = field(default_factory=list)
    """The names of all the attributes and globals that it reads or writes."""
    globals: list[str] = field(default_factory=list)
    """The names of the globals and the built-ins that it reads or writes."""
    reads: list[str] = field(default_factory=list)
    """The attributes that it may read. Every string counts, since it may go to `getattr`. An
    attribute that is only appended to, such as a log, does not count."""
    references: list[Variable | Import] = field(default_factory=list)
    """Each place where it takes a value from outside itself."""
    modifies: bool = False
    """Whether it assigns to an attribute of anything but `self`, or calls an in-place method."""


@cache
def summary_of(code: CodeType) -> Summary:
    """Returns the summary of `code`. The result is cached, so the caller must not change it."""
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("NOP", "EXTENDED_ARG")]
    summary = Summary(_instructions(code, steps), list(code.co_names))
    for at, step in enumerate(steps):
        operation, value = step.opname, step.argval
        if operation in _READS_VARIABLE:
            summary.references.append(Variable(value, _lookups(steps, at + 1)))
        elif operation == "IMPORT_NAME":
            summary.references.append(Import(value, steps[at - 1].argval, steps[at - 2].argval))
        elif operation in _READS_ATTRIBUTE:
            summary.reads += [] if _lookups(steps, at + 1)[:1] == [APPEND] else [value]
        elif operation == "LOAD_CONST" and isinstance(value, str):
            summary.reads.append(value)
        elif operation == "STORE_ATTR":
            summary.modifies |= "self" not in steps[at - 1].argrepr
        if operation.endswith("_GLOBAL") or operation == "LOAD_NAME":
            summary.globals.append(value)
        if operation in _READS_ATTRIBUTE or operation == "LOAD_GLOBAL":
            summary.modifies |= bool(re.fullmatch(r"setattr|[a-z]\w*[a-z]_", value))
    for nested in (summary_of(each) for each in code.co_consts if isinstance(each, CodeType)):
        summary.names += nested.names
        summary.globals += nested.globals
        summary.reads += nested.reads
        summary.references += nested.references
        summary.modifies |= nested.modifies
    return summary


def _instructions(code: CodeType, steps: list[dis.Instruction]) -> list[Any]:
    """Lists the steps with each jump's target as a step's number, since offsets move easily."""
    offsets = [step.offset for step in steps]
    found: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for step in steps:
        value: Any = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        found += step.opname, bisect_left(offsets, value) if step.opcode in dis.hasjrel else value
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return found + [bisect_left(offsets, offset) for entry in handlers for offset in entry[:3]]


def _lookups(steps: list[dis.Instruction], at: int) -> Lookups:
    """Returns the reads of attributes and of constant keys that begin at ``steps[at]``."""
    step = steps[at]
    if step.opname in _READS_ATTRIBUTE:
        return [(".", step.argval), *_lookups(steps, at + 1)]
    if step.opname == "LOAD_CONST":
        use = steps[at + 1]
        if use.opname == "BINARY_SUBSCR" or (use.opname, use.argrepr) == ("BINARY_OP", "[]"):
            return [("[]", step.argval), *_lookups(steps, at + 2)]
    return []
