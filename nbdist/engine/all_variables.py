"""The tasks that move all of a rank's variables in a restart.

Each survivor pickles its variables together, so they keep referring to its own model. The new ranks
unpickle the payload of one survivor, the source, so they make the same collective calls as it does.
They then discard all but the variables that are known to be replicated.
"""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbdist.collectives import broadcast_object, seeding
from nbdist.collectives.world import get_world
from nbdist.serialization import SerializedPayload
from nbdist.serialization.pushed_values import record_pushed_values
from nbdist.serialization.receiver import RestoreReceiver
from nbdist.serialization.transfers import ReducedObjects, use_reducer
from nbdist.serialization.unpickling_errors import (
    identify_failed_variable,
    mark_variables,
    unmark_variables,
)

from .process_state import ImportRestorer, ImportState
from .survivor_state import EnvironmentRestorer, pickle_random_state
from .tasks import Objects, receive_payload
from .variable_survey import collect_variables, limit_function_globals
from .variables import FINALIZER_KEY, RestartRules, assign_variables

_STATE_KEY = "the imports and the seed"
_VARIABLES_KEY = "the variables"


@dataclass
class RestartPlan:
    """Which rank gets which variables."""

    new_size: int
    source: int
    """The old rank that supplies the new ones."""
    names_by_rank: dict[int, list[str]]
    """By idle old rank, the variables to pickle, in an order that aligns collective calls."""
    new_ranks: list[int]
    """The ranks of the new world that have no idle predecessor."""
    replicated_names: list[str]
    """The variables that the new ranks get."""
    pushed_names: list[str]
    """Those of them that count as pushed afterwards."""
    copied_names: list[str]
    """Those of them that also replace the survivors' own values."""

    @property
    def source_readers(self) -> list[int]:
        """The ranks of the new world that unpickle the payload of `source`."""
        return sorted([*self.new_ranks, *[self.source] * (self.source < self.new_size)])

    def get_origin(self, rank: int) -> int:
        """Returns the old rank whose payload `rank` of the new world unpickles."""
        return self.source if rank in self.new_ranks else rank


def export_planned_variables(shell: Any, plan: RestartPlan, endpoint: str | None) -> Objects | None:
    """A collective of the idle ranks. A rank that has no successor only contributes its shards."""
    world = get_world()
    random_state = pickle_random_state(is_same_size=plan.new_size == world.size)
    variables = collect_variables(shell, plan.names_by_rank[world.rank])
    rules = RestartRules(variables, is_same_world=plan.new_size == world.size)
    finalizer = rules.gather_shards()
    if world.rank >= plan.new_size and world.rank != plan.source:
        return None
    # New ranks read this too, and the directory and environment may differ by rank.
    own_imports = ImportState.capture_state()
    imports = own_imports._replace(working_directory=None, variables={})
    restorers = EnvironmentRestorer(world.rank, own_imports), ImportRestorer(imports)
    objects = {
        _STATE_KEY: (restorers, random_state, seeding.shared_seed),
        _VARIABLES_KEY: mark_variables(variables),
        FINALIZER_KEY: finalizer,
    }
    return ReducedObjects(objects, limit_function_globals(rules.reduce_object, variables), endpoint)


def restore_planned_variables(
    shell: Any, plan: RestartPlan, payloads: Mapping[int, SerializedPayload]
) -> None:
    """A collective. `payloads` are the results of `export_planned_variables`, by old rank."""
    rank = get_world().rank
    is_new = rank in plan.new_ranks
    origin = plan.get_origin(rank)
    readers = plan.source_readers if origin == plan.source else [rank]
    random_state = b""

    def load_objects() -> Objects:
        nonlocal random_state
        with identify_failed_variable():
            objects = receive_payload(payloads[origin], readers)
        # The seed orders each `ShardedSampler`.
        _, random_state, seeding.shared_seed = objects.pop(_STATE_KEY)
        return unmark_variables(objects.pop(_VARIABLES_KEY)) | objects

    omitted_names = set(plan.names_by_rank[origin]) - set(plan.replicated_names) if is_new else ()
    assign_variables(shell, load_objects, omitted_names)
    if plan.copied_names:
        _broadcast_variables(shell.user_ns, plan.copied_names, plan.source_readers[0])
    record_pushed_values({n: shell.user_ns[n] for n in plan.pushed_names}, has_all_ranks=True)
    if not is_new:  # last, since unpickling may draw random numbers
        pickle.loads(random_state)._replace(shared_seed=seeding.shared_seed).restore_state()


def _broadcast_variables(namespace: Objects, names: list[str], root: int) -> None:
    variables = {name: namespace.get(name) for name in names}
    reducer = limit_function_globals(RestartRules({}, is_same_world=False).reduce_object, ())
    with use_reducer(reducer), RestoreReceiver().enter_scope():
        namespace.update(broadcast_object(variables, root))
