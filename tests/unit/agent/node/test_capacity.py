import os

import psutil
import pytest

from volery_services.agent.node import capacity

V1 = "4:memory:/pod/box\n1:cpu,cpuacct:/pod/box\n0::/\n"
V2 = "0::/pod/box\n"
ALL = None


def cgroups_in(root, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root, root / "membership"


@pytest.mark.parametrize(
    ("membership", "files", "cpus", "memory"),
    [
        (V2, {"pod/box/cpu.max": "150000 100000", "pod/box/memory.max": "1000000"}, 1.5, 10**6),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/box/memory.max": "max"}, 4, ALL),
        (V2, {"pod/box/cpu.max": "800000 100000", "pod/memory.max": "5000"}, 4, 5000),
        (V2, {"cpu.max": "20000 100000"}, 0.2, ALL),
        (V2, {"pod/cpu.max": "10 1000000"}, 0.001, ALL),
        (
            V1,
            {"cpu/pod/cpu.cfs_quota_us": "150000", "cpu/pod/cpu.cfs_period_us": "100000"},
            1.5,
            ALL,
        ),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4, ALL),
        (V1, {"memory/pod/box/memory.limit_in_bytes": "4096"}, 4, 4096),
    ],
)
def test_the_smallest_limit_is_offered_and_never_zero(
    tmp_path, monkeypatch, membership, files, cpus, memory
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    where = cgroups_in(tmp_path, membership, files)

    assert capacity.cpus(*where) == cpus
    assert capacity.memory_bytes(*where) == (memory or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("membership", "present"),
    [
        (V1, ["memory/pod/box/memory.oom_control", "memory/memory.oom_control"]),
        (V1, ["memory/memory.oom_control"]),
        (V2, ["pod/box/memory.events", "pod/memory.events"]),
        (V2, ["memory.events"]),
        (V2, []),
    ],
)
def test_oom_kills_are_counted_in_the_nearest_cgroup_that_is_mounted(tmp_path, membership, present):
    where = cgroups_in(tmp_path, membership, dict.fromkeys(present, "oom_kill 0"))

    assert capacity.oom_kill_counter(*where) == (tmp_path / present[0] if present else None)


@pytest.mark.parametrize(
    ("disks", "cache"), [([], 10), ([8], 10), ([64], 32), ([2000, 80], 40), ([2000], 100)]
)
def test_the_default_cache_is_half_the_smallest_disk_within_bounds(disks, cache):
    assert capacity.cache_bytes(size << 30 for size in disks) == cache << 30
