"""Jobs on disjoint ranks run at once, and none affects another."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import assert_healthy, get_failures, split_lines_by_rank, wait_until

import nbdist

LEFT, RIGHT = [0, 1], [2, 3]
SUM_LOOP = """group = nbdist.new_group({ranks}); open('{name}.started', 'w').close()
while not nbdist.allreduce(os.path.exists('{name}.released'), group=group):
    assert nbdist.allreduce(10 ** nbdist.rank(), group=group) == sum(10 ** r for r in {ranks})
    time.sleep(0.01)
"""
IMPORTS = "import os, time, nbdist"


@pytest.fixture(scope="module", params=["owned", pytest.param("detached", marks=pytest.mark.slow)])
def four_rank_cluster(request, start_cluster):
    options = {"name": "concurrent", "detached": True} if request.param == "detached" else {}
    cluster = start_cluster(4, **options)
    yield cluster
    cluster.stop()


@pytest.fixture
def cluster(four_rank_cluster):
    four_rank_cluster.execute(IMPORTS)
    yield four_rank_cluster
    four_rank_cluster.interrupt()
    wait_until(lambda: not four_rank_cluster._ranks.reservations.get_owners())


def start_job(cluster, ranks, name, ending="", **options):
    """The job checks sums in its own group until `release_jobs`, and then runs `ending`."""
    code = SUM_LOOP.format(ranks=ranks, name=name) + ending
    cluster.options(ranks=ranks, **options).execute_in_background(code, cell_number=7)
    wait_until(Path(f"{name}.started").exists)


def release_jobs(*names):
    for name in names:
        Path(f"{name}.released").touch()


def get_states(cluster):
    return [status.state for status in cluster.status()]


def test_idle_ranks_are_usable_and_busy_ones_are_refused(cluster, capsys):
    start_job(cluster, LEFT, "left", "print('left')")
    right, array = cluster.options(ranks=RIGHT), np.arange(1_000_000)
    right.push(array=array)
    right.scatter(part=array)
    assert (right.gather("part") == array).all()
    assert right.run(nbdist.rank) == RIGHT
    assert get_states(cluster) == ["busy", "busy", "idle", "idle"]
    assert list(cluster.stacks()) == LEFT
    assert list(cluster.activity())[-2:] == RIGHT
    holder = r"still running on ranks 0-1 \(In\[7\], `group = "
    for call in cluster.restart, lambda: cluster.options(ranks=[1, 2]).push(x=1):
        with pytest.raises(nbdist.ClusterError, match=holder):
            call()
    with pytest.raises(nbdist.ClusterError, match=rf"(?s)max_restarts reserves all.*{holder}"):
        right.options(max_restarts=1).execute("1")
    right.wait()
    right.execute("print('right')")
    release_jobs("left")
    cluster.wait()
    lines = split_lines_by_rank(capsys.readouterr().out)
    assert lines == {0: ["left"], 1: ["left"], 2: ["right"], 3: ["right"]}
    assert list(cluster.activity()) == LEFT + RIGHT


def test_threads_move_large_objects_at_once(cluster):
    def move_arrays(rank):
        view = cluster.options(ranks=[rank])
        for index in range(4):
            view.push(array=np.full(500_000, 10 * rank + index))
            with pytest.raises(TypeError):  # the cleanup of a failed push
                view.push(generator=(value for value in ()))
            assert (cluster.pull("array", rank=rank) == 10 * rank + index).all()
            assert view.run(np.full, 500_000, rank)[0].sum() == 500_000 * rank

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(move_arrays, range(4)))


def test_wait_raises_all_errors_and_interrupt_selects_jobs(cluster):
    for rank, ending in enumerate(["1 / 0", "{}['key']"]):
        start_job(cluster, [rank], f"job{rank}", ending)
    start_job(cluster, RIGHT, "right")
    cluster.options(ranks=[3]).interrupt()
    with pytest.raises(KeyboardInterrupt):
        cluster.options(ranks=[2]).wait()
    assert get_states(cluster) == ["busy", "busy", "idle", "idle"]
    release_jobs("job0", "job1")
    with pytest.raises(nbdist.CellError, match=r"(?s)ZeroDivisionError.*KeyError") as caught:
        cluster.wait()
    assert list(caught.value.failures) == [0, 1]
    cluster.wait()

    start_job(cluster, LEFT, "first")
    start_job(cluster, RIGHT, "second")
    cluster.interrupt()
    with pytest.raises(KeyboardInterrupt):
        cluster.wait()
    assert_healthy(cluster)


def test_each_job_logs_to_its_own_run(cluster):
    with nbdist.start_run("first") as first_run:
        start_job(cluster, [0], "first", "nbdist.log(value=0)")
        start_job(cluster, [1], "unnamed", "nbdist.log(value=1); 1 / 0")
        second_run = nbdist.start_run("second")
        start_job(cluster, [2], "second", "nbdist.log(value=2)")
        cluster.options(ranks=[3], name="named").execute("nbdist.log(value=3)")
        assert first_run.status == "running"
        release_jobs("first", "unnamed", "second")
        with pytest.raises(nbdist.CellError):
            cluster.wait()
    assert (first_run.status, second_run.status) == ("finished", "running")
    nbdist.end_run()
    runs = {rank: run for run in nbdist.runs() for rank in run.latest("value")}
    assert len({run.id for run in runs.values()}) == 4
    assert [runs[rank].name for rank in (0, 2, 3)] == ["first", "second", "named"]
    assert [runs[rank].status for rank in range(4)] == ["finished", "failed", *["finished"] * 2]


@pytest.mark.slow
def test_faults_stay_within_their_job(cluster):
    start_job(cluster, LEFT, "left")
    right = cluster.options(ranks=RIGHT)
    assert get_failures(right, "nbdist.allreduce(1)")[2].name == "PeerError"
    deadlock = "nbdist.barrier(group=[nbdist.new_group([2, 3]) for _ in 'ab'][nbdist.rank() - 2])"
    for view, code, message in [
        (right, deadlock, "deadlocked"),
        (right.options(timeout=0.1), "time.sleep(60)", "timed out"),
        (right, "assert nbdist.rank() == 2", "rank 3 raised AssertionError"),
        (right, "nbdist.rank() == 3 and os._exit(3)", "rank 3 exited"),
    ]:
        with pytest.raises(nbdist.CellError, match=message):
            view.execute(code)
    release_jobs("left")
    cluster.wait()
    cluster.restart()

    cluster.execute(IMPORTS)
    start_job(cluster, LEFT, "restartable", max_restarts=1)
    with pytest.raises(nbdist.ClusterError, match=r"on ranks 0-3 .*max_restarts reserves all"):
        right.execute("1")


@pytest.mark.slow
def test_new_client_follows_every_job_and_stop_ends_all(start_cluster, capsys):
    cluster = start_cluster(3, name="inherited", detached=True)
    try:
        cluster.execute(IMPORTS)
        for rank in range(3):
            start_job(cluster, [rank], f"job{rank}", "print('ended')")
        cluster._ranks.service.detach()
        cluster = nbdist.attach_cluster("inherited")
        assert capsys.readouterr().out.count("Running on rank") == 3
        release_jobs("job1")
        cluster.options(ranks=[1]).wait()
        assert split_lines_by_rank(capsys.readouterr().out) == {1: ["ended"]}
        assert cluster.options(ranks=[1]).run(nbdist.rank) == [1]
        with pytest.raises(nbdist.ClusterError, match=r"(?s)on rank 0 .*on rank 2 "):
            cluster.execute("1")
    finally:
        cluster.stop()
    assert capsys.readouterr().err.count("The background cell was interrupted.") == 2


@pytest.mark.slow
def test_failure_synchronizes_only_its_own_replicas(start_cluster):
    with start_cluster(4) as cluster:
        cluster.execute(f"""{IMPORTS}, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from nbdist.collectives.world import get_world
dist.init_process_group("gloo")
sharded = fully_shard(torch.nn.Linear(4, 4))
torch_group = [dist.new_group(ranks) for ranks in ({LEFT}, {RIGHT})][nbdist.rank() // 2]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=torch_group)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train_step():
    optimizer.zero_grad(); model(torch.ones(2) * nbdist.rank()).sum().backward(); optimizer.step()
""")
        left, right = cluster.options(ranks=LEFT), cluster.options(ranks=RIGHT)
        start_job(cluster, LEFT, "left", "train_step()")
        with pytest.raises(nbdist.ClusterError, match=r"(?s)sharded requires all ranks.*ranks 0-1"):
            cluster.pull("sharded", rank=2)
        get_failures(right, "train_step(); model.module.bias.data += nbdist.rank(); 1 / 0")
        release_jobs("left")
        cluster.wait()
        for view, expected_count in (left, 0), (right, 1):
            view.execute("train_step(); bias = model.module.bias.item()")
            view.execute("count = get_world().host.failed_job_count")
            assert len(set(view.pull("bias"))) == 1
            assert view.pull("count") == [expected_count] * 2
        assert left.pull("bias") != right.pull("bias")


def test_debugger_opens_while_another_job_runs(cluster, monkeypatch, capsys):
    start_job(cluster, LEFT, "left")
    get_failures(cluster.options(ranks=RIGHT), "assert nbdist.rank() == 2")
    commands = iter(["p nbdist.rank() * 11", "quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(commands))
    cluster.debug()
    assert "[3] 33" in capsys.readouterr().out
    release_jobs("left")
    cluster.wait()
