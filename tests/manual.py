"""Checks the examples in a manual against the installed fewsync, through what users can call.

`Manual` takes the root of any checkout, so the manual of an earlier release can be held against
today's code. Each check writes into the current folder, which should be an empty one.
"""

import ast
import doctest
import importlib
import inspect
import json
import re
import shlex
import shutil
import sys
import textwrap
import types
import typing
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import typer
from typer.testing import CliRunner

import fewsync
from fewsync.cli import app

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.S | re.M)


class Manual:
    """The README, the pages in docs/, and the docstrings from which the reference is built."""

    def __init__(self, root):
        self.root = Path(root)
        docs = self.root / "docs"
        self.pages = [self.root / "README.md", *sorted([*docs.glob("*.md"), *docs.glob("*.ipynb")])]

    def checks(self):
        """Yields a name and a function for each kind of example that each page has."""
        for page in self.pages:
            text = text_of(page)
            for kind, check, examples in (
                ("python", run_programs, blocks(text, "python")),
                ("fragments", check_fragments, [*blocks(text, "py"), *python_in_prose(text)]),
                ("toml", check_settings_files, blocks(text, "toml")),
                ("commands", partial(check_commands, root=self.root), command_lines(text)),
                ("flags", check_flags, commands_in_prose(text)),
            ):
                if examples:
                    yield f"{page.name}-{kind}", partial(check, examples)

    def docstrings(self):
        """Yields the module, the name and the text of each docstring that has an example.

        They are read from the source, so that listing them imports no extra.
        """

        def within(node, name):
            if ">>> " in (text := ast.get_docstring(node) or ""):
                yield name, text
            for child in node.body:
                if isinstance(child, ast.ClassDef | ast.FunctionDef):
                    yield from within(child, f"{name}.{child.name}")

        for path in sorted((self.root / "src").rglob("*.py")):
            if ">>> " in (source := text_of(path)):
                parts = path.relative_to(self.root / "src").with_suffix("").parts
                module = ".".join(parts).removesuffix(".__init__")
                yield from ((module, *found) for found in within(ast.parse(source), module))


def text_of(path):
    """Returns a file's text. A notebook has a test of its own, so its cells become fragments."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return text
    forms = {"markdown": "{}", "code": "```py\n{}\n```"}
    cells = json.loads(text)["cells"]
    return "\n\n".join(forms[cell["cell_type"]].format("".join(cell["source"])) for cell in cells)


def blocks(text, language):
    return [textwrap.dedent(body) for marked, body in _BLOCK.findall(text) if marked == language]


def _code_in_prose(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", text))]


def python_in_prose(text):
    """Returns the spans that name a part of fewsync. `fewsync.NAME` stands for any name."""
    spans = _code_in_prose(text)
    return [span for span in spans if re.match(r"(help\()?fewsync\.(?!NAME\b)\w", span)]


def commands_in_prose(text):
    return [span for span in _code_in_prose(text) if span.startswith("fewsync ")]


def command_lines(text):
    lines = "".join(blocks(text, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@contextmanager
def _script():
    """Yields the globals of a new module, which dataclasses and pickles can find by its name."""
    script = sys.modules["example"] = types.ModuleType("example")
    try:
        yield vars(script)
    finally:
        del sys.modules["example"]


def run_programs(programs):
    """Runs a page's `python` blocks in order, as one script."""
    with _script() as names:
        for number, program in enumerate(programs, 1):
            exec(compile(program, f"<python block {number}>", "exec"), names)


def run_docstring(module, text):
    """Runs a doctest. One under `Examples:` is for users to paste, so it starts with no names."""
    with _script() as names:
        if "Examples:" not in text:
            names.update(vars(importlib.import_module(module)))
        test = doctest.DocTestParser().get_doctest(text, {}, module, None, 0)
        test.globs = names
        try:
            doctest.DebugRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
        except doctest.UnexpectedException as failure:
            raise failure from failure.exc_info[1]
        except doctest.DocTestFailure as failure:
            source, want = failure.example.source, failure.example.want
            raise AssertionError(f">>> {source}{failure.got}is not\n{want}") from None


def check_fragments(fragments):
    """Checks Python that cannot run alone: fewsync's names must exist, and calls must fit them."""
    reader = _Reader()
    for fragment in fragments:
        is_entry_of_a_dict = re.match(r'"[^"]*": ', fragment)
        reader.visit(ast.parse("{" + fragment + "}" if is_entry_of_a_dict else fragment))


class _Instance(typing.NamedTuple):
    """Stands for an object that a fragment would make."""

    cls: type


class _Reader(ast.NodeVisitor):
    """Follows fewsync's objects through code. A visit returns the object, or None for any other."""

    def __init__(self):
        self._names = {"fewsync": fewsync}

    def visit_ImportFrom(self, node):
        if node.module.partition(".")[0] == "fewsync":
            for alias in node.names:
                module = importlib.import_module(node.module)
                self._names[alias.asname or alias.name] = getattr(module, alias.name)

    def visit_Assign(self, node):
        value = self.visit(node.value)
        for target in node.targets:
            if isinstance(target, ast.Name):
                self._names[target.id] = value
            else:
                self.visit(target)

    def visit_Name(self, node):
        return self._names.get(node.id)

    def visit_Attribute(self, node):
        owner = self.visit(node.value)
        if not isinstance(owner, _Instance):
            return None if owner is None else getattr(owner, node.attr)
        member = getattr(owner.cls, node.attr, None)
        is_there = hasattr(owner.cls, node.attr) or _sets(owner.cls, node.attr)
        assert is_there, f"A {owner.cls.__name__} has no {node.attr}."
        return types.MethodType(member, owner) if inspect.isfunction(member) else None

    def visit_Call(self, node):
        for argument in (*node.args, *node.keywords):
            self.visit(argument)
        if not callable(function := self.visit(node.func)):
            return None
        _check_arguments(function, node)
        if inspect.isclass(function):
            return _Instance(function)
        returned = inspect.signature(function).return_annotation
        is_ours = inspect.isclass(returned) and returned.__module__.startswith("fewsync")
        return _Instance(returned) if is_ours else None


def _sets(cls, name):
    """Returns whether `name` is a field of `cls`, or an attribute that a constructor sets."""
    constructors = filter(inspect.isfunction, (base.__init__ for base in cls.__mro__))
    fields = getattr(cls, "__dataclass_fields__", ())
    return name in fields or any(name in each.__code__.co_names for each in constructors)


def _check_arguments(function, call):
    signature = inspect.signature(function)
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    shown = [each for each in call.args if not re.match(r"\*|\.\.\.", ast.unparse(each))]
    is_whole = len(shown) + len(keywords) == len(call.args) + len(call.keywords)
    try:
        (signature.bind if is_whole else signature.bind_partial)(*shown, **keywords)
    except TypeError as error:
        raise AssertionError(f"{ast.unparse(call)}: {error}") from None
    if inspect.isclass(function):
        # Any keyword binds to ``**options``, so look for a base class that takes it.
        taken = {name for base in function.__mro__ for name in _parameters(base.__init__)}
        unknown = keywords.keys() - taken
        assert not unknown, f"{ast.unparse(call)}: no constructor takes {sorted(unknown)}"


def _parameters(function):
    return inspect.signature(function).parameters


def check_settings_files(files):
    """Checks a page's `toml` blocks. A comparison takes every key that a single run takes."""
    for number, text in enumerate(files, 1):
        Path(f"block-{number}.toml").write_text(text, encoding="utf-8")
        _check_settings(["compare", f"block-{number}.toml"])


def check_flags(spans):
    """Checks commands in a sentence, which may lack arguments: subcommands and flags must exist."""
    for span in spans:
        command, arguments = _subcommand(shlex.split(span)[1:])
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        unknown = {word.partition("=")[0] for word in arguments if word.startswith("--")} - flags
        assert unknown <= {"--help"}, f"{span}: no such flag as {sorted(unknown)}"


def check_commands(lines, root):
    """Checks a page's `sh` lines in order. Each must parse, and runs for as long as that is cheap.

    A command on the built-in digits or on a table trains for two rounds. A comparison, or a command
    on a published data set, stops once its settings have been accepted.
    """
    shutil.copytree(root / "examples", "examples")
    _write_the_readers_files()
    for line in lines:
        absent = [word for word in line if word.startswith("examples/") and not Path(word).exists()]
        assert not absent, f"{shlex.join(line)}: {absent} does not exist"
        if "fewsync" not in line:
            continue
        words = line[line.index("fewsync") + 1 :]
        command, arguments = _subcommand(words)
        command.make_context("fewsync", list(arguments))
        if words[0] == "predict" and any("serve" in each for each in lines):
            continue  # The model would come from a study at real sites.
        if words[0] in ("list", "predict", "schema"):
            _run(words)
        elif words[0] in ("run", "compare") and "--resume" not in words:
            if words[0] == "run" and not _names_a_data_set(words):
                _run([*words, "--rounds", "2"])
            else:
                _check_settings(words)


def _write_the_readers_files():
    """Writes the tables and the Python file that the manual supposes its reader to have."""
    rows = [
        f"{'ab'[n % 2]},{'xyz'[n % 3]},{n * 1.5},{'yes' if n % 5 < 2 else 'no'}" for n in range(60)
    ]
    Path("hospitals").mkdir()
    for name in ("patients", "new", "new-hospital", "hospitals/cork", "hospitals/oslo"):
        Path(f"{name}.csv").write_text("\n".join(["site,hospital,dose,outcome", *rows]))
    Path("mine.py").write_text(
        "import fewsync, torch\n"
        "rule = signed = fewsync.Composed()\n"
        "def build(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
        "def adapted():\n"
        "    import peft\n"
        "    return peft.get_peft_model(build(), peft.LoraConfig(r=8, target_modules=['1']))\n"
    )


def _subcommand(words):
    """Returns the command that the first of `words` name, and the words that remain."""
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, f"fewsync has no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def _names_a_data_set(words):
    """Returns whether the command has --dataset, or a recipe or a file that may name one."""
    return "--dataset" in words or any(not word.startswith("-") for word in words[1:2])


def _run(words, code=0):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == code, f"fewsync {shlex.join(words)}\n{result.output}"
    return result.output


def _check_settings(words):
    """Points the command at data that is not there. Settings are checked before data is read."""
    default = [] if "--data" in words or _names_a_data_set(words) else ["--dataset", "digits"]
    output = _run([*words, *default, "--device", "cpu", "--data", "absent-data"], code=2)
    assert "absent-data" in output, f"fewsync {shlex.join(words)}\n{output}"
