"""The kernels for control flow: the driver that runs tables of calls, and the cores' barrier."""

import sys
from dataclasses import dataclass

from fewsync.engines.compiled.kernels.function import FIRST_OF_ROW, TEAM, Function, Register
from fewsync.engines.compiled.statements import Call

ARRIVALS, ABORTED = 0, 8
"""The positions of the two integers that a team of cores shares, a cache line apart.

The first counts the arrivals at barriers, and the second tells all the cores to stop.
"""
_SPINS = 1 << 20
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


def barrier_call(cores: int) -> Call:
    """Returns a call that waits until all `cores` cores of the team have reached it."""
    return Call(_Barrier(), (), (cores,))


def _shared(f: Function, entry: int) -> Register:
    return f.offset(f.load(f.offset(f.bases, "i64", TEAM), "ptr"), "i64", entry)


def _read(f: Function, entry: int) -> Register:
    return f.emit(f"load atomic i64, {_shared(f, entry)} acquire, align 8", "i64")


@dataclass(frozen=True)
class _Barrier:
    def code(self) -> str:
        f = Function()
        cores = f.argument()
        ticket = f.emit(f"atomicrmw add {_shared(f, ARRIVALS)}, i64 1 acq_rel", "i64")
        goal = f.mul(f.add(f.binary("udiv", ticket, cores), 1), cores)

        def waits() -> Register:
            is_early = f.compare("slt", _read(f, ARRIVALS), goal)
            return f.binary("and", is_early, f.compare("eq", _read(f, ABORTED), 0))

        # After a long wait, yield the core, since the awaited thread may need it.
        with f.loop(0, waits) as tries, f.only_if(f.compare("sgt", tries.index, _SPINS)):
            f.call(_YIELD, Register("", "i32"))
        return f.code()


@dataclass(frozen=True)
class Driver:
    """The kernel that Python calls. For each row, it runs one core's part of the row's program."""

    def code(self) -> str:
        f = Function()
        rows = f.convert("inttoptr", f.argument(), "ptr")
        count, width, core = f.argument(), f.argument(), f.argument()
        with f.loop(0, count) as number:
            row = f.offset(rows, "i64", f.mul(number.index, width))
            with f.loop(1, width) as column:
                slot = f.offset(f.bases, "i64", f.add(column.index, FIRST_OF_ROW - 1))
                f.store(slot, f.load(f.offset(row, "i64", column.index), "i64"))
            table = f.load(row, "ptr")
            part = f.offset(table, "i64", f.load(f.offset(table, "i64", core), "i64"))
            with f.loop(0, f.load(part, "i64"), 1, [f.offset(part, "i64", 1)]) as call:
                (entry,) = call.values
                kernel, arguments = f.load(entry, "ptr"), f.offset(entry, "i64", 2)
                with f.only_if(f.compare("eq", _read(f, ABORTED), 0)):
                    f.emit(f"call void {kernel.name}({arguments}, {f.bases})", "void")
                length = f.load(f.offset(entry, "i64", 1), "i64")
                call.values = [f.offset(entry, "i64", length)]
        return f.code()
