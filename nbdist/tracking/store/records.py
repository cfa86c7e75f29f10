"""What the writer and the readers of format 2 agree on: the schema and the checksums."""

import math
import zlib
from collections.abc import Buffer
from typing import NamedTuple

from ..series import SeriesKey, SeriesKind

FORMAT_VERSION = 2
SCHEMA = (
    "CREATE TABLE records (key TEXT PRIMARY KEY, json TEXT NOT NULL)",
    "CREATE TABLE blocks (series INTEGER, start INTEGER, checksum INTEGER NOT NULL,"
    " data BLOB NOT NULL, PRIMARY KEY (series, start))",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
HEADER_FIELDS = ("name", "status", "world_size", "started", "spans_cells")
RESUME_FIELD = "resumed"
UPLOADS_FIELD = "uploads"
SWEEP_FIELD = "sweep"
RESULT_KEY = "result"
TRACEBACK_KEY = "traceback"
CHECKSUM_KEY = "checksum"
ARTIFACT_PREFIX = "artifact/"


class SeriesLayout(NamedTuple):
    """Where a file holds the series of one kind, which are numbered from 0."""

    record_prefix: str
    first_block_series: int
    """The column `series` of the blocks of series 0."""
    restarts_key: str


SERIES_LAYOUTS: dict[SeriesKind, SeriesLayout] = {
    "metric": SeriesLayout("series/", 0, "restarts"),
    "system": SeriesLayout("system/", 2**32, "system/restarts"),
    "media": SeriesLayout("media/", 2**33, "media/restarts"),
}


class SeriesSummary(NamedTuple):
    """A series' record, which lists it without its points. The extremes ignore NaN."""

    metric: str
    rank: int
    point_count: int = 0
    last_step: float = math.nan
    last_value: float = math.nan
    minimum: float = math.nan
    maximum: float = math.nan


def compute_record_checksum(key: str, text: str) -> int:
    return zlib.crc32(f"{key} {text}".encode())


def compute_block_checksum(key: SeriesKey, start: int, data: Buffer) -> int:
    """It covers the block's identity, so that a damaged index cannot substitute another block."""
    return zlib.crc32(data, zlib.crc32(f"{key[0]} {key[1]} {start}".encode()))
