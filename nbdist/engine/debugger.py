"""The debugger on a rank. For breakpoints and failures alike, the kernel supplies its input."""

import codeop
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from queue import Queue
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from nbdist.compat.pdb import RedirectedPdb, detach_debuggers, set_default_debugger
from nbdist.errors import NbdistError
from nbdist.protocol.jobs import PromptReply, PromptRequest

from .tracebacks import get_frame_package, is_internal_frame


class PromptClient:
    """Requests lines from the kernel for this rank's debuggers, by calling `send`."""

    def __init__(self, send: Callable[[PromptRequest], None]) -> None:
        self._send = send
        self._pid = os.getpid()
        self._job_id: int | None = None
        self._has_prompted = False
        self._replies: Queue[str | BaseException] = Queue()

    def install_debugger(self, shell: Any) -> None:
        RankDebugger.prompt_client = self
        set_default_debugger(shell, RankDebugger)

    @contextmanager
    def enter_job(self, job_id: int) -> Iterator[None]:
        """At the end of the job, stepping ends, and a thread that is still at a prompt quits."""
        self._job_id = job_id
        try:
            yield
        finally:
            self._job_id = None
            if self._has_prompted:
                self._has_prompted = False
                detach_debuggers()
                self._replies.put(EOFError())
                gc.collect()  # a debugger and its frames form cycles

    def read_line(self, prompt: str, is_first: bool) -> str:
        if self._job_id is None or os.getpid() != self._pid:
            raise NbdistError(
                "the debugger has no prompt in a worker process or between cells. Call the code "
                "directly in a cell; for a DataLoader, set num_workers=0."
            )
        self._has_prompted = True
        self._replies = Queue()  # without the reply to an interrupted request
        self._send(PromptRequest(self._job_id, prompt, is_first))
        if isinstance(answer := self._replies.get(), BaseException):
            raise answer
        return answer

    def deliver_reply(self, reply: PromptReply) -> None:
        """Runs on the control thread."""
        if reply.job_id == self._job_id:
            self._replies.put(reply.answer)


class RankDebugger(RedirectedPdb):
    """Shows, and stops in, only the user's code and the library code that it calls."""

    prompt_client: PromptClient
    _interaction_lock = threading.RLock()
    """Threads that reach a breakpoint take the prompt in turn."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._has_prompted = False
        self._entry_code: set[CodeType] = set()
        """The code on the stack of the breakpoint."""

    def read_line(self, prompt: str = "") -> str:
        is_first, self._has_prompted = not self._has_prompted, True
        return self.prompt_client.read_line(prompt, is_first)

    def set_trace(self, frame: FrameType | None = None, **kwargs: Any) -> None:
        frame = frame or sys._getframe(1)
        self._entry_code = {caller.f_code for caller in _walk_job_stack(frame)}
        super().set_trace(frame, **kwargs)  # type: ignore[no-untyped-call]

    def interaction(self, frame: Any, tb_or_exc: Any) -> None:
        with self._interaction_lock:
            super().interaction(frame, tb_or_exc)

    def default(self, line: str) -> None:
        """Only a block continues on the next line. An unclosed bracket would consume `quit` too."""
        if _is_incomplete(line.removeprefix("!")) and not line.rstrip().endswith(":"):
            self.error("SyntaxError: incomplete input")
        else:
            super().default(line)

    def stop_here(self, frame: FrameType) -> bool:
        return self._is_visible(frame) and bool(super().stop_here(frame))  # type: ignore[no-untyped-call]

    def get_stack(self, frame: FrameType | None, traceback: Any) -> tuple[list[Any], int]:
        stack, index = super().get_stack(frame, traceback)  # type: ignore[no-untyped-call]
        if not frame:  # post-mortem
            return stack, index
        job_depth = len(list(_walk_job_stack(frame)))
        job_stack = stack[max(0, index + 1 - job_depth) :]
        visible = [entry for entry in job_stack if entry[0] is frame or self._is_visible(entry[0])]
        return visible, visible.index(stack[index])

    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        if not _is_cell_statement(frame):
            super().user_call(frame, argument_list)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        if not _is_cell_statement(frame):
            super().user_return(frame, return_value)

    def _is_visible(self, frame: FrameType) -> bool:
        is_import = frame.f_code.co_filename.startswith("<frozen importlib")  # of a lazy name
        return not is_import and any(
            caller.f_code in self._entry_code or get_frame_package(caller) == "__main__"
            for caller in takewhile(lambda f: not is_internal_frame(f), _walk_job_stack(frame))
        )


def _walk_job_stack(frame: FrameType) -> Iterator[FrameType]:
    """Yields `frame` and its callers, without the job's task and the event loop below that."""
    frames = (caller for caller, _ in walk_stack(frame))
    return takewhile(lambda f: f.f_globals.get("__name__") != "nbdist.engine.tasks", frames)


def _is_incomplete(line: str) -> bool:
    with suppress(SyntaxError, ValueError):  # which Pdb reports
        return codeop.compile_command(f"{line.strip()}\n") is None
    return False


def _is_cell_statement(frame: FrameType) -> bool:
    """IPython calls each top-level statement separately, which stepping must not show."""
    return frame.f_code.co_name == "<module>" and get_frame_package(frame) == "__main__"
