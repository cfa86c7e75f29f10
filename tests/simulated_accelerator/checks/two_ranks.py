"""A program that checks simccl; its arguments are the rank and a store's path.

It ends with the exit of rank 1, after which the watchdog must kill rank 0.
"""

import copy
import resource
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close


def run_collectives(rank, device):
    def create_input():
        return torch.arange(4.0, device=device) + 10 * rank

    results = [create_input() for _ in range(7)] + [torch.empty(n, device=device) for n in (8, 2)]
    dist.all_reduce(results[0], async_op=True).get_future().wait()
    dist.all_reduce(results[1], dist.ReduceOp.MAX)
    dist.broadcast(results[2], 1)
    dist.all_gather(results[3:5], create_input())
    dist.all_to_all_single(results[5], create_input())
    (dist.recv if rank else dist.send)(results[6], 1 - rank)
    dist.all_gather_single(results[7], create_input())
    dist.reduce_scatter_single(results[8], create_input())
    dist.barrier()
    return results


def check_training(rank):
    torch.manual_seed(0)
    reference, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(2, 3, 4)
    replicated = nn.parallel.DistributedDataParallel(
        copy.deepcopy(reference).to("sim"), find_unused_parameters=True
    )
    mesh = init_device_mesh("sim", (2,))
    sharded = fully_shard(copy.deepcopy(reference), mesh=mesh)
    for model in reference, replicated, sharded:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs if model is reference else inputs[rank].to("sim")).mean().backward()
            optimizer.step()
    expected = list(reference.parameters())
    assert_close(list(replicated.parameters()), expected, check_device=False)
    assert_close([p.full_tensor() for p in sharded.parameters()], expected, check_device=False)
    total = distribute_tensor(inputs, mesh, [Shard(0)]).sum().full_tensor()
    assert_close(total.cpu(), inputs.sum())


def check_refusals():
    group = dist.new_group(backend="simccl")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=group)
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device="sim:0"), group=group)


def check_creation_defers_signals(rank):
    dist.barrier()
    group, handler_times, start_time = dist.new_group(backend="simccl"), [], time.monotonic()
    signal.signal(signal.SIGALRM, lambda *_: handler_times.append(time.monotonic()))
    if rank == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    time.sleep(rank)
    dist.barrier(group, async_op=True)
    assert all(handler_time > start_time + 0.6 for handler_time in handler_times)


def check_abort_and_reconfigure(rank):
    tensor, group, calls = torch.ones(1, device="sim"), dist.new_group(backend="simccl"), []
    backend = group._get_backend(tensor.device)
    group.register_pre_hook(1, calls.append)
    dist.all_reduce(tensor, group=group)
    assert (len(calls), backend.name()) == (1, "simccl")
    if rank == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        time.sleep(0.2)
        assert not work.is_completed()
        threading.Timer(0.1, backend.abort).start()
        for waitable in work, work.get_future():
            with pytest.raises(RuntimeError, match="aborted"):
                waitable.wait()
    options, handles = dist.distributed_c10d.ReconfigureOptions(), [None, None]
    dist.all_gather_object(handles, backend.get_reconfigure_handle())
    options.uuid, options.handles = 1, handles
    backend.reconfigure(options).wait()
    dist.all_reduce(tensor, group=group)
    assert tensor.item() == 4


def run_checks(rank, store_path):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    assert dist.get_default_backend_for_device("sim") == "simccl"
    store = dist.FileStore(store_path, 2)
    dist.init_process_group("cpu:gloo,sim:simccl", store=store, rank=rank, world_size=2)
    torch.accelerator.set_device_index(rank)
    assert_close(run_collectives(rank, "sim"), run_collectives(rank, "cpu"), check_device=False)
    check_training(rank)
    check_refusals()
    check_creation_defers_signals(rank)
    check_abort_and_reconfigure(rank)
    dist.barrier(group := dist.new_group(backend="simccl"))
    if rank == 0:
        group.set_timeout(timedelta(seconds=1))
        dist.barrier(group)


if __name__ == "__main__":
    run_checks(int(sys.argv[1]), sys.argv[2])
