"""A pushed model takes the place of the one that the ranks are training."""

import pytest
import torch
from torch import nn

import nbdist

SETUP = """
import torch, nbdist.horovod as hvd
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
nbdist.torch.init(); hvd.init()
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(2, 3), nn.LeakyReLU(0.1), nn.Linear(3, 1))
forward = network
create_sgd = lambda: torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
{wrapping}
def take_step():
    trainer.zero_grad()
    inputs = torch.tensor([[1.0, -2.0], [-3.0, 0.5]])
    forward(inputs{selection}).square().mean().backward()
    trainer.step()
take_step()
"""
WRAPPINGS = {
    "plain": "trainer = create_sgd()",
    "wrapped": "trainer = nbdist.torch.DistributedOptimizer(create_sgd(), network)",
    "horovod": "trainer = hvd.DistributedOptimizer(create_sgd())",
    "ddp": "forward = DistributedDataParallel(network); trainer = create_sgd()",
    "named ddp": "forward = network = DistributedDataParallel(network); trainer = create_sgd()",
    "fsdp": "fully_shard(network[0]); fully_shard(network); trainer = create_sgd()",
}


@pytest.fixture
def cluster(two_rank_cluster):
    yield two_rank_cluster
    two_rank_cluster.execute(
        "network = forward = trainer = take_step = create_sgd = None\n"
        "import torch, nbdist.horovod as hvd\nhvd.shutdown()\n"
        "if torch.distributed.is_initialized(): torch.distributed.destroy_process_group()"
    )


def start_training(cluster, kind):
    selection = "" if kind == "plain" else "[nbdist.rank()]"
    cluster.execute(SETUP.format(wrapping=WRAPPINGS[kind], selection=selection))


def take_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.tensor([[1.0, -2.0], [-3.0, 0.5]])).square().mean().backward()
    optimizer.step()


def create_model(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.LeakyReLU(0.1), nn.Linear(width, 1))


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize("kind", WRAPPINGS)
def test_training_continues_from_pushed_model(cluster, kind, with_optimizer):
    def edit_model(model, optimizer):
        nn.init.constant_(model[0].weight, 0.5)
        model[1].negative_slope = 0.7
        optimizer.param_groups[0]["lr"] = 0.05 if with_optimizer else 0.1

    torch.manual_seed(0)
    expected = create_model()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9)
    take_step(expected, optimizer)
    edit_model(expected, optimizer)
    take_step(expected, optimizer)

    start_training(cluster, kind)
    pulled = cluster.pull_many(["network", "trainer"], rank=1)
    assert type(pulled["network"]) is nn.Sequential
    edit_model(*pulled.values())
    cluster.push(**pulled if with_optimizer else {"network": pulled["network"]})
    cluster.execute("take_step()")
    for model in cluster.pull("network"):
        torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_optimizer_pushed_alone_trains_model_of_rank(cluster):
    start_training(cluster, "wrapped")
    before, optimizer = cluster.pull("network", rank=0), cluster.pull("trainer", rank=0)
    optimizer.param_groups[0].update(lr=0.5, momentum=0)
    cluster.push(trainer=optimizer)
    cluster.execute("take_step()")
    take_step(before, torch.optim.SGD(before.parameters(), 0.5))
    torch.testing.assert_close(cluster.pull("network", rank=1).state_dict(), before.state_dict())


@pytest.mark.parametrize("kind", ["plain", "wrapped", "ddp"])
def test_incompatible_model_makes_old_trainer_raise(cluster, kind):
    start_training(cluster, kind)
    cluster.push(network=create_model(width=4))
    cluster.execute("network.to(torch.ones(()).device)")
    if kind != "ddp":
        cluster.execute("forward = network")
    with pytest.raises(nbdist.CellError, match=r"push has replaced.*'0.weight'.*\(4, 2\)"):
        cluster.execute("take_step()")
    cluster.execute("forward = network; trainer = create_sgd(); take_step()")


def test_new_model_does_not_overwrite_one_with_another_name(cluster):
    start_training(cluster, "plain")
    cluster.execute("weight = forward[0].weight.detach().clone()")
    cluster.push(network=create_model())
    cluster.execute("assert forward[0].weight.equal(weight); take_step()")


def test_parameters_in_containers_are_updated_in_place(cluster):
    cluster.execute("""
        import torch
        network = {"weights": [torch.zeros(1, requires_grad=True)]}
        trainer = torch.optim.SGD(network["weights"], 1)
    """)
    cluster.push(network={"weights": [torch.full((1,), 5.0, requires_grad=True)]})
    cluster.execute("network['weights'][0].sum().backward(); trainer.step()")
    assert cluster.pull("network", rank=1)["weights"][0].item() == 4


def test_tensor_parallel_model_is_pulled_whole(cluster):
    start_training(cluster, "plain")
    expected = cluster.pull("network", rank=0)
    cluster.execute("""
        from torch.distributed.tensor import init_device_mesh, parallel
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(network, init_device_mesh("cpu", (2,)), plan)
        if nbdist.rank() == 0: only_on_first = 1
    """)
    pulled = cluster.pull_many(["only_on_first", "network"], rank=0)["network"]
    torch.testing.assert_close(pulled(torch.ones(2)), expected(torch.ones(2)))


@pytest.mark.slow
def test_compiled_recurrent_model_is_updated_in_place(cluster):
    cluster.execute("""
        import torch
        network = torch.compile(torch.nn.RNN(1, 1, nonlinearity="relu"), backend="eager")
        trainer = torch.optim.SGD(network.parameters(), 1)
    """)
    pulled = cluster.pull("network", rank=0)
    for parameter in pulled.parameters():
        nn.init.constant_(parameter, 3)
    cluster.push(network=pulled)
    cluster.execute("network(torch.ones(1, 1))[0].sum().backward(); trainer.step()")
    assert [p.item() for p in cluster.pull("network", rank=1).parameters()] == [2, 3, 2, 2]
