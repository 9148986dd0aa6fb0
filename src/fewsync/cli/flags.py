"""The flags that `run` and `compare` share, and the settings that they add up to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fewsync.core.errors import InputError, unknown_name

Source = Annotated[
    str | None,
    Argument(
        help="A TOML file of settings, or a recipe. Flags override it.", metavar="FILE|RECIPE"
    ),
]
Model = Annotated[str | None, Option(help="A name, or module:function.")]
Dataset = Annotated[str | None, Option(help="A data set's name.")]
Data = Annotated[
    str | None, Option(metavar="PATH", help="Your copy of that set, or else your own data.")
]
Target = Annotated[str | None, Option(metavar="COLUMN", help="The column to predict.")]
ClientColumn = Annotated[str | None, Option(metavar="COLUMN", help="Who holds each row.")]
Task = Annotated[str | None, Option(help="classification or regression. Else a guess.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="A workbook's sheet.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Such as cp1252, or cork.csv=cp1252. Else UTF-8.")
]
Header = Annotated[bool | None, Option(help="Whether a table's first row names its columns.")]
Clients = Annotated[int | None, Option(help="How many clients share the data.")]
ClientsPerRound = Annotated[int | None, Option(help="How many train in a round.")]
Rounds = Annotated[int | None, Option(help="The round to stop at.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.")]
Out = Annotated[str | None, Option(metavar="DIR", help="Else a new folder under runs/.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting, such as lr=0.05. Repeatable."),
]
Resume = Annotated[Path | None, Option(metavar="DIR", help="Carry on. Add --rounds to extend.")]

_NO_SETTINGS = ("source", "assignments", "resume", "jobs", "vary")


def typed_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among a command's arguments. A flag wins over `--set`."""
    from fewsync.experiments.config import parse_assignments

    assignments = arguments["assignments"]
    given = {n: v for n, v in arguments.items() if v is not None and n not in _NO_SETTINGS}
    values = parse_assignments(assignments or []) | given
    # Kept under their heading too, which says that they are meant for the algorithm.
    headed = parse_assignments(a for a in assignments or [] if a.startswith("hyperparameters."))
    table = {key.replace("-", "_"): values[key] for key in headed if "." not in key}
    return {"hyperparameters": table, **values} if table else values


def is_recipe(source: str) -> bool:
    """Otherwise it is a file."""
    from fewsync.experiments.recipes import RECIPES

    if source in RECIPES:
        return not Path(source).is_file()
    if Path(source).exists() or source.endswith(".toml") or Path(source).name != source:
        return False
    raise unknown_name("recipe", source, RECIPES)


def check_resumes_alone(source: str | None, out: str | None) -> None:
    if source is not None or out is not None:
        raise InputError("--resume uses the folder's own settings. Leave out the file and --out.")
