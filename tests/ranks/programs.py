"""Backend-independent torch.distributed programs. Each returns the values to compare."""

import copy
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

WORLD_SIZE = 3


def make_tensor(*shape, dtype=torch.float32):
    """Returns reproducible values that differ by rank: small integers, so sums are exact."""
    generator = torch.Generator().manual_seed(dist.get_rank() + sum(shape))
    return torch.randint(1, 9, shape, generator=generator).to(dtype)


def run_reductions():
    results = []
    ops = dist.ReduceOp
    for dtype, op_names in [
        (torch.float32, "SUM AVG MIN MAX PRODUCT"),
        (torch.bfloat16, "SUM MAX"),
        (torch.int64, "SUM MIN PRODUCT BAND BOR BXOR"),
        (torch.complex64, "SUM"),
        (torch.bool, "SUM MIN"),
    ]:
        for name in op_names.split():
            for shape in (), (0,), (4, 5), (100_000,):
                dist.all_reduce(x := make_tensor(*shape, dtype=dtype), getattr(ops, name))
                results.append(x)
    dist.all_reduce(transposed := make_tensor(4, 5).T)
    dist.all_reduce(with_grad := make_tensor(3).requires_grad_())
    dist.reduce(reduced := make_tensor(7), dst=1, op=ops.MAX)
    with dist._coalescing_manager():
        dist.all_reduce(first := make_tensor(2))
        dist.all_reduce(second := make_tensor(3))
    return (
        results,
        transposed,
        with_grad,
        reduced * (dist.get_rank() == 1),
        first,
        second,
    )


def run_data_movement():
    dist.set_timeout(timedelta(seconds=60))
    rank = dist.get_rank()
    dist.broadcast(broadcast := make_tensor(3, 2), src=2)
    dist.all_gather(gathered := [torch.empty(2, 3) for _ in range(WORLD_SIZE)], make_tensor(2, 3))
    dist.all_gather_single(concatenated := torch.empty(2 * WORLD_SIZE, 3), make_tensor(2, 3))
    large = torch.empty(70_000 * WORLD_SIZE)
    dist.all_gather_single(large, large.chunk(WORLD_SIZE)[rank].copy_(make_tensor(70_000)))
    dist.gather(
        make_tensor(4),
        gathered_at_root := [torch.empty(4) for _ in range(WORLD_SIZE)] if rank == 1 else None,
        1,
    )
    dist.scatter(
        scattered := torch.empty(4), list(make_tensor(WORLD_SIZE, 4)) if rank == 2 else None, 2
    )
    dist.reduce_scatter_single(shard := torch.empty(2, 3), make_tensor(2 * WORLD_SIZE, 3))
    dist.reduce_scatter(
        shard_of_list := torch.empty(5), list(make_tensor(WORLD_SIZE, 5)), dist.ReduceOp.MAX
    )
    dist.all_to_all_single(even := torch.empty(2 * WORLD_SIZE, 2), make_tensor(2 * WORLD_SIZE, 2))
    ragged = torch.empty(WORLD_SIZE * rank, 2)
    dist.all_to_all_single(ragged, make_tensor(3, 2), [rank] * WORLD_SIZE, [0, 1, 2])
    dist.all_to_all(list(exchanged := torch.empty(WORLD_SIZE, 2)), list(make_tensor(WORLD_SIZE, 2)))
    dist.barrier()
    return (
        broadcast,
        gathered,
        concatenated,
        large,
        gathered_at_root,
        scattered,
        shard,
        shard_of_list,
        even,
        ragged,
        exchanged,
    )


def run_object_collectives():
    rank = dist.get_rank()
    dist.all_gather_object(all_gathered := [None] * WORLD_SIZE, [rank] * rank)
    dist.broadcast_object_list(broadcast := [rank, {"a": rank}], src=1)
    dist.gather_object(rank * 2, gathered := [None] * WORLD_SIZE if rank == 0 else None)
    dist.scatter_object_list(scattered := [None], [[1], [2, 3], []], src=0)
    sent = [rank]
    if rank < 2:
        dist.send_object_list(sent, 1) if rank == 0 else dist.recv_object_list(sent, 0)
    return all_gathered, broadcast, gathered, scattered, sent


def run_point_to_point():
    rank = dist.get_rank()
    left, right = (rank - 1) % WORLD_SIZE, (rank + 1) % WORLD_SIZE
    receive = dist.irecv(from_left := torch.empty(300_000), left)
    dist.send(make_tensor(300_000), right)
    receive.wait()

    sends = [dist.isend(make_tensor(2 + tag), right, tag=tag) for tag in range(3)]
    by_tag = [torch.empty(2 + tag) for tag in range(3)]
    for tag in 2, 0, 1:
        dist.recv(by_tag[tag], left, tag=tag)
    for send in sends:
        send.wait()

    batch = [dist.P2POp(dist.isend, make_tensor(5), peer) for peer in (left, right)]
    batch += [dist.P2POp(dist.irecv, torch.empty(5), peer) for peer in (right, left)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()

    from_any = {}
    for _ in range(2 * (rank == 0)):
        source = dist.recv(x := torch.empty(2), tag=7)
        from_any[source] = x
    if rank:
        dist.send(make_tensor(2), 0, tag=7)
    return from_left, by_tag, [op.tensor for op in batch], from_any


def run_subgroups():
    group, x, y = dist.new_group([0, 2]), make_tensor(4), make_tensor(2)
    gloo_group = dist.new_group(backend="gloo")
    if dist.get_rank() != 1:
        dist.all_reduce(x, group=group)
        dist.broadcast(x, src=2, group=group)
        dist.send(y, 0, group=group) if dist.get_rank() else dist.recv(y, group=group)
    dist.all_reduce(x := x.cpu(), group=gloo_group)
    return x, y, dist.get_rank(group), dist.get_world_size(group)


def run_async_calls():
    """Deadlocks if a call with async_op=True blocks."""
    rank, x, y = dist.get_rank(), make_tensor(5), make_tensor(6)
    if rank == 1:
        dist.recv(y, 0)
    works = [dist.all_reduce(x, async_op=True), dist.barrier(async_op=True)]
    doubled = works[0].get_future().then(lambda future: future.value()[0] * 2)
    if rank == 0:
        dist.send(y, 1)
    z = make_tensor(99_999)
    first = dist.all_reduce(z, async_op=True).get_future()
    first.then(lambda _: dist.all_reduce(z, async_op=True).get_future().wait()).wait()
    for work in works:
        work.wait()
    return x, y, z, doubled.wait(), [work.is_completed() for work in works]


def build_model():
    torch.manual_seed(dist.get_rank())
    return nn.Sequential(
        nn.Linear(6, 700), nn.BatchNorm1d(700), nn.Linear(700, 700), nn.Tanh(), nn.Linear(700, 2)
    ).double()


def train_model(model, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        model(make_tensor(4 + step, 6).double()).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def train_ddp():
    option_sets = [
        {},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ]
    return [train_model(DDP(build_model(), bucket_cap_mb=1, **options)) for options in option_sets]


def train_ddp_with_hook_and_no_sync():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = DDP(build_model())
    model.register_comm_hook(None, allreduce_hook)
    with model.no_sync():
        model(make_tensor(3, 6).double()).sum().backward()
    return train_model(model)


def reduce_sparse_tensors():
    dist.all_reduce(sparse := (make_tensor(9, 2) * (make_tensor(9, 1) > 5)).to_sparse(1))
    torch.manual_seed(dist.get_rank())
    embedding = DDP(nn.Embedding(9, 2, sparse=True))
    embedding(make_tensor(3, dtype=torch.long)).square().sum().backward()
    return sparse.to_dense(), embedding.module.weight.grad.to_dense()


def train_ddp_with_uneven_inputs():
    results = []
    for divide in True, False:
        model = DDP(build_model())
        with model.join(divide_by_initial_world_size=divide):
            train_model(model, steps=1 + dist.get_rank())
        results.append(list(model.parameters()))
    return results


def train_compiled_ddp():
    return train_model(torch.compile(DDP(build_model()), backend="eager"))


def train_with_zero_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(build_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.001, momentum=0.9)
    weights = train_model(model, optimizer)
    optimizer.consolidate_state_dict()
    return weights, optimizer.state_dict()["state"] if dist.get_rank() == 0 else None


def run_dtensor():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = init_device_mesh(
        make_tensor().device.type, (WORLD_SIZE, 1), mesh_dim_names=("rows", "columns")
    )["rows"]
    a = distribute_tensor(make_tensor(7, 6), mesh, [Shard(1)])
    b = distribute_tensor(make_tensor(6, 5), mesh, [Shard(0)])
    partial = DTensor.from_local(make_tensor(6, 2), mesh, [Partial("avg")])
    redistributed = [
        a.redistribute(mesh, [placement]).to_local() for placement in (Shard(0), Replicate())
    ]
    results = (
        (a @ b).full_tensor(),
        partial.redistribute(mesh, [Shard(0)]).to_local(),
        *redistributed,
    )
    return [result.clone() + 0 for result in results]


def train_fsdp_with_checkpoint():
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    model = build_model()
    mesh = dist.device_mesh.init_device_mesh(make_tensor().device.type, (WORLD_SIZE,))
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    saved = copy.deepcopy(train_model(model))
    with tempfile.TemporaryDirectory(dir=os.environ.get("TESTBED_SHARED")) as directory:
        dist.broadcast_object_list(directories := [directory])
        checkpoint.async_save(saved, checkpoint_id=directories[0]).result()
        checkpoint.load(train_model(model), checkpoint_id=directories[0])
        dist.barrier()
    return [parameter.full_tensor() for parameter in model.parameters()]
