"""A rank never waits for a peer that cannot arrive, and no stale call pairs with a later one."""

import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest
from support import CliqueLayout, assert_healthy, create_layout_fixture, get_failures, wait_until

import nbdist

parametrize_length = pytest.mark.parametrize("length", [1, 1_000_000])


layout = create_layout_fixture()


@parametrize_length
def test_exception_releases_peers_with_data_intact(three_rank_cluster, length):
    three_rank_cluster.push(x=np.ones(length))
    failures = get_failures(
        three_rank_cluster, "assert nbdist.rank() != 1\nnbdist.allreduce(x, inplace=True)"
    )
    assert {rank: f.name for rank, f in failures.items()} == {
        0: "PeerError",
        1: "AssertionError",
        2: "PeerError",
    }
    assert "at line 2 cannot complete: rank 1 raised an exception" in failures[0].message
    assert all((x == 1).all() for x in three_rank_cluster.pull("x"))
    assert_healthy(three_rank_cluster)


def test_finished_or_excluded_rank_releases_peers(three_rank_cluster):
    for cluster, code in [
        (three_rank_cluster, "if nbdist.rank() == 0: nbdist.allreduce(1)"),
        (three_rank_cluster.options(ranks=[0]), "nbdist.allreduce(1)"),
    ]:
        [(rank, failure)] = get_failures(cluster, code).items()
        assert (rank, failure.name) == (0, "PeerError")
        assert "finished without making this call" in failure.message
        assert_healthy(three_rank_cluster)


@pytest.mark.parametrize(
    ("call", "other_call"),
    [
        ("allreduce(np.ones(4, 'f4'))", "allreduce(np.ones(4, 'i4'))"),
        ("allreduce(np.ones((2, 3)))", "allreduce(np.ones((3, 2)))"),
        ("allreduce(np.ones(1))", "allreduce(np.ones(1_000_000))"),
        ("allreduce(np.ones(1), 'min')", "allreduce(np.ones(1), 'max')"),
        ("allreduce(np.ones(1), 'mean')", "allreduce(np.ones(1, int), 'mean')"),
        ("allreduce(np.ones(1))", "allreduce([np.ones(1)])"),
        ("allreduce({'a': 1})", "allreduce({'b': 1})"),
        ("allreduce([[1], [2, 3]])", "allreduce([[1, 2], [3]])"),
        ("allreduce(1)", "broadcast(1)"),
        ("broadcast(1, 0)", "broadcast(1, 2)"),
        ("barrier(name='a')", "barrier(name='b')"),
        ("allgather(np.ones((2, 3)))", "allgather(np.ones((3, 2)))"),
        ("allgather(np.ones(1))", "allgather(1.0)"),
        ("alltoall(np.ones(3))", "reduce_scatter(np.ones(3))"),
        ("reduce_scatter(np.ones(3))", "reduce_scatter(np.ones(4))"),
        ("allreduce(1)", "allreduce_async(1.5).wait()"),
        ("broadcast(1)", "join()"),
        ("buffer(4, 'f4')", "buffer(5, 'f4')"),
        ("allgather_object(1)", "broadcast_object(1)"),
    ],
)
def test_mismatch_error_shows_both_calls(three_rank_cluster, call, other_call):
    code = f"import numpy as np\nif nbdist.rank() != 1: nbdist.{call}\nelse: nbdist.{other_call}"
    failures = get_failures(three_rank_cluster, code)
    assert [failure.name for failure in failures.values()] == ["MismatchError"] * 3
    _, first, second, _ = failures[2].message.splitlines()
    assert first.startswith(f"  ranks 0, 2   {call.partition('(')[0]}")
    assert second.startswith(
        f"  rank 1       {other_call.partition('(')[0].removesuffix('_async')}"
    )
    assert (first[-6:], second[-6:]) == ("line 2", "line 3")
    assert_healthy(three_rank_cluster)


@pytest.mark.parametrize(
    ("rank_1_value", "errors"),
    [(1.5, ["MismatchError"] * 2), ("text", ["PeerError", "TypeError"])],
)
def test_ranks_stay_in_sync_after_caught_error(two_rank_cluster, rank_1_value, errors):
    def run_on_rank():
        try:
            nbdist.allreduce(rank_1_value if nbdist.rank() else 1)
        except Exception as error:
            return type(error).__name__, nbdist.allreduce(100)

    assert two_rank_cluster.run(run_on_rank) == [(error, 200) for error in errors]


@parametrize_length
def test_aborted_call_leaves_no_partial_result(two_rank_cluster, length):
    """Rank 0 enters the call and aborts it before rank 1 enters."""

    def run_on_rank():
        x = np.ones(length)
        nbdist.barrier()
        if nbdist.rank() == 0:
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            os.close(os.open(fifo_path, os.O_RDONLY))
        try:
            nbdist.allreduce(x, inplace=True)
        except (ZeroDivisionError, nbdist.PeerError) as error:
            if nbdist.rank() == 0:
                os.close(os.open(fifo_path, os.O_WRONLY))
                with pytest.raises(nbdist.NbdistError, match="out of step"):
                    nbdist.allreduce(x)
            return type(error).__name__, set(x)
        return None, set(x)

    os.mkfifo(fifo_path := os.path.abspath("fifo_path"))
    expected_on_rank_1 = (
        (None, {2}) if length == 1 else ("PeerError", {1})
    )  # a small input was fully sent
    assert two_rank_cluster.run(run_on_rank) == [("ZeroDivisionError", {1}), expected_on_rank_1]
    assert_healthy(two_rank_cluster)


@pytest.mark.parametrize("layout", [int, CliqueLayout], ids=["one-host", "in-cliques"])
@pytest.mark.parametrize(
    "call",
    [
        "barrier(group=group)",
        pytest.param("allreduce_async(1, group=group).wait()", marks=pytest.mark.slow),
    ],
)
def test_crossed_groups_are_detected_as_deadlock(two_rank_cluster, call):
    code = f"group = [nbdist.new_group([0, 1]) for _ in 'ab'][nbdist.rank()]\nnbdist.{call}"
    with pytest.raises(nbdist.CellError, match=r"(?s)deadlocked.*rank 1 +waiting for rank 0"):
        two_rank_cluster.options(timeout=20).execute(code)
    assert_healthy(two_rank_cluster)


@pytest.mark.slow
def test_wait_with_timeout_is_not_deadlock(two_rank_cluster):
    """Rank 0's asynchronous call is in a cycle, which rank 0 breaks after its barrier times out."""

    def run_on_rank():
        first, second, unused = (nbdist.new_group([0, 1]) for _ in range(3))
        if nbdist.rank() == 0:
            handle = nbdist.allreduce_async(1, group=first)
            with pytest.raises(nbdist.PeerError, match="timed out"):
                nbdist.barrier(group=unused, timeout=2.5)
            nbdist.barrier(group=second)
            return handle.wait()
        nbdist.barrier(group=second)
        return nbdist.allreduce(1, group=first)

    assert two_rank_cluster.run(run_on_rank) == [2, 2]


def test_slow_peer_is_not_error(two_rank_cluster):
    def run_on_rank():
        time.sleep(1.5 * nbdist.rank())
        return nbdist.allreduce(1)

    assert two_rank_cluster.run(run_on_rank) == [2, 2]


def test_barrier_timeout_names_absent_ranks_and_fails_on_all(three_rank_cluster, tmp_path):
    def run_on_rank():
        nbdist.barrier()
        if nbdist.rank():
            wait_until((tmp_path / "late").exists)
        try:
            nbdist.barrier(timeout=0.1 if nbdist.rank() == 0 else None)
        finally:
            (tmp_path / "late").touch()

    failures = get_failures(three_rank_cluster, run_on_rank)
    assert [failure.name for failure in failures.values()] == ["PeerError"] * 3
    assert "timed out: ranks 1-2 did not come" in failures[0].message


def test_cell_timeout_stops_ranks_in_python_and_in_collective(two_rank_cluster):
    with pytest.raises(nbdist.CellError, match=r"timed out after 0\.3 s"):
        two_rank_cluster.options(timeout=0.3).execute(
            "while nbdist.rank(): pass\nnbdist.allreduce(1)"
        )
    assert_healthy(two_rank_cluster)


@pytest.mark.parametrize("call", ["allreduce", "allreduce_async"])
def test_stale_thread_is_rejected(two_rank_cluster, call):
    two_rank_cluster.execute(
        "import threading\ngo, errors = threading.Event(), []\n"
        f"def step():\n    go.wait()\n    try: nbdist.{call}(1)\n"
        "    except nbdist.NbdistError as error: errors.append(str(error))\n"
        "thread = threading.Thread(target=step); thread.start()"
    )
    two_rank_cluster.execute(
        "if nbdist.rank(): go.set(); thread.join()\ntotal = nbdist.allreduce(100); go.set()"
    )
    assert two_rank_cluster.pull("total") == [200, 200]
    assert "left over from an earlier cell" in two_rank_cluster.pull("errors", rank=1)[0]


@pytest.mark.parametrize("call", ["allreduce", "broadcast", "reduce_scatter", "allreduce_async"])
def test_memory_error_does_not_pair_next_call_with_peers(two_rank_cluster, call):
    def run_on_rank():
        if nbdist.rank() == 0:
            with pytest.raises(MemoryError):
                getattr(nbdist, call)(np.broadcast_to(1.0, 2**55))
        getattr(nbdist, call.removesuffix("_async"))(np.ones(2))

    assert get_failures(two_rank_cluster, run_on_rank)[1].name == "PeerError"


def test_mismatch_error_shows_difference_in_long_container(two_rank_cluster):
    failures = get_failures(
        two_rank_cluster,
        "nbdist.allreduce({k: 1j if k == 50 + nbdist.rank() else 1 for k in range(100)})",
    )
    _, first, second, _ = failures[0].message.splitlines()
    assert ("50: complex" in first, "51: complex" in second, len(first) < 200) == (True,) * 3


def test_forked_process_is_rejected(two_rank_cluster):
    def run_on_rank():
        # Python warns about any fork of a process that has threads, as a rank does.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child_pid = os.fork()
        if child_pid == 0:
            try:
                nbdist.allreduce(5)
            except nbdist.NbdistError as error:
                os._exit(7 if "fork" in str(error) else 1)
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), nbdist.allreduce(1)

    assert two_rank_cluster.run(run_on_rank) == [(7, 2), (7, 2)]


def test_second_thread_is_rejected(two_rank_cluster):
    def run_on_rank():
        if nbdist.rank():
            os.close(os.open(fifo_path, os.O_RDONLY))
            return nbdist.allreduce(1)
        results = []

        def call_allreduce():
            try:
                results.append(nbdist.allreduce(1))
            except nbdist.NbdistError as error:
                results.append("another thread" in str(error))
                os.close(os.open(fifo_path, os.O_WRONLY))

        thread = threading.Thread(target=call_allreduce)
        thread.start()
        call_allreduce()
        thread.join()
        return results

    os.mkfifo(fifo_path := os.path.abspath("fifo_path"))
    assert two_rank_cluster.run(run_on_rank) == [[True, 2], 2]


@pytest.mark.slow
def test_rank_formatting_traceback_is_not_reported_as_stuck(two_rank_cluster):
    cell = """
        import functools, time
        class SlowError(Exception):
            __str__ = functools.cache(lambda _: time.sleep(3.5) or "formatted")
        try:
            time.sleep(30)
        finally:
            raise SlowError
    """
    failures = get_failures(two_rank_cluster.options(timeout=0.3), cell)
    assert [failure.message for failure in failures.values()] == ["formatted"] * 2
