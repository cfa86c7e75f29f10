"""Runs Slurm's commands, and interprets its environment variables."""

import os
import subprocess
from collections.abc import Mapping

from nbdist.errors import ClusterError
from nbdist.system.environment import parse_task_counts

from .variables import select_launcher_variables

_DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "GPU_DEVICE_ORDINAL",
)
# They describe one task, its node or its step, and srun also reads some of them as options.
_TASK_VARIABLE_PREFIXES = (
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_TASK_PID"),
    *("SLURM_STEP", "SLURM_SRUN_", "SLURM_LAUNCH_", "SLURM_PTY_", "SLURM_PMI", "SLURM_TOPOLOGY_"),
    *("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE"),
)


def run_slurm_command(*command: str) -> str:
    """Returns the command's stdout, and ignores its exit status."""
    variables = select_launcher_variables(os.environ)
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    return result.stdout.strip()


def expand_node_list(node_list: str) -> list[str]:
    """Returns the host names in an expression such as `node[1-3]`."""
    if not node_list:
        return []
    return run_slurm_command("scontrol", "show", "hostnames", node_list).split()


def parse_tasks_per_node(variables: Mapping[str, str]) -> list[int]:
    """Returns the task count of each node of the job that `variables` describe."""
    return parse_task_counts(variables.get("SLURM_TASKS_PER_NODE", "1"))


def read_current_job_variables() -> dict[str, str]:
    """Returns the SLURM_* variables of this process's job, without those of its own task.

    srun overwrites the job's counts with those of the step, so in a step Slurm is queried for them.
    """
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SLURM_") and not name.startswith(_TASK_VARIABLE_PREFIXES)
    }
    if "SLURM_STEP_ID" not in os.environ:
        return variables
    job_id = variables["SLURM_JOB_ID"]
    row = run_slurm_command("squeue", "-h", "-j", job_id, "-O", "NumTasks,NumNodes,NodeList:0")
    if not row:
        raise ClusterError(f"squeue does not list the current Slurm job, SLURM_JOB_ID={job_id}")
    tasks, nodes, node_list = row.split()[:3]
    if sum(parse_tasks_per_node(variables)) != int(tasks):
        counts = [len(range(index, int(tasks), int(nodes))) for index in range(int(nodes))]
        variables["SLURM_TASKS_PER_NODE"] = ",".join(map(str, counts))
    return variables | {
        **dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS"], tasks),
        **dict.fromkeys(["SLURM_NNODES", "SLURM_JOB_NUM_NODES"], nodes),
        **dict.fromkeys(["SLURM_NODELIST", "SLURM_JOB_NODELIST"], node_list),
    }


def remove_device_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy without the variables by which Slurm tells each node its job's GPUs."""
    return {name: value for name, value in variables.items() if name not in _DEVICE_VARIABLES}


def remove_job_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy without the variables that describe an enclosing Slurm job."""
    return {
        name: value
        for name, value in variables.items()
        if not name.startswith(("SLURM_", "SLURMD_")) or name == "SLURM_CONF"
    }
