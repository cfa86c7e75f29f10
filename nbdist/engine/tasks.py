"""The functions that a job can run on a rank.

Each takes the rank's IPython shell first. What it returns reaches the kernel as a payload.
"""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.collectives import broadcast
from nbdist.collectives.group import create_subgroup
from nbdist.collectives.world import get_world
from nbdist.compat.ipython_rank_shell import clear_cell_history
from nbdist.serialization import SerializedPayload
from nbdist.serialization.cell_classes import register_cell_classes
from nbdist.serialization.change_log import ABSENT
from nbdist.serialization.pushed_values import record_pushed_values
from nbdist.serialization.rank_receivers import CallReceiver, PushReceiver
from nbdist.system import partial_jobs
from nbdist.system.accelerator import get_current_device
from nbdist.tracking.trace import get_local_spans
lazy from nbdist.torch.transfer.orphaned_optimizers import guard_orphaned_optimizers
lazy from nbdist.torch.transfer.replacement import replace_trained_objects

from .postmortem import retained_failure

type Objects = dict[str, Any]

RESULT_KEY = "the result"
"""The name of a task's single result. It appears in the error if that cannot be pickled."""

_staged_pushes: list[tuple[Objects, PushReceiver]] = []
"""At most one push's variables, held until every rank has deserialized them."""


def execute_cell(shell: Any, code: str, cell_number: int | None) -> asyncio.Future[None] | None:
    """Returns a task on the engine's event loop if `code` awaits, as in an ordinary kernel."""
    retained_failure.release_unless_inspecting(shell, code)
    if cell_number is not None:  # so that a traceback names the cell that the user sees
        shell.execution_count = cell_number
    if "await" in code or "async" in code:
        transformed_code = shell.transform_cell(code)
        if shell.should_run_async(code, transformed_cell=transformed_code):
            return asyncio.ensure_future(_execute_async_cell(shell, code, transformed_code))
    _finish_cell(shell, shell.run_cell(code, store_history=True))
    return None


async def _execute_async_cell(shell: Any, code: str, transformed_code: str) -> None:
    try:
        result = await shell.run_cell_async(
            code, store_history=True, transformed_cell=transformed_code
        )
        shell.events.trigger("post_execute")
        shell.events.trigger("post_run_cell", result)
        _finish_cell(shell, result)
    except BaseException:
        shell.showtraceback()  # the agent intercepts this call, and records the exception


def _finish_cell(shell: Any, result: Any) -> None:
    clear_cell_history(shell, result.execution_count)  # the kernel has the text and the output
    register_cell_classes(shell.user_ns, get_world().host.state_table.job_id, result.info.raw_cell)
    result.raise_error()


def call_function(shell: Any, payload: SerializedPayload, ranks: Sequence[int]) -> Objects:
    retained_failure.release_frames(shell)
    receiver = CallReceiver(shell.user_ns)
    with receiver.enter_scope():
        function, args, kwargs = receive_payload(payload, ranks).values()
    with receiver.enter_call([*args, *kwargs.values()]):
        return {RESULT_KEY: function(*args, **kwargs)}


def stage_variables(shell: Any, payload: SerializedPayload, ranks: Sequence[int]) -> None:
    """The first phase of a push."""
    _staged_pushes.clear()
    receiver = PushReceiver(shell.user_ns)
    with receiver.stage_changes():
        variables = receive_payload(payload, ranks)
    _staged_pushes.append((variables, receiver))


def finish_push(
    shell: Any, should_commit: bool, pulled_names: Sequence[str], is_scatter: bool = False
) -> None:
    """The second phase of a push: assigns the staged variables, or discards them."""
    if not _staged_pushes:
        return
    variables, receiver = _staged_pushes.pop()
    if should_commit:
        previous_variables = dict(shell.user_ns)
        if kept_names := receiver.commit_changes(variables):
            print(
                f"The pushed code uses this rank's own {', '.join(kept_names)}. "
                "To use the kernel's value instead, push that variable by name."
            )
        if "torch" in sys.modules:
            replace_trained_objects(variables, shell.user_ns, pulled_names)
        shell.user_ns.update(variables)
        if "torch" in sys.modules:
            guard_orphaned_optimizers(shell.user_ns, previous_variables)
        assigned = {  # including the globals that arrived with functions
            name: value
            for name, value in shell.user_ns.items()
            if name in variables or previous_variables.get(name, ABSENT) is not value
        }
        record_pushed_values(
            assigned, has_all_ranks=not (is_scatter or partial_jobs.excluded_ranks)
        )


def get_trace_spans(_shell: Any) -> Objects:
    return {RESULT_KEY: get_local_spans()}


def debug_failure(_shell: Any) -> Objects:
    """The result is whether the rank had a failure to debug."""
    return {RESULT_KEY: retained_failure.open_debugger()}


def get_variables(names: Sequence[str], namespace: Mapping[str, Any]) -> Objects:
    """Raises `NameError` for the first of `names` that is not in `namespace`."""
    for name in names:
        if name not in namespace:
            raise NameError(f"name {name!r} is not defined")
    return {name: namespace[name] for name in names}


def receive_payload(payload: SerializedPayload, ranks: Sequence[int]) -> Objects:
    """A collective of `ranks`. A streamed payload is read by the first, which broadcasts it."""
    if not payload.address or len(ranks) == 1:
        return payload.deserialize_objects(get_device=get_current_device)
    group = create_subgroup(get_world().host, ranks)
    return payload.deserialize_objects(
        get_device=get_current_device,
        is_reader=group.rank == 0,
        broadcast_chunk=lambda chunk: broadcast(chunk, ranks[0], inplace=True, group=group),
    )
