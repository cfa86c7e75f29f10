"""Times each feature through each interface, on small and large inputs and 2 one-thread ranks."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import nbdist
from nbdist.supervisor.launchers.settings import Settings

from .cluster import IPYPARALLEL_START
from .features import Times, time_features
from .kernel import capture_output, start_kernel
from .report import format_number, print_table

ROOT = str(Path(__file__).parent.parent)
OBJECTS = {"a small dict": "{'lr': 0.1, 'name': 'x'}", "90 MB": "numpy.ones((3000, 3750))"}
# Each tuple has a cell for the magic, for Cluster, and for ipyparallel.
TRANSFER_CELLS = {
    "push": ("%distributed push x", "ranks.push(x=x)", "client[:].push({'x': x}, block=True)"),
    "pull": ("%distributed pull x@0", "x = ranks.pull('x', rank=0)", "x = client[0]['x']"),
}
TRIVIAL_CELLS = "%%distributed\ny = 1", "ranks.execute('y = 1')", "%%px\ny = 1"


def time_in_kernel() -> tuple[Times, Times]:
    """Returns the times through the magics and through `Cluster`."""
    with start_kernel() as run_cell:
        run_cell(f"import sys, numpy, nbdist; sys.path.append({ROOT!r})\n%load_ext nbdist")
        run_cell("%distributed start -n 2 --threads 1\nranks = nbdist.current_cluster()")
        run_cell(
            "%%distributed\nfrom benchmarks.features import time_features\n"
            "times = time_features('nbdist')"
        )
        code = "import json; print(json.dumps(ranks.pull('times', rank=0)))"
        by_magic = json.loads(capture_output(run_cell, code))
        by_cluster = {}

        def time_cells(name: str, cells: tuple[str, ...]) -> None:
            rounds = [list(map(run_cell, cells)) for _ in range(21)]
            magic_seconds, cluster_seconds, baseline_seconds = map(
                statistics.median, zip(*rounds, strict=True)
            )
            by_magic[name] = [magic_seconds, baseline_seconds]
            by_cluster[name] = [cluster_seconds, baseline_seconds]

        run_cell(IPYPARALLEL_START)
        try:
            time_cells("a trivial cell", TRIVIAL_CELLS)
            for size, value in OBJECTS.items():
                run_cell(f"x = {value}")
                for name, cells in TRANSFER_CELLS.items():
                    time_cells(f"{name}, {size}", cells)
        finally:
            run_cell("cluster.stop_cluster_sync()")
    return by_magic, by_cluster


def time_in_script(interface: str) -> Times:
    settings = Settings.from_options(2, threads=1)
    command = settings.build_command(sys.executable, "-m", "benchmarks.features", interface)
    variables = settings.build_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    return json.loads(subprocess.check_output(command, env=variables).splitlines()[-1])


def format_table_cell(nbdist_seconds: float, baseline_seconds: float) -> str:
    duration = (
        f"{format_number(nbdist_seconds * 1e6)} µs"
        if nbdist_seconds < 1e-3
        else f"{format_number(nbdist_seconds * 1e3)} ms"
    )
    return f"{duration}, {format_number(round(baseline_seconds / nbdist_seconds, 1))}x"


def main() -> None:
    by_magic, by_cluster = time_in_kernel()
    with nbdist.Cluster(2, threads=1) as cluster:
        by_cluster |= cluster.run(time_features, "nbdist")[0]
    columns = {"magic": by_magic, "`Cluster`": by_cluster, "script": time_in_script("nbdist")}
    columns |= {name: time_in_script(name) for name in ("backend", "Horovod", "Lightning")}
    rows = []
    for name in by_magic:
        cells = [
            format_table_cell(*times[name]) if name in times else "" for times in columns.values()
        ]
        rows.append([name, *cells])
    print_table("Times, and how many times as fast as the peer", ["", *columns], rows)
