"""Helpers that several test modules share."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import psutil
import pytest
import simulated_accelerator

import nbdist
from nbdist.supervisor.launchers.settings import Settings
from nbdist.system.rank_format import parse_ranks

ROOT = Path(__file__).parent.parent


class CliqueLayout(int):
    """A rank count for a cluster that MPICH's cliques split into simulated hosts."""

    def __str__(self):
        return f"{int(self)}-in-cliques"


def create_layout_fixture():
    @pytest.fixture(
        params=[
            pytest.param(int, id="whole"),
            pytest.param(CliqueLayout, id="in-cliques", marks=pytest.mark.slow),
        ]
    )
    def layout(request):
        return request.param

    return layout


def start_cluster_on_hosts(size, spread, **options):
    """A cluster on one host, on several, or on hosts that MPICH's cliques simulate."""
    if spread != "cliques":
        return nbdist.Cluster(size, hosts=spread, **options)
    with mock.patch.dict(os.environ, MPIR_CVAR_NUM_CLIQUES=str(2 + size // 5)):
        return nbdist.Cluster(size, **options)


@contextmanager
def simulate_accelerator(device_count=4):
    """Gives it to the processes that the block starts. This one, the oracle, keeps the CPU."""
    import torch  # noqa: F401 (before it could find the simulator)

    variables = simulated_accelerator.get_environment(device_count)
    path = [*sys.path, *variables["PYTHONPATH"].split(os.pathsep)]  # which ranks inherit
    with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "path", path):
        yield


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition timed out"
        time.sleep(0.02)
    return result


def filter_alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def split_lines_by_rank(text):
    """Each rank's lines, whether they were deduplicated or not."""
    lines = {}
    for label, line in re.findall(r"^\[([\d,-]+)\] (.*)", text, re.MULTILINE):
        for rank in parse_ranks(label, 256):
            lines.setdefault(rank, []).append(line)
    return lines


def get_failures(cluster, code):
    """Runs a cell or function that must fail, and returns its failures by rank."""
    perform = cluster.run if callable(code) else cluster.execute
    with pytest.raises(nbdist.CellError) as caught:
        perform(code)
    return caught.value.failures


def assert_healthy(cluster):
    total = sum(range(100, 100 + cluster.size))
    assert cluster.run(lambda: nbdist.allreduce(100 + nbdist.rank())) == [total] * cluster.size


def run_script(source, ranks=None, under=(), hosts=None, **variables):
    """Runs a program under plain python, or under mpiexec on some ranks."""
    Path("script.py").write_text(textwrap.dedent(source))
    settings = Settings.from_options(
        ranks or 1, mpiexec=Path(sys.prefix, "bin/mpiexec"), hosts=hosts
    )
    command = [sys.executable, "script.py"]
    return subprocess.run(
        # Unlike subprocess's own limit, this one ends the ranks too.
        [
            "timeout",
            "50",
            *under,
            *(settings.build_command(*command, hosts=hosts) if ranks else command),
        ],
        env=settings.build_environment() | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def run_under_torchrun(source):
    Path("script.py").write_text(textwrap.dedent(source))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    command = ["timeout", "100", sys.executable, "-m", "torch.distributed.run", *options]
    return subprocess.run([*command, "script.py"], capture_output=True, text=True)


def read_comet_archive(directory, key):
    """The metrics in a key's offline archives as {name: [(step, value)]}, and all its messages."""
    messages = []
    for path in sorted(Path(directory).glob(f".cometml-runs/{key}*.zip"), key=os.path.getmtime):
        with zipfile.ZipFile(path) as archive:
            messages += map(json.loads, archive.read("messages.json").splitlines())
    metrics = {}
    for message in messages:
        if message["type"] == "metric_msg":
            metric = message["payload"]["metric"]
            metrics.setdefault(metric["metricName"], []).append(
                (metric["step"], metric["metricValue"])
            )
    metrics.pop("process duration", None)  # the SDK's own
    return metrics, messages


@dataclass
class Reply:
    """The messages and the error of one executed cell."""

    messages: list = field(default_factory=list)
    error: str | None = None

    def get_contents(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def text(self):
        return "".join(content["text"] for content in self.get_contents("stream"))

    @property
    def displays(self):
        """The text of each display, as it stands after its updates."""
        texts = {}
        for index, content in enumerate(self.get_contents("display_data", "update_display_data")):
            display_key = (content.get("transient") or {}).get("display_id") or index
            texts[display_key] = content["data"].get("text/plain", "")
        return list(texts.values())

    @property
    def traceback(self):
        lines = [line for content in self.get_contents("error") for line in content["traceback"]]
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(lines))


class Kernel:
    """A real Jupyter kernel with the extension loaded."""

    def __init__(self, directory, **variables):
        from jupyter_client import KernelManager

        self.directory = directory
        self.manager = KernelManager()
        self.manager.start_kernel(cwd=str(directory), env=os.environ | variables)
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(30)
        self.run_checked("%load_ext nbdist")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()

    def run(self, code, on_message=lambda reply: None):
        reply = Reply()

        def record_message(message):
            reply.messages.append(message)
            on_message(reply)

        execute_reply = self.client.execute_interactive(
            textwrap.dedent(code).strip(),
            output_hook=record_message,
            timeout=50,
            stop_on_error=False,
        )
        reply.error = execute_reply["content"].get("ename")
        return reply

    def run_checked(self, code, **options):
        reply = self.run(code, **options)
        assert reply.error is None, reply.traceback + reply.text
        return reply

    def interrupt_on_output(self, text, code, times=1):
        """Runs a cell, and interrupts it once it has printed `text`."""
        pending = [times]

        def interrupt_once(reply):
            for _ in range(pending.pop() if pending and text in reply.text else 0):
                self.manager.interrupt_kernel()

        return self.run(code, on_message=interrupt_once)

    def assert_healthy(self, size=2):
        total = self.run_checked("%%distributed\nnbdist.allreduce(100)").text
        assert split_lines_by_rank(total) == {rank: [str(100 * size)] for rank in range(size)}

    def evaluate_expression(self, expression):
        return self.run_checked(f"print({expression})").text.strip()
