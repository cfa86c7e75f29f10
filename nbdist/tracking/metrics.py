"""`log`, which is called in training loops and so minimizes its overhead."""

import operator
import threading
from array import array
from collections.abc import Collection, Mapping
from functools import partial
from time import time
from typing import Any

from numpy import nan, ndarray
lazy from numpy import ma

from .context import context
from .lifecycle import ensure_current_run, get_logging_rank, record_active_logger_keys
from .media.files import MediaFile
from .media.values import Media, compute_media_id, convert_to_media, format_media_path
from .params import normalize_text
from .pending import DeviceScalar, flush_pending_points, is_device_scalar, pending_points
from .run import Run
from .series import SeriesKind

MAX_METRICS = 10_000
_STEP_LIMIT = 2**53  # steps are stored as float64
_TEXT_TYPES = (str, bytes, bytearray)  # which float() would parse
_new_series_lock = threading.RLock()


def log(
    values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **named: Any
) -> None:
    """Records numbers and media in the current run. Any rank may call it alone.

    It waits for media while the store falls behind, and for the metric that prunes a sweep.

    Args:
        values: Metrics by name, for names that are not identifiers.
        step: The x coordinate. By default, one more than the metric's last step on this rank.
        **named: Metrics: numbers, or arrays or tensors of one element, on any device. Or
            media: an `Image`, a `Histogram`, a `Text` or a matplotlib figure.

    Example:
        nbdist.log(loss=loss)
        nbdist.log({"val/accuracy": accuracy}, step=epoch)
        nbdist.log(loss=loss, samples=nbdist.Image(batch), step=step)
    """
    if values is not None:
        if type(values) is not dict and not isinstance(values, Mapping):
            raise TypeError("log takes named numbers: log(loss=0.5), or log({'val/loss': 0.5})")
        keywords, named = named, {**values, **named}
        if keywords and len(named) < len(values) + len(keywords):
            raise TypeError(f"log got the metric {min(keywords.keys() & values)!r} twice")
    if step is not None and not (type(step) is int and 0 <= step < _STEP_LIMIT):
        step = convert_step(step)
    series_cache, has_other_values = context.series_cache, False
    for name in named:  # all are validated before any is recorded
        if type(named[name]) is not float:
            named[name] = _convert_value(name, named[name])
            has_other_values = has_other_values or type(named[name]) is not float
        if name not in series_cache:
            _validate_name(name, named)
    if has_other_values or pending_points:
        if media := {n: v for n, v in named.items() if not isinstance(v, float | DeviceScalar)}:
            _record_media(media, step)
            named = {name: value for name, value in named.items() if name not in media}
        ensure_current_run()  # starts the saver, which flushes a script's pending points
        pending_points.append((named, partial(_record_points, step=step, timestamp=time())))
        flush_pending_points(wait=False)
    else:
        _record_points(named, step, time())
    if context.on_log is not None:
        context.on_log(named)


def _record_points(values: dict[str, float], step: int | None, timestamp: float) -> None:
    series_cache = context.series_cache
    for name in values:
        if name in series_cache:
            points = series_cache[name]
            # No call lies between the read and the append, so no other thread can run there.
            points.fromlist([points[-3] + 1.0 if step is None else step, timestamp, values[name]])
        else:
            run = ensure_logged_run()
            series_cache[name] = _append_point(run, "metric", name, step, timestamp, values[name])


def ensure_logged_run() -> Run:
    """Returns the current run, and records that this cell or script has logged to it."""
    is_first, run = not context.series_cache, ensure_current_run()
    if is_first:
        run.final_status, context.logged_run = "finished", run
        record_active_logger_keys()
    return run


def _record_media(values: dict[str, Media], step: int | None) -> None:
    contents = {name: value.to_bytes() for name, value in values.items()}
    run, rank = ensure_logged_run(), get_logging_rank()
    for name in values:
        if (name, rank) not in run.media_points and len(run.media_points) >= MAX_METRICS:
            _check_name_count(name, run.media_names, values)
    run.files.limit_backlog()  # first, so that an interrupt of the wait leaves nothing logged
    ids, timestamp = {name: compute_media_id(data) for name, data in contents.items()}, time()
    run.files.add_operations(
        MediaFile(format_media_path(ids[name], type(value)), contents[name])
        for name, value in values.items()
    )
    for name in values:
        _append_point(run, "media", name, step, timestamp, ids[name])


def _append_point(
    run: Run, kind: SeriesKind, name: str, step: float | None, timestamp: float, value: float
) -> array[float]:
    """Returns the series, which it creates if necessary."""
    key, table = (normalize_text(name), get_logging_rank()), run.get_series_table(kind)
    with _new_series_lock:  # or one thread's new series would replace another's
        points = table.get(key) or array("d")
        previous_step = run.previous_steps.pop((key, kind), None)  # of another process
        if step is None and previous_step is not None:
            step = max([previous_step, *points[-3:-2]]) + 1
        elif step is None and not points:
            step = 0
        points.fromlist([points[-3] + 1.0 if step is None else step, timestamp, value])
        table[key] = points
    return points


def _validate_name(name: object, values: Mapping[str, Any]) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a metric's name must be a str, got {name!r}")
    name.encode()  # raises for a lone surrogate, which the store cannot hold
    _check_name_count(name, context.series_cache, values)


def _check_name_count(name: str, known: Collection[str], values: Collection[str]) -> None:
    if len(known) + len(values) > MAX_METRICS and len({*known, *values}) > MAX_METRICS:
        raise ValueError(
            f"{name!r} exceeds the limit of {MAX_METRICS:,} metrics per run. If its name contains "
            "a counter, pass that as step= instead."
        )


def convert_step(step: Any) -> int:
    try:
        index = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        raise TypeError(f"step must be an integer, got {step!r}") from None
    if abs(index) >= _STEP_LIMIT:
        raise ValueError(f"step must be below 2**53 in magnitude, got {index}")
    return index


def _convert_value(name: str, value: Any) -> float | DeviceScalar | Media:
    if not getattr(value, "is_cpu", True) and is_device_scalar(value):
        return DeviceScalar(value)
    try:
        # item() takes a tensor with gradients, and one element in any shape.
        number = value.item() if hasattr(value, "item") else value
        if isinstance(value, ndarray) and ma.is_masked(value):
            return nan  # item() gives the data under the mask
        if type(number) is float:
            return number
        if not isinstance(number, _TEXT_TYPES):
            return float(number)
    except TypeError, ValueError, RuntimeError, OverflowError:
        pass
    if media := convert_to_media(value):
        return media
    shape = f" of shape {tuple(value.shape)}" if getattr(value, "shape", ()) else ""
    wrappers = "nbdist.Image(value) or nbdist.Histogram(value)"
    raise TypeError(
        f"metric {name!r} must be one real number, not {type(value).__name__}{shape}. To log it "
        f"as media, pass {'nbdist.Text(value)' if isinstance(value, _TEXT_TYPES) else wrappers}."
    )
