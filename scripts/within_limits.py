"""Runs notebooks on one CPU, and fails if one is too slow or too large for Binder."""

import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient

MAX_SECONDS, MAX_MEMORY_BYTES = 120, 2e9


def measure_process_tree_memory() -> int:
    """Sums the memory that a cgroup's limit cannot reclaim: anonymous and shared-memory pages.

    It uses the PSS, so shared pages count once. This process represents the Jupyter server.
    """
    total_bytes = 0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(FileNotFoundError, ProcessLookupError):  # the process has exited
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total_bytes += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return total_bytes


def check_notebook(path: Path) -> bool:
    """Runs the notebook, prints its duration and peak memory, and returns whether both pass."""
    client = NotebookClient(nbformat.read(path, as_version=4), timeout=MAX_SECONDS)
    client.extra_arguments = ["--log-level=ERROR"]
    start_time, peak_bytes = time.monotonic(), 0
    with ThreadPoolExecutor() as pool:
        execution = pool.submit(client.execute, cwd=path.parent)
        while wait([execution], timeout=0.25).not_done:
            peak_bytes = max(peak_bytes, measure_process_tree_memory())
    execution.result()
    seconds = time.monotonic() - start_time
    print(f"{path.name:30} {seconds:5.1f} s {peak_bytes / 1e6:6,.0f} MB", flush=True)
    return seconds < MAX_SECONDS and peak_bytes < MAX_MEMORY_BYTES


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if failed_paths := [path for path in sys.argv[1:] if not check_notebook(Path(path))]:
        sys.exit(
            f"Notebooks that exceed {MAX_SECONDS} s or {MAX_MEMORY_BYTES / 1e9:g} GB: "
            + ", ".join(failed_paths)
        )
