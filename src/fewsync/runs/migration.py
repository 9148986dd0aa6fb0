"""Opening what earlier releases stored. No other module knows of an older format.

Files are upgraded as they are read, and are only rewritten when their run resumes.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.version import FORMAT

_UNSET_IN_FORMAT_1: dict[str, Any] = {
    **dict.fromkeys(("privacy", "aggregator", "attack", "personal", "finetune_lr", "collate_fn")),
    "drop_last": False,
    "finetune_epochs": 0,
    "the clients' test data": None,
}
"""What an identity meant by leaving a setting out."""

SEEDED_NOISE = (
    "fewsync 0.1 drew its noise from the stored seed, so anyone can subtract it, and its folder "
    "holds the clients' details"
)


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.toml or a comparison.toml."""
    if stored.get("format_version") != 1:
        return stored
    upgraded = {name: value for name, value in stored.items() if name != "merge_clients"}
    upgraded["format_version"] = FORMAT
    if stored.get("from_python"):
        return upgraded
    # `data_version` keeps the rows that the run had for training, and for testing.
    return {"header": True, "drop_last": False, "data_version": 1} | upgraded


def header(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of run.json."""
    if stored["format_version"] > 1 or not stored["identity"]:
        return stored
    stored = stored | {"identity": _UNSET_IN_FORMAT_1 | stored["identity"]}
    if stored["identity"]["privacy"]:
        stored["not_private"] = SEEDED_NOISE
    return stored


def other_data(folder: Path) -> InputError:
    return InputError(
        f"Cannot resume {folder}: the data changed since the run began, or else fewsync 0.1 "
        "misread it, and it is now read rightly. The run can still be reported, "
        "and can still predict. If the files are as they were, start a new run."
    )


def checkpoint_fields(fields: dict[str, Any], now: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """What a checkpoint says of its run, in order to resume it."""
    if "fingerprints" in fields:
        return fields
    if "privacy" in fields["identity"]:
        raise InputError(
            f"Cannot resume {run}, which is not private: {SEEDED_NOISE}. Do not share the folder "
            "or its model. Start the run again in a new folder. This one can still be reported."
        )
    if fields["identity"].get("the data") != now["the data"]:
        raise other_data(run)
    return fields | {"identity": _UNSET_IN_FORMAT_1 | fields["identity"], "fingerprints": {}}
