"""A resumed run ends with the bits of an unbroken one, and loads on other numbers of ranks."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import nbdist
from nbdist.torch import DistributedOptimizer, ShardedSampler, load_checkpoint, save_checkpoint

SAMPLE_COUNT = 22


class NoisyData:
    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        return torch.full((5,), index / 10) + torch.rand(5) + np.random.rand() + random.random()


def create_model():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 1))


def create_training_objects(method):
    model = create_model().to(nbdist.torch.device())
    if method == "ddp":
        nbdist.torch.init()
        model = nn.parallel.DistributedDataParallel(model)
    elif method == "fsdp":
        nbdist.torch.init()
        nbdist.torch.broadcast_parameters(model)
        fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if method not in ("ddp", "fsdp", "plain"):
        options = {"warmup_steps": 2} if method == "qadam" else {}
        optimizer = DistributedOptimizer(optimizer, model, algorithm=method, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def read_weights(model):
    return {
        key.removeprefix("module."): getattr(tensor, "full_tensor", tensor.clone)().tolist()
        for key, tensor in model.state_dict().items()
    }


def train_model(method, seed, save_step=None, sets_epoch=True, **loader_options):
    """Continues from the current run's checkpoint, if any. Returns the weights and step count."""
    nbdist.seed(seed)
    objects = create_training_objects(method)
    model, optimizer, scheduler = objects.values()
    values = load_checkpoint(**objects) or {"epoch": 0, "step": 0}
    sampler = ShardedSampler(data := NoisyData(), shuffle=True)
    loader = DataLoader(data, batch_size=3, sampler=sampler, **loader_options)
    step = values["step"]
    for epoch in range(values["epoch"], 3):
        if sets_epoch:
            sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(batch.to(nbdist.torch.device())).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if (step := step + 1) == save_step:
                save_checkpoint(**objects, epoch=epoch, step=step)
        if save_step == "epoch" and epoch == 0:
            save_checkpoint(**objects, epoch=1, step=step)
    return read_weights(model), step - values["step"]


def assert_exact_resume(method, save_step, **options):
    nbdist.start_run()
    expected, step_count = train_model(method, 0, save_step, **options)
    weights, resumed_count = train_model(method, 1, **options)
    nbdist.end_run()
    assert 0 < resumed_count < step_count
    assert weights == expected, (method, save_step, options)


def test_resumed_run_has_the_same_bits(two_rank_cluster):
    def resume_runs():
        for save_step in 5, 8, "epoch":  # step 8 is an epoch's last
            assert_exact_resume("gradient_allreduce", save_step, sets_epoch=False)
        assert_exact_resume("gradient_allreduce", 8)
        assert_exact_resume("gradient_allreduce", "epoch")
        assert_exact_resume("gradient_allreduce", 6, generator=torch.Generator())

    two_rank_cluster.run(resume_runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["plain", "ddp", "fsdp", "qadam", "decentralized", "low_precision_decentralized"]
)
def test_each_method_resumes_with_the_same_bits(two_rank_cluster, method):
    two_rank_cluster.run(lambda: assert_exact_resume(method, 6))


@pytest.mark.slow
def test_resumed_run_with_random_workers_has_the_same_bits(two_rank_cluster):
    def resume_runs():
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        assert_exact_resume("gradient_allreduce", 5, **options)
        assert_exact_resume("gradient_allreduce", 2, persistent_workers=True, **options)

    two_rank_cluster.run(resume_runs)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gradient_allreduce", "ddp", "fsdp"])
def test_loads_on_other_ranks_and_in_the_kernel(two_rank_cluster, three_rank_cluster, method):
    def read_state(objects):
        moments = [state["exp_avg"] for state in objects["optimizer"].state.values()]
        full_moments = [getattr(m, "full_tensor", m.clone)().tolist() for m in moments]
        return read_weights(objects["model"]), full_moments

    def save_state():
        objects = create_training_objects(method)
        objects["model"](torch.rand(4, 5, device=nbdist.torch.device())).sum().backward()
        objects["optimizer"].step()
        save_checkpoint(**objects, step=1, loss=nbdist.rank())
        return read_state(objects)

    def load_state(run_id, method):
        values = load_checkpoint(run_id, **(objects := create_training_objects(method)))
        assert values == {"step": 1}
        for read_value in values.__getitem__, values.get:
            with pytest.raises(nbdist.NbdistError, match=r"'loss' differed .* only on 3 ranks"):
                read_value("loss")
        return read_state(objects)

    expected = three_rank_cluster.run(save_state)[0]
    run = nbdist.last_run()
    assert two_rank_cluster.run(load_state, run.id, method) == [expected] * 2
    assert two_rank_cluster.run(load_state, run.id, "fsdp") == [expected] * 2
    assert load_state(run, "plain") == expected

    model = create_model()
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(
            {"model": model.state_dict()}, checkpoint_id=f".nbdist/runs/{run.id}/checkpoints/1"
        )
    assert read_weights(model) == expected[0]


@pytest.mark.slow
def test_epoch_continues_on_other_numbers_of_ranks(two_rank_cluster, three_rank_cluster):
    def read_batches(run_id, batch_size, batch_count):
        data = range(41)
        loader = DataLoader(
            data, batch_size, sampler=ShardedSampler(data, shuffle=True, even=False)
        )
        if load_checkpoint(run_id) is None:
            list(loader)  # later passes reorder each shard
        indices = []
        for count, batch in enumerate(loader, 1):
            indices += batch.tolist()
            if count == batch_count:
                save_checkpoint()
                break
        return indices

    shards = two_rank_cluster.run(read_batches, None, 2, 3)
    shards += three_rank_cluster.run(read_batches, nbdist.last_run().id, 2, 2)
    shards += three_rank_cluster.run(read_batches, nbdist.last_run().id, 1, 1)
    shards += two_rank_cluster.run(read_batches, nbdist.last_run().id, 3, None)
    assert Counter(index for shard in shards for index in shard) == Counter(range(41))


def test_replicated_tensors_are_written_once(two_rank_cluster, tmp_path):
    def save_and_load(offset):
        model = nn.Linear(1000, 1000, bias=False)
        optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        model.weight.data += offset * nbdist.rank()
        expected = model.weight.clone()
        save_checkpoint(model=model)
        model.weight.data.zero_()  # while the write may be in progress
        load_checkpoint(model=model)
        optimizer.release()
        assert model.weight.equal(expected)

    for offset, megabytes in (0, 2), (1, 4):
        two_rank_cluster.run(save_and_load, offset)
        paths = tmp_path.glob(f".nbdist/runs/{nbdist.last_run().id}/checkpoints/1/*.distcp")
        assert [round(path.stat().st_size / 1e6) for path in paths] == [megabytes] * 2
