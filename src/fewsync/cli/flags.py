"""The flags that `run` and `compare` share, and their conversion into settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fewsync.core.errors import InputError, unknown_name

Source = Annotated[
    str | None,
    Argument(
        help="A TOML file of settings, or the name of a recipe. Flags override its settings.",
        metavar="FILE|RECIPE",
    ),
]
Model = Annotated[
    str | None,
    Option(
        help="The name of a built-in model, or module:function for a function that "
        "builds your own. By default, the data decides."
    ),
]
Dataset = Annotated[
    str | None, Option(help="The name of a built-in data set. `fewsync list` shows the names.")
]
Data = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="The file or folder of your own data. With --dataset, it is your local copy "
        "of that data set.",
    ),
]
Target = Annotated[str | None, Option(metavar="COLUMN", help="The column to predict.")]
ClientColumn = Annotated[
    str | None, Option(metavar="COLUMN", help="The column that says which client holds each row.")
]
Task = Annotated[
    str | None,
    Option(
        help="The kind of task: classification or regression. By default, it is guessed "
        "from the target."
    ),
]
Sheet = Annotated[
    str | None, Option(metavar="NAME", help="The sheet to read, if the file is a workbook.")
]
Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The text encoding of every file, such as cp1252, or of one file, such as "
        "cork.csv=cp1252. The default is UTF-8.",
    ),
]
Header = Annotated[bool | None, Option(help="Whether a table's first row names its columns.")]
Clients = Annotated[
    int | None,
    Option(
        help="The number of clients to split the data among. By default, the data keeps "
        "its own clients, or is split among 20 if it has none."
    ),
]
ClientsPerRound = Annotated[
    int | None, Option(help="The number of clients that train in each round. By default, all do.")
]
Rounds = Annotated[
    int | None,
    Option(help="The round to stop at, counted from the start of the run. The default is 100."),
]
Device = Annotated[
    str | None, Option(help="The device to train on: cpu (the default), cuda or cuda:N.")
]
Out = Annotated[
    str | None,
    Option(
        metavar="DIR", help="The folder for the results. The default is a new folder under runs/."
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set any setting or hyperparameter, such as lr=0.05. `fewsync list` shows "
        "them all. You can repeat this flag.",
    ),
]
Resume = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="Continue the work in this folder, with its stored settings. Add --rounds "
        "to train for longer.",
    ),
]

_NO_SETTINGS = ("source", "assignments", "resume", "jobs", "vary")


def typed_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a command's arguments give. A flag overrides `--set`."""
    from fewsync.experiments.resolving import parse_assignments

    assignments = arguments["assignments"]
    given = {n: v for n, v in arguments.items() if v is not None and n not in _NO_SETTINGS}
    values = parse_assignments(assignments or []) | given
    # Keys typed as `hyperparameters.NAME` also go in that table, to mark them as the algorithm's.
    headed = parse_assignments(a for a in assignments or [] if a.startswith("hyperparameters."))
    table = {key.replace("-", "_"): values[key] for key in headed if "." not in key}
    return {"hyperparameters": table, **values} if table else values


def is_recipe(source: str) -> bool:
    """Returns whether `source` names a recipe and not a file. Raises if it can be neither."""
    from fewsync.experiments.recipes import RECIPES

    if source in RECIPES:
        return not Path(source).is_file()
    if Path(source).exists() or source.endswith(".toml") or Path(source).name != source:
        return False
    raise unknown_name("recipe", source, RECIPES)


def check_resumes_alone(source: str | None, out: str | None) -> None:
    """Raises `InputError` if `--resume` was given with a file, a recipe or `--out`."""
    if source is not None or out is not None:
        raise InputError("--resume uses the folder's own settings. Leave out the file and --out.")
