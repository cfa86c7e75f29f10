"""A user's own Gloo group on a cluster's ranks: release of peers, reconnection and restart."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import get_failures, wait_until

import nbdist

SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch.distributed import init_process_group
init_process_group("gloo")
dist.all_reduce(total := torch.tensor([int(os.environ["RANK"]) + 1.0]))
if "fail" in sys.argv and dist.get_rank() == 1:
    raise ValueError("bad batch")
dist.barrier()
if "destroy" in sys.argv:
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def torch_cluster(start_cluster):
    with start_cluster(3) as cluster:
        cluster.execute("import time, torch, torch.distributed as dist; rank = nbdist.rank()")
        yield cluster


@pytest.fixture
def cluster(torch_cluster):
    torch_cluster.execute("dist.init_process_group('gloo')")
    return torch_cluster


def get_failure_names(cluster, code):
    return {rank: failure.name for rank, failure in get_failures(cluster, code).items()}


def assert_sum_is_correct(cluster):
    cluster.execute("dist.all_reduce(total := torch.tensor([rank + 1.0])); total = total.item()")
    assert cluster.pull("total") == [6, 6, 6]


def test_exception_releases_peers_and_group_is_still_gloo(cluster):
    for _ in range(2):
        failures = get_failures(cluster, "1 / (rank - 1)\ndist.all_reduce(torch.tensor([100.0]))")
        assert [f.name for f in failures.values()] == [
            "PeerError",
            "ZeroDivisionError",
            "PeerError",
        ]
        assert "at line 2 cannot complete" in failures[0].message
        assert_sum_is_correct(cluster)
    cluster.execute("assert dist.get_backend() == dist.group.WORLD.name() == 'gloo'")


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(torch.ones(1))",
        "work = dist.all_reduce(torch.ones(1), async_op=True)",
        "dist.send(torch.ones(1), 1)",
        "dist.recv(torch.ones(1), 1)",
        "dist.recv(torch.ones(1))",
        "dist.new_group([0, 1])",
        "dist.init_process_group('gloo')",
    ],
)
def test_finished_peers_release_waiting_rank(cluster, call):
    failures = get_failures(cluster, f"if rank == 0: {call}")
    assert (list(failures), failures[0].name) == ([0], "PeerError")
    assert "finished without making this call" in failures[0].message
    assert_sum_is_correct(cluster)
    cluster.execute("dist.all_reduce(x := torch.ones(1), group=dist.new_group()); assert x == 3")


def test_finished_rank_does_not_abort_transfer_between_others(cluster):
    cluster.execute("""
        from nbdist.collectives.world import get_world
        dist.barrier()
        x = torch.tensor([float(rank)])
        if rank == 0:
            assert dist.recv(x) == 1
        elif rank == 1:
            while get_world().host.get_rank_state(2).name == "RUNNING":
                time.sleep(0.01)
            time.sleep(0.3)  # several polls of rank 0's monitor
            dist.send(x, 0)
    """)
    assert cluster.pull("x") == [1, 1, 2]


def test_device_mesh_with_default_backend_is_reconnected(cluster):
    cluster.execute("""
        dist.destroy_process_group()
        group = dist.init_device_mesh("cpu", (3,)).get_group()
    """)
    assert get_failure_names(cluster, "1 / rank; dist.barrier(group)")[1] == "PeerError"
    assert_sum_is_correct(cluster)


def test_subgroup_is_reconnected(cluster):
    cluster.execute("pair = dist.new_group([1, 2])")
    code = "if rank: 1 / (rank - 1); dist.all_reduce(torch.tensor([100.0]), group=pair)"
    assert get_failure_names(cluster, code) == {1: "ZeroDivisionError", 2: "PeerError"}
    cluster.execute("x = torch.tensor([float(rank)])\nif rank: dist.all_reduce(x, group=pair)")
    assert cluster.pull("x") == [0, 3, 3]


def test_timeout_releases_ranks_that_all_block_in_gloo(cluster):
    with pytest.raises(nbdist.CellError, match="timed out") as raised:
        cluster.options(timeout=0.5).execute("dist.recv(torch.ones(1), (rank + 1) % 3)")
    assert list(raised.value.failures) == [0, 1, 2]
    assert_sum_is_correct(cluster)


@pytest.mark.parametrize(
    "code",
    [
        "(dist.recv if rank else dist.send)(torch.ones(1), (rank + 1) % 3)",
        "dist.barrier() if rank else nbdist.barrier()",
    ],
)
def test_deadlock_in_gloo_is_detected(cluster, code):
    with pytest.raises(nbdist.CellError, match=r"(?s)is deadlocked.*waiting for rank"):
        cluster.options(timeout=30).execute(code)
    assert_sum_is_correct(cluster)


def test_wait_for_busy_rank_is_no_deadlock(cluster):
    cluster.execute("__import__('time').sleep(0 if rank else 1.5); dist.barrier()")


def test_stop_ends_all_ranks_at_same_collective(cluster, tmp_path):
    ready_path = tmp_path / "ready"
    with ThreadPoolExecutor() as executor:
        executor.submit(lambda: (wait_until(ready_path.exists), cluster.interrupt()))
        with pytest.raises(nbdist.CellError) as caught:
            cluster.execute(f"""
                for step in range(10**9):
                    dist.all_reduce(torch.ones(1))
                    if step == 3: open({str(ready_path)!r}, "w").close()
            """)
    assert {failure.name for failure in caught.value.failures.values()} == {"KeyboardInterrupt"}
    assert "may differ" not in str(caught.value)
    assert len(set(cluster.pull("step"))) == 1
    assert_sum_is_correct(cluster)


def test_destroy_on_some_ranks_of_failed_cell_applies_to_all(cluster):
    get_failures(cluster, "1 / rank; dist.destroy_process_group()")
    cluster.execute("if not dist.is_initialized(): dist.init_process_group('gloo')")
    assert_sum_is_correct(cluster)


def test_script_runs_repeatedly(cluster, tmp_path):
    (path := tmp_path / "train.py").write_text(SCRIPT)
    assert get_failure_names(cluster, f"%run {path} fail")[0] == "PeerError"
    for arguments in "", "destroy", "destroy":
        cluster.execute(f"total = None\n%run {path} {arguments}\nassert total == 6")


@pytest.mark.one_host
def test_tcp_init_method_listens_only_on_loopback(cluster):
    cluster.execute("""
        import os, socket
        address = f"tcp://{socket.gethostname()}:{os.environ['MASTER_PORT']}"
        dist.init_process_group("gloo", address, rank=rank, world_size=3)
        pid = os.getpid()
    """)
    connections = [c for pid in cluster.pull("pid") for c in psutil.Process(pid).net_connections()]
    assert {c.laddr.ip for c in connections if c.status == "LISTEN"} == {"127.0.0.1"}
    assert_sum_is_correct(cluster)


@pytest.mark.slow
def test_ddp_model_trains_on_after_failure(cluster):
    cluster.execute("""
        import copy
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        reference, inputs = copy.deepcopy(model.module), torch.arange(6.0).view(3, 2)
        def train(module, batch, failing_step=None):
            optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
            for step in range(4):
                optimizer.zero_grad()
                loss = module(batch).square().mean()
                assert (step, rank) != (failing_step, 1)
                loss.backward()
                optimizer.step()
    """)
    assert get_failure_names(cluster, "train(model, inputs[rank], 2)")[0] == "PeerError"
    cluster.execute("""
        reference.load_state_dict(model.module.state_dict())
        train(model, inputs[rank])
        train(reference, inputs)
        torch.testing.assert_close(model.module.weight, reference.weight)
    """)


@pytest.mark.slow
def test_death_releases_peer(start_cluster):
    with start_cluster(2) as cluster:
        cluster.execute("import os, torch.distributed as dist; dist.init_process_group('gloo')")
        code = "dist.barrier()\nif nbdist.rank() == 0: os._exit(1)\ndist.barrier()"
        assert "rank 0 died" in get_failures(cluster, code)[1].message
