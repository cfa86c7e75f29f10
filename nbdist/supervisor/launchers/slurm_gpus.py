"""Requests a job's GPUs for the step in which mpiexec starts the ranks.

That step has one task on each node, MPI's helper, of which the node's ranks are children. By
default it inherits the job's per-task options, so all of those ranks would share one task's GPUs.
"""

import os
import re
from collections.abc import Collection, Mapping

from nbdist.errors import ClusterError

from .slurm_environment import expand_node_list, run_slurm_command

# srun reads them as options.
_GPU_OPTION_VARIABLES = {
    *("SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK"),
    *("SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND"),
}
# Matches a job whose GPUs are not requested by node alone, which is all that a step inherits well.
_INDIRECT_REQUEST_PATTERN = r"TresPer(Task|Socket|Job)=\S*gpu|NtasksPerTRES=[1-9]"
UNEQUAL_GPUS_REMEDY = "Request the same number on each node, as with --gpus-per-node"


def request_node_gpus(variables: Mapping[str, str], nodes: Collection[str]) -> dict[str, str]:
    """Returns the job's `variables`, changed so that a step gets all of its GPUs on `nodes`.

    Raises:
        ClusterError: The step would wait for that of this process.
    """
    description = run_slurm_command("scontrol", "-d", "show", "job", variables["SLURM_JOB_ID"])
    count_by_node = parse_gpu_counts(description)
    counts = [count_by_node.get(node, 0) for node in nodes]
    if not any(counts):
        return dict(variables)
    result = {name: value for name, value in variables.items() if name not in _GPU_OPTION_VARIABLES}
    if not re.search(_INDIRECT_REQUEST_PATTERN, description):
        return result
    if len(set(counts)) == 1:
        return result | {"SLURM_GPUS_PER_NODE": str(counts[0])}
    # Only a total can express unequal counts, and Slurm 22.05 gives an overlapping step too few of
    # a total. A step that does not overlap waits for any other that has the GPUs.
    if os.getenv("SLURM_STEP_GPUS") and os.getenv("SLURM_JOB_ID") == variables["SLURM_JOB_ID"]:
        raise ClusterError(
            f"the Slurm job's nodes have unequal numbers of GPUs, {count_by_node}, so the ranks "
            f"cannot share them with this process's step. {UNEQUAL_GPUS_REMEDY}, or start this "
            "process without srun."
        )
    result.pop("SLURM_OVERLAP", None)
    return result | {"SLURM_GPUS": str(sum(counts))}


def parse_gpu_counts(description: str) -> dict[str, int]:
    """Returns the GPU count by node, from the output of `scontrol -d show job`."""
    rows = re.findall(r"^\s+Nodes=(\S+) .* GRES=(.*gpu.*)", description, re.MULTILINE)
    return {
        node: sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?=[(,]|$)", resources)))
        for node_list, resources in rows
        for node in expand_node_list(node_list)
    }
