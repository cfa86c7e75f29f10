"""Inspects this rank's threads: where they are, whom they wait for, and which are stale."""

import linecache
import sys
import threading
import traceback
from itertools import takewhile
from types import FrameType

from nbdist.collectives.blocked_threads import is_thread_blocked
from nbdist.collectives.group import list_groups
from nbdist.compat.torch_groups import is_waiting_for_work
from nbdist.core import set_stale_threads
from nbdist.protocol import Frame, RankSnapshot

from . import threads
from .torch_groups.guard import describe_last_call, get_call_counts
from .tracebacks import is_internal_frame

_stale_threads: list[threading.Thread] = []


def mark_stale_threads() -> None:
    """At the start of a job, forbids collectives on the user's threads of earlier jobs."""
    stacks = _capture_stacks().items()
    _stale_threads[:] = [
        thread for thread, stack in stacks if threads.is_user_thread(thread, stack)
    ]
    set_stale_threads([thread.native_id or 0 for thread in _stale_threads])


def is_waiting_for_peers() -> bool:
    return any(t.blocked_step for group in list_groups() if (t := group.member_transport))


def take_snapshot() -> RankSnapshot:
    """Describes this rank for deadlock detection. Call it on a thread that does not run the job."""
    transports = {group: t for group in list_groups() if (t := group.member_transport)}
    blocked_steps = {group: step for group, t in transports.items() if (step := t.blocked_step)}
    waits = tuple(
        frozenset(group.ranks[index] for index in transports[group].get_absent_ranks(step))
        for group, step in blocked_steps.items()
    )
    blocked_native_ids = {transports[group].blocked_thread_id for group in blocked_steps}

    stacks, main_thread = _capture_stacks(), threading.main_thread()
    executor_threads = {g.executor.thread for g in transports if g.executor and g.executor.is_busy}
    # These threads can be expected to make a collective call in this job.
    job_threads = [
        thread
        for thread, stack in stacks.items()
        if thread is main_thread
        or thread in executor_threads
        or (
            thread not in _stale_threads
            and (
                threads.is_user_thread(thread, stack) or threads.is_collective_package_thread(stack)
            )
        )
    ]
    waiting_threads = {
        thread
        for thread in stacks
        if thread.native_id in blocked_native_ids or is_thread_blocked(thread)
    }
    torch_wait = None
    if main_thread not in waiting_threads and is_waiting_for_work(stacks[main_thread][0]):
        torch_wait = describe_last_call()
        waiting_threads.update([main_thread] if torch_wait else [])
    other_stacks = [
        stacks[t] for t in stacks.keys() - {*job_threads, *waiting_threads, *_stale_threads}
    ]
    running_frames = [
        stacks[thread][0]
        for thread in job_threads
        if thread not in waiting_threads
        and not threads.is_joining(thread, stacks[thread], {*job_threads, *waiting_threads})
    ]
    return RankSnapshot(
        stack=_describe_job_stack(stacks[main_thread]),
        waits=waits,
        blocked=bool(waits or torch_wait) and not running_frames,
        has_package_threads=any(map(threads.is_package_thread, other_stacks)),
        progress=(
            list(blocked_steps.values()),
            sum(transport.call_count for transport in transports.values()),
            [(id(frame), frame.f_lasti) for frame in running_frames],
        ),
        torch_wait=torch_wait,
        torch_call_counts=get_call_counts(),
    )


def _capture_stacks() -> dict[threading.Thread, list[FrameType]]:
    """Returns the other threads' frames, innermost first.

    This thread's own frames would form a reference cycle, which would keep all the others alive.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {
        thread: [frame for frame, _ in traceback.walk_stack(frames[thread.ident])]
        for thread in threading.enumerate()
        if thread.ident in frames
    }


def _describe_job_stack(stack: list[FrameType]) -> tuple[Frame, ...]:
    """Returns the non-internal frames that the agent called, outermost first."""
    frames = takewhile(lambda f: f.f_globals.get("__name__") != "nbdist.engine.agent", stack)
    return tuple(_describe_frame(f) for f in reversed(list(frames)) if not is_internal_frame(f))


def _describe_frame(frame: FrameType) -> Frame:
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    return Frame(file, line, frame.f_code.co_name, linecache.getline(file, line).strip())
