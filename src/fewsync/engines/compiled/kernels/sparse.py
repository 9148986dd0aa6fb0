"""Products with the gradient that max-pooling leaves, of which most is zero.

One kernel lists the entries that are not, row by row, and another visits only those.
"""

from dataclasses import dataclass

from fewsync.engines.compiled.kernels.function import Function, Register


def _at(f: Function, start: Register, element: str, number: Register | int) -> Register:
    return f.load(f.offset(start, element, number), element)


@dataclass(frozen=True)
class ListKernel:
    """From a gradient ``[windows, channels]``, and which of its `taps` each window's maximum was.

    `by_channel`: a list for each channel, which holds ``places[window, tap]``. Otherwise a list for
    each (window, tap), which holds ``places[channel]``. Each list has room for all.
    """

    element: str
    taps: int
    by_channel: bool

    def code(self) -> str:
        f = Function()
        gradient, winners, places, counts, listed, values = (f.address() for _ in range(6))
        windows, channels = f.argument(), f.argument()

        def append(source: Register, place: Register, end: Register) -> Register:
            """It always writes, and moves on unless the value is 0, so there is no branch."""
            value = _at(f, gradient, self.element, source)
            f.store(f.offset(values, self.element, end), value)
            f.store(f.offset(listed, "i32", end), f.convert("trunc", place, "i32"))
            return f.add(end, f.convert("zext", f.compare("une", value, 0), "i64"))

        def tap(window: Register, source: Register) -> Register:
            winner = f.convert("zext", _at(f, winners, "i32", source), "i64")
            return f.add(f.mul(window, self.taps), winner)

        if self.by_channel:
            with f.loop(0, channels) as channel:
                with f.loop(0, windows, 1, [f.mul(channel.index, windows)]) as window:
                    source = f.add(f.mul(window.index, channels), channel.index)
                    place = _at(f, places, "i64", tap(window.index, source))
                    window.values = [append(source, place, window.values[0])]
                f.store(f.offset(counts, "i64", channel.index), window.values[0])
            return f.code()
        with f.loop(0, f.mul(windows, self.taps)) as row:
            f.store(f.offset(counts, "i64", row.index), f.mul(row.index, channels))
        with f.loop(0, channels) as channel, f.loop(0, windows) as window:
            source = f.add(f.mul(window.index, channels), channel.index)
            end = f.offset(counts, "i64", tap(window.index, source))
            place = _at(f, places, "i64", channel.index)
            f.store(end, append(source, place, f.load(end, "i64")))
        return f.code()


@dataclass(frozen=True)
class SparseKernel:
    """out[rows[r] + ·] += Σ value · b[place + ·], over list r, for some vectors of each row."""

    element: str
    lanes: int
    out_vectors: tuple[int, ...]
    b_vectors: tuple[int, ...]

    def code(self) -> str:
        f, element, lanes = Function(), self.element, self.lanes
        out, b, rows, counts, listed, values = (f.address() for _ in range(6))
        lists, room = f.argument(), f.argument()
        with f.loop(0, lists) as row:
            start = f.offset(out, element, _at(f, rows, "i64", row.index))
            places = [f.offset(start, element, n) for n in self.out_vectors]
            sums = [Register("zeroinitializer", element, lanes)] * len(places)
            end = _at(f, counts, "i64", row.index)
            with f.loop(f.mul(row.index, room), end, 1, sums) as entry:
                value = f.splat(_at(f, values, element, entry.index), lanes)
                place = f.convert("zext", _at(f, listed, "i32", entry.index), "i64")
                source = f.offset(b, element, place)
                vectors = (
                    f.load(f.offset(source, element, n), element, lanes) for n in self.b_vectors
                )
                pairs = zip(vectors, entry.values, strict=True)
                entry.values = [f.add(f.mul(vector, value), total) for vector, total in pairs]
            for place, total in zip(places, entry.values, strict=True):
                f.store(place, f.add(f.load(place, element, lanes), total))
        return f.code()
