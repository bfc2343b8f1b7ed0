import os

import pytest

from moe_autotune.measure.resources import compiler_count

GIB = 1 << 30


@pytest.mark.parametrize(
    ("files", "sharers", "expected"),
    [
        ({}, 1, 64),
        ({}, 8, 8),
        ({}, 100, 1),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8, 8),
        ({"cpu.max": "450000 100000"}, 2, 2),
        ({"pod/cpu.max": "300000 100000", "pod/server/cpu.max": "max 100000"}, 1, 3),
        ({"cpu/cpu.cfs_quota_us": "600000", "cpu/cpu.cfs_period_us": "100000"}, 1, 6),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, 8),
        ({"memory.max": 16 * GIB, "memory.stat": f"anon {10 * GIB}\nfile {6 * GIB}"}, 1, 3),
        ({"pod/pids.max": 1024, "pod/pids.current": 704, "pids.max": "max"}, 2, 10),
        ({"memory/memory.limit_in_bytes": 8 * GIB}, 1, 4),
    ],
)
def test_compilers_stay_within_the_containers_limits(
    tmp_path, monkeypatch, files, sharers, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": "0::/pod/server", "proc/meminfo": "MemAvailable: 999999999 kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert compiler_count(sharers, tmp_path) == expected
