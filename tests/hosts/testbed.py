"""Controls the hosts a, b and c of scripts/testbed.sh, for tests that run on its login node."""

import os
import subprocess
from contextlib import contextmanager, suppress

import psutil
from support import wait_until

_RECOVERY_BY_FAULT = {"disconnect": "reconnect", "crash": "boot"}


def _run_testbed_command(*arguments):
    return subprocess.check_output([os.environ["TESTBED"], *arguments], text=True)


def run_on_host(host, *command):
    return _run_testbed_command("run_on_host", host, *command)


@contextmanager
def inject_host_fault(fault, host):
    """Applies `fault`, "disconnect" or "crash", and restores the host after the block."""
    _run_testbed_command(f"{fault}_host", host)
    try:
        yield
    finally:
        _run_testbed_command(f"{_RECOVERY_BY_FAULT[fault]}_host", host)


@contextmanager
def resolve_name_to_loopback(host):
    """Makes the name of `host`, which may be "login", resolve to 127.0.1.1 on that host alone."""
    _run_testbed_command("add_loopback_name", host)
    try:
        yield
    finally:
        _run_testbed_command("remove_loopback_name", host)


def find_remote_processes():
    """Returns the rank monitors and ranks on all hosts."""
    commands = {p: p.info["cmdline"] or [] for p in psutil.process_iter(["cmdline"])}
    return {p for p, argv in commands.items() if argv[1:2] == ["-c"] and "remote" in argv[2]}


def _find_cluster_resources():
    file_names = [
        name for host in "abc" for name in run_on_host(host, "ls", os.environ["TMPDIR"]).split()
    ]
    return {*find_remote_processes(), *(name for name in file_names if "nbdist" in name)}


@contextmanager
def assert_no_leaks(timeout_seconds=10):
    """Asserts that the block leaves no process or temporary directory on any host."""
    initial_resources = _find_cluster_resources()
    yield
    with suppress(AssertionError):
        wait_until(lambda: _find_cluster_resources() <= initial_resources, timeout_seconds)
    assert not (leaked := _find_cluster_resources() - initial_resources), leaked
