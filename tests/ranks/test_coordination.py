"""Groups, point-to-point messages, asynchronous calls, join, seed and rank_zero_first."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_healthy, create_layout_fixture, get_failures, wait_until

import nbdist
from nbdist.collectives import world
from nbdist.collectives.blocked_threads import call_with_lock, is_thread_blocked
from nbdist.collectives.executor import Handle
from nbdist.collectives.messages import get_direction_group
from nbdist.collectives.point_to_point import ReceiveHandle, get_mailbox

layout = create_layout_fixture()


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.sets(st.integers(0, 3), min_size=1), min_size=1, max_size=4), st.booleans())
def test_overlapping_groups_run_concurrently_on_threads(
    get_shared_cluster, memberships, non_members_call
):
    def run_collectives(group):
        x = np.full(50_000, nbdist.rank())
        totals = {
            nbdist.allreduce(x + step, group=group)[-1] - step * group.size for step in range(20)
        }
        last = nbdist.broadcast(nbdist.rank(), group.ranks[-1], group=group)
        return totals, last, nbdist.allgather(nbdist.rank(), group=group).tolist()

    def run_on_rank():
        requested = [ranks for ranks in memberships if non_members_call or nbdist.rank() in ranks]
        groups = [group for group in map(nbdist.new_group, requested) if group.rank >= 0]
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(run_collectives, groups))

    for rank, results in enumerate(get_shared_cluster(4).run(run_on_rank)):
        rank_memberships = [ranks for ranks in memberships if rank in ranks]
        assert results == [({sum(ranks)}, max(ranks), sorted(ranks)) for ranks in rank_memberships]


def test_group_persists_across_cells_and_rejects_non_members(three_rank_cluster):
    three_rank_cluster.execute("group = nbdist.new_group([2, 0])")
    three_rank_cluster.options(ranks=[0, 2]).execute(
        "total = nbdist.allreduce(nbdist.rank() + 1, group=group)"
    )
    assert three_rank_cluster.pull("total", rank=2) == 4
    [(rank, failure)] = get_failures(three_rank_cluster, "nbdist.barrier(group=group)").items()
    assert (rank, failure.message) == (1, "rank 1 is not in the group of ranks 0, 2")


def test_rank_and_default_group_derive_from_current_world(three_rank_cluster):
    def run_on_rank():
        original, group = world.get_world(), nbdist.new_group([1, 2])
        if group.rank < 0:
            return None
        world.current_world = group
        try:
            placement = nbdist.local_rank(), nbdist.local_size()
            assert placement == ((0, 1) if group.spans_hosts else (group.rank, 2))
            return nbdist.rank(), nbdist.size(), nbdist.allreduce(1)
        finally:
            world.current_world = original

    assert three_rank_cluster.run(run_on_rank) == [None, (0, 2, 2), (1, 2, 2)]


def test_different_member_lists_are_mismatch(three_rank_cluster):
    failures = get_failures(
        three_rank_cluster, "nbdist.new_group([0, 1] if nbdist.rank() else [0, 1, 2])"
    )
    assert "rank 1   new_group([0, 1])" in failures[0].message


def test_two_receives_are_mismatch(two_rank_cluster):
    failures = get_failures(two_rank_cluster, "nbdist.recv(1 - nbdist.rank())")
    assert "rank 1   recv(source=0)" in failures[0].message


def test_two_sends_are_mismatch(two_rank_cluster):
    failures = get_failures(two_rank_cluster, "nbdist.send(1, 1 - nbdist.rank())")
    assert [failure.name for failure in failures.values()] == ["MismatchError"] * 2
    assert "rank 1   send(to=0)   line 1" in failures[0].message


def test_invalid_send_fails_recv_and_keeps_ranks_in_sync(two_rank_cluster):
    def run_on_rank():
        if nbdist.rank() == 0:
            with pytest.raises(TypeError, match="not str"):
                nbdist.send("text", 1)
            return nbdist.send(7, 1)
        with pytest.raises(nbdist.PeerError, match="rank 0 could not make the call"):
            nbdist.recv(0)
        return nbdist.recv(0)

    assert two_rank_cluster.run(run_on_rank) == [None, 7]


def test_blocking_send_and_recv_use_no_executor(two_rank_cluster):
    def run_on_rank():
        group = get_direction_group(world.get_world().host, 0, 1)
        group.executor = None  # an earlier test may have started one
        received = nbdist.recv(0) if nbdist.rank() else nbdist.send(list(range(500)), 1)
        return received, group.executor

    assert two_rank_cluster.run(run_on_rank) == [(None, None), (list(range(500)), None)]


@pytest.mark.parametrize("length", [3, 300_000])
@pytest.mark.parametrize("is_posted_early", [False, True])
@pytest.mark.parametrize("is_sent_early", [False, True])
def test_send_and_recv_interleave_with_asynchronous_messages(
    two_rank_cluster, tmp_path, length, is_posted_early, is_sent_early
):
    """`send` also still waits for `recv` while a posted receive reads from the same peer."""

    def run_on_rank():
        mailbox, tag = get_mailbox(world.get_world().host), (1, 2)
        if nbdist.rank() == 0:
            if is_sent_early:
                mailbox.send(np.full(length, 1.0), 1, tag)
            nbdist.send(np.full(length, 2), 1)
            assert (tmp_path / "receiving").exists()
            if not is_sent_early:
                mailbox.send(np.full(length, 1.0), 1, tag)
            return None
        handle = ReceiveHandle(buffer := np.zeros(length), [0], tag, lambda: None)
        if is_posted_early:
            mailbox.receive(handle)
        time.sleep(0.05)
        (tmp_path / "receiving").touch()
        received = nbdist.recv(0)
        if not is_posted_early:
            mailbox.receive(handle)
        handle.wait()
        return set(buffer), set(received)

    assert two_rank_cluster.run(run_on_rank) == [None, ({1}, {2})]


def test_send_waits_for_recv(two_rank_cluster, tmp_path):
    def run_on_rank():
        if nbdist.rank() == 0:
            nbdist.send(1, 1)
            return (tmp_path / "receiving").exists()
        time.sleep(0.2)
        (tmp_path / "receiving").touch()
        return nbdist.recv(0)

    assert two_rank_cluster.run(run_on_rank) == [True, 1]


def test_asynchronous_call_progresses_while_python_computes(two_rank_cluster, tmp_path):
    def run_on_rank():
        x = np.ones(5_000_000)
        if nbdist.rank() == 1:
            wait_until((tmp_path / "submitted").exists)
            return nbdist.allreduce(x)[-1]
        handle = nbdist.allreduce_async(x)
        x[:] = 100  # the input was copied
        assert not handle.done()
        (tmp_path / "submitted").touch()
        while not handle.done():
            pass
        return handle.wait()[-1]

    assert two_rank_cluster.run(run_on_rank) == [2, 2]


@settings(max_examples=30)
@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), max_size=12))
def test_asynchronous_and_blocking_calls_pair_in_program_order(three_rank_cluster, plan):
    def run_on_rank():
        arrays = [np.full(9, number) for number in range(len(plan))]
        for x, is_async in zip(arrays, plan, strict=True):
            allreduce = nbdist.allreduce_async if is_async[nbdist.rank()] else nbdist.allreduce
            allreduce(x, inplace=True)
        nbdist.barrier()
        return [x[0] for x in arrays]

    assert three_rank_cluster.run(run_on_rank) == [[3 * number for number in range(len(plan))]] * 3


def test_handle_finishes_before_cell_ends(two_rank_cluster):
    two_rank_cluster.execute(
        "import time\ntime.sleep(0.2 * nbdist.rank())\nhandle = nbdist.allreduce_async(1)"
    )
    two_rank_cluster.execute("assert handle.done() and handle.wait() == 2")
    unmatched = "if nbdist.rank() == 0:\n    handle = nbdist.allreduce_async(1)"
    assert "at line 2 cannot complete" in get_failures(two_rank_cluster, unmatched)[0].message
    get_failures(two_rank_cluster, f"{unmatched}; 1 / 0\ntime.sleep(0.2)")
    two_rank_cluster.options(ranks=[0]).execute("assert handle.done()")
    assert_healthy(two_rank_cluster)


def test_only_waits_without_timeout_count_as_blocked():
    handle, lock, blocked_under_lock = Handle(), threading.Lock(), []

    def record_state():
        blocked_under_lock.append(is_thread_blocked(threading.current_thread()))

    threads = [
        threading.Thread(target=handle.done, args=[30]),
        threading.Thread(target=handle.wait),
        threading.Thread(target=call_with_lock, args=[lock, record_state]),
    ]
    try:
        with lock:
            for thread in threads:
                thread.start()
            wait_until(lambda: all(map(is_thread_blocked, threads[1:])))
            assert not is_thread_blocked(threads[0])
    finally:
        handle.set_finished()
    for thread in threads:
        thread.join()
    assert blocked_under_lock == [False]
    assert not any(map(is_thread_blocked, threads))


def test_second_thread_is_rejected_during_asynchronous_call(two_rank_cluster, tmp_path):
    def run_on_rank():
        if nbdist.rank():
            wait_until((tmp_path / "tried").exists)
            return nbdist.allreduce(1)
        handle = nbdist.allreduce_async(1)
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(nbdist.allreduce, 5).exception()
        (tmp_path / "tried").touch()
        return handle.wait(), "another thread" in str(error)

    assert two_rank_cluster.run(run_on_rank) == [(2, True), 2]


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 4), min_size=4, max_size=4),
    st.sampled_from(["sum", "mean", "min", "max", "prod"]),
    st.booleans(),
)
def test_allreduce_excludes_joined_ranks(get_shared_cluster, counts, op, is_async):
    def run_on_rank():
        x = np.array(nbdist.rank() + 2.0)
        call = nbdist.allreduce_async if is_async else nbdist.allreduce
        results = [call(x, op) for _ in range(counts[nbdist.rank()])]
        last = nbdist.join()
        return [float(r.wait() if is_async else r) for r in results], last, nbdist.allreduce(1)

    active = [[rank + 2 for rank in range(4) if counts[rank] > step] for step in range(max(counts))]
    expected = [getattr(np, op)(values) for values in active]
    last = max(range(4), key=lambda rank: (counts[rank], rank))
    assert get_shared_cluster(4).run(run_on_rank) == [
        (expected[:count], last, 4) for count in counts
    ]


@pytest.mark.parametrize(
    ("statement", "fragment"),
    [("nbdist.barrier()", "with rank 0 in join(), only allreduce"), ("1 / 0", "zero")],
)
def test_failed_join_does_not_affect_next_cell(three_rank_cluster, statement, fragment):
    failures = get_failures(
        three_rank_cluster, f"if nbdist.rank(): nbdist.allreduce(1); {statement}\nnbdist.join()"
    )
    assert failures[0].name == "PeerError"
    assert fragment in failures[1].message
    assert_healthy(three_rank_cluster)


def test_mismatch_with_join_names_its_restriction(two_rank_cluster):
    failures = get_failures(
        two_rank_cluster, "nbdist.rank() and nbdist.allgather(1)\nnbdist.join()"
    )
    assert "in join(), only allreduce works" in failures[1].message


def test_join_does_not_interfere_with_sends(three_rank_cluster):
    def run_on_rank():
        if nbdist.rank():
            handle = nbdist.allreduce_async(1)
            for _ in range(200):
                nbdist.send(5, 2) if nbdist.rank() == 1 else nbdist.recv(1)
            assert handle.wait() == 2
        return nbdist.join()

    assert three_rank_cluster.run(run_on_rank) == [2, 2, 2]


def test_seed_is_reproducible_and_differs_by_rank(two_rank_cluster):
    def draw_numbers(n):
        nbdist.seed(n)
        return random.random(), np.random.rand(), torch.rand(()).item()

    draws = two_rank_cluster.run(draw_numbers, 0)
    assert two_rank_cluster.run(draw_numbers, 0) == draws
    for numbers in zip(*draws, *two_rank_cluster.run(draw_numbers, 1), strict=True):
        assert len(set(numbers)) == 4


def test_rank_zero_first_orders_ranks_and_reports_errors(three_rank_cluster, tmp_path):
    def run_on_rank():
        with nbdist.rank_zero_first():
            if is_downloader := not (tmp_path / "data").exists():
                time.sleep(0.2)
                (tmp_path / "data").touch()
        return is_downloader

    assert three_rank_cluster.run(run_on_rank) == [True, False, False]
    failures = get_failures(three_rank_cluster, "with nbdist.rank_zero_first(): 1 / 0")
    assert "rank 0 could not make the call: ZeroDivisionError" in failures[2].message
