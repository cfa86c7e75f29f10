"""The torch.distributed backend. The usual oracle is the same program on Gloo."""

import tracemalloc

import on_gpu
import programs
import pytest
import torch
import torch.distributed as dist
from programs import WORLD_SIZE, build_model, train_model
from support import get_failures, run_script
from torch.nn.parallel import DistributedDataParallel as DDP


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with start_cluster(WORLD_SIZE) as cluster:
        yield cluster.options(timeout=25)


def init_backend(backend="nbdist", init_method=None):
    import nbdist.torch

    on_gpu.set_enabled(backend != "gloo")  # Gloo lacks many collectives for CUDA tensors
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group(backend, init_method, rank=nbdist.rank(), world_size=WORLD_SIZE)


@pytest.mark.parametrize(
    "program",
    [
        programs.run_reductions,
        programs.run_data_movement,
        programs.run_object_collectives,
        programs.run_point_to_point,
        programs.run_subgroups,
        programs.run_async_calls,
        programs.train_ddp,
        programs.train_ddp_with_hook_and_no_sync,
        pytest.param(
            programs.reduce_sparse_tensors, marks=pytest.mark.not_simulated("sparse tensors")
        ),
        programs.train_ddp_with_uneven_inputs,
        pytest.param(programs.train_compiled_ddp, marks=pytest.mark.slow),
        programs.train_with_zero_optimizer,
        programs.run_dtensor,
        programs.train_fsdp_with_checkpoint,
    ],
)
def test_program_matches_gloo(cluster, program, tmp_path):
    cluster.run(init_backend, "gloo", f"file://{tmp_path}/store")
    expected = cluster.run(program)
    cluster.run(init_backend)
    torch.testing.assert_close(cluster.run(program), expected)


def test_gather_single_fills_root_output(cluster):
    """Gloo lacks this call, so the oracle is arithmetic."""

    def run_gather():
        rank = dist.get_rank()
        dist.gather_single(
            torch.arange(2.0) + 10 * rank, stacked := torch.zeros(WORLD_SIZE, 2), dst=1
        )
        flat = torch.zeros(WORLD_SIZE) if rank == 0 else None
        dist.gather_single(torch.full([1], rank + 1.0), flat, async_op=True).wait()
        return stacked.tolist(), flat if flat is None else flat.tolist()

    cluster.run(init_backend)
    zeros = [[0, 0]] * WORLD_SIZE
    expected = [(zeros, [1, 2, 3]), ([[0, 1], [10, 11], [20, 21]], None), (zeros, None)]
    assert cluster.run(run_gather) == expected


@pytest.mark.parametrize(
    ("code", "error_name", "fragment"),
    [
        ("dist.all_reduce(torch.ones(1 + r))", "MismatchError", "all_reduce(sum) float32[3]"),
        ("dist.broadcast(torch.ones(1), r)", "MismatchError", "broadcast(src=2)"),
        ("dist.reduce(torch.ones(1), r)", "MismatchError", "reduce(dst=2)"),
        ("dist.barrier() if r else nbdist.allreduce(1)", "MismatchError", "barrier"),
        ("dist.all_reduce(torch.ones(1, device='meta' if r else 'cpu'))", "MismatchError", "meta"),
        (
            "dist.all_gather_single(torch.ones(3 + 3 * r), torch.ones(1 + r))",
            "MismatchError",
            "all_gather",
        ),
        (
            "dist.all_to_all_single(torch.ones(3), torch.ones(3), [3, 0, 0], [1, 1, 1])",
            "MismatchError",
            "which expects 3",
        ),
        (
            "dist.recv(torch.ones(2), 1) if r == 0 else r == 1 and dist.send(torch.ones(3), 0)",
            "MismatchError",
            "sent 12 bytes",
        ),
        (
            "dist.all_gather_single(torch.ones(3 + r), torch.ones(1))",
            "PeerError",
            "of 3 elements",
        ),
        ("dist.gather_single(torch.ones(2), torch.ones(5))", "ValueError", "of 6 elements"),
        ("dist.gather_single(torch.ones(2), torch.ones(2, 3).T)", "ValueError", "contiguous"),
        (
            "dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR)",
            "TypeError",
            "does not support op=BOR for",
        ),
        ("dist.all_to_all_single(torch.ones(4), torch.ones(4))", "ValueError", "tensor's 4 rows"),
        ("assert r == 0; dist.all_reduce(torch.ones(1))", "PeerError", "raised an exception"),
        ("assert r == 0; dist.barrier(async_op=True)", "PeerError", "raised an exception"),
        ("assert r == 0; dist.recv(torch.ones(1))", "PeerError", "raised an exception"),
        ("r or dist.irecv(torch.ones(1), 1)", "PeerError", "finished without"),
        ("r or dist.send(torch.ones(1), 1)", "PeerError", "finished without"),
        ("dist.recv(torch.ones(1), (r + 1) % 3)", "PeerError", "recv(source=1)"),
        ("dist.all_reduce(torch.ones(1)) if r else nbdist.join()", "MismatchError", "join"),
    ],
)
def test_invalid_call_raises_and_next_cell_succeeds(cluster, code, error_name, fragment):
    cluster.run(init_backend)
    cluster.execute("import torch, torch.distributed as dist; r = dist.get_rank()")
    failure = get_failures(cluster, code)[0]
    assert (failure.name, fragment in failure.message) == (error_name, True), failure.message
    cluster.execute(
        "x = torch.ones(1); dist.all_reduce(x)\n"
        "sent = dist.isend(x + r, (r + 1) % 3); dist.recv(y := torch.ones(1))"
    )
    assert cluster.pull("y") == [5, 3, 4]


@pytest.mark.parametrize(
    "steps_before",
    [pytest.param(0, marks=pytest.mark.slow), 1, pytest.param(3, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    "register_hook", ["model.module[0].weight.register_hook", "optimizer.register_step_pre_hook"]
)
def test_ddp_resynchronizes_after_failure(cluster, steps_before, register_hook):
    cluster.run(init_backend)
    cluster.push(build_model=build_model, train_model=train_model, DDP=DDP)
    cluster.execute(
        "import torch\nmodel = DDP(build_model(), bucket_cap_mb=1)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)\n"
        f"train_model(model, optimizer, {steps_before})\n"
        "def raise_once(*_): hook.remove(); 1 / 0"
    )
    failures = get_failures(
        cluster,
        f"if nbdist.rank() == 1: hook = {register_hook}(raise_once)\ntrain_model(model, optimizer)",
    )
    assert [failure.name for failure in failures.values()] == [
        "PeerError",
        "ZeroDivisionError",
        "PeerError",
    ]
    cluster.execute(
        "before = model.module[0].weight.clone().detach()\n"
        "train_model(model, optimizer); after = list(model.parameters())"
    )
    first, *others = cluster.pull("after")
    assert not torch.equal(first[0], cluster.pull("before", rank=0))
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "init_call"),
    [
        (2, "dist.init_process_group('nbdist')"),
        pytest.param(None, "dist.init_process_group('nbdist')", marks=pytest.mark.slow),
        pytest.param(2, "nbdist.torch.init()", marks=pytest.mark.slow),
        pytest.param(None, "nbdist.torch.init()", marks=pytest.mark.slow),
    ],
)
def test_script_needs_no_address(size, init_call):
    source = f"""
        import os, torch, torch.distributed as dist, nbdist.torch
        {init_call}
        nbdist.torch.init()
        dist.all_reduce(x := torch.tensor(int(os.environ["LOCAL_RANK"]) + 1))
        print(f"{{dist.get_backend()}} {{x}}")
        dist.destroy_process_group()
    """
    result = run_script(source, size)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count(f"nbdist {3 if size else 1}") == (size or 1)


@pytest.mark.parametrize("row_count", [1, 50_000])
def test_all_to_all_fills_contiguous_strided_and_aliased_outputs(cluster, row_count):
    def make_input(rank):
        return torch.arange(WORLD_SIZE * row_count * 2.0).view(-1, 2) + rank / 4

    def run_all_to_all():
        x = make_input(dist.get_rank())
        output = [torch.empty_like(x), torch.empty(2, len(x)).T, x][dist.get_rank()]
        dist.all_to_all_single(output, x)
        return output

    cluster.run(init_backend)
    expected = [
        torch.cat([make_input(r).chunk(WORLD_SIZE)[receiver] for r in range(WORLD_SIZE)])
        for receiver in range(WORLD_SIZE)
    ]
    torch.testing.assert_close(cluster.run(run_all_to_all), expected, rtol=0, atol=0)


@pytest.mark.parametrize("count", [2, 70_000])
def test_single_tensor_collectives_fill_contiguous_strided_and_aliased_outputs(cluster, count):
    def run_collectives():
        rank, values = dist.get_rank(), torch.arange(WORLD_SIZE * count + 0.0)
        gathered = [
            torch.empty(WORLD_SIZE * count),
            torch.empty(WORLD_SIZE * count, 2)[:, 0],
            -values,
        ][rank]
        source = gathered.chunk(WORLD_SIZE)[rank] if rank == 2 else torch.empty(count)
        dist.all_gather_single(gathered, source.copy_(values.chunk(WORLD_SIZE)[rank]))
        shard = [torch.empty(count), torch.empty(count, 2)[:, 0], values.chunk(WORLD_SIZE)[2]][rank]
        dist.reduce_scatter_single(shard, values)
        return gathered.cpu(), shard.cpu()

    cluster.run(init_backend)
    values = torch.arange(WORLD_SIZE * count + 0.0)
    expected = [(values, WORLD_SIZE * shard) for shard in values.chunk(WORLD_SIZE)]
    torch.testing.assert_close(cluster.run(run_collectives), expected, rtol=0, atol=0)


@pytest.mark.one_host
@pytest.mark.cpu
def test_in_place_all_gather_allocates_no_full_size_temporary(cluster):
    """FSDP gathers in this way. tracemalloc sees NumPy's allocations, and so the transport's."""

    def measure_peak_fraction():
        output = torch.ones(WORLD_SIZE * 200_000)
        tracemalloc.start()
        dist.all_gather_single(output, output.chunk(WORLD_SIZE)[dist.get_rank()])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes / output.nbytes

    cluster.run(init_backend)
    assert max(cluster.run(measure_peak_fraction)) < 0.5


def test_integer_average_is_truncated_toward_zero(cluster):
    def average_integers():
        dist.all_reduce(x := torch.tensor([7, -7]) * (dist.get_rank() == 0), dist.ReduceOp.AVG)
        return x.tolist()

    cluster.run(init_backend)
    assert cluster.run(average_integers) == [[2, -2]] * WORLD_SIZE
