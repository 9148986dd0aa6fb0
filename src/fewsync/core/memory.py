"""Measures how much more memory this process may use."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For cgroup v2 and then v1: the limit's file, the usage's file and the statistics' prefix."""


def free_bytes(device: torch.device = torch.device("cpu")) -> int:  # noqa: B008
    """Returns the free memory on `device`, in bytes.

    For the CPU, this is the smallest amount that the machine, the process's limits and its
    container leave free.
    """
    import psutil

    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - taken)
        free += _free_in_cgroups(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(0, min(free))


def _free_in_cgroups(membership: Path, root: Path) -> Iterator[int]:
    """Yields the free bytes of this process's control group, and of each group above it.

    Containers and Slurm may set a limit on any of them.
    """
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_FILES:
            limit, use, prefix = _CGROUP_FILES[controller]
            own = Path(path.lstrip("/"))
            for group in (root / controller / each for each in (own, *own.parents)):
                with suppress(
                    OSError, KeyError, ValueError
                ):  # It is hidden, or its limit is "max".
                    stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                    # Cached files count as used, but the kernel drops them when it needs room.
                    cache = sum(int(stats[f"{prefix}{age}_file"]) for age in ("active", "inactive"))
                    taken = int((group / use).read_text()) - cache
                    yield int((group / limit).read_text()) - taken
