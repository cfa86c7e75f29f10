"""Loads a stored run. What it returns is what the writer saved, and anything else is an error."""

import gc
import json
import socket
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from ..activity import Activity
from ..media.artifacts import Artifact
from ..outcome import SweepPosition
from ..params_json import decode_params
from ..restarts import Restart
from ..run import Run, Status, WriterProcess, combine_statuses
from ..series import SERIES_KINDS, SeriesKey, SeriesKind
from . import records
from .database import read_database
from .stored_points import StoredPoints, StoredSeries

_CLOCK_TOLERANCE_SECONDS = 5

type _SeriesByKind = dict[SeriesKind, dict[SeriesKey, StoredSeries]]


def load_run(path: Path) -> Run:
    """A run whose points are read when they are used.

    Raises:
        NbdistError: The file is missing, damaged or of a newer format. So may a read of its points.
    """
    return read_database(path, partial(_read_run, path))


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """For loading many runs, whose live objects the collector would traverse again and again."""
    # Otherwise, if another thread's block ended between these calls, it would stay disabled.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_run(path: Path, database: sqlite3.Connection) -> Run:
    [(version,)] = database.execute("PRAGMA run.user_version")
    if version > records.FORMAT_VERSION:
        raise ValueError(f"its format is version {version}, which needs a newer nbdist")
    if version == 1:
        return _create_run(path, *_read_format_1(database))
    texts = dict(database.execute("SELECT key, json FROM records"))
    return _create_run(path, *_parse_format_2(texts))


def _create_run(path: Path, headers: list[dict[str, Any]], series: _SeriesByKind) -> Run:
    fields = {name: headers[0][name] for name in (*records.HEADER_FIELDS, "source")}
    params = decode_params(headers[0]["params"])
    run = Run(**fields, params=params, id=path.stem)
    for kind in SERIES_KINDS:
        run.set_series_table(kind, StoredPoints(path, series.get(kind, {})))
    run.resume_time = headers[0].get(records.RESUME_FIELD, 0.0)
    run.upload_keys = headers[0].get(records.UPLOADS_FIELD, {})
    if position := headers[0].get(records.SWEEP_FIELD):
        run.sweep = SweepPosition(*position)
    run.traceback = headers[0].get(records.TRACEBACK_KEY, "")
    run.result_size = headers[0].get(records.RESULT_KEY, {}).get("size", 0)
    run.writer_process = WriterProcess(*headers[0]["process"])
    run.status = combine_statuses(map(_get_current_status, headers))
    run.restarts = headers[0].get("restarts", {})
    run.files.directory = path.with_suffix("")
    run.artifacts = dict.fromkeys(headers[0].get("artifacts", ()))
    for header in headers:
        run.logger_keys |= {int(rank): value for rank, value in header["logger_keys"].items()}
        run.activity |= {int(rank): Activity(*value) for rank, value in header["activity"].items()}
    return run


def _parse_format_2(texts: dict[str, str]) -> tuple[list[dict[str, Any]], _SeriesByKind]:
    stored_checksum = texts.pop(records.CHECKSUM_KEY, None)
    if stored_checksum != str(sum(map(records.compute_record_checksum, texts, texts.values()))):
        raise ValueError("the file is damaged: the checksum of its records does not match")
    # One call, since each costs as much as parsing a record.
    values = dict(zip(texts, json.loads(f"[{','.join(texts.values())}]"), strict=True))
    header = values["header"]
    for name in "params", "source", "logger_keys", "activity":
        header[name] = values[name]
    header |= {
        key: values[key] for key in (records.RESULT_KEY, records.TRACEBACK_KEY) if key in values
    }
    header["artifacts"] = [
        Artifact(key.removeprefix(records.ARTIFACT_PREFIX), *row)
        for key, rows in values.items()
        if key.startswith(records.ARTIFACT_PREFIX)
        for row in rows
    ]
    header["restarts"] = {}
    series: _SeriesByKind = {}
    for kind, layout in records.SERIES_LAYOUTS.items():
        for name, rank, restarts in values.get(layout.restarts_key, ()):
            header["restarts"][(name, rank), kind] = tuple(Restart(*row) for row in restarts)
        table = series[kind] = {}
        while row := values.get(f"{layout.record_prefix}{len(table)}"):
            table[row[0], row[1]] = StoredSeries(
                layout.first_block_series + len(table), records.SeriesSummary(*row)
            )
    return [header], series


def _read_format_1(
    database: sqlite3.Connection,
) -> tuple[list[dict[str, Any]], _SeriesByKind]:
    """It has a header for each rank of a script, and no checksums."""
    rows = database.execute("SELECT json FROM headers ORDER BY writer")
    headers = [json.loads(text) for (text,) in rows]
    for header in headers:
        header["process"].append(header["started"])
    keys: Iterable[SeriesKey] = database.execute(
        "SELECT metric, rank FROM points WHERE block = 0 ORDER BY rowid"
    )
    return headers, {"metric": dict.fromkeys(keys, StoredSeries())}


def _get_current_status(header: dict[str, Any]) -> Status:
    status: Status = header["status"]
    is_killed = status == "running" and has_process_exited(WriterProcess(*header["process"]))
    return "killed" if is_killed else status


def has_process_exited(writer: WriterProcess) -> bool:
    """An exit shows only on the host of that process."""
    if writer.host != socket.gethostname():
        return False
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(writer.pid)
        is_pid_reused = process.create_time() > writer.open_time + _CLOCK_TOLERANCE_SECONDS
        return is_pid_reused or process.status() == psutil.STATUS_ZOMBIE
    return True
