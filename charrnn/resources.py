"""The CPU cores and memory that this process may use, within affinity, rlimit and cgroup limits."""

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def get_cpu_affinity() -> set[int]:
    """Return the ids of the cores on which this process may run."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@cache
def count_usable_cores() -> int:
    """Count the cores in the affinity mask, capped by any cgroup CPU quota."""
    core_count = len(get_cpu_affinity())
    for directory in _find_cgroup_directories("cpu"):
        version_1_limits = [
            *_read_limits(directory / "cpu.cfs_quota_us"),
            *_read_limits(directory / "cpu.cfs_period_us"),
        ]
        match _read_limits(directory / "cpu.max") or version_1_limits:
            case [quota, period]:
                core_count = min(core_count, math.ceil(quota / period))
    return core_count


def get_memory_limit() -> int:
    """Return the bytes of physical memory, capped by any cgroup or address-space limit."""
    if sys.platform == "win32":
        return sys.maxsize  # Windows does not overcommit, so an oversized allocation fails at once.
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    for directory in _find_cgroup_directories("memory"):
        limits += _read_limits(directory / "memory.max")
        limits += _read_limits(directory / "memory.limit_in_bytes")
    return min(limit for limit in limits if limit > 0)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups for `controller`, and of their ancestors."""
    if not CGROUP_MEMBERSHIP_PATH.exists():
        return
    for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists none
            group = Path(path.lstrip("/"))
            for directory in (group, *group.parents):
                yield CGROUP_ROOT / controllers / directory


def _read_limits(path: Path) -> list[int]:
    """Return the integers in the cgroup file `path`, omitting "max" and "-1" (unlimited)."""
    fields = path.read_text().split() if os.access(path, os.R_OK) else []
    return [int(field) for field in fields if field.isdigit()]
