"""Compares the collectives with three MPI libraries and Gloo."""

import os
import re
from collections import defaultdict
from statistics import geometric_mean

from nbdist.system.cpus import count_usable_cpus

from .cases import CASES, SIZES_BYTES, Case
from .mpi_libraries import MPI_LIBRARIES
from .report import format_number, print_table

SIZE_NAMES = ["4 B", "4 KiB", "64 KiB", "1 MiB", "16 MiB", "128 MiB"][: len(SIZES_BYTES)]
type Times = dict[str, list[list[float]]]
"""By baseline, then by size: nbdist's and the baseline's microseconds."""


def time_cases(cases: list[Case]) -> dict[Case, Times]:
    cases_by_job = defaultdict(list)
    for case in cases:
        cases_by_job[case.rank_count, case.is_gloo_baseline].append(case)
    times: dict[Case, Times] = {case: {} for case in cases}
    for (rank_count, is_gloo), job_cases in cases_by_job.items():
        # Binding would confine Gloo's threads to one CPU.
        bind_to_cpus = rank_count <= count_usable_cpus() and not is_gloo
        for library in MPI_LIBRARIES[:1] if is_gloo else MPI_LIBRARIES:
            indices = [str(CASES.index(case)) for case in job_cases]
            results = library.run_module(
                rank_count, bind_to_cpus, "benchmarks.collective_timing", *indices
            )
            for case, result in zip(job_cases, results, strict=True):
                times[case]["Gloo" if is_gloo else library.name] = result
    return times


def compute_speedups(times: Times) -> list[float]:
    """At each size, the smallest speedup over any baseline."""
    by_size = zip(*times.values(), strict=True)
    return [
        min(baseline_time / nbdist_time for nbdist_time, baseline_time in pairs)
        for pairs in by_size
    ]


def main() -> None:
    times = time_cases([case for case in CASES if re.search(os.environ.get("ONLY", ""), case.name)])
    rows = []
    for case, by_baseline in times.items():
        speedups = compute_speedups(by_baseline)
        cells = [f"{speedup:.3g}x" for speedup in speedups] if len(speedups) > 1 else []
        padding = [""] * (len(SIZES_BYTES) - len(cells))
        rows.append([case.name, *padding, *cells, f"**{geometric_mean(speedups):.3g}x**"])
    print_table("How many times as fast as the fastest peer", ["", *SIZE_NAMES, "mean"], rows)

    case, by_baseline = next(iter(times.items()))
    rows = []
    for baseline, pairs in by_baseline.items():
        cells = [
            f"{format_number(baseline_time)} / {format_number(nbdist_time)}"
            for nbdist_time, baseline_time in pairs
        ]
        rows.append([f"{baseline} / nbdist", *cells])
    print_table(f"{case.name}, in µs", ["", *SIZE_NAMES[-len(case.sizes) :]], rows)
