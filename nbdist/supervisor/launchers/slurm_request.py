"""The user's Slurm options, and the node and task counts that they imply."""

import argparse
import os
import re
from dataclasses import dataclass

from .slurm_environment import expand_node_list, parse_tasks_per_node, read_current_job_variables


@dataclass(frozen=True)
class SlurmRequest:
    """The options for salloc."""

    partition: str | None = None
    nodes: int | None = None
    time: str | None = None
    arguments: tuple[str, ...] = ()
    """Further command-line arguments, from `slurm_args`."""

    @property
    def uses_current_job(self) -> bool:
        """Whether this process is in a Slurm job, and no option requires a new one."""
        return "SLURM_JOB_ID" in os.environ and not (self.partition or self.time or self.arguments)

    def count_tasks(self) -> int:
        """Returns the job's task count, which is the default number of ranks."""
        if self.uses_current_job:
            return sum(parse_tasks_per_node(read_current_job_variables())[: self.nodes])
        if task_count := self._parse_count_option("-n", "--ntasks"):
            return task_count
        node_count = self.count_nodes() or 1
        if tasks_per_node := self._parse_count_option("--ntasks-per-node"):
            return node_count * tasks_per_node
        gpu_count = self._parse_gpu_option("-G", "--gpus") or node_count * (
            self._parse_gpu_option("--gpus-per-node") or self._parse_gres_option("--gres")
        )
        if gpus_per_task := (
            self._parse_gpu_option("--gpus-per-task") or self._parse_gres_option("--tres-per-task")
        ):
            return gpu_count // gpus_per_task or node_count
        return (gpu_count or node_count) * self.count_tasks_per_gpu() or node_count

    def count_tasks_per_gpu(self) -> int:
        """Returns 0 if the options do not state it."""
        return self._parse_count_option("--ntasks-per-gpu")

    def count_nodes(self) -> int | None:
        """Returns None if the options leave the node count to Slurm."""
        return (
            self.nodes
            or self._parse_count_option("-N", "--nodes")
            or len(expand_node_list(self._parse_option("-w", "--nodelist")))
            or None
        )

    def _parse_count_option(self, *flags: str) -> int:
        """Returns 0 if the option is absent, and the minimum of a range such as `2-4`."""
        return int(re.split(r"\D", "0" + self._parse_option(*flags))[0])

    def _parse_gpu_option(self, *flags: str) -> int:
        """Returns the sum of a list such as `a100:2,v100:1`, or 0 if the option is absent."""
        return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", self._parse_option(*flags))))

    def _parse_gres_option(self, flag: str) -> int:
        """Returns the number of GPUs in a list such as `gpu:a100:2,nic:1` or `gres/gpu=2`."""
        entries = re.findall(r"\bgpu\b[^,]*?(?:[:=](\d+))?(?:,|$)", self._parse_option(flag))
        return sum(int(count or 1) for count in entries)

    def _parse_option(self, *flags: str) -> str:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument(*flags, dest="value", nargs="?")
        return parser.parse_known_args(self.arguments)[0].value or ""
