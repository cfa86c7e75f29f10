"""The files by which the processes of a cluster communicate, all in a private directory.

On the kernel's host that is the cluster's directory. On another host each rank monitor has its own,
and the heartbeat server mirrors the rank's files into the cluster's.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

ENGINE_FILE = "security/ipcontroller-engine.json"
"""ipyparallel's connection file for engines."""
READY_FILE = "controller.ready"
"""Created once `ENGINE_FILE` is complete."""
SHUTDOWN_REQUEST_FILE = "shutdown.request"
"""Created by the kernel, to make the remote rank monitors kill their ranks."""
VARIABLES_FILE = "variables.json"
"""The environment variables that the launcher does not forward, one byte per character."""
STOPPING_FILE = "stopping.json"
"""Created by the kernel when it stops the cluster. Holds `[rank, pid]` for each live rank."""
EXIT_HANDLER_TIMEOUT_SECONDS = 15
"""How long the kernel, or after its death the controller, waits for those ranks to exit."""
STACK_REQUEST_SUFFIX = ".stack_request"


class RankFiles(NamedTuple):
    """The paths of one rank's files."""

    directory: Path
    rank: int

    def get_output_path(self, stream: str) -> Path:
        """Returns the file that buffers `stream`, "stdout" or "stderr", for the kernel."""
        return self.directory / f"rank-{self.rank}.{stream}"

    @property
    def stack(self) -> Path:
        """Written by faulthandler, on a crash or on SIGUSR2."""
        return self.directory / f"rank-{self.rank}.stack"

    @property
    def resource_usage(self) -> Path:
        """Holds a remote rank's latest `ResourceUsage`, as JSON."""
        return self.directory / f"rank-{self.rank}.resource_usage"

    @property
    def stack_request(self) -> Path:
        """Created by the kernel, to request a stack dump from a remote rank."""
        return self.directory / f"rank-{self.rank}{STACK_REQUEST_SUFFIX}"


def parse_rank(file_name: str) -> int:
    """Returns the rank to which a file of `RankFiles` belongs."""
    return int(file_name.removeprefix("rank-").partition(".")[0])


def get_log_path(directory: Path, process_name: str) -> Path:
    """Returns the file that receives the output of a child of the kernel, such as "launcher"."""
    return directory / f"{process_name}.log"


def write_variables(directory: Path, variables: Mapping[str, str]) -> None:
    """Latin-1 preserves the bytes, whichever file system encoding the reader has."""
    pairs = [[os.fsencode(text).decode("latin-1") for text in pair] for pair in variables.items()]
    (directory / VARIABLES_FILE).write_text(json.dumps(pairs))


def load_variables(directory: Path, *, overwrite: bool) -> None:
    """Sets the variables of `write_variables`. Without `overwrite`, only those that are unset."""
    set_variable = os.environb.__setitem__ if overwrite else os.environb.setdefault
    for name, value in json.loads((directory / VARIABLES_FILE).read_text()):
        set_variable(name.encode("latin-1"), value.encode("latin-1"))


def write_atomically(path: Path, text: str) -> None:
    temporary_path = path.with_name(f"{path.name}.tmp")
    temporary_path.write_text(text)
    temporary_path.rename(path)
