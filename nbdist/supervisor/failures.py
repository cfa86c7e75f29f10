"""Merges the failures of many ranks into one error: root causes in full, the others in a line."""

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from nbdist.engine.stack_format import format_stack
from nbdist.errors import CellError, Failure
from nbdist.protocol.hosts import RankExit
from nbdist.system.colors import RED, RESET, remove_colors
from nbdist.system.rank_format import format_rank_statement, format_ranks, group_ranks_by_value

from .error_limiter import truncate_middle, truncate_traceback
from .launchers.local import describe_rank_exit
from .stacks import read_stack_dump

_RANK_EXIT_NAME = "RankExit"
"""The `Failure.name` of a rank that died."""
_QUIT_NAME = "BdbQuit"
"""The `Failure.name` of a rank whose debugger was quit at a breakpoint."""
_STATE_BY_FAILURE_NAME = {
    _RANK_EXIT_NAME: "dead",
    "PeerError": "released",
    "KeyboardInterrupt": "interrupted",
    _QUIT_NAME: "interrupted",
}
_MAX_TRACEBACK_CHARACTERS = 200_000  # of all ranks together
_MAX_SUMMARY_CHARACTERS = 2000  # of one failure
_MAX_INTERRUPT_STACKS = 3
_MAY_DIFFER_MESSAGE = (
    "The ranks were not stopped at a common collective, so variables such as step counters may "
    "differ between them."
)
_EXPLANATION_BY_STATUS = {
    -signal.SIGSEGV: "Native code accessed invalid memory.",
    -signal.SIGABRT: "Native code aborted, as after a failed assertion.",
    -signal.SIGBUS: "A mapped file was truncated or could not grow; check that /dev/shm has space.",
    -signal.SIGTERM: "A process asked it to end, as a scheduler or a shutdown does.",
}

debug_command = "cluster.debug()"
"""What opens the post-mortem debugger. Loading the magics changes it."""


class Interrupt(KeyboardInterrupt):
    """The user interrupted a job. IPython shows the ranks' tracebacks instead of the kernel's."""

    def __init__(self, failures: Mapping[int, Failure], advice: str) -> None:
        self.failures = dict(failures)
        lines = [*_format_sections(failures), f"{RED}KeyboardInterrupt{RESET}", advice]
        self._rendered = "\n".join(lines)

    def __str__(self) -> str:
        return remove_colors(self._rendered).strip()

    def _render_traceback_(self) -> list[str]:
        return self._rendered.splitlines()


def create_cell_error(failures: Mapping[int, Failure], abort_reason: str, advice: str) -> CellError:
    """`abort_reason` completes "the cell ..." if the supervisor ended the job."""
    headline = f"the cell {abort_reason}" if abort_reason else summarize_failures(failures)
    rank = select_debug_rank(failures)
    hint = "" if rank is None else f"`{debug_command}` opens a debugger on rank {rank}."
    if abort_reason:  # which already lists the ranks of a deadlock
        causes = {r: f for r, f in failures.items() if f.name != "PeerError"}
        sections = _format_sections(causes, hint) if causes else []
    elif {failure.name for failure in select_root_causes(failures).values()} == {_QUIT_NAME}:
        sections, headline = [], "the debugger was quit, which ended the cell"
    else:
        sections = _format_sections(failures, hint)
    rendered = "\n".join([*sections, f"{RED}CellError{RESET}: {headline}", advice])
    message = "\n".join([headline, "", *sections, advice]).strip()
    error = CellError(remove_colors(message), failures, rendered)
    error.abort_reason = abort_reason
    return error


def merge_cell_errors(errors: Sequence[BaseException]) -> CellError:
    """Returns one error with the failures and tracebacks of jobs on disjoint ranks."""
    failures: dict[int, Failure] = {}
    lines = []
    for error in errors:
        if isinstance(error, CellError | Interrupt):
            failures |= error.failures
            lines += [*error._render_traceback_(), ""]
        else:
            lines += [f"{RED}{type(error).__name__}{RESET}: {error}", ""]
    headline, details = f"{len(errors)} background cells did not finish", "\n".join(lines)
    rendered = f"{details}\n{RED}CellError{RESET}: {headline}"
    return CellError(remove_colors(f"{headline}\n\n{details}".strip()), failures, rendered)


def summarize_failures(failures: Mapping[int, Failure]) -> str:
    """Returns the root causes on one line."""
    texts = {
        rank: ("" if failure.name == _RANK_EXIT_NAME else "raised ") + format_first_line(failure)
        for rank, failure in select_root_causes(failures).items()
    }
    return "; ".join(
        format_rank_statement(ranks, text) for text, ranks in group_ranks_by_value(texts).items()
    )


def get_final_state(failure: Failure | None) -> str:
    """Returns the `Activity.state` of a rank whose job ended with `failure`."""
    return _STATE_BY_FAILURE_NAME.get(failure.name, "failed") if failure else "finished"


def is_rank_exit(failure: Failure) -> bool:
    return failure.name == _RANK_EXIT_NAME


def describe_death(
    directory: Path, rank: int, rank_exit: RankExit, undelivered_output: str
) -> Failure:
    """Returns the failure of a dead `rank`, with its crash dump from the cluster's `directory`."""
    message = describe_rank_exit(rank_exit)
    lines = [undelivered_output.rstrip()]
    is_killed = rank_exit.status == -signal.SIGKILL
    if not is_killed and (stack := read_stack_dump(directory, rank, crash_only=True)):
        lines.append(f"The Python stack, innermost last:\n{format_stack(stack)}")
    lines.append(f"It {message}. {explain_rank_exit(rank_exit)}")
    return Failure(_RANK_EXIT_NAME, message, "\n".join(lines).strip())


def explain_rank_exit(rank_exit: RankExit) -> str:
    """Returns sentences on what is known of the cause, or "" if the status says it all."""
    if rank_exit.status != -signal.SIGKILL:
        return _EXPLANATION_BY_STATUS.get(rank_exit.status, "")
    usage = (
        f"Its memory use peaked at {rank_exit.peak_memory / 1e9:.2f} GB, and its host or "
        f"container has {rank_exit.memory_limit / 1e9:.1f} GB in all."
    )
    if rank_exit.has_oom_kill:
        return f"{usage} Use smaller batches, less data for each rank, or fewer ranks."
    return f"{usage} The system recorded no kill for lack of memory, so a process probably sent it."


def select_root_causes(failures: Mapping[int, Failure]) -> dict[int, Failure]:
    """Returns the failures other than `PeerError`s, or all if there is no other."""
    causes = {rank: failure for rank, failure in failures.items() if failure.name != "PeerError"}
    return causes or dict(failures)


def select_debug_rank(failures: Mapping[int, Failure]) -> int | None:
    """Returns the lowest rank that caused the failure and retains its frames, if any."""
    causes = select_root_causes(failures)
    return min((rank for rank in causes if causes[rank].is_debuggable), default=None)


def _format_sections(failures: Mapping[int, Failure], hint: str = "") -> list[str]:
    causes = select_root_causes(failures)
    stacks = {r: f.traceback for r, f in causes.items() if f.name == "KeyboardInterrupt"}
    ranks_by_traceback = group_ranks_by_value(
        {rank: failure.traceback for rank, failure in causes.items() if rank not in stacks}
    )
    max_length = _MAX_TRACEBACK_CHARACTERS // max(1, len(ranks_by_traceback))
    peer_errors = {r: format_first_line(f) for r, f in failures.items() if r not in causes}
    return [
        *(
            f"{RED}On {format_ranks(ranks)}:{RESET}\n{truncate_traceback(text, max_length)}\n"
            for text, ranks in ranks_by_traceback.items()
        ),
        *_format_interrupt_stacks(stacks),
        *filter(None, [hint]),
        *(
            f"Released {format_ranks(ranks)}. {text}"
            for text, ranks in group_ranks_by_value(peer_errors).items()
        ),
        *[_MAY_DIFFER_MESSAGE] * any(f.may_differ_from_peers for f in failures.values()),
    ]


def _format_interrupt_stacks(stacks: dict[int, str]) -> list[str]:
    groups = list(group_ranks_by_value(stacks).items())
    sections = [
        f"{RED}Interrupted {format_ranks(ranks)} at:{RESET}\n{stack}"
        for stack, ranks in groups[:_MAX_INTERRUPT_STACKS]
    ]
    if other_ranks := [rank for _, ranks in groups[_MAX_INTERRUPT_STACKS:] for rank in ranks]:
        sections.append(f"Interrupted {format_ranks(sorted(other_ranks))} at other lines.")
    return sections


def format_first_line(failure: Failure) -> str:
    line = truncate_middle(failure.message.partition("\n")[0], _MAX_SUMMARY_CHARACTERS)
    if failure.name == _RANK_EXIT_NAME:
        return line
    return f"{failure.name}: {line}" if line else failure.name
