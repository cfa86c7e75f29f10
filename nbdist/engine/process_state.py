"""What a job inherits from a rank besides variables, as records that a new rank applies."""

import importlib
import os
import random
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import psutil

from nbdist.collectives import seeding
from nbdist.collectives.world import local_size
from nbdist.serialization.bindings import bindings
from nbdist.system.oom_kills import read_memory_limit
from nbdist.system.working_directory import get_working_directory
lazy from nbdist.torch.transfer.global_state import TorchState

from .user_modules import is_library_module

_STANDBY_HEADROOM_BYTES = 2**30  # for each rank, of which its standby takes a part

initial_environment: dict[str, str] = {}
"""The environment before the rank's first job. The agent sets it."""


class ImportState(NamedTuple):
    """The imported modules, and all that an import depends on."""

    working_directory: str | None
    path: list[str]
    variables: dict[str, str | None]
    """The environment variables that have changed. None stands for a deleted one."""
    module_names: list[str]

    @classmethod
    def capture_state(cls, only_libraries: bool = False) -> ImportState:
        environment = os.environ.copy()
        changed_names = {name for name, _ in environment.items() ^ initial_environment.items()}
        module_names = []
        # The cells' imports go first, since `sys.modules` has a module after those that it imports.
        for name, module in (bindings.modules | sys.modules).items():
            with suppress(AttributeError):  # it was not imported, but created by other code
                # An ordinary attribute access would execute a module of `LazyLoader`.
                spec = object.__getattribute__(module, "__spec__")
                if spec.name == name and (
                    not only_libraries or is_library_module(name, spec.origin)
                ):
                    module_names.append(name)
        variables = {name: environment.get(name) for name in changed_names}
        return cls(get_working_directory(), list(map(str, sys.path)), variables, module_names)

    def restore_state(self) -> None:
        if self.working_directory:
            os.chdir(self.working_directory)
        sys.path[:] = self.path
        for name, value in self.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        for name in self.module_names:
            if name not in sys.modules:
                with suppress(Exception):  # code that needs the module raises this error again
                    importlib.import_module(name)


@dataclass
class ImportRestorer:
    """Unpickling it restores `state` and `bindings`. The variables that follow may need them."""

    state: ImportState

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_imports, (self.state, bindings)


def _restore_imports(state: ImportState, _unpickled_bindings: None) -> None:
    state.restore_state()


class RandomState(NamedTuple):
    """The global generators and, if torch is imported, its other global state."""

    python_state: Any
    numpy_state: Any
    shared_seed: seeding.SharedSeed
    torch_state: Any
    """A `TorchState` or None. A `NamedTuple` evaluates its annotations, which would load torch."""

    @classmethod
    def capture_state(cls) -> RandomState:
        torch_state = TorchState.capture_state() if "torch" in sys.modules else None
        return cls(random.getstate(), np.random.get_state(), seeding.shared_seed, torch_state)

    def restore_state(self) -> None:
        if self.torch_state:
            self.torch_state.restore_state()
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)
        seeding.shared_seed = self.shared_seed


def describe_standby(_kernel: Any) -> ImportState | None:
    """A query for what this rank's standby should import, or None if the host lacks the memory.

    The user's own modules are left out, since importing one may load data or take a GPU.
    """
    unused_bytes = read_memory_limit() - psutil.Process().memory_info().rss * local_size()
    if (
        min(unused_bytes, psutil.virtual_memory().available)
        < _STANDBY_HEADROOM_BYTES * local_size()
    ):
        return None
    return ImportState.capture_state(only_libraries=True)


def prepare_standby(_kernel: Any, imports: ImportState) -> None:
    """A query that applies a result of `describe_standby`."""
    with suppress(OSError):  # the working directory is gone, which the restart then reports
        imports.restore_state()
