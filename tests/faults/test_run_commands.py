"""`nbdist runs` and `nbdist watch`, in a pipe and in a terminal."""

import os
import re
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager

import pytest

import nbdist
from nbdist.cli import main

NAME = "a\x1b[31m\x07\n名"
WRITER = f"""
import nbdist
nbdist.start_run({NAME!r})
for value in range(50):
    nbdist.log({{{NAME!r}: value}})
input()
"""


@contextmanager
def start_python(*arguments, **options):
    environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, env=environment | {"TERM": "xterm"}, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, text):
    data = b""
    while text.encode() not in data:
        data += os.read(descriptor, 4096) or pytest.fail(f"{text!r} is not in {data!r}")
    return data.decode(errors="ignore")


def test_runs_are_listed_with_filters(capsys):
    def run_command(*arguments):
        status, output = main(arguments), capsys.readouterr()
        return status, output.out + output.err

    assert "There is no run" in run_command("runs")[1]
    for name, lr in (NAME, 0.1), ("second", 0.01):
        with nbdist.start_run(name, params={"lr": lr, NAME: name}):
            nbdist.log({NAME: lr})
    lines = run_command("runs")[1].splitlines()
    assert len(lines) == 3
    assert all(map(str.isprintable, lines))
    _, text = run_command("runs", "--param", "lr = 1e-2", "--name", "S*", "--status", "Finished")
    assert [line.split()[:2] for line in text.splitlines()[1:]] == [["2", "second"]]
    assert run_command("runs", "--status", "done")[0] == 1
    status, text = run_command("watch", "2")
    assert (status, text.splitlines()[-1]) == (0, "The run finished.")
    assert "0.01" in text
    assert run_command("watch", "absent")[0] == 1


@pytest.mark.slow
def test_watch_follows_run_until_its_writer_is_killed():
    controller, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (10, 50))
    watch = "-m", "nbdist", "watch"
    with (
        open(controller),
        open(terminal),
        start_python(*watch, stdout=terminal) as watcher,
        start_python(*watch, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as piped_watcher,
    ):
        read_until(controller, "Waiting for a run")
        with start_python("-c", WRITER, stdin=subprocess.PIPE):
            screen = read_until(controller, "█")
            assert "\x1b" not in read_until(piped_watcher.stdout.fileno(), "step 49  rank 0: 49")
            piped_watcher.send_signal(signal.SIGINT)
            assert (piped_watcher.communicate()[1], piped_watcher.returncode) == (b"", 130)
        screen += read_until(controller, "was killed")
        assert watcher.wait() == 1
    lines = re.sub(r"\x1b\[\d+F\x1b\[J", "", screen).splitlines()
    assert all(line.isprintable() and len(line) < 50 for line in lines[1:-1])


def test_untidy_arguments_are_understood_or_refused(capsys):
    with nbdist.start_run("tidy", params={"lr": 0.1, "sizes": [1, 2]}):
        nbdist.log(loss=1.0)
    for text in "sizes=1,2, lr=0.1", "lr == 0.1,":
        assert main(["runs", "--param", text]) == 0
        assert "tidy" in capsys.readouterr().out.split()
    with pytest.raises(SystemExit):
        main(["runs", "--param", "lr<=0.1"])
    assert main(["export", "tidy", "-o", "pages/"]) == 0
    assert os.listdir("pages") == ["runs.html"]
