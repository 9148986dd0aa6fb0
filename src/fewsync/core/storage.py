"""Reads and writes tensors and checkpoints as safetensors files. Nothing is pickled."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.core.files import replace_file
from fewsync.core.state import State, is_dense
from fewsync.core.version import FORMAT, __version__, check_format


def versions() -> dict[str, int | str]:
    return {"format_version": FORMAT, "fewsync": __version__, "torch": torch.__version__}


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    """Returns the CRC-32 of the tensors' bytes, continuing from the checksum `start`."""
    for tensor in tensors:
        if not is_dense(tensor):
            entries = tensor.to_sparse().coalesce()
            tensor, start = entries.values(), checksum([entries.indices()], start)
        flat = tensor.detach().cpu().contiguous().view(-1)
        start = zlib.crc32(flat.view(torch.uint8).numpy().data, start) if len(flat) else start
    return start


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Writes `tensors` to a safetensors file, atomically."""
    from safetensors.torch import save_file

    separate, seen = {}, set()
    for name, tensor in tensors.items():
        # The format has no notion of tensors that share memory, as tied weights do.
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    replace_file(path, lambda partial: save_file(separate, partial, metadata))


def load_weights(model: nn.Module, path: Path) -> None:
    """Loads a safetensors file into `model`.

    Raises `InputError` if it is damaged or does not fit.
    """
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged, or not safetensors: {error}") from error
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model: {error}") from error


def save_checkpoint(path: Path, tensors: State, fields: Mapping[str, Any]) -> None:
    """Writes `tensors` and the JSON `fields` to one file, with a checksum of both."""
    text = json.dumps(fields)
    metadata = {name: str(value) for name, value in versions().items()}
    save_tensors(path, tensors, metadata | {"fields": text, "crc32": _seal(tensors, text)})


def load_checkpoint(path: Path) -> tuple[State, dict[str, Any]]:
    """Returns a checkpoint's tensors and fields, after checking its format and its checksum."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(int(metadata["format_version"]), path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        intact = metadata["crc32"] == _seal(tensors, metadata["fields"])
    except InputError:
        raise
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is no fewsync checkpoint: {error}") from error
    if not intact:
        raise InputError(f"{path} is damaged: its checksum does not match.")
    return tensors, json.loads(metadata["fields"])


def load_part(path: Path, prefix: str) -> tuple[State, dict[str, Any]]:
    """Returns the tensors of a checkpoint whose names start with `prefix`, and its fields."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {n: file.get_tensor(n) for n in names}, json.loads(file.metadata()["fields"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is no fewsync checkpoint: {error}") from error


def _seal(tensors: State, text: str) -> str:
    return str(checksum((tensors[name] for name in sorted(tensors)), zlib.crc32(text.encode())))
