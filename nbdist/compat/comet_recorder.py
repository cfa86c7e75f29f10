"""An experiment of comet_ml that hands over its messages instead of sending them.

It runs the SDK's own methods, so arguments, results and errors are those of a real experiment, and
the SDK's integrations, which call private methods, accept it. Importing this imports the SDK.
"""

# mypy: disable-error-code="no-untyped-call"

import functools
import inspect
import os
import tempfile
import threading
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from comet_ml import CometExperiment
from comet_ml.config.config_api import get_global_experiment, set_global_experiment

from .comet_messages import detach_message

_STATE_ATTRIBUTES = (
    *("name", "project_name", "workspace", "context", "curr_step", "curr_epoch"),
    *("params", "metrics", "others", "tags"),
    *("upload_limit", "video_upload_limit", "asset_upload_limit", "points_3d_upload_limits"),
    *("upload_web_asset_url_prefix", "upload_web_image_url_prefix"),
    *("upload_api_asset_url_prefix", "upload_api_image_url_prefix"),
)
_CALLER_INSPECTING_METHODS = ("log_code", "_log_code_asset")  # they would log a wrapper's file


def get_experiment_state(experiment: Any) -> dict[str, Any]:
    """The attributes that the logging methods and the getters read. The API key is not one."""
    return {name: getattr(experiment, name) for name in _STATE_ATTRIBUTES}


class RecordingExperiment(CometExperiment):
    """A subclass implements `prepare_call`, `send_message` and `format_metric_name`."""

    curr_step: Any
    inherited_counters: Collection[str] = ()
    """Those of "step" and "epoch" that the receiver of the messages fills in."""

    def __init__(self, key: str) -> None:
        self._call_state = threading.local()
        running_experiment = get_global_experiment()
        set_global_experiment(None)  # or the constructor would end it
        try:
            inspect.unwrap(CometExperiment.__init__)(self, experiment_key=key, disabled=True)
        finally:
            set_global_experiment(running_experiment)
        os.rmdir(self.tmpdir)  # nothing would remove it later
        self.tmpdir, self.alive, self.disabled = tempfile.gettempdir(), True, False
        streamer: Any = SimpleNamespace(
            put_message_in_q=lambda message: self.send_message(detach_message(message))
        )
        self.streamer = streamer

    def prepare_call(self) -> None:
        """Runs before each logging call, outside the SDK's handlers, which swallow exceptions."""
        raise NotImplementedError

    def send_message(self, message: Any) -> None:
        """Takes a message for `enqueue_message`, which it must pickle at once."""
        raise NotImplementedError

    def format_metric_name(self, name: str) -> str:
        raise NotImplementedError

    @staticmethod
    def _print_environment_warnings() -> None:
        """The SDK's would ask the user to call `end()`."""

    def _log_metric(self, name: Any, *args: Any, **kwargs: Any) -> None:
        super()._log_metric(self.format_metric_name(str(name)), *args, **kwargs)

    def _log_parameter(self, name: Any, *args: Any, **kwargs: Any) -> None:
        # The receiver drops repeated values, since another process may have changed this one.
        self.params.pop(self._fullname(str(name), kwargs.get("include_context", True)), None)
        super()._log_parameter(name, *args, **kwargs)

    def _get_asset_upload_step(self) -> int | None:
        """The SDK passes the result to `set_step`, which would end the inheritance."""
        return None if "step" in self.inherited_counters else super()._get_asset_upload_step()


def _wrap_logging_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call_method(self: RecordingExperiment, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._call_state, "is_in_call", False):  # one of these methods calls another
            return method(self, *args, **kwargs)
        self.prepare_call()
        self._call_state.is_in_call = True
        try:
            return method(self, *args, **kwargs)
        finally:
            self._call_state.is_in_call = False

    return call_method


for _name, _method in inspect.getmembers(RecordingExperiment, inspect.isfunction):
    if {"log", "set"} & set(_name.split("_")) and _name not in _CALLER_INSPECTING_METHODS:
        setattr(RecordingExperiment, _name, _wrap_logging_method(_method))
