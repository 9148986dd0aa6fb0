"""The package has no import cycle. Imports in functions and under `TYPE_CHECKING` count too."""

import ast
from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"


def imports_in(file: Path, package: tuple[str, ...], modules: Collection[str]) -> Iterator[str]:
    """Yields the modules that `file` imports. `from a import b` means `a.b` if that is a module."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            base = ".".join(filter(None, [*start, node.module]))
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else base for name in names)


def find_cycle(root: Path) -> list[str]:
    """Returns one cycle under `root`, in which each module imports the next, or an empty list."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for file in root.rglob("*.py")
    }
    assert files
    graph = {
        name: set(imports_in(file, file.parent.relative_to(root).parts, files))
        for name, file in files.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_the_package_has_no_import_cycle():
    cycle = find_cycle(SOURCE)
    assert not cycle, " imports ".join(cycle)


def test_a_cycle_through_lazy_imports_is_found(tmp_path):
    package = tmp_path / "p"
    package.mkdir()
    (package / "a.py").write_text("def f():\n    from p import b\n")
    (package / "b.py").write_text("if TYPE_CHECKING:\n    from .c import C\n")
    (package / "c.py").write_text("import p.a\n")
    assert set(find_cycle(tmp_path)) == {"p.a", "p.b", "p.c"}
