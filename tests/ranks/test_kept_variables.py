"""What each rank holds after `restart(keep=...)`."""

import random

import pytest
import torch

import nbdist

OWN_VALUES = """
import random
rank = nbdist.rank()
generator, words, group = random.Random(rank), {"a", "b", "c", "d"}, nbdist.new_group([0, 1])
class Scale:
    def get_factor(self): return factor
factor, scale = 3, Scale()
def draw(): return rank, generator.random()
if rank == 1: only_on_second = 1
"""
TRAINING = """
import torch, nbdist.horovod as hvd
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
nbdist.torch.init(); hvd.init()
table = distribute_tensor(torch.arange(5.0), init_device_mesh("cpu", (2,)), [Shard(0)])

def create_trainer(wrap_model=lambda model: model, **horovod_options):
    torch.manual_seed(0)
    model = wrap_model(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    if horovod_options:
        optimizer = hvd.DistributedOptimizer(optimizer, **horovod_options)
    return optimizer, model

def shard_model(model):
    fully_shard(model[0], reshard_after_forward=False)
    return fully_shard(model)

def wrap_with_hook(model):
    model = DistributedDataParallel(model)
    model.register_comm_hook(None, noop_hook)
    return model

trainers = {
    "fsdp": create_trainer(shard_model),
    "ddp": create_trainer(DistributedDataParallel),
    "sum": create_trainer(op=hvd.Sum),
    "adasum": create_trainer(op=hvd.Adasum),
}
own_trainers = {"hook": create_trainer(wrap_with_hook)}
def take_steps(trainers):
    for optimizer, model in trainers.values():
        optimizer.zero_grad()
        model(torch.full((2,), 1.0 + nbdist.rank())).square().sum().backward()
        optimizer.step()
take_steps(trainers | own_trainers)
"""


def train_in_one_process(ranks_by_step, reduce_losses):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for ranks in ranks_by_step:
        optimizer.zero_grad()
        inputs = 1.0 + torch.tensor(ranks)[:, None].expand(-1, 2)
        reduce_losses(model(inputs).square()).backward()
        optimizer.step()
    return model.state_dict()


def test_each_rank_keeps_its_own_values_and_never_gets_anothers(private_cluster, capsys):
    cluster = private_cluster
    cluster.execute(OWN_VALUES)
    cluster.restart(keep=["draw", "words", "scale", "group", "only_on_second"])
    cluster.execute("""
        result = *draw(), "only_on_second" in globals(), nbdist.allreduce(1, group=group)
    """)
    expected = [(rank, random.Random(rank).random(), rank == 1, 2) for rank in range(2)]
    assert cluster.pull("result") == expected

    cluster.pull("scale", rank=0)  # which caches data in its class on that rank only
    with pytest.raises(nbdist.ClusterError, match=r"cannot keep rank, generator: .*rank@0"):
        cluster.restart(1, keep=["rank", "generator", "words"])
    cluster.restart(1, keep=["draw", "words", "scale", "rank@1"])
    assert "differ by rank: generator." in capsys.readouterr().out
    cluster.execute("result = rank, 'generator' in globals(), len(words), scale.get_factor()")
    assert cluster.pull("result") == [(1, False, 4, 3)]


@pytest.mark.slow
def test_only_survivor_does_not_pass_on_its_rank_or_generator(private_cluster, capsys):
    private_cluster.execute(OWN_VALUES)
    with pytest.raises(nbdist.CellError):
        private_cluster.options(ranks=[0]).execute("import os; os._exit(1)")
    with pytest.raises(nbdist.ClusterError, match="cannot keep rank, generator: "):
        private_cluster.restart(keep=["rank", "generator", "factor"])
    private_cluster.restart(keep=["draw", "factor"])
    assert "only idle rank to all ranks: draw, factor." in capsys.readouterr().out
    private_cluster.execute("result = {'rank', 'generator', 'factor'} & globals().keys()")
    assert private_cluster.pull("result") == [{"factor"}] * 2


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_sharded_and_replicated_training_continues_after_restarts(private_cluster):
    cluster = private_cluster
    cluster.execute(TRAINING)
    cluster.restart(keep=["table", "trainers", "own_trainers", "take_steps"])
    cluster.execute("take_steps(trainers | own_trainers)")
    for rank, trainers in enumerate(cluster.pull("own_trainers")):
        expected = train_in_one_process([[rank]] * 2, torch.sum)
        torch.testing.assert_close(trainers["hook"][1].state_dict(), expected)

    first, second = (trainers["adasum"][1] for trainers in cluster.pull("trainers"))
    torch.testing.assert_close(first.state_dict(), second.state_dict())

    cluster.execute("del trainers['adasum']")  # it requires a power of two
    cluster.restart(3, keep=["table", "trainers", "take_steps"])
    cluster.execute("take_steps(trainers); shard = table.to_local().tolist()")
    assert cluster.pull("shard") == [[0, 1], [2, 3], [4]]
    trainers = cluster.pull("trainers", rank=2)
    for kind, reduce_losses in {"fsdp": torch.mean, "ddp": torch.mean, "sum": torch.sum}.items():
        expected = train_in_one_process([[0, 1], [0, 1], [0, 1, 2]], reduce_losses)
        torch.testing.assert_close(trainers[kind][1].state_dict(), expected)

    with pytest.raises(nbdist.CellError):
        cluster.options(ranks=[2]).execute("import os; os._exit(1)")
    with pytest.raises(nbdist.ClusterError, match="cannot gather table: shards are on rank 2"):
        cluster.restart(keep=["table"])


@pytest.mark.slow
def test_decentralized_weights_and_subgroup_optimizer_are_kept(private_cluster):
    private_cluster.execute("""
        import torch
        def create_optimizer(**options):
            inner = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
            return nbdist.torch.DistributedOptimizer(inner, **options)
        groups = [nbdist.new_group([rank]) for rank in range(2)]
        optimizers = [
            create_optimizer(algorithm="decentralized"),
            create_optimizer(group=groups[nbdist.rank()]),
        ]
        for optimizer in optimizers: optimizer.param_groups[0]["params"][0].data += nbdist.rank()
    """)
    private_cluster.restart(keep=["optimizers"])
    private_cluster.execute("""
        weights = [optimizer.param_groups[0]["params"][0].item() for optimizer in optimizers]
        result = list(zip(weights, (optimizer.algorithm.group.ranks for optimizer in optimizers)))
    """)
    assert private_cluster.pull("result") == [[(r, (0, 1)), (r, (r,))] for r in range(2)]
    with pytest.raises(nbdist.CellError, match="kept only if each rank gets its own variables"):
        private_cluster.restart(3, keep=["optimizers"])
