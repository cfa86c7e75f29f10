"""Fetches and formats the Python stacks of busy or crashed ranks."""

import linecache
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path, PurePath

from nbdist.engine.files import RankFiles
from nbdist.engine.stack_format import format_brief_stack, format_stack
from nbdist.engine.tracebacks import INTERNAL_PACKAGES
from nbdist.protocol import Frame
from nbdist.system.polling import wait_until
from nbdist.system.rank_format import format_ranks, group_ranks_by_value

from .connection import ClusterConnection
from .deadlock import SUSPENDED_STATE

_REPLY_TIMEOUT_SECONDS = 0.5
_PACKAGE_DIRECTORY = str(PurePath(__file__).parent.parent)
_AGENT_FILE = f"{_PACKAGE_DIRECTORY}/engine/agent.py"


def fetch_stacks(
    connection: ClusterConnection, ranks: Sequence[int], is_brief: bool = False
) -> dict[int, str]:
    """Returns the formatted stack of each of `ranks`, which must be busy."""
    snapshots = connection.request_snapshots(ranks)
    wait_until(lambda: len(snapshots) == len(ranks), _REPLY_TIMEOUT_SECONDS)
    stacks = {rank: snapshot.stack for rank, snapshot in snapshots.copy().items()}
    # These may be in C code that holds the GIL. faulthandler's signal handler does not need it.
    silent_ranks = [rank for rank in ranks if rank not in stacks]
    for rank in silent_ranks:
        connection.processes.dump_stack(rank, connection.rank_infos[rank])
    directory = connection.processes.directory
    wait_until(
        lambda: all(read_stack_dump(directory, rank) for rank in silent_ranks),
        _REPLY_TIMEOUT_SECONDS,
    )
    format_frames = format_brief_stack if is_brief else format_stack
    return {
        rank: format_frames(stacks.get(rank) or read_stack_dump(directory, rank)) for rank in ranks
    } | dict.fromkeys(list_suspended_ranks(connection, silent_ranks), f"  ({SUSPENDED_STATE})")


def list_suspended_ranks(connection: ClusterConnection, ranks: Sequence[int]) -> list[int]:
    get_usage, rank_infos = connection.processes.get_resource_usage, connection.rank_infos
    return [rank for rank in ranks if get_usage(rank, rank_infos[rank]).is_suspended]


def read_stack_dump(directory: Path, rank: int, crash_only: bool = False) -> tuple[Frame, ...]:
    """Returns the job's frames in faulthandler's last dump, or () until that reaches the agent.

    `crash_only` ignores dumps that were requested before a crash, which would be misleading.
    """
    dump = RankFiles(directory, rank).stack.read_text()
    if crash_only:
        dump = dump.partition("Fatal Python error")[2]
    last_dump = dump.rpartition("Stack (most recent")[2]
    entries = re.findall(r'File "(.*)", line (\d+) in (.*)', last_dump)
    job_entries = list(takewhile(lambda entry: entry[0] != _AGENT_FILE, entries))
    if job_entries == entries:
        return ()
    return tuple(
        Frame(file, int(line), function, linecache.getline(file, int(line)).strip())
        for file, line, function in reversed(job_entries)
        if not file.startswith(_PACKAGE_DIRECTORY)
        and not any(f"-packages/{package}/" in file for package in INTERNAL_PACKAGES)
    )


def format_stacks(stacks: dict[int, str]) -> str:
    """Joins formatted stacks, showing equal ones once."""
    return "\n".join(
        f"On {format_ranks(ranks)}:\n{stack}"
        for stack, ranks in group_ranks_by_value(stacks).items()
    )
