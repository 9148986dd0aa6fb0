"""Reads settings from TOML files and flags, and merges those layers into a checked `RunConfig`."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import fewsync.migration as migration
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.algorithms.interface import Algorithm, has_client_models
from fewsync.core.declarations import declarations
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.version import check_format
from fewsync.data.options import encodings_as_text
from fewsync.experiments.config import YIELDING, RunConfig, anchored, names_in
from fewsync.experiments.parts import assembled, part_declarations
from fewsync.experiments.user_code import find_algorithm
from fewsync.simulation.training import LOCAL_WORK

DECLARED = declarations(RunConfig) | part_declarations()
"""The settings of a run that `fewsync list` shows."""
KEYS = {*DECLARED, *(field.name for field in fields(RunConfig))} - {"parts"}
"""Every key of a run's TOML file."""
RESERVED = {key for key in KEYS if not key.startswith(YIELDING)}
"""The keys that mean the command's setting, even if the algorithm has a field of that name."""
FREE = {key for key, setting in DECLARED.items() if setting.help.free_on_resume}
"""The settings that may change when a run resumes."""

_MAX_FILE_BYTES = 1 << 20


def read_file(path: Path) -> dict[str, Any]:
    """Returns the settings in a TOML file. Paths in the file are relative to the file's folder."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, so it is no configuration file.")
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    if isinstance(version := values.get("format_version"), int):
        check_format(version, path)
    return anchored(migration.settings(values), path.parent)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses ``KEY=VALUE`` pairs into a dict.

    A value is read as TOML if possible, and otherwise as plain text. The value ``none`` unsets a
    key.
    """
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as lr=0.05, not {assignment!r}.")
        values[key.removeprefix("hyperparameters.")] = _typed(text)
    return values


def _typed(text: str) -> Any:
    words = {"none": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (int, float, lambda text: tomllib.loads(f"value = {text}")["value"]):
        try:
            return parse(text)
        except ValueError:
            continue
    is_list = text.startswith("[") and text.endswith("]")  # but no TOML, as in [.1, .3] or [a, b]
    return [_typed(item) for item in names_in(text)] if is_list else text


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges layers of settings into one flat dict. A later layer overrides an earlier one."""
    values: dict[str, Any] = {}
    for layer in layers:
        flat = {key.replace("-", "_"): value for key, value in layer.items()}
        if isinstance(flat.get("hyperparameters"), dict):
            flat |= flat.pop("hyperparameters")
        if len(given := LOCAL_WORK & set(flat)) == 1:
            values.pop((LOCAL_WORK - given).pop(), None)
        values |= flat
    return values


def resolve(*layers: Mapping[str, Any]) -> RunConfig:
    """Merges layers of settings into a checked `RunConfig`.

    A later layer overrides an earlier one. A key that is not a setting of the command is taken as a
    hyperparameter of the algorithm.
    """
    values = merged(*layers)
    reference = values.get("algorithm")
    own = KEYS - claimed_by(reference) if type(reference) is str else KEYS
    hyperparameters = {name: values.pop(name) for name in list(values) if name not in own}
    values.setdefault(
        "hyperparameters", {n: v for n, v in hyperparameters.items() if v is not None}
    )
    if values.get("dataset") is None and values.get("data") is None:
        values["dataset"] = "digits"
    config = RunConfig.of(values | {"encoding": encodings_as_text(values.get("encoding"))})

    known = [field.name for field in fields(find_algorithm(config.algorithm, {}))]
    for key in hyperparameters:
        if key not in known:
            raise _unknown_key(key, config.algorithm, known)
    assembled(config.as_written())  # for its checks
    is_personal = config.personal or config.finetune_epochs or config.client_test_share
    is_personal = is_personal or config.lora == "fedsa"
    algorithm = algorithm_of(config)
    # The baseline `alone` has only clients' models, but must leave the others' data as it is.
    has_both = has_client_models(algorithm) and algorithm.has_server_model
    if (has_both or is_personal) and config.client_test is None:
        return replace(config, client_test=True)
    return config


def algorithm_of(config: RunConfig) -> Algorithm:
    return find_algorithm(config.algorithm, config.hyperparameters)


def claimed_by(algorithm: str) -> set[str]:
    """Returns the command's keys that yield to settings of the algorithm with the same names."""
    return (KEYS - RESERVED) & {field.name for field in fields(find_algorithm(algorithm, {}))}


def _unknown_key(key: str, algorithm: str, known: list[str]) -> InputError:
    if key == "alpha":
        return InputError(f"{algorithm} has no alpha. Did you mean 'dirichlet_alpha'?")
    if key == "learning_rate" or "." in key:
        return InputError(f"Unknown setting {key!r}. {algorithm} takes: {', '.join(known)}.")
    if any(key == field.name for cls in ALGORITHMS.values() for field in fields(cls)):
        return InputError(f"{algorithm} has no {key}. It takes: {', '.join(known)}.")
    return unknown_name("setting", key, [*KEYS, *known])
