"""Shows the prompt of the ranks' debuggers, and sends them what the user types.

Ranks that are at a prompt together share it: each runs every command, as each runs every cell.
So they step through a collective together, and one `continue` resumes them all.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Collection

from nbdist.errors import NbdistError
from nbdist.protocol.jobs import PromptReply, PromptRequest
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_rank_ranges

from .connection import ClusterConnection
from .job import POLL_SECONDS, Job

_GATHER_TIMEOUT_SECONDS = 1.0  # for more ranks to reach the breakpoint, or to finish a command


class PromptServer:
    """Answers the `PromptRequest`s of one job, which `add_request` receives on the I/O thread."""

    def __init__(self, job: Job, connection: ClusterConnection) -> None:
        self._job = job
        self._connection = connection
        self._requests: dict[int, PromptRequest] = {}
        self._expected_ranks: Collection[int] = job.ranks
        """The ranks that the next prompt waits for, until `_gather_deadline`."""
        self._gather_deadline = math.inf

    @property
    def paused_ranks(self) -> list[int]:
        return [rank for rank in self._job.pending_ranks if rank in self._requests]

    def add_request(self, rank: int, request: PromptRequest) -> None:
        if request.is_first:
            self._expected_ranks = self._job.ranks
        self._requests[rank] = request

    def interrupt_debuggers(self) -> None:
        self._send_answer(self.paused_ranks, KeyboardInterrupt())

    def serve_prompt(
        self, interrupts: InterruptGuard, should_cancel: Callable[[list[int]], bool]
    ) -> bool:
        """Shows one prompt if it is due, and returns whether the user typed a command.

        Args:
            interrupts: Records an interrupt at the prompt.
            should_cancel: Polled on another thread with the paused ranks, while the prompt is open.
        """
        ranks, now = self.paused_ranks, time.monotonic()
        self._gather_deadline = min(self._gather_deadline, now + _GATHER_TIMEOUT_SECONDS)
        absent_ranks = set(self._job.pending_ranks).intersection(self._expected_ranks) - {*ranks}
        if absent_ranks and now < self._gather_deadline:
            return False
        self._expected_ranks, self._gather_deadline = ranks, math.inf
        self._job.process_events(wait=False)
        self._job.observer.flush_output()
        prompt = f"[{format_rank_ranges(ranks, ',')}] {self._requests[ranks[0]].prompt}"
        try:
            answer = (self._job.read_answer or read_answer)(prompt, lambda: should_cancel(ranks))
        except KeyboardInterrupt:
            if should_cancel(ranks):
                self._send_answer(ranks, KeyboardInterrupt())
            else:
                interrupts.record_interrupt()
            return False
        self._send_answer(ranks, answer)
        return isinstance(answer, str)

    def _send_answer(self, ranks: list[int], answer: str | BaseException) -> None:
        for rank in ranks:
            del self._requests[rank]
        self._connection.send_message(ranks, PromptReply(self._job.id, answer))


def create_refusal(job_id: int) -> PromptReply:
    """Returns the reply for a job that the kernel has stopped waiting for."""
    return PromptReply(job_id, create_prompt_error("its cell has ended"))


def create_prompt_error(reason: str) -> NbdistError:
    return NbdistError(
        f"the debugger cannot prompt, because {reason}. Run the cell in the foreground of a "
        "notebook or terminal, or remove the breakpoint."
    )


def read_answer(prompt: str, should_cancel: Callable[[], bool]) -> str | BaseException:
    """Raises `KeyboardInterrupt` after a SIGINT, or once `should_cancel()` is true."""
    if threading.current_thread() is not threading.main_thread():
        return create_prompt_error("the cell runs in the background")
    main_thread_id, is_closed = threading.get_ident(), threading.Event()

    def cancel_when_due() -> None:
        while not is_closed.wait(POLL_SECONDS):
            if should_cancel():
                signal.pthread_kill(main_thread_id, signal.SIGINT)  # nothing else ends `input`
                return

    monitor = threading.Thread(target=cancel_when_due, name="nbdist prompt", daemon=True)
    monitor.start()
    counting_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return input(prompt)
    except EOFError:
        return EOFError()
    except RuntimeError, OSError, ValueError:  # as under nbclient, or with a closed stdin
        return create_prompt_error("this client accepts no input")
    finally:
        try:
            is_closed.set()
            monitor.join()  # its signal may still raise here
        finally:
            signal.signal(signal.SIGINT, counting_handler)
