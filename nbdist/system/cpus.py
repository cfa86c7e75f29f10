"""Reads the CPUs and memory that this process may use, given its affinity mask and cgroups."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def count_usable_cpus(allowed_cpus: set[int] | None = None) -> int:
    """Returns the size of `allowed_cpus`, by default the affinity mask, or a lower cgroup quota."""
    return min([len(allowed_cpus or get_allowed_cpus()), *read_cgroup_quotas(Path("/"))])


def get_allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def read_cgroup_quotas(root: Path) -> Iterator[int]:
    """Yields the quotas of this process's cgroup and its ancestors, rounded up to whole CPUs."""
    for text in read_cgroup_files(
        root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max"
    ):
        quota, period = text.split()
        if quota.isdigit():  # "max" and -1 mean unlimited
            yield math.ceil(int(quota) / int(period))


def read_cgroup_memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields the memory limits of this process's cgroup and its ancestors, in bytes."""
    for text in read_cgroup_files(root, "memory", ["memory.limit_in_bytes"], "memory.max"):
        if text.strip().isdigit():  # "max" means unlimited
            yield int(text)


def read_cgroup_files(
    root: Path, controller: str, v1_files: list[str], v2_file: str
) -> Iterator[str]:
    """Yields the joined text of the files, for this process's cgroup and for each ancestor."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            # cgroup v1 has a hierarchy for each controller, and v2 has one for all.
            file_names = v1_files if controllers else [v2_file]
            leaf_cgroup = Path(path.lstrip("/"))
            for cgroup in (leaf_cgroup, *leaf_cgroup.parents):
                directory = root / "sys/fs/cgroup" / controllers / cgroup
                with suppress(OSError):
                    yield " ".join((directory / name).read_text() for name in file_names)
