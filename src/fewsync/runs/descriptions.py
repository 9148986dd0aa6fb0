"""The files that describe a run: its header, its configuration and how it ended."""

import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, NonNegativeInt, ValidationError

import fewsync.migration as migration
from fewsync.core.errors import InputError
from fewsync.core.files import replace_text
from fewsync.core.version import FORMAT, check_format
from fewsync.runs.files import CONFIG, HEADER, OUTCOME, blamed_on, check_size
from fewsync.runs.private import public_outcome, whole

Schema = TypeVar("Schema", bound=BaseModel)


class Header(BaseModel):
    """The contents of run.json. `identity` holds what must stay the same when the run resumes."""

    format_version: int = FORMAT
    identity: dict[str, Any] = {}
    noise_multiplier: float | None = None
    not_private: str | None = None
    """Why the run's ε is no guarantee."""
    caution: str | None = None
    """What is wrong with the scores that an earlier release recorded."""

    @property
    def privacy_unit(self) -> str | None:
        """What the run's ε protects, "client" or "example", or None if it has no privacy."""
        return self.identity.get("privacy.unit", "client") if "privacy" in self.identity else None


class ClientOutcome(BaseModel):
    """One client's size, classes and final scores."""

    name: str
    examples: NonNegativeInt
    classes: list[NonNegativeInt] | dict[NonNegativeInt, NonNegativeInt] | None = None
    """The client's number of examples in each class.

    If there are many classes, this is a dict of only those that the client has.
    """
    loss: float | None = None
    accuracy: float | None = None


class Outcome(BaseModel):
    """The contents of outcome.json, which says how a run ended."""

    rounds: int | None = None
    """The run's `rounds` setting at the time when it ended."""
    diverged: bool = False
    message: str | None = None
    class_names: list[str] = []
    client_measure: str | None = None
    clients: list[ClientOutcome] = []


def _text(path: Path) -> str:
    check_size(path)
    return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, schema: type[Schema]) -> Schema:
    """Reads a JSON file, and validates it against `schema`. A missing file counts as ``{}``."""
    with blamed_on(path):
        try:
            return schema.model_validate(json.loads(_text(path)) if path.exists() else {})
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise ValueError(f"{where} {problem['msg']}.".strip()) from error


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a stored TOML file, and upgrades its settings to the current format."""
    with blamed_on(path):
        values = tomllib.loads(_text(path))
        check_format(values.get("format_version", FORMAT), path)
    return migration.settings(values)


def read_header(folder: Path) -> Header:
    """Reads a run's header, upgraded to the current format, without the settings that are None."""
    header = read_json(folder / HEADER, Header)
    check_format(header.format_version, folder)
    header = Header(**migration.header(header.model_dump()))
    identity = {name: value for name, value in header.identity.items() if value is not None}
    return header.model_copy(update={"identity": identity})


def read_data_fingerprint(folder: Path) -> object:
    identity = read_header(whole(folder)).identity
    if "the data" not in identity:
        raise InputError(f"{folder / HEADER} is missing or damaged: it does not identify the data.")
    return identity["the data"]


def config_path(folder: Path) -> Path:
    return whole(folder) / CONFIG


def has_config(folder: Path) -> bool:
    """Returns whether the run has a config file. A run made from Python has none."""
    return config_path(folder).is_file()


def read_config(folder: Path) -> dict[str, Any]:
    if not has_config(folder):
        raise InputError(f"There is no run to resume in {folder}: it has no {CONFIG}.")
    return read_toml(config_path(folder))


def read_outcome(folder: Path) -> Outcome:
    return read_json(folder / OUTCOME, Outcome)


def finished_outcome(folder: Path, rounds: int) -> Outcome | None:
    """Returns the outcome if the run has ended with this `rounds` setting, and otherwise None.

    A damaged outcome also gives None, since resuming the run writes it again.
    """
    try:
        outcome = read_outcome(folder)
    except InputError:
        return None
    return outcome if outcome.rounds == rounds else None


def write_outcome(folder: Path, outcome: Outcome) -> None:
    """Writes a run's outcome.

    A private run also gets a public copy, with only what it may share.
    """
    values = outcome.model_dump()
    replace_text(whole(folder) / OUTCOME, json.dumps(values) + "\n")
    if whole(folder) != folder:
        replace_text(folder / OUTCOME, json.dumps(public_outcome(values)) + "\n")
