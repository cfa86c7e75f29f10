"""Starts, inspects and kills the processes of a cluster whose ranks are on other hosts."""

import json
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psutil
import zmq

from nbdist.engine.files import SHUTDOWN_REQUEST_FILE, RankFiles, write_variables
from nbdist.engine.remote import compute_source_checksum
from nbdist.protocol import RankInfo
from nbdist.protocol.hosts import (
    PASSWORD_DIGEST_PREFIX,
    START_FAILURE_PREFIX,
    RemoteRankArguments,
    ResourceUsage,
)
from nbdist.system.directories import restore_directory
from nbdist.system.environment import HOST_ADDRESS_VARIABLE, get_host_address
from nbdist.system.network import reserve_port
from nbdist.system.working_directory import require_working_directory

from ..heartbeat_server import SHUTDOWN_TIMEOUT_SECONDS
from .host_names import list_hosts_by_rank
from .hostfile import is_local_host
from .local import LocalProcesses
from .settings import Settings
from .slurm import Allocation
from .variables import select_launcher_variables

_CONNECT_TIMEOUT_SECONDS = 20
_USAGE_TIMEOUT_SECONDS = 5
_USAGE_POLL_SECONDS = 0.02
_PROBE_NAME_PREFIX = "host "
# Every host has "/", so a missing working directory gets our error message, not the launcher's.
_ROOT_DIRECTORY_OPTION = "-wdir", "/"
_SHELL_BOOTSTRAP = f"""
[ -x "$0" ] || echo "{START_FAILURE_PREFIX} $(uname -n): it has no interpreter $0" >&2
exec "$0" -c "$1"
"""
_PYTHON_BOOTSTRAP = """
import socket, sys
sys.path[:] = {path!a}
try:
    from nbdist.engine.remote import start_remote_rank
except ImportError as error:
    reason = f"it has no nbdist, or a different version ({{error}})"
    sys.exit(f"{failure_prefix} {{socket.gethostname()}}: {{reason}}")
start_remote_rank({checksum!a}, {arguments_json!a})
"""


class RemoteProcesses(LocalProcesses):
    """A cluster on `settings.hosts`, or on the nodes of a Slurm `allocation`.

    The heartbeat server mirrors the ranks' files into `directory`.
    """

    def __init__(self, settings: Settings, allocation: Allocation | None) -> None:
        self.allocation = allocation
        self._allocation_reference = ExitStack()
        """Closing it twice releases the allocation once."""
        if allocation:
            self._allocation_reference.callback(allocation.release)
        self._hosts = allocation.hosts if allocation else settings.hosts or {}
        self._connect_deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
        try:
            super().__init__(settings)
        except BaseException:
            self._allocation_reference.close()
            raise

    def describe_cluster_failure(self) -> str | None:
        """Ignores the launcher, which exits when a host is lost and is only needed to start."""
        job_end = self.allocation and self.allocation.describe_job_end()
        return job_end or self._describe_child_exit("controller")

    def describe_start_failure(self) -> str | None:
        is_overdue = time.monotonic() > self._connect_deadline
        probe_statuses = {
            name: child.poll()
            for name, child in self._children.items()
            if name.startswith(_PROBE_NAME_PREFIX)
        }
        launcher_log = self._read_log("launcher")
        causes = re.findall(f"{START_FAILURE_PREFIX} .*", launcher_log) or [
            f"{name} cannot be reached, or lacks this MPI. {self._read_log(name)}".strip(". \r\n")
            for name, status in probe_statuses.items()
            if status or (status is None and (is_overdue or "ssh: " in self._read_log(name)))
        ]
        if causes:
            return "; ".join(dict.fromkeys(causes))
        if None in probe_statuses.values():
            return None
        has_monitor_started = PASSWORD_DIGEST_PREFIX in launcher_log
        if is_overdue and has_monitor_started and (hosts := self._list_hosts_without_heartbeat()):
            return (
                f"nothing came from {', '.join(hosts)} to {self.endpoint}. If they reach this host "
                f"at another address, set {HOST_ADDRESS_VARIABLE}. Also check for a firewall"
            )
        return self._describe_child_exit("launcher") or self.describe_cluster_failure()

    def get_resource_usage(self, rank: int, rank_info: RankInfo) -> ResourceUsage:
        path = RankFiles(self.directory, rank).resource_usage
        deadline = time.monotonic() + _USAGE_TIMEOUT_SECONDS
        while rank not in self.get_rank_exits() and time.monotonic() < deadline:
            try:
                return ResourceUsage.from_json(path.read_text())
            except FileNotFoundError:  # TMPDIR has been cleaned; the next heartbeat restores it
                time.sleep(_USAGE_POLL_SECONDS)
        return ResourceUsage()

    def dump_stack(self, rank: int, rank_info: RankInfo) -> None:
        files = RankFiles(self.directory, rank)
        with suppress(OSError):  # TMPDIR is full, and the stack stays unknown
            self._stack_files[rank].restore_path()
            files.stack.write_text("")
            files.stack_request.touch()

    def read_log_tail(self) -> str:
        return re.sub(PASSWORD_DIGEST_PREFIX + r"\w{64}\n?", "", super().read_log_tail())

    def list_lost_hosts(self) -> list[str]:
        rank_exits = self.get_rank_exits()
        return self._filter_hosts(
            lambda rank: rank in rank_exits and bool(rank_exits[rank].lost_host)
        )

    def shut_down_monitors(self) -> None:
        """Kills the ranks, which ends their Slurm step, and keeps the allocation."""
        with suppress(OSError, KeyError, psutil.TimeoutExpired):
            restore_directory(self.directory)
            (self.directory / SHUTDOWN_REQUEST_FILE).touch()
            self._children["controller"].wait(SHUTDOWN_TIMEOUT_SECONDS + 1)

    def _start_processes(self) -> None:
        settings = self._settings
        self.endpoint = kernel_host = get_host_address()
        variables = settings.build_environment()
        environment = select_launcher_variables(variables, settings.mpi_args)
        write_variables(self.directory, dict(variables.items() - environment.items()))
        if self.allocation:
            environment |= self.allocation.variables
        public_key, secret_key = map(bytes.decode, zmq.curve_keypair())
        arguments = RemoteRankArguments(
            world_size=settings.size,
            kernel_host=kernel_host,
            heartbeat_port=self._open_files.enter_context(reserve_port()),
            server_public_key=public_key,
            variables=settings.get_required_variables(),
            working_directory=require_working_directory(),
        )
        command = settings.build_command(*_build_rank_program(arguments), hosts=self._hosts)
        self._spawn_child("launcher", command, environment)
        # The controller holds the nodes while it waits for exit handlers after the kernel's death.
        pass_fds = self.allocation.holding_descriptors if self.allocation else []
        self._spawn_controller(environment, arguments.heartbeat_port, secret_key, pass_fds)
        if not self.allocation:
            self._spawn_host_probes(environment)

    def _spawn_host_probes(self, environment: dict[str, str]) -> None:
        """A launcher does not report which host it cannot reach, so this runs one for each host."""
        for host in self._hosts:
            if not is_local_host(host):
                program = *_ROOT_DIRECTORY_OPTION, "true"
                command = self._settings.build_command(*program, hosts={host: 1})
                self._spawn_child(_PROBE_NAME_PREFIX + host, command, environment)

    def _stop_remote_ranks(self) -> None:
        self.shut_down_monitors()
        with suppress(OSError):  # stopping must go on; Slurm ends the job when salloc's pipe closes
            self._allocation_reference.close()

    def _list_hosts_without_heartbeat(self) -> list[str]:
        return self._filter_hosts(
            lambda rank: not RankFiles(self.directory, rank).resource_usage.exists()
        )

    def _filter_hosts(self, rank_predicate: Callable[[int], bool]) -> list[str]:
        """Returns the hosts that have a rank for which `rank_predicate` is true."""
        host_by_rank = list_hosts_by_rank(self._hosts)
        hosts = (host for rank, host in enumerate(host_by_rank) if rank_predicate(rank))
        return list(dict.fromkeys(hosts))


def _build_rank_program(arguments: RemoteRankArguments) -> list[str]:
    """The code is on the command line, because the hosts share no directory for a script."""
    code = _PYTHON_BOOTSTRAP.format(
        path=list(map(str, sys.path)),
        failure_prefix=START_FAILURE_PREFIX,
        checksum=compute_source_checksum(),
        arguments_json=json.dumps(arguments),
    )
    return [*_ROOT_DIRECTORY_OPTION, "/bin/sh", "-c", _SHELL_BOOTSTRAP, sys.executable, code]
