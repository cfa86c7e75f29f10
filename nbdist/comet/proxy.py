"""Proxies for Comet experiments that another process holds. Importing this imports the SDK."""

import functools
import time
from typing import Any

from nbdist.errors import NbdistError
from nbdist.serialization import pickling
from nbdist.tracking import register_logger_key
from nbdist.tracking.context import context
from nbdist.tracking.lifecycle import ensure_current_run, get_logging_rank, get_open_run
from nbdist.tracking.pending import flush_pending_points
from nbdist.tracking.redaction import redact_value
from nbdist.tracking.registry import registry
from nbdist.tracking.run import LoggerCall, Run

from .options import CometOptions
from .switches import import_sdk

import_sdk()

from nbdist.compat.comet_messages import detach_artifact, get_counter_update  # noqa: E402
from nbdist.compat.comet_recorder import RecordingExperiment, get_experiment_state  # noqa: E402

from .calls import RelayedMessage, RelayedMethodCall  # noqa: E402

_COUNTERS = frozenset({"step", "epoch"})
_RELAYED_METHODS = (
    "create_symlink",
    "log_embedding",
    "register_model",
    "send_notification",
    "set_offline_zip_uploader",
)
_UNAVAILABLE_METHODS = (
    *("end", "clean", "display", "display_project"),
    *("get_artifact", "get_hf_dataset", "register_callback"),
)

pushed_experiments: dict[str, Any] = {}
"""By key, the SDK's experiments that this process has pushed to the ranks."""


class ExperimentProxy(RecordingExperiment):
    """Evaluates each call in this process, and relays the result without waiting."""

    _remedy: str

    def __repr__(self) -> str:
        return f"<Comet experiment {self.id}>"

    def format_metric_name(self, name: str) -> str:
        return name

    def send_message(self, message: Any) -> None:
        self._send_call(RelayedMessage(message, time.time(), self.inherited_counters))

    def flush(self, timeout: float | None = None) -> bool:
        """Does nothing: calls are forwarded as they are made."""
        return True

    def add_tag(self, tag: str) -> bool:
        return self.add_tags([tag])

    def add_tags(self, tags: list[str]) -> bool:
        if is_valid := bool(super().add_tags(tags)):
            self._relay_method("add_tags", redact_value(tags))
        return is_valid

    def log_artifact(self, artifact: Any) -> Any:
        self._relay_method("log_artifact", detach_artifact(artifact))

    def _relay_method(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        self.prepare_call()
        names = ["context", *(f"curr_{name}" for name in _COUNTERS - {*self.inherited_counters})]
        attributes = {name: getattr(self, name) for name in names}
        self._send_call(RelayedMethodCall(method, args, kwargs, attributes))

    def _reject_method(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        raise NbdistError(
            f"{method}() is not available here: another process holds this Comet experiment, and "
            f"other ranks may log to it. {self._remedy}"
        )

    def _send_call(self, call: RelayedMessage | RelayedMethodCall) -> None:
        logger_call = LoggerCall(self.id, get_logging_rank(), pickling.dumps(call), "comet")
        registry.route_logger_call(logger_call, ensure_current_run())


for _names, _handler in [
    (_RELAYED_METHODS, ExperimentProxy._relay_method),
    (_UNAVAILABLE_METHODS, ExperimentProxy._reject_method),
]:
    for _name in _names:
        setattr(ExperimentProxy, _name, functools.partialmethod(_handler, _name))


class RunExperimentProxy(ExperimentProxy):
    """The open run's experiment. `nbdist.log` on this rank sets its current step too."""

    _remedy = "End it with nbdist.end_run(), and read from Comet with comet_ml.API()."
    _newest_point: tuple[float, float] | None = None
    """The time and the step of the last point that has set the current step."""

    def __reduce__(self) -> tuple[Any, ...]:
        return get_run_proxy, (self.id,)

    def prepare_call(self) -> None:
        (run, self._options), rank = self._get_run(), get_logging_rank()
        flush_pending_points(wait=True)
        series = (points for key, points in list(run.points.items()) if key[1] == rank)
        newest_point = max(((points[-2], points[-3]) for points in series), default=None)
        if newest_point and newest_point != self._newest_point:
            self._newest_point, self.curr_step = newest_point, int(newest_point[1])

    def format_metric_name(self, name: str) -> str:
        return self._options.format_metric_name(name, get_logging_rank())

    def get_name(self) -> str:
        return self.name or self._get_run()[0].name

    def get_parameter(self, name: str) -> Any:
        try:
            return super().get_parameter(name)
        except KeyError:
            return self._get_run()[0].params[name]

    def get_metric(self, name: str) -> Any:
        (run, options), rank = self._get_run(), get_logging_rank()
        if rank in run.ranks(name):
            return run.latest(name)[rank]
        return super().get_metric(options.format_metric_name(name, rank))

    def _get_run(self) -> tuple[Run, CometOptions]:
        run = get_open_run()
        if (
            run
            and isinstance(options := run.logger_options.get("comet"), CometOptions)
            and options.get_rank_key(get_logging_rank()) == self.id
        ):
            return run, options
        raise NbdistError(
            "this experiment is not that of the open run; call nbdist.comet.experiment() again"
        )


class PushedExperimentProxy(ExperimentProxy):
    """The kernel's own experiment. Each job starts at the step and epoch that it has there."""

    _remedy = "Call it in the kernel, which created the experiment."
    _job_run: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_pushed_experiment, (self.id, get_experiment_state(self))

    def prepare_call(self) -> None:
        register_logger_key("comet", self.id)
        if self._job_run is not context.default_run:
            self._job_run, self.inherited_counters = context.default_run, _COUNTERS

    def send_message(self, message: Any) -> None:
        self.inherited_counters = {*self.inherited_counters} - get_counter_update(message).keys()
        super().send_message(message)


@functools.lru_cache(maxsize=16)
def get_run_proxy(key: str) -> RunExperimentProxy:
    """One object for each recent key, since it has the current step, epoch and context."""
    return RunExperimentProxy(key)


_get_pushed_proxy = functools.cache(PushedExperimentProxy)


def restore_pushed_experiment(key: str, state: dict[str, Any]) -> Any:
    """In the process that created it, an experiment unpickles as itself."""
    if key in pushed_experiments:
        return pushed_experiments[key]
    proxy = _get_pushed_proxy(key)
    vars(proxy).update(state)
    return proxy
