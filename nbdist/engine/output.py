"""Creates a rank's output files, which `output_capture` reads.

The rank monitor imports this module before it forks, so it must not import `protocol.jobs`.
"""

import ctypes
import io
import os
import sys

from nbdist.protocol.ranks import STREAM_NAMES

from .files import RankFiles

_MFD_CLOEXEC = 1


def open_outputs(files: RankFiles) -> dict[str, io.FileIO]:
    """Creates the rank's output files, and returns a reader of each by stream name.

    They are in memory, so that writing neither needs nor takes space in `TMPDIR`. Their paths are
    links to descriptors of the calling process, which must outlive the rank.
    """
    readers = {}
    for name in STREAM_NAMES:
        path = files.get_output_path(name)
        if sys.platform == "linux":  # some builds of Python lack `os.memfd_create`
            fd = ctypes.CDLL(None).memfd_create(name.encode(), _MFD_CLOEXEC)
            path.symlink_to(f"/proc/{os.getpid()}/fd/{fd}")
        readers[name] = io.FileIO(path, "w+")
    return readers
