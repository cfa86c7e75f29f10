"""Ordinary training code for a world of 1 to 3 ranks, which compares itself with one process."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import fully_shard

import nbdist

INPUTS, LABELS = torch.linspace(-1, 1, 48).view(12, 4).cos(), torch.arange(12) % 5 % 3
DATA = TensorDataset(INPUTS, LABELS)
LEARNING_RATE = 0.5


def build_model(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(4, 3)


def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), LEARNING_RATE)


def build_loader(sampler=None):
    return DataLoader(DATA, len(DATA) // nbdist.size(), sampler=sampler)


def run_epoch(model, optimizer, batches):
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def assert_trained(model, step_count=1):
    reference = build_model()
    run_epoch(reference, build_optimizer(reference), [(INPUTS, LABELS)] * step_count)
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        full = actual.full_tensor() if hasattr(actual, "device_mesh") else actual
        torch.testing.assert_close(full, expected)


class Training:
    """A model whose every epoch is one step, which is verified."""

    def __init__(self, kind, **options):
        self.model = build_model(0 if kind == "fsdp" else nbdist.rank())
        if kind == "ddp":
            self.model = DistributedDataParallel(self.model)
        elif kind == "fsdp":
            fully_shard(
                self.model, mesh=init_device_mesh(self.model.weight.device.type, (nbdist.size(),))
            )
        self.optimizer = build_optimizer(self.model)
        if kind == "optimizer":
            self.optimizer = nbdist.torch.DistributedOptimizer(self.optimizer, **options)
        sampler_class = nbdist.torch.ShardedSampler if kind == "optimizer" else DistributedSampler
        self.loader, self.step_count = build_loader(sampler_class(DATA, shuffle=True)), 0

    def train_epochs(self, count=2):
        for _ in range(count):
            run_epoch(self.model, self.optimizer, self.loader)
        self.step_count += count
        assert_trained(self.model, self.step_count)


def train_with_algorithms():
    for algorithm in "bytegrad", "decentralized", "async":
        training = Training("optimizer", algorithm=algorithm)
        initial = copy.deepcopy(training.model)
        run_epoch(training.model, training.optimizer, training.loader)
        training.optimizer.average_weights()
        first, *others = nbdist.allgather_object(training.model.weight.tolist())
        assert others == [first] * (nbdist.size() - 1)
        assert first != initial.weight.tolist()


def train_on_backend(backend, destroys=False):
    import nbdist.torch

    dist.init_process_group(backend)
    assert (dist.get_rank(), dist.get_world_size()) == (nbdist.rank(), nbdist.size())
    Training("ddp").train_epochs()
    Training("fsdp").train_epochs()
    dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="gloo"))
    assert total == nbdist.size()
    if destroys:
        dist.destroy_process_group()


def train_with_accelerate():
    import accelerate

    accelerator, model = accelerate.Accelerator(), build_model(nbdist.rank())
    assert (accelerator.process_index, accelerator.num_processes) == (nbdist.rank(), nbdist.size())
    run_epoch(*accelerator.prepare(model, build_optimizer(model), build_loader()))
    assert_trained(model)
    return accelerator


def train_with_ignite():
    import ignite.distributed as idist

    placement = idist.get_rank(), idist.get_local_rank(), idist.get_world_size()
    assert placement == (nbdist.rank(), nbdist.local_rank(), nbdist.size())
    model = idist.auto_model(build_model(nbdist.rank()))
    loader = idist.auto_dataloader(DATA, batch_size=len(DATA), num_workers=0, pin_memory=False)
    run_epoch(model, build_optimizer(model), loader)
    assert_trained(model)


def train_with_transformers():
    import transformers

    class Classifier(nn.Sequential):
        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self[0](x), labels)}

    model = build_model(nbdist.rank())
    arguments = transformers.TrainingArguments(
        per_device_train_batch_size=len(DATA) // nbdist.size(),
        num_train_epochs=1,
        max_grad_norm=0,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    data, optimizers = [{"x": x, "labels": y} for x, y in DATA], (build_optimizer(model), None)
    transformers.Trainer(
        Classifier(model), arguments, train_dataset=data, optimizers=optimizers
    ).train()
    assert_trained(model)


def check_lightning_rank():
    import torchmetrics
    from lightning.pytorch.utilities import rank_zero_only

    assert rank_zero_only(lambda: True)() == (nbdist.rank() == 0 or None)
    assert torchmetrics.utilities.prints.rank_zero_only.rank == int(os.environ["LOCAL_RANK"])


def train_with_lightning(strategy):
    import lightning
    import torchmetrics

    import nbdist.lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.sample_count = build_model(nbdist.rank()), torchmetrics.SumMetric()

        def training_step(self, batch):
            self.sample_count.update(len(batch[0]))
            return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def on_train_end(self):
            assert self.sample_count.compute() == 2 * len(DATA)

        def configure_optimizers(self):
            return build_optimizer(self)

    check_lightning_rank()
    model = Classifier()
    lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        max_epochs=2,
        barebones=True,
    ).fit(model, build_loader())
    assert_trained(model, 2)
