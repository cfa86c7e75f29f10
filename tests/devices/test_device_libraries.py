"""A device's collective library, which waits for a missing peer until it is aborted."""

import os
import textwrap
import threading
import time
from unittest import mock

import pytest
from support import get_failures

import nbdist
from nbdist.collectives.transports.device import process_group


@pytest.fixture(scope="module")
def shared_cluster(start_device_cluster):
    with start_device_cluster(2) as cluster:
        cluster.execute("os.environ['NBDIST_GPU_TRANSPORT'] = 'nccl'; nbdist.torch.device()")
        yield cluster.options(timeout=40)


@pytest.fixture
def cluster(shared_cluster):
    """With the group `group`, which has made no call on the device yet."""
    shared_cluster.execute("group = nbdist.new_group([0, 1]); x = torch.ones(1, device=device)")
    shared_cluster.execute("group._device_transport = None")
    return shared_cluster


def list_failure_names(cluster, code):
    return [failure.name for failure in get_failures(cluster, code).values()]


def assert_sum_is_correct(cluster):
    cluster.execute("total = nbdist.allreduce(x + r, group=group).item()")
    assert cluster.pull("total") == [3, 3]


def replace_next_creation(fault):
    """On rank 1, so that rank 0 blocks in the library."""

    def run_fault(*_):
        patch.stop()
        time.sleep(0.3)
        fault()

    if nbdist.rank() == 1:
        (patch := mock.patch.object(process_group, "create_private_group", run_fault)).start()


def test_failed_creation_releases_peer(cluster):
    cluster.run(replace_next_creation, lambda: 1 / 0)
    names = list_failure_names(cluster, "nbdist.allreduce(x, group=group)")
    assert names == ["PeerError", "ZeroDivisionError"]
    assert_sum_is_correct(cluster)


def test_blocked_creation_is_interruptible(cluster):
    cluster.run(replace_next_creation, lambda: threading.Event().wait())
    with pytest.raises(nbdist.NbdistError, match="timed out"):
        cluster.options(timeout=2).execute("nbdist.allreduce(x, group=group)")
    assert_sum_is_correct(cluster)


def test_failure_before_transfer_aborts_on_no_rank(cluster):
    assert_sum_is_correct(cluster)
    cluster.execute("""
        from unittest import mock
        from nbdist.collectives.transports.device import plans
        backend = group._device_transport._backend
        plan_fused = mock.Mock(side_effect=torch.OutOfMemoryError) if r else plans.plan_fused
    """)
    code = (
        "with mock.patch.object(plans, 'plan_fused', plan_fused): nbdist.allreduce(x, group=group)"
    )
    assert list_failure_names(cluster, code) == ["PeerError", "OutOfMemoryError"]
    assert_sum_is_correct(cluster)
    cluster.execute("assert group._device_transport._backend is backend")


@pytest.mark.slow
def test_death_during_creation_releases_peer(start_device_cluster):
    with start_device_cluster(2) as cluster:
        cluster.execute("os.environ['NBDIST_GPU_TRANSPORT'] = 'nccl'")
        cluster.run(replace_next_creation, lambda: os._exit(9))
        failures = get_failures(cluster, "nbdist.allreduce(torch.ones(1, device=device))")
        assert (failures[0].name, "rank 1 died" in failures[0].message) == ("PeerError", True)


def test_failure_before_first_call_releases_peer(cluster):
    """The library connects in that call."""
    cluster.execute("from unittest import mock")
    code = """
        with mock.patch("torch.zeros", mock.Mock(side_effect=MemoryError) if r else torch.zeros):
            nbdist.allreduce(x, group=group)
    """
    assert list_failure_names(cluster, textwrap.dedent(code)) == ["PeerError", "MemoryError"]
    assert_sum_is_correct(cluster)


def test_unknown_transport_name_is_rejected(cluster):
    code = "os.environ['NBDIST_GPU_TRANSPORT'] = 'mpi'; nbdist.allreduce(x, group=group)"
    assert "must be one of nccl, gloo" in get_failures(cluster, code)[0].message
    cluster.execute("os.environ['NBDIST_GPU_TRANSPORT'] = ' NCCL '")
    assert_sum_is_correct(cluster)


def test_failed_creation_of_stock_group_releases_peer(cluster):
    cluster.execute("""
        from unittest import mock
        from nbdist.engine.torch_groups import creation
        start_call = mock.Mock(side_effect=MemoryError) if r else creation.start_call

        def create_group():
            with mock.patch.object(creation, "start_call", start_call):
                library = dist.get_default_backend_for_device(device)
                dist.init_process_group(library, device_id=x.device)
    """)
    assert list_failure_names(cluster, "create_group()") == ["PeerError", "MemoryError"]


@pytest.fixture
def stock_cluster(cluster):
    """The default group is the user's own, on the device's library."""
    cluster.execute("""
        from datetime import timedelta
        library = dist.get_default_backend_for_device(device)
        dist.init_process_group(library, timeout=timedelta(seconds=1))
    """)
    yield cluster
    cluster.execute("dist.destroy_process_group()")


def test_watchdog_of_stock_group_does_not_end_waiting_rank(stock_cluster):
    stock_cluster.execute("dist.all_reduce(x); time.sleep(3 * r); dist.all_reduce(x); x = x.item()")
    assert stock_cluster.pull("x") == [4, 4]


def test_first_call_of_stock_group_may_lack_inputs_on_some_ranks(stock_cluster):
    stock_cluster.execute("dist.scatter(x, None if r else [x + 1, x + 2])")
    assert stock_cluster.pull("x") == [2, 3]


@pytest.mark.slow
def test_exception_releases_peers_in_split_of_stock_group(start_device_cluster):
    with start_device_cluster(4) as cluster:
        cluster.execute("""
            x = torch.ones(1, device=nbdist.torch.device())
            dist.init_process_group(dist.get_default_backend_for_device(device), device_id=x.device)
            if device == "sim":  # as NCCL does
                type(dist.group.WORLD._get_backend(x.device)).supports_splitting = True
            pair = dist.init_device_mesh(device, (2, 2)).get_group(1)
            dist.new_group([0, 3])
        """)
        failures = get_failures(cluster, "1 / r; dist.all_reduce(x.clone(), group=pair)")
        assert {rank: f.name for rank, f in failures.items()} == {
            0: "ZeroDivisionError",
            1: "PeerError",
        }
        cluster.execute("dist.all_reduce(x := x * r, group=pair)")
        assert cluster.pull("x") == [1, 1, 5, 5]


@pytest.mark.parametrize(
    ("earlier_call", "call"),
    [
        ("pass", "dist.barrier()"),
        ("pass", "dist.all_reduce(x.clone())"),
        ("dist.all_reduce(x.clone())", "dist.all_reduce(x.clone())"),
    ],
)
def test_exception_releases_peer_of_stock_group(stock_cluster, earlier_call, call):
    code = f"{earlier_call}; time.sleep(0.3 * r); 1 / (r - 1); {call}"
    assert list_failure_names(stock_cluster, code) == ["PeerError", "ZeroDivisionError"]
    stock_cluster.execute("dist.all_reduce(x)")
    assert stock_cluster.pull("x") == [2, 2]


def test_rank_that_had_finished_aborts_stock_group_too(stock_cluster):
    stock_cluster.execute("""
        from nbdist.engine.torch_groups import guard
        [own] = [g for g in guard._guards if g._get_process_group() is dist.group.WORLD]
    """)
    get_failures(stock_cluster, "dist.all_reduce(x); x.item(); time.sleep(0.3 * r); 1 / (r - 1)")
    stock_cluster.execute("[abort] = own._aborts; abort.result(timeout=20)")


def test_aborted_call_of_stock_group_causes_no_update(stock_cluster):
    stock_cluster.execute("""
        dist.all_reduce(x)
        weight = torch.nn.Parameter(torch.zeros_like(x))
        weight.grad, optimizer = x, torch.optim.SGD([weight], 1)
    """)
    code = "time.sleep(0.3 * r); 1 / (r - 1); dist.all_reduce(x, async_op=True); optimizer.step()"
    assert list_failure_names(stock_cluster, code) == ["PeerError", "ZeroDivisionError"]
    assert stock_cluster.pull("weight") == [0, 0]
