"""The task counts that Slurm's GPU options imply, and the GPU counts of a job's nodes."""

import pytest

from nbdist.supervisor.launchers import slurm_gpus
from nbdist.supervisor.launchers.slurm_request import SlurmRequest


@pytest.mark.parametrize(
    ("arguments", "expected_count"),
    [
        ("-N2 --gpus 8", 2),
        ("-N2 --gpus-per-task 2", 2),
        ("--gpus a100:4,v100:2 --gpus-per-task 2", 3),
        ("-N2 --gpus-per-node a100:4 --tres-per-task cpu=4,gres/gpu=2", 4),
        ("-G4 --tres-per-task gres/gpu:a100:1", 4),
        ("-N2 --gres nic:1,gpu:2080:3 --ntasks-per-gpu 2", 12),
        ("--gres gpu:a100 --ntasks-per-gpu 2", 2),
        ("-N2 --ntasks-per-node 3 --gpus-per-task 1", 6),
    ],
)
def test_gpu_options_determine_task_count(arguments, expected_count):
    assert SlurmRequest(arguments=tuple(arguments.split())).count_tasks() == expected_count


def test_gpu_counts_include_all_types_and_no_other_resource(monkeypatch):
    monkeypatch.setattr(slurm_gpus, "expand_node_list", lambda text: text.split(","))
    description = """
       JOB_GRES=gpu:7
         Nodes=a,b CPU_IDs=0-1 Mem=0 GRES=gpu:2(IDX:0,2)
         Nodes=c CPU_IDs=0 Mem=0 GRES=nic:4,gpu:2080:2(IDX:0-1),gpu:1g.5gb:1(IDX:2)
         Nodes=d CPU_IDs=0 Mem=0 GRES=
    """
    assert slurm_gpus.parse_gpu_counts(description) == {"a": 2, "b": 2, "c": 3}
