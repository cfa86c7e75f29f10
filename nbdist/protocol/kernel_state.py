"""The state of the kernel's process that the ranks follow, and what they report of their code."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from nbdist.compat.ipython_autoreload import AutoreloadCheck

TORCH_MODULES = ("torch", "torch.version")
"""The modules whose source identifies a build of torch."""


class Reimport(NamedTuple):
    """A repeated search for a module, as in an import after `del sys.modules[name]`."""

    name: str


type ReloadTarget = str | Reimport | AutoreloadCheck
"""A string is the name of a module that `importlib.reload` has reloaded."""
type Reloads = Mapping[ReloadTarget, int]
"""The sequence number of the latest reload of each target."""


class KernelState(NamedTuple):
    """Cumulative since the start, so a rank that has missed some states needs only the last."""

    working_directory: str | None
    """None if it has been deleted."""
    path: list[str]
    variables: Mapping[str, str | None]
    """The environment variables that have changed. None stands for a deleted one."""
    reloads: Reloads


class ModuleCopy(NamedTuple):
    """The source file from which a rank has loaded a module."""

    name: str
    path: str
    checksum: int


def compute_checksum(source: bytes) -> int:
    """Ignores the kind of line ending, as Python does."""
    return zlib.crc32(source.replace(b"\r\n", b"\n"))
