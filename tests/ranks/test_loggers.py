"""The interface for external loggers, through a second implementation beside Comet's."""

from typing import NamedTuple

import pytest

import nbdist
from nbdist.tracking.deltas import RunCursor
from nbdist.tracking.loggers import loggers


class MemoryLoggerOptions(NamedTuple):
    prefix: str
    resumes: bool = False

    def get_rank_key(self, rank):
        return f"{self.prefix}{rank}"


class MemoryLogger:
    """Both the logger and its writer."""

    def parse_options(self, value):
        return MemoryLoggerOptions(value)

    def get_active_key(self):
        return None

    def create_writer(self, run):
        self.cursor = RunCursor(run)
        return self

    def flush_deltas(self, timeout):
        pass

    def mark_complete(self):
        pass

    def wait_for_upload(self):
        self.delta = self.cursor.read_delta()


def test_custom_logger_receives_points_of_all_ranks(two_rank_cluster, monkeypatch):
    monkeypatch.setitem(loggers, "memory", logger := MemoryLogger())
    run = nbdist.start_run(memory="key")
    two_rank_cluster.execute("nbdist.log(x=nbdist.rank() + 5)")
    nbdist.end_run()
    assert run.logger_keys == {0: {"memory": "key0"}, 1: {"memory": "key1"}}
    last_values = {key: points[-1] for key, points in logger.delta.points.items()}
    assert (logger.delta.header.status, last_values) == ("finished", {("x", 0): 5, ("x", 1): 6})


def test_unknown_logger_is_rejected():
    with pytest.raises(TypeError, match=r"'commet'.*loggers: comet"):
        nbdist.start_run(commet=True)
