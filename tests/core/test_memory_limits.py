import pytest

from fewsync.core import memory

LAYOUTS = {
    "0::/job/step": ("", "memory.max", "memory.current", "", "max"),
    "4:memory:/job/step": (
        *("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        str(2**63 - 4096),
    ),
}


@pytest.mark.parametrize("line", LAYOUTS)
def test_the_limit_of_a_control_group_above_counts_without_its_cache(line, tmp_path):
    controller, limit, use, prefix, unlimited = LAYOUTS[line]
    stats = f"anon 5\n{prefix}active_file 50\n{prefix}inactive_file 150"
    for group, most in ("job", "1000"), ("job/step", unlimited):
        (folder := tmp_path / controller / group).mkdir(parents=True)
        for name, text in (limit, most), (use, "700"), ("memory.stat", stats):
            (folder / name).write_text(f"{text}\n")
    (membership := tmp_path / "cgroup").write_text(f"3:cpuset:/\n{line}\n")
    assert min(memory._free_in_cgroups(membership, tmp_path)) == 500


def test_the_limit_on_the_address_space_counts():
    psutil, resource = pytest.importorskip("psutil"), pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, before[1]))
    try:
        free = memory.free_bytes()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert 2**27 < free < 2**29
