"""Starts a Jupyter kernel in a temporary directory."""

import os
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jupyter_client.manager import run_kernel


@contextmanager
def start_kernel() -> Iterator[Callable[..., float]]:
    """Yields `run_cell(code, on_message)`, which returns the seconds from request to reply."""
    with tempfile.TemporaryDirectory() as directory:
        path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        variables = {
            "PATH": path,
            "IPYTHONDIR": directory,
            "NBDIST_HOME": directory,
            "UCX_TLS": "self,sm",
        }
        arguments = ["--log-level=ERROR"]
        with run_kernel(
            cwd=directory, env=os.environ | variables, extra_arguments=arguments
        ) as kernel:

            def run_cell(code: str, on_message: Callable[[Any], None] = lambda _: None) -> float:
                start_time = time.perf_counter()
                reply = kernel.execute_interactive(code, output_hook=on_message, timeout=120)
                if reply["content"]["status"] != "ok":
                    raise RuntimeError(reply["content"])
                return time.perf_counter() - start_time

            yield run_cell


def capture_output(run_cell: Callable[..., float], code: str) -> str:
    """Runs `code` through `run_cell`, and returns the text that it printed."""
    messages: list[Any] = []
    run_cell(code, messages.append)
    return "".join(message["content"].get("text", "") for message in messages)
