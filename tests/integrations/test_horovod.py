"""nbdist.horovod. Horovod does not build against current torch, so the oracle is arithmetic."""

import inspect
import random
import time

import pytest
import torch
from support import get_failures, run_script
from torch import nn, tensor
from torch.testing import assert_close

import nbdist.horovod as hvd


def run_on_ranks(cluster):
    """A decorator that immediately calls `function(rank)` on every rank, after `hvd.init()`."""

    def run_function(function):
        cluster.options(timeout=30).run(lambda: [hvd.init(), function(hvd.rank())][0])

    return run_function


def make_tensor(rank, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def assert_uninitialized():
    with pytest.raises(ValueError, match="not been initialized"):
        hvd.rank()
    assert (hvd.mpi_built(), hvd.nccl_built(), hvd.is_initialized()) == (True, False, False)


def test_only_feature_queries_work_before_init():
    assert_uninitialized()


@pytest.mark.one_host
def test_rank_queries_after_repeated_init_and_shutdown(three_rank_cluster):
    def query_ranks():
        hvd.shutdown()
        assert_uninitialized()
        hvd.init(), hvd.init(), hvd.shutdown(), hvd.init()
        return (
            hvd.rank(),
            hvd.size(),
            hvd.local_rank(),
            hvd.local_size(),
            hvd.cross_rank(),
            hvd.cross_size(),
        )

    assert three_rank_cluster.run(query_ranks) == [(r, 3, r, 3, 0, 1) for r in range(3)]


@pytest.mark.parametrize(
    ("function", "expected_names"),
    [
        (
            hvd.allreduce,
            "tensor average name compression op prescale_factor postscale_factor process_set",
        ),
        (
            hvd.allreduce_async_,
            "tensor average name op prescale_factor postscale_factor process_set",
        ),
        (
            hvd.reducescatter,
            "tensor name compression op process_set prescale_factor postscale_factor",
        ),
        (
            hvd.grouped_allreduce_,
            "tensors average name op prescale_factor postscale_factor process_set",
        ),
        (hvd.broadcast_async, "tensor root_rank name process_set"),
        (hvd.alltoall, "tensor splits name process_set"),
    ],
)
def test_parameter_order_matches_horovod(function, expected_names):
    assert " ".join(inspect.signature(function).parameters) == expected_names


def test_allreduce_variants_and_operators(three_rank_cluster):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        x = make_tensor(rank, 4, 2)
        stacked = torch.stack([make_tensor(peer, 4, 2) for peer in range(3)])
        for op, expected in [
            (None, stacked.mean(0)),
            (hvd.Sum, stacked.sum(0)),
            (hvd.Min, stacked.amin(0)),
            (hvd.Max, stacked.amax(0)),
            (hvd.Product, stacked.prod(0)),
        ]:
            assert_close(hvd.allreduce(x, op=op), expected)
            assert_close(hvd.synchronize(hvd.allreduce_async(x, op=op)), expected)
            assert_close(
                hvd.grouped_allreduce([x, x.double()], op=op),
                [expected, expected.double()],
                rtol=1e-5,
                atol=1e-5,
            )
            assert_close(
                hvd.synchronize(hvd.grouped_allreduce_async_([x.clone()], op=op)), [expected]
            )
        assert_close(
            hvd.allreduce(x, False, prescale_factor=2, postscale_factor=0.25), stacked.sum(0) / 2
        )
        assert_close(
            hvd.allreduce(x, compression=hvd.Compression.fp16), stacked.mean(0), rtol=0, atol=0.01
        )
        assert hvd.allreduce_(x) is x
        assert_close(x, stacked.mean(0))
        y = tensor([rank + 1.0])
        assert_close(hvd.synchronize(hvd.grouped_allreduce_async([y])), [tensor([2.0])])
        assert y == rank + 1
        assert hvd.synchronize(hvd.allreduce_async_(y)) is y
        assert hvd.grouped_allreduce_([y], op=hvd.Sum)[0] is y
        assert y == 6
        assert_close(
            hvd.allreduce(tensor([5, -5], dtype=torch.int32) * (rank == 0)), tensor([1, -1]).int()
        )
        row = torch.eye(3, device="cpu")[rank].to_sparse()
        sparse = hvd.sparse_allreduce_async(row, "s", hvd.Average)()
        assert_close(sparse.to_dense(), torch.ones(3, device="cpu") / 3)


def test_allgather_broadcast_alltoall_and_reducescatter(three_rank_cluster):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        assert hvd.allgather(torch.full([rank], rank)).tolist() == [1, 2, 2]
        assert hvd.broadcast(tensor(rank), 2) == hvd.broadcast_(tensor(rank), 2) == 2
        assert hvd.alltoall(torch.arange(3) + 10 * rank).tolist() == [rank, 10 + rank, 20 + rank]
        output, splits = hvd.alltoall(torch.full([3], rank), tensor([0, 1, 2], dtype=torch.int32))
        assert (output.tolist(), splits.tolist()) == (sorted([0, 1, 2] * rank), [rank] * 3)
        assert hvd.reducescatter(torch.arange(4) * rank).tolist() == [[0, 1], [2], [3]][rank]
        assert hvd.broadcast_object({"from": rank}, 1) == {"from": 1}
        assert hvd.allgather_object([rank]) == [[0], [1], [2]]


def test_collectives_are_differentiable(three_rank_cluster):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        def compute_gradient(call):
            x = torch.ones(3, requires_grad=True)
            (call(x) * (rank + 1)).sum().backward()
            return x.grad.tolist()

        assert compute_gradient(lambda x: hvd.allreduce(x, op=hvd.Sum)) == [6] * 3
        assert compute_gradient(hvd.allreduce) == compute_gradient(hvd.allgather) == [2] * 3
        assert compute_gradient(lambda x: hvd.broadcast(x, 1)) == [2 * (rank == 1)] * 3
        assert compute_gradient(hvd.alltoall) == compute_gradient(hvd.reducescatter) == [1, 2, 3]
        assert compute_gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum)) == [3, 6, 9]


@pytest.mark.parametrize("seed", range(3))
def test_named_calls_match_in_any_order_and_across_blocking_calls(three_rank_cluster, seed):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        rng, handles = random.Random(10 * seed + rank), {}
        names = rng.sample(range(40), 40)
        for batch in names[: (split := rng.randrange(40))], names[split:]:
            for name in batch:
                time.sleep(rng.random() / 2000)
                submit = hvd.allreduce_async if name % 4 else hvd.allgather_async
                handles[name] = submit(tensor([name + rank + 0.0]), name=str(name))
            hvd.barrier()
            assert hvd.allreduce(tensor(rank), op=hvd.Max) == 2
        for name in rng.sample(range(40), 40):
            expected = [name + 1] if name % 4 else [name, name + 1, name + 2]
            assert hvd.synchronize(handles[name]).tolist() == expected
            assert hvd.poll(handles[name])


def test_blocking_call_matches_async_calls_and_preserves_input(three_rank_cluster):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        x = torch.full([3], float(rank))
        for name, options, expected in [
            ("broadcast", {"root_rank": 2}, [2] * 3),
            ("allgather", {}, [0] * 3 + [1] * 3 + [2] * 3),
            ("alltoall", {}, [0, 1, 2]),
            ("reducescatter", {"op": hvd.Sum, "prescale_factor": 2}, [6]),
        ]:
            for blocking_ranks in [0], [0, 1, 2]:
                if rank in blocking_ranks:
                    result = getattr(hvd, name)(x, **options)
                else:
                    result = hvd.synchronize(getattr(hvd, f"{name}_async")(x, **options))
                assert (result.tolist(), x.tolist()) == (expected, [rank] * 3)


def test_calls_succeed_after_errors(three_rank_cluster):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        ones = torch.ones(2)
        for call in [
            lambda: hvd.allreduce(torch.ones(1 + rank)),
            lambda: hvd.allreduce(ones, name=str(rank)),
            lambda: hvd.allreduce(ones.double() if rank else ones),
            lambda: hvd.allgather(torch.ones(1, 1 + rank)),
            lambda: hvd.broadcast(ones, rank),
            lambda: hvd.barrier() if rank else hvd.allreduce(ones),
        ]:
            with pytest.raises(hvd.HorovodInternalError, match="the ranks"):
                call()
        invalid_calls = [
            (lambda: hvd.broadcast(ones, 3), "root_rank=3"),
            (lambda: hvd.alltoall(ones), "splits"),
            (lambda: hvd.allgather(tensor(1)), "scalar"),
            (lambda: hvd.allreduce(ones, True, op=hvd.Sum), "supersedes"),
            (lambda: hvd.allreduce(ones, op=hvd.Adasum), "power of two"),
        ]
        for call, fragment in invalid_calls if rank == 1 else []:  # none of them involves the peers
            with pytest.raises(ValueError, match=fragment):
                call()
        if rank == 0:
            handle = hvd.allreduce_async(ones, name="twice")
            assert not hvd.poll(handle)
            with pytest.raises(ValueError, match="already pending"):
                hvd.allreduce_async(ones, name="twice")
        hvd.barrier()
        assert_close(hvd.allreduce(ones, name="twice") if rank else hvd.synchronize(handle), ones)


@pytest.mark.parametrize(
    ("code", "error_name"),
    [
        ("assert hvd.rank() == 0; hvd.allreduce(x)", "PeerError"),
        ("assert hvd.rank() == 0; hvd.synchronize(hvd.allreduce_async(x))", "PeerError"),
        ("hvd.allreduce_async(x, name=str(hvd.rank()))", "HorovodInternalError"),
    ],
)
def test_unmatched_call_fails_cell(three_rank_cluster, code, error_name):
    three_rank_cluster.execute("import torch, nbdist.horovod as hvd; hvd.init(); x = torch.ones(1)")
    assert get_failures(three_rank_cluster.options(timeout=20), code)[0].name == error_name
    three_rank_cluster.execute("total = hvd.allreduce(x, op=hvd.Sum).item()")
    assert three_rank_cluster.pull("total") == [3, 3, 3]


def test_process_set_lifecycle(three_rank_cluster):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        process_set = hvd.add_process_set([2, 0])
        assert (process_set.size(), process_set.process_set_id) == (2, 1)
        assert (process_set.rank(), process_set.included()) == ([0, -1, 1][rank], rank != 1)
        if process_set.included():
            assert hvd.allreduce(tensor(rank + 0.0), process_set=process_set) == 1
            assert hvd.broadcast(tensor(rank), 2, process_set=process_set) == 2
            orthogonal = torch.eye(3)[rank]  # Adasum adds orthogonal tensors
            total = hvd.allreduce(orthogonal, op=hvd.Adasum, process_set=process_set)
            assert total.tolist() == [1, 0, 1]
        else:
            with pytest.raises(ValueError, match="not in"):
                hvd.barrier(process_set)
        assert [hvd.remove_process_set(process_set) for _ in range(2)] == [True, False]


def test_joined_ranks_contribute_zeros(three_rank_cluster):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        weight = nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
        for step in range([1, 3, 0][rank]):
            expected = [2, 1, 1][step]
            assert hvd.allreduce(tensor(3.0)) == expected
            optimizer.zero_grad()
            (3 * weight).backward()
            optimizer.step()
            assert weight.grad == expected
        if rank == 1:
            with pytest.raises(hvd.HorovodInternalError, match="in join"):
                hvd.allgather(torch.ones(1))
            with pytest.raises(hvd.HorovodInternalError, match="in join"):
                hvd.broadcast_parameters({"weight": weight}, 1)
        assert (hvd.join(), weight.item(), hvd.allreduce(tensor(3.0))) == (1, -4, 3)


@pytest.mark.parametrize(("op", "factor"), [(hvd.Average, 1), (hvd.Sum, 3)])
def test_optimizer_matches_single_process(three_rank_cluster, op, factor):
    def train_model(model, optimizer, ranks, scale):
        for step in range(4):
            loss = sum(model(make_tensor(rank + step, 5)).square().sum() for rank in ranks)
            (loss * scale).backward()
            if step % 2:
                getattr(optimizer, "synchronize", int)()
                nn.utils.clip_grad_norm_(model.parameters(), 9)
                with getattr(optimizer, "skip_synchronize", torch.no_grad)():
                    optimizer.step()
                optimizer.zero_grad()

    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        model, oracle = nn.Linear(5, 2), nn.Linear(5, 2)
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        oracle.load_state_dict(model.state_dict())
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(model.parameters(), 0.01),
            model.named_parameters(),
            backward_passes_per_step=2,
            op=op,
        )
        hvd.broadcast_optimizer_state(optimizer, 0)
        train_model(model, optimizer, [rank], 1)
        train_model(oracle, torch.optim.SGD(oracle.parameters(), 0.01), range(3), factor / 3)
        assert_close(model.state_dict(), oracle.state_dict())

        model(torch.ones(5)).sum().backward()
        optimizer.synchronize()
        with pytest.warns(UserWarning, match="without optimizer.skip_synchronize"):
            optimizer.step()
        for named_parameters in [("a", model.weight), ("a", model.bias)], [("a", model.weight)]:
            with pytest.raises(ValueError, match="name"):
                hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), named_parameters)


def test_broadcast_after_wrapping_accepts_any_root(three_rank_cluster):
    @run_on_ranks(three_rank_cluster)
    def check_rank(rank):
        weight = nn.Parameter(tensor(10.0 + rank))
        hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
        hvd.broadcast_parameters([("weight", weight)], root_rank=1)
        assert weight == 11


@pytest.mark.slow
def test_adasum_matches_formula(two_rank_cluster):
    @run_on_ranks(two_rank_cluster)
    def check_rank(rank):
        a, b = make_tensor(0, 6), make_tensor(1, 6)
        expected = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
        assert_close(hvd.allreduce([a, b][rank], op=hvd.Adasum), expected)
        weight = nn.Parameter(torch.ones(6))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Adasum)
        weight.backward([a, b][rank])
        optimizer.step()
        assert_close(weight.detach(), 1 - expected)


@pytest.mark.slow
def test_script_runs_under_mpiexec():
    source = """
        import torch, nbdist.horovod as hvd
        hvd.init()
        handle = hvd.allreduce_async(torch.tensor(hvd.rank() + 1.0), name="x")
        print(f"{hvd.synchronize(handle)} of {hvd.size()}")
    """
    result = run_script(source, 2)
    assert (result.stdout.count("1.5 of 2"), result.stderr, result.returncode) == (2, "", 0)
