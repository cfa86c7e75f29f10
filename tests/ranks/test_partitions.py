"""A sampler whose data or order differs by rank fails the first averaging, and no other does."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

import nbdist
from nbdist.torch import DistributedOptimizer, ShardedSampler

DATA = torch.arange(24.0)[:, None]


@pytest.fixture
def cluster(two_rank_cluster):
    yield two_rank_cluster
    two_rank_cluster.run(lambda: nbdist.seed(0))
    two_rank_cluster.run(lambda: dist.is_initialized() and dist.destroy_process_group())


@pytest.fixture(params=["optimizer", "nbdist", "gloo"])
def create_model(request):
    wrapper = request.param

    def create_wrapped_model():
        model = nn.Linear(1, 1)
        if wrapper == "optimizer":
            model.optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters()))
            return model
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group(wrapper)
        return DistributedDataParallel(model)

    return create_wrapped_model


def run_pass(model, sampler, step_count=None):
    for index in list(sampler)[:step_count]:
        model(DATA[index]).sum().backward()


def split_data(generator_seed):
    generator = torch.Generator().manual_seed(generator_seed)
    return random_split(TensorDataset(DATA), [16, 8], generator)[0]


def create_sampler_with_own_epoch():
    sampler = ShardedSampler(DATA, shuffle=True)
    sampler.set_epoch(nbdist.rank())
    return sampler


def create_sampler_after_own_seed():
    nbdist.seed(nbdist.rank())
    return ShardedSampler(DATA, shuffle=True)


CONFLICTS = [
    (lambda: ShardedSampler(split_data(nbdist.rank())), "different data.*generator="),
    (lambda: DistributedSampler(split_data(nbdist.rank())), "DistributedSampler.*generator="),
    (lambda: ShardedSampler(DATA[nbdist.rank() :]), "24 samples on rank 0, but 23 on rank 1"),
    (lambda: ShardedSampler(DATA, shuffle=True, seed=7 + nbdist.rank()), "seed=7.*seed=8"),
    (lambda: DistributedSampler(DATA, seed=nbdist.rank()), "seed=0.*seed=1"),
    (create_sampler_with_own_epoch, r"epoch=0.*epoch=1.*set_epoch\(\)"),
    (create_sampler_after_own_seed, r"seed=0.*seed=1.*nbdist.seed\(\)"),
]


def test_conflict_fails_first_averaging(cluster, create_model):
    def run_on_rank():
        model = create_model()
        for create_sampler, message in CONFLICTS:
            run_pass(model, ShardedSampler(split_data(0)))
            with pytest.raises(nbdist.MismatchError, match=message):
                run_pass(model, create_sampler(), step_count=1)

    cluster.run(run_on_rank)


def test_passes_on_one_rank_are_no_conflict(cluster, create_model):
    def run_on_rank():
        model, sampler = create_model(), ShardedSampler(DATA, shuffle=True)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            if nbdist.rank() == epoch:
                next(iter(sampler))
                next(iter(ShardedSampler(split_data(epoch))))
            run_pass(model, sampler)
        if nbdist.rank() == 0:
            next(iter(sampler))
        model(DATA[0]).sum().backward()

    cluster.run(run_on_rank)


@pytest.mark.parametrize("has_unused", [False, True])
def test_ddp_check_accompanies_averaging_only(cluster, has_unused):
    def run_on_rank():
        sampler = ShardedSampler(DATA)
        model = DistributedDataParallel(nn.Linear(1, 1), find_unused_parameters=has_unused)
        for index in sampler:
            with model.no_sync():
                for _ in range(nbdist.rank()):
                    model(DATA[index]).sum().backward()
            loss = model(DATA[index]).sum()
            if nbdist.rank() == 0:
                torch.autograd.grad(loss, model.module.weight, retain_graph=True)
                loss = sum(parameter.sum() for parameter in model.parameters()) * 0
            loss.backward()
            if nbdist.rank() == 0:
                model.module(DATA[index]).sum().backward()

    cluster.run(run_on_rank)


def test_pass_from_earlier_job_is_compared(cluster):
    with pytest.raises(nbdist.CellError, match="generator="):
        cluster.execute(
            "import torch\n"
            "own_data = torch.full([8, 1], float(nbdist.rank()))\n"
            "own_sampler = nbdist.torch.ShardedSampler(own_data)\n"
            "own_batch = own_data[next(iter(own_sampler))]"
        )
    with pytest.raises(nbdist.CellError, match="generator="):
        cluster.execute(
            "own_model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))\n"
            "own_model(own_batch).sum().backward()"
        )
    cluster.execute("del own_model, own_sampler")


def test_subgroups_may_have_different_data(cluster, create_model):
    def run_on_rank():
        group = nbdist.new_group([nbdist.rank()])
        run_pass(create_model(), ShardedSampler(split_data(nbdist.rank()), group=group))

    cluster.run(run_on_rank)


@pytest.mark.parametrize("sample_count", [1, 5])
def test_check_allows_ddp_join(cluster, create_model, sample_count):
    def run_on_rank():
        model = create_model()
        is_ddp = isinstance(model, DistributedDataParallel)
        for _ in range(2):
            with model.join() if is_ddp else nullcontext():
                run_pass(model, ShardedSampler(DATA[:sample_count]))
            nbdist.join()

    cluster.run(run_on_rank)


def test_default_order_follows_seed(cluster):
    def list_orders():
        sampler, orders = ShardedSampler(range(40), shuffle=True), []
        for seed in 1, 2, 1:
            nbdist.seed(seed)
            orders.append([list(sampler), list(sampler)])
        return orders, list(ShardedSampler(range(40), shuffle=True, seed=2))

    results = cluster.run(list_orders)
    for (first, second, repeated), explicit in results:
        assert (first == repeated, first == second, first[0] == first[1]) == (True, False, False)
        assert explicit == second[0]
    assert sorted(index for orders, _ in results for index in orders[0][0]) == list(range(40))


def test_seed_on_some_ranks_keeps_partition(cluster):
    cluster.options(ranks=[1]).run(lambda: nbdist.seed(5))
    shards = cluster.run(
        lambda: list(DataLoader(range(40), sampler=ShardedSampler(range(40), shuffle=True)))
    )
    assert sorted(index.item() for shard in shards for index in shard) == list(range(40))


@pytest.mark.parametrize(
    ("ranks", "expected"), [([1], [[0, 1, 2, 3, 4]]), ([0, 2], [[0, 2, 4], [1, 3]])]
)
def test_job_on_some_ranks_covers_all_samples(three_rank_cluster, ranks, expected):
    def list_shard():
        sampler = ShardedSampler(range(5))
        return list(sampler), len(sampler)

    results = three_rank_cluster.options(ranks=ranks).run(list_shard)
    assert results == [(shard, len(shard)) for shard in expected]


def test_passes_in_separate_jobs_are_no_conflict(cluster):
    for rank in range(2):
        cluster.options(ranks=[rank]).execute(
            f"own_sampler = nbdist.torch.ShardedSampler(range({rank + 3})); list(own_sampler)"
        )

    def run_on_rank():
        model = nn.Linear(1, 1)
        _optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        model(DATA[0]).sum().backward()

    cluster.run(run_on_rank)
    cluster.execute("del own_sampler")
