"""Runs the function or the cell of one trial."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from nbdist.protocol.sweeps import CHOICES_KEY, CODE_KEY, TrialRequest

from ..trial_results import save_trial_result
from .cells import compile_cell, is_asynchronous
from .isolation import get_loaded_objects, isolate_state

_RESULT_NAME = "__nbdist_result__"


def run_trial(shell: Any, request: TrialRequest) -> asyncio.Future[None] | None:
    """The task of a trial. Returns a task on the engine's event loop if the trial awaits."""
    code = get_loaded_objects()[CODE_KEY]
    if isinstance(code, str):
        code = compile_cell(shell, code, request.cell_number, _RESULT_NAME)
    if is_asynchronous(code):
        return asyncio.ensure_future(_run_async_trial(shell, request, code))
    with _enter_trial(shell, request, code) as call_code:
        _save_result(shell, call_code())
    return None


async def _run_async_trial(shell: Any, request: TrialRequest, code: Any) -> None:
    try:
        with _enter_trial(shell, request, code) as call_code:
            _save_result(shell, await call_code())
    except BaseException:
        shell.showtraceback()  # the agent intercepts this call, and records the exception


@contextmanager
def _enter_trial(shell: Any, request: TrialRequest, code: Any) -> Iterator[Callable[[], Any]]:
    """Yields a function that runs `code` with the trial's parameters."""
    with isolate_state(shell, request.seed) as objects, ExitStack() as stack:
        # It shows and closes matplotlib's figures, on which the next trial would otherwise draw.
        stack.callback(shell.events.trigger, "post_execute")
        params = request.params | {
            name: objects[CHOICES_KEY][name][index]
            for name, index in request.choice_indices.items()
        }
        if inspect.iscode(code):
            shell.user_ns.update(params)
            yield partial(eval, code, shell.user_ns)
        else:
            yield partial(code, **params)


def _save_result(shell: Any, return_value: Any) -> None:
    """Precedes the end of the isolation, which may undo changes to the result."""
    save_trial_result(shell.user_ns.get(_RESULT_NAME, return_value))
