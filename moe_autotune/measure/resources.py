"""How many compilers this process may run, within its container's limits."""

import os
from pathlib import Path

_COMPILER_BYTES = 1 << 30
"""A compiler with its assembler peaks well below this, even on tiles that spill."""
_COMPILER_TASKS = 8
"""The threads and processes that one compiler adds, its assembler and our watch on it included."""


def compiler_count(sharers: int, root: Path = Path("/")) -> int:
    """`sharers` is the number of ranks on this host that compile at the same time."""
    cores = min([len(os.sched_getaffinity(0)), *_cpu_quotas(root)])
    # Half of the memory and of the tasks are left to the engine.
    by_memory = min(_free_bytes(root), default=_COMPILER_BYTES) // 2 // _COMPILER_BYTES
    by_tasks = [tasks // 2 // _COMPILER_TASKS for tasks in _free_tasks(root)]
    return max(1, int(min(cores, by_memory, *by_tasks) // sharers))


def _cpu_quotas(root: Path) -> list[float]:
    quotas = []
    for group in _cgroups(root, "cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        quotas += [n[0] / n[1] for n in (_numbers(group / "cpu.max"), version_1) if len(n) == 2]
    return quotas


def _free_bytes(root: Path) -> list[int]:
    free = [kib * 1024 for kib in _numbers(root / "proc/meminfo", "MemAvailable:")]
    for group in _cgroups(root, "memory"):
        # Only anonymous and shared memory count. The page cache is full of weights, and can be
        # dropped.
        for limit, counters in (
            ("memory.max", ("anon", "shmem")),
            ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
        ):
            used = sum(n for key in counters for n in _numbers(group / "memory.stat", key))
            free += [total - used for total in _numbers(group / limit)]
    return free


def _free_tasks(root: Path) -> list[int]:
    return [
        limit - sum(_numbers(group / "pids.current"))
        for group in _cgroups(root, "pids")
        for limit in _numbers(group / "pids.max")
    ]


def _cgroups(root: Path, controller: str) -> list[Path]:
    """Returns this process's cgroup and those above it, in the layouts of both cgroup versions."""
    mount = root / "sys/fs/cgroup"
    groups = [mount, mount / controller]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            base = mount / controller if controllers else mount
            groups += [base / folder for folder in (own, *own.parents)]
    return groups


def _numbers(path: Path, key: str | None = None) -> list[int]:
    """Returns a file's numbers, without words such as `max` and `-1`, which mean no limit."""
    lines = (line.split() for line in _read(path).splitlines())
    return [int(w) for words in lines if key is None or key in words for w in words if w.isdigit()]


def _read(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
