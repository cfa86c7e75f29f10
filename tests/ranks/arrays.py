"""Seeded inputs that a rank and a test can both generate, and NumPy's results for them."""

import functools
import math
import os
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import nbdist

INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGER_DTYPES, "float16", "float32", "float64", "complex64", "complex128"]
UFUNCS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}
MEMORY_LAYOUTS = ["contiguous", "transposed", "strided", "reversed", "unaligned"]

# From empty to several chunks, with lengths that no vector width or rank count divides.
SHAPE_STRATEGY = st.one_of(
    st.lists(st.integers(0, 9), max_size=3).map(tuple),
    st.tuples(st.integers(1, 150_000)),
    st.tuples(st.integers(2, 90), st.integers(1, 7), st.integers(2, 200)),
)


class ArraySpec(NamedTuple):
    """Describes a pseudo-random array for each rank."""

    dtype: str
    shape: tuple
    seed: int = 0

    def generate_values(self, rank):
        rng, dtype = np.random.default_rng([self.seed, rank]), np.dtype(self.dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return np.array(rng.integers(limits.min, limits.max, self.shape, dtype, True))
        real, imaginary = rng.normal(size=(2, *self.shape))
        values = {"b": real > 0, "f": real, "c": real + 1j * imaginary}[dtype.kind]
        return np.array(values, dtype)

    def generate_view(self, rank):
        """Returns the values in a memory layout that differs by rank, and their base memory."""
        values = self.generate_values(rank)
        rng = np.random.default_rng([self.seed, rank, 1])
        layout = MEMORY_LAYOUTS[rng.integers(len(MEMORY_LAYOUTS))]
        memory = np.zeros(2 * values.nbytes + 32, np.uint8)
        start = 17 if layout == "unaligned" else 16
        flat = memory[start : start + 2 * values.nbytes].view(self.dtype)
        flat = {"strided": flat[::2], "reversed": flat[::-1]}.get(layout, flat)[: values.size]
        view = flat.reshape(self.shape, order="F" if layout == "transposed" else "C")
        view[...] = values
        return view, memory


def build_spec_strategy(dtypes=DTYPES):
    return st.builds(ArraySpec, st.sampled_from(dtypes), SHAPE_STRATEGY, st.integers(0, 999))


def list_supported_dtypes(op, inplace):
    rejected_kinds = {"min": "c", "max": "c"} | ({"sum": "b", "mean": "biu"} if inplace else {})
    return [dtype for dtype in DTYPES if np.dtype(dtype).kind not in rejected_kinds.get(op, "")]


def compute_expected_reduction(arrays, op, cluster):
    """Reduces within each host and then across hosts. A mean is the weighted mean of host means."""
    if arrays[0].dtype == np.float16 and op in ("sum", "prod"):
        widened = [array.astype(np.float32) for array in arrays]
        with np.errstate(over="ignore"):
            return compute_expected_reduction(widened, op, cluster).astype(np.float16)
    ranks_by_host = get_ranks_by_host(cluster)
    host_results = [_reduce_in_order([arrays[r] for r in ranks], op) for ranks in ranks_by_host]
    if op == "mean":
        divisor = math.gcd(*map(len, ranks_by_host))
        pairs = zip(host_results, ranks_by_host, strict=True)
        host_results = [result for result, ranks in pairs for _ in ranks[::divisor]]
    return _reduce_in_order(host_results, op)


@functools.cache
def get_ranks_by_host(cluster):
    host_indices = cluster.run(lambda: int(os.environ["GROUP_RANK"]))
    return [np.flatnonzero(np.equal(host_indices, i)) for i in range(max(host_indices) + 1)]


def _reduce_in_order(arrays, op):
    """Accumulates float16 in float32."""
    dtype = arrays[0].dtype
    if op == "mean" and dtype.kind in "biu":
        dtype = np.dtype(np.float64)
    elif op == "sum" and dtype.kind == "b":
        dtype = np.dtype(np.int64)
    accumulator_dtype = np.float32 if dtype == np.float16 else dtype
    with np.errstate(all="ignore"):
        total = functools.reduce(UFUNCS[op], [array.astype(accumulator_dtype) for array in arrays])
        return np.array(total / len(arrays) if op == "mean" else total).astype(dtype)


def assert_arrays_equal(actual, expected):
    if expected.dtype.kind == "c":  # NumPy's complex arithmetic rounds differently
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)
    else:
        np.testing.assert_array_equal(actual, expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)


def run_checked_collective(specs, collective, inplace, **options):
    """On a rank, calls `collective` and checks that it writes to no memory but its result.

    `inplace` is None for a collective that has no such parameter.
    """
    rank = nbdist.rank()
    views, memories = zip(*(spec.generate_view(rank) for spec in specs), strict=True)
    x = views[0] if len(specs) == 1 else list(views)
    result = collective(x, **options, **({} if inplace is None else {"inplace": inplace}))
    assert (result is x) == bool(inplace)
    results = [np.array(array) for array in ([result] if len(specs) == 1 else result)]
    for spec, view, memory in zip(specs, views, memories, strict=True):
        if not inplace:
            assert_arrays_equal(view, spec.generate_values(rank))
        view[...] = 0
        assert not memory.any()
    return results
