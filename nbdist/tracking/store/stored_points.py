"""A stored run's series, each of which is read and verified on first access."""

import sqlite3
import threading
from array import array
from collections import UserDict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..series import SeriesKey
from . import records
from .database import read_database

_FORMAT_1_BLOCK_BYTES = 256 * 24
_POINT_BYTES = 24
_extension_lock = threading.Lock()


class StoredSeries(NamedTuple):
    """A series that has not been read."""

    block_series: int = 0
    """Its value in the column `series`."""
    summary: records.SeriesSummary | None = None
    """None in format 1."""


class StoredPoints(UserDict[SeriesKey, Any]):
    """A `SeriesTable` whose `data` holds a `StoredSeries` in place of each unread array."""

    def __init__(self, path: Path, series: dict[SeriesKey, StoredSeries]) -> None:
        self.data, self._path = series, path

    def __getitem__(self, key: SeriesKey) -> Any:
        if isinstance(series := self.data[key], StoredSeries):
            points = self._read_points(key, series, 0)
            with _extension_lock:
                if self.data[key] is series:  # or another thread has read it, and may extend it
                    self.data[key] = points
            return self[key]
        return series

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def get_stored_summary(self, key: SeriesKey) -> records.SeriesSummary | None:
        """Returns None if the series has been read, after which it may have grown."""
        series = self.data[key]
        return series.summary if isinstance(series, StoredSeries) else None

    def adopt_series(self, newer: StoredPoints) -> bool:
        """Catches up with a later read of the file, in place. Returns whether there was more."""
        has_grown = False
        for key, series in newer.data.items():
            with _extension_lock:
                if not isinstance(points := self.data.get(key), array):
                    has_grown |= not points or repr(points) != repr(series)  # NaN equals NaN
                    self.data[key] = series
                    continue
            if series.summary and series.summary.point_count > len(points) // 3:
                points.extend(self._read_points(key, series, len(points) // 3))
                has_grown = True
        return has_grown

    def _read_points(self, key: SeriesKey, series: StoredSeries, start: int) -> array[float]:
        if not series.summary:
            return read_database(self._path, partial(_read_format_1_series, key))
        points = array("d")
        return read_database(
            self._path, partial(_read_blocks, series.block_series, series.summary, start, points)
        )


def _read_blocks(
    block_series: int,
    summary: records.SeriesSummary,
    first_index: int,
    points: array[float],
    database: sqlite3.Connection,
) -> array[float]:
    """Completes `points`, which begin at `first_index`. After a concurrent save, it continues."""
    key, index = (summary.metric, summary.rank), first_index + len(points) // 3
    database.execute("PRAGMA run.cache_size = 8")  # each page is read once
    rows = database.execute(
        "SELECT start, checksum, data FROM blocks WHERE series = ?1 AND start >="
        " (SELECT max(start) FROM blocks WHERE series = ?1 AND start <= ?2) ORDER BY start",
        [block_series, index],
    )
    for start, checksum, data in rows:
        if start > index or checksum != records.compute_block_checksum(key, start, data):
            break
        points.frombytes(data[_POINT_BYTES * (index - start) :])  # a block grows until it is full
        if (index := first_index + len(points) // 3) >= summary.point_count:
            del points[3 * (summary.point_count - first_index) :]  # saved since the run was loaded
            return points
    raise ValueError(f"the file is damaged: {key[0]!r} of rank {key[1]} lacks valid points")


def _read_format_1_series(key: SeriesKey, database: sqlite3.Connection) -> array[float]:
    points = array("d")
    query = "SELECT block, data FROM points WHERE metric = ? AND rank = ? ORDER BY block"
    for block_index, data in database.execute(query, key):
        if block_index * _FORMAT_1_BLOCK_BYTES != len(points) * points.itemsize:
            raise ValueError(f"the file is damaged: {key[0]!r} of rank {key[1]} lacks a block")
        points.frombytes(data)
    return points
