"""Patches of Transformers, which has no way to add a `report_to` name. This does not import it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from nbdist.system.import_hook import call_after_import
from nbdist.system.method_hooks import wrap_attribute, wrap_method

_LIST_FUNCTION = "get_available_reporting_integrations"


def register_integration(name: str, get_callback_class: Callable[[], type]) -> None:
    """Makes `report_to` accept `name`, and makes "all" include it."""

    def patch_module(module: ModuleType) -> None:
        module.INTEGRATION_TO_CALLBACK[name] = get_callback_class()
        wrap_attribute(module, _LIST_FUNCTION, lambda original: [*original(), name])
        # The lazy package may have cached the original.
        vars(sys.modules["transformers.integrations"]).pop(_LIST_FUNCTION, None)

    call_after_import("transformers.integrations.integration_utils", patch_module)


def wrap_trainer_calls(
    create_context: Callable[[list[object]], AbstractContextManager[None]],
) -> None:
    """Runs `train` and `evaluate` in `create_context(callbacks)`: no callback sees an exception."""

    def call_in_context(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with create_context(trainer.callback_handler.callbacks):
            return original(trainer, *args, **kwargs)

    for method in "train", "evaluate":
        wrap_method(f"transformers.trainer:Trainer.{method}", call_in_context)
