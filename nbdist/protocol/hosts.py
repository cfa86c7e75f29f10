"""Messages between the supervisor and the rank monitors, and the timeouts that both ends share.

Each record is encoded by `json.dumps`, as an array. None is pickled, because the heartbeat server
decodes a message before it has authenticated the sender.

A rank monitor imports this module before it forks its rank, so it must not import NumPy.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from nbdist.system.gpus import GpuUsage

HEARTBEAT_INTERVAL_SECONDS = 0.5
HOST_TIMEOUT_SECONDS = 10
"""Time without a heartbeat after which the heartbeat server declares a rank's host lost."""
SERVER_TIMEOUT_SECONDS = 2 * HOST_TIMEOUT_SECONDS
"""Time without a reply from the heartbeat server after which a rank monitor kills its rank."""

# Prefixes of the lines that a remote rank monitor writes to the launcher's output.
START_FAILURE_PREFIX = "nbdist cannot start on"
PASSWORD_DIGEST_PREFIX = "password-digest "


class RemoteRankArguments(NamedTuple):
    """What a rank on another host needs to start. It is on a command line, so holds no secret."""

    world_size: int
    kernel_host: str
    heartbeat_port: int
    server_public_key: str
    """The heartbeat server's CurveZMQ key."""
    variables: dict[str, str]
    """Environment variables that the rank must have, whichever ones the launcher forwards."""
    working_directory: str

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(*json.loads(text))


class OutputTail(NamedTuple):
    """The end of one of a dead rank's output files, and its position in the stream."""

    truncated_bytes: int
    """How many bytes of the stream precede the file, having been removed from it."""
    file_size: int
    latin1_data: str
    """The last bytes of the file, one per character, since JSON has no bytes."""

    @property
    def data(self) -> bytes:
        return self.latin1_data.encode("latin-1")


class RankExit(NamedTuple):
    """How a rank's process ended."""

    status: int
    """The exit status, or the negated signal number."""
    output_tails: Sequence[OutputTail] = ()
    """Of stdout and stderr, whether or not the rank has sent them. Empty if its monitor is gone."""
    lost_host: str = ""
    """The rank's host, if its heartbeats timed out. `status` is then meaningless."""
    lost_ranks: Sequence[int] = ()
    """All ranks that were lost with that host, so that a reader learns of them at once."""
    peak_memory: int = 0
    """The most resident bytes that the process had, or 0 if that is unknown."""
    has_oom_kill: bool = False
    """Whether the out-of-memory killer ended a process in the rank's cgroup as the rank died."""
    memory_limit: int = 0
    """In bytes: the lowest limit of the rank's cgroups, or else its host's memory."""

    @classmethod
    def from_fields(cls, status: int, tail_fields: list[list[Any]], *other_fields: Any) -> Self:
        return cls(status, [OutputTail(*fields) for fields in tail_fields], *other_fields)


class ResourceUsage(NamedTuple):
    """The memory of a rank's process, and the load of its GPU."""

    memory: int = 0
    """Resident bytes, or 0 if the process has exited."""
    gpu: GpuUsage | None = None
    is_suspended: bool = False
    """Whether a signal or a native debugger has stopped the process."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.from_fields(*json.loads(text))

    @classmethod
    def from_fields(cls, memory: int, gpu_fields: list[Any] | None, is_suspended: bool) -> Self:
        return cls(memory, GpuUsage(*gpu_fields) if gpu_fields else None, is_suspended)


class Heartbeat(NamedTuple):
    """A remote rank monitor's periodic message to the heartbeat server."""

    rank: int
    host: str
    password: str
    """Authenticates the sender: the launcher's output must contain its digest."""
    resource_usage: ResourceUsage = ResourceUsage()
    stack_dump: str | None = None
    """The content of the rank's stack file, or None if the server already has it."""
    rank_exit: RankExit | None = None
    """None while the rank runs, and once the server has it."""
    is_final: bool = False
    """Whether the monitor is exiting. The rank has then been killed."""

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """Raises ValueError, TypeError or RecursionError if `text` is malformed."""
        rank, host, password, usage_fields, stack_dump, exit_fields, is_final = json.loads(text)
        usage = ResourceUsage.from_fields(*usage_fields)
        rank_exit = RankExit.from_fields(*exit_fields) if exit_fields else None
        return cls(rank, host, password, usage, stack_dump, rank_exit, is_final)


class MonitorCommand(NamedTuple):
    """The heartbeat server's message to a rank monitor. An empty one acknowledges a heartbeat."""

    connection_info: dict[str, Any] | None = None
    """The content of ipyparallel's engine connection file, including the controller's keys."""
    variables_json: str = "[]"
    """The content of the cluster's `VARIABLES_FILE`. Sent with `connection_info`."""
    dump_stack: bool = False
    shut_down: bool = False

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        return cls(*json.loads(text))


def format_password_digest(password: str) -> str:
    """Returns the line by which a rank monitor registers `password` in the launcher's output."""
    return PASSWORD_DIGEST_PREFIX + hashlib.sha256(password.encode()).hexdigest()
