"""The part of a checkpoint that differs between ranks. Each rank writes and reads its own file."""

import logging
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator  # type: ignore[import-untyped]

from fewsync.core.errors import InputError
from fewsync.core.files import replace_file
from fewsync.core.state import State, prefixed, under
from fewsync.distributed.checkpoints import local_weights, rewind_to_last_sync, set_local_weights

logger = logging.getLogger("fewsync")


def save_rank_state(accelerator: Accelerator, folder: Path, *others: Any) -> None:
    """Saves this rank's weights, optimizers and gradient scaler, and the state of any `others`."""
    state = {
        "weights": _local_weights(accelerator),
        "parts": [part.state_dict() for part in (*_parts(accelerator), *others)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(_file(accelerator, folder), lambda partial: torch.save(state, partial))
    # Rank 0 must not go on to delete an older checkpoint until this one is whole.
    accelerator.wait_for_everyone()


def load_rank_state(accelerator: Accelerator, folder: Path, *others: Any) -> None:
    """Loads this rank's file, or resumes from the last sync if the number of ranks has changed."""
    file, size = _file(accelerator, folder), accelerator.num_processes
    saved_files = sorted(folder.glob("fewsync_rank_*_of_*.pt"))
    resized = saved_files and not any(f.name.endswith(f"_of_{size}.pt") for f in saved_files)
    if resized:
        file = saved_files[accelerator.process_index % len(saved_files)]
    elif not file.exists():
        raise InputError(
            f"Rank {accelerator.process_index} cannot resume: {file} is missing. It needs a full "
            "checkpoint that fewsync saved. From any other, load the model and start a new run."
        )
    state = torch.load(file, map_location="cpu", weights_only=True)
    if resized:
        _rewind_all(accelerator, state["parts"])
    for position, prepared in enumerate(accelerator._optimizers):
        set_local_weights(prepared.optimizer._model, under(str(position), state["weights"]))
    for part, saved in zip((*_parts(accelerator), *others), state["parts"], strict=True):
        part.load_state_dict(saved)


def _rewind_all(accelerator: Accelerator, parts: list[Any]) -> None:
    for prepared, saved in zip(accelerator._optimizers, parts, strict=False):
        if (algorithm := prepared.optimizer._algorithm).pools_memory:
            raise InputError(
                f"{type(algorithm).__name__} must resume on as many ranks as saved it."
            )
        if (dropped := rewind_to_last_sync(saved)) and accelerator.is_main_process:
            logger.warning(
                "fewsync: the number of ranks has changed, so they go on from the last sync. "
                "Steps dropped: %d.",
                dropped,
            )


def _file(accelerator: Accelerator, folder: Path) -> Path:
    return folder / f"fewsync_rank_{accelerator.process_index}_of_{accelerator.num_processes}.pt"


def _parts(accelerator: Accelerator) -> list[Any]:
    return [*accelerator._optimizers, *filter(None, [accelerator.scaler])]


def _local_weights(accelerator: Accelerator) -> State:
    weights: State = {}
    for position, prepared in enumerate(accelerator._optimizers):
        weights |= prefixed(str(position), local_weights(prepared.optimizer._model))
    return weights
