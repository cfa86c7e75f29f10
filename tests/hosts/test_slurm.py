"""Clusters on the testbed's Slurm nodes."""

import os
import socket
import subprocess
import sys

import pytest
from support import Kernel, assert_healthy, get_failures, wait_until
from testbed import assert_no_leaks, find_remote_processes, inject_host_fault

import nbdist

pytestmark = pytest.mark.hosts


def list_jobs(columns="%T %N", states="pending,running"):
    command = ["squeue", "-h", "--states", states, "-o", columns]
    return subprocess.check_output(command, text=True).splitlines()


@pytest.fixture(autouse=True)
def _check_nodes_are_freed():
    # An earlier test's job holds its nodes while it is completing.
    wait_until(lambda: not list_jobs(states="completing"), 90)
    with assert_no_leaks(30):
        yield
    wait_until(lambda: not list_jobs())


def test_restart_reuses_job_and_stop_cancels_it():
    with nbdist.Cluster(4, launcher="slurm", partition="far", nodes=2, time="0:05:00") as cluster:
        assert cluster.run(socket.gethostname) == list("bbcc")
        assert list_jobs("%P %l") == ["far 5:00"]
        job_ids = list_jobs("%i")
        cluster.push(x=1)
        cluster.restart(keep=["x"])
        assert (cluster.pull("x"), list_jobs("%i")) == ([1] * 4, job_ids)
    assert not list_jobs()


def test_restart_with_more_ranks_does_not_wait_for_previous_job():
    with nbdist.Cluster(2, launcher="slurm", nodes=2, partition="far") as cluster:
        cluster.push(x=1)
        cluster.restart(4, keep=["x"])
        assert cluster.pull("x") == [1] * 4
        cluster.restart(8)  # which takes all of the partition's CPUs
        assert_healthy(cluster)


@pytest.mark.parametrize(
    ("options", "expected_hosts"),
    [
        ({"slurm_args": "-N2 --ntasks-per-node 2"}, "aabb"),
        ({"slurm_args": "--nodelist=b,c"}, "bc"),
        ({"nodes": 2, "slurm_args": "--ntasks 3"}, "aab"),
    ],
)
def test_slurm_args_determine_rank_placement(options, expected_hosts):
    with nbdist.Cluster(launcher="slurm", **options) as cluster:
        assert cluster.run(socket.gethostname) == list(expected_hosts)


def test_restart_excludes_lost_node_before_slurm_detects_it():
    with nbdist.Cluster(launcher="slurm", nodes=2) as cluster:
        cluster.push(x=1)
        with inject_host_fault("disconnect", "b"):
            get_failures(cluster, "nbdist.barrier()")
            cluster.restart(keep=["x"])
            assert (cluster.run(socket.gethostname), cluster.pull("x")) == (["a", "c"], [1, 1])


@pytest.mark.parametrize(
    "step", ["", "srun -N1 -n1 --overlap --preserve-env", "srun -N1 -n1 --mpi=pmi2"]
)
def test_current_job_tasks_become_ranks(step):
    """As in a batch job, or under srun."""
    program = (
        "import nbdist, os, socket\nwith nbdist.Cluster(launcher='slurm') as cluster:\n"
        "    print(*cluster.run(socket.gethostname), flush=True); os.system('squeue -ho %T')"
    )
    command = ["salloc", "-Q", "-N2", "--ntasks-per-node=2", *step.split(), sys.executable]
    output = subprocess.check_output([*command, "-c", program], text=True)
    assert output.split() == [*"aabb", "RUNNING"]


def test_ranks_do_not_inherit_kernel_gpus_or_task_variables():
    program = (
        "import nbdist, os\nwith nbdist.Cluster(launcher='slurm') as cluster:\n"
        "    print(*cluster.run(os.getenv, 'SLURMD_NODENAME'))\n"
        "    print(*cluster.run(os.getenv, 'SLURM_NODEID'))\n"
        "    os.environ['CUDA_VISIBLE_DEVICES'] = '5'\n"
        "    print(*cluster.run(os.getenv, 'CUDA_VISIBLE_DEVICES'))"
    )
    step = ["srun", "-N1", "-n1", "env", "CUDA_VISIBLE_DEVICES=7", sys.executable, "-c", program]
    output = subprocess.check_output(["salloc", "-Q", "-N2", *step], text=True)
    assert output.split() == [*"ab01", "None", "None"]


def get_visible_gpus(cluster):
    return cluster.run(os.getenv, "CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("arguments", "expected_gpus"),
    [
        ("-N2 --ntasks-per-node 2 --gpus-per-task 1", ["0,1"] * 4),
        ("-N1 --gpus fake:4 --gpus-per-task fake:2", ["0,1,2,3"] * 2),
        ("-N2 --gpus 8", ["0,1,2,3"] * 2),
        ("-N2 --ntasks-per-gpu 2", ["0"] * 4),
        ("-N1 --gres gpu:2 --ntasks-per-gpu 1", ["0,1"] * 2),
        ("-N1 -n2 --gpus-per-node 2 --gpu-bind single:1", ["0,1"] * 2),
    ],
)
def test_ranks_see_all_gpus_of_job_on_their_node(arguments, expected_gpus):
    with nbdist.Cluster(launcher="slurm", slurm_args=arguments) as cluster:
        assert get_visible_gpus(cluster) == expected_gpus


def test_restart_shares_gpus_with_previous_ranks():
    with nbdist.Cluster(2, launcher="slurm", nodes=1, slurm_args="--gpus-per-task 1") as cluster:
        cluster.push(x=1)
        cluster.restart(keep=["x"])
        assert (get_visible_gpus(cluster), cluster.pull("x")) == (["0,1"] * 2, [1, 1])


def test_nodes_with_unequal_gpu_counts():
    expected_gpus = ["0,1,2,3"] * 4 + ["0"]
    with nbdist.Cluster(5, launcher="slurm", slurm_args="--gpus-per-task 1") as cluster:
        assert get_visible_gpus(cluster) == expected_gpus
        cluster.push(x=1)
        with pytest.raises(nbdist.ClusterError, match="unequal numbers of GPUs"):
            cluster.restart(keep=["x"])
        assert cluster.pull("x") == [1] * 5
        cluster.restart()
        assert get_visible_gpus(cluster) == expected_gpus


@pytest.mark.parametrize("step", ["", "srun -N1 -n1"])
def test_ranks_get_per_task_gpus_of_current_job(step):
    program = (
        "import nbdist, os\nwith nbdist.Cluster(launcher='slurm') as cluster:\n"
        "    print(*cluster.run(os.getenv, 'CUDA_VISIBLE_DEVICES'))"
    )
    command = ["salloc", "-Q", "-N2", "--ntasks-per-node=2", "--gpus-per-task=1", *step.split()]
    output = subprocess.check_output([*command, sys.executable, "-c", program], text=True)
    assert output.split() == ["0,1"] * 4


def test_unequal_gpu_counts_are_refused_in_step_that_has_gpus():
    program = "import nbdist; nbdist.Cluster(launcher='slurm')"
    step = ["srun", "-N1", "-n1", sys.executable, "-c", program]
    command = ["salloc", "-Q", "-n5", "--gpus-per-task=1", *step]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "unequal numbers of GPUs, {'a': 4, 'b': 1}" in result.stderr


def run_under_srun(program, *options):
    command = ["srun", "-Q", *options, sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_srun_script_is_one_world_with_local_ranks():
    program = (
        "import nbdist, os, nbdist.torch\n"
        "variables = [os.environ[name] for name in ('LOCAL_RANK', 'LOCAL_WORLD_SIZE')]\n"
        "rows = nbdist.allgather_object(''.join(variables) + str(nbdist.local_rank()))\n"
        "if nbdist.rank() == 0: print(*rows)"
    )
    result = run_under_srun(program, "--mpi=pmi2", "-N2", "-n3", "--distribution=cyclic")
    assert result.stdout.split() == ["020", "010", "121"], result.stderr


@pytest.mark.parametrize("assignment", ["", "PMIX_RANK=$SLURM_PROCID"])
def test_srun_plugin_that_mpi_lacks_is_refused_with_remedy(assignment):
    """The assignment imitates --mpi=pmix, whose library the testbed's Slurm cannot load."""
    wrapper = "sh", "-c", f'{assignment} exec "$0" "$@"'
    program = "import nbdist.torch; print(nbdist.size())"
    result = run_under_srun(program, "--mpi=none", "-n2", *wrapper)
    assert (bool(result.returncode), result.stdout) == (True, "")
    assert "srun --mpi=pmi2" in result.stderr


def test_srun_task_that_exits_early_releases_peer():
    program = "import nbdist, os\nif os.environ['SLURM_PROCID'] == '0': nbdist.barrier()"
    assert "rank 1 finished" in run_under_srun(program, "--mpi=pmi2", "-N1", "-n2").stderr


def test_pending_job_prints_state_and_is_interruptible(tmp_path):
    exclusive_options = {"launcher": "slurm", "nodes": 3, "slurm_args": "--exclusive"}
    with nbdist.Cluster(**exclusive_options), Kernel(tmp_path) as kernel:
        reply = kernel.interrupt_on_output(
            "pending (", "%distributed start --launcher slurm --nodes 2"
        )
        assert (reply.error, list_jobs("%T")) == ("KeyboardInterrupt", ["RUNNING"])


def test_killed_kernel_frees_nodes(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run_checked("%distributed start --launcher slurm --nodes 2 --time 5")
        assert list_jobs() == ["RUNNING a,b"]
        kernel.process.kill()
        wait_until(lambda: not list_jobs())


def test_salloc_error_is_reported():
    with pytest.raises(nbdist.ClusterError, match="invalid partition"):
        nbdist.Cluster(launcher="slurm", partition="none")


def test_cancelled_job_is_reported_and_restart_submits_new_job():
    with nbdist.Cluster(launcher="slurm", nodes=2) as cluster:
        with pytest.raises(nbdist.ClusterError, match="Slurm job has ended"):
            cluster.execute("import os, time; os.system('scancel $SLURM_JOB_ID'); time.sleep(60)")
        cluster.restart()
        assert_healthy(cluster)


def test_lost_node_is_reported_and_restart_succeeds():
    with nbdist.Cluster(launcher="slurm", nodes=2) as cluster:
        cluster.push(x=1)
        with inject_host_fault("crash", "b"):
            with pytest.raises(nbdist.CellError, match="lost with host b"):
                cluster.execute("nbdist.barrier()")
            assert cluster.pull("x", rank=0) == 1
        # Once srun finds that the rebooted node has lost the job step, it kills the other tasks.
        wait_until(lambda: not find_remote_processes())
        cluster.restart()
        assert_healthy(cluster)
