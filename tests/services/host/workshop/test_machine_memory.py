"""How much memory is left, on a machine and inside either version of cgroups."""

import pytest

from gpubus.services.host.machine_limits import memory_room

MIB = 2**20
VERSION_1 = {
    "memory/a/memory.limit_in_bytes": 500 * MIB,
    "memory/a/memory.usage_in_bytes": 490 * MIB,
    "memory/a/memory.stat": f"total_inactive_file {100 * MIB}\ntotal_active_file {20 * MIB}",
    "memory/a/b/memory.limit_in_bytes": 2**63 - 4096,
    "memory/a/b/memory.usage_in_bytes": MIB,
}
VERSION_2 = {
    "a/memory.max": 500 * MIB,
    "a/memory.current": 490 * MIB,
    "a/memory.stat": f"file {300 * MIB}\ninactive_file {100 * MIB}\nactive_file {20 * MIB}",
    "a/b/memory.max": "max",
    "a/b/memory.current": MIB,
}


@pytest.mark.parametrize(
    ("cgroup", "files", "machine_has_mib", "expected_mib"),
    [
        ("4:memory:/a/b", VERSION_1, 900, (500, 130)),
        ("0::/a/b", VERSION_2, 900, (500, 130)),
        ("0::/a/b", VERSION_2, 40, (500, 40)),
        ("0::/a/b", VERSION_2 | {"a/b/memory.high": 51 * MIB}, 900, (51, 50)),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_are_free(
    tmp_path, cgroup, files, machine_has_mib, expected_mib
):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    texts["proc/self/cgroup"] = cgroup
    texts["proc/meminfo"] = f"MemFree: 1 kB\nMemAvailable: {machine_has_mib * 1024} kB"
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert tuple(size // MIB for size in memory_room(tmp_path)) == expected_mib
