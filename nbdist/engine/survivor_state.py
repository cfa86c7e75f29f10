"""The process state that a restart gives back to a surviving rank, and to no new rank."""

import os
import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nbdist.collectives.world import get_world
from nbdist.system.environment import build_torchrun_variables
from nbdist.system.exit_status import PARENT_RANK_VARIABLE

from .process_state import ImportState, RandomState

_WORLD_VARIABLES = {
    *build_torchrun_variables(0, [[0]]),
    *("MASTER_ADDR", "MASTER_PORT", "SLURM_LOCALID", PARENT_RANK_VARIABLE),
}
"""The environment variables that describe the old ranks, which have ended."""


@dataclass
class EnvironmentRestorer:
    """Unpickling it on `rank` restores the environment and working directory of `state`."""

    rank: int
    state: ImportState

    def __reduce__(self) -> tuple[Any, ...]:
        variables = {
            name: value
            for name, value in self.state.variables.items()
            if name not in _WORLD_VARIABLES
        }
        state = self.state._replace(variables=variables, module_names=[])
        return _restore_environment, (self.rank, state)


def _restore_environment(rank: int, state: ImportState) -> None:
    if get_world().rank == rank:
        state._replace(working_directory=None).restore_state()
        with suppress(OSError):  # the rank has moved to a host that lacks the directory
            os.chdir(state.working_directory or os.curdir)


def pickle_random_state(is_same_size: bool) -> bytes:
    """Returns a pickled `RandomState` whose `restore_state` makes no collective call."""
    state = RandomState.capture_state()
    if torch_state := state.torch_state:
        if not is_same_size:  # the default depends on the number of ranks
            del torch_state.settings.values["thread_count"]
        torch_state = torch_state._replace(is_group_implicit=False, backend=None)
    return pickle.dumps(state._replace(torch_state=torch_state))
