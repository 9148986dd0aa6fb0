"""The flags that the commands share, and their conversion into settings."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args

from typer import Argument, Option

from fewsync.core.declarations import Declaration, declarations
from fewsync.core.errors import InputError, unknown_name
from fewsync.experiments.config import ComparisonSettings, Ranking, RunConfig

Command = TypeVar("Command", bound=Callable[..., None])

_SETTINGS = declarations(RunConfig) | declarations(ComparisonSettings) | declarations(Ranking)
OF_A_RUN = [name for name, each in declarations(RunConfig).items() if each.help.flag is not None]
OF_A_COMPARISON = [
    name
    for name, each in _SETTINGS.items()
    if each.help.flag is not None and name not in ("algorithm", "seed")
]

Source = Annotated[
    str | None,
    Argument(
        help="A TOML file of settings, or the name of a recipe. Flags override its settings.",
        metavar="FILE|RECIPE",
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


def for_settings(*names: str) -> Callable[[Command], Command]:
    """Gives a command a flag for each of these settings, made from the setting's declaration.

    The command receives their values as ``**given``. A flag that was left out is None.
    """

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(name, keyword, default=None, annotation=_flag(_SETTINGS[name]))
            for name in names
        ]
        # The command's keyword-only flags come last in its help.
        ordered = sorted([*added, *own], key=lambda parameter: parameter.kind is keyword)
        vars(command)["__signature__"] = inspect.Signature(ordered)
        return command

    return decorate


def _flag(setting: Declaration) -> Any:
    """Returns the annotation from which Typer makes a setting's flag."""
    kinds = set(get_args(setting.type) or [setting.type]) - {NoneType}
    kind = kinds.pop() if kinds in ({int}, {bool}) else str  # The setting checks its own text.
    has_default = setting.default is not None and kind is not bool
    text = setting.help.text + (f" The default is {setting.default}." if has_default else "")
    return Annotated[kind | None, Option(metavar=setting.help.flag or None, help=text)]


def typed_settings(given: Mapping[str, Any], assignments: list[str] | None) -> dict[str, Any]:
    """Returns the settings that flags and `--set` give. A flag overrides `--set`."""
    from fewsync.experiments.resolving import parse_assignments

    flagged = {name: value for name, value in given.items() if value is not None}
    values = parse_assignments(assignments or []) | flagged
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
