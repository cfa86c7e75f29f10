"""`reduce_loss`, `no_sync` and `join` with uneven counts, compared with one process."""

from contextlib import nullcontext

import pytest
import torch
from support import get_failures
from torch import nn

import nbdist


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()


def create_optimizer(model, **options):
    inner = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return nbdist.torch.DistributedOptimizer(inner, model, **options)


def compute_item_losses(model, rank, index, item_count):
    generator = torch.Generator().manual_seed(100 * index + rank)
    return (model(torch.randn(item_count, 3, generator=generator).double()) - 1).square().flatten()


def compute_joined_loss(model, item_counts, index):
    """Returns the mean over batch `index` of each rank that has one."""
    parts = [
        compute_item_losses(model, rank, index, counts[index])
        for rank, counts in enumerate(item_counts)
        if index < len(counts)
    ]
    return torch.cat(parts).mean()


def assert_weights_match(results, reference):
    torch.testing.assert_close(results[0], reference.state_dict())
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("empty_loss", ["tensor", "integer", "nan"])
def test_reduce_loss_matches_reference_with_empty_ranks(three_rank_cluster, empty_loss):
    item_counts = [[0, 7, 0], [5, 0, 0], [2, 1, 3]]

    def run_on_rank():
        model, rank, losses = create_model(), nbdist.rank(), []
        _other_optimizer = create_optimizer(create_model())
        optimizer = create_optimizer(model)
        for index, count in enumerate(item_counts[rank]):
            items = compute_item_losses(model, rank, index, count)
            sums = {"tensor": items.sum(), "integer": sum(items), "nan": items.mean() * count}
            optimizer.zero_grad()
            loss = nbdist.torch.reduce_loss(sums[empty_loss], torch.tensor(count))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())
        return model.state_dict(), losses

    reference, expected_losses = create_model(), []
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.5)
    for index in range(3):
        optimizer.zero_grad()
        expected_losses.append(loss := compute_joined_loss(reference, item_counts, index))
        loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
    weights, losses = zip(*three_rank_cluster.run(run_on_rank), strict=True)
    assert_weights_match(weights, reference)
    assert list(losses) == [pytest.approx([loss.item() for loss in expected_losses])] * 3


def test_reduce_loss_without_any_item_has_zero_gradient(two_rank_cluster):
    def run_on_rank():
        weight = torch.ones(2, requires_grad=True)
        loss = nbdist.torch.reduce_loss((weight * 0).sum(), 0)
        loss.backward()
        return loss.isnan().item(), weight.grad.tolist()

    assert two_rank_cluster.run(run_on_rank) == [(True, [0, 0])] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("torch.ones(2), 2", "loss_sum must be a scalar"), ("1.0, -1", "count must be a finite")],
)
def test_reduce_loss_rejects_invalid_arguments(two_rank_cluster, arguments, message):
    failures = get_failures(
        two_rank_cluster, f"import torch; nbdist.torch.reduce_loss({arguments})"
    )
    assert message in failures[0].message


@pytest.mark.parametrize("averages_in_step", [False, True])
def test_reduce_loss_allows_uneven_pass_counts(three_rank_cluster, averages_in_step):
    item_counts = [[2], [5, 1, 4], [3, 0]]

    def run_on_rank():
        model, rank = create_model(), nbdist.rank()
        optimizer = create_optimizer(model)
        for _ in range(2):
            optimizer.zero_grad()
            for index, count in enumerate(item_counts[rank]):
                is_deferred = averages_in_step or index + 1 < len(item_counts[rank])
                with optimizer.no_sync() if is_deferred else nullcontext():
                    items = compute_item_losses(model, rank, index, count)
                    nbdist.torch.reduce_loss(sum(items), count).backward()
            optimizer.step()
        return model.state_dict()

    reference = create_model()
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        sum(compute_joined_loss(reference, item_counts, index) for index in range(3)).backward()
        optimizer.step()
    assert_weights_match(three_rank_cluster.run(run_on_rank), reference)


def test_no_sync_makes_no_collective_call(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(()))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
        with optimizer.no_sync():
            for _ in range(3 * nbdist.rank()):
                weight.backward()
        local_gradient = weight.grad and weight.grad.item()
        optimizer.step()
        return local_gradient, weight.item()

    assert two_rank_cluster.run(run_on_rank) == [(None, -1.5), (3, -1.5)]


@pytest.mark.parametrize("mode", ["no_sync", "backward_passes_per_step", "every_pass"])
@pytest.mark.parametrize(
    "item_counts",
    [
        [[1, 2, 3, 4], [5, 1, 2, 2, 6, 3], [2]],
        [[1, 2, 3, 4], [5, 1, 2, 2, 6], [2, 1, 1, 3, 1]],
        [[], [5, 1, 2, 2], [2, 1, 1, 3]],
    ],
)
def test_join_keeps_accumulated_gradients(three_rank_cluster, mode, item_counts):
    """A step has 3 passes, so ranks join in the middle of one, which may end after the join."""
    batch_count = max(map(len, item_counts))

    def run_epochs(optimizer, counts, run_pass, join):
        for _ in range(2):
            for index in range(len(counts)):
                run_pass(index)
                if index % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()
            join()
            if batch_count % 3:
                optimizer.step()
                optimizer.zero_grad()

    def run_on_rank():
        model, rank = create_model(), nbdist.rank()
        pass_count = 3 if mode == "backward_passes_per_step" else 1
        optimizer = create_optimizer(model, backward_passes_per_step=pass_count)

        def run_pass(index):
            items = compute_item_losses(model, rank, index, item_counts[rank][index])
            with optimizer.no_sync() if mode == "no_sync" and index % 3 < 2 else nullcontext():
                nbdist.torch.reduce_loss(items.sum(), len(items)).backward()

        run_epochs(optimizer, item_counts[rank], run_pass, nbdist.join)
        return model.state_dict()

    reference = create_model()
    run_epochs(
        torch.optim.SGD(reference.parameters(), 0.1, momentum=0.5),
        range(batch_count),
        lambda index: compute_joined_loss(reference, item_counts, index).backward(),
        lambda: None,
    )
    assert_weights_match(three_rank_cluster.run(run_on_rank), reference)


@pytest.mark.parametrize("logs_loss", [False, True])
def test_joined_rank_contributes_to_its_last_step(two_rank_cluster, logs_loss):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(()))
        inner = torch.optim.SGD([weight], 1)
        optimizer = nbdist.torch.DistributedOptimizer(inner, backward_passes_per_step=2)
        for index, factor in enumerate([[100], [2, 4, 8, 16]][nbdist.rank()]):
            (weight * factor).backward()
            if logs_loss:
                nbdist.allreduce(factor)
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        nbdist.join()
        return weight.item(), weight.grad

    assert two_rank_cluster.run(run_on_rank) == [(-(100 + 2 + 4) / 2 - 24, None)] * 2


def test_join_continues_schedules(two_rank_cluster):
    def record_rates(wrap_optimizer, batch_count, join):
        weight, rates = nn.Parameter(torch.zeros(())), []
        optimizer = wrap_optimizer(torch.optim.SGD([weight], 1.0))
        parts = [
            torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12),
        ]
        scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [3])
        for _ in range(3):
            for _ in range(batch_count):
                weight.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            join()
            rates.append((scheduler.get_last_lr()[0], weight.item()))
        return rates

    rates = two_rank_cluster.run(
        lambda: record_rates(nbdist.torch.DistributedOptimizer, 1 + 3 * nbdist.rank(), nbdist.join)
    )
    assert rates == [record_rates(lambda inner: inner, 4, lambda: None)] * 2


def test_join_refuses_rate_from_local_metric(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(()))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

        def run_epoch(metric):
            for _ in range(1 + nbdist.rank()):
                weight.backward()
                optimizer.step()
            scheduler.step(metric)
            nbdist.join()

        run_epoch(2 + nbdist.rank())
        with pytest.raises(nbdist.MismatchError, match=r"lr=\{0: \[1.0\], 1: \[0.1\]\}.*allreduce"):
            run_epoch(1 + 3 * nbdist.rank())
        return optimizer.param_groups[0]["lr"]

    assert two_rank_cluster.run(run_on_rank) == [0.1, 0.1]


def test_clipping_before_averaging_raises(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(()))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
        with optimizer.no_sync():
            (weight * (2 + 4 * nbdist.rank())).backward()
        weight.grad /= 4  # equal factors commute with the averaging
        optimizer.step()
        with optimizer.no_sync():
            (weight * (2 + 4 * nbdist.rank())).backward()
        nn.utils.clip_grad_norm_([weight], 1)
        with pytest.raises(nbdist.MismatchError, match=r"Call optimizer.synchronize\(\)"):
            optimizer.step()
        return weight.item()

    assert two_rank_cluster.run(run_on_rank) == [-1, -1]


def test_overflow_after_local_unscale_skips_step_on_all_ranks(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(1))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
        scaler = torch.amp.GradScaler(weight.device.type, init_scale=4)
        with optimizer.no_sync():
            scaler.scale(weight * [1, torch.inf][nbdist.rank()]).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        return weight.item(), scaler.get_scale()

    assert two_rank_cluster.run(run_on_rank) == [(0, 2)] * 2
