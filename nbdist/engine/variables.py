"""The tasks that move a rank's variables in a pull or a restart.

An object is sharded (gathered and moved whole), replicated (any rank's copy will do), or else the
rank's own. `nbdist.torch.transfer` knows the first two kinds, and is imported only with torch.
"""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nbdist.collectives.group import Group, create_subgroup
from nbdist.collectives.world import get_world, local_rank
from nbdist.serialization import SerializedPayload, pickling
from nbdist.serialization.fingerprints import compute_fingerprints
from nbdist.serialization.transfers import ReducedObjects, skip_reduction, use_reducer
from nbdist.system.accelerator import get_current_device
lazy from nbdist.torch.transfer.orphaned_optimizers import guard_orphaned_optimizers
lazy from nbdist.torch.transfer.rules import TransferRules, create_summarizer

from .tasks import Objects, get_variables, receive_payload

SHARDED_NAMES_KEY = "the sharded variables"
"""The only entry of a result for which all ranks must first gather those variables."""
FINALIZER_KEY = "a sharded model"


def pull_variables(shell: Any, names: Sequence[str], has_all_ranks: bool) -> Objects:
    variables = get_variables(names, shell.user_ns)
    if "torch" not in sys.modules:
        return variables
    rules = TransferRules(variables, is_restart=False)
    if rules.sharded_names and not has_all_ranks:
        return {SHARDED_NAMES_KEY: rules.sharded_names}
    rules.gather_tensors()
    return ReducedObjects(variables, rules.reduce_object)


def pull_sharded_variables(
    shell: Any, names: Sequence[str], sharded_names: Sequence[str], sources: Sequence[int]
) -> Objects | None:
    """Runs on all ranks. Those outside `sources` only contribute their shards."""
    if get_world().rank in sources:
        return pull_variables(shell, names, has_all_ranks=True)
    TransferRules(get_variables(sharded_names, shell.user_ns), is_restart=False).gather_tensors()
    return None


def inspect_variables(shell: Any, names: Sequence[str], with_fingerprints: bool) -> Objects:
    """Reports which of `names` are defined and sharded, and how their values compare."""
    namespace, fingerprints = shell.user_ns, {}
    variables = {name: namespace[name] for name in names if name in namespace}
    rules = RestartRules(variables, is_same_world=True)
    if with_fingerprints:
        summarize = create_summarizer() if rules.torch_rules else lambda _: None
        with use_reducer(rules.reduce_object):
            rank_numbers = {get_world().rank, local_rank()}
            fingerprints = compute_fingerprints(variables, namespace, rank_numbers, summarize)
    return {
        "defined": list(variables),
        "sharded": rules.sharded_names,
        "fingerprints": fingerprints,
    }


def export_variables(
    shell: Any, names_by_rank: Mapping[int, Sequence[str]], source: int | None, endpoint: str | None
) -> Objects | None:
    """Returns this rank's variables for `restore_variables`, unless another is the `source`.

    They are served at `endpoint`, or by default at the rank's own.
    """
    rank = get_world().rank
    variables = get_variables(names_by_rank[rank], shell.user_ns)
    rules = RestartRules(variables, is_same_world=source is None)
    finalizer = rules.gather_shards()
    if source not in (None, rank):
        return None
    return ReducedObjects(variables | {FINALIZER_KEY: finalizer}, rules.reduce_object, endpoint)


def restore_variables(
    shell: Any, payloads: Sequence[SerializedPayload], omitted_names: Sequence[str]
) -> None:
    """Assigns the variables in `payloads`, which has one item for each rank or one for all.

    `omitted_names` are globals of kept functions that must not arrive with them.
    """
    world = get_world()

    def load_objects() -> Objects:
        if len(payloads) == 1:
            return receive_payload(payloads[0], world.ranks)
        return payloads[world.rank].deserialize_objects(get_device=get_current_device)

    assign_variables(shell, load_objects, omitted_names)


def assign_variables(
    shell: Any, load_objects: Callable[[], Objects], omitted_names: Iterable[str] = ()
) -> None:
    """A collective. `load_objects` unpickles what an earlier world has exported."""
    previous_variables = dict(shell.user_ns)
    with pickling.enter_world_restore():
        variables = load_objects()
    del variables[FINALIZER_KEY]
    shell.user_ns.update(variables)
    for name in omitted_names:
        shell.user_ns.pop(name, None)
    if "torch" in sys.modules:
        guard_orphaned_optimizers(shell.user_ns, previous_variables)


def list_variable_names(shell: Any) -> list[str]:
    """Returns the sorted names that the user has bound, without IPython's."""
    hidden = shell.user_ns_hidden
    return sorted(
        name
        for name, value in shell.user_ns.items()
        if not re.fullmatch(r"_{1,3}|__\w+__", name)
        and not (name in hidden and hidden[name] is value)
    )


class RestartRules:
    """Adds the rule for groups to those for torch's objects."""

    def __init__(self, variables: Objects, is_same_world: bool) -> None:
        has_torch = "torch" in sys.modules
        self.torch_rules = TransferRules(variables, is_restart=True) if has_torch else None
        self._is_same_world = is_same_world

    @property
    def sharded_names(self) -> list[str]:
        return self.torch_rules.sharded_names if self.torch_rules else []

    def gather_shards(self) -> object:
        """A collective. Returns the object to pickle last, under `FINALIZER_KEY`."""
        if not self.torch_rules:
            return None
        self.torch_rules.gather_tensors()
        return self.torch_rules.create_finalizer()

    def reduce_object(self, value: Any) -> Any:
        if not isinstance(value, Group):
            return (self.torch_rules.reduce_object if self.torch_rules else skip_reduction)(value)
        if value is get_world():
            return get_world, ()
        if not self._is_same_world:
            raise TypeError(
                f"it uses {value}, which is kept only if each rank gets its own variables back. "
                "Create it again after the restart."
            )
        return _restore_group, (value.ranks,)


def _restore_group(ranks: Sequence[int]) -> Group:
    return create_subgroup(get_world().host, ranks)
