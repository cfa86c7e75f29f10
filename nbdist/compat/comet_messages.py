"""Moves the messages of comet_ml's queue from one process to an experiment in another.

The SDK turns each logging call into messages, which hold the step, epoch, context and time of the
call. Neither they nor the queue are public. Importing this module imports the SDK.
"""

# mypy: disable-error-code="no-untyped-call"

import copy
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from comet_ml import generalized_equality, messages
from comet_ml._typing import TemporaryFilePath
from comet_ml.file_utils import write_file_like_to_tmp_file
from comet_ml.messages_utils import convert_upload_in_memory_to_file_message

_COUNTER_PARAMETERS = {"curr_step": "step", "curr_epoch": "epoch"}


class _FileSnapshot:
    """A file's present content. It unpickles as the path of a new temporary file."""

    def __init__(self, path: str, deletes_file: bool) -> None:
        self._suffix, self._content = Path(path).suffix, Path(path).read_bytes()
        if deletes_file:
            os.unlink(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _write_temporary_file, (self._suffix, self._content)


def _write_temporary_file(suffix: str, content: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
        file.write(content)
    return TemporaryFilePath(file.name)


def detach_message(message: Any) -> Any:
    """Returns `message` in a form that refers to no file or callback of this process."""
    if isinstance(message, messages.UploadInMemoryMessage):
        message = convert_upload_in_memory_to_file_message(message, tempfile.gettempdir())
    fields = vars(message)
    if "file_path" in fields:
        fields.update(file_path=_FileSnapshot(message.file_path, message.clean), clean=True)
    if "thumbnail_path" in fields:
        message.thumbnail_path = _FileSnapshot(message.thumbnail_path, deletes_file=True)
        message.items = [
            item._replace(file_path=_FileSnapshot(item.file_path, deletes_file=True))
            for item in message.items
        ]
    if callbacks := message.get_message_callbacks():
        message.set_message_callbacks(callbacks._make([None] * len(callbacks)))
    return message


def detach_artifact(artifact: Any) -> Any:
    """Returns a copy of `artifact` that holds the content of its local assets."""

    def detach_asset(asset: Any) -> Any:
        if not hasattr(asset, "local_path_or_data"):  # a remote asset
            return asset
        if hasattr(asset, "to_preprocessed_file_asset"):  # a file object
            path = write_file_like_to_tmp_file(asset.local_path_or_data, tempfile.gettempdir())
            return asset.to_preprocessed_file_asset(_FileSnapshot(path, deletes_file=True), False)
        return asset.copy(_FileSnapshot(asset.local_path_or_data, deletes_file=False), False)

    artifact = copy.copy(artifact)
    artifact._assets = {name: detach_asset(asset) for name, asset in artifact._assets.items()}
    return artifact


def get_counter_update(message: Any) -> dict[str, Any]:
    """Returns {"step": value} or {"epoch": value} if `message` sets that counter, or else {}."""
    param = getattr(message, "param", None)
    counter = param and _COUNTER_PARAMETERS.get(param["paramName"])
    return {counter: param["paramValue"]} if param and counter else {}


def enqueue_message(experiment: Any, message: Any, inherited_counters: Collection[str]) -> None:
    """Has the effect on `experiment` of the call that created `message` in another process.

    Args:
        experiment: A live experiment of the SDK.
        message: The result of `detach_message`, after unpickling.
        inherited_counters: Those of "step" and "epoch" for which the experiment's value applies.
    """
    for attribute in "metric", "param", "params", "additional_params":
        entry = getattr(message, attribute, None) or {}
        for counter in entry.keys() & inherited_counters:
            entry[counter] = getattr(experiment, f"curr_{counter}")
    for counter, value in get_counter_update(message).items():
        setattr(experiment, f"curr_{counter}", value)
    prefix = f"{message.context}_" if getattr(message, "context", None) else ""
    if isinstance(message, messages.MetricMessage):
        metric: Any = message.metric
        experiment.metrics[metric["metricName"]] = metric["metricValue"]
        experiment._summary.set("metrics", prefix + metric["metricName"], metric["metricValue"])
    elif isinstance(message, messages.ParameterMessage):
        param: Any = message.param or message.params
        name, value = prefix + param["paramName"], param["paramValue"]
        if name in experiment.params and generalized_equality.equal(value, experiment.params[name]):
            return
        experiment.params[name] = value
        if name not in _COUNTER_PARAMETERS:
            experiment._summary.set("parameters", name, value)
    elif isinstance(message, messages.LogOtherMessage):
        experiment.others[message.key] = message.value
        experiment._summary.set("others", message.key, message.value)
        if message.key == "Name":
            experiment.name = message.value
    else:
        _attach_upload(experiment, message)
    experiment._enqueue_message(message)


def _attach_upload(experiment: Any, message: Any) -> None:
    """Fills in what only the sending experiment knows."""
    url_params = getattr(message, "additional_params", None) or {}
    if "runId" in url_params:
        url_params["runId"] = experiment.run_id
    if "figCounter" in url_params:
        url_params["figCounter"] = experiment.figure_counter
        experiment.figure_counter += 1
    if model_name := url_params.get("groupingName") or getattr(message, "model_name", None):
        # `register_model` waits for these.
        callbacks = experiment._log_model_synchronization_callbacks(model_name, None, None)
        message.set_message_callbacks(message.get_message_callbacks()._make(callbacks))


def enqueue_metric(
    experiment: Any, name: str, value: float, step: int, epoch: int | None, timestamp: float
) -> None:
    """Like `log_metric`, which has no parameter for the `timestamp`, in Unix seconds."""
    message = messages.MetricMessage(timestamp=int(timestamp * 1000))
    message.set_metric(name, value, step=step, epoch=epoch)
    experiment._enqueue_message(message)
