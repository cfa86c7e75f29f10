"""Reads Linux's counters of the processes that its out-of-memory killer has ended."""

import os
import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from .cpus import read_cgroup_files, read_cgroup_memory_limits

_COUNTER_PATTERN = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)
_POLL_INTERVAL_SECONDS = 2
_SAMPLE_COUNT = 3  # a killed process may take seconds to free its memory and exit


class OomWatcher:
    """Samples the counter, so that an earlier kill of another process is no evidence."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._samples = deque[int](maxlen=_SAMPLE_COUNT)
        self.record_sample()

    def record_sample(self) -> None:
        self._samples.append(count_oom_kills(self._root))

    def poll_counter(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            self.record_sample()

    def has_recent_kill(self) -> bool:
        return count_oom_kills(self._root) > self._samples[0]


def read_memory_limit() -> int:
    """Returns the bytes that this process's cgroups and host allow."""
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([host_bytes, *read_cgroup_memory_limits()])


def count_oom_kills(root: Path = Path("/")) -> int:
    """Returns the count of this process's innermost cgroup that has one, or else of its host."""
    texts = list(read_cgroup_files(root, "memory", ["memory.oom_control"], "memory.events"))
    with suppress(OSError):
        texts.append((root / "proc/vmstat").read_text())
    return next((int(match[1]) for match in map(_COUNTER_PATTERN.search, texts) if match), 0)
