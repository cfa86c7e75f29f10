"""Collectives on CPU tensors."""

import pytest
import torch
from arrays import get_ranks_by_host
from support import get_failures

import nbdist


def generate_tensor(rank, dtype, shape=(3, 4, 50, 60)):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(rank)) * 9).to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_allreduce_matches_torch(three_rank_cluster, dtype, inplace):
    def run_on_rank():
        x = generate_tensor(nbdist.rank(), dtype)
        x = x.contiguous(memory_format=torch.channels_last) if nbdist.rank() else x
        result = nbdist.allreduce({"x": x}, inplace=inplace)["x"]
        assert (result is x) == inplace
        return result

    inter_host_dtype = torch.float32 if dtype is torch.float16 else dtype
    host_sums = [
        sum(generate_tensor(int(r), dtype).float() for r in ranks).to(inter_host_dtype)
        for ranks in get_ranks_by_host(three_rank_cluster)
    ]
    for result in three_rank_cluster.run(run_on_rank):
        torch.testing.assert_close(
            result, sum(part.float() for part in host_sums).to(dtype), rtol=0, atol=0
        )


def test_broadcast_accepts_state_dict(two_rank_cluster):
    def run_on_rank():
        layer = torch.nn.BatchNorm1d(2)
        layer.running_mean += nbdist.rank() + 1
        layer.load_state_dict(nbdist.broadcast(layer.state_dict(), root=1))
        return layer.running_mean.tolist()

    assert two_rank_cluster.run(run_on_rank) == [[2, 2], [2, 2]]


def test_autograd_detects_inplace_allreduce(two_rank_cluster):
    def run_on_rank():
        result = torch.ones(2, requires_grad=True).exp()
        nbdist.allreduce(result, inplace=True)
        result.sum().backward()

    assert (
        "modified by an inplace operation" in get_failures(two_rank_cluster, run_on_rank)[0].message
    )


def test_buffer_with_torch_dtype_is_tensor(two_rank_cluster):
    def run_on_rank():
        shared = nbdist.buffer((100, 99), torch.bfloat16).fill_(nbdist.rank() + 1)
        return nbdist.allreduce(shared, inplace=True).unique().tolist(), shared.shape

    assert two_rank_cluster.run(run_on_rank) == [([3], (100, 99))] * 2


def test_every_call_returns_tensors_for_tensors(two_rank_cluster):
    def run_on_rank():
        x = torch.arange(2, dtype=torch.bfloat16) + 10 * nbdist.rank()
        received = nbdist.recv(0) if nbdist.rank() else nbdist.send(x, 1)
        calls = [nbdist.allgather, nbdist.alltoall, nbdist.reduce_scatter]
        return [received, nbdist.allreduce_async(x).wait(), *(call(x) for call in calls)]

    results = two_rank_cluster.run(run_on_rank)[1]
    assert [x.tolist() for x in results] == [[0, 1], [10, 12], [0, 1, 10, 11], [1, 11], [12]]
    assert {x.dtype for x in results} == {torch.bfloat16}


def test_different_devices_are_mismatch(two_rank_cluster):
    failures = get_failures(
        two_rank_cluster,
        lambda: nbdist.allreduce(torch.ones(2, device=["cpu", "meta"][nbdist.rank()])),
    )
    assert [failure.name for failure in failures.values()] == ["MismatchError"] * 2
    assert "rank 1   allreduce(sum) float32[2] on meta" in failures[0].message


def test_tensor_on_unsupported_device_is_rejected(two_rank_cluster):
    failures = get_failures(
        two_rank_cluster, lambda: nbdist.allreduce(torch.ones(2, device="meta"))
    )
    assert "expected a CPU or GPU tensor" in failures[0].message
