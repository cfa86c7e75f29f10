"""`Cluster`'s Python interface: running code, transferring objects, output and shutdown."""

import os
import re
import sys
import threading

import numpy as np
import psutil
import pytest
from support import assert_healthy, filter_alive, get_failures, split_lines_by_rank, wait_until

import nbdist
from nbdist.engine.queries import has_variable


def test_ranks_form_one_mpi_world_and_keep_variables(three_rank_cluster):
    three_rank_cluster.execute(
        "from mpi4py import MPI\nx = MPI.COMM_WORLD.allgather(nbdist.rank())"
    )
    three_rank_cluster.execute("x = (x, MPI.COMM_WORLD.rank)")
    assert three_rank_cluster.pull("x") == [([0, 1, 2], rank) for rank in range(3)]
    assert three_rank_cluster.pull("x", rank=1) == ([0, 1, 2], 1)


@pytest.mark.slow
def test_ranks_inherit_interpreter_path_and_working_directory(tmp_path, monkeypatch):
    (tmp_path / "léb").mkdir()
    (tmp_path / "léb/helper.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path / "léb")
    with nbdist.Cluster(2, threads=3) as cluster:
        properties = cluster.run(
            lambda: (sys.executable, sys.path, os.getcwd(), os.environ["OMP_NUM_THREADS"])
        )
        assert properties == [(sys.executable, sys.path, str(tmp_path), "3")] * 2
        assert cluster.run(lambda: __import__("helper").ANSWER) == [42, 42]


@pytest.mark.one_host
def test_torchrun_variables_are_set(two_rank_cluster):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
    first, second = two_rank_cluster.run(lambda: [os.environ[name] for name in names])
    assert first[:5] == ["0", "0", "2", "2", "127.0.0.1"]
    assert second == ["1", "1", *first[2:]]


def test_pushed_objects_are_writable_copies(two_rank_cluster):
    class Local:
        scale = 3

    data = np.arange(3)
    two_rank_cluster.push(data=data, instance=Local())
    two_rank_cluster.execute("data *= instance.scale + nbdist.rank()")
    assert [pulled.tolist() for pulled in two_rank_cluster.pull("data")] == [[0, 3, 6], [0, 4, 8]]
    assert data.tolist() == [0, 1, 2]


def test_round_tripped_class_keeps_rank_globals(two_rank_cluster):
    two_rank_cluster.execute("P = 1\nclass M:\n    def f(self): return P\nm = M()")
    two_rank_cluster.push(m=two_rank_cluster.pull("m", rank=0))
    two_rank_cluster.execute("P = 2\nseen = M().f()")
    assert two_rank_cluster.pull("seen") == [2, 2]


def test_unpicklable_variable_is_named_and_aborts_push(two_rank_cluster):
    with pytest.raises(TypeError, match=r"^lock cannot be pickled"):
        two_rank_cluster.push(fine=1, lock=threading.Lock())
    with pytest.raises(nbdist.CellError, match="name 'fine' is not defined"):
        two_rank_cluster.pull("fine")


def test_run_passes_arguments_and_options_select_ranks(three_rank_cluster):
    assert three_rank_cluster.run(lambda a, b: a + b * nbdist.rank(), 1, b=10) == [1, 11, 21]
    assert three_rank_cluster.options(ranks=[2, 0]).run(nbdist.rank) == [0, 2]
    with pytest.raises(ValueError, match="from 0 to 2"):
        three_rank_cluster.options(ranks=[3])


def test_output_is_labelled_by_rank(two_rank_cluster, capsys):
    two_rank_cluster.execute(
        "import sys\nprint('out')\nprint('err', end='', file=sys.stderr)\n40 + 2"
    )
    out, err = capsys.readouterr()
    assert split_lines_by_rank(out) == {0: ["out", "42"], 1: ["out", "42"]}
    assert split_lines_by_rank(err) == {0: ["err"], 1: ["err"]}


@pytest.mark.parametrize(
    "code",
    [
        "exit()",
        "import sys; sys.exit(3)",
        "input()",
        "class E(Exception): __str__ = None\nraise E",
        "def f(:",
    ],
)
def test_cell_cannot_exit_or_block_rank(two_rank_cluster, code):
    assert list(get_failures(two_rank_cluster, code)) == [0, 1]
    assert_healthy(two_rank_cluster)


def test_native_and_subprocess_output_is_captured(two_rank_cluster, capsys):
    two_rank_cluster.options(ranks=[1]).execute(
        "import os\nos.write(1, b'raw\\n')\n_ = os.system('echo shell >&2')"
    )
    assert capsys.readouterr() == ("[1] raw\n", "[1] shell\n")


@pytest.mark.parametrize(
    "code",
    ["with open(os.devnull, 'w') as sys.stdout: pass", "sys.stdout = None", "sys.stdout.close()"],
)
def test_broken_stdout_is_restored(two_rank_cluster, capsys, code):
    two_rank_cluster.execute(f"import os, sys\n{code}")
    two_rank_cluster.options(ranks=[0]).execute("print('back')")
    assert capsys.readouterr().out == "[0] back\n"


def test_broken_repr_does_not_fail_cell(two_rank_cluster, capsys):
    two_rank_cluster.execute(
        "class BrokenRepr:\n    def _repr_html_(self): 1 / 0\n"
        "display(BrokenRepr()); nbdist.barrier()"
    )
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.slow
def test_output_between_cells_is_bounded(private_cluster, tmp_path, capsys):
    flood_command = "until [ -e go ]; do sleep 0.01; done; yes $(printf %0999d) | head -n 9000"
    private_cluster.options(ranks=[0]).execute(
        f"import subprocess\nchild = subprocess.Popen({flood_command!r}, shell=True)"
    )
    (tmp_path / "go").touch()
    tracker = private_cluster._service.supervisor._router._output_tracker
    wait_until(lambda: tracker.idle_character_count > 1_000_000)
    private_cluster.options(ranks=[1]).execute("pass")
    assert "output between cells was dropped" in capsys.readouterr().out


def test_output_of_dying_ranks_is_shown_exactly_once(private_cluster, capsys):
    """Rank 0 dies just after its output was sent, and rank 1 with most of its output unsent."""
    code = """
        import os, time
        rank = nbdist.rank()
        def write_lines(start, stop):
            os.write(1, "".join(f"<{rank}:{index}>\\n" for index in range(start, stop)).encode())
        write_lines(0, 10)
        display("a display sends the text before it")
        time.sleep(0.02)
        write_lines(10, 50_000 if rank else 20)
        os._exit(1)
    """
    failures = get_failures(private_cluster, code)
    output = capsys.readouterr().out
    for rank, line_count in enumerate([20, 50_000]):
        indexes = list(map(int, re.findall(rf"<{rank}:(\d+)>", output + failures[rank].traceback)))
        loss = re.search(r"\((\d+) bytes of stdout were lost", failures[rank].traceback)
        if not (loss and private_cluster.settings.hosts):
            assert indexes == list(range(line_count))
            continue
        # Another host reports only the last 4 kB of what was unsent, and the size of the gap.
        gap = sorted(set(range(line_count)) - set(indexes))
        assert indexes == [*range(gap[0]), *range(gap[-1] + 1, line_count)]
        assert 10 <= gap[0] <= gap[-1] < line_count - 300
        gap_bytes = sum(len(f"<{rank}:{index}>\n") for index in gap)
        assert int(loss[1]) == pytest.approx(gap_bytes, abs=20)  # lines may be cut at both ends


def test_stacks_are_readable_from_another_thread(two_rank_cluster, tmp_path):
    code = (
        f"import os, time\nwhile not os.path.exists({str(tmp_path / 'seen')!r}): time.sleep(0.01)"
    )
    cell = threading.Thread(target=two_rank_cluster.execute, args=[code])
    cell.start()
    try:
        wait_until(lambda: "line 2: while not" in two_rank_cluster.stacks().get(1, ""))
    finally:
        (tmp_path / "seen").touch()
        cell.join()
    assert two_rank_cluster.stacks() == {}


@pytest.mark.one_host
@pytest.mark.slow
def test_no_port_is_open_and_directory_is_private(private_cluster):
    launcher = psutil.Process(private_cluster.status()[0].pid).parent().parent()
    directory = private_cluster._service.supervisor.processes.directory
    processes = [
        p
        for p in psutil.Process().children(recursive=True)
        if str(directory) in " ".join(p.cmdline())
    ]
    assert launcher in processes
    assert [c for process in processes for c in process.net_connections("inet")] == []
    assert directory.stat().st_mode & 0o077 == 0


def test_stop_flushes_files_and_removes_processes(tmp_path):
    existing_processes = set(psutil.Process().children(recursive=True))
    with nbdist.Cluster(2) as cluster:
        cluster.execute(
            "import subprocess\nchild = subprocess.run('sleep 100 &', shell=True)\n"
            "file = open(f'{nbdist.rank()}.txt', 'w')\nfile.write('kept')\n"
            "loop = [file]; loop.append(loop)"
        )
        processes = set(psutil.Process().children(recursive=True)) - existing_processes
        directory = cluster._service.supervisor.processes.directory
        names = [process.name() for process in processes]
    assert "sleep" in names
    assert filter_alive(processes) == []
    assert not directory.exists()
    assert (tmp_path / "1.txt").read_text() == "kept"
    with pytest.raises(nbdist.ClusterError, match="stopped"):
        cluster.execute("1")


def test_background_job_holds_ranks_and_reports_its_error(two_rank_cluster, tmp_path):
    errors, release_file = [], tmp_path / "released"
    code = f"import os, time\nwhile not os.path.exists({str(release_file)!r}): time.sleep(0.01)\n"
    two_rank_cluster.execute_in_background(code + "1 / nbdist.rank()", then=errors.append)
    try:
        wait_until(lambda: {status.state for status in two_rank_cluster.status()} == {"busy"})
        with pytest.raises(nbdist.ClusterError, match="a background cell is still running"):
            two_rank_cluster.push(x=1)
    finally:
        release_file.touch()
    with pytest.raises(nbdist.CellError) as caught:
        two_rank_cluster.wait()
    assert errors == [caught.value]


def test_latest_cell_can_be_inspected_after_internal_jobs(two_rank_cluster, monkeypatch, capsys):
    get_failures(two_rank_cluster, "def divide(x): 1 / (x - 71)\ndivide(70 + nbdist.rank())")
    two_rank_cluster.push(unrelated=1)
    assert two_rank_cluster.query_idle_rank(has_variable, "unrelated") is True
    assert two_rank_cluster.export_trace().exists()
    states = [activity.state for activity in two_rank_cluster.activity().values()]
    assert states == ["finished", "failed"]
    commands = iter(["p x * 2", "quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(commands))
    two_rank_cluster.debug()
    assert "[1] 142" in capsys.readouterr().out
