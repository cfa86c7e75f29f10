"""Builds the errors for collectives that could not complete."""

import threading
import traceback
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from types import FrameType
from typing import Any, Literal, NamedTuple

from nbdist.core import FaultKind, RankState
from nbdist.errors import MismatchError, NbdistError, PeerError
from nbdist.system import partial_jobs
from nbdist.system.rank_format import format_rank_table, format_ranks, group_ranks_by_value

type CallKind = Literal["allreduce", "join", "local_error", "stop", "other"]

submitted_call = threading.local()
"""On an executor's thread, `call_site` is where the running call was submitted."""

CONCURRENT_USE_MESSAGE = (
    "another thread is in a collective of this group; give each thread a separate group with "
    "new_group"
)
_LIBRARY_PACKAGES = ("nbdist", "torch", "torchmetrics", "contextlib", "threading")
_STATE_DESCRIPTIONS = {
    RankState.DEAD: "died",
    RankState.FAILED: "raised an exception",
    RankState.INTERRUPTED: "got interrupted",
    RankState.DEADLOCKED: "deadlocked",
    RankState.FINISHED: "finished without making this call",
    RankState.RUNNING: "aborted the call",
}
_MISUSE_MESSAGES = {
    FaultKind.BUSY: CONCURRENT_USE_MESSAGE,
    FaultKind.STALE_THREAD: "this thread is left over from an earlier cell, so its calls could "
    "pair with the wrong ones. Start the thread in the cell that needs it",
    FaultKind.FORKED: "this process is a fork of a rank, such as a DataLoader worker, not a rank",
    FaultKind.CLOSED: "this rank's cell has ended or was interrupted, or an earlier collective in "
    "it was aborted, so the ranks are out of step. Collectives work again in the next cell",
}


class CallRecord(NamedTuple):
    """What one rank called, and where."""

    description: str
    call_site: str
    kind: CallKind = "other"
    attachment: Any = None
    """What a rank that enters `join` sends to the ranks that continue."""


def get_call_site(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """Describes the first line of user code in `frames`, by default this thread's stack."""
    if hasattr(submitted_call, "call_site"):
        return str(submitted_call.call_site)
    for frame, line in frames or traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARY_PACKAGES:
            function = frame.f_code.co_name
            return f"line {line}" if function == "<module>" else f"line {line} in {function}()"
    return "the end of the cell"


def create_mismatch_error(records: Mapping[int, CallRecord], call_number: int) -> NbdistError:
    """For ranks that all reached collective `call_number`, but made different calls."""
    local_errors = {
        rank: record.description for rank, record in records.items() if record.kind == "local_error"
    }
    if local_errors:
        return PeerError(
            "; ".join(
                f"{format_ranks(ranks)} could not make the call: {message}"
                for message, ranks in group_ranks_by_value(local_errors).items()
            )
        )
    descriptions = [record.description for record in records.values()]
    columns = enumerate(zip_longest(*descriptions))
    first_difference = next(
        (index for index, column in columns if len(set(column)) > 1), len(descriptions[0])
    )
    calls = {
        rank: _truncate_description(record.description, first_difference)
        for rank, record in records.items()
    }
    width = max(map(len, calls.values()))
    rows = {rank: f"{calls[rank]:<{width}}   {records[rank].call_site}" for rank in records}
    has_join = any(record.kind == "join" for record in records.values())
    hint = "With a rank in join(), only allreduce works. " * has_join
    error = MismatchError(
        f"the ranks disagree in collective {call_number} of this cell\n{format_rank_table(rows)}\n"
        f"{hint}Every rank must make the same call. "
        "Variables are kept; fix the cell and run it again."
    )
    error.call_descriptions = descriptions
    return error


def create_fault_error(
    kind: FaultKind,
    record: CallRecord,
    absent_states: Mapping[int, RankState],
    local_state: RankState,
) -> NbdistError:
    """For any fault but a mismatch. `absent_states` is keyed by the ranks that did not arrive."""
    call = f"{_truncate_description(record.description, 0)} at {record.call_site}"
    if kind == FaultKind.CLOSED and local_state == RankState.DEADLOCKED:
        return PeerError(f"{call} cannot complete: the ranks wait for each other")
    if kind in _MISUSE_MESSAGES:
        return NbdistError(f"{call} is refused: {_MISUSE_MESSAGES[kind]}")
    if kind == FaultKind.TIMEOUT:
        return PeerError(f"{call} timed out: {format_ranks(absent_states)} did not come")
    ranks_by_state = group_ranks_by_value(absent_states)
    message = f"{call} cannot complete: " + ", and ".join(
        f"{format_ranks(ranks)} {_STATE_DESCRIPTIONS[state]}"
        for state, ranks in ranks_by_state.items()
    )
    if kind == FaultKind.PARTIAL_TRANSFER:
        message += ". The data was in transit, so its output is undefined"
    if excluded_ranks := absent_states.keys() & partial_jobs.excluded_ranks:
        message += (
            f". The cell's --ranks excludes {format_ranks(excluded_ranks)}. Run it on all ranks, "
            "or pull its variables and run it in an ordinary cell"
        )
    elif RankState.FINISHED in ranks_by_state and record.kind == "allreduce":
        message += ". If ranks run out of batches early, end the loop with nbdist.join()"
    return PeerError(message)


def create_other_world_error(record: CallRecord, is_from_own_world: bool) -> NbdistError:
    """For a call on a group that does not belong to the current world."""
    origin, remedy = (
        ("in a trial or task that has ended", "again in this cell")
        if is_from_own_world
        else ("outside this trial or task, whose world is only its own ranks", "inside it")
    )
    return NbdistError(
        f"{_truncate_description(record.description, 0)} at {record.call_site} is refused: its "
        f"group was created {origin}. Create the group, or the optimizer, model or sampler that "
        f"holds it, {remedy}"
    )


def _truncate_description(text: str, focus_index: int) -> str:
    """Keeps the start of a long description, and the characters around `focus_index`."""
    start, end = (focus_index - 60 if focus_index > 100 else 30), max(focus_index + 60, 120)
    return text[:30] + " ... " * (start > 30) + text[start:end] + " ..." * (len(text) > end)
