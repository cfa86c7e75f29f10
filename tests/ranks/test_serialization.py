"""Transfers of objects between the kernel and the ranks."""

import pickle
import sys
import threading
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas
import psutil
import pytest
import torch
from support import wait_until

import nbdist
from nbdist.serialization import pickling


@pytest.mark.parametrize("length", [0, 3, 100_000])
def test_transferred_arrays_are_equal_writable_and_independent(two_rank_cluster, length):
    base = np.arange(length * 4.0).reshape(length, 4)
    read_only = base.copy()
    read_only.flags.writeable = False
    tensor = torch.from_numpy(base)
    data = [
        base,
        base.T,
        base[::2],
        read_only,
        np.broadcast_to(base, (2, length, 4)),
        tensor.bfloat16(),
        tensor.T.clone(),
    ]
    two_rank_cluster.push(data=data, frame=pandas.DataFrame(base), raw=bytearray(length))
    two_rank_cluster.execute(
        "for item in data: item += nbdist.rank()\nframe.iloc[:, 0] = nbdist.rank(); raw.append(7)"
    )
    for rank, pulled in enumerate(two_rank_cluster.pull("data")):
        for item, original in zip(pulled, data, strict=True):
            torch.testing.assert_close(item, original + rank)
            item += 1
    assert two_rank_cluster.pull("frame", rank=1)[0].tolist() == [1] * length
    assert two_rank_cluster.pull("raw", rank=1) == bytearray(length) + b"\7"


def test_transferred_tensors_share_storage_and_are_resizable(two_rank_cluster):
    model = torch.nn.Linear(300, 300)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(300)).sum().backward()
    optimizer.step()
    two_rank_cluster.push(
        model=model, optimizer=optimizer, row=model.weight.detach()[0], resizable=torch.ones(99_999)
    )
    two_rank_cluster.execute("row.zero_(); resizable.resize_(200_000)")
    pulled = two_rank_cluster.pull_many(["model", "optimizer"], rank=1)
    weight = pulled["model"].weight
    assert weight is pulled["optimizer"].param_groups[0]["params"][0]
    assert (weight.requires_grad, weight[0].any(), weight[1:].equal(model.weight[1:])) == (
        True,
        False,
        True,
    )
    assert (
        pulled["optimizer"].state[weight]["exp_avg"].equal(optimizer.state[model.weight]["exp_avg"])
    )


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 10e9, reason="needs 10 GB of memory")
def test_push_and_pull_object_over_2_gib():
    big = np.zeros(2**31 + 9, np.uint8)
    big[[0, -1]] = 1, 2
    with nbdist.Cluster(1) as cluster:
        cluster.push(big=big)
        cluster.execute("big[2**31] = 3")
        big = cluster.pull("big", rank=0)
    assert (len(big), *big[[0, 2**31, -1]]) == (2**31 + 9, 1, 3, 2)


def test_push_that_fails_on_one_rank_changes_no_rank(two_rank_cluster):
    class FailsOnRankZero:
        def __reduce__(self):
            return eval, ("1 / __import__('nbdist').rank()",)

    two_rank_cluster.push(value="old")
    with pytest.raises(nbdist.CellError, match="rank 0 raised ZeroDivisionError"):
        two_rank_cluster.push(value="new", failing=FailsOnRankZero())
    assert two_rank_cluster.pull("value") == ["old", "old"]


def test_push_waits_for_finalizer_of_replaced_value(two_rank_cluster, tmp_path):
    two_rank_cluster.push(directory=tmp_path)
    two_rank_cluster.execute("""
        import time
        class Writer:
            def __del__(self): time.sleep(0.2); (directory / f"rank {nbdist.rank()}").touch()
        writer = Writer()
    """)
    two_rank_cluster.push(writer=None)
    assert len(list(tmp_path.glob("rank *"))) == 2


def test_run_transfers_large_closure_and_result(two_rank_cluster):
    offset = np.arange(100_000)
    results = two_rank_cluster.run(lambda scale: offset * scale + nbdist.rank(), scale=2)
    np.testing.assert_array_equal(results, [2 * offset, 2 * offset + 1])


def test_push_reaches_only_selected_ranks_and_leaks_no_socket_or_thread(three_rank_cluster):
    three_rank_cluster.execute("globals().pop('array', None);")  # the cluster is shared
    selected_ranks = three_rank_cluster.options(ranks=[1, 2])
    selected_ranks.push(array=np.arange(2_000_000))
    assert [array[-1] for array in selected_ranks.pull("array")] == [1_999_999] * 2
    with pytest.raises(nbdist.CellError, match="rank 0 raised NameError"):
        three_rank_cluster.pull("array")
    socket_directory = Path(three_rank_cluster._service.endpoint)  # several hosts use TCP instead
    wait_until(lambda: not list(socket_directory.glob("[0-9a-f]" * 8)))
    wait_until(
        lambda: (
            "nbdist payload" not in str(three_rank_cluster.run(lambda: str(threading.enumerate())))
        )
    )


def test_class_pushed_by_name_updates_its_attributes(two_rank_cluster):
    two_rank_cluster.execute("class Settings: lr = 1")
    settings = two_rank_cluster.pull("Settings", rank=0)
    settings.lr = 2
    two_rank_cluster.push(Settings=settings, uint16_tensor=torch.ones(2, dtype=torch.uint16))
    two_rank_cluster.execute("result = Settings.lr, uint16_tensor.tolist()")
    assert two_rank_cluster.pull("result") == [(2, [1, 1])] * 2


def test_restored_function_uses_globals_of_main(monkeypatch):
    main_module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main_module)
    exec("rate = 1\ndef get_rate(): return rate", vars(main_module))
    data = pickling.dumps(main_module.get_rate)
    copied_function = pickle.loads(data)
    with pickling.enter_world_restore():
        restored_function = pickle.loads(data)
    main_module.rate = 10
    assert (copied_function(), restored_function()) == (1, 10)


@pytest.mark.slow
def test_kept_function_and_sampler_use_new_globals_and_rank(
    private_cluster,
):
    private_cluster.execute("""
        rate, sampler = 1, nbdist.torch.ShardedSampler(range(6))
        def get_scaled_indices(): return [rate * index for index in sampler]
    """)
    private_cluster.restart(3, keep=["get_scaled_indices"])
    private_cluster.execute("rate = 10; result = get_scaled_indices()")
    assert private_cluster.pull("result") == [[0, 30], [10, 40], [20, 50]]
