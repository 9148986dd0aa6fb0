"""What a private run may share, and the folder that holds all the rest.

A private run writes its complete files into `private/`, which only its owner can open. Beside that
folder go public copies, which hold only the entries listed in this module. An entry that is added
to a file later therefore stays private until someone adds it to one of these lists.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError
from fewsync.runs.files import HEADER, PRIVATE

WITHHELD = "withheld"

_OF_A_RECORD = {"round", "epsilon", "privacy", "clip"}
_OF_A_HEADER = {"format_version", "fewsync", "torch", "noise_multiplier", "privacy", "not_private"}
_OF_AN_OUTCOME = {"rounds", "diverged"}
_SETTINGS = {
    *("format_version", "label", "recipe", "seed", "rounds", "eval_every", "hyperparameters"),
    *("dataset", "target", "client_column", "task", "header", "test_share", "validation_share"),
    *("clients", "max_clients", "partition", "dirichlet_alpha", "shards_per_client"),
    *("model", "the model's structure", "algorithm", "aggregator", "attack", "personal"),
    *("clients_per_round", "local_epochs", "local_steps", "batch_size", "drop_last", "weighting"),
    *("lr_decay", "lr_schedule", "drop_rate", "compression", "augment", "crop_padding", "autocast"),
    *("client_test", "client_test_share", "finetune_epochs", "finetune_lr", "patience"),
    *("attack_scale", "attack.scale", "evaluate_test", "loss", "collate_fn"),
    *("attack_clients", "attack.clients", "data_version", "diagnostics", "tensorboard"),
    *("lora", "lora.ranks", "at real sites"),
    *("engine", "workers", "memory_budget", "device", "checkpoint_every"),
}
_FAMILIES = ("privacy", "algorithm.")
_CODE = ("model", "algorithm", "aggregator")
_BY_CLIENT = ("local_epochs", "local_steps")
_PATHS = ("data", "schema", "start_from")


def public_record(record: Mapping[str, Any], has_public_test: bool) -> dict[str, Any]:
    """Returns the entries of a round's record that may be shared.

    These include scores on a published test set, which depend only on the model, and so are covered
    by ε.
    """
    scores = ("test_loss", "test_accuracy") if has_public_test else ()
    return {name: value for name, value in record.items() if name in _OF_A_RECORD or name in scores}


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a configuration or an identity that may be shared.

    Paths are withheld, because a path may name a person or a site. So is local work that differs
    by client, because it may follow from the clients' sizes.
    """
    shared = {n: v for n, v in settings.items() if n in _SETTINGS or n.startswith(_FAMILIES)}
    shared |= {name: Path(shared[name]).name for name in _CODE if isinstance(shared.get(name), str)}
    shared |= {name: WITHHELD for name in _BY_CLIENT if isinstance(shared.get(name), list)}
    # Keep these keys with a placeholder, or the file would describe a run on other data.
    paths = (name for name in _PATHS if settings.get(name))
    return shared | {name: WITHHELD for name in paths if name != "data" or "dataset" not in shared}


def public_header(header: Mapping[str, Any]) -> dict[str, Any]:
    shared = {name: value for name, value in header.items() if name in _OF_A_HEADER}
    return shared | {"identity": public_settings(header["identity"])}


def public_outcome(outcome: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in outcome.items() if name in _OF_AN_OUTCOME}


def private_folder(folder: Path) -> Path:
    """Creates and returns `private/` inside `folder`, closed to everyone but its owner."""
    path = folder / PRIVATE
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        path.chmod(0o700)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}.") from error
    return path


def whole(folder: Path) -> Path:
    """Returns the folder with a run's complete files: its `private/` if readable, else `folder`."""
    return folder / PRIVATE if os.access(folder / PRIVATE / HEADER, os.R_OK) else folder
