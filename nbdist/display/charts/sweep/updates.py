"""The messages from a sweep to its widget, as in `frontend/src/sweep/types.ts`.

A view needs only the latest *snapshot* and the latest *changes* since it. So it never makes a
request, which a kernel that is blocked in the sweep could not answer.
"""

import json
from typing import Any, NamedTuple

from ..data.colors import get_run_color
from ..data.comparison import RunGroup, build_group_line
from ..data.frames import pack_frame
from ..data.lines import BIN_COUNT, Line, build_line
from ..data.run_table import Json, RunTable
from ..data.scatter import ScatterAxis, build_scatter_spec
from ..data.specs import MAX_LINE_COUNT, LineSpec, PanelSpec, get_time_origin
from ..data.trials import SweepTrials, format_trial_label

_BINS_PER_PANEL = 6000

type Message = dict[str, Any]


class _TrialLines(NamedTuple):
    version: int
    lines_by_metric: dict[str, tuple[LineSpec, Line]]


class SweepEncoder:
    """Computes a trial's lines once for each of its versions."""

    def __init__(self, trials: SweepTrials) -> None:
        self._trials = trials
        self._table = RunTable()
        self._lines: dict[int, _TrialLines] = {}
        self._snapshot_rows: dict[int, Json] = {}
        self._snapshot_versions: dict[int, int] = {}
        self._remaining_bytes = 0
        """What changes may cost until a snapshot is cheaper."""

    def encode_update(self, is_final: bool) -> tuple[bool, Message]:
        """Returns whether the message is a snapshot, and the message."""
        trials, results = self._trials, self._trials.compute_results()
        if is_snapshot := is_final or self._remaining_bytes <= 0:
            self._snapshot_rows, self._snapshot_versions = {}, {}
        drawn_numbers = trials.select_drawn_trials(list(results))
        self._lines = {number: self._get_lines(number) for number in drawn_numbers}
        table, rows = self._build_table()
        table["rows"] = [row for n, row in rows.items() if row != self._snapshot_rows.get(n)]
        header, data = pack_frame("overview", self._list_changed_lines())
        params = {number: self._table.params[run] for number, run in trials.runs.items()}
        scatter = build_scatter_spec(trials, results, params)
        text = json.dumps(
            {
                "table": table,
                "header": header,
                "drawnNumbers": drawn_numbers,
                "scatter": {
                    "numbers": scatter.numbers,
                    "kinds": scatter.kinds,
                    "result": _encode_axis(scatter.result),
                    "params": list(map(_encode_axis, scatter.params)),
                },
            }
        )
        self._remaining_bytes -= len(text) + len(data)
        if is_snapshot:
            self._snapshot_rows, self._remaining_bytes = rows, len(text) + len(data)
            self._snapshot_versions = {n: lines.version for n, lines in self._lines.items()}
        return is_snapshot, {"json": text, "data": data}

    def _build_table(self) -> tuple[Json, dict[int, Json]]:
        trials, numbers = self._trials, sorted(self._trials.runs)
        versions = {trials.runs[number]: trials.versions[number] for number in numbers}
        table = self._table.build_update(versions, trials.get_directions())
        rows = {
            number: row
            | {
                "number": number,
                "name": format_trial_label(number),
                "sweep": None,
                "color": get_run_color(row["id"]),
                "isBest": row["id"] in trials.progress.best_run_ids,
            }
            for number, row in zip(numbers, table.pop("rows"), strict=True)
        }
        del table["ids"]
        return table, rows

    def _get_lines(self, number: int) -> _TrialLines:
        trials, cached = self._trials, self._lines.get(number)
        if cached and cached.version == trials.versions[number]:
            return cached
        run, label = trials.runs[number], format_trial_label(number)
        group, origins = RunGroup(label, get_run_color(run.id), [run]), {run: get_time_origin(run)}
        line_count = min(trials.progress.trial_count, MAX_LINE_COUNT)
        bin_count = min(BIN_COUNT, _BINS_PER_PANEL // line_count)
        lines = {
            metric: (spec, build_line(spec, bin_count=bin_count))
            for metric in trials.list_curve_metrics()
            if (spec := build_group_line(group, metric, None, origins))
        }
        return _TrialLines(trials.versions[number], lines)

    def _list_changed_lines(self) -> list[tuple[PanelSpec, list[tuple[LineSpec, Line]]]]:
        changed = [
            lines_by_metric
            for number, (version, lines_by_metric) in self._lines.items()
            if version != self._snapshot_versions.get(number)
        ]
        contents = []
        for metric in self._trials.list_curve_metrics():
            lines = [item[metric] for item in changed if metric in item]
            contents.append((PanelSpec(metric, [spec for spec, _ in lines]), lines))
        return contents


def _encode_axis(axis: ScatterAxis) -> Json:
    title, values, is_log, categories = axis
    return {"title": title, "values": values, "isLog": is_log, "categories": categories}
