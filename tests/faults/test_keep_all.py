"""`restart(keep_all=True)` after a death, and with another number of ranks."""

import re
import textwrap

import numpy as np
import pytest
from support import get_failures

import nbdist

KILL_RANK = "import os\nif nbdist.rank() == {}: os.kill(os.getpid(), 9)\nnbdist.barrier()"


def execute_cell(cluster, code):
    cluster.execute(textwrap.dedent(code))


def restart_and_read_notices(cluster, capsys, *args, **options):
    capsys.readouterr()
    cluster.restart(*args, keep_all=True, **options)
    return capsys.readouterr().out


def parse_missing_names(notices):
    return set(re.search(r"may differ by rank: (.*?)\. ", notices)[1].split(", "))


def test_new_rank_gets_only_what_is_known_to_be_replicated(start_cluster, capsys, tmp_path):
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/local_module.py").write_text("SETTINGS = {}")
    with start_cluster(2) as cluster:
        cluster.push(data=np.arange(50_000), shuffled=np.arange(9), offset=5, lr=0.5)
        cluster.options(ranks=[0]).push(partial=1)
        code = f"""
            import sys, threading, xml.dom.minidom
            from math import pi
            sys.path.append({str(tmp_path / "modules")!r})
            from local_module import SETTINGS
            shard, lock, epochs = data[nbdist.rank()::2], threading.Lock(), 3
            alias = [data]
            shuffled[::-1].sort()
            offset += nbdist.rank()
            def scale(x, factor=2): return x * factor * lr
            def sum_shard():
                with lock: return shard.sum()
            def get_shard(shard=shard): return shard
            def create_getter(value): return lambda: value
            get_own = create_getter(nbdist.rank())
            class Point:
                def get_shard(self): return shard
            class Config:
                seed = 10 + nbdist.rank()
            class Limits: pass
            Limits.start = nbdist.rank()
            point = Point()
        """
        execute_cell(cluster, code)
        with pytest.raises(nbdist.CellError, match=r"restart --keep-all` .* from rank 0"):
            cluster.execute(KILL_RANK.format(1))
        notices = restart_and_read_notices(cluster, capsys, keep=["epochs"])
        missing = {"shard", "alias", "shuffled", "offset", "partial", "point"}
        missing |= {"get_shard", "get_own", "Config", "Limits"}
        assert parse_missing_names(notices) == missing
        assert "Not kept on rank 0: lock (cannot pickle" in notices
        code = f"""
            import local_module
            assert (scale(3), epochs, len(data), round(pi)) == (3, 3, 50_000, 3)
            assert xml.dom.minidom and SETTINGS is local_module.SETTINGS
            assert "lock" not in globals()
            if nbdist.rank() == 0:
                assert alias[0] is data and type(point) is Point and point.get_shard() is shard
                assert (shard[1], shuffled[0], offset, get_own(), Config.seed) == (2, 8, 5, 0, 10)
            else:
                assert not globals().keys() & {missing}
            shard, lock = data[nbdist.rank()::2], threading.Lock()
            assert nbdist.allreduce(int(sum_shard())) == sum(range(50_000))
        """
        execute_cell(cluster, code)

        get_failures(cluster, KILL_RANK.format(0))  # what was pushed is still known
        notices = restart_and_read_notices(cluster, capsys)
        assert parse_missing_names(notices) == {"shard", "epochs"}
        cluster.execute("assert scale(data[3]) == 3")


@pytest.mark.slow
def test_keep_compares_survivors_and_resize_lists_discarded_values(start_cluster, capsys):
    with start_cluster(3) as cluster:
        cluster.execute("own, best, equal = nbdist.rank(), 10 * nbdist.rank(), 7")
        cluster.execute("pair = nbdist.new_group([0, 2])")
        get_failures(cluster, KILL_RANK.format(0))
        with pytest.raises(nbdist.ClusterError, match=r"best: it differs by rank.* keep best@1"):
            cluster.restart(keep_all=True, keep=["best"])
        restart_and_read_notices(cluster, capsys, keep=["equal", "best@2", "pair"])
        assert cluster.pull_many(["best", "equal"]) == {"best": [20] * 3, "equal": [7] * 3}
        assert cluster.options(ranks=[1, 2]).pull("own") == [1, 2]
        cluster.execute("if nbdist.rank() != 1: assert nbdist.allreduce(1, group=pair) == 2")

        notices = restart_and_read_notices(cluster, capsys, 2)
        assert "Discarded with rank 2: the values there of equal, own." in notices
        assert "Not kept on ranks 0-2: pair (" in notices
        assert cluster.pull("own", rank=1) == 1

        get_failures(cluster, KILL_RANK.format(1))
        notices = restart_and_read_notices(cluster, capsys, 1)
        assert "Assign again any of equal that was computed for 2 ranks" in notices

        get_failures(cluster, "import os; os._exit(1)")
        assert "No rank has survived" in restart_and_read_notices(cluster, capsys)


TRAINING_SETUP = """
    import threading, torch
    torch.manual_seed(nbdist.rank())
    class Net(torch.nn.Linear):
        def forward(self, x): return torch.tanh(super().forward(x))
    model = Net(3, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    {wrapping}
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    parameters = list(model.parameters())
    state = {{"model": model, "index": nbdist.rank()}}
    sampler = torch.utils.data.DistributedSampler(range(6), nbdist.size(), nbdist.rank())
    def train():
        optimizer.zero_grad()
        inputs = torch.from_numpy(data[nbdist.rank()::nbdist.size()])
        model(inputs.to(parameters[0].device)).square().mean().backward()
        optimizer.step()
        scheduler.step()
    def get_weights(): return torch.cat([p.detach().flatten() for p in parameters]).cpu().numpy()
    initial = get_weights()
    train()
"""


def compute_expected_weights(weights, data, step_count):
    inputs, velocity = np.column_stack([data, np.ones(len(data))]), 0
    for step in range(step_count):
        outputs = np.tanh(inputs @ weights)
        velocity = 0.9 * velocity + inputs.T @ (2 * outputs * (1 - outputs**2)) / len(data)
        weights = weights - 0.1 * 0.5**step * velocity
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapping",
    [
        "optimizer = nbdist.torch.DistributedOptimizer(optimizer, model)",
        "nbdist.torch.init(); model = torch.nn.parallel.DistributedDataParallel(model)",
    ],
    ids=["optimizer", "ddp"],
)
@pytest.mark.device
def test_training_continues_as_one_model(start_cluster, capsys, wrapping):
    data = np.random.default_rng(0).normal(size=(6, 3))
    with start_cluster(2) as cluster:
        cluster.push(data=data)
        execute_cell(cluster, TRAINING_SETUP.format(wrapping=wrapping))
        initial = cluster.pull("initial", rank=0)
        get_failures(cluster, KILL_RANK.format(0))
        survivor = cluster.options(ranks=[1])
        survivor.execute("inner = getattr(model, 'module', model); inner.lock = threading.Lock()")
        with pytest.raises(nbdist.ClusterError, match="which holds trained weights"):
            cluster.restart(keep_all=True)
        survivor.execute("del inner.lock; inner.rank = nbdist.rank()")
        with pytest.raises(nbdist.ClusterError, match=r"add `--keep .*model@1"):
            cluster.restart(keep_all=True)
        survivor.execute("del inner.rank, inner")

        notices = restart_and_read_notices(cluster, capsys)
        assert parse_missing_names(notices) == {"state", "sampler", "initial"}
        cluster.execute("train()")
        survivor.execute("assert state['model'] is model and sampler.rank == 1")

        notices = restart_and_read_notices(cluster, capsys, 3)
        assert "sampler (its DistributedSampler shards the data for 2 ranks)" in notices
        cluster.execute("train(); weights = get_weights()")
        expected = compute_expected_weights(initial, data, 3)
        np.testing.assert_allclose(cluster.pull("weights"), [expected] * 3, rtol=1e-9)


@pytest.mark.slow
def test_detached_cluster_keeps_all(cluster_registry, capsys):
    cluster = nbdist.Cluster(2, name="kept", detached=True)
    cluster.push(data=np.arange(50_000))
    cluster.execute("own = nbdist.rank()")
    get_failures(cluster, KILL_RANK.format(0))
    cluster = nbdist.attach_cluster("kept")
    assert parse_missing_names(restart_and_read_notices(cluster, capsys)) == {"own"}
    cluster.execute("assert len(data) == 50_000 and (nbdist.rank() == 0 or own == 1)")


@pytest.mark.slow
def test_death_within_a_step_with_pushed_model_and_loader(start_cluster, capsys):
    import torch

    dataset = torch.utils.data.TensorDataset(torch.randn(12, 3))
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    setup = """
        import os, torch
        from nbdist.torch import DistributedOptimizer, ShardedSampler
        optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters()))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    """
    training = """
        loader = torch.utils.data.DataLoader(dataset, 3, sampler=ShardedSampler(dataset))
        for index, (x,) in enumerate(loader):
            optimizer.zero_grad()
            loss = loss_function(model(x), x[:, :2])
            if (index, nbdist.rank()) == {}: os.kill(os.getpid(), 9)
            loss.backward()
            optimizer.step()
            scheduler.step()
        state = [p.tolist() for p in model.state_dict().values()], scheduler.last_epoch
    """
    with start_cluster(2) as cluster:
        cluster.push(dataset=dataset, model=model, loss_function=torch.nn.MSELoss())
        execute_cell(cluster, setup)
        get_failures(cluster, textwrap.dedent(training.format((1, 1))))
        notices = restart_and_read_notices(cluster, capsys)
        assert parse_missing_names(notices) == {"index", "loader", "loss", "x"}
        execute_cell(cluster, training.format(()))
        first, second = cluster.pull("state")
        assert (first, first[1]) == (second, 3)


@pytest.mark.slow
def test_sharded_model_survives_a_resize_but_not_a_death(start_cluster, capsys):
    setup = """
        import torch
        from torch.distributed.fsdp import fully_shard
        nbdist.torch.init()
        model = fully_shard(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        expected = model.weight.full_tensor().detach() - 0.1
    """
    with start_cluster(1) as cluster:
        execute_cell(cluster, setup)
        cluster.execute("model.lock = __import__('threading').Lock()")
        with pytest.raises(nbdist.ClusterError, match="model, which holds trained weights"):
            cluster.restart(2, keep_all=True)
        cluster.execute("del model.lock")
        assert parse_missing_names(restart_and_read_notices(cluster, capsys, 2)) == {"expected"}
        cluster.execute("model(torch.ones(4)).sum().backward(); optimizer.step()")
        cluster.execute("weight = model.weight.full_tensor().detach()")
        cluster.options(ranks=[0]).execute("torch.testing.assert_close(weight, expected)")
        get_failures(cluster, KILL_RANK.format(1))
        assert "model (some of its shards are lost" in restart_and_read_notices(cluster, capsys)


@pytest.mark.parametrize("has_torch", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_survivors_get_their_process_state(start_cluster, tmp_path, has_torch):
    def read_state():
        import os
        import random

        return os.environ.get("SHARD"), os.getcwd(), random.getstate(), np.random.get_state()[2:]

    with start_cluster(2) as cluster:
        initial_directory = cluster.run(read_state)[1][1]
        code = """
            import os, random, numpy
            os.makedirs(directory, exist_ok=True); os.chdir(directory)
            os.environ.update(SHARD=str(nbdist.rank()), MASTER_PORT="1")
            random.seed(nbdist.rank()); numpy.random.normal()
        """
        cluster.push(directory=tmp_path / "own")
        execute_cell(cluster, code)
        if has_torch:
            cluster.execute("import torch; torch.set_default_dtype(torch.float64)")
            cluster.execute("torch.manual_seed(5); generator_state = torch.get_rng_state()")
        expected = cluster.run(read_state)[0]
        get_failures(cluster, KILL_RANK.format(1))
        cluster.restart(keep_all=True)
        survivor_state, new_state = cluster.run(read_state)
        assert survivor_state == expected
        assert new_state[:2] == (None, initial_directory)
        assert new_state[2] != expected[2]
        cluster.execute("assert os.environ['MASTER_PORT'] != '1'")
        if has_torch:
            cluster.execute("assert torch.ones(1).itemsize == [8, 4][nbdist.rank()]")
            cluster.execute("assert nbdist.rank() or torch.get_rng_state().equal(generator_state)")
