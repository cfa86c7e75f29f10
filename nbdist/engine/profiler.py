"""Profiles a job on this rank, by running `stack_sampler` as a child process."""

import ctypes
import json
import linecache
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbdist.errors import NbdistError
from nbdist.protocol.jobs import JobResult
from nbdist.protocol.profiles import FrameKind, ProfileNode, RankProfile

from .stack_format import format_file

_SAMPLER_FILE = Path(__file__).with_name("stack_sampler.py")
_PR_SET_PTRACER = 0x59616D61
_MAX_SOURCE_LENGTH = 120


@contextmanager
def record_profile(result: JobResult) -> Iterator[None]:
    """Sets `result.profile` to the profile of the block, even if that raises."""
    with subprocess.Popen(
        [sys.executable, "-P", "-S", _SAMPLER_FILE],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        process_group=0,  # an interrupt may be sent to the rank's whole group
    ) as sampler:
        _attach_sampler(sampler)
        try:
            yield
        finally:
            if output := sampler.communicate(b"\n")[0]:
                result.profile = _build_profile(*json.loads(output))


def _attach_sampler(sampler: Any) -> None:
    if sys.platform == "linux":  # under Yama's scope 1, a child needs its parent's consent
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(sampler.pid), 0, 0, 0)
    with suppress(BrokenPipeError):
        sampler.stdin.write(b"\n")
    if (reply := sampler.stdout.readline().decode()) != "\n":
        raise NbdistError(
            f"--profile cannot read this rank's memory: {reply.strip() or 'the sampler exited'}\n"
            "It requires kernel.yama.ptrace_scope <= 1 and, in a container, the system call "
            "process_vm_readv (docker run --cap-add=SYS_PTRACE). On macOS it requires root. "
            "The cell has not run; run it without --profile."
        )


def _build_profile(seconds_by_kind: dict[FrameKind, float], paths: list[Any]) -> RankProfile:
    """Takes the result of `CallTree.export_paths`."""
    profile = RankProfile(seconds_by_kind, [])
    children_at_depth = [profile.roots]
    for path, seconds in sorted(paths):  # which is depth-first order
        node = _create_node(seconds, *path[-1])
        children_at_depth[len(path) - 1].append(node)
        children_at_depth[len(path) :] = [node.children]
    return profile


def _create_node(
    seconds: float, kind: FrameKind, file: str, line: int, function: str
) -> ProfileNode:
    if kind == "user":
        source = linecache.getline(file, line).strip()[:_MAX_SOURCE_LENGTH]
        label = source or f"line {line}"
        label = label if function == "<module>" else f"{function}: {label}"
        return ProfileNode(label, f"{format_file(file)}, line {line}", kind, seconds)
    # The prefix may differ between hosts.
    location = re.sub(r".*(-packages/|/(?=nbdist/)|/python3\.\w+/)", "", file).strip("~")
    label = "import " + re.sub(r"(/__init__)?\.py$", "", location).replace("/", ".")
    return ProfileNode(label if function == "<module>" else function, location, kind, seconds)
