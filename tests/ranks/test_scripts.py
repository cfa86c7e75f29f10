"""nbdist in scripts, under plain Python and under mpiexec."""

import pytest
from support import read_comet_archive, run_script


def test_import_loads_no_slow_library():
    result = run_script("""
        import sys, nbdist
        print(nbdist.allreduce(3), nbdist.rank(), nbdist.size())
        print({"torch", "mpi4py.MPI", "matplotlib", "comet_ml"} & set(sys.modules))
    """)
    assert result.stdout == "3 0 1\nset()\n", result.stderr


@pytest.mark.parametrize(
    "last_statement", [pytest.param("nbdist.end_run()", marks=pytest.mark.slow), ""]
)
def test_metrics_reach_comet_under_mpiexec(tmp_path, last_statement):
    source = f"""
        import nbdist
        run = nbdist.start_run(comet=True)
        nbdist.log(total=nbdist.allreduce(nbdist.rank() + 1))
        if nbdist.rank() == 0:
            print(run.logger_keys[1]["comet"])
        {last_statement}
    """
    result = run_script(source, ranks=2)
    assert result.returncode == 0, result.stderr
    metrics, _ = read_comet_archive(tmp_path, result.stdout.split()[0])
    assert metrics == {"total/rank0": [(0, 3)], "total/rank1": [(0, 3)]}


def test_exception_releases_peers_and_fails_job():
    result = run_script("import nbdist\nassert nbdist.rank() == 0, 'boom'\nnbdist.barrier()", 2)
    assert result.returncode != 0
    assert "boom" in result.stderr
    assert "rank 1 raised an exception" in result.stderr


START_BLOCKED_THREAD = (
    "import threading; group = nbdist.new_group([0, 1]); "
    "nbdist.rank() and threading.Thread(target=lambda: nbdist.barrier(group=group)).start()"
)


@pytest.mark.parametrize(
    "setup_code",
    [
        pytest.param("nbdist.barrier()", marks=pytest.mark.slow),
        "pass",
        pytest.param("from mpi4py import MPI", marks=pytest.mark.slow),
        pytest.param(START_BLOCKED_THREAD, marks=pytest.mark.slow),
    ],
)
def test_exception_ends_job_in_any_peer_state(setup_code):
    source = f"""
        import os, time, nbdist
        {setup_code}
        assert os.environ["PMI_RANK"] == "0", "boom"
        nbdist.rank()
        time.sleep(100)
    """
    result = run_script(source, 2)
    assert result.returncode not in (0, 124)
    assert "boom" in result.stderr


def test_unawaited_async_failure_fails_job():
    result = run_script("import nbdist; nbdist.allreduce_async(1.0 if nbdist.rank() else 1)", 2)
    assert (result.returncode, "MismatchError" in result.stderr) == (1, True)


def test_non_mpi_launcher_is_rejected():
    result = run_script("import nbdist; nbdist.allreduce(1)", WORLD_SIZE="2", RANK="0")
    assert "the launcher started 2 processes (WORLD_SIZE=2), but MPI sees 1" in result.stderr


@pytest.mark.slow
def test_metrics_reach_comet_when_rank_exits_early(tmp_path):
    source = """
        import sys, nbdist
        run = nbdist.start_run(comet=True)
        nbdist.log(x=1)
        if nbdist.rank():
            print(run.logger_keys[1]["comet"], flush=True)
            sys.exit("bad config")
        nbdist.allreduce(1)
    """
    result = run_script(source, ranks=2)
    assert "PeerError" in result.stderr
    assert set(read_comet_archive(tmp_path, result.stdout.split()[0])[0]) == {"x/rank0", "x/rank1"}


@pytest.mark.parametrize("rank_count", [pytest.param(None, marks=pytest.mark.slow), 3])
def test_every_collective_works_in_script(rank_count):
    source = """
        import numpy as np, nbdist as nb
        r, n = nb.rank(), nb.size()
        assert (nb.local_rank(), nb.local_size()) == (r, n)
        all_ranks, total = list(range(n)), sum(range(n))
        nb.seed(0)
        with nb.rank_zero_first():
            pass
        group = nb.new_group(all_ranks)
        assert nb.allreduce_async(r, group=group).wait() == total
        assert nb.allgather(r).tolist() == nb.alltoall(np.full(n, r)).tolist() == all_ranks
        assert nb.allgather_object(r) == all_ranks
        assert nb.broadcast(r, n - 1) == nb.broadcast_object(r, n - 1) == nb.join() == n - 1
        assert nb.reduce_scatter(nb.buffer(n, "i4") + r).tolist() == [total]
        if r > 0:
            nb.send(r, 0)
        else:
            assert [nb.recv(peer) for peer in all_ranks[1:]] == all_ranks[1:]
        nb.barrier(timeout=30, name="end")
        nb.allreduce_async(1)
        print("done")
    """
    result = run_script(source, rank_count)
    assert (result.stdout.count("done"), result.stderr, result.returncode) == (
        rank_count or 1,
        "",
        0,
    )


@pytest.mark.slow
def test_mismatch_is_detected_under_pythonoptimize():
    source = "import nbdist; nbdist.allreduce([1] * (nbdist.rank() + 1))"
    assert "MismatchError" in run_script(source, 2, PYTHONOPTIMIZE="2").stderr
