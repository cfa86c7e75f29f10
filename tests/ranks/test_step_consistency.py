"""What a step must preserve: equal buffers and rates, kept gradients, and finite weights."""

import pytest
import torch
from reference import use_flat_buckets
from torch import nn

import nbdist


class StatefulModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("codebook", torch.zeros(5000))
        self.register_buffer("mask", torch.full((3,), torch.finfo().min))
        self.register_buffer("order", torch.arange(3))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, x):
        self.average = 0.5 * self.average + x.mean()
        self.codebook.data.add_(x.mean())
        self.order.copy_(self.order.roll(1 + nbdist.rank()))
        self.cache = torch.zeros(1 + nbdist.rank())
        return self.norm(x)


@pytest.mark.parametrize("passes_model", [True, False])
def test_buffers_are_equal_after_each_step(three_rank_cluster, passes_model):
    batches = torch.randn(2, 3, 4, 2, generator=torch.Generator().manual_seed(0))

    def run_on_rank():
        model, states = StatefulModel(), []
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = nbdist.torch.DistributedOptimizer(inner, model if passes_model else None)
        for step, batch in enumerate(batches):
            optimizer.zero_grad()

            def run_pass(batch=batch):
                model(batch[nbdist.rank()]).square().mean().backward()

            optimizer.step(run_pass if step else run_pass())
            states.append({name: value.clone() for name, value in model.state_dict().items()})
        return states

    states, *other_states = three_rank_cluster.run(run_on_rank)
    torch.testing.assert_close(other_states, [states] * 2, rtol=0, atol=0)
    reference = StatefulModel()
    for batch in batches:
        reference(batch.flatten(0, 1))
    for name in "average", "codebook", "mask", "order", "norm.running_mean":
        torch.testing.assert_close(states[-1][name], reference.state_dict()[name])


def test_scheduler_on_local_metric_raises_before_update(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(()))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for metric in [[2, 1], [2, 3]][nbdist.rank()]:
            scheduler.step(metric)
        weight.backward()
        with pytest.raises(nbdist.MismatchError, match=r"lr=\{0: 1.0, 1: 0.1\}.*allreduce"):
            optimizer.step()
        weight_after_error = weight.item()
        optimizer.step()
        return weight_after_error, weight.item()

    assert two_rank_cluster.run(run_on_rank) == [(0, -1)] * 2


KEEP_FUNCTIONS = {
    "detach": lambda gradient: gradient.detach(),
    "data": lambda gradient: gradient.data,
    "view": lambda gradient: gradient.view(-1)[:3],
    "numpy": lambda gradient: gradient.cpu().numpy(),
}


# A flat bucket packs large gradients during the pass.
@pytest.mark.parametrize(("width", "is_flat"), [(2, False), (2, True), (300, True)])
@pytest.mark.parametrize(
    "name", ["detach", "data", "view", pytest.param("numpy", marks=pytest.mark.cpu)]
)
def test_kept_gradient_is_not_overwritten(two_rank_cluster, name, width, is_flat):
    def keep_gradients(wrap_optimizer, offset, keeps):
        model, kept = nn.Linear(width, width), []
        optimizer = wrap_optimizer(torch.optim.SGD(model.parameters(), 1))
        for step in range(7):
            optimizer.zero_grad(set_to_none=step != 2)
            model(torch.full([width], step + offset)).sum().backward()
            optimizer.step()
            if keeps and step == 4:
                kept = [torch.as_tensor(gradient).clone() for gradient in kept]
            elif keeps:
                kept.append(KEEP_FUNCTIONS[name](model.weight.grad))
        return [*map(torch.as_tensor, kept), model.weight.grad, model.bias.grad]

    def wrap_optimizer(inner):
        with use_flat_buckets(is_flat):
            return nbdist.torch.DistributedOptimizer(inner)

    results = two_rank_cluster.run(
        lambda: keep_gradients(wrap_optimizer, 2.0 * nbdist.rank(), nbdist.rank() == 1)
    )
    for rank, result in enumerate(results):
        torch.testing.assert_close(result, keep_gradients(lambda inner: inner, 1.0, rank == 1))


@pytest.mark.parametrize("interface", ["torch", "horovod"])
def test_fp16_compression_sends_large_gradients_exactly(two_rank_cluster, interface):
    def run_on_rank():
        weights = [nn.Parameter(torch.zeros(2)) for _ in range(3)]
        inner = torch.optim.SGD(weights, 1)
        if interface == "horovod":
            import nbdist.horovod as hvd

            hvd.init()
            optimizer = hvd.DistributedOptimizer(inner, compression=hvd.Compression.fp16)
        else:
            optimizer = nbdist.torch.DistributedOptimizer(inner, compression="fp16")
        loss = weights[0] @ torch.tensor([[2e5, 1], [-4e5, 3]][nbdist.rank()]) + weights[1].sum()
        (loss + 1e6 * weights[2].sum() if nbdist.rank() else loss).backward()
        optimizer.step()
        return [weight.tolist() for weight in weights]

    assert two_rank_cluster.run(run_on_rank) == [[[1e5, -2], [-1, -1], [-5e5, -5e5]]] * 2


@pytest.mark.parametrize("is_frozen", [True, False])
def test_wrapping_without_model_broadcasts_frozen_parameters(two_rank_cluster, is_frozen):
    def run_on_rank():
        torch.manual_seed(nbdist.rank())
        model = nn.Sequential(nn.Linear(1, 1).requires_grad_(not is_frozen), nn.Linear(1, 1))
        nbdist.torch.DistributedOptimizer(torch.optim.SGD(model[1].parameters(), 1))
        return model[0].weight.item()

    # A layer that another optimizer may train stays each rank's own.
    assert len(set(two_rank_cluster.run(run_on_rank))) == (1 if is_frozen else 2)


def test_qadam_runs_step_hooks_after_warmup(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(1))
        inner = torch.optim.Adam([weight], 1)
        inner.register_step_post_hook(lambda *_: weight.data.clamp_(min=-0.5))
        optimizer = nbdist.torch.DistributedOptimizer(inner, algorithm="qadam", warmup_steps=1)
        for _ in range(3):
            weight.sum().backward()
            optimizer.step()
        return weight.item()

    assert two_rank_cluster.run(run_on_rank) == [-0.5, -0.5]


def test_backbone_buffers_are_equal_if_only_the_head_is_optimized(two_rank_cluster):
    def run_on_rank():
        model = nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 1))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD(model[1].parameters()))
        model(torch.tensor([[0.0], [2.0]]) + 4 * nbdist.rank()).sum().backward()
        optimizer.step()
        return model[0].running_mean.item()

    assert two_rank_cluster.run(run_on_rank) == [3, 3]


def test_rank_without_a_pass_in_the_first_step_of_a_cell(two_rank_cluster):
    two_rank_cluster.execute("""
        import torch
        weight = torch.nn.Parameter(torch.zeros(()))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
    """)
    two_rank_cluster.execute("""
        with optimizer.no_sync():
            for x in [[2, 4], []][nbdist.rank()]:
                nbdist.torch.reduce_loss(weight * x, 2).backward()
        optimizer.step()
        value = weight.item()
        del weight, optimizer
    """)
    assert two_rank_cluster.pull("value") == [-3, -3]


def test_frozen_discriminator_has_equal_buffers_after_generator_step(two_rank_cluster):
    batches = torch.randn(2, 4, 2, generator=torch.Generator().manual_seed(0))

    def run_on_rank():
        generator, discriminator = nn.Linear(2, 2), StatefulModel()
        optimizers = [
            nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0))
            for model in (generator, discriminator)
        ]
        discriminator.requires_grad_(False)
        discriminator(generator(batches[nbdist.rank()])).square().mean().backward()
        optimizers[0].step()
        return generator, discriminator.state_dict()

    (generator, state), (_, other_state) = two_rank_cluster.run(run_on_rank)
    torch.testing.assert_close(other_state, state, rtol=0, atol=0)
    reference = StatefulModel()
    reference(generator(batches.flatten(0, 1)).detach())
    for name in "average", "codebook", "order", "norm.running_mean":
        torch.testing.assert_close(state[name], reference.state_dict()[name])


@pytest.mark.parametrize("loss_factor", [1, torch.inf])
def test_buffers_are_equal_whether_or_not_scaler_skips_step(two_rank_cluster, loss_factor):
    batches = torch.randn(2, 4, 2, generator=torch.Generator().manual_seed(0))

    def run_on_rank():
        model = StatefulModel()
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        scaler = torch.amp.GradScaler(model.average.device.type)
        scaler.scale(model(batches[nbdist.rank()]).square().mean() * loss_factor).backward()
        scaler.step(optimizer)
        return model.state_dict()

    state, other_state = two_rank_cluster.run(run_on_rank)
    torch.testing.assert_close(other_state, state, rtol=0, atol=0)
    torch.testing.assert_close(state["average"], batches.mean())
