"""The files that runs and comparisons leave, read and checked."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, NonNegativeInt, ValidationError

from fewsync.core.errors import InputError
from fewsync.core.version import FORMAT

_LARGEST_FILE = 1 << 30

Model = TypeVar("Model", bound=BaseModel)


class Header(BaseModel):
    """run.json."""

    format_version: int = FORMAT
    identity: dict[str, Any] = {}


class Client(BaseModel):
    name: str
    examples: NonNegativeInt
    classes: list[NonNegativeInt] | None = None
    accuracy: float | None = None
    loss: float | None = None


class Outcome(BaseModel):
    """outcome.json."""

    diverged: bool = False
    message: str | None = None
    class_names: list[str] = []
    client_measure: str | None = None
    clients: list[Client] = []


class Trial(BaseModel):
    settings: dict[str, Any]
    score: float | None


class Search(BaseModel):
    trials: list[Trial]
    winner: dict[str, Any] | None = None
    edges: list[str] = []


class Tuning(BaseModel):
    """tuning.json."""

    measure: Literal["validation_loss", "validation_accuracy"]
    rounds: int
    methods: dict[str, Search]


@contextmanager
def blamed_on(place: object) -> Iterator[None]:
    """Turn the errors that malformed contents cause into one that names `place`."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {place}: {error.strerror}.") from error
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}".strip()
        raise InputError(f"{place} is damaged: {cause}.") from error
    except KeyError as error:
        raise InputError(f"{place} is damaged: {error} is missing.") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"{place} is damaged: {error}") from error


def _text(path: Path) -> str:
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path} is over 1 GiB, which is more than a report reads.")
    return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, model: type[Model]) -> Model:
    """An absent file counts as an empty object."""
    with blamed_on(path):
        return model.model_validate(json.loads(_text(path)) if path.exists() else {})


def read_toml(path: Path) -> dict[str, Any]:
    with blamed_on(path):
        return tomllib.loads(_text(path)) if path.exists() else {}


def read_records(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a history, but for a last one that the run is still writing."""
    with blamed_on(path):
        lines = _text(path).split("\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except ValueError as error:
            if number < len(lines):
                raise InputError(f"{path} is damaged: line {number} is not JSON.") from error
