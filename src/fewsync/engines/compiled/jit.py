"""Compiles kernels to machine code, and caches the code on disk.

A file's name is a hash of the kernel's source, the CPU and the compiler's version. The file begins
with a hash of its name and contents, and is put in place by an atomic rename. Processes can
therefore share the cache, and a damaged file is compiled again. Code that another user could have
written is never loaded.
"""

import hashlib
import os
import stat
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from fewsync.core.files import cache_folder
from fewsync.engines.compiled.kernels.function import NAME
from fewsync.engines.compiled.processor import processor
from fewsync.engines.compiled.statements import Kernel
from fewsync.engines.trace import Unsupported

_LOCK = threading.Lock()
_ADDRESSES: dict[Kernel, int] = {}
_LOADED: dict[str, int] = {}


def address_of(kernel: Kernel) -> int:
    """Returns the address of the kernel's machine code, compiling or loading it on first use."""
    with _LOCK:
        if kernel not in _ADDRESSES:
            _ADDRESSES[kernel] = _load(kernel.code())
        return _ADDRESSES[kernel]


def check_compiler() -> None:
    """Raises `Unsupported` if llvmlite cannot run on this machine."""
    try:
        with _LOCK:
            _compiler()
    except (ImportError, OSError) as error:
        raise Unsupported(f"llvmlite does not run here ({error})") from error


@cache
def _compiler() -> tuple[Any, Any, Any]:
    """Returns llvmlite's `binding` module, a target machine that emits code, and a loader."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.check_jit_execution()

    def machine() -> Any:
        options = {"cpu": processor().cpu, "features": processor().features, "opt": 2, "jit": True}
        return binding.Target.from_default_triple().create_target_machine(**options)

    return binding, machine(), binding.create_mcjit_compiler(binding.parse_assembly(""), machine())


def _load(code: str) -> int:
    binding, machine, loader = _compiler()
    identity = code, processor(), machine.triple, binding.llvm_version_info
    name = "k" + hashlib.sha256(repr(identity).encode()).hexdigest()[:40]
    if name not in _LOADED:
        if (contents := _read(name)) is None:
            module = binding.parse_assembly(code.replace(NAME, name))
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            _write(name, contents := machine.emit_object(module))
        loader.add_object_file(binding.ObjectFileRef.from_data(contents))
        loader.finalize_object()
        _LOADED[name] = loader.get_function_address(name)
    return _LOADED[name]


def _folder() -> Path:
    return cache_folder() / "kernels"


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _is_private(status: os.stat_result) -> bool:
    """Returns whether only this user can write to the file or folder."""
    # Windows has no such mode bits, and a user's cache folder is private.
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(name: str) -> bytes | None:
    try:
        if not _is_private(_folder().stat()):
            return None
        with (_folder() / name).open("rb") as file:
            # Check the open file too, since its folder could have been swapped meanwhile.
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except (OSError, RuntimeError):  # RuntimeError means that there is no home folder.
        return None
    return stored[32:] if stored[:32] == _seal(name, stored[32:]) else None


def _write(name: str, contents: bytes) -> None:
    with suppress(OSError, RuntimeError):  # Without a cache, the next process compiles again.
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(_folder().stat()):
            with tempfile.TemporaryDirectory(dir=_folder()) as scratch:
                (path := Path(scratch, name)).touch(mode=0o600)
                path.write_bytes(_seal(name, contents) + contents)
                path.replace(_folder() / name)
