"""The process that holds one experiment. It reads pickled messages, and writes JSON reports."""

import json
import logging
import os
import pickle
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, cast

from nbdist.tracking.deltas import RunDelta
from nbdist.tracking.redaction import HIDDEN
from nbdist.tracking.series import copy_point_rows

from .archives import has_messages, merge_archives
from .assets import Asset
from .options import CometOptions
from .rate_limit import RateLimiter

_DEFAULT_VARIABLES = {
    "COMET_TIMEOUT_CLEANING": "120",  # seconds that `end()` may take, in place of an hour
    "COMET_DISABLE_ANNOUNCEMENT": "1",
}
_MAX_WARNINGS = 5

type ReportKind = Literal["online", "archive", "note", "warning"]


class UploaderReport(NamedTuple):
    """A line of the uploader's output."""

    kind: ReportKind
    text: str
    """For the user, or with "archive" the path of the offline archive."""


class _ReportWriter(logging.Handler):
    """Writes reports to the parent process, including each distinct warning of the SDK."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.api_key = ""
        self.warnings: set[str] = set()
        self._pipe = os.dup(1)
        os.dup2(2, 1)  # so that nothing that the SDK prints reaches the pipe

    def emit(self, record: logging.LogRecord) -> None:
        if "Name is generated at upload time" not in record.getMessage():  # on resuming offline
            self.warn_once(f"Comet says: {record.getMessage()}")

    def warn_once(self, text: str) -> None:
        if text not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.add(text)
            self.send_report("warning", text)

    def send_report(self, kind: ReportKind, text: str = "") -> None:
        text = text.replace(self.api_key, HIDDEN) if self.api_key else text
        with suppress(BrokenPipeError):  # the parent has exited
            os.write(self._pipe, json.dumps(UploaderReport(kind, text[:1000])).encode() + b"\n")


def main(rank: int) -> None:
    """Uploads the experiment of `rank`, which is 0 unless the run has one for each rank."""
    os.umask(0o077)  # an offline archive is as private as the store
    reports = _ReportWriter()
    try:
        _upload_run(rank, reports)
    except Exception as error:
        reports.send_report(
            "warning", f"Comet did not get a run, which nbdist still holds. {error!r}"
        )


def _upload_run(rank: int, reports: _ReportWriter) -> None:
    messages = _read_messages()
    os.environ.update(_DEFAULT_VARIABLES | dict(os.environ))
    import comet_ml

    from .replica import RunReplica

    logging.getLogger("comet_ml").addHandler(reports)
    if not isinstance(first_delta := next(messages, None), RunDelta):
        return
    header = first_delta.header
    options = cast(CometOptions, header.logger_options["comet"])
    experiment = _start_experiment(header.name, options, rank, reports)
    limiter = None if isinstance(experiment, comet_ml.OfflineExperiment) else RateLimiter()
    replica = RunReplica(experiment, header, options, rank, reports.warn_once)
    for message in chain([first_delta], messages):
        if isinstance(message, Asset):
            replica.log_asset(message)
            continue
        replica.update_metadata(message)
        replica.apply_calls(message.logger_calls)
        points = {key: copy_point_rows(points) for key, points in message.points.items()}
        replica.log_points(limiter.select_points(points) if limiter else points)
    if limiter:
        replica.log_points(limiter.select_last_points())
        _end_online_experiment(experiment, replica.run_name, limiter.dropped_point_count, reports)
    else:
        experiment.start_time = int(header.started * 1000)  # no later than the first point
        path = _end_offline_experiment(experiment, options.extends_archive)
        reports.send_report("archive", str(path))


def _end_offline_experiment(experiment: Any, extends_archive: bool) -> Path:
    """Returns the archive's path. It is renamed there, so that no reader sees a partial one."""
    directory = Path(experiment.offline_directory).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging_directory:
        experiment.offline_directory = staging_directory
        experiment.end()
        [archive] = Path(experiment.offline_directory).glob("*.zip")
        path, previous_path = directory / archive.name, directory / f"{experiment.id}.zip"
        if extends_archive and has_messages(previous_path):
            merged = merge_archives(previous_path, archive, archive.with_suffix(".merged"))
            merged.replace(previous_path)
            path.unlink(missing_ok=True)  # the SDK's placeholder
            return previous_path
        return archive.replace(path)


def _read_messages() -> Iterator[RunDelta | Asset]:
    """Reads on a thread that starts at once, so that the writer never waits for Comet."""
    queue: SimpleQueue[RunDelta | Asset | None] = SimpleQueue()

    def read_input() -> None:
        pipe = open(0, "rb")  # noqa: SIM115  # not sys.stdin, whose lock the exit would need
        with suppress(EOFError, pickle.UnpicklingError):  # the parent was killed
            while message := pickle.load(pipe):
                queue.put(message)
        queue.put(None)

    threading.Thread(target=read_input, daemon=True).start()
    return iter(queue.get, None)


def _start_experiment(
    run_name: str, options: CometOptions, rank: int, reports: _ReportWriter
) -> Any:
    """Online if there is an API key and the service accepts the run, and otherwise offline."""
    import comet_ml
    from comet_ml.config.config_api import get_config

    def start_sdk(online: bool | None, is_new: bool) -> Any:
        # What the SDK would record by itself describes this process, not the user's work.
        config = comet_ml.ExperimentConfig(
            name=None if options.resumes else options.format_experiment_name(run_name, rank),
            log_code=False,
            log_git_patch=False,
            parse_args=False,
            auto_output_logging=False,  # type: ignore[arg-type]  # as its docs say
            display_summary_level=0,
        )
        experiment = comet_ml.start(
            workspace=options.workspace,
            project_name=options.project,
            experiment_key=options.get_rank_key(rank),
            # Offline, "get_or_create" gives each archive a distinct name.
            mode="create" if is_new else "get_or_create",
            online=online,
            experiment_config=config,
        )
        if not experiment.alive:
            raise ConnectionError("the experiment could not be created")
        return experiment

    reports.api_key = str(get_config("comet.api_key") or "")
    if not reports.api_key:
        return start_sdk(online=False, is_new=not (options.resumes or options.extends_archive))
    reports.send_report("online")
    try:
        return start_sdk(online=None, is_new=False)  # the SDK's settings may still select offline
    except Exception as error:
        reports.send_report("warning", f"Comet failed, so {run_name!r} is saved offline. {error!r}")
        return start_sdk(online=False, is_new=False)


def _end_online_experiment(
    experiment: Any, run_name: str, dropped_point_count: int, reports: _ReportWriter
) -> None:
    is_flushed = experiment.flush(int(os.environ["COMET_TIMEOUT_CLEANING"]))
    experiment.end()
    if dropped_point_count:
        reports.send_report(
            "warning",
            f"To stay within Comet's rate limit, {dropped_point_count:,} points of {run_name!r} "
            "were not sent. Spikes and last values were, and nbdist has them all.",
        )
    if is_flushed and not reports.warnings:
        reports.send_report("note", f"Comet has the run at {experiment.url}")
    else:
        reports.send_report(
            "warning", f"Comet may not have all of {run_name!r}, which nbdist still holds."
        )
