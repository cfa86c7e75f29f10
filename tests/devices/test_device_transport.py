"""The transport for GPU tensors, on each of its backends. The oracle is NumPy."""

import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import get_failures
from torch import nn

import nbdist

SIZE = 3
BACKENDS = [
    "nccl",
    pytest.param("pinned", marks=pytest.mark.slow),
    pytest.param("gloo", marks=pytest.mark.slow),
    pytest.param("ipc", marks=pytest.mark.gpu),
]
NUMPY_OPERATORS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "prod": np.prod}
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64]
shapes = st.one_of(
    st.lists(st.integers(0, 5), max_size=3), st.lists(st.just(170), min_size=2, max_size=2)
)
leaves = st.lists(st.tuples(st.sampled_from(DTYPES), shapes), min_size=1, max_size=3)
limit_examples = settings(max_examples=25)


def configure_rank(backend):
    from nbdist.collectives.transports.device import plans, shared_buffers

    os.environ["NBDIST_GPU_TRANSPORT"] = backend
    # So that data takes many chunks and batches.
    shared_buffers.IPC_SLOT_BYTES = shared_buffers.PINNED_SLOT_BYTES = plans.BATCH_BYTES = 1 << 16


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(start_device_cluster, backend):
    with start_device_cluster(SIZE) as cluster:
        cluster.run(configure_rank, backend)
        yield cluster.options(timeout=40)


def generate_values(rank, dtype, shape):
    """Small multiples of three, so that every operator is exact in every dtype."""
    return (3 * torch.tensor(np.random.default_rng(rank).integers(0, 3, shape))).to(dtype)


def create_rank_tensor(dtype, shape):
    """In a layout that differs by rank."""
    x = generate_values(nbdist.rank(), dtype, shape).to(os.environ["DEVICE"])
    layouts = [
        x,
        torch.stack([x, x], -1)[..., 0],
        x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]) if x.ndim else x,
    ]
    return layouts[nbdist.rank()]


def call_collective(collective, inputs, **options):
    x = [create_rank_tensor(*leaf) for leaf in inputs]
    results = collective(x[0] if len(x) == 1 else x, **options)
    results = [results] if len(x) == 1 else results
    for leaf, tensor, result in zip(inputs, x, results, strict=True):
        assert result.device == tensor.device
        assert (
            result is tensor if options.get("inplace") else tensor.equal(create_rank_tensor(*leaf))
        )
    return results


def compute_reduction(leaf, op):
    return NUMPY_OPERATORS[op](
        [generate_values(rank, *leaf).double().numpy() for rank in range(SIZE)], axis=0
    )


def assert_matches_array(tensor, array):
    assert tensor.shape == array.shape
    np.testing.assert_allclose(tensor.double().numpy(), array, rtol=1e-6)


@limit_examples
@given(leaves, st.sampled_from(list(NUMPY_OPERATORS)), st.booleans())
def test_allreduce_matches_numpy(cluster, inputs, op, inplace):
    keeps_dtype = [
        d.is_floating_point or op not in ("mean", "sum" * (d is torch.bool)) for d, _ in inputs
    ]
    inplace &= all(keeps_dtype)
    for results in cluster.run(call_collective, nbdist.allreduce, inputs, op=op, inplace=inplace):
        for leaf, result, keeps in zip(inputs, results, keeps_dtype, strict=True):
            assert_matches_array(result, compute_reduction(leaf, op))
            assert (result.dtype is leaf[0]) == keeps


@limit_examples
@given(leaves, st.integers(0, SIZE - 1), st.booleans())
def test_broadcast_copies_root(cluster, inputs, root, inplace):
    results = cluster.run(call_collective, nbdist.broadcast, inputs, root=root, inplace=inplace)
    torch.testing.assert_close(results, [[generate_values(root, *leaf) for leaf in inputs]] * SIZE)


@limit_examples
@given(leaves, st.sampled_from(list(NUMPY_OPERATORS)))
def test_reduce_scatter_matches_numpy(cluster, inputs, op):
    inputs = [(dtype, shape or [1]) for dtype, shape in inputs]
    for rank, results in enumerate(
        cluster.run(call_collective, nbdist.reduce_scatter, inputs, op=op)
    ):
        for leaf, result in zip(inputs, results, strict=True):
            assert_matches_array(result, np.array_split(compute_reduction(leaf, op), SIZE)[rank])


@limit_examples
@given(leaves, st.lists(st.integers(0, 3), min_size=SIZE**2, max_size=SIZE**2))
def test_ragged_allgather_and_alltoall(cluster, inputs, counts):
    table = np.reshape(counts, (SIZE, SIZE)).tolist()

    def get_rank_inputs(rank):
        return [(dtype, [sum(table[rank]), *shape]) for dtype, shape in inputs]

    def run_on_rank():
        rank_inputs, splits = get_rank_inputs(nbdist.rank()), table[nbdist.rank()]
        return call_collective(nbdist.allgather, rank_inputs), call_collective(
            nbdist.alltoall, rank_inputs, splits=splits
        )

    sent = [
        [generate_values(rank, *leaf) for leaf in get_rank_inputs(rank)] for rank in range(SIZE)
    ]
    for rank, (gathered, exchanged) in enumerate(cluster.run(run_on_rank)):
        for index in range(len(inputs)):
            assert gathered[index].equal(torch.cat([x[index] for x in sent]))
            parts = [x[index].split(table[peer])[rank] for peer, x in enumerate(sent)]
            assert exchanged[index].equal(torch.cat(parts))


def test_result_is_written_into_out_only_if_it_fits(cluster):
    def run_on_rank():
        x = torch.arange(6.0, device=os.environ["DEVICE"]) + nbdist.rank()
        transport = nbdist.collectives.world.get_world().get_transport(x.device)
        calls = [
            lambda out: transport.allgather(x, "", out),
            lambda out: transport.alltoall(x, None, "", out),
            lambda out: transport.reduce_scatter(x, "sum", "", out),
        ]
        for call in calls:
            expected = call(None)
            out = torch.zeros_like(expected).view(2, -1)
            assert call(out) is out
            assert out.view(-1).equal(expected)
            for unfit in out.double(), out[0], x, out.repeat(1, 2)[:, ::2]:
                result = call(unfit)
                assert (result is unfit, result.equal(expected)) == (False, True)
        memory = torch.cat([x[:1], x])
        overlapping = memory[:6]
        result = transport.alltoall(torch.from_dlpack(memory[1:]), None, "", overlapping)
        assert (result is overlapping, result.equal(calls[1](None))) == (False, True)

    cluster.run(run_on_rank)


def test_special_values_and_mixed_containers(cluster):
    cluster.execute("""
        x = torch.tensor([float("nan") if r == 1 else 1.0, 60000], device=device).half()
        tied, z = torch.ones(3, device=device), torch.tensor([1j], device=device).conj()
        with torch.inference_mode():
            early = nbdist.allreduce_async(torch.ones(1, device=device) * 3, "mean", inplace=True)
            early = early.wait()
        found = [
            nbdist.allreduce(x, "max").tolist(),
            nbdist.allreduce(x, "mean")[1].item(),
            nbdist.allreduce([tied, tied[1:], tied], inplace=True)[0].tolist(),
            nbdist.allreduce(z).item().imag,
            nbdist.allreduce([z, z * 2], inplace=True)[0].item().imag,
            nbdist.allreduce({"n": r, "x": early})["n"],
            nbdist.allgather([torch.tensor(r, device=device), r])[0].tolist(),
        ]
    """)
    for found in cluster.pull("found"):
        np.testing.assert_equal(found, [[np.nan, 60000], 60000, [3, 3, 3], -3, -3, 3, [0, 1, 2]])


def test_overlapping_tensors_in_different_batches_are_reduced_once(cluster):
    cluster.execute("""
        x = torch.full((3, 20_000), r + 1.0, device=device)
        nbdist.allreduce([x[:2], x[0], x[1:, ::2], x[:, :9].T], inplace=True)
        x = x.cpu()
    """)
    expected = torch.full((SIZE, 3, 20_000), 6.0)
    expected[:, 2, 9::2] = torch.tensor([[1.0], [2.0], [3.0]])
    assert torch.stack(cluster.pull("x")).equal(expected)


def train_model(wrap, ranks_by_step, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 2100), nn.Tanh(), nn.Linear(2100, 2), nn.Linear(2, 1))
    model.double().to(device)
    optimizer = wrap(torch.optim.SGD(model.parameters(), 0.001, momentum=0.9))
    for step, active in enumerate(ranks_by_step):
        optimizer.zero_grad()
        x = torch.cat([generate_values(rank + step, torch.double, (2, 9)) for rank in active])
        model(x.to(device)).square().mean().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.slow
def test_training_with_join_matches_one_process(cluster):
    def run_on_rank():
        steps = [[nbdist.rank()]] * (1 + nbdist.rank())
        model, _optimizer = train_model(
            nbdist.torch.DistributedOptimizer, steps, os.environ["DEVICE"]
        )
        nbdist.join()
        return model.state_dict()

    oracle, _ = train_model(lambda inner: inner, [[0, 1, 2], [1, 2], [2]])
    torch.testing.assert_close(cluster.run(run_on_rank), [oracle.state_dict()] * SIZE)


def assert_healthy(cluster):
    cluster.execute(
        "total = nbdist.allreduce(torch.ones(99_999, device=device) * r).unique().item()"
    )
    assert cluster.pull("total") == [3] * SIZE


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("nbdist.allreduce(torch.ones(1 + r, device=device))", "MismatchError", "float32[3]"),
        ("nbdist.allreduce(x if r else x.cpu().numpy())", "MismatchError", "float32[2] on"),
        ("nbdist.allgather(x if r else x[None])", "MismatchError", "float32[1, 2]"),
        ("nbdist.broadcast(x, r)", "MismatchError", "root=2"),
        ("assert r == 0; nbdist.allreduce(x)", "PeerError", "raised an exception"),
        ("r or nbdist.allreduce_async(x)", "PeerError", "finished without"),
        ("nbdist.allreduce(x.to(torch.uint32))", "TypeError", "no arithmetic for uint32"),
    ],
)
def test_invalid_call_fails_before_transfer(cluster, code, name, message):
    failure = get_failures(cluster, f"x = torch.ones(2, device=device)\n{code}")[0]
    assert (failure.name, message in failure.message) == (name, True), failure.message
    assert_healthy(cluster)


def inject_transfer_fault(fault):
    """On rank 1, once all ranks have committed to the next allreduce."""
    device_backend = nbdist.collectives.world.get_world()._device_transport._backend

    def fail_then_allreduce(*arguments):
        del device_backend.allreduce
        fault()
        device_backend.allreduce(*arguments)

    if nbdist.rank() == 1:
        device_backend.allreduce = fail_then_allreduce


def test_failed_transfer_is_aborted_and_next_call_works(cluster):
    assert_healthy(cluster)
    cluster.run(inject_transfer_fault, lambda: [__import__("time").sleep(0.3), 1 / 0])
    failures = get_failures(cluster, "nbdist.allreduce(torch.ones(9, device=device))")
    names = [failure.name for failure in failures.values()]
    assert names == ["PeerError", "ZeroDivisionError", "PeerError"]
    assert_healthy(cluster)


def test_interrupt_is_deferred_until_transfer_ends(cluster):
    def run_on_rank():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        inject_transfer_fault(lambda: signal.raise_signal(signal.SIGINT))
        x = torch.ones(99_999, device=os.environ["DEVICE"])
        try:
            nbdist.allreduce(x, inplace=True)
        except KeyboardInterrupt:
            return "interrupted", x.unique().item()
        return "whole", x.unique().item()

    assert_healthy(cluster)
    assert cluster.run(run_on_rank) == [("whole", 3), ("interrupted", 3), ("whole", 3)]


@pytest.mark.slow
def test_death_in_transfer_releases_peers(start_device_cluster, backend):
    with start_device_cluster(SIZE) as cluster:
        cluster.run(configure_rank, backend)
        assert_healthy(cluster)
        cluster.run(inject_transfer_fault, lambda: [__import__("time").sleep(0.3), os._exit(9)])
        failures = get_failures(
            cluster, "kept = torch.ones(9, device=device); nbdist.allreduce(kept * 2)"
        )
        assert [failures[rank].name for rank in (0, 2)] == ["PeerError"] * 2
        assert "rank 1 died" in failures[0].message
        cluster.restart(keep=["kept"])
        assert cluster.pull("kept", rank=1).sum() == 9
