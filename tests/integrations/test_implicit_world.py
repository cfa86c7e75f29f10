"""Libraries see the world without `nbdist.torch.init()`. The oracle is one process."""

import sys

import pytest
import torch
import torch.distributed as dist
from support import run_script
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
lazy import transformers_training

import nbdist


@pytest.fixture
def cluster(module_cluster):
    module_cluster.run(reset_libraries)
    return module_cluster


def reset_libraries():
    if dist.is_initialized():
        dist.destroy_process_group()
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
    if utils := sys.modules.get("ignite.distributed.utils"):
        utils._set_model(utils._SerialModel())


def create_sampler():
    nbdist.torch.ShardedSampler(range(4))


def create_optimizer(group=None):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    nbdist.torch.DistributedOptimizer(optimizer, group=group)


def sum_ranks(group=None):
    dist.all_reduce(total := torch.tensor(nbdist.rank() + 1, device="cpu"), group=group)
    return dist.get_backend(group), total.item()


def build_data():
    return TensorDataset(torch.linspace(-1, 1, 32).view(8, 4), torch.arange(8) % 2)


def build_model(seed):
    torch.manual_seed(seed)
    model = nn.Linear(4, 2)
    return model, torch.optim.SGD(model.parameters(), 0.5)


def train_single_process():
    (model, optimizer), (x, y) = build_model(0), build_data()[:]
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
    return model.weight


def train_with_accelerate():
    import accelerate

    accelerate.PartialState()  # an `Accelerator` adopts this state
    accelerator = accelerate.Accelerator()
    model, optimizer = build_model(nbdist.rank())
    prepared, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(build_data(), 4))
    for x, y in loader:
        accelerator.backward(nn.functional.cross_entropy(prepared(x), y))
        optimizer.step()
    return model.weight


def train_with_ignite():
    import ignite.distributed as idist
    from ignite.engine import create_supervised_trainer

    model, optimizer = build_model(nbdist.rank())
    trainer = create_supervised_trainer(idist.auto_model(model), optimizer, nn.CrossEntropyLoss())
    trainer.run(idist.auto_dataloader(build_data(), batch_size=8))
    return model.weight


def train_with_transformers():
    import transformers

    class Classifier(nn.Sequential):
        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self[0](x), labels)}

    model, optimizer = build_model(nbdist.rank())
    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=4,
        num_train_epochs=1,
        max_grad_norm=0,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    data = [{"x": x, "labels": y} for x, y in build_data()]
    trainer = transformers.Trainer(
        Classifier(model), arguments, train_dataset=data, optimizers=(optimizer, None)
    )
    trainer.train()
    return model.weight


@pytest.mark.parametrize(
    "train",
    [
        train_with_accelerate,
        train_with_ignite,
        pytest.param(train_with_transformers, marks=pytest.mark.slow),
    ],
)
@pytest.mark.not_simulated("support in Accelerate and Ignite")
def test_library_trains_one_model(cluster, train):
    torch.testing.assert_close(cluster.run(train), [train_single_process()] * 2)


def train_and_evaluate(run_name, error=None):
    trainer = transformers_training.create_trainer(run_name, error=error)
    trainer.train()
    trainer.evaluate()
    return trainer.state.log_history


@pytest.mark.slow
@pytest.mark.not_simulated("support in Accelerate and Ignite")
def test_each_transformers_training_reports_to_one_run(cluster):
    histories = cluster.run(lambda: [train_and_evaluate(name) for name in ("a", "b")])[0]
    with pytest.raises(nbdist.CellError):
        cluster.run(train_and_evaluate, "c", ValueError)
    runs = nbdist.runs()
    statuses = [(run.name, run.status) for run in runs]
    assert statuses == [("a", "finished"), ("b", "finished"), ("c", "failed")]
    for run, history in zip(runs[:2], histories, strict=True):
        transformers_training.assert_history_is_logged(run, history)


@pytest.mark.slow
@pytest.mark.parametrize("start_work", [create_sampler, create_optimizer])
def test_torchmetrics_covers_all_ranks(cluster, start_work):
    def compute_mean():
        import torchmetrics

        metric = torchmetrics.MeanMetric()
        start_work()
        metric.update(torch.arange(5.0)[nbdist.rank() :: 2] ** 2)
        return metric.compute().item()

    assert cluster.run(compute_mean) == [6, 6]


def test_distributed_sampler_sees_world(cluster):
    shards = cluster.run(lambda: list(DistributedSampler(range(4), shuffle=False)))
    assert shards == [[0, 2], [1, 3]]


def test_work_of_subgroup_starts_no_group(cluster):
    def train_alone():
        group = nbdist.new_group([nbdist.rank()])
        create_optimizer(group)
        list(nbdist.torch.ShardedSampler(range(4), group=group))
        return dist.is_initialized()

    assert cluster.run(train_alone) == [False, False]


@pytest.mark.parametrize("ranks", [[0, 1], [1]], ids=["all", "one"])
@pytest.mark.parametrize(
    ("initialize", "backend"),
    [
        (lambda: dist.init_process_group("gloo"), "gloo"),
        (lambda: dist.init_process_group("nbdist"), "nbdist"),
        (lambda: nbdist.torch.init(), "nbdist"),
    ],
    ids=["gloo", "nbdist", "init"],
)
def test_explicit_initialization_follows_implicit_group(cluster, ranks, initialize, backend):
    def run_on_rank():
        if nbdist.rank() in ranks:
            create_sampler()
            assert dist.get_world_size() == 2
        initialize()
        return sum_ranks(), sum_ranks(dist.new_group(backend="gloo"))

    assert cluster.run(run_on_rank) == [((backend, 3), ("gloo", 3))] * 2


def test_implicit_group_has_subgroups_and_messages(cluster):
    def run_on_rank():
        create_sampler()
        message = torch.tensor(nbdist.rank() + 5)
        dist.recv(message, 0) if nbdist.rank() else dist.send(message, 1)
        return message.item(), [sum_ranks(dist.new_group(backend=b)) for b in (None, "gloo")]

    assert cluster.run(run_on_rank) == [(5, [("nbdist", 3), ("gloo", 3)])] * 2


@pytest.mark.not_simulated("support in Accelerate and Ignite")
def test_job_on_some_ranks_leaves_ranks_alike(cluster):
    def inspect_libraries():
        import accelerate
        import ignite.distributed as idist

        create_sampler()
        return accelerate.Accelerator().num_processes, idist.get_world_size()

    assert cluster.options(ranks=[0]).run(inspect_libraries) == [(2, 2)]
    assert cluster.run(dist.is_initialized) == [False, False]
    for train in train_with_ignite, train_with_accelerate:
        torch.testing.assert_close(cluster.run(train), [train_single_process()] * 2)


@pytest.mark.not_simulated("support in Accelerate and Ignite")
def test_second_sharding_is_refused(cluster):
    def shard_twice():
        import accelerate
        import ignite.distributed as idist

        sampler = nbdist.torch.ShardedSampler(data := build_data())
        with pytest.raises(ValueError, match="Remove sampler="):
            accelerate.Accelerator().prepare(DataLoader(data, sampler=sampler))
        with pytest.raises(ValueError, match="Remove sampler="):
            idist.auto_dataloader(data, sampler=sampler)

    cluster.run(shard_twice)


@pytest.mark.not_simulated("support in Accelerate and Ignite")
def test_accelerate_refuses_data_that_differs(cluster):
    def train_on_own_data():
        import accelerate

        torch.manual_seed(nbdist.rank())
        loader = DataLoader(torch.randn(8, 4), 2)
        model, loader = accelerate.Accelerator().prepare(nn.Linear(4, 1), loader)
        with pytest.raises(nbdist.MismatchError, match="generator="):
            model(next(iter(loader))).sum().backward()

    cluster.run(train_on_own_data)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["one", "cliques"])
def test_script_sees_world_and_initializes_afterwards(layout):
    source = """
        from torch.distributed import init_process_group
        import accelerate, torch, nbdist

        assert accelerate.Accelerator().gather(torch.tensor([nbdist.rank()])).tolist() == [0, 1]
        init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.ones(1))
        assert (torch.distributed.get_backend(), total.item()) == ("gloo", 2)
    """
    result = run_script(
        source, 2, **({"MPIR_CVAR_NUM_CLIQUES": "2"} if layout == "cliques" else {})
    )
    assert result.returncode == 0, result.stderr
