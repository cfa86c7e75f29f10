"""Gradients through the collectives, against autograd in one process that holds all inputs."""

import pytest
import torch
from support import get_failures
from torch.nn.functional import cross_entropy

import nbdist

RANK_COUNT = 3
SPLITS = [[1, 0, 3], [0, 0, 0], [2, 2, 1]]
REDUCERS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "min": torch.amin,
    "max": torch.amax,
    "prod": torch.prod,
}


def reduce_inputs(inputs, op):
    return REDUCERS[op](torch.stack(inputs), 0)


# By name: each rank's shape, the collective, and rank `r`'s result from all ranks' inputs.
CASES = {
    "broadcast": ([(2, 3)] * 3, lambda x, r: nbdist.broadcast(x, 1), lambda xs, r: xs[1]),
    "allgather": (
        [(2, 3), (0, 3), (5, 3)],
        lambda x, r: nbdist.allgather(x),
        lambda xs, r: torch.cat(xs),
    ),
    "allgather-scalar": ([()] * 3, lambda x, r: nbdist.allgather(x), lambda xs, r: torch.stack(xs)),
    "alltoall": (
        [(4, 2), (2, 2), (6, 2)],
        lambda x, r: nbdist.alltoall(x),
        lambda xs, r: torch.cat([x.tensor_split(RANK_COUNT)[r] for x in xs]),
    ),
    "alltoall-splits": (
        [(sum(splits), 2) for splits in SPLITS],
        lambda x, r: nbdist.alltoall(x, SPLITS[r]),
        lambda xs, r: torch.cat([x.split(s)[r] for x, s in zip(xs, SPLITS, strict=True)]),
    ),
    "container": (
        [(2,)] * 3,
        lambda x, r: nbdist.allreduce({"a": 1, "b": [x.detach(), x * 2], "c": x})["b"][1],
        lambda xs, r: 2 * sum(xs),
    ),
    "async": ([(2,)] * 3, lambda x, r: nbdist.allreduce_async(x).wait(), lambda xs, r: sum(xs)),
}
for op in REDUCERS:
    CASES[f"allreduce-{op}"] = (
        [(8, 4)] * 3,
        lambda x, r, op=op: nbdist.allreduce(x, op),
        lambda xs, r, op=op: reduce_inputs(xs, op),
    )
    CASES[f"reduce_scatter-{op}"] = (
        [(8, 4)] * 3,
        lambda x, r, op=op: nbdist.reduce_scatter(x, op),
        lambda xs, r, op=op: reduce_inputs(xs, op).tensor_split(RANK_COUNT)[r],
    )


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives_match_one_process(three_rank_cluster, name):
    shapes, call_collective, compute_expected = CASES[name]
    generator = torch.Generator().manual_seed(0)
    inputs = [  # few distinct values, so that there are ties and zeros
        torch.randint(-1, 3, shape, generator=generator).double().requires_grad_()
        for shape in shapes
    ]

    def compute_loss(y, rank):
        return (y.flatten() * (torch.arange(y.numel()) + rank + 1)).sin().sum()

    def compute_derivatives(loss, leaves):
        first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        second = torch.autograd.grad(penalty, leaves, materialize_grads=True)
        return [(a.detach(), b) for a, b in zip(first, second, strict=True)]

    def run_on_rank():
        rank = nbdist.rank()
        x = inputs[rank].clone()
        return compute_derivatives(compute_loss(call_collective(x, rank), rank), [x])[0]

    total = sum(compute_loss(compute_expected(inputs, rank), rank) for rank in range(RANK_COUNT))
    expected = compute_derivatives(total, inputs)
    torch.testing.assert_close(three_rank_cluster.run(run_on_rank), expected)


def test_contrastive_loss_with_uneven_rows_matches_one_process(three_rank_cluster):
    torch.manual_seed(0)
    images, texts, encoder = torch.randn(7, 4), torch.randn(7, 4), torch.nn.Linear(4, 3)

    def run_on_rank():
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD(encoder.parameters(), 1))
        shard = torch.arange(7).split([4, 1, 2])[nbdist.rank()]
        all_images = nbdist.allgather(encoder(images[shard]))
        all_texts = nbdist.allgather(encoder(texts[shard]))
        cross_entropy(all_images @ all_texts.T, torch.arange(7)).backward()
        optimizer.step()
        return encoder.weight.detach()

    weights = three_rank_cluster.run(run_on_rank)
    cross_entropy(encoder(images) @ encoder(texts).T, torch.arange(7)).backward()
    torch.testing.assert_close(weights, [(encoder.weight - encoder.weight.grad).detach()] * 3)


def test_gradient_of_mean_covers_only_ranks_outside_join(three_rank_cluster):
    def run_on_rank():
        x = torch.ones((), requires_grad=True)
        if rank := nbdist.rank():
            (nbdist.allreduce(x, "mean") * rank).backward()
        nbdist.join()
        return x.grad

    assert three_rank_cluster.run(run_on_rank) == [None, 1.5, 1.5]


def test_input_may_change_before_backward(two_rank_cluster):
    def run_on_rank():
        leaf = torch.full((), nbdist.rank() + 2.0, requires_grad=True)
        x = leaf.clone()
        handle, product = nbdist.allreduce_async(x), nbdist.allreduce(x, "prod")
        x.mul_(10)
        (handle.wait() + product).backward()
        return leaf.grad.item()

    assert two_rank_cluster.run(run_on_rank) == [2 * (1 + 3), 2 * (1 + 2)]


def test_backward_through_different_calls_is_a_mismatch(two_rank_cluster):
    def run_on_rank():
        x = torch.ones(2, requires_grad=True)
        [nbdist.allreduce(x), nbdist.allreduce(x)][nbdist.rank()].sum().backward()

    failure = get_failures(two_rank_cluster, run_on_rank)[0]
    assert failure.name == "MismatchError"
    assert "backward() through allreduce" in failure.message


def test_unused_gradient_needs_no_agreement(two_rank_cluster):
    def run_on_rank():
        x = torch.ones((), requires_grad=nbdist.rank() == 0)
        with torch.no_grad():
            assert not nbdist.allreduce(x).requires_grad
        return nbdist.allreduce(x).item(), nbdist.allreduce_async(x).wait().item()

    assert two_rank_cluster.run(run_on_rank) == [(2, 2), (2, 2)]
