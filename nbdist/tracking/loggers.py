"""The interface of an external logger, such as a hosted experiment tracker.

To add one, implement `Logger` in a package of its own and register it in `nbdist.bootstrap`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from .redaction import SecretSource, secret_sources
lazy from .run import LoggerOptions, Run
lazy from .series import SeriesId

# An alias is lazy. A record evaluates its annotations, so `import nbdist` would load NumPy.
type SeriesOffsets = Mapping[SeriesId, int]


class WriterState(NamedTuple):
    """Where a suspended writer stopped, for its successor in another process."""

    offsets: SeriesOffsets
    """Those of its `RunCursor`."""
    artifact_count: int = 0


class LoggerWriter(Protocol):
    """Copies one run to an external logger while the run grows."""

    def flush_deltas(self, timeout: float) -> None:
        """Waits at most `timeout` seconds until the points so far would survive this process."""

    def mark_complete(self) -> None:
        """Declares that no more points will come, without blocking."""

    def wait_until_sent(self) -> None:
        """After `mark_complete`, waits a bounded time until the upload is no longer queued."""

    def wait_for_upload(self) -> None:
        """Waits a bounded time for the logger to take the remaining points."""

    def suspend_upload(self) -> WriterState:
        """Stops after the points so far, and waits as at the end of the run, which goes on."""


class Logger(SecretSource, Protocol):
    """An external logger. `import nbdist` creates it, so its imports must be lazy."""

    name: str
    """Its keyword in `start_run`, and its name in `Run.logger_keys`."""

    def parse_options(self, value: object) -> LoggerOptions | None:
        """Validates the keyword's `value`. None means that the run does not use this logger."""

    def parse_resume_options(self, value: object, keys: Mapping[int, str]) -> LoggerOptions | None:
        """Like `parse_options`, for a resumed run that has these keys by rank."""

    def create_writer(self, run: Run) -> LoggerWriter:
        """Called once for a run: in the kernel, or on a script's rank 0."""

    def resume_writer(self, run: Run, state: WriterState) -> LoggerWriter:
        """Continues the work of another process's writer."""

    def create_resume_options(self, key: str) -> LoggerOptions:
        """The options of a run that continues the experiment `key`."""

    def get_active_key(self) -> str | None:
        """The key of an experiment that the user has started in this process, if any."""


loggers: dict[str, Logger] = {}


def register_logger(logger: Logger) -> None:
    loggers[logger.name] = logger
    secret_sources.append(logger)


def parse_logger_options(values: Mapping[str, Any]) -> dict[str, LoggerOptions]:
    """Takes the keywords of `start_run` that name loggers."""
    for name in values.keys() - loggers.keys():
        raise TypeError(
            f"start_run() got an unexpected keyword argument {name!r}. It takes name, params, "
            f"resume, and the loggers: {', '.join(loggers)}"
        )
    parsed = {name: loggers[name].parse_options(value) for name, value in values.items()}
    return {name: options for name, options in parsed.items() if options}
