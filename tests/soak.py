"""Injects random faults into cells, and checks for hangs, wrong results and resource leaks.

First it kills kernels, ranks and supervisors during training; see soak_kills.py.
"""

import argparse
import faulthandler
import os
import random
import signal
import threading
import time
from collections import Counter

import psutil
from soak_kills import run_kill_soak

import nbdist

SETUP_CELL = """
import sys, time
import numpy as np

rank, size = nbdist.rank(), nbdist.size()
plain, shared = np.ones(4_000_000), nbdist.buffer(4_000_000, "f8")
group = nbdist.new_group([0, size - 1])
checked_count = 0

def reduce_and_check(kind, length, salt):
    global checked_count
    x = (shared if kind == "shared" else plain)[:length]
    members = group.ranks if kind == "group" else range(size)
    if rank not in members:
        return
    local_value, total = salt + rank, sum(salt + member for member in members)
    x[:] = local_value
    try:
        if kind == "async":
            x = nbdist.allreduce_async(x).wait()
        else:
            nbdist.allreduce(x, inplace=True, group=group if kind == "group" else None)
    except BaseException:
        if not x.min() == x.max() in (local_value, total):
            raise AssertionError("x is partially reduced") from None
        raise
    assert x.min() == x.max() == total, f"expected {total}, got {x.min()} to {x.max()}"
    checked_count += 1

def run_calls(calls, fault, faulty_rank, fault_index):
    for index, call in enumerate(calls):
        if (rank, index) == (faulty_rank, fault_index):
            if fault == "raise":
                raise ValueError
            if fault == "exit":
                sys.exit()
            if fault == "return":
                return
            if fault == "mismatch":
                nbdist.allreduce(np.ones(2, "i1"))
        reduce_and_check(*call)
"""
FAULTS = ["none", "raise", "exit", "return", "mismatch", "interrupt", "interrupt"]
EXPECTED_ERRORS = {"ValueError", "SystemExit", "PeerError", "MismatchError", "KeyboardInterrupt"}
MAX_GROWTH_BYTES = 2 * 2**20


def run_random_cell(cluster, rng):
    """Returns the fault that ended the cell, or "finished"."""
    fault = rng.choice(FAULTS)
    kinds = ["plain", "shared", "async"] + ["group"] * (fault != "mismatch")
    lengths = [1, 1000, 100_000, 4_000_000]
    calls = [(rng.choice(kinds), rng.choice(lengths), rng.randrange(10**9)) for _ in range(5)]
    cluster.push(plan=(calls, fault, rng.randrange(cluster.size), rng.randrange(5)))
    delays = [rng.random() * 0.04 for _ in range(rng.randint(1, 3) * (fault == "interrupt"))]
    interrupt_timers = [
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]) for delay in delays
    ]
    for timer in interrupt_timers:
        timer.start()
    failures, outcome = {}, "finished"
    try:
        # Constant source, since IPython caches the AST of each cell that appears in a traceback.
        cluster.execute("run_calls(*plan)", cell_number=1)
    except (nbdist.CellError, KeyboardInterrupt) as error:
        failures, outcome = getattr(error, "failures", {}), fault
    for timer in interrupt_timers:
        timer.join()
    assert fault != "none" or not failures, failures
    assert {failure.name for failure in failures.values()} <= EXPECTED_ERRORS, failures
    assert {status.state for status in cluster.status()} == {"idle"}
    return outcome


def count_file_descriptors(process):
    """The minimum of 5 samples, since a thread may briefly have a file open."""
    return min(time.sleep(0.01) or process.num_fds() for _ in range(5))


def measure_resources(cluster):
    """Returns (private bytes, file descriptor count) by pid, for this process and descendants."""
    cluster.execute("import gc; gc.collect();")
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    # Not the RSS, which grows as pages of libraries and of fixed segments are first touched.
    private_bytes = {
        process: (info := process.memory_info()).rss - info.shared for process in processes
    }
    return {
        process.pid: (private_bytes[process], count_file_descriptors(process))
        for process in processes
    }


def run_soak(rank_count, cell_count, rng):
    with nbdist.Cluster(rank_count) as cluster:
        cluster.execute(SETUP_CELL)
        # Warm up, so that one-time imports and page faults do not count as growth.
        cluster.execute("shared[:] = 1; _ = nbdist.allreduce(shared, inplace=True); del _")
        cluster.execute("import time; time.sleep(1.5)")  # each thread's first report opens a socket
        outcome_counts, measurements = Counter(), []
        for cell_index in range(cell_count):
            faulthandler.dump_traceback_later(30, exit=True)  # exits on a hang
            if cell_index in (cell_count // 3, 2 * cell_count // 3):
                measurements.append(measure_resources(cluster))
            outcome_counts[run_random_cell(cluster, rng)] += 1
            cluster.execute("reduce_and_check('plain', 7, 100)", cell_number=2)
        first, second, last = *measurements, measure_resources(cluster)
        checked_count = sum(cluster.pull("checked_count"))
    # A leak grows in both intervals. Loading a library's source for a traceback affects only one.
    memory_growth = max(
        min(second[pid][0] - first[pid][0], last[pid][0] - second[pid][0]) for pid in last
    )
    descriptor_growth = max(last[pid][1] - first[pid][1] for pid in last)
    print(f"{rank_count} ranks: {dict(outcome_counts)}, {checked_count} sums verified")
    growth = f"{memory_growth / 2**20:.1f} MiB, {descriptor_growth} descriptors"
    print(f"  steady growth per third of the run: {growth}")
    assert memory_growth < MAX_GROWTH_BYTES
    assert descriptor_growth <= 0, (first, second, last)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.runs:
        run_kill_soak(options.runs, options.seed)
    signal.signal(signal.SIGINT, lambda *_: None)  # for a SIGINT that arrives between cells
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # or freed arrays are kept for reuse
    for rank_count in (2, 3, 4) if options.cells else ():
        run_soak(rank_count, -(-options.cells // 3), random.Random(f"{options.seed} {rank_count}"))
