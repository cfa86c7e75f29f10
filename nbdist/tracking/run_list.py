"""`RunList`, the list that `runs()` returns."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Any, SupportsIndex, overload

lazy import pandas

from .params import normalize_params
from .run import Run
from .run_filter import flatten_params
from .run_hooks import hooks
from .summaries import compute_last_value, list_metrics

_RUN_COLUMNS = "id", "name", "status", "started", "world_size"


class RunList(list[Run]):
    """A list of runs that can be compared. A slice, copy or sum is a `RunList` too.

    Example:
        nbdist.runs()[-10:].find_best_run(maximize="accuracy")
    """

    @overload
    def __getitem__(self, index: SupportsIndex) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> RunList: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Run | RunList:
        if isinstance(index, slice):
            return RunList(super().__getitem__(index))
        return super().__getitem__(index)

    def __add__(self, other: Iterable[Run]) -> RunList:  # type: ignore[override]
        return RunList([*self, *other])

    def copy(self) -> RunList:
        return RunList(self)

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(hooks.format_runs(self))

    def find_best_run(self, *, minimize: str | None = None, maximize: str | None = None) -> Run:
        """Finds the run with the best last value of a metric, as a mean over its ranks.

        Runs that lack the metric, or whose value is NaN, are skipped. Of equals, the first wins.
        A trial that has not finished, such as a pruned one, wins only if no other run has a value.

        Args:
            minimize: The metric, if lower is better.
            maximize: The metric, if higher is better.

        Raises:
            ValueError: No run has a value of that metric.

        Example:
            best = nbdist.runs(name="resnet*").find_best_run(minimize="val_loss")
        """
        metric = maximize if minimize is None else minimize
        if not isinstance(metric, str) or None not in (minimize, maximize):
            raise TypeError("find_best_run takes a metric's name as either minimize= or maximize=")
        if not self:
            raise ValueError("find_best_run needs at least one run, but the list is empty")
        metrics = list_metrics(self)
        if metric not in metrics and (metric := metric.strip()) not in metrics:
            raise ValueError(f"none of these runs has a metric {metric!r}, only {metrics}")
        values = {run: compute_last_value(run, metric) for run in self}
        if not (candidates := [run for run in self if not math.isnan(values[run])]):
            raise ValueError(f"the last value of {metric!r} is NaN in every run that has it")
        candidates = [r for r in candidates if not r.sweep or r.status == "finished"] or candidates
        return (max if minimize is None else min)(candidates, key=values.__getitem__)

    def to_pandas(self) -> pandas.DataFrame:
        """Returns a row for each run, in the same order.

        The columns are id, name, status, started (local time) and world_size, then the parameters,
        with dots between nested keys, then each metric's last value as a mean over the ranks.
        Where names collide, they get the prefix "params." or "metrics.".

        Example:
            nbdist.runs().to_pandas().groupby("lr")["val_loss"].mean()
        """
        columns: dict[str, list[Any]] = {
            name: [getattr(run, name) for run in self] for name in _RUN_COLUMNS
        }
        columns["started"] = [datetime.fromtimestamp(run.started) for run in self]
        params_by_run = [dict(flatten_params(normalize_params(run.params))) for run in self]
        names = {path: ".".join(map(str, path)) for params in params_by_run for path in params}
        metrics = list_metrics(self)
        name_counts = Counter([*_RUN_COLUMNS, *names.values(), *metrics])
        for path, name in names.items():
            title = name if name_counts[name] == 1 else f"params.{name}"
            title = f"params{list(path)}" if title in columns else title
            columns[title] = [params.get(path) for params in params_by_run]
        for metric in metrics:
            title = metric if name_counts[metric] == 1 else f"metrics.{metric}"
            columns[title] = [compute_last_value(run, metric) for run in self]
        return pandas.DataFrame(columns)
