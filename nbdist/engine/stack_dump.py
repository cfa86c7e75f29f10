"""Obtains a rank's stack from another process on its host, even while the rank holds the GIL."""

import io
import os
import signal
from contextlib import suppress

from nbdist.system.directories import restore_directory

from .files import RankFiles


class StackFile(io.FileIO):
    """A rank's stack file, held open so that it stays readable after a cleanup of TMPDIR."""

    def __init__(self, files: RankFiles) -> None:
        super().__init__(files.stack, "a+")
        self._path = files.stack

    def request_dump(self, pid: int) -> None:
        """Clears the file, and signals the rank's faulthandler to write it. Does not wait."""
        self.truncate(0)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR2)

    def read_dump(self) -> str:
        size = os.fstat(self.fileno()).st_size
        return os.pread(self.fileno(), size, 0).decode(errors="replace")

    def restore_path(self) -> None:
        """If the file has been removed, makes its path readable again, for this process only."""
        restore_directory(self._path.parent)
        with suppress(FileExistsError):
            self._path.symlink_to(f"/dev/fd/{self.fileno()}")
