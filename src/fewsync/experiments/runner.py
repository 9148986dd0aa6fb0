"""Turns a configuration into the arguments of `simulate`, and into the files that describe it."""

import tomllib
import zlib
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import tomli_w

import fewsync.migration as migration
from fewsync import data
from fewsync.core.declarations import declarations
from fewsync.core.errors import InputError
from fewsync.core.output import new_folder
from fewsync.core.version import __version__
from fewsync.data.encoder import Encoder
from fewsync.experiments.config import PARTS, RunConfig, anchored
from fewsync.experiments.outcome import Roster
from fewsync.experiments.parts import assembled, privacy_of
from fewsync.experiments.prepared import PreparedRun
from fewsync.experiments.problem import Problem
from fewsync.experiments.resolving import FREE, KEYS, algorithm_of, resolve
from fewsync.experiments.trained import encoder_text, weights_file
from fewsync.experiments.user_code import imported, is_code
from fewsync.runs.descriptions import config_path, read_config, read_header
from fewsync.runs.files import PRIVATE, settings_in
from fewsync.runs.private import public_settings, whole
from fewsync.simulation.fingerprint import fingerprint
from fewsync.simulation.training import Training


def data_name(config: RunConfig) -> str:
    return config.dataset or Path(config.data or "").name


def method_name(config: RunConfig) -> str:
    return config.label or Path(config.algorithm).name


def folder_for(config: RunConfig, subject: str) -> Path:
    """Returns the `out` folder, or else a new path named after the data and `subject`."""
    if config.out is not None:
        return Path(config.out).expanduser()
    # The name of a private file could give someone away.
    name = PRIVATE if privacy_of(config.parts) and not config.dataset else data_name(config)
    return new_folder(f"{name} {subject}")


def stored_config(folder: Path, changes: Mapping[str, Any]) -> RunConfig:
    """Returns the configuration of the run in `folder`, with `changes` applied.

    Raises `InputError` if a change would make it a different run.
    """
    migration.check_no_seeded_noise(folder)
    if "at real sites" in read_header(folder).identity:
        raise InputError(f"{folder} is a run of real sites. Repeat its `fewsync serve` command.")
    if read_header(folder).identity.get("privacy") and whole(folder) == folder:
        raise InputError(f"Cannot resume {folder} without its {PRIVATE} folder.")
    stored = anchored(read_config(folder), config_path(folder).parent)
    with settings_in(config_path(folder)):
        before = resolve(stored).located()
    after = resolve(stored, changes).located()
    for name in KEYS - FREE:
        if before.as_written().get(name) != after.as_written().get(name):
            raise InputError(
                f"A resumed run cannot change its {name}, only: {', '.join(sorted(FREE))}."
            )
    return after


def start_fingerprint(config: RunConfig) -> dict[str, int]:
    """Returns the checksum of the weights that `start_from` names, if it is set."""
    if not config.start_from:
        return {}
    return {
        "the run that start_from names": zlib.crc32(weights_file(config.start_from).read_bytes())
    }


def config_text(config: RunConfig) -> str:
    """Returns the settings as TOML, defaults included.

    A later change to a default then cannot change this run.
    """
    values = replace(config, out=None).as_written()
    if not is_code(config.algorithm):
        algorithm = algorithm_of(config)
        every = {field.name: getattr(algorithm, field.name) for field in fields(algorithm)}
        values["hyperparameters"] = {n: v for n, v in every.items() if v is not None}
    header = f"# Written by fewsync {__version__}. Run it again with: fewsync run FILE\n"
    return header + tomli_w.dumps(values)


def training_options(config: RunConfig) -> dict[str, Any]:
    """Returns the arguments of `simulate` that `config` gives without its data."""
    objects = assembled(config.as_written())
    plain = {name: getattr(config, name) for name in declarations(Training)}
    return plain | {name: objects[name] for name in PARTS}


def prepared(problem: Problem) -> PreparedRun:
    """Returns the run that trains `problem` as its configuration says."""
    config, splits = problem.config, problem.splits
    options = {
        **training_options(config),
        "loss": problem.loss,
        "augment": data.FlipCrop(config.crop_padding) if config.augment else None,
        "test": problem.test if config.evaluate_test else None,
        "validation": problem.validation,
        "client_test": problem.client_test,
        "device": config.device,
    }
    if options["privacy"] and not options["privacy"].repeatable and config.patience:
        raise InputError(
            "patience would choose the model by its loss on the clients' own rows, which has no "
            "noise, so ε would not cover it. Leave patience out, and set rounds."
        )
    roster = Roster([str(name) for name in splits.class_names or range(splits.classes or 0)])
    if splits.owners and config.partition == "natural":
        roster = roster._replace(client_names=splits.owners.names, test_owners=splits.owners.test)
    return PreparedRun(
        problem.model,
        problem.clients,
        algorithm_of(config),
        options,
        roster,
        stored_fields(config, splits.encoder)
        | {"has_public_test": config.dataset is not None and splits.owners is None},
        config.tensorboard,
        has_loaded_weights=bool(config.start_from),
    )


def stored_fields(config: RunConfig, encoder: Encoder | None) -> dict[str, Any]:
    """Returns the fields by which a `RunFolder` also stores the command's config and encoder."""
    config = config.located()
    if config.algorithm != method_name(config):  # so that reports do not show a whole path
        config = replace(config, label=method_name(config))
    found, toml = start_fingerprint(config), config_text(config)
    if config.model and is_code(config.model):
        found["the function that builds the model"] = fingerprint(imported(config.model))
    return {
        "config": toml,
        "public_config": tomli_w.dumps(public_settings(tomllib.loads(toml))),
        "encoder": encoder_text(encoder) if encoder else None,
        "fingerprints": found,
    }
