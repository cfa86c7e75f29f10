"""Ignite and Accelerate on the backend. The oracle is one process training on all the data."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbdist


@pytest.fixture(scope="module")
def cluster(start_cluster):
    """Not shared with other modules, because both libraries keep global state."""
    with start_cluster(2) as cluster:
        yield cluster


def build_training_setup(seed=0):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(23, 4), torch.randint(2, [23]))
    torch.manual_seed(seed)
    model = nn.Linear(4, 2)
    return data, model, torch.optim.SGD(model.parameters(), 0.5)


def train_single_process():
    data, model, optimizer = build_training_setup()
    nn.functional.cross_entropy(model(data[:20][0]), data[:20][1]).backward()
    optimizer.step()
    return model, data


@pytest.mark.not_simulated("support in Accelerate and Ignite")
def test_ignite_matches_single_process(cluster):
    def train_with_ignite():
        import ignite.distributed as idist
        from ignite.engine import create_supervised_evaluator, create_supervised_trainer
        from ignite.metrics import Accuracy

        nbdist.torch.init()
        rank = idist.get_rank()
        idist.barrier()
        collective_results = (
            idist.get_world_size(),
            idist.all_reduce(rank + 1),
            idist.all_gather(rank),
            idist.broadcast(str(rank), src=1),
        )
        data, model, optimizer = build_training_setup(seed=rank)
        ddp_model = idist.auto_model(model)
        trainer = create_supervised_trainer(
            ddp_model, idist.auto_optim(optimizer), nn.CrossEntropyLoss()
        )
        trainer.run([data[rank:20:2]])
        evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
        return (
            rank,
            collective_results,
            model.weight,
            evaluator.run([data[rank::2]]).metrics["accuracy"],
        )

    model, data = train_single_process()
    accuracy = (model(data[:][0]).argmax(1) == data[:][1]).double().mean().item()
    for index, (rank, collective_results, weight, measured) in enumerate(
        cluster.run(train_with_ignite)
    ):
        assert (rank, collective_results, measured) == (
            index,
            (2, 3, [0, 1], "1"),
            pytest.approx(accuracy),
        )
        torch.testing.assert_close(weight, model.weight)


@pytest.mark.not_simulated("support in Accelerate and Ignite")
def test_accelerate_matches_single_process(cluster):
    def train_with_accelerate():
        from accelerate import Accelerator

        nbdist.torch.init()
        accelerator = Accelerator()
        data, model, optimizer = build_training_setup(seed=accelerator.process_index)
        model, optimizer, loader = accelerator.prepare(
            model, optimizer, DataLoader(data, batch_size=10)
        )
        x, y = next(iter(loader))
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        with torch.no_grad():
            outputs = [accelerator.gather_for_metrics(model(x)) for x, _ in loader]
        return accelerator.num_processes, torch.cat(outputs)

    model, data = train_single_process()
    torch.testing.assert_close(
        cluster.run(train_with_accelerate), [(2, model(data[:][0]).detach())] * 2
    )
