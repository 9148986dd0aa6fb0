"""What a finished run leaves for later use: its weights, and how its examples were encoded."""

import filecmp
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from torch import nn

import fewsync.migration as migration
from fewsync.adapters.batch import CPU
from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, preserved_generators, seed_globals
from fewsync.core.storage import load_weights, omitted_weights, read_metadata
from fewsync.core.version import FORMAT, check_format
from fewsync.data.encoder import Encoder
from fewsync.runs.comparison import ComparisonFolder
from fewsync.runs.descriptions import (
    finished_outcome,
    has_config,
    read_config,
    read_header,
    read_json,
    read_outcome,
)
from fewsync.runs.discovery import runs_inside
from fewsync.runs.files import ENCODER, MODEL, blamed_on

SAVED = "predictor"


class _Versioned(BaseModel):
    format_version: int = FORMAT


class _Stored(_Versioned):
    encoder: Encoder


class SavedPredictor(_Versioned):
    """What `Predictor.save` stores beside the weights, in the metadata of their file."""

    encoder: Encoder | None
    code: str
    """The model's class. It is only ever shown, and never imported."""
    architecture: dict[str, Any] | None
    """The model's layers, or None if only the user's code can build it."""
    tied: list[list[str]]
    """Groups of names in the state dict that are one tensor."""
    outputs: list[float] | None
    """The model's outputs for made-up inputs, which a restored model must give to `tolerance`."""
    tolerance: float
    checksum: int
    parameters_checksum: int


def read_saved(folder: Path) -> SavedPredictor | None:
    """Returns the predictor that was saved in `folder`, or None for any other folder."""
    path = folder / MODEL
    if has_config(folder) or not path.is_file() or not (text := read_metadata(path).get(SAVED)):
        return None
    with blamed_on(path):
        values = json.loads(text)
        check_format(_Versioned.model_validate(values).format_version, path)
        return SavedPredictor.model_validate(values)


def encoder_text(encoder: Encoder) -> str:
    return json.dumps({"format_version": FORMAT, "encoder": asdict(encoder)}) + "\n"


def encoder_in(text: str) -> Encoder:
    """Returns the encoder that `encoder_text` was given."""
    return _Stored.model_validate(json.loads(text)).encoder


def check_trained(folder: Path) -> None:
    """Raises `InputError` unless `folder` holds one finished run with a usable model."""
    if runs := runs_inside(folder):
        kind = "is a comparison" if ComparisonFolder(folder).has_plan() else "is a folder of runs"
        raise InputError(f"{folder} {kind}. Name one of its runs, such as {runs[0]}.")
    if has_config(folder):
        if finished_outcome(folder, read_config(folder).get("rounds", 0)) is None:
            raise InputError(f"{folder} is unfinished. Finish it with: {_resuming(folder)}")
    elif not (folder / MODEL).is_file():
        hint = f" Did you mean {folder / 'model'}?" * (folder / "model" / MODEL).is_file()
        raise InputError(f"{folder} is not the folder of a finished run: it has no {MODEL}.{hint}")
    if read_outcome(folder).diverged:
        raise InputError(f"{folder} diverged, so its model is of no use.")


def read_encoder(folder: Path) -> Encoder:
    """Returns the encoder of a run that the command made."""
    path = folder / ENCODER
    if not path.exists():
        raise migration.no_encoder(folder, read_config(folder))
    check_format(read_json(path, _Versioned).format_version, path)
    return read_json(path, _Stored).encoder


def check_whole_model(folder: Path) -> None:
    """Refuses a run whose saved model has personal tensors that were never trained."""
    header = read_header(folder)
    if header.identity.get("algorithm") == "Alone":
        raise InputError(f"In {folder}, each client trained alone, so there is no one model.")
    if "personal" not in header.identity:
        return
    if "at real sites" in header.identity:
        raise InputError(
            f"The personal tensors of {folder} stayed at the sites, so it has no one trained "
            "model. Each site has its own, in the folder model/ inside the site's folder."
        )
    if header.privacy_unit == "client":
        raise InputError(
            f"{folder} is a private run with personal tensors, which stayed with the clients, so "
            "it has no one trained model. From Python, use "
            "fewsync.Predictor(result.client_model(client), splits.encoder)."
        )
    migration.check_personal_tensors(header.format_version, folder)


def starting_encoder(start_from: str) -> Encoder | None:
    """Returns the encoder of the run or saved predictor that `start_from` names.

    Returns None for bare weights or a run made from Python, which do not record how their data was
    encoded.
    """
    source = Path(start_from).expanduser()
    if not source.exists():
        raise InputError(f"start_from names {source}, but there is no such run or file.")
    if not source.is_dir():
        return None
    if saved := read_saved(source):
        return saved.encoder
    check_trained(source)
    return read_encoder(source) if has_config(source) else None


def was_trained_on(start_from: str, data: str) -> bool:
    """Returns whether these weights, or any they started from, were trained on `data` or a copy."""
    given = Path(data).expanduser().resolve()
    used = ((run / c["data"]).resolve() for run, c in _lineage(start_from) if c.get("data"))
    return any(
        path == given or (path.is_file() and given.is_file() and filecmp.cmp(path, given, False))
        for path in used
    )


def has_public_encoder(start_from: str) -> bool:
    """Returns whether a run's encoder is known to come from a schema or a built-in data set."""
    for run, config in _lineage(start_from):
        header, earlier = read_header(run), config.get("start_from")
        if config.get("schema") or ("privacy" in header.identity and not header.not_private):
            return True
        if not earlier or (run / earlier).is_file():  # Bare weights bring no encoder.
            return "dataset" in config
    return False


def _lineage(start_from: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields the run that holds these weights, then the run that it started from, and so on."""
    source, seen = Path(start_from).expanduser().resolve(), set()
    while (run := source.parent if source.is_file() else source) not in seen and has_config(run):
        seen.add(run)
        config = read_config(run)
        yield run, config
        if not config.get("start_from"):
            return
        source = (run / config["start_from"]).resolve()


def load_start(model: nn.Module, start_from: str, encoder: Encoder | None) -> None:
    """Loads the weights of `start_from` into `model`, unless that run used another encoder."""
    if starting_encoder(start_from) not in (None, encoder):
        raise InputError(
            f"{start_from} encodes its data otherwise than this comparison. Set start_from for "
            "the whole comparison."
        )
    load_weights(model, weights_file(start_from))


@contextmanager
def seeded_for(weights: Path | None, seed: int = 0) -> Iterator[None]:
    """Seeds the generators for building a model, into which the file `weights` will be loaded.

    If that file omits frozen weights, the seed of its own run replaces `seed`, to draw them again.
    """
    if weights is not None and (omitted := omitted_weights(weights)) is not None:
        seed = omitted.seed
    with preserved_generators():
        seed_globals(derive(seed, Purpose.WEIGHTS), CPU)
        yield


def weights_file(start_from: str) -> Path:
    source = Path(start_from).expanduser()
    return source / MODEL if source.is_dir() else source


def _resuming(folder: Path) -> str:
    return f"fewsync run --resume {shlex.quote(str(folder))}"
