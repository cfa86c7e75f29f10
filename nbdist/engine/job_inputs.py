"""The tasks that save what a job with `max_restarts` needs, and give it back to a new rank."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from nbdist.collectives.world import get_world
from nbdist.serialization import SerializedPayload
from nbdist.serialization.rank_receivers import CallReceiver
from nbdist.serialization.reducers import Reducer
from nbdist.serialization.transfers import ReducedObjects, visit_objects
from nbdist.system.accelerator import get_current_device
from nbdist.tracking.context import context
from nbdist.tracking.registry import registry
from nbdist.tracking.run import Run, RunHeader
lazy from nbdist.torch.sampler import reduce_seeded_sampler

from .process_state import ImportRestorer, ImportState, RandomState
from .tasks import Objects, execute_cell, receive_payload
from .used_names import find_cell_inputs, find_global_reads
from .variables import RestartRules, assign_variables, export_variables, list_variable_names

_IMPORTS_KEY = "the imports"
_STATE_KEY = "the random state"


def export_inputs(shell: Any, task: Callable[..., Any], *arguments: Any) -> Objects:
    """Returns what `task(shell, *arguments)` needs on a new rank. It is a collective."""
    namespace, all_names = shell.user_ns, list_variable_names(shell)
    find_names = _find_cell_names if task is execute_cell else _find_call_names
    used_names = _add_indirect_names(find_names(shell, *arguments), namespace, set(all_names))
    import_names = [name for name in all_names if _is_imported(namespace[name])]
    variables = export_variables(shell, {get_world().rank: import_names + used_names}, None, None)
    assert isinstance(variables, ReducedObjects)
    state = {_STATE_KEY: (RandomState.capture_state(), all_names)}
    objects = {_IMPORTS_KEY: ImportRestorer(ImportState.capture_state())} | variables | state
    return ReducedObjects(objects, partial(_reduce_input, variables.reducer))


def restore_inputs(shell: Any, payloads: Mapping[int, SerializedPayload]) -> None:
    """Applies this rank's result of `export_inputs`, and names the variables that it lacks."""
    payload = payloads[get_world().rank]
    assign_variables(shell, lambda: payload.deserialize_objects(get_device=get_current_device))
    del shell.user_ns[_IMPORTS_KEY]
    random_state, all_names = shell.user_ns.pop(_STATE_KEY)
    random_state.restore_state()  # last, since unpickling may draw random numbers
    if lost_names := [name for name in all_names if name not in shell.user_ns]:
        print(
            f"Not restored, since the job does not read them: {', '.join(lost_names)}. "
            "Unless the job assigns them, run their cells again afterwards.",
            file=sys.stderr,
        )


def _reduce_input(reduce_variable: Reducer, value: Any) -> Any:
    if type(value) is Run and value is context.open_run:
        return _get_open_run, (value.copy_header(),)
    if (
        "nbdist.torch.sampler" in sys.modules
        and (reduction := reduce_seeded_sampler(value)) is not NotImplemented
    ):
        return reduction
    return reduce_variable(value)


def _get_open_run(header: RunHeader) -> Run:
    """Returns the object that the next attempt logs to. Edits of a copy would be lost."""
    return registry.runs.setdefault(header.id, Run.from_header(header))


def _find_cell_names(shell: Any, code: str, _cell_number: int | None) -> set[str]:
    try:
        return find_cell_inputs(shell.transform_cell(code))
    except SyntaxError:  # which the cell itself reports
        return set()


def _find_call_names(shell: Any, payload: SerializedPayload, ranks: list[int]) -> set[str]:
    receiver = CallReceiver(shell.user_ns)
    with receiver.enter_scope():
        receive_payload(payload, ranks)
    return receiver.find_rank_variables()


def _add_indirect_names(names: Iterable[str], namespace: Objects, defined: set[str]) -> list[str]:
    """Adds the globals of the functions that the variables `names` reach.

    A variable precedes those that reach it, so that a pickling error names the innermost one.
    """
    rules, ordered_names = RestartRules({}, is_same_world=True), []

    def visit_variable(name: str) -> None:
        reached_names: set[str] = set()

        def record_globals(value: Any) -> Any:
            if type(value) is FunctionType and value.__globals__ is namespace:
                reached_names.update(find_global_reads(value.__code__))
            is_tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
            return (tuple, ()) if is_tensor else rules.reduce_object(value)

        if name in defined:
            defined.remove(name)
            visit_objects(namespace[name], record_globals)
            for reached_name in sorted(reached_names):
                visit_variable(reached_name)
            ordered_names.append(name)

    for name in sorted(names):
        visit_variable(name)
    return ordered_names


def _is_imported(value: Any) -> bool:
    """Whether `value` is a module, or a module's class or function, and so costs only its name."""
    if type(value) is ModuleType:
        return sys.modules.get(value.__name__) is value
    is_definition = issubclass(type(value), (type, FunctionType, BuiltinFunctionType))
    module = is_definition and value.__module__ != "__main__" and sys.modules.get(value.__module__)
    return bool(module) and getattr(module, value.__name__, None) is value
