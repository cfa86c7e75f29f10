"""The cases of the `collectives` benchmark."""

import os
from typing import NamedTuple

RANK_COUNT = int(os.environ.get("RANKS", 2))
KIB, MIB = 2**10, 2**20
SIZES_BYTES = (4, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
if RANK_COUNT > 4:  # allgather's results would take RANK_COUNT**2 times the size
    SIZES_BYTES = SIZES_BYTES[:-1]
ODD_SIZES_BYTES = (52, 3_004, 140_004, 777_780, 5_000_004, 50_000_004)

IN_PLACE_ALLREDUCE = "nbdist.allreduce(x, inplace=True)", "mpi.Allreduce(IN_PLACE, x)"


class Case(NamedTuple):
    """Two statements that do the same work, one with nbdist and one with MPI or Gloo.

    They see `x`, each rank's zero-filled input array, `n`, the number of ranks, and whatever
    `setup` defines. `sizes` are the sizes of `x` in bytes.
    """

    name: str
    nbdist_statement: str
    baseline_statement: str
    setup: str = ""
    sizes: tuple[int, ...] = SIZES_BYTES
    rank_count: int = RANK_COUNT
    dtype: str = "float32"
    is_gloo_baseline: bool = False


def _create_out_of_place_cases(name: str, mpi_method: str, output_length: str) -> list[Case]:
    """nbdist allocates its result. MPI is timed both allocating its output and reusing it."""
    nbdist_statement, setup = (
        f"nbdist.{name}(x)",
        f"x = np.resize(x, max(len(x), n)); m = {output_length}; y = zeros(m)",
    )
    return [
        Case(name, nbdist_statement, f"mpi.{mpi_method}(x, np.empty(m, dtype))", setup),
        Case(f"{name}, MPI reusing its output", nbdist_statement, f"mpi.{mpi_method}(x, y)", setup),
    ]


_REFILL_SUFFIX = "; x.fill(0)"
_BUFFER_SETUP = "x = nbdist.buffer(len(x), dtype)"
CASES = [
    Case("allreduce in place", *IN_PLACE_ALLREDUCE),
    Case("… odd sizes", *IN_PLACE_ALLREDUCE, sizes=ODD_SIZES_BYTES),
    Case("… float64", *IN_PLACE_ALLREDUCE, dtype="float64"),
    Case(
        "… int32, max",
        "nbdist.allreduce(x, 'max', inplace=True)",
        "mpi.Allreduce(IN_PLACE, x, MAX)",
        dtype="int32",
    ),
    Case(
        "… transposed",
        "nbdist.allreduce(t, inplace=True)",
        IN_PLACE_ALLREDUCE[1],
        "t = x.reshape(min(len(x), 32), -1).T",
    ),
    Case(
        "… every other element",
        "nbdist.allreduce(x, inplace=True)",
        "y[:] = x; mpi.Allreduce(IN_PLACE, y); x[:] = y",
        "y = x; x = zeros(2 * len(x))[::2]",
    ),
    Case("… 3 ranks", *IN_PLACE_ALLREDUCE, rank_count=3),
    Case("… 4 ranks", *IN_PLACE_ALLREDUCE, rank_count=4),
    Case(
        "… on `buffer`",
        IN_PLACE_ALLREDUCE[0],
        "mpi.Allreduce(IN_PLACE, y)",
        f"y = x; {_BUFFER_SETUP}",
        SIZES_BYTES[2:],
    ),
    Case(
        "… on `buffer`, refilled each time",
        IN_PLACE_ALLREDUCE[0] + _REFILL_SUFFIX,
        "mpi.Allreduce(IN_PLACE, y); y.fill(0)",
        f"y = x; {_BUFFER_SETUP}",
        SIZES_BYTES[2:],
    ),
    Case(
        "… 200 arrays of 1 KiB",
        "nbdist.allreduce(parts, inplace=True)",
        "y = np.concatenate(parts); mpi.Allreduce(IN_PLACE, y); np.split(y, cuts)",
        "parts = [part.copy() for part in np.split(x, 200)]; cuts = list(range(256, len(x), 256))",
        (200 * KIB,),
    ),
    *_create_out_of_place_cases("allreduce", "Allreduce", "len(x)"),
    Case("broadcast in place", "nbdist.broadcast(x, inplace=True)", "mpi.Bcast(x)"),
    *_create_out_of_place_cases("allgather", "Allgather", "len(x) * n"),
    *_create_out_of_place_cases("reduce_scatter", "Reduce_scatter_block", "len(x) // n"),
    *_create_out_of_place_cases("alltoall", "Alltoall", "len(x)"),
    Case(
        "allreduce in place, torch, beside Gloo",
        IN_PLACE_ALLREDUCE[0],
        "dist.all_reduce(x)",
        "x = torch.from_numpy(x)",
        is_gloo_baseline=True,
    ),
]
