"""The messages between a dashboard and its views, as in `frontend/src/dashboard/types.ts`."""

from typing import Any

from ..data.comparison import describe_selection
from ..data.frames import encode_frame
from ..data.media import MediaFeed
from ..data.run_table import Json, RunTable
from ..rank_tables import format_activity_html
from .state import DashboardState


class UpdateEncoder:
    """Encodes the parts of `state` that have changed since the previous update."""

    def __init__(self, state: DashboardState) -> None:
        self.media_feed = MediaFeed()
        self._state = state
        self._table = RunTable()
        self._panels_key: object = None

    def encode_update(self, is_complete: bool) -> tuple[Json, bytes]:
        """Returns a `DashboardUpdate`, and the data of its frame if it has one."""
        state, data = self._state, b""
        runs_by_label, grouping = state.get_selected_runs(), state.group_runs()
        selection = describe_selection(grouping.groups)
        if is_complete:
            self.media_feed.reset_updates()
        update: Json = {
            "choices": {
                "selection": selection,
                "metrics": {"options": state.metrics.get_choices(), "value": state.metrics.value},
                "ranks": {"options": state.ranks.get_choices(), "value": state.ranks.value},
                "groupBy": {"options": grouping.options, "value": grouping.value},
                "view": {
                    "smoothing": state.smoothing.value,
                    "logScale": state.log_scale.value,
                    "axis": state.axis.value.lower(),
                },
            },
            "table": self._table.build_update(
                state.versions, state.get_directions(), state.get_hidden_ranks(), is_complete
            ),
            "media": self.media_feed.build_update(runs_by_label),
        }
        versions = state.get_selected_versions()
        panels_key = versions, selection, state.metrics.value, state.ranks.value, not state.versions
        if is_complete or panels_key != self._panels_key:
            self._panels_key = panels_key
            panels, message = state.build_panels()
            header, data = encode_frame(panels)
            activity = state.runs.value[0].activity if len(versions) == 1 else {}
            update["charts"] = {
                "header": header,
                "message": message,
                "activityHtml": format_activity_html(activity),
            }
        return update, data


def apply_change(state: DashboardState, change: dict[str, Any]) -> None:
    """Applies a `Change`. It may name runs, metrics or ranks that are no longer options."""
    if "runs" in change:
        ids = set(change["runs"])
        state.runs.value = [run for run in state.versions if run.id in ids]
        state.default_selection = None
    for name, control in ("metrics", state.metrics), ("ranks", state.ranks):
        if name in change:
            chosen = set(change[name])
            control.value = [value for value in control.get_choices() if value in chosen]
    if "groupBy" in change:
        state.group_by.value = change["groupBy"]
    if "best" in change:
        state.best.value = state.best.value | change["best"]
    if view := change.get("view"):
        state.smoothing.value, state.log_scale.value = view["smoothing"], view["logScale"]
        state.axis.value = view["axis"]
