"""Saves a growing run to its file, at a cost that follows what is new."""

import json
import os
import socket
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nbdist.errors import NbdistError

from ..media.artifacts import Artifact
from ..params_json import encode_params
from ..redaction import collect_api_keys, redact
from ..run import Run
from ..series import SeriesId
from . import records
from .claims import HEARTBEAT_INTERVAL_SECONDS, release_claim
from .database import connect_writer, get_journal_path, is_truncated
from .directories import create_directory, create_private_file
from .locks import hold_pending_lock

_BLOCK_SIZE = 160  # points. It fits one page, since a save rewrites a series' last block.
_LARGE_BLOCK_SIZE = 32 * _BLOCK_SIZE  # replaces its blocks once full, since a read costs by the row
_NO_SPACE_ERRORS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)  # the second for a quota
_CONTENT_ERRORS = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class _ForeignContentError(Exception):
    """The file does not hold what this writer saved last."""


class RunFile:
    """The one writer of a run's file. It rewrites an open run's deleted or damaged file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._process = [socket.gethostname(), os.getpid(), time.time()]
        self._params: dict[str, Any] | None = None
        self._source_and_keys: tuple[str, set[str]] | None = None
        self._params_text = self._source_text = ""
        self._artifact_texts: dict[str, str] = {}
        self._artifact_count = 0
        self._has_saved_end = False
        self._saved_resume_time = self._heartbeat_time = 0.0
        self._forget_file()

    def save_run(self, run: Run) -> None:
        """Writes what is new. If the disk is full, it writes the points that fit and raises."""
        # The header is read first, so that a run that is saved as ended has all its points.
        header, texts = self._serialize_fields(run)
        has_ended = header["status"] != "running"
        if has_ended and self.is_deleted():
            return
        self._write_changes(run, header, texts)
        self._has_saved_end = has_ended
        if (resume_time := header.get(records.RESUME_FIELD, 0.0)) != self._saved_resume_time:
            release_claim(self.path, resume_time)  # the header now excludes other writers
            self._saved_resume_time = resume_time
        if not has_ended and time.time() > self._heartbeat_time + HEARTBEAT_INTERVAL_SECONDS:
            self._heartbeat_time = time.time()
            with suppress(OSError):  # the next write restores a deleted file
                os.utime(self.path)

    def is_deleted(self) -> bool:
        """Whether the file was removed from its store after the end of the run had been saved."""
        return self._has_saved_end and not self.path.exists() and self.path.parent.exists()

    def _write_changes(self, run: Run, header: dict[str, Any], texts: dict[str, str]) -> None:
        point_counts = {key: len(run.get_raw_points(*key)) // 3 for key in run.list_series_ids()}
        batch_size = max(point_counts.values(), default=0)  # the most new points of one series
        while True:
            batch = {
                key: min(count, saved_count + batch_size)
                for key, count in point_counts.items()
                if (saved_count := self._saved_counts.get(key, 0)) < count
            }
            is_last = all(count == point_counts[key] for key, count in batch.items())
            texts["header"] = json.dumps(header if is_last else header | {"status": "running"})
            try:
                self._write_batch(run, texts, batch)
            except _ForeignContentError:
                self._forget_file()
                batch_size = max(point_counts.values(), default=0)
            except sqlite3.Error as error:
                is_replacement = not self._saved_texts and self.path.exists()
                new_counts = (n - self._saved_counts.get(key, 0) for key, n in batch.items())
                batch_size = max(new_counts, default=0) // 2
                is_full = getattr(error, "sqlite_errorcode", None) in _NO_SPACE_ERRORS
                if is_replacement or not (is_full and batch_size):
                    raise NbdistError(f"{self.path}: {error}") from error
            else:
                if is_last:
                    return

    def _forget_file(self) -> None:
        self._saved_texts: dict[str, str] = {}
        self._saved_counts: dict[SeriesId, int] = {}
        self._saved_series: dict[SeriesId, tuple[int, records.SeriesSummary]] = {}
        """Each series' index among those of its kind, and its record."""
        self._checksum = 0

    def _serialize_fields(self, run: Run) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the header, and the other fields' records."""
        run_header = run.copy_header()
        header = {name: getattr(run_header, name) for name in records.HEADER_FIELDS}
        if run_header.resume_time:
            header[records.RESUME_FIELD] = run_header.resume_time
        if run_header.sweep:
            header[records.SWEEP_FIELD] = run_header.sweep
        if upload_keys := run.upload_keys | {
            logger: list(map(options.get_rank_key, range(run_header.world_size)))
            for logger, options in run_header.logger_options.items()
        }:
            header[records.UPLOADS_FIELD] = upload_keys
        if run_header.params is not self._params:
            self._params_text = json.dumps(encode_params(run_header.params))
            self._params = run_header.params
        source, api_keys = run.source, collect_api_keys()  # a key may become known only later
        if (source, api_keys) != self._source_and_keys:
            self._source_text = json.dumps(redact(source))
            self._source_and_keys = source, api_keys
        texts = {
            "params": self._params_text,
            "source": self._source_text,
            "logger_keys": json.dumps(run_header.logger_keys),
            "activity": json.dumps(run.activity),
        }
        if run_header.result_size:
            texts[records.RESULT_KEY] = json.dumps({"size": run_header.result_size})
        if run_header.traceback:
            texts[records.TRACEBACK_KEY] = json.dumps(redact(run_header.traceback))
        for kind, layout in records.SERIES_LAYOUTS.items():
            if rows := [[*key, row] for (key, other), row in run.restarts.items() if other == kind]:
                texts[layout.restarts_key] = json.dumps(rows)
        if len(artifacts := list(run.artifacts)) != self._artifact_count:
            self._artifact_texts = _serialize_artifacts(artifacts)
            self._artifact_count = len(artifacts)
        texts |= self._artifact_texts
        return header | {"process": self._process}, texts

    def _write_batch(self, run: Run, texts: dict[str, str], batch: dict[SeriesId, int]) -> None:
        """One transaction, which extends each series in `batch` to that number of points."""
        texts = {key: text for key, text in texts.items() if text != self._saved_texts.get(key)}
        if not (texts or batch):
            return
        series = self._summarize_series(run, batch)
        for (_, kind), (index, summary) in series.items():
            texts[f"{records.SERIES_LAYOUTS[kind].record_prefix}{index}"] = json.dumps(summary)
        checksum = self._checksum
        for key, text in texts.items():
            checksum += records.compute_record_checksum(key, text)
            if key in self._saved_texts:
                checksum -= records.compute_record_checksum(key, self._saved_texts[key])
        open_transaction = self._update_file if self._saved_texts else self._create_file
        with open_transaction() as database:
            database.executemany(
                "INSERT INTO records VALUES (?, ?) ON CONFLICT DO UPDATE SET json = excluded.json",
                [*texts.items(), (records.CHECKSUM_KEY, str(checksum))],
            )
            for series_id, (index, summary) in series.items():
                self._write_blocks(database, run, series_id, index, summary.point_count)
        self._saved_texts |= texts
        self._saved_counts |= batch
        self._saved_series |= series
        self._checksum = checksum

    @contextmanager
    def _create_file(self) -> Iterator[sqlite3.Connection]:
        """The file appears whole, so an empty one is always a damaged one."""
        self.path = self.path.absolute()  # relative only if the working directory had been deleted
        create_directory(self.path.parent)
        temporary_path = create_private_file(self.path.with_name(f".{self.path.stem}.tmp"))
        try:
            with closing(connect_writer(temporary_path)) as database:
                database.execute("PRAGMA journal_mode = MEMORY")
                database.execute("BEGIN")
                for statement in records.SCHEMA:
                    database.execute(statement)
                yield database
                database.execute("COMMIT")
            get_journal_path(self.path).unlink(missing_ok=True)  # of the file that it replaces
            temporary_path.replace(self.path)
        finally:
            temporary_path.unlink(missing_ok=True)

    @contextmanager
    def _update_file(self) -> Iterator[sqlite3.Connection]:
        if not self.path.exists():
            raise _ForeignContentError
        try:
            with hold_pending_lock(self.path), closing(connect_writer(self.path)) as database:
                database.execute("PRAGMA secure_delete = ON")  # text may be redacted only later
                database.execute("BEGIN")
                query = "SELECT json FROM records WHERE key = ?"
                rows = database.execute(query, [records.CHECKSUM_KEY]).fetchall()
                if rows != [(str(self._checksum),)] or is_truncated(self.path.stat().st_size):
                    raise _ForeignContentError
                yield database
                database.execute("COMMIT")
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) in _CONTENT_ERRORS:
                raise _ForeignContentError from error
            raise

    def _summarize_series(
        self, run: Run, batch: dict[SeriesId, int]
    ) -> dict[SeriesId, tuple[int, records.SeriesSummary]]:
        series, series_counts = {}, Counter(kind for _, kind in self._saved_series)
        for (key, kind), count in batch.items():
            empty = records.SeriesSummary(*key)
            index, saved = self._saved_series.get((key, kind), (series_counts[kind], empty))
            series_counts[kind] += saved is empty
            if (key, kind) in run.restarts:  # the saved extremes may have been superseded
                points, saved = run.read_points(key, kind)[:], empty
            else:
                points = run.get_raw_points(key, kind)[3 * saved.point_count : 3 * count]
            values = np.frombuffer(points)[2::3]
            minimum = float(np.fmin.reduce(values, initial=saved.minimum))
            maximum = float(np.fmax.reduce(values, initial=saved.maximum))
            summary = records.SeriesSummary(*key, count, points[-3], points[-1], minimum, maximum)
            series[key, kind] = index, summary
        return series

    def _write_blocks(
        self, database: sqlite3.Connection, run: Run, series_id: SeriesId, index: int, count: int
    ) -> None:
        """Extends the series with that `index` to `count` points."""
        key, kind = series_id
        saved_count, points = self._saved_counts.get(series_id, 0), run.get_raw_points(key, kind)
        block_series = records.SERIES_LAYOUTS[kind].first_block_series + index
        large_end = count - count % _LARGE_BLOCK_SIZE
        large_starts = range(
            saved_count - saved_count % _LARGE_BLOCK_SIZE, large_end, _LARGE_BLOCK_SIZE
        )
        starts = range(max(large_end, saved_count - saved_count % _BLOCK_SIZE), count, _BLOCK_SIZE)
        if large_starts:
            query = "DELETE FROM blocks WHERE series = ? AND start >= ?"
            database.execute(query, [block_series, large_starts[0]])
        for start, end in pairwise([*large_starts, *starts, count]):
            data = points[3 * start : 3 * end]
            database.execute(
                "INSERT INTO blocks VALUES (?, ?, ?, ?)"
                " ON CONFLICT DO UPDATE SET checksum = excluded.checksum, data = excluded.data",
                [block_series, start, records.compute_block_checksum(key, start, data), data],
            )


def _serialize_artifacts(artifacts: list[Artifact]) -> dict[str, str]:
    rows: dict[str, list[tuple[Any, ...]]] = {}
    for artifact in artifacts:
        rows.setdefault(records.ARTIFACT_PREFIX + artifact.name, []).append(artifact[1:])
    return {key: json.dumps(versions) for key, versions in rows.items()}
