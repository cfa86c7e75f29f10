"""The image and the table that a saved notebook keeps of a sweep."""

from html import escape

from matplotlib.ticker import MaxNLocator

from ...live_display import StaticOutput
from ..data.colors import STATUS_COLORS, get_run_color
from ..data.comparison import RunGroup, build_group_line
from ..data.curves import build_curves
from ..data.run_params import read_flat_params
from ..data.scatter import ScatterAxis, ScatterSpec, build_scatter_spec
from ..data.specs import PanelSpec, get_time_origin
from ..data.trials import SweepTrials, format_trial_label
from ..figure import RunFigure, create_figure, create_panels
from ..panel import LITERAL_TEXT_STYLE, Panel
from ..tables import format_html_table
from .summary import build_trial_table, describe_errors, format_sweep_text

_MAX_ROW_COUNT = 20
_MAX_LABELLED_LINE_COUNT = 6
_MAX_CATEGORY_TICK_COUNT = 6
_UNLABELLED_LINE_ALPHA = 0.45
_MARKERS = {"finished": "o", "pruned": "v", "failed": "x", "killed": "x", "best": "*"}


def render_sweep(trials: SweepTrials) -> StaticOutput:
    html = format_html_table(*build_trial_table(trials, _MAX_ROW_COUNT))
    html += "".join(f"<pre>{escape(line)}</pre>" for line in describe_errors(trials))
    if figure := _draw_sweep(trials):
        html += figure.to_html()
    return {"text/html": f"<div>{html}</div>", "text/plain": format_sweep_text(trials)}, {}


def _draw_sweep(trials: SweepTrials) -> RunFigure | None:
    """Returns the trials' curves, of which the best are labelled, and the scatter plots."""
    results = trials.compute_results()
    labelled_numbers = list(results)[:_MAX_LABELLED_LINE_COUNT]
    others = set(trials.select_drawn_trials(list(results))).difference(labelled_numbers)
    groups = [
        RunGroup(
            format_trial_label(number) if number in labelled_numbers else "",
            get_run_color(trials.runs[number].id),
            [trials.runs[number]],
        )
        for number in [*labelled_numbers, *sorted(others)]
    ]
    origins = {run: get_time_origin(run) for group in groups for run in group.runs}
    curves_by_title = {}
    for metric in trials.list_curve_metrics():
        lines = [build_group_line(group, metric, None, origins) for group in groups]
        curves_by_title[metric] = build_curves(PanelSpec(metric, list(filter(None, lines))))
    params = {number: read_flat_params(run) for number, run in trials.runs.items()}
    scatter = build_scatter_spec(trials, results, params)
    axes_by_title = {f"{scatter.result.title} by {axis.title}": axis for axis in scatter.params}
    if not curves_by_title and not axes_by_title:
        return None
    figure = create_figure()
    panels = create_panels(figure, "", curves_by_title | {title: [] for title in axes_by_title})
    for title, panel in panels.items():
        if title in axes_by_title:
            _draw_scatter(panel, scatter, axes_by_title[title])
        else:
            panel.set_scales("step", log_scale=False)
            panel.draw_curves(curves_by_title[title])
            for line in panel.axes.lines:  # an unlabelled one is otherwise a faint background
                line.set_alpha(max(line.get_alpha() or 1, _UNLABELLED_LINE_ALPHA))
    return figure


def _draw_scatter(panel: Panel, scatter: ScatterSpec, param: ScatterAxis) -> None:
    """A trial without a finite result is marked at the top edge."""
    axes = panel.axes
    panel.set_scales("", scatter.result.is_log)
    axes.set_autoscale_on(True)
    axes.margins(y=0.12)
    if param.is_log:
        axes.set_xscale("log", subs=[2, 5])  # the labels of more minor ticks would overlap
    points = list(zip(scatter.kinds, param.values, scatter.result.values, strict=True))
    for kind, marker in _MARKERS.items():
        color = STATUS_COLORS.get(kind, STATUS_COLORS["running"])
        coordinates = [(x, y) for point_kind, x, y in points if point_kind == kind]
        if drawable := [(x, y) for x, y in coordinates if y is not None]:
            size = 11 if kind == "best" else 4.5
            axes.plot(*zip(*drawable, strict=True), marker, color=color, ms=size, mew=0, alpha=0.8)
        if off_scale := [(x, 0.97) for x, y in coordinates if y is None]:
            transform = axes.get_xaxis_transform()
            axes.plot(*zip(*off_scale, strict=True), "x", color=color, ms=4.5, transform=transform)
    if param.categories:
        count = len(param.categories)
        stride = -(-count // _MAX_CATEGORY_TICK_COUNT)
        labels = param.categories[::stride]
        rotation = 20 if sum(map(len, labels)) > 32 else 0
        axes.set_xticks(range(0, count, stride), labels, rotation=rotation, **LITERAL_TEXT_STYLE)
        axes.set_xlim(-0.5, count - 0.5)
    elif not param.is_log:
        axes.xaxis.set_major_locator(MaxNLocator(5))
