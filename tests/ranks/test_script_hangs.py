"""A script under mpiexec ends with a reason, and leaves no process or MPI warning."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import filter_alive, run_script, wait_until

slow = pytest.mark.slow
CLIQUES = {"MPIR_CVAR_NUM_CLIQUES": "2"}
TIMEOUT_STATUS = 124


@pytest.mark.parametrize(
    ("first_line", "reason"),
    [
        pytest.param("pass", "1 of the 2 ranks on this host exited", marks=slow),
        ("import nbdist", "1 of the 2 ranks on this host exited"),
        pytest.param("import nbdist; from mpi4py import MPI", "rank 1 finished", marks=slow),
        pytest.param("import nbdist; nbdist.rank()", "rank 1 finished", marks=slow),
    ],
)
def test_early_exit_fails_job(first_line, reason):
    source = f"""
        {first_line}
        import os, sys
        if os.environ["PMI_RANK"] == "1":
            sys.exit(0)
        import nbdist
        nbdist.allreduce(1)
    """
    result = run_script(source, 2)
    assert result.returncode not in (0, TIMEOUT_STATUS)
    assert reason in result.stderr


@pytest.mark.parametrize(
    ("statement", "variables"),
    [
        ("call()", {}),
        pytest.param("call()", CLIQUES, marks=slow),
        pytest.param("thread.start()", {}, marks=slow),
        pytest.param("thread.start(); thread.join()", {}, marks=slow),
    ],
)
def test_send_against_barrier_fails_job(statement, variables):
    source = f"""
        import threading, nbdist
        call = nbdist.barrier if nbdist.rank() else lambda: nbdist.send(1, to=1)
        thread = threading.Thread(target=call)
        {statement}
    """
    result = run_script(source, 2, **variables)
    assert result.returncode not in (0, TIMEOUT_STATUS)
    assert result.stderr.count("the script is deadlocked") == 1
    assert "rank 0   waiting for rank 1" in result.stderr
    assert "rank 1   waiting for rank 0" in result.stderr


@slow
@pytest.mark.parametrize("last_line", ["", "from mpi4py import MPI; MPI.Finalize()"])
@pytest.mark.parametrize("variables", [{}, CLIQUES])
def test_slow_rank_is_not_deadlock_and_exit_is_silent(last_line, variables):
    source = f"""
        import time, nbdist
        time.sleep(1.5 * nbdist.rank())
        assert nbdist.allreduce(1) == 2
        {last_line}
    """
    result = run_script(source, 2, **variables)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@slow
def test_call_between_hosts_after_mpi_finalize_raises():
    source = """
        import numpy as np, nbdist
        from mpi4py import MPI
        groups = {length: nbdist.new_group([0, 1]) for length in (1, 100_000)}
        MPI.Finalize()
        for length, group in groups.items():
            try:
                nbdist.allreduce(np.ones(length), group=group)
            except nbdist.NbdistError as error:
                print(error)
    """
    result = run_script(source, 2, **CLIQUES)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("make it before MPI.Finalize()") == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs PR_SET_PDEATHSIG")
@pytest.mark.parametrize("launcher", ["mpiexec.gforker", pytest.param("mpiexec", marks=slow)])
@pytest.mark.parametrize("call", ["pass", pytest.param("nbdist.barrier()", marks=slow)])
def test_killed_launcher_leaves_no_rank(launcher, call):
    source = f"import nbdist, time; {call}; print(flush=True); time.sleep(60)"
    command = [Path(sys.prefix, "bin", launcher), "-n", "2", sys.executable, "-c", source]
    environment = {"PATH": os.environ["PATH"], "UCX_TLS": "self,sm"}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment
    ) as job:
        assert job.stdout.read(2) == b"\n\n"
        processes = psutil.Process(job.pid).children(recursive=True)
        job.kill()
        wait_until(lambda: not filter_alive(processes))
