"""Resident memory, from Linux's /proc. Elsewhere every figure is 0."""

from collections.abc import Iterable
from pathlib import Path


def own_peak_bytes() -> int:
    """This process's high-water mark, which the kernel keeps exactly and at no cost."""
    return _read_sizes("self", "status").get("VmHWM", 0)


def joint_bytes(pids: Iterable[int]) -> int:
    """What some processes hold now, with shared pages counted once."""
    anonymous = mapped_files = 0
    for pid in pids:
        proportional = _read_sizes(pid, "smaps_rollup")
        anonymous += proportional.get("Pss_Anon", 0) + proportional.get("Pss_Shmem", 0)
        # Not Pss_File, which would shrink whenever an unrelated process maps the same libraries.
        mapped_files = max(mapped_files, _read_sizes(pid, "status").get("RssFile", 0))
    return anonymous + mapped_files


def _read_sizes(pid: int | str, name: str) -> dict[str, int]:
    try:
        lines = Path(f"/proc/{pid}/{name}").read_text().splitlines()
    except OSError:  # the process has ended, or this is not Linux
        return {}
    fields = (line.split() for line in lines if line.endswith(" kB"))
    return {key.rstrip(":"): 1024 * int(kilobytes) for key, kilobytes, _ in fields}
