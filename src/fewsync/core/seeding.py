"""Seeds for every random draw.

Each derives from the run's seed, a purpose, the round and the client, so the order in which work is
done cannot change a draw.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
import torch
import torch.utils.deterministic
from numpy.typing import NDArray

Bits = TypeVar("Bits", int, NDArray[np.uint64])

_MASK = 2**64 - 1


class Purpose(IntEnum):
    """Names the independent random streams of one seed. Stored runs depend on these numbers."""

    COHORT = 1
    DROPPING = 2
    SPEED = 3
    DURATION = 4
    SHUFFLE = 5
    LOADING = 6
    AUGMENT = 7
    FORWARD = 8
    EVALUATION = 9
    WEIGHTS = 10
    VALIDATION = 11
    NOISE = 12
    BUCKETS = 13
    FINETUNING = 14


def scramble(bits: Bits) -> Bits:
    """Applies SplitMix64's output function (Steele, Lea and Flood) to an integer or an array."""
    z: Any = (bits + 0x9E3779B97F4A7C15) & _MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
    return z ^ (z >> 31)  # type: ignore[no-any-return]


def derive(seed: int, *path: int) -> int:
    """Returns a 64-bit seed that depends on `seed` and on every number in `path`."""
    bits = scramble(seed)
    for step in path:
        bits = scramble(bits ^ step)
    return bits


def derive_each(seed: int, steps: Sequence[int]) -> list[int]:
    """Returns ``derive(seed, step)`` for each of `steps`, computed all at once."""
    seeds: list[int] = scramble(np.array(steps, np.uint64) ^ np.uint64(scramble(seed))).tolist()
    return seeds


def generator(seed: int, *path: int) -> np.random.Generator:
    """Returns a NumPy generator that is seeded with ``derive(seed, *path)``."""
    return np.random.default_rng(derive(seed, *path))


def seed_torch(seed: int, device: torch.device) -> None:
    """Seeds torch's generators for the CPU and `device`, far faster than `torch.manual_seed`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def seed_globals(seed: int, device: torch.device) -> None:
    """Seeds every global generator that a user's model or data set may draw from."""
    seed_torch(seed, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class GeneratorStates:
    """A snapshot of the global random generators of Python, NumPy and torch."""

    def __init__(self, *devices: torch.device) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._cpu = torch.get_rng_state()
        gpus = (device for device in devices if device.type in ("cuda", "mps"))
        self._gpus = {gpu: getattr(torch, gpu.type).get_rng_state(gpu) for gpu in gpus}

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._gpus.items():
            getattr(torch, device.type).set_rng_state(state, device)

    def have_moved(self) -> bool:
        """Returns whether any generator's state has changed since the snapshot."""
        now = GeneratorStates(*self._gpus)
        tensors = zip(
            (self._cpu, *self._gpus.values()), (now._cpu, *now._gpus.values()), strict=True
        )
        return not (
            self._python == now._python
            and all(map(np.array_equal, self._numpy, now._numpy))
            and all(torch.equal(*pair) for pair in tensors)
        )


@contextmanager
def preserved_generators(*devices: torch.device) -> Iterator[None]:
    """Restores the global random generators to their earlier states when the block ends."""
    states = GeneratorStates(*devices)
    try:
        yield
    finally:
        states.restore()


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Asks torch for GPU kernels that give the same bits every time, as exact resuming needs.

    torch warns of any operation that has no such kernel.
    """
    if device.type != "cuda":
        yield
        return
    cudnn, memory = torch.backends.cudnn, torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    before = cudnn.benchmark, memory.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode(mode or "warn")
    cudnn.benchmark = memory.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, memory.fill_uninitialized_memory = before  # type: ignore[attr-defined]
