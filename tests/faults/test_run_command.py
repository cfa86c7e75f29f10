"""`nbdist run`, with scripts and notebooks."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from support import filter_alive, wait_until

import nbdist
from nbdist.cli import main

RUN_COMMAND = [sys.executable, "-m", "nbdist", "run"]


def run_command(*arguments):
    command = ["timeout", "100", *RUN_COMMAND, *arguments]  # which ends the ranks too
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def write_file(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def write_notebook(name, *sources, tags_by_index=None):
    cells = [
        {
            "cell_type": "code",
            "source": source.splitlines(keepends=True),
            "metadata": {"tags": (tags_by_index or {}).get(index, [])},
        }
        for index, source in enumerate(sources)
    ]
    write_file(name, json.dumps({"cells": [{"cell_type": "markdown", "source": "# A"}, *cells]}))


def test_script_gets_options_and_arguments_and_returns_its_status():
    write_file("project/neighbor.py", "VALUE = 7")
    source = """
        import json, os, sys, nbdist, neighbor
        total = nbdist.allreduce(neighbor.VALUE)
        if nbdist.rank() == 0:
            print(json.dumps([__name__, sys.argv, total, os.environ["OMP_NUM_THREADS"]]))
        sys.exit(5 if nbdist.rank() == 2 else 0)
    """
    write_file("project/my train.py", source)
    command = ["project/my train.py", "-n", "9", "--", "a b"]
    result = run_command("-n", "3", "--threads", "4", "--hosts", "localhost:3", *command)
    assert json.loads(result.stdout) == ["__main__", command, 21, "4"]
    assert result.returncode == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected_text"),
    [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), 9)", "signal 9")],
)
def test_failed_rank_ends_script(fault, expected_text):
    source = f"import os, signal, nbdist\nif nbdist.rank() == 1: {fault}\nsignal.pause()"
    write_file("train.py", source)
    result = run_command("-n", "2", "train.py")
    assert result.returncode not in (0, 124)
    assert expected_text in result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train.py", "train.ipynb"])
def test_interrupt_ends_all_processes(name):
    source = "import nbdist, time\nopen(f'ready{nbdist.rank()}', 'w').close()\ntime.sleep(999)"
    write_file("train.py", source)
    write_notebook("train.ipynb", source)
    processes = [process := psutil.Popen([*RUN_COMMAND, "-n", "2", name], start_new_session=True)]
    try:
        wait_until(lambda: Path("ready0").exists() and Path("ready1").exists(), timeout=90)
        processes += process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) != 0
        wait_until(lambda: not filter_alive(processes))
    finally:
        for leftover in filter_alive(processes):
            leftover.kill()


@pytest.mark.slow
def test_detached_script_outlives_command_and_restarts(cluster_registry):
    source = """
        import os, sys, time, nbdist
        while not os.path.exists("proceed"):
            time.sleep(0.02)
        if nbdist.rank() == 1 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
        result = __name__, sys.argv[1:], nbdist.allreduce(1)
        sys.exit(0)
    """
    write_file("train.py", source)
    arguments = ["-i", "{x} $y", "*.py"]
    options = "-n", "2", "--name", "job", "--detach", "--max-restarts", "1"
    assert run_command(*options, "train.py", *arguments).returncode == 0
    cluster = nbdist.attach_cluster("job")
    Path("proceed").touch()
    cluster.wait()
    assert cluster.pull("result") == [("__main__", arguments, 2)] * 2

    write_file("fail.py", "raise SystemExit(3)")
    assert run_command("-n", "1", "--max-restarts", "1", "fail.py").returncode == 3


def test_notebook_runs_until_its_first_error_with_overridden_options():
    write_file("project/neighbor.py", "VALUE = 7")
    write_notebook(
        "project/train.ipynb",
        "%load_ext nbdist\n%distributed start -n 4 --threads 3",
        "%distributed start -n 4 --threads 3",
        "%%distributed --pull total@0\nimport os, neighbor\n"
        "total = nbdist.allreduce(neighbor.VALUE), os.environ['OMP_NUM_THREADS']",
        "raise KeyError",
        "open('result', 'w').write(repr(total))",
        "%%distributed\nassert nbdist.rank() == 0, 'expected failure'",
        "open('unreachable', 'w')",
        tags_by_index={3: ["raises-exception"]},
    )
    content = Path("project/train.ipynb").read_bytes()
    result = run_command("-n", "2", "project/train.ipynb")
    assert Path("project/result").read_text() == "(14, '3')", result
    assert (result.returncode, "expected failure" in result.stdout) == (1, True)
    assert "already loaded" not in result.stdout
    assert not Path("project/unreachable").exists()
    assert Path("project/train.ipynb").read_bytes() == content


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["-n", "2"], "name a script or a notebook"),
        (["--mpi-args", "-l", "absent.py"], "there is no file 'absent.py'"),
        (["-n", "0", "empty.py"], "must be from 1 to 256"),
        (["empty.ipynb"], "as a notebook"),
    ],
)
def test_invalid_command_is_explained(arguments, expected_message, capsys):
    write_file("empty.py", "")
    write_file("empty.ipynb", "")
    assert main(["run", *arguments]) == 1
    assert expected_message in capsys.readouterr().err
