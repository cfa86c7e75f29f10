"""`Run`, the record of one experiment, and the types of its parts."""

import sys
import time
import uuid
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
lazy import pandas
lazy from matplotlib.figure import Figure

from nbdist.errors import NbdistError, TrialPruned
from nbdist.system import exit_status
from nbdist.system.rank_format import format_ranks

from .activity import Activity, find_stragglers
from .notices import is_interactive
from .outcome import RunOutcome, SweepPosition
from .params import Params, normalize_text
from .pending import flush_pending_points
from .redaction import redact, redact_value
from .run_hooks import hooks
from .run_params import ParamsField, RunParams
from .series import LOGGED_KINDS, SeriesKind, copy_point_rows

type Status = Literal["running", "finished", "pruned", "failed", "interrupted", "killed"]
_STATUS_PRECEDENCE = "failed", "killed", "interrupted", "pruned", "running", "finished"
SOURCE_SEPARATOR = "\n\n# %%\n"


class LoggerOptions(Protocol):
    """One run's settings for an external logger. They are pickled with the run's header."""

    @property
    def resumes(self) -> bool:
        """Whether the run continues an existing experiment."""

    def get_rank_key(self, rank: int) -> str:
        """The key of the experiment that receives the points of `rank`."""


class LoggerCall(NamedTuple):
    """A rank's method call, for the process that holds the external experiment `key`."""

    key: str
    rank: int
    pickled_call: bytes
    logger: str


class StoreLocation(NamedTuple):
    """The directory of a run's file, and the host that writes it."""

    host: str
    directory: str


class WriterProcess(NamedTuple):
    """The process that writes a run's file, or has claimed it."""

    host: str
    pid: int
    open_time: float


class RunHeader(NamedTuple):
    """A picklable snapshot of a run's metadata. The fields are those of `Run`."""

    id: str
    name: str
    params: Params
    """Normalized and redacted. It is the same object until the parameters change."""
    status: Status
    final_status: Status
    world_size: int
    started: float
    spans_cells: bool
    logger_keys: dict[int, dict[str, str]]
    logger_options: Mapping[str, LoggerOptions]
    resume_time: float = 0.0
    sweep: SweepPosition | None = None
    traceback: str = ""
    result_size: int = 0


def generate_run_id(timestamp: float | None = None, suffix: str = "") -> str:
    """Ids sort by age. Equal arguments give equal ids."""
    utc_time = datetime.fromtimestamp(timestamp or time.time(), UTC)
    return f"{utc_time:%Y%m%d-%H%M%S.%f}-{(suffix or uuid.uuid4().hex)[:8]}"


@dataclass(eq=False, repr=False)
class Run(RunOutcome):
    """The metrics that the ranks logged in one cell, or between `start_run` and `end_run`.

    `start_run`, `last_run` and `runs` return runs.

    Attributes:
        name: Shown in plots and tables. It may be assigned while the run is open.
        params: The hyperparameters, as a dict. Changes are saved while the run is open.
        status: "running", "finished", "pruned", "failed", "interrupted" or "killed".
        source: The text of the cells, function or script that logged.
        world_size: The largest number of ranks that logged.
        logger_keys: By rank and logger, the key under which an external logger knows this run.
        activity: By rank, how the time was spent.
        started: The start, in Unix seconds.
        id: The unique name of the run's file in the store.
        sweep: For a trial, its sweep's `id` and its own `number`. Otherwise None.
        traceback: Why a trial failed, as text, or "".

    Example:
        steps, losses = nbdist.last_run().series("loss", rank=1)
    """

    name: str = field(default_factory=lambda: f"run {datetime.now():%H:%M:%S.%f}"[:-3])
    params: ParamsField = ParamsField()  # noqa: RUF009 - a descriptor
    status: Status = "running"
    source: str = ""
    world_size: int = 1
    logger_keys: dict[int, dict[str, str]] = field(default_factory=dict)
    activity: dict[int, Activity] = field(default_factory=dict)
    started: float = field(default_factory=time.time)
    id: str = field(default_factory=generate_run_id)
    spans_cells: bool = False
    """Whether it came from `start_run`."""
    final_status: Status = "finished"
    """The status that it gets when it ends: that of the latest cell that logged to it."""
    logger_options: Mapping[str, LoggerOptions] = field(default_factory=dict)
    """By name, for the external loggers that receive this run."""
    logger_calls: deque[LoggerCall] = field(default_factory=deque)
    """Not yet forwarded. A `RunCursor` removes them."""
    param_state: RunParams = field(init=False)
    """What `params` reads and writes."""
    has_params: bool = True
    """False in a continuation for ranks that already have them."""
    store_location: StoreLocation | None = None
    """Set in a process that does not write the run's file, for its checkpoints."""
    resume_time: float = 0.0
    """When it was last resumed, or 0. It tells the copies from before a resume from later ones."""
    upload_keys: dict[str, list[str]] = field(default_factory=dict)
    """By logger and rank, the `logger_keys` that earlier writers uploaded to, not the user."""
    writer_process: WriterProcess | None = None
    """Set in a run that was read from the store."""
    _series_index: tuple[int, dict[str, list[int]]] = field(default=(0, {}), init=False)
    """A number of series, and the ranks by metric when `points` had that many."""

    def __repr__(self) -> str:
        return f"<Run {self.name!r}, {self.status}: {self.metrics + self.media_names}>"

    def __enter__(self) -> Self:
        if self.status != "running":
            raise NbdistError(
                f"the run {self.name!r} has ended. To continue it, write "
                "`with nbdist.start_run(resume=run):`"
            )
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        hooks.exit_run(self, error)

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics, in order of appearance."""
        return list(self._get_ranks_by_metric())

    @property
    def straggler(self) -> int | None:
        """The slowest of the ranks that the others had to wait for, or None if there is none."""
        return next(iter(find_stragglers(self.activity)), None)

    def ranks(self, metric: str) -> list[int]:
        """Returns the ranks that logged `metric`, in order.

        Example:
            all_series = [run.series("loss", rank) for rank in run.ranks("loss")]
        """
        return sorted(self._get_ranks_by_metric().get(metric, ()))

    def series(self, name: str, rank: int = 0) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Reads one metric of one rank.

        Args:
            name: The metric.
            rank: The rank that logged it.

        Returns:
            The steps and the values, in the order they were logged.

        Example:
            steps, losses = run.series("loss", rank=1)
        """
        if name not in self._get_ranks_by_metric():
            hint = f". For its media, call get_media({name!r})" * (name in self.media_names)
            raise KeyError(f"this run has no metric {name!r}, only {self.metrics}{hint}")
        if (name, rank) not in self.points:
            logging_ranks = format_ranks(self.ranks(name))
            raise KeyError(f"{name!r} was logged on {logging_ranks}, not on {rank}")
        steps, _, values = copy_point_rows(self.read_points((name, rank))).T
        return steps.astype(np.int64), values.copy()

    def latest(self, metric: str) -> dict[int, float]:
        """Returns the last value of `metric`, by rank.

        Example:
            run.latest("loss")  # {0: 0.12, 1: 0.15}
        """
        return {rank: self.read_points((metric, rank))[-1] for rank in self.ranks(metric)}

    def to_pandas(self, *, system: bool = False) -> pandas.DataFrame:
        """Returns every point, in the columns rank, name, step, time (Unix seconds) and value.

        Args:
            system: Whether to return the samples of the ranks' resource use, not the metrics.

        Example:
            run.to_pandas(system=True).groupby(["name", "rank"])["value"].max()
        """
        flush_pending_points(wait=True)
        kind: SeriesKind = "system" if system else "metric"
        keys = sorted(self.get_series_table(kind))
        rows = {key: copy_point_rows(self.read_points(key, kind)) for key in keys}
        row_counts = list(map(len, rows.values()))
        steps, times, values = np.concatenate([np.empty((0, 3)), *rows.values()]).T
        return pandas.DataFrame(
            {
                "rank": np.repeat(np.array([rank for _, rank in rows], np.int64), row_counts),
                "name": np.repeat(np.array([name for name, _ in rows], object), row_counts),
                "step": steps.astype(np.int64),
                "time": times,
                "value": values,
            }
        )

    def plot(self) -> Figure:
        """Returns a matplotlib figure with a panel for each metric and a line for each rank.

        Example:
            run.plot().savefig("run.png")
        """
        return hooks.draw_run(self)

    def delete(self) -> None:
        """Removes the run from the store, with its checkpoints, media and artifacts.

        Raises:
            NbdistError: The run is still being written, by this process or another.

        Example:
            for run in nbdist.runs(status="failed"):
                run.delete()
        """
        hooks.delete_run(self)

    @classmethod
    def from_header(cls, header: RunHeader) -> Run:
        fields = header._asdict()
        param_state, run = RunParams(fields.pop("params")), cls(**fields)
        run.param_state = param_state
        return run

    def copy_header(self) -> RunHeader:
        """Safe on any thread. Name and parameters are normalized, since the user may edit them."""
        return RunHeader(
            id=self.id,
            name=redact_value(normalize_text(self.name)),
            params=self.param_state.read_snapshot(),
            status=self.status,
            final_status=self.final_status,
            world_size=self.world_size,
            started=self.started,
            spans_cells=self.spans_cells,
            logger_keys={rank: dict(keys) for rank, keys in list(self.logger_keys.items())},
            logger_options=self.logger_options,
            resume_time=self.resume_time,
            sweep=self.sweep,
            traceback=self.traceback,
            result_size=self.result_size,
        )

    def create_continuation(self, params: Params | None) -> Run:
        """An empty copy for ranks to log to, also ranks that replaced those that began the run."""
        continuation = Run.from_header(self.copy_header()._replace(params=params or {}))
        continuation.has_params = params is not None
        continuation.activity = self.activity
        continuation.previous_steps = self.get_last_steps(LOGGED_KINDS)
        return continuation

    def include_ranks(self, world_size: int) -> None:
        """Records that a world of `world_size` ranks logs to this run."""
        self.world_size = max(self.world_size, world_size)
        for logger, options in self.logger_options.items():
            for rank in range(world_size):
                self.add_logger_key(rank, logger, options.get_rank_key(rank))

    def add_logger_key(self, rank: int, logger: str, key: str) -> None:
        """A logger's second key is stored under `logger:2`, and so on, so that none is lost."""
        keys = self.logger_keys.setdefault(rank, {})
        logger = logger.partition(":")[0]
        existing = [value for name, value in list(keys.items()) if name.partition(":")[0] == logger]
        if key not in existing:
            keys[f"{logger}:{len(existing) + 1}" if existing else logger] = key

    def set_activity(self, rank: int, activity: Activity) -> None:
        self.activity = self.activity | {rank: activity}  # another thread may be reading it

    def add_source(self, source: str) -> None:
        if (source := redact(source.strip("\n"))) not in self.source:
            self.source = self.source + SOURCE_SEPARATOR + source if self.source else source

    def _get_ranks_by_metric(self) -> dict[str, list[int]]:
        flush_pending_points(wait=True)
        if self._series_index[0] != len(self.points):  # series are only ever added
            keys = list(self.points)
            ranks_by_metric: dict[str, list[int]] = {}
            for name, rank in keys:
                ranks_by_metric.setdefault(name, []).append(rank)
            self._series_index = len(keys), ranks_by_metric
        return self._series_index[1]


def combine_statuses(statuses: Iterable[Status]) -> Status:
    """A run's status, given its ranks' or writers'."""
    return min(statuses, key=_STATUS_PRECEDENCE.index)


def get_status_for_error(error: BaseException | None) -> Status:
    if exit_status.is_success(error):
        return "finished"
    if isinstance(error, TrialPruned):
        return "pruned"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def get_status_at_exit(run: Run) -> Status:
    """The status of `run`, which is still open when this process exits."""
    error = exit_status.exit_error or (None if is_interactive() else getattr(sys, "last_exc", None))
    status = run.final_status if exit_status.is_success(error) else get_status_for_error(error)
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    # A script's end is the end of its work. A kernel's is a shutdown or restart.
    is_kernel_shutdown = status == "finished" and run.spans_cells and hasattr(shell, "kernel")
    return "killed" if is_kernel_shutdown else status
