"""A leak or a stall shows in a run's system series, wherever the run is logged."""

import pytest
from support import run_script, run_under_torchrun

import nbdist
from nbdist.tracking.store import get_run_path, list_run_ids, load_run

LEAK_BYTES = 100 << 20
PREAMBLE = """
import time
import nbdist

def wait_for_samples(ranks, condition):
    "Until the stored system series of each of `ranks` satisfy `condition`."
    from nbdist.tracking.store import get_run_path, list_run_ids, load_run
    deadline = time.monotonic() + 30
    while True:
        for run in [load_run(get_run_path(run_id)) for run_id in list_run_ids()[-1:]]:
            points = run.system_points
            if all(("memory", rank) in points for rank in ranks) and all(
                condition(points["memory", rank][2::3]) for rank in ranks
            ):
                return
        assert time.monotonic() < deadline
        time.sleep(0.1)
"""
# Rank 0 alone logs, once. Then its worker leaks, while rank 1 waits for it.
STALL_CELL = f"""{PREAMBLE}
import multiprocessing

def leak_memory():
    data = b"x" * {LEAK_BYTES}
    time.sleep(60)

if nbdist.rank() == 0:
    nbdist.log(loss=1)
    wait_for_samples([0, 1], len)
    worker = multiprocessing.get_context("fork").Process(target=leak_memory)
    worker.start()
    try:
        wait_for_samples([0], lambda memory: memory[-1] - memory[0] > {0.9 * LEAK_BYTES})
    finally:
        worker.kill()
        worker.join()
nbdist.barrier()
"""
SCRIPT = f"""{PREAMBLE}
run = nbdist.start_run()
nbdist.log(loss=1)
wait_for_samples(range(run.world_size), len)
data = b"x" * {LEAK_BYTES}
wait_for_samples(range(run.world_size), lambda memory: memory[-1] - memory[0] > {0.9 * LEAK_BYTES})
assert len(run.to_pandas(system=True))
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("options", [{}, {"name": "samples", "detached": True}], ids=str)
def test_stalled_rank_and_leaking_worker_are_sampled(start_cluster, options):
    with start_cluster(2, **options) as cluster:
        cluster.execute("import time; time.sleep(2.5)")  # long enough for a sample
        assert list_run_ids() == []
        cluster.execute(STALL_CELL)
        run = nbdist.last_run()
        frame = run.to_pandas(system=True)
    assert run.metrics == ["loss"]
    assert frame.equals(load_run(get_run_path(run.id)).to_pandas(system=True))
    values = frame.groupby(["name", "rank"])["value"]
    assert set(frame["name"]) == {"cpu", "memory", "waiting"}
    assert values.min()["waiting", 0] == 0
    assert values.max()["waiting", 1] > 50
    growth = (values.max() - values.first())["memory"]
    assert growth[1] < 0.5 * LEAK_BYTES < growth[0] < 1.3 * LEAK_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["python", "mpiexec", "torchrun"])
def test_script_is_sampled_after_its_last_point(launcher):
    if launcher == "torchrun":
        result = run_under_torchrun(SCRIPT)
    elif launcher == "mpiexec":
        result = run_script(STALL_CELL, ranks=2)
    else:
        result = run_script(SCRIPT)
    assert result.returncode == 0, result.stderr
    [run] = map(load_run, map(get_run_path, list_run_ids()))
    names = ["cpu", "memory"] + ["waiting"] * (launcher == "mpiexec")
    ranks = [0] if launcher == "python" else [0, 1]
    assert set(run.system_points) == {(name, rank) for name in names for rank in ranks}
    assert (run.status, run.metrics) == ("finished", ["loss"])


@pytest.mark.slow
def test_kernel_cell_is_sampled(private_kernel):
    private_kernel.run_checked(f"{PREAMBLE}\nnbdist.log(loss=1)\nwait_for_samples([0], len)")
    names = "sorted(set(nbdist.last_run().to_pandas(system=True).name))"
    assert private_kernel.evaluate_expression(names) == "['cpu', 'memory']"
