"""Starts, inspects and kills the processes of a cluster whose ranks are on this host."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from nbdist.compat.mpich import remove_stale_segment
from nbdist.engine.exit_channel import ExitReceiver
from nbdist.engine.files import (
    STOPPING_FILE,
    RankFiles,
    get_log_path,
    write_atomically,
    write_variables,
)
from nbdist.engine.process_tree import (
    kill_processes,
    list_process_trees,
    list_session_processes,
    suspend_process_trees,
)
from nbdist.engine.resource_usage import measure_resource_usage
from nbdist.engine.stack_dump import StackFile
from nbdist.protocol import RankInfo
from nbdist.protocol.hosts import HOST_TIMEOUT_SECONDS, RankExit, ResourceUsage
from nbdist.serialization import Endpoint
from nbdist.system.descriptors import reserve_descriptors
from nbdist.system.directories import lock_directory, require_free_space, restore_directory
from nbdist.system.working_directory import require_working_directory

from .settings import Settings
from .variables import split_environment

_MAX_TEMP_DIRECTORY_BYTES = 70  # a Unix socket's path has about 100 bytes, and we append to it
_LOG_TAIL_LINES = 25


class LocalProcesses:
    """The launcher, with the ranks as its descendants, and ipyparallel's controller.

    Attributes:
        directory: The private directory for the cluster's sockets, logs and rank files.
        endpoint: Where this process serves payloads to the ranks.
    """

    def __init__(self, settings: Settings) -> None:
        require_working_directory()
        self._settings = settings
        self._children: dict[str, psutil.Popen] = {}
        self._rank_exits: dict[int, RankExit] = {}
        self._open_files = ExitStack()
        reserve_descriptors(settings.size)
        self.directory = _create_cluster_directory()
        self.endpoint: Endpoint = self.directory
        try:
            with suppress(OSError):  # some file systems have no locks
                self._open_files.callback(os.close, lock_directory(self.directory))
            self._exit_receiver = ExitReceiver(self.directory)
            self._open_files.callback(self._exit_receiver.close)
            self._stack_files = [
                self._open_files.enter_context(StackFile(RankFiles(self.directory, rank)))
                for rank in range(settings.size)
            ]
            self._start_processes()
        except BaseException:
            self.kill_all_processes()
            raise

    def get_rank_exits(self) -> dict[int, RankExit]:
        """Returns the exit of each rank that has ended, in rank order."""
        for rank, rank_exit in self._exit_receiver.receive_exits():
            self._stack_files[rank].restore_path()  # it is read to describe a crash
            # The messages for the other ranks of a lost host may not have arrived yet.
            for lost_rank in rank_exit.lost_ranks:
                self._stack_files[lost_rank].restore_path()
                self._rank_exits.setdefault(lost_rank, rank_exit)
            self._rank_exits[rank] = rank_exit
        return dict(sorted(self._rank_exits.copy().items()))

    def describe_rank_exits(self) -> dict[int, str]:
        """Returns `describe_rank_exit` for each rank that has ended."""
        rank_exits = self.get_rank_exits()
        return {rank: describe_rank_exit(rank_exit) for rank, rank_exit in rank_exits.items()}

    def describe_cluster_failure(self) -> str | None:
        """Returns a message if a process that the whole cluster depends on has ended."""
        return self._describe_child_exit("launcher") or self._describe_child_exit("controller")

    def describe_start_failure(self) -> str | None:
        """Returns the cause if the cluster is known to be unable to start."""
        return self.describe_cluster_failure()

    def get_resource_usage(self, rank: int, rank_info: RankInfo) -> ResourceUsage:
        return measure_resource_usage(rank_info.pid, rank_info.gpu)

    def dump_stack(self, rank: int, rank_info: RankInfo) -> None:
        """Requests a dump into the rank's stack file, and does not wait for it."""
        self._stack_files[rank].restore_path()
        self._stack_files[rank].request_dump(rank_info.pid)

    def read_log_tail(self) -> str:
        """Returns the last lines of the launcher's and the controller's output."""
        logs = map(self._read_log, ["launcher", "controller"])
        return "\n".join(
            line for log in logs for line in log.strip().splitlines()[-_LOG_TAIL_LINES:]
        )

    def record_stopping_ranks(self, pid_by_rank: dict[int, int]) -> None:
        """Makes the controller wait for these ranks to exit, if this process dies first."""
        with suppress(OSError):
            restore_directory(self.directory)
            write_atomically(self.directory / STOPPING_FILE, json.dumps([*pid_by_rank.items()]))

    def kill_all_processes(self, wait_for_ranks: Callable[[], None] = lambda: None) -> None:
        """Calls `wait_for_ranks`, then kills all of the processes and removes the directory."""
        processes = []
        try:
            # List them first: once a rank has exited, its subprocesses may leave the process tree.
            with suppress(OSError):  # no descriptor is free
                processes = list_process_trees(self._children.values())
            wait_for_ranks()
        finally:
            self._open_files.close()  # first, so that the following steps have descriptors
            self._stop_remote_ranks()
            processes += suspend_process_trees(self._children.values())
            kill_processes(processes + list_session_processes(self._children.values()))
            if launcher := self._children.get("launcher"):
                remove_stale_segment(launcher.pid, modified_before=time.time())
            for child in self._children.values():
                child.wait()
            shutil.rmtree(self.directory, ignore_errors=True)

    def _start_processes(self) -> None:
        # Open MPI's session files go into the directory that `kill_all_processes` removes.
        tmpdir_variables = ["OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"]
        environment = dict.fromkeys(tmpdir_variables, str(self.directory))
        environment |= self._settings.build_environment()
        environment, deferred = split_environment(environment, self._settings.mpiexec)
        write_variables(self.directory, deferred)
        program = self._write_entry_script("rank", "nbdist.engine.main", self._settings.size)
        launch_time = time.time()
        self._spawn_child("launcher", self._settings.build_command(*program), environment)
        remove_stale_segment(self._children["launcher"].pid, modified_before=launch_time)
        self._spawn_controller(environment)

    def _stop_remote_ranks(self) -> None:
        """Lets a subclass stop whatever is not a descendant of this process."""

    def _spawn_controller(
        self,
        environment: dict[str, str],
        heartbeat_port: int | None = None,
        heartbeat_secret_key: str = "",
        pass_fds: Sequence[int] = (),
    ) -> None:
        launcher_pid = self._children["launcher"].pid
        arguments = os.getpid(), launcher_pid, heartbeat_port, heartbeat_secret_key
        program = self._write_entry_script("controller", "nbdist.supervisor.controller", *arguments)
        self._spawn_child("controller", program, environment, pass_fds)

    def _write_entry_script(self, name: str, module: str, *arguments: object) -> list[str]:
        """Returns a command that calls `module.main(directory, *arguments)` with our `sys.path`."""
        script = self.directory / f"{name}.py"
        script.write_text(
            f"import pathlib, sys\nsys.path[:] = {list(map(str, sys.path))!a}\n"
            f"from {module} import main\nmain(pathlib.Path(__file__).parent, *{arguments!a})\n"
        )
        return [sys.executable, str(script)]

    def _spawn_child(
        self,
        name: str,
        command: list[str],
        environment: dict[str, str],
        pass_fds: Sequence[int] = (),
    ) -> None:
        with open(get_log_path(self.directory, name), "ab") as log:
            self._children[name] = psutil.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
                start_new_session=True,  # only the kernel receives SIGINT, and it forwards that
            )

    def _describe_child_exit(self, name: str) -> str | None:
        status = self._children[name].poll() if name in self._children else None
        return None if status is None else f"the {name} {_describe_exit_status(status)}"

    def _read_log(self, name: str) -> str:
        with suppress(FileNotFoundError):  # TMPDIR has been cleaned
            return get_log_path(self.directory, name).read_text(errors="replace")
        return ""


def _create_cluster_directory() -> Path:
    """Uses /tmp if TMPDIR cannot be part of a ZeroMQ address: it is too long, or is not text."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _MAX_TEMP_DIRECTORY_BYTES or not parent.isprintable():
        parent = "/tmp"
    require_free_space(parent)
    return Path(tempfile.mkdtemp(prefix="nbdist-", dir=parent))


def describe_rank_exit(rank_exit: RankExit) -> str:
    """Returns a predicate for one rank, such as "exited with status 1"."""
    if host := rank_exit.lost_host:
        return f"was lost with host {host}, which sent no heartbeat for {HOST_TIMEOUT_SECONDS} s"
    description = _describe_exit_status(rank_exit.status)
    if rank_exit.status == -signal.SIGKILL and rank_exit.has_oom_kill:
        return f"{description} from the out-of-memory killer"
    return description


def _describe_exit_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
