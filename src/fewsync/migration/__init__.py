"""Opens the files that fewsync 0.1 stored, which are in format 1.

Files are upgraded as they are read, and are only rewritten when their run resumes. This module has
what a report needs, so it must not import torch. Resuming also needs these submodules:

    rows          how a run chose its rows for training and for testing
    comparisons   how a comparison recognised its code and its data
    optimizer     the state dict of a `LocalOptimizer`
    strategy      the checkpoint of a Flower `Strategy`
"""

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.version import FORMAT

_UNSET: dict[str, Any] = {
    **dict.fromkeys(("privacy", "aggregator", "attack", "personal", "finetune_lr", "collate_fn")),
    "drop_last": False,
    "finetune_epochs": 0,
    "the clients' test data": None,
}
"""The value of each setting that a format 1 identity may leave out."""

_ADDED: dict[str, Any] = {"lora": None}
"""The value, in a run that does not record it, of each setting that was added within format 2."""

_NEVER_GIVEN = ("seed", "progress", "checkpoint", "resume", "distributed")
"""The arguments of `simulate` whose defaults a plan stored, though `compare` does not take them."""

_PLAIN_TUNING = {"confirm_rounds": 0, "stop_trials": False}
"""In format 1, every trial ran to its end, and the best one won."""

_SEEDED_NOISE = (
    "fewsync 0.1 drew its noise from the stored seed, so anyone can subtract it, and its folder "
    "holds the clients' details"
)
_UNTRAINED_PERSONAL = (
    "fewsync 0.1 scored the server, and any client that had not yet trained, with personal tensors "
    "that were never trained"
)


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrades the contents of a config.toml or a comparison.toml."""
    if stored.get("format_version") != 1:
        return stored
    upgraded = {name: value for name, value in stored.items() if name != "merge_clients"}
    upgraded["format_version"] = FORMAT
    if stored.get("from_python"):
        if isinstance(options := stored.get("settings"), dict):
            kept = {name: value for name, value in options.items() if name not in _NEVER_GIVEN}
            upgraded["settings"] = _PLAIN_TUNING | kept
        return upgraded
    if "trials" in stored:
        upgraded = _PLAIN_TUNING | upgraded
    # `data_version` keeps the rows that the run had for training, and for testing.
    return {"header": True, "drop_last": False, "data_version": 1} | upgraded


def header(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrades the contents of a run.json."""
    if stored["format_version"] > 1 or not stored["identity"]:
        return stored
    identity = _UNSET | stored["identity"]
    if identity["personal"]:
        stored = stored | {"caution": _UNTRAINED_PERSONAL}
    if not identity["privacy"]:
        return stored | {"identity": identity}
    identity["privacy.repeatable"] = True
    return stored | {"identity": identity, "not_private": _SEEDED_NOISE}


def checkpoint_fields(fields: dict[str, Any], now: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """Upgrades the fields of a checkpoint whose run is about to resume with the identity `now`.

    A format 1 checkpoint has no fingerprints of code, so the run adopts those of the program that
    first resumes it.
    """
    fields = fields | {"identity": _ADDED | fields["identity"]}
    if "fingerprints" in fields:
        return fields
    identity = _UNSET | fields["identity"]
    if identity["privacy"]:
        raise _not_private(run)
    if identity["the data"] != now["the data"]:
        raise other_data(run)
    return fields | {"identity": identity, "fingerprints": {}}


def check_no_seeded_noise(folder: Path) -> None:
    """Refuses to resume a private run or comparison of format 1, before its data is read."""
    for depth in (0, 3, 4):  # A run; a comparison; a comparison with `vary`.
        for path in folder.glob("*/" * depth + "run.json"):
            stored = {}
            with suppress(OSError, ValueError):  # Its next reader will name the damage.
                stored = json.loads(path.read_bytes())
            match stored:
                case {"format_version": 1, "identity": {"privacy": str()}}:
                    raise _not_private(folder)


def _not_private(folder: Path) -> InputError:
    return InputError(
        f"Cannot resume {folder}, which is not private: {_SEEDED_NOISE}. Do not share the folder "
        "or its models. Start a new run in another folder. You can still report this one."
    )


def other_data(folder: Path) -> InputError:
    """Returns the error for a format 1 run whose data no longer has the same checksum."""
    return InputError(
        f"Cannot resume {folder}: the data changed since the run began, or else fewsync 0.1 "
        "misread it, and it is now read rightly. If the files are as they were, start a new run in "
        "another folder. You can still report this one."
    )


def check_personal_tensors(version: int, run: Path) -> None:
    """Refuses a format 1 model with personal tensors, since those were saved untrained."""
    if version == 1:
        raise InputError(
            f"fewsync 0.1 left the personal tensors of the model in {run} untrained. This fills "
            f"them in, and trains no further: fewsync run --resume {shlex.quote(str(run))}"
        )


def no_encoder(run: Path, config: Mapping[str, Any]) -> InputError:
    """Returns the error for an early run that was stored without an encoder.json."""
    return InputError(
        f"{run} does not record how its examples were encoded, so it needs its training data once "
        f"more ({config.get('data') or config.get('dataset')}). This adds encoder.json, and trains "
        f"no further: fewsync run --resume {shlex.quote(str(run))}\n"
        "Add --data PATH if the data has moved."
    )
