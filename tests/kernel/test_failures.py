"""Exceptions, deadlocks, interrupts and deaths in a cell, as a notebook shows them."""

import textwrap
import threading

import pytest
from support import split_lines_by_rank, wait_until

JOIN_REMEDY = "If ranks run out of batches early, end the loop with nbdist.join()"


@pytest.fixture
def three_rank_kernel(kernel):
    """Checks after the test that the ranks have their variables, and that collectives work."""
    kernel.run_checked("%distributed start -n 3")
    kernel.run_checked("%%distributed\nimport os, sys, time\nr = kept = nbdist.rank()")
    yield kernel
    kernel.assert_healthy(3)
    kernel.run_checked("%%distributed\nassert kept == nbdist.rank()")


def format_cell(code, options=""):
    return f"%%distributed {options}\n{textwrap.dedent(code).strip()}"


@pytest.mark.parametrize(
    ("fault", "name"), [("1 / 0", "ZeroDivisionError"), ("sys.exit(3)", "SystemExit")]
)
def test_root_cause_precedes_one_line_for_released_peers(three_rank_kernel, fault, name):
    reply = three_rank_kernel.run(format_cell(f"if r == 1: {fault}\nnbdist.barrier()"))
    lines = reply.traceback.splitlines()
    assert (lines[0], reply.text, reply.traceback.count("Traceback")) == ("On rank 1:", "", 1)
    assert lines[-2].startswith("Released ranks 0, 2. PeerError: barrier at line 3")
    assert lines[-1].startswith(f"CellError: rank 1 raised {name}")


@pytest.mark.parametrize(
    ("code", "options", "remedy"),
    [
        ("if r < 2: nbdist.allreduce(1)", "", JOIN_REMEDY),
        ("for _ in range(4 - r // 2): nbdist.allreduce(1)", "", JOIN_REMEDY),
        (
            "nbdist.allreduce(1)",
            "--ranks 0-1",
            "The cell's --ranks excludes rank 2. Run it on all ranks, or pull its variables and "
            "run it in an ordinary cell",
        ),
    ],
)
def test_rank_that_finishes_early_is_named(three_rank_kernel, code, options, remedy):
    assert three_rank_kernel.run(format_cell(code, options)).traceback.splitlines()[-1] == (
        "CellError: ranks 0-1 raised PeerError: allreduce(sum) int at line 2 cannot complete: "
        f"rank 2 finished without making this call. {remedy}"
    )


def test_receive_cycle_is_reported_as_deadlock(three_rank_kernel):
    start_idle_thread = (
        "import threading\nthreading.Thread(target=lambda: time.sleep(999), daemon=True).start()"
    )
    three_rank_kernel.run_checked(format_cell(start_idle_thread))
    reply = three_rank_kernel.run(format_cell("nbdist.recv((r + 1) % 3)"))
    assert reply.traceback.startswith("CellError: the cell is deadlocked")
    for rank in range(3):
        assert f"rank {rank}   waiting for rank {(rank + 1) % 3} at Cell In" in reply.traceback
    assert "line 2: nbdist.recv((r + 1) % 3)" in reply.traceback


@pytest.mark.parametrize(
    "call",
    [
        "nbdist.barrier(group=groups[r])",
        "nbdist.allreduce_async(1, group=groups[r])",
        pytest.param("nbdist.allreduce_async(1, group=groups[r]).wait()", marks=pytest.mark.slow),
    ],
)
def test_crossed_groups_are_reported_as_deadlock(three_rank_kernel, call):
    reply = three_rank_kernel.run(
        format_cell(f"groups = [nbdist.new_group([0, 1]) for _ in 'ab']\nif r < 2: {call}")
    )
    assert "rank 0   waiting for rank 1" in reply.traceback
    assert "rank 1   waiting for rank 0" in reply.traceback


@pytest.mark.parametrize(
    "thread",
    [
        "Thread(target=enter_second_barrier, args=[2.5], daemon=True)",
        "Timer(2.5, enter_second_barrier)",
    ],
)
@pytest.mark.slow
def test_cycle_broken_by_thread_is_not_deadlock(three_rank_kernel, thread):
    code = f"""
        import threading
        first, second = nbdist.new_group([0, 1]), nbdist.new_group([0, 1])
        def enter_second_barrier(seconds=0):
            time.sleep(seconds)
            nbdist.barrier(group=second)
        if r == 0:
            threading.{thread}.start()
        if r == 1:
            nbdist.barrier(group=second)
        if r < 2:
            nbdist.barrier(group=first)
    """
    three_rank_kernel.run_checked(format_cell(code))


@pytest.mark.slow
def test_slow_rank_is_reported_without_error(three_rank_kernel):
    def release_ranks(reply):
        if "Still running" in reply.text:
            (three_rank_kernel.directory / "released").touch()

    code = "while r == 1 and not os.path.exists('released'): time.sleep(0.01)\nnbdist.allreduce(1);"
    text = three_rank_kernel.run_checked(format_cell(code), on_message=release_ranks).text
    assert "Still running after 10 s" in text
    assert "ranks 0, 2   waiting for rank 1 at Cell In" in text
    assert "rank 1       busy at Cell In" in text


def test_failure_is_reported_while_peers_continue(three_rank_kernel):
    def release_ranks(reply):
        if "Already rank 0 raised ZeroDivisionError" in reply.text:
            (three_rank_kernel.directory / "released").touch()

    reply = three_rank_kernel.run(
        format_cell("1 / r\nwhile not os.path.exists('released'): pass\nprint('done')"),
        release_ranks,
    )
    assert (reply.error, str(split_lines_by_rank(reply.text)).count("done")) == ("CellError", 2)


@pytest.mark.parametrize("interrupt_count", [1, 5])
@pytest.mark.parametrize(
    "busy_code",
    [
        "while True: pass",
        "time.sleep(100)",
        pytest.param("os.system('sleep 100'); time.sleep(100)", marks=pytest.mark.slow),
    ],
)
def test_interrupt_stops_all_ranks(three_rank_kernel, busy_code, interrupt_count):
    code = f"if r == 1:\n    print('ready')\n    {busy_code}\nnbdist.allreduce(1)"
    reply = three_rank_kernel.interrupt_on_output("ready", format_cell(code), interrupt_count)
    assert "KeyboardInterrupt" in reply.traceback
    assert "still running" not in reply.traceback


def test_timeout_stops_all_ranks(three_rank_kernel):
    reply = three_rank_kernel.run(
        format_cell("while r: pass\nnbdist.allreduce(1)", "--timeout 0.3")
    )
    assert reply.traceback.endswith("CellError: the cell timed out after 0.3 s")


def test_caught_interrupt_cannot_mismatch_collectives(three_rank_kernel):
    code = """
        try:
            time.sleep(100) if r else nbdist.allreduce(1)
        except (KeyboardInterrupt, nbdist.PeerError):
            print(nbdist.allreduce(100))
    """
    reply = three_rank_kernel.run(format_cell(code, "--timeout 0.3"))
    assert reply.text == ""
    assert "out of step" in reply.traceback


@pytest.mark.slow
def test_interrupt_during_startup_leaves_no_process(private_kernel):
    launcher = private_kernel.directory / "slow"
    launcher.write_text("#!/bin/sh\ntouch launched\nsleep 100\n")
    launcher.chmod(0o755)

    def interrupt_after_launch():
        wait_until((private_kernel.directory / "launched").exists)
        private_kernel.manager.interrupt_kernel()

    threading.Thread(target=interrupt_after_launch).start()
    assert private_kernel.run("%distributed start --mpiexec ./slow").error == "KeyboardInterrupt"
    assert private_kernel.process.children() == []
    private_kernel.run_checked("%distributed start -n 2")
    private_kernel.assert_healthy()


@pytest.mark.parametrize(
    ("native_call", "peer_code", "options"),
    [
        pytest.param("MPI.COMM_WORLD.Barrier()", "1 / 0", "", marks=pytest.mark.slow),
        ("MPI.COMM_WORLD.Barrier()", "pass", "--timeout 1"),
        pytest.param(
            "for _ in 'ab': ctypes.PyDLL(None).pthread_mutex_lock(mutex)",
            "1 / 0",
            "",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_rank_stuck_in_native_code_does_not_block_kernel(
    private_kernel, native_call, peer_code, options
):
    private_kernel.run_checked("%distributed start -n 2")
    code = f"""
        import ctypes
        from mpi4py import MPI
        mutex = ctypes.create_string_buffer(128)
        def block_rank():
            {native_call}
        kept = 10 + nbdist.rank()
        if nbdist.rank() == 0: block_rank()
        else: {peer_code}
    """
    traceback = private_kernel.run(format_cell(code, options)).traceback
    assert "still running on rank 0" in traceback
    assert "restart --keep a,b` starts new ranks with variables from rank 1" in traceback
    for text in (traceback, private_kernel.run_checked("%distributed stacks").text):
        assert "On rank 0:\n  Cell In[3], line 8" in text
        assert "  Cell In[3], line 6, in block_rank" in text
    assert (
        "rank 0 finished"
        in private_kernel.run(format_cell("nbdist.barrier()", "--ranks 1")).traceback
    )
    private_kernel.run_checked("%distributed restart --keep kept")
    private_kernel.assert_healthy()
    private_kernel.run_checked("%%distributed\nassert kept == 11")


@pytest.mark.parametrize(
    ("fault", "expected_fragments"),
    [
        ("ctypes.string_at(0)", ["signal 11", "Cell In[3], line 4, in crash_rank"]),
        pytest.param("os.kill(os.getpid(), 9)", ["signal 9", "memory"], marks=pytest.mark.slow),
        pytest.param(
            "ctypes.CDLL(None).__assert_fail(b'my assertion', b'f.c', 1, b'f')",
            ["signal 6", "my assertion"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_death_is_reported_and_survivors_keep_variables(private_kernel, fault, expected_fragments):
    private_kernel.run_checked("%distributed start -n 2")
    code = f"""
        import ctypes, os
        weights = 7
        def crash_rank(): {fault}
        if nbdist.rank() == 0: crash_rank()
        nbdist.barrier()
    """
    reply = private_kernel.run(format_cell(code))
    assert [
        fragment for fragment in expected_fragments if fragment not in reply.text + reply.traceback
    ] == []
    assert (
        "Released rank 1. PeerError: barrier at line 6 cannot complete: rank 0 died"
        in reply.traceback
    )
    assert "with variables from rank 1" in reply.traceback
    assert "restart" in private_kernel.run("%%distributed\n1").traceback
    private_kernel.run_checked("%distributed pull weights --rank 1")
    assert private_kernel.evaluate_expression("weights") == "7"


@pytest.mark.slow
def test_training_resumes_in_larger_world_after_death(private_kernel):
    private_kernel.run_checked("%distributed start -n 2")
    setup_code = """
        import os, torch
        model = torch.nn.Linear(1, 1, bias=False)
        opt = nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)
        model.weight.data.zero_()
        if nbdist.rank() == 0: os._exit(1)
    """
    private_kernel.run(format_cell(setup_code))
    assert (
        "Restarted with 3 ranks"
        in private_kernel.run_checked("%distributed restart -n 3 --keep model, opt").text
    )
    step = "(model.weight * nbdist.rank()).sum().backward(); opt.step(); print(model.weight.item())"
    assert (
        str(split_lines_by_rank(private_kernel.run_checked(format_cell(step)).text)).count("-1.0")
        == 3
    )


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.slow
def test_data_loader_workers_run_but_cannot_call_collectives(three_rank_kernel, start_method):
    (three_rank_kernel.directory / "dataset.py").write_text(
        textwrap.dedent("""
            import nbdist
            class Ranks:
                def __len__(self): return 2
                def __getitem__(self, index):
                    try: nbdist.allreduce(1)
                    except nbdist.NbdistError: print("refused")
                    return nbdist.rank()
        """)
    )
    code = f"""
        import dataset, torch
        options = dict(num_workers=1, multiprocessing_context={start_method!r})
        for batch in torch.utils.data.DataLoader(dataset.Ranks(), **options):
            assert nbdist.allreduce(batch).item() == 3
    """
    assert (
        str(split_lines_by_rank(three_rank_kernel.run_checked(format_cell(code)).text)).count(
            "refused"
        )
        == 6
    )


def test_fork_exits_at_end_of_cell_and_subprocess_has_separate_mpi_world(three_rank_kernel):
    code = """
        import subprocess, warnings
        with warnings.catch_warnings(action="ignore"):  # about forking a multi-threaded process
            child = os.fork()
        if child == 0: sys.exit(4)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
        singleton_code = "from mpi4py import MPI; assert MPI.COMM_WORLD.size == 1"
        subprocess.check_call([sys.executable, "-c", singleton_code])
        nbdist.barrier()
    """
    three_rank_kernel.run_checked(format_cell(code))
