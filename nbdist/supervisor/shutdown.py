"""Waits for the exit handlers of a stopping cluster's ranks, and reports those that did not end."""

import sys
import time
from collections.abc import Callable, Collection

from nbdist.engine.files import EXIT_HANDLER_TIMEOUT_SECONDS
from nbdist.protocol.hosts import RankExit
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_rank_statement, format_ranks, group_ranks_by_value

from .launchers.local import LocalProcesses, describe_rank_exit

_BUSY_TIMEOUT_SECONDS = 3
_POLL_SECONDS = 0.005
_HANDLER_ERROR_PREFIX = "Exception ignored in atexit callback"


def wait_for_exit_handlers(
    processes: LocalProcesses,
    ranks: Collection[int],
    get_busy_ranks: Callable[[], Collection[int]],
    interrupts: InterruptGuard,
) -> None:
    """Returns when `ranks` have exited or must be killed, and prints each abnormal outcome.

    Args:
        processes: The cluster's processes.
        ranks: The ranks that were alive when they were sent an `ExitRequest`.
        get_busy_ranks: Returns the ranks whose job has not ended, and which cannot exit yet.
        interrupts: Ends the wait.
    """
    start_time, is_wait_announced, kill_reason = time.monotonic(), False, ""
    while not kill_reason and (live_ranks := set(ranks) - processes.get_rank_exits().keys()):
        elapsed_seconds = time.monotonic() - start_time
        if cause := processes.describe_cluster_failure():
            kill_reason = f"because {cause}"
        elif interrupts.count:
            kill_reason = "on an interrupt"
        elif elapsed_seconds > EXIT_HANDLER_TIMEOUT_SECONDS:
            kill_reason = f"after {EXIT_HANDLER_TIMEOUT_SECONDS} s"
        elif elapsed_seconds > _BUSY_TIMEOUT_SECONDS:
            if not (exiting_ranks := live_ranks.difference(get_busy_ranks())):
                kill_reason = f"in a cell that ignored an interrupt for {_BUSY_TIMEOUT_SECONDS} s"
            elif not is_wait_announced:
                is_wait_announced = True
                _print_notice(
                    f"Waiting up to {EXIT_HANDLER_TIMEOUT_SECONDS} s for the exit handlers and "
                    f"threads of {format_ranks(exiting_ranks)}. Interrupt to stop waiting."
                )
        time.sleep(_POLL_SECONDS)
    rank_exits = processes.get_rank_exits()
    killed_outcome = (
        f"was killed {kill_reason}, so exit handlers did not finish and open files may be "
        "incomplete. Save results in a cell before stopping."
    )
    outcomes = {
        rank: _describe_abnormal_exit(rank_exits[rank]) if rank in rank_exits else killed_outcome
        for rank in ranks
    }
    for outcome, outcome_ranks in group_ranks_by_value(outcomes).items():
        if outcome:
            _print_notice(format_rank_statement(outcome_ranks, outcome))


def _describe_abnormal_exit(rank_exit: RankExit) -> str:
    """Returns "" if all of the rank's exit handlers have returned."""
    if rank_exit.status or rank_exit.lost_host:
        return f"{describe_rank_exit(rank_exit)}, so exit handlers may not have finished."
    output = "".join(tail.data.decode(errors="replace") for tail in rank_exit.output_tails)
    traceback = output.partition(_HANDLER_ERROR_PREFIX)[2].partition("\n")[2].rstrip()
    return traceback and f"raised in an exit handler:\n{traceback}"


def _print_notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
