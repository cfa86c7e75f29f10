"""What a dashboard shows, derived from its runs and its controls."""

from collections.abc import Mapping, Sequence
from typing import Any

import traitlets

from nbdist.errors import NbdistError
from nbdist.tracking.run import Run
from nbdist.tracking.summaries import list_metrics

from ...formatting import abbreviate_names
from ..data.comparison import (
    GroupBy,
    Grouping,
    build_comparison_panels,
    group_runs,
    label_runs,
)
from ..data.run_params import format_param_titles, list_param_paths, read_flat_params
from ..data.run_table import Direction, infer_direction
from ..data.smoothing import SMOOTHING_WINDOWS
from ..data.specs import MAX_LINE_COUNT, MAX_PANELS, PanelSpec
from .controls import Control, MultipleChoice, create_choice_error, create_single_choice
from .run_source import RunSource

_DEFAULT_RUN_COUNT = 3
_NO_RUNS_MESSAGE = "There are no runs yet. A cell that calls nbdist.log makes one."


class DashboardState:
    """The controls, and the selection of runs that they define. It is not thread-safe."""

    def __init__(self, given_runs: Sequence[Any]) -> None:
        self.run_source = RunSource(given_runs)
        self.versions: dict[Run, object] = {}
        self._labels: dict[Run, str] = {}
        self.runs = MultipleChoice("runs", lambda run: getattr(run, "id", run))
        self.metrics, self.ranks = MultipleChoice("metrics"), MultipleChoice("ranks")
        self.smoothing = create_single_choice("smoothing", [1, *SMOOTHING_WINDOWS])
        self.log_scale = create_single_choice("log_scale", [False, True])
        self.axis = create_single_choice("axis", ["Step", "Time"])
        self.group_by = Control(False, self._parse_group_by)
        self.best = Control({}, _parse_directions)
        self.default_selection: tuple[Run, ...] | None = None
        """While `runs.value` equals it, the latest runs are selected as they appear."""
        if self.run_source.lists_all_runs:
            self.default_selection = ()
        self.set_runs(self.run_source.read_versions(reads_store=False))
        if not self.run_source.lists_all_runs:
            self.runs.value = list(self.versions)
        self.update_options()

    def get_controls(self) -> dict[str, Control]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Control)}

    def set_runs(self, versions: dict[Run, object]) -> None:
        """Sets the options of `runs` to those of `versions`, as `run_source` returns them."""
        runs = list(versions)
        self.versions, self._labels = versions, label_runs(runs)
        self.runs.options = tuple((label, run) for run, label in reversed(self._labels.items()))
        if self.runs.value == self.default_selection:
            self.runs.value = self.default_selection = tuple(_select_default_runs(runs))
        else:
            selected_ids = {run.id for run in self.runs.value}
            self.default_selection = None
            self.runs.value = [run for run in runs if run.id in selected_ids]

    def update_options(self) -> None:
        """Sets the options of `metrics` and `ranks` from the selected runs, if there are any."""
        if runs := self.runs.value:
            metrics = list_metrics(self.get_selected_runs().values())
            ranks = sorted({rank for run in runs for _, rank in list(run.points)})
            self.metrics.set_options(dict(zip(metrics, abbreviate_names(metrics, 36), strict=True)))
            self.ranks.set_options({rank: f"rank {rank}" for rank in ranks})

    def get_selected_runs(self) -> dict[str, Run]:
        selected_runs = set(self.runs.value)
        return {label: run for run, label in self._labels.items() if run in selected_runs}

    def get_selected_versions(self) -> dict[Run, object]:
        return {run: self.versions[run] for run in self.runs.value}

    def get_drawn_metrics(self) -> list[str]:
        return list(self.metrics.value[:MAX_PANELS])

    def get_directions(self) -> dict[str, Direction]:
        chosen = self.best.value
        return {
            name: chosen.get(name) or infer_direction(name) for name in self.get_drawn_metrics()
        }

    def get_hidden_ranks(self) -> set[int]:
        return set(self.ranks.get_choices()) - set(self.ranks.value)

    def group_runs(self) -> Grouping:
        return group_runs(self.get_selected_runs(), self.group_by.value)

    def build_panels(self) -> tuple[list[PanelSpec], str]:
        """Returns the panels, and a message about what they lack."""
        if not self.runs.value:
            empty_message = (
                _NO_RUNS_MESSAGE if self.run_source.lists_all_runs else "No runs to show."
            )
            return [], "Choose a run." if self.versions else empty_message
        groups, metrics = self.group_runs().groups, self.get_drawn_metrics()
        # A rank without metrics is no option, but it has system series.
        ranks = self.ranks.value if self.get_hidden_ranks() else None
        try:
            panels = build_comparison_panels(groups[-MAX_LINE_COUNT:], metrics, ranks)
        except NbdistError as error:
            return [], f"A run cannot be read. {error}"
        notes = []
        if len(groups) > MAX_LINE_COUNT:
            notes.append(f"The latest {MAX_LINE_COUNT} of {len(groups):,} lines are drawn.")
        if len(metrics) < len(self.metrics.value):
            notes.append(
                f"The first {MAX_PANELS} of {len(self.metrics.value):,} metrics are drawn."
            )
        return [panel for panel in panels if panel.lines], " ".join(notes)

    def _parse_group_by(self, value: Any) -> GroupBy:
        if value is None or isinstance(value, bool):
            return bool(value)
        names = (value,) if isinstance(value, str) else tuple(value)
        paths = list_param_paths(map(read_flat_params, self.versions))
        titles = format_param_titles(paths).values()
        if unknown_names := [name for name in names if name not in titles]:
            raise create_choice_error("group_by", unknown_names[0], titles)
        return names


def _parse_directions(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        directions = {metric: str(text).strip().lower() for metric, text in value.items()}
        if set(directions.values()) <= {"min", "max"}:
            return directions
    raise traitlets.TraitError(f'best.value must map metrics to "min" or "max", got {value!r}')


def _select_default_runs(runs: Sequence[Run]) -> list[Run]:
    """Returns the latest few runs that share a metric or media with the last run that has any.

    If the latest run is a trial, they are the runs of its sweep.
    """
    if sweep := runs[-1].sweep if runs else None:
        return [run for run in runs if run.sweep and run.sweep.id == sweep.id]
    selected_runs: list[Run] = []
    last_names: set[str] = set()
    for run in reversed(runs):
        names = {*run.metrics, *run.media_names}
        last_names = last_names or names
        if names & last_names:
            selected_runs.insert(0, run)
        if len(selected_runs) == _DEFAULT_RUN_COUNT:
            break
    return selected_runs
