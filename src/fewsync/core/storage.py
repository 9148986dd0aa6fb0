"""Reads and writes tensors and checkpoints as safetensors files. Nothing is pickled."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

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


class FrozenWeights(NamedTuple):
    """Describes frozen weights, such as a pretrained base, that a file need not hold."""

    checksums: dict[str, int]
    """The checksum of each, by its name in the state dict."""
    seed: int
    """The seed of the run that built the model, which decides the weights if they are random."""

    @classmethod
    def of(cls, model: nn.Module, seed: int) -> Self | None:
        """Describes the model's frozen weights, or returns None if they are the smaller part.

        Leaving those out would save too little to be worth an incomplete file.
        """
        if sum(p.nbytes * (-1 if p.requires_grad else 1) for p in model.parameters()) <= 0:
            return None
        tensors = model.state_dict(keep_vars=True).items()
        frozen = ((n, t) for n, t in tensors if isinstance(t, nn.Parameter) and not t.requires_grad)
        return cls({name: checksum([tensor]) for name, tensor in frozen}, seed)


def save_weights(model: nn.Module, path: Path, frozen: FrozenWeights | None = None) -> None:
    """Saves the model's state dict, except the weights that are still as in `frozen`."""
    tensors = {name: tensor for name, tensor in model.state_dict().items() if is_dense(tensor)}
    metadata = {"format": "pt"}
    if frozen is not None:
        known = frozen.checksums
        same = {n: known[n] for n in tensors if n in known and known[n] == checksum([tensors[n]])}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in same}
        metadata["frozen"] = json.dumps(frozen._replace(checksums=same)._asdict())
    save_tensors(path, tensors, metadata)


@contextmanager
def _opened_weights(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged, or not safetensors: {error}") from error


def read_weights(path: Path) -> State:
    with _opened_weights(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def read_metadata(path: Path) -> dict[str, str]:
    with _opened_weights(path) as file:
        return dict(file.metadata() or {})


def omitted_weights(path: Path) -> FrozenWeights | None:
    """Describes the frozen weights that a file leaves out, or returns None if it is complete."""
    with _opened_weights(path) as file:
        text = (file.metadata() or {}).get("frozen")
        return None if text is None else FrozenWeights(**json.loads(text))


def load_weights(model: nn.Module, path: Path) -> None:
    """Loads a safetensors file into `model`, which must have any frozen weights that it omits.

    Raises `InputError` if the file is damaged or does not fit.
    """
    weights, own, omitted = read_weights(path), model.state_dict(), omitted_weights(path)
    for name, expected in omitted.checksums.items() if omitted else ():
        if name not in own or checksum([own[name]]) != expected:
            raise InputError(
                f"{path} leaves out the frozen weights, and this model's {name} is not the one "
                "that the run had. Build the model as the run did. If its frozen weights are "
                "random, name the function that builds it, so that it gets the run's seed."
            )
        weights[name] = own[name]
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
