"""Restores the process-wide state after a trial, and seeds the global generators for it."""

import os
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
lazy import torch

from nbdist.collectives import seeding
from nbdist.collectives.seeding import SharedSeed
from nbdist.compat.os_environment import get_environment_snapshot
from nbdist.system import accelerator
from nbdist.system.import_hook import call_after_import
from nbdist.system.scoped_state import replace_attributes
from nbdist.system.torch_settings import TorchSettings
from nbdist.system.working_directory import get_working_directory

_active_scopes: list[tuple[ExitStack, int | None]] = []
"""The cleanups and the rank's seed of the trial that is running, which may import a library."""


@contextmanager
def isolate_process_state(seed: int | None, seed_offset: int) -> Iterator[None]:
    """Has the effect of `nbdist.seed(seed)`, but does not import torch. None seeds nothing."""
    with ExitStack() as cleanups:
        if directory := get_working_directory():
            cleanups.callback(os.chdir, directory)
        cleanups.callback(_restore_environment, get_environment_snapshot())
        cleanups.callback(sys.path.__setitem__, slice(None), sys.path.copy())
        for name in "stdout", "stderr", "argv":
            cleanups.callback(setattr, sys, name, getattr(sys, name))
        cleanups.enter_context(warnings.catch_warnings())
        cleanups.enter_context(np.errstate(**np.geterr()))
        cleanups.enter_context(np.printoptions())
        rank_seed = None
        if seed is not None:
            cleanups.callback(random.setstate, random.getstate())
            cleanups.callback(np.random.set_state, np.random.get_state(legacy=False))
            rank_seed = (seeding.compute_rank_seed(seed) + seed_offset) % 2**32
            random.seed(rank_seed)
            np.random.seed(rank_seed)
            cleanups.enter_context(replace_attributes(seeding, shared_seed=SharedSeed(seed)))
        _active_scopes.append((cleanups, rank_seed))
        cleanups.callback(_active_scopes.clear)
        for module_name, isolate_library in _LIBRARY_ISOLATORS.items():
            if module := sys.modules.get(module_name):
                isolate_library(module)
        yield


def _isolate_matplotlib_state(matplotlib: Any) -> None:
    def restore_parameters(values: dict[str, Any]) -> None:
        # These two follow the loaded backend, which stays loaded.
        del values["backend"], values["interactive"]
        dict.update(matplotlib.rcParams, values)

    for cleanups, _ in _active_scopes:  # its own methods would validate each value
        cleanups.callback(restore_parameters, dict(dict.items(matplotlib.rcParams)))


def _isolate_sklearn_state(sklearn: Any) -> None:
    for cleanups, _ in _active_scopes:
        cleanups.enter_context(sklearn.config_context())


def _isolate_torch_state(_module: Any) -> None:
    for cleanups, rank_seed in _active_scopes:
        settings = TorchSettings.capture_state()
        cleanups.callback(settings.restore_settings)
        if rank_seed is not None:
            cleanups.callback(settings.restore_generators)
            torch.default_generator.manual_seed(rank_seed)
            accelerator.seed_generators(rank_seed)


def _restore_environment(variables: Mapping[str, str]) -> None:
    if (current_variables := get_environment_snapshot()) is not variables:
        for name in current_variables.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - current_variables.items())


_LIBRARY_ISOLATORS = {
    "torch": _isolate_torch_state,
    "matplotlib": _isolate_matplotlib_state,
    "sklearn": _isolate_sklearn_state,
}
for _module_name, _isolate_library in _LIBRARY_ISOLATORS.items():
    call_after_import(_module_name, _isolate_library)
