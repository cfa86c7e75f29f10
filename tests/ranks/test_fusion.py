"""The fused update and the in-place averaging, beside torch's plain loop in one process."""

from functools import partial

import pytest
import torch
from reference import assert_matches_reference
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW

import nbdist

OPTIMIZERS = [
    AdamW,
    partial(Adam, amsgrad=True, weight_decay=0.1),
    partial(SGD, momentum=0.9, dampening=0.1),
    partial(Adagrad, lr_decay=0.1),
]


def transpose_memory(tensor):
    return tensor.mT.contiguous().mT


def change_nothing(weights, optimizer):
    pass


def transpose_gradient(weights, optimizer):
    weights[0].grad.data = transpose_memory(weights[0].grad)


def transpose_state(weights, optimizer):
    state = optimizer.state.get(weights[0], {})
    state |= {name: transpose_memory(value) for name, value in state.items() if value.ndim}


def transpose_gradient_in_hook(weights, optimizer):
    optimizer.register_step_pre_hook(lambda *_: transpose_gradient(weights, optimizer))


@pytest.mark.parametrize(
    "change", [change_nothing, transpose_gradient, transpose_state, transpose_gradient_in_hook]
)
def test_update_matches_plain_loop_for_any_layout(two_rank_cluster, change):
    def train_weights(create_optimizer, wrap_optimizer, ranks):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(5, 7)) for _ in range(2)]
        optimizer = wrap_optimizer(create_optimizer(weights, lr=0.1))
        for step in range(4):
            optimizer.zero_grad()
            used_weights = weights[: 1 + (step > 0)]  # so that one's state is created later
            losses = [(weight - rank).pow(4).sum() for weight in used_weights for rank in ranks]
            (sum(losses) / len(ranks) / 99).backward()
            change(weights, optimizer)
            optimizer.step()
        plain_optimizer = create_optimizer(weights)
        plain_optimizer.load_state_dict(optimizer.state_dict())
        assert plain_optimizer.param_groups[0]["fused"] is None
        return weights, plain_optimizer.state_dict()["state"]

    assert_matches_reference(
        two_rank_cluster,
        lambda *arguments: [train_weights(each, *arguments) for each in OPTIMIZERS],
    )


def test_update_is_fused_unless_the_user_has_chosen(two_rank_cluster):
    def is_update_fused(options, has_closure=False):
        model = nn.Conv2d(2, 3, 2, device="cpu").to(memory_format=torch.channels_last)
        optimizer = nbdist.torch.DistributedOptimizer(AdamW(model.parameters(), **options), model)
        stale_loss = model.weight.square().sum()
        compute_gradients = model(torch.ones(1, 2, 2, 2, device="cpu")).sum().backward
        with torch.profiler.profile() as profiler:
            optimizer.step(compute_gradients if has_closure else compute_gradients())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale_loss.backward()
        return any("fused" in event.name for event in profiler.events())

    cases = [[{}], [{}, True], [{"foreach": False}], [{"foreach": True}], [{"fused": False}]]
    results = two_rank_cluster.run(lambda: [is_update_fused(*case) for case in cases])
    assert results == [[True, True, False, False, False]] * 2


def test_state_of_another_shape_raises_as_in_torch(two_rank_cluster):
    def step_with_wrong_state():
        weight = nn.Parameter(torch.ones(99))
        optimizer = nbdist.torch.DistributedOptimizer(SGD([weight], momentum=0.9))
        optimizer.state[weight]["momentum_buffer"] = torch.ones(3)
        weight.sum().backward()
        optimizer.step()

    with pytest.raises(nbdist.CellError, match="must match the size"):
        two_rank_cluster.run(step_with_wrong_state)


def test_shared_and_assigned_gradients_match_reference(two_rank_cluster):
    def compute_gradients(wrap_optimizer, ranks):
        first, second = weights = [nn.Parameter(torch.ones(2, 2)) for _ in range(2)]
        optimizer, scales = wrap_optimizer(SGD(weights, 1)), torch.arange(4.0)
        losses = [  # on rank 0, autograd gives both parameters the same memory
            ((first.view(-1) + (5 * second if rank else second).view(-1)) * scales).sum()
            for rank in ranks
        ]
        (sum(losses) / len(ranks)).backward()
        optimizer.step()
        own_tensor = torch.full((2, 2), sum(ranks) / len(ranks))
        first.grad, second.grad = own_tensor, None
        optimizer.step()
        assert (own_tensor == sum(ranks) / len(ranks)).all()
        return weights

    assert_matches_reference(two_rank_cluster, compute_gradients)


def test_hook_on_one_rank_keeps_weights_bitwise_equal(two_rank_cluster):
    def train_weight(wrap_optimizer, ranks):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(999))
        optimizer = wrap_optimizer(AdamW([weight], lr=0.1))
        if 0 in ranks:
            optimizer.register_step_post_hook(lambda *_: None)
        for _ in range(3):
            weight.square().sum().backward()
            optimizer.step()
        return weight

    assert_matches_reference(two_rank_cluster, train_weight)


def test_averaging_writes_only_to_aliases_that_the_user_has_assigned(two_rank_cluster):
    def compute_gradients():
        weights = [nn.Parameter(torch.ones(2, 2, device="cpu")) for _ in range(2)]
        optimizer = nbdist.torch.DistributedOptimizer(SGD(weights, 1))
        flat_buffer = torch.zeros(4, device="cpu")
        weights[1].grad = flat_buffer.view(2, 2)
        output_gradient = torch.zeros(4, device="cpu").add_(nbdist.rank())
        (weights[0].view(-1) + weights[1].view(-1)).backward(output_gradient)
        return [x.unique().item() for x in (output_gradient, weights[0].grad, weights[1].grad)], (
            flat_buffer.unique().item() == 0.5 or optimizer._replica.averager.reducer.spans_hosts
        )

    expected = [([rank, 0.5, 0.5], True) for rank in range(2)]
    assert two_rank_cluster.run(compute_gradients) == expected
