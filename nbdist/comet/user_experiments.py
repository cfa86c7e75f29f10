"""The experiments that users start themselves, in the kernel or on a rank."""

import functools
import pickle
import sys
from contextlib import suppress
from typing import Any

from nbdist.compat.comet import call_after_experiment_creation
from nbdist.errors import NbdistError
from nbdist.tracking import register_logger_key
from nbdist.tracking.context import is_cluster_rank
from nbdist.tracking.notices import post_notice
from nbdist.tracking.registry import registry
from nbdist.tracking.run import LoggerCall


def record_new_experiment_keys() -> None:
    """For a rank, where an experiment may start and end within one cell."""
    call_after_experiment_creation(_record_experiment_key)


def _record_experiment_key(experiment: Any) -> None:
    with suppress(NbdistError):  # in a fork
        register_logger_key("comet", experiment.get_key())


def reduce_experiment(value: Any) -> Any:
    """Pickles the kernel's experiment as a proxy, which holds its key and not the API key."""
    if is_cluster_rank() or not isinstance(value, sys.modules["comet_ml"].CometExperiment):
        return NotImplemented
    from nbdist.compat.comet_recorder import get_experiment_state

    from . import proxy

    key = value.get_key()
    proxy.pushed_experiments[key] = value
    registry.call_handlers[key] = functools.partial(_handle_call, value)
    return proxy.restore_pushed_experiment, (key, get_experiment_state(value))


def _handle_call(experiment: Any, call: LoggerCall) -> None:
    """The SDK only queues what it is given, so this does not block."""
    if experiment.ended:
        post_notice(
            f"The Comet experiment {call.key} has ended, so what the ranks log to it is dropped."
        )
        registry.call_handlers[call.key] = lambda _: None
        return
    try:
        if experiment.alive:  # not disabled
            pickle.loads(call.pickled_call).apply_to_experiment(experiment)
    except Exception as error:
        post_notice(f"A call to Comet from rank {call.rank} failed: {error!r}")
