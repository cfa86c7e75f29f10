"""Compares distributed training with a reference: one process on the combined batch."""

import gc
from functools import partial

import pytest
import torch
from loops import TRAINING_LOOPS, MixedModel, compute_loss
from reference import assert_matches_reference, use_flat_buckets
from torch import nn

import nbdist


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("loop", TRAINING_LOOPS)
def test_training_loop_matches_reference(get_shared_cluster, size, loop):
    def run_on_rank():
        model = MixedModel(seed=nbdist.rank())
        loop(model, partial(nbdist.torch.DistributedOptimizer, model=model), [nbdist.rank()])
        return model.state_dict()

    first_result, *other_results = get_shared_cluster(size).run(run_on_rank)
    reference = MixedModel(seed=0)
    loop(reference, lambda inner, **_: inner, range(size))
    torch.testing.assert_close(first_result, reference.state_dict(), rtol=1e-4, atol=1e-6)
    assert not all(map(torch.equal, first_result.values(), MixedModel(0).state_dict().values()))
    for other_result in other_results:
        torch.testing.assert_close(other_result, first_result, rtol=0, atol=0)


def test_join_allows_uneven_batch_counts(three_rank_cluster):
    batch_counts = [0, 5, 2]

    def run_steps(model, optimizer, ranks_by_step):
        for step, ranks in enumerate(ranks_by_step):
            optimizer.zero_grad()
            compute_loss(model, ranks, step).backward()
            optimizer.step()

    def run_on_rank():
        model = MixedModel(nbdist.rank())
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        optimizer = nbdist.torch.DistributedOptimizer(optimizer, model)
        for _ in range(2):
            run_steps(model, optimizer, [[nbdist.rank()]] * batch_counts[nbdist.rank()])
            nbdist.join()
        return model.state_dict()

    reference = MixedModel(0)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01, momentum=0.9)
    for _ in range(2):
        run_steps(reference, optimizer, [[1, 2]] * 2 + [[1]] * 3)
    for weights in three_rank_cluster.run(run_on_rank):
        torch.testing.assert_close(weights, reference.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("compression", "tolerance"), [("fp16", 2e-3), ("bf16", 2e-2)])
def test_compressed_gradients_approximate_reference(three_rank_cluster, compression, tolerance):
    def train_model(wrap_optimizer, ranks):
        model = MixedModel(0)
        optimizer = wrap_optimizer(
            torch.optim.SGD(model.parameters(), 1),
            compression=compression,
            backward_passes_per_step=2,
        )
        for step in range(2):
            compute_loss(model, ranks, step).backward()
        optimizer.step()
        return [parameter.grad for parameter in model.parameters()]

    gradients, exact_gradients = assert_matches_reference(
        three_rank_cluster, train_model, rtol=tolerance, atol=tolerance
    )
    assert gradients[-1] is None
    assert not torch.equal(gradients[2], exact_gradients[2])
    dtype = {"fp16": torch.half, "bf16": torch.bfloat16}[compression]
    assert torch.equal(gradients[2], gradients[2].to(dtype).double())


def test_autocast_matches_reference(two_rank_cluster):
    def train_model(wrap_optimizer, ranks):
        model = MixedModel(0)
        optimizer = wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1))
        with torch.autocast(model.head.weight.device.type, torch.bfloat16):
            loss = compute_loss(model, ranks, 0)
        loss.backward()
        optimizer.step()
        return model.state_dict()

    assert_matches_reference(two_rank_cluster, train_model, rtol=0.01, atol=0.003)


@pytest.mark.parametrize("pass_model", [True, False])
@pytest.mark.parametrize("compression", [None, "fp16"])
@pytest.mark.not_simulated("sparse tensors")
def test_sparse_and_tied_embeddings_match_reference(three_rank_cluster, pass_model, compression):
    def train_model(wrap_optimizer, ranks):
        torch.manual_seed(0)
        table, rare, unused, tied = (nn.Embedding(50, 4, sparse=True) for _ in range(4))
        head = nn.Linear(4, 50)
        head.weight = tied.weight
        parts = [nn.ModuleList([table, rare, unused]), nn.ModuleList([tied, head])]
        optimizers = [
            wrap_optimizer(
                optimizer_class(part.parameters(), 0.1),
                part if pass_model else None,
                compression=compression,
            )
            for optimizer_class, part in zip(
                [torch.optim.SparseAdam, torch.optim.SGD], parts, strict=True
            )
        ]

        def compute_rank_loss(rank, step):
            rows = torch.arange(rank + 2).repeat(2) + step
            x = table(rows) * tied(rows) + (rare(rows) if rank == 1 else 0)
            return (head(x) if rank == 2 else x).square().mean()

        for step in range(3):
            for optimizer in optimizers:
                optimizer.zero_grad()
            (sum(compute_rank_loss(rank, step) for rank in ranks) / len(ranks)).backward()
            for optimizer in optimizers:
                optimizer.step()
        assert table.weight.grad.is_sparse
        return [*nn.ModuleList(parts).parameters(), unused.weight.grad]

    assert_matches_reference(
        three_rank_cluster, train_model, rtol=1e-4, atol=1e-3 if compression else 1e-5
    )


def record_started_reductions(averager):
    """Returns a list that receives the number of overlapped bucket reductions of each pass."""
    started_counts, end_pass = [], averager.end_pass

    def record_pass(started_reductions):
        started_counts.append(len(started_reductions))
        end_pass(started_reductions)

    averager.end_pass = record_pass
    return started_counts


@pytest.mark.parametrize("overlap", [True, pytest.param(None, marks=pytest.mark.slow)])
def test_overlap_matches_reference_when_ranks_skip_different_layers(three_rank_cluster, overlap):
    def train_model(wrap_optimizer, ranks):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(1100, 1000).double() for _ in range(4))
        with use_flat_buckets():
            optimizer = wrap_optimizer(torch.optim.SGD(layers.parameters(), 0.001))
        if is_wrapped := hasattr(optimizer, "synchronize"):
            averager = optimizer._replica.averager
            tuner = averager.hook_manager.overlap_tuner
            tuner.decision = overlap
            started_counts = record_started_reductions(averager)
        for step in range(3 if overlap else 16):
            optimizer.zero_grad()
            outputs = (
                layer(torch.ones(1100).double() * (rank + 1) / 9)
                for rank in ranks
                for i, layer in enumerate(layers)
                if i != rank + step
            )
            (sum(y.square().mean() for y in outputs) / len(ranks)).backward()
            optimizer.step()
        if is_wrapped:
            assert tuner.decision is not None
        if is_wrapped and layers[0].weight.is_cpu:  # on a GPU, all layers fit in one bucket
            # Each layer is a bucket, from the last. A skipped layer blocks the buckets after it.
            expected_counts = [3 - i if i < 4 else 3 for i in range(ranks[0], ranks[0] + 3)]
            assert started_counts[:3] == (expected_counts if overlap else [0, 0, 0])
            assert overlap or 3 in started_counts
        return [layer.weight[:9].clone() for layer in layers]

    assert_matches_reference(three_rank_cluster, train_model)


@pytest.mark.parametrize("batch_sizes", [(4, 4, 4), (5, 0, 1)])
@pytest.mark.parametrize(
    "settings", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}]
)
def test_sync_batch_norm_matches_reference(three_rank_cluster, batch_sizes, settings):
    def train_model(wrap_optimizer, ranks):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.BatchNorm2d(2, **settings),
            nn.Conv2d(2, 3, 2),
            nn.BatchNorm2d(3, **settings),
            nn.Tanh(),
        ).double()
        if len(ranks) == 1:
            model = nbdist.torch.SyncBatchNorm.convert_sync_batchnorm(model)
        optimizer = wrap_optimizer(torch.optim.SGD(model.parameters(), 0.1), model)
        for _ in range(3):
            parts = (torch.randn(sum(batch_sizes), 2, 3, 3).double() + 100).split(batch_sizes)
            optimizer.zero_grad()
            (model(torch.cat([parts[rank] for rank in ranks])).exp().sum() / len(ranks)).backward()
            optimizer.step()
        return model.state_dict(), model.eval()(parts[0]).detach()

    assert_matches_reference(three_rank_cluster, train_model)


def test_convert_sync_batchnorm_replaces_nested_and_shared_layers():
    shared = nn.BatchNorm1d(2)
    model = nn.Sequential(shared, nn.ModuleDict({"nested": nn.Sequential(shared)}), shared)
    assert nbdist.torch.SyncBatchNorm.convert_sync_batchnorm(model) is model
    for layer in model[0], model[1]["nested"][0], model[2]:
        assert type(layer) is nbdist.torch.SyncBatchNorm
        assert layer.weight is shared.weight
        assert layer.running_mean is shared.running_mean


def assign_gradient_data(model):
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad.clamp(-99, 99)


@pytest.mark.parametrize(
    "relocate_gradients",
    [assign_gradient_data, nn.Module.share_memory, lambda model: model.double().float()],
)
@pytest.mark.parametrize("is_flat", [False, True])
def test_relocated_and_kept_gradients_match_reference(
    two_rank_cluster, relocate_gradients, is_flat
):
    def train_model(wrap_optimizer, ranks):
        torch.manual_seed(0)
        model, kept_gradients = nn.Linear(200, 200), []
        with use_flat_buckets(is_flat):
            optimizer = wrap_optimizer(torch.optim.SGD(model.parameters(), 0.01))
        for step in range(4):
            optimizer.zero_grad(set_to_none=step != 1)
            model(
                torch.tensor(ranks)[:, None].expand(-1, 200) / 99 + step
            ).square().mean().backward()
            if step in (0, 2):
                relocate_gradients(model)
            kept_gradients.append([p.grad if step else p.grad.clone() for p in model.parameters()])
            optimizer.step()
        return kept_gradients

    assert_matches_reference(two_rank_cluster, train_model)


def test_active_optimizer_averages_despite_other_wrappers_and_freezing(two_rank_cluster):
    def train_model(wrap_optimizer, ranks):
        weights = [nn.Parameter(torch.zeros(1), requires_grad=index == 0) for index in range(2)]
        optimizer, gradients = wrap_optimizer(torch.optim.SGD(weights, 1)), []
        wrap_optimizer(torch.optim.SGD(weights, 1))
        gc.collect()
        for step in range(4):
            weight = weights[step % 2].requires_grad_(True)
            (weight * sum(ranks) / len(ranks)).backward()
            gradients.append(weight.grad.clone())
            optimizer.step()
            weight.requires_grad_(False)
            _unused = wrap_optimizer(
                torch.optim.SGD([weights[0].requires_grad_(step == 1)], 1),
                backward_passes_per_step=9,
            )
            optimizer.zero_grad()
        return gradients

    assert_matches_reference(two_rank_cluster, train_model)
