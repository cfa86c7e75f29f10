"""Obtains nodes from Slurm. The ranks are then launched on them as on any other hosts."""

import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from nbdist.errors import ClusterError
from nbdist.system.interrupts import InterruptGuard

from .hostfile import assign_ranks_to_hosts
from .slurm_environment import (
    expand_node_list,
    parse_tasks_per_node,
    read_current_job_variables,
    remove_job_variables,
    run_slurm_command,
)
from .slurm_gpus import request_node_gpus
from .slurm_request import SlurmRequest
from .variables import select_launcher_variables

_FIRST_SQUEUE_DELAY_SECONDS = 1
_SQUEUE_INTERVAL_SECONDS = 2
_MAX_OUTPUT_BYTES = 1 << 22
# squeue's reasons for a job that is pending because of other jobs.
_CONTENTION_PATTERN = r"\((resources|priority|qos|assoc|nodes required)"
# `cat` holds the job while its stdin is open, so the nodes are freed even if the kernel is killed.
# `sleep` then gives the rank monitors time to clean up.
_JOB_SCRIPT = "env; echo granted; cat; sleep 2"


class Allocation:
    """The nodes of the Slurm job that this process is in, or else of a new job.

    The constructor blocks until a new job is granted. The allocation is reference-counted, so that
    a restarted cluster can reuse it.

    Args:
        request: The options for salloc.
        world_size: The number of ranks.
        interrupts: Polled while the job is pending. An interrupt cancels the job.
        on_contention: Called once if the job has to wait for other jobs.
        excluded_hosts: Nodes that must get no rank.

    Attributes:
        job_id: Slurm's id of the job.
        variables: The environment variables by which the launcher uses the job.
        hosts: The rank count by node.
    """

    def __init__(
        self,
        request: SlurmRequest,
        world_size: int,
        interrupts: InterruptGuard,
        on_contention: Callable[[], None] | None = None,
        excluded_hosts: Sequence[str] = (),
    ) -> None:
        self._request = request
        self._world_size = world_size
        self._excluded_hosts = excluded_hosts
        self._reference_count = 1
        self._salloc: _SallocProcess | None = None
        if not shutil.which("salloc"):
            raise ClusterError("Slurm was not found: there is no salloc on this host")
        try:
            if request.uses_current_job:
                environment = read_current_job_variables()
            else:
                self._salloc = _SallocProcess(self._build_salloc_options())
                environment = self._salloc.wait_for_grant(interrupts, on_contention)
            self.job_id = environment["SLURM_JOB_ID"]
            self.hosts = self._assign_ranks(environment)
            environment |= {
                "SLURM_OVERLAP": "1",  # with the kernel's step, or that of the ranks being replaced
                "SLURM_CPU_BIND": "none",
                "SLURM_NO_KILL": "set",  # keep the other nodes' ranks when one node fails
            }
            self.variables = request_node_gpus(environment, self.hosts)
        except BaseException:
            self.release()
            raise

    @property
    def holding_descriptors(self) -> list[int]:
        """A child that inherits these keeps the job running after this process has died."""
        return [self._salloc.stdin_descriptor] if self._salloc else []

    @property
    def allows_overlap(self) -> bool:
        """Whether new ranks can start in this job while others are running."""
        return "SLURM_OVERLAP" in self.variables

    def try_acquire(self, world_size: int) -> bool:
        """Adds a reference and returns True, if the job is running and has this `world_size`."""
        is_reusable = (
            world_size == self._world_size
            and not self.describe_job_end()
            and self._reference_count > 0
        )
        if is_reusable:
            self._reference_count += 1
        return is_reusable

    def release(self) -> None:
        """Drops a reference. The last one cancels the job, if this object submitted it."""
        self._reference_count -= 1
        if self._reference_count == 0 and self._salloc:
            self._salloc.cancel_job()

    def cancel_unless_needed(self, is_needed: bool) -> None:
        """Cancels the job, because a new one may be waiting for its nodes.

        If `is_needed`, the ranks hold variables for the new job, so this only prints a notice.
        """
        if self._salloc and is_needed:
            print(
                f"Slurm job {self.job_id} keeps running until its variables are copied. If the new "
                "job needs its nodes, interrupt, pull the variables, and restart without keep.",
                flush=True,
            )
        elif self._salloc:
            run_slurm_command("scancel", self.job_id)

    def describe_job_end(self) -> str | None:
        """Returns a message if the job that this object submitted has ended."""
        if self._salloc is None or self._salloc.is_running:
            return None
        return f"the Slurm job has ended. {self._salloc.read_log().splitlines()[-1]}".rstrip(".")

    def _build_salloc_options(self) -> list[str]:
        request, node_count = self._request, self._request.count_nodes()
        options = {"partition": request.partition, "nodes": node_count, "time": request.time}
        if node_count and not request.count_tasks_per_gpu():  # which excludes --ntasks-per-node
            options["ntasks-per-node"] = math.ceil(self._world_size / node_count)
        else:
            options["ntasks"] = self._world_size
        options["exclude"] = ",".join(self._excluded_hosts)
        flags = [f"--{name}={value}" for name, value in options.items() if value]
        return [*flags, *request.arguments]

    def _assign_ranks(self, environment: Mapping[str, str]) -> dict[str, int]:
        job_nodes = expand_node_list(environment["SLURM_JOB_NODELIST"])
        node_count = self._request.nodes or len(job_nodes) or 1
        if len(job_nodes) < node_count:
            raise ClusterError(
                f"Slurm job {self.job_id} has {len(job_nodes)} nodes, but nodes={node_count}"
            )
        nodes = [node for node in job_nodes if node not in self._excluded_hosts][:node_count]
        if not nodes:
            raise ClusterError(f"all the nodes of Slurm job {self.job_id} have been lost")
        task_counts = dict(zip(job_nodes, parse_tasks_per_node(environment), strict=False))
        slots = {node: task_counts.get(node, 0) for node in nodes}
        if all(slots.values()) and sum(slots.values()) >= self._world_size:
            return assign_ranks_to_hosts(slots, self._world_size)
        return assign_ranks_to_hosts(dict.fromkeys(nodes), self._world_size)  # oversubscribe


class _SallocProcess:
    """A child process that submits a job, and holds it until this process cancels it or dies."""

    def __init__(self, options: Sequence[str]) -> None:
        self._stdout, self._stderr = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        command = ["salloc", "--job-name=nbdist", "--no-kill", "--kill-command=KILL", *options]
        variables = select_launcher_variables(remove_job_variables(os.environ), options)
        self._process = subprocess.Popen(
            [*command, "sh", "-c", _JOB_SCRIPT],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=self._stdout,
            stderr=self._stderr,
            start_new_session=True,
        )

    @property
    def stdin_descriptor(self) -> int:
        assert self._process.stdin
        return self._process.stdin.fileno()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_for_grant(
        self, interrupts: InterruptGuard, on_contention: Callable[[], None] | None
    ) -> dict[str, str]:
        """Prints the job's state while it is pending, and returns its SLURM_* variables."""
        printed_state, next_query_time = "", time.monotonic() + _FIRST_SQUEUE_DELAY_SECONDS
        while not (output := _read_from_start(self._stdout)).endswith("granted\n"):
            interrupts.raise_if_interrupted()
            if not self.is_running:
                raise ClusterError(f"Slurm gave no nodes. salloc's output:\n{self.read_log()}")
            if time.monotonic() > next_query_time and (job_id := self._parse_job_id()):
                state = run_slurm_command("squeue", "-h", "-j", job_id, "-o", "%T (%r)").lower()
                next_query_time = time.monotonic() + _SQUEUE_INTERVAL_SECONDS
                if state and state != printed_state and not state.startswith("running"):
                    print(f"Slurm job {job_id} is {state}. Interrupt to cancel it.", flush=True)
                    printed_state = state
                if on_contention and re.search(_CONTENTION_PATTERN, state):
                    on_contention()
                    on_contention = None
            time.sleep(0.02)
        return dict(re.findall(r"^(SLURM_\w+)=(.*)", output, re.MULTILINE))

    def cancel_job(self) -> None:
        if job_id := self._parse_job_id():
            run_slurm_command("scancel", job_id)
        self._process.terminate()
        self._process.communicate()

    def read_log(self) -> str:
        return _read_from_start(self._stderr).strip() or "(no output)"

    def _parse_job_id(self) -> str | None:
        match = re.search(r"job allocation (\d+)", self.read_log())
        return match[1] if match else None


def _read_from_start(file: IO[bytes]) -> str:
    """Does not move the file offset, which the writing process shares."""
    return os.pread(file.fileno(), _MAX_OUTPUT_BYTES, 0).decode(errors="replace")
