"""Patches of comet_ml."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbdist.system.import_hook import call_after_import


def call_after_experiment_creation(callback: Callable[[Any], None]) -> None:
    """Passes each new experiment to `callback`. The SDK has no hook for that.

    It wraps the constructor of the base class of all experiments, once the user imports the SDK.
    """

    def wrap_constructor(module: ModuleType) -> None:
        initialize = module.CometExperiment.__init__

        @functools.wraps(initialize)
        def initialize_and_notify(self: Any, *args: Any, **kwargs: Any) -> None:
            initialize(self, *args, **kwargs)
            callback(self)

        module.CometExperiment.__init__ = initialize_and_notify

    call_after_import("comet_ml.experiment", wrap_constructor)
