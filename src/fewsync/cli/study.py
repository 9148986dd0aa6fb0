"""The `fewsync study` command, whose subcommands are made from the functions in `fewsync.studies`.

A function's signature gives each flag its type and default, and its docstring gives the help. To
add a setting to a study, you therefore edit only the study's function.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, get_origin, get_type_hints

import typer
from typer.core import TyperCommand

from fewsync.cli.messages import errors_as_messages, say
from fewsync.core.declarations import documented_arguments

_STUDIES = {
    "escape": "Measure how the time to escape a minimum depends on its sharpness.",
    "saddle": "Measure how far runs move from a saddle point.\n\n"
    "The displacement is measured along each eigenvector of the Hessian.",
    "local-vs-minibatch": "Find where local steps beat one large batch per round.\n\n"
    "The study sweeps the workers M, the local steps K and the rounds R in turn. While it sweeps "
    "one, the other two stay at the middle values of their lists.",
    "heavy-tails": "Count SGD's failures under heavy-tailed noise.\n\n"
    "The study compares runs with and without gradient clipping.",
}
_OUT = typer.Option(
    metavar="DIR", help="The folder for the results. The default is a new folder under runs/."
)


class _StudyCommand(TyperCommand):
    """Stands in for a study's command until the study is chosen, because studies import torch."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        single = typer.Typer(add_completion=False, rich_markup_mode=None)
        single.command(self.name, help=self.help)(_command(str(self.name)))
        return typer.main.get_command(single).make_context(*args, **kwargs)


app = typer.Typer(
    help="Test a claim of Hou et al., or of Cheng and Glasgow.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
for _name, _help in _STUDIES.items():
    app.command(_name, cls=_StudyCommand, help=_help)(lambda: None)


def _command(name: str) -> Callable[..., None]:
    """Returns a function that runs the study `name`, with a signature that Typer can read."""
    from fewsync import studies
    from fewsync.core.output import new_folder
    from fewsync.studies.output import folder_of

    function = getattr(studies, name.replace("-", "_"))

    def run(*, out: Annotated[Path | None, _OUT] = None, **settings: Any) -> None:
        with errors_as_messages():
            if out is not None:  # A folder that cannot be used should fail before the work.
                files = [f"{name}.{kind}" for kind in ("csv", "png", "pdf", "json")]
                folder_of(name, out).claim(files)
            study = function(**settings, progress=True)
            say(study.summary)
            paths = study.save(out or new_folder(name))
        say(f"\nSaved in {paths[0].parent}: {', '.join(path.name for path in paths)}")

    flags = [*_flags(function), inspect.signature(run).parameters["out"]]
    vars(run)["__signature__"] = inspect.Signature(flags)
    return run


def _flags(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters of a study's function, annotated as Typer's options."""
    helps = documented_arguments(function)
    types, flags = get_type_hints(function), []
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "progress":
            continue
        kind, default, option = types[name], parameter.default, typer.Option(help=helps.get(name))
        if get_origin(kind) is Sequence:
            kind, default = Any, ",".join(map(str, default))
            option = typer.Option(help=helps.get(name), parser=_values, metavar="A,B,...")
        flags.append(parameter.replace(annotation=Annotated[kind, option], default=default))
    return flags


def _values(text: str) -> list[int | float | str]:
    """Parses a list such as ``1,2,4``. The study checks the values later."""
    return [_typed(word) for word in text.replace(",", " ").split()]


def _typed(word: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return word
