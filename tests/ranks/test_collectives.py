"""The results of each collective, compared with NumPy's."""

import collections
import time

import numpy as np
import pytest
from arrays import (
    DTYPES,
    UFUNCS,
    ArraySpec,
    assert_arrays_equal,
    build_spec_strategy,
    compute_expected_reduction,
    list_supported_dtypes,
    run_checked_collective,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CliqueLayout

import nbdist
from nbdist.collectives.byte_transfers import broadcast_bytes
from nbdist.collectives.world import get_world

SLOW_SIZES = [1, 2, 4, 5, CliqueLayout(3), CliqueLayout(5)]
parametrize_size = pytest.mark.parametrize(
    "size", [3, *(pytest.param(size, marks=pytest.mark.slow) for size in SLOW_SIZES)], ids=str
)
ROW_COUNT_STRATEGY = st.one_of(st.integers(0, 9), st.integers(0, 30_000))
Point = collections.namedtuple("Point", "x y")


@parametrize_size
@settings(max_examples=200)
@given(st.sampled_from(list(UFUNCS)), st.booleans(), st.data())
def test_allreduce_matches_numpy(get_shared_cluster, size, op, inplace, data):
    inputs = data.draw(
        st.lists(build_spec_strategy(list_supported_dtypes(op, inplace)), min_size=1, max_size=4)
    )
    results = get_shared_cluster(size).run(
        lambda: run_checked_collective(inputs, nbdist.allreduce, inplace, op=op)
    )
    for spec, *results_by_rank in zip(inputs, *results, strict=True):
        assert_arrays_equal(
            results_by_rank[0],
            compute_expected_reduction(
                [spec.generate_values(rank) for rank in range(size)], op, get_shared_cluster(size)
            ),
        )
        assert len({result.tobytes() for result in results_by_rank}) == 1


@parametrize_size
@given(st.lists(build_spec_strategy(), min_size=1, max_size=4), st.booleans(), st.data())
def test_broadcast_returns_root_values(get_shared_cluster, size, inputs, inplace, data):
    root = data.draw(st.integers(0, size - 1))
    results = get_shared_cluster(size).run(
        lambda: run_checked_collective(inputs, nbdist.broadcast, inplace, root=root)
    )
    for spec, *results_by_rank in zip(inputs, *results, strict=True):
        for result in results_by_rank:
            assert_arrays_equal(result, spec.generate_values(root))


@parametrize_size
@settings(max_examples=50)
@given(st.sampled_from(list(UFUNCS)), st.sets(st.integers(0, 4)), st.integers(0, 3), st.data())
def test_buffer_allreduce_matches_numpy(get_shared_cluster, size, op, copying_ranks, offset, data):
    """Also covers a slice of a buffer, and `copying_ranks` that pass ordinary memory."""
    spec = data.draw(build_spec_strategy(list_supported_dtypes(op, inplace=True)))

    def run_on_rank():
        shared = nbdist.buffer(spec.shape, spec.dtype)
        assert not shared.any()
        shared[...] = spec.generate_values(nbdist.rank())
        flat = (shared.copy() if nbdist.rank() in copying_ranks else shared).reshape(-1)
        nbdist.allreduce(flat[offset:], op, inplace=True)
        return flat

    inputs = [spec.generate_values(rank).reshape(-1) for rank in range(size)]
    for original, result in zip(inputs, get_shared_cluster(size).run(run_on_rank), strict=True):
        assert_arrays_equal(
            result,
            np.concatenate(
                [
                    original[:offset],
                    compute_expected_reduction(inputs, op, get_shared_cluster(size))[offset:],
                ]
            ),
        )


@parametrize_size
@given(st.sampled_from(list(UFUNCS)), st.data())
def test_reduce_scatter_returns_shards_of_reduction(get_shared_cluster, size, op, data):
    non_scalar_specs = build_spec_strategy(list_supported_dtypes(op, inplace=False)).filter(
        lambda spec: spec.shape
    )
    inputs = data.draw(st.lists(non_scalar_specs, min_size=1, max_size=3))
    results = get_shared_cluster(size).run(
        lambda: run_checked_collective(inputs, nbdist.reduce_scatter, None, op=op)
    )
    for spec, *results_by_rank in zip(inputs, *results, strict=True):
        reduction = compute_expected_reduction(
            [spec.generate_values(rank) for rank in range(size)], op, get_shared_cluster(size)
        )
        for result, shard in zip(results_by_rank, np.array_split(reduction, size), strict=True):
            assert_arrays_equal(result, shard)


def build_ragged_strategy(size):
    """Generates a list of specs for each rank. Only the row counts differ between ranks."""
    leaves = st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 4), max_size=2))
    return st.builds(
        lambda leaves, counts, seed: [
            [ArraySpec(dtype, (count, *row_shape), seed) for dtype, row_shape in leaves]
            for count in counts
        ],
        st.lists(leaves, min_size=1, max_size=3),
        st.lists(ROW_COUNT_STRATEGY, min_size=size, max_size=size),
        st.integers(0, 999),
    )


@parametrize_size
@given(st.data())
def test_allgather_concatenates_rows(get_shared_cluster, size, data):
    inputs = data.draw(build_ragged_strategy(size))
    results = get_shared_cluster(size).run(
        lambda: run_checked_collective(inputs[nbdist.rank()], nbdist.allgather, None)
    )
    for index, results_by_rank in enumerate(zip(*results, strict=True)):
        expected = np.concatenate(
            [inputs[rank][index].generate_values(rank) for rank in range(size)]
        )
        for result in results_by_rank:
            assert_arrays_equal(result, expected)


@parametrize_size
@given(st.booleans(), st.data())
def test_alltoall_distributes_rows(get_shared_cluster, size, use_default_splits, data):
    inputs = data.draw(build_ragged_strategy(size))
    rng = np.random.default_rng(inputs[0][0].seed)
    splits = [
        rng.multinomial(rank_specs[0].shape[0], rng.dirichlet([1] * size)) for rank_specs in inputs
    ]

    def run_on_rank():
        rank = nbdist.rank()
        return run_checked_collective(
            inputs[rank], nbdist.alltoall, None, splits=None if use_default_splits else splits[rank]
        )

    for rank, results in enumerate(get_shared_cluster(size).run(run_on_rank)):
        for index, result in enumerate(results):
            parts_by_sender = [
                np.array_split(
                    rank_specs[index].generate_values(peer),
                    size if use_default_splits else splits[peer].cumsum(),
                )
                for peer, rank_specs in enumerate(inputs)
            ]
            assert_arrays_equal(result, np.concatenate([parts[rank] for parts in parts_by_sender]))


@given(st.lists(build_spec_strategy(), min_size=1, max_size=3), st.permutations(range(3)))
def test_recv_returns_sent_values(three_rank_cluster, inputs, order):
    def run_on_rank():
        if nbdist.rank() == order[0]:
            nbdist.send(
                {"x": [spec.generate_view(0)[0] for spec in inputs], "n": (1, 2.5)}, order[1]
            )
        return nbdist.recv(order[0]) if nbdist.rank() == order[1] else None

    received = three_rank_cluster.run(run_on_rank)[order[1]]
    assert repr(received["n"]) == "(1, 2.5)"
    for spec, array in zip(inputs, received["x"], strict=True):
        assert_arrays_equal(array, spec.generate_values(0))


@pytest.mark.parametrize("size", [3, CliqueLayout(3)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "int64"])
@pytest.mark.parametrize(
    ("method", "options"), [("allgather", ()), ("alltoall", (None,)), ("reduce_scatter", ("sum",))]
)
def test_transport_writes_to_out_only_if_usable(get_shared_cluster, size, dtype, method, options):
    def check_destinations():
        call = getattr(get_world().transport, method)
        memory = np.zeros(100, dtype)
        x = memory[:12].reshape(6, 2)
        x[...] = np.arange(12).reshape(6, 2) + nbdist.rank()
        expected = call(x, *options, "")
        count = expected.size

        for out in np.zeros_like(expected), np.zeros(count, dtype):
            assert call(x, *options, "", out) is out
            assert_arrays_equal(out.reshape(expected.shape), expected)

        read_only = np.zeros(count, dtype)
        read_only.flags.writeable = False
        unusable = [
            read_only,
            np.zeros(2 * count, dtype)[::2],
            np.zeros(count, "uint16" if dtype == "float16" else "float64"),
            np.zeros(count + 1, dtype),
            memory[11 : 11 + count],
        ]
        for out in unusable:
            original = out.copy()
            result = call(x, *options, "", out)
            assert not np.shares_memory(result, out)
            assert_arrays_equal(result, expected)
            assert_arrays_equal(out, original)

        out = np.zeros_like(expected)
        assert_arrays_equal(call([x], *options, "", out)[0], expected)
        assert not out.any()

        # Ranks need not agree on whether they pass `out`.
        assert_arrays_equal(call(x, *options, "", out if nbdist.rank() else None), expected)

    get_shared_cluster(size).run(check_destinations)


@pytest.mark.parametrize("size", [3, CliqueLayout(3)], ids=str)
def test_guarded_transfer_runs_only_if_tokens_match(get_shared_cluster, size):
    def run_on_rank():
        transport, transfer_count = get_world().transport, 0

        def run_transfer(guard):
            nonlocal transfer_count
            guard.synchronize()
            guard.check_peers()
            guard.synchronize()
            transfer_count += 1

        results = [
            transport.run_guarded_transfer("allreduce", 0, "", token, run_transfer)
            for token in (1, nbdist.rank())
        ]
        return results, transfer_count

    assert get_shared_cluster(size).run(run_on_rank) == [([True, False], 1)] * 3


def test_allgather_stacks_scalars(three_rank_cluster):
    gathered = three_rank_cluster.run(
        lambda: nbdist.allgather({"n": nbdist.rank(), "x": np.float32(1), "no": []})
    )
    assert repr(gathered[2]) == repr({"n": np.arange(3), "x": np.ones(3, "f4"), "no": []})


@pytest.mark.parametrize(
    "name", ["allreduce", "broadcast", "allgather", "reduce_scatter", "alltoall"]
)
@pytest.mark.parametrize("count", [0, pytest.param(20_000, marks=pytest.mark.slow)])
def test_empty_and_very_long_lists(three_rank_cluster, name, count):
    def run_on_rank():
        parts = getattr(nbdist, name)([np.full(3, index + nbdist.rank()) for index in range(count)])
        return [part[-1] for part in parts]

    scale, offset = {"allreduce": (3, 3), "reduce_scatter": (3, 3), "broadcast": (1, 0)}.get(
        name, (1, 2)
    )
    assert (
        three_rank_cluster.run(run_on_rank)
        == [[scale * index + offset for index in range(count)]] * 3
    )


@pytest.mark.parametrize("length", [5, 100_000])
@pytest.mark.parametrize("orders", ["FFF", "FCF"])
def test_memory_order_does_not_affect_result(three_rank_cluster, length, orders):
    def run_on_rank():
        x = np.arange(3 * length).reshape(3, length).copy(orders[nbdist.rank()])
        return nbdist.allreduce(x), nbdist.broadcast(x, 1), nbdist.allreduce(x, inplace=True)

    x = np.arange(3 * length).reshape(3, length)
    np.testing.assert_array_equal(three_rank_cluster.run(run_on_rank), [[3 * x, x, 3 * x]] * 3)


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_min_and_max_propagate_nan_from_any_rank(three_rank_cluster, op, dtype):
    def run_on_rank():
        x = np.arange(303, dtype=dtype)
        x[nbdist.rank() :: 4] = np.nan
        return np.flatnonzero(~np.isnan(nbdist.allreduce(x, op))).tolist()

    assert three_rank_cluster.run(run_on_rank) == [list(range(3, 303, 4))] * 3


def test_container_and_number_types_are_preserved(two_rank_cluster):
    def run_on_rank():
        r = nbdist.rank()
        items = [
            ("b", [r, r + 0.5, True]),
            ("a", (np.float32(r), Point(1j, np.arange(2)))),
            (3, {}),
        ]
        return nbdist.allreduce(dict(reversed(items) if r else items))

    first, second = two_rank_cluster.run(run_on_rank)
    assert repr(first) == repr(
        {"b": [1, 2.0, 2], "a": (np.float32(1), Point(2j, np.array([0, 2]))), 3: {}}
    )
    assert list(second) == [3, "a", "b"]


@pytest.mark.parametrize("length", [3, 200_000])
def test_aliased_memory_is_reduced_once(two_rank_cluster, length):
    def run_on_rank():
        x = np.ones(length)
        nbdist.allreduce([x, x[1:], x], inplace=True)
        return np.unique(x).tolist()

    assert two_rank_cluster.run(run_on_rank) == [[2], [2]]


def test_all_float16_values_reduce_as_in_numpy(three_rank_cluster):
    def generate_values(rank):
        return np.random.default_rng(rank).permutation(2**16).astype(np.uint16).view(np.float16)

    def run_on_rank(op):
        return nbdist.allreduce(generate_values(nbdist.rank()), op)

    for op in UFUNCS:
        result, *_ = three_rank_cluster.run(run_on_rank, op)
        assert_arrays_equal(
            result,
            compute_expected_reduction(
                [generate_values(rank) for rank in range(3)], op, three_rank_cluster
            ),
        )


def test_float16_accumulates_in_float32(two_rank_cluster):
    results = two_rank_cluster.run(lambda: nbdist.allreduce(np.float16(60000), "mean"))
    assert results == [60000, 60000]


def test_float16_partial_sum_does_not_overflow(three_rank_cluster):
    def run_on_rank(negative_rank):
        x = np.full(3, -40000 if nbdist.rank() == negative_rank else 40000, np.float16)
        return [*nbdist.reduce_scatter(x), *nbdist.allreduce(x, inplace=True), *x]

    for negative_rank in range(3):
        assert three_rank_cluster.run(run_on_rank, negative_rank) == [[40000] * 7] * 3


def test_object_collectives_copy_objects(three_rank_cluster):
    def run_on_rank():
        payload = {"rank": nbdist.rank(), "padding": "x" * 300_000 * nbdist.rank()}
        root_payload = nbdist.broadcast_object(payload, 2)
        return root_payload["rank"], [other["rank"] for other in nbdist.allgather_object(payload)]

    assert three_rank_cluster.run(run_on_rank) == [(2, [0, 1, 2])] * 3


@pytest.mark.parametrize("length", [0, 1, 1015, 1016, 1017, 300_000])
def test_broadcast_bytes_around_inline_limit(two_rank_cluster, length):
    data = np.random.default_rng(length).bytes(length)

    def run_on_rank():
        return bytes(broadcast_bytes(get_world().transport, data if nbdist.rank() else b"", 1, ""))

    assert two_rank_cluster.run(run_on_rank) == [data, data]


def test_barrier_waits_for_last_rank(three_rank_cluster, tmp_path):
    def run_on_rank():
        time.sleep(0.1 * nbdist.rank())
        (tmp_path / str(nbdist.rank())).touch()
        nbdist.barrier()
        return len(list(tmp_path.iterdir()))

    assert three_rank_cluster.run(run_on_rank) == [3, 3, 3]
