"""The collectives' errors for invalid arguments."""

import pytest
from support import assert_healthy, get_failures


@pytest.mark.parametrize(
    ("call", "error", "fragment"),
    [
        ("allreduce('text')", "TypeError", "not str"),
        ("allreduce(np.ones(2), 'avg')", "ValueError", "not 'avg'"),
        ("allreduce(np.ones(2, int), 'mean', inplace=True)", "TypeError", "cannot be in place"),
        ("allreduce(1.0, inplace=True)", "TypeError", "a number cannot"),
        ("allreduce(np.broadcast_to(1., 2), inplace=True)", "ValueError", "read-only"),
        ("allreduce(np.ones(2, complex), 'max')", "TypeError", "no max"),
        ("allreduce(np.ones(2, '>f4'))", "TypeError", ">f4"),
        ("allreduce(np.ones(2, object))", "TypeError", "object"),
        ("allreduce(np.ma.ones(2))", "TypeError", "MaskedArray"),
        ("allreduce(2**62)", "OverflowError", "64 bits"),
        ("broadcast(np.ones(2), root=2)", "ValueError", "no rank 2 among ranks 0-1"),
        ("reduce_scatter(1.0)", "ValueError", "ndim >= 1"),
        ("alltoall(np.ones(3), [1, 1])", "ValueError", "add up to 2, but there are 3"),
        ("alltoall(np.ones(3), [4, -1])", "ValueError", "2 non-negative row counts"),
        ("allreduce_async('text')", "TypeError", "not str"),
        ("new_group([0, 0])", "ValueError", "only once"),
        ("new_group([0, 2])", "ValueError", "no rank 2"),
        ("send(1, nbdist.rank())", "ValueError", "itself"),
        ("barrier(device_ids=[0])", "TypeError", "device_ids"),
        ("barrier(None)", "TypeError", "positional"),
        ("barrier(timeout=-1)", "ValueError", "seconds"),
        ("buffer(-1, 'f4')", "ValueError", "negative"),
        ("buffer(2**50, 'f4')", "MemoryError", "exceed"),
    ],
)
def test_invalid_argument_error_names_cause(two_rank_cluster, call, error, fragment):
    failures = get_failures(two_rank_cluster, f"import numpy as np\nnbdist.{call}")
    assert [failure.name for failure in failures.values()] == [error, error]
    assert fragment in failures[0].message
    assert_healthy(two_rank_cluster)
