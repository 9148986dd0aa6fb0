"""Prints statements, to show what lowering and the passes have made of a model."""

from collections.abc import Hashable, Iterator, Sequence

from fewsync.engines.compiled.expressions import (
    Apply,
    Constant,
    Constants,
    Expression,
    ScratchBuffer,
    View,
)
from fewsync.engines.compiled.statements import (
    BlockLoop,
    Call,
    ElementLoop,
    Matmul,
    Statement,
    Transform,
)


def as_text(statements: Sequence[Statement]) -> str:
    """Returns `statements` as text.

    ``t3+64[8, 16]`` is a view of shape [8, 16] that starts at element 64 of scratch buffer 3.
    """
    return "\n".join(_Printer().lines(statements))


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def lines(self, statements: Sequence[Statement]) -> Iterator[str]:
        for statement in statements:
            yield from self._lines_of(statement)

    def _lines_of(self, statement: Statement) -> Iterator[str]:
        text = self._text
        match statement:
            case BlockLoop(count, _, body):
                yield f"block loop {count}:"
                yield from (f"  {line}" for line in self.lines(body))
            case ElementLoop(shape, assignments):
                yield f"loop {list(shape)}:"
                for target, value, combine, _ in assignments:
                    yield f"  {self._place(target)} {combine or ''}= {text(value, False)}"
            case Matmul(out, a, b, addend, scale, keep):
                result, product = text(out), f"{text(a)} @ {text(b)}"
                terms = (scale, product), (keep, addend and text(addend))
                parts = (f"{text(by)} * {term}" if by else term for by, term in terms if term)
                yield f"{result} = {' + '.join(parts)}"
            case Transform(out, source, _, _, adds):
                yield f"{text(out)} {'add' * adds}= transform({text(source)})"
            case Call(kernel, operands):
                yield f"{type(kernel).__name__}({', '.join(map(text, operands))})"
            case _:
                results, given = (
                    ", ".join(map(text, v)) for v in (statement.writes, statement.reads)
                )
                yield f"{results} = {type(statement).__name__}({given})"

    def _place(self, view: View) -> str:
        name = "table" if isinstance(view.memory, Constants) else str(view.memory)
        if isinstance(view.memory, ScratchBuffer):
            name = f"t{self._numbers.setdefault(view.memory, len(self._numbers))}"
        indices = "".join(f"@({self._place(index.positions)})" for index in view.indices)
        return name + (f"+{view.offset}" if view.offset else "") + indices

    def _text(self, value: Expression, with_shape: bool = True) -> str:
        if isinstance(value, Constant):
            return f"{value.value:g}"
        if isinstance(value, Apply):
            return f"{value.name}({', '.join(self._text(x, with_shape) for x in value.operands)})"
        assert isinstance(value, View)
        return self._place(value) + (str(list(value.shape)) if with_shape else "")
