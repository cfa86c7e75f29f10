"""Plots and the dashboard, without a kernel."""

import json
import re
from array import array
from itertools import product

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbdist
from nbdist import Run
from nbdist.display.charts.data.colors import get_rank_color
from nbdist.display.charts.data.frames import encode_frame
from nbdist.display.charts.data.lines import build_line
from nbdist.display.charts.data.series import Series
from nbdist.display.charts.data.smoothing import SMOOTHING_WINDOWS, compute_moving_averages
from nbdist.display.charts.data.specs import LineSpec, RunPoints, build_run_panels
from nbdist.tracking.downsampling import downsample_rows
from nbdist.tracking.series import copy_point_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def create_run(**series):
    """Each keyword is a metric, with a list of values for each rank."""
    points = {
        (name, rank): array("d", [x for step, value in enumerate(values) for x in (step, 0, value)])
        for name, values_by_rank in series.items()
        for rank, values in enumerate(values_by_rank)
    }
    return Run("test", points=points)


@given(st.integers(3, 20_000), st.data())
def test_downsampling_keeps_spikes_endpoints_and_nan(length, data):
    values = np.random.default_rng(length).random(length)
    special_indices = data.draw(
        st.lists(st.integers(0, length - 1), min_size=3, max_size=3, unique=True)
    )
    values[special_indices] = 9, -9, np.nan
    points = create_run(x=[values]).points["x", 0]
    rows = downsample_rows(copy_point_rows(points), 401)
    line = build_line(LineSpec("x", "red", [RunPoints([points], 0)]), bin_count=100)
    for steps, kept_values in (rows[:, 0], rows[:, 2]), (line.steps, line.values):
        assert len(steps) <= 401
        assert {0, *special_indices, length - 1} <= set(steps)
        np.testing.assert_array_equal(kept_values, values[steps.astype(int)])


@given(st.integers(15, 99))
def test_smoothing_matches_centred_rolling_mean(length):
    values = np.random.default_rng(length).random(length)
    expected = (
        pandas.Series(values).rolling(SMOOTHING_WINDOWS[0], center=True, min_periods=1).mean()
    )
    series = Series(copy_point_rows(create_run(x=[values]).points["x", 0]))
    np.testing.assert_allclose(compute_moving_averages(series, np.arange(length))[0], expected)


@pytest.mark.parametrize("length", [1, 50, 20_000])
def test_many_ranks_are_plotted_as_mean_band_and_outliers(length):
    values = np.random.default_rng(0).random((16, length))
    values[5] += 10
    values[9, -1] = np.nan
    values[2, length // 3] = 1.4
    [panel] = create_run(x=values).plot().axes
    assert [text.get_text().partition(":")[0] for text in panel.texts] == [
        "mean of 14",
        "rank 5",
        "rank 9",
    ]
    steps, means = panel.lines[0].get_data()
    np.testing.assert_allclose(means, np.delete(values, [5, 9], 0).mean(0)[steps.astype(int)])
    assert panel.collections[0].get_paths()[0].vertices[:, 1].max() == 1.4
    assert panel.lines[1].get_color() == get_rank_color(5)


@pytest.mark.parametrize("axis", ["Step", "Time"])
def test_downsampled_mean_is_computed_from_all_points(axis):
    rng, runs = np.random.default_rng(0), [Run(), Run()]
    for run, rank in product(runs, range(2)):
        columns = [np.arange(50_000), rng.random(50_000).cumsum(), rng.exponential(1, 50_000)]
        run.points["x", rank] = array("d", np.column_stack(columns).tobytes())
    dashboard = nbdist.dashboard(runs)
    dashboard.axis.value = axis
    [panel] = dashboard.figure.axes
    x, y = panel.lines[0].get_data()
    rows = np.array([copy_point_rows(runs[0].points["x", rank]) for rank in range(2)])
    steps, times, values = rows.mean(axis=0).T
    all_x = steps if axis == "Step" else times - rows[:, 0, 1].min()
    np.testing.assert_allclose(y, values[all_x.searchsorted(x - 1e-9)])
    latest_mean = np.mean(list(runs[0].latest("x").values()))
    assert panel.texts[0].get_text().endswith(f": {latest_mean:.4g}")


def test_mean_curve_excludes_diverged_ranks():
    [panel] = create_run(x=[[1, 2]] * 4 + [[1, np.nan]] * 6).plot().axes
    assert list(panel.lines[0].get_ydata()) == [1, 2]
    assert [text.get_text() for text in panel.texts][:2] == ["mean of 7: nan", "rank 4: nan"]


def test_nan_and_infinity_are_marked():
    [panel] = create_run(x=[[1, np.nan, np.inf, 2, -np.inf]]).plot().axes
    x_by_marker = {line.get_marker(): list(line.get_xdata()) for line in panel.lines[1:]}
    assert x_by_marker == {"x": [1], "^": [2], "v": [4]}
    assert panel.texts[0].get_text() == "rank 0: -inf"


def test_dashboard_controls_update_plot_and_table():
    first, second = create_run(a=[[1, 2], [3, 6]], b=[[1]]), create_run(a=[[9, 7, 5]])
    first.params, second.name = {"<i>": "<script>"}, "<b>"
    dashboard = nbdist.dashboard(first, second)

    def get_plotted_values():
        return [[list(line.get_ydata()) for line in panel.lines] for panel in dashboard.figure.axes]

    assert get_plotted_values() == [[[2, 4], [9, 7, 5]], [[1]]]
    assert re.search(r"#1 test +running +1 +4 +1 +<script>\n#2 <b> +running +1 +5", repr(dashboard))
    assert not re.search("<(b|i|script)>", dashboard._render_fallback()[0]["text/html"])
    dashboard.metrics.value, dashboard.ranks.value = ["a"], [1]
    assert get_plotted_values() == [[[3, 6]]]
    dashboard.ranks.value, dashboard.runs.value = [0, 1], [first]
    assert get_plotted_values() == [[[1, 2], [3, 6]]]
    dashboard.smoothing.value, dashboard.log_scale.value, dashboard.axis.value = 5, True, "Time"
    assert get_plotted_values() == [[[1, 2], [3, 6], [1, 2], [3, 6]]]
    assert dashboard.figure.axes[0].get_yscale() == "log"
    assert dashboard.figure.axes[0].get_xlabel() == "seconds"
    dashboard.runs.value = []
    assert (dashboard.figure, repr(dashboard)) == (None, "Choose a run.")


def test_dashboard_reload_lists_new_runs():
    dashboard = nbdist.dashboard()
    assert "no runs yet" in repr(dashboard)
    nbdist.start_run("fresh")
    nbdist.log(x=1)
    dashboard.reload()
    assert "#1 fresh" in repr(dashboard)


def test_plot_has_panel_per_metric_and_line_per_rank():
    loss, accuracy = create_run(loss=[[3, 2], [4, 1]], accuracy=[[0.5]]).plot().axes
    assert [list(line.get_ydata()) for line in loss.lines] == [[3, 2], [4, 1]]
    assert accuracy.get_title("left") == "accuracy"
    assert loss.lines[0].get_color() == accuracy.lines[0].get_color() != loss.lines[1].get_color()


@pytest.mark.parametrize(
    "series",
    [
        {},
        {"$x^$": [[1, 2]], "_loss": [[np.nan, np.inf]]},
        {"diverged": [[1, 1e308, -1e308]], "tiny": [[1e-320, 0]], "flat": [[-5, -5]] * 9},
        {"a--b\x00\n</svg>": [[1e140, 1e-140]], "损失": [[np.nan]] * 9},
        {f"m{index}": [[1.0]] * 12 for index in range(5)},
    ],
)
def test_unusual_names_and_values_are_rendered(series):
    run = create_run(**series)
    assert run.plot().to_png().startswith(b"\x89PNG")
    json.dumps(encode_frame(build_run_panels(run)).header, allow_nan=False)
    dashboard = nbdist.dashboard(run, create_run(**series))
    dashboard.log_scale.value, dashboard.smoothing.value = True, 1000
    if series:
        assert len(dashboard.figure.axes) == len(series)
    else:
        assert dashboard.figure is None
