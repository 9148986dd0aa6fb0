"""Files that are whole or absent, whenever the process dies. Nothing in them is pickled."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.state import State
from fewsync.core.version import __version__

FORMAT = 1


def versions() -> dict[str, int | str]:
    return {"format_version": FORMAT, "fewsync": __version__, "torch": torch.__version__}


def check_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise InputError(
            f"{what} has format {version}, and this fewsync reads up to {FORMAT}. Upgrade fewsync."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and hold it against other processes. The system frees it if this one dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another process is using {folder}.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}") from error
    try:
        yield
    finally:
        lock.release()


def replace_text(path: Path, text: str) -> None:
    replace_file(path, lambda partial: partial.write_text(text, encoding="utf-8"))


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make the file under another name, and move it into place once it is on disk."""
    from safetensors import SafetensorError

    # A folder, because safetensors writes temporary files of its own, which a kill would strand.
    staging = path.with_name(f".{path.name}.partial")
    partial = staging / path.name
    try:
        staging.mkdir(exist_ok=True)
        write(partial)
        partial.chmod(staging.stat().st_mode & 0o666)  # safetensors ignores the umask
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise FewsyncError(f"Cannot write {path}: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    for tensor in tensors:
        flat = tensor.detach().cpu().contiguous().view(-1)
        start = zlib.crc32(flat.view(torch.uint8).numpy().data, start) if len(flat) else start
    return start


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    from safetensors.torch import save_file

    separate, seen = {}, set()
    for name, tensor in tensors.items():
        # The format has no notion of tensors that share memory, as tied weights do.
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    replace_file(path, lambda partial: save_file(separate, partial, metadata))


def save_checkpoint(path: Path, tensors: State, fields: Mapping[str, Any]) -> None:
    text = json.dumps(fields)
    metadata = {name: str(value) for name, value in versions().items()}
    save_tensors(path, tensors, metadata | {"fields": text, "crc32": _seal(tensors, text)})


def load_checkpoint(path: Path) -> tuple[State, dict[str, Any]]:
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


def _seal(tensors: State, text: str) -> str:
    return str(checksum((tensors[name] for name in sorted(tensors)), zlib.crc32(text.encode())))
