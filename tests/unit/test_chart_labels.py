"""The names, numbers, colors and sentences of plots and tables."""

import re
from array import array
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbdist
from nbdist import Run
from nbdist.display.charts.data.colors import get_rank_color
from nbdist.display.charts.rank_tables import describe_straggler
from nbdist.display.charts.run_summary import format_run_summary
from nbdist.display.formatting import abbreviate_names, format_numbers
from nbdist.tracking.activity import Activity

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
LONG_NAME = "resnet50_imagenet_baseline_augmented_{}_warmup_cosine_label_smoothing_v2"


def create_single_metric_run(*values_by_rank, metric="x", **fields):
    points = {
        (metric, rank): array(
            "d", [x for step, value in enumerate(values) for x in (step, 0, value)]
        )
        for rank, values in enumerate(values_by_rank)
    }
    return Run(points=points, **fields)


@given(st.lists(st.text("ab_1.\n", max_size=30), max_size=6), st.integers(16, 40))
def test_different_names_have_different_abbreviations(parts, max_length):
    names = [LONG_NAME.format(part) for part in parts]
    results = abbreviate_names(names, max_length)
    assert len(set(results)) == len(set(names)) == len(set(zip(names, results, strict=True)))
    assert all(len(re.sub(r" \(\d\)$", "", result)) <= max_length for result in results)


def test_abbreviations_keep_each_differing_part():
    grid = list(product(["lr=1e-3", "lr=1e-4"], ["seed1", "seed2"]))
    names = [LONG_NAME.format(f"{rate}_optimizer_adamw_with_decay_{seed}") for rate, seed in grid]
    for (rate, seed), result in zip(grid, abbreviate_names(names, 26), strict=True):
        assert re.search(f"{rate}.*{seed}", result)


def test_differing_parts_are_shown_in_plots_tables_and_controls():
    parts = ["k17", "k29"]
    names = [LONG_NAME.format(part) for part in parts]
    runs = [create_single_metric_run([1], name=name, params={"path": name}) for name in names]
    dashboard = nbdist.dashboard(runs)
    run = Run(points={(name, 0): array("d", [0, 0, 1]) for name in names})
    metric_dashboard = nbdist.dashboard(run)
    for texts in [
        [text.get_text() for text in dashboard.figure.axes[0].texts],
        [label for label, _ in dashboard.runs.options[::-1]],
        [row.split()[1] for row in repr(dashboard).splitlines()[1:]],
        [row.split()[-1] for row in repr(dashboard).splitlines()[1:]],
        [panel.get_title("left") for panel in run.plot().axes],
        [label for label, _ in metric_dashboard.metrics.options],
        repr(metric_dashboard).split("final")[1:],
        format_run_summary(run).splitlines()[1:],
    ]:
        assert all(part in text for part, text in zip(parts, texts, strict=True))


@given(st.lists(st.integers(0, 10**4), max_size=6), st.integers(0, 10**12), st.integers(-20, 9))
def test_different_numbers_have_different_texts(offsets, base, exponent):
    values = [float(f"{base + offset}e{exponent}") for offset in offsets]
    parsed = [float(text.replace(",", "")) for text in format_numbers(values)]
    np.testing.assert_allclose(parsed, values, rtol=5.1e-4)
    np.testing.assert_array_equal(np.argsort(parsed, stable=True), np.argsort(values, stable=True))


def test_numbers_have_no_unneeded_digits():
    values = [0.1 + 0.2, 0.3, 1 / 3, 1234.5678, 123456.7, 1e7, np.nan]
    assert format_numbers(values) == ["0.3", "0.3", "0.3333", "1235", "123,457", "1e+07", "nan"]


def test_close_values_differ_in_legend_summary_and_table():
    run = create_single_metric_run([0.99991], [0.99994])
    assert [text.get_text() for text in run.plot().axes[0].texts] == [
        "rank 0: 0.99991",
        "rank 1: 0.99994",
    ]
    assert format_run_summary(run).endswith("[0] 0.99991  [1] 0.99994")
    dashboard = nbdist.dashboard(
        create_single_metric_run([0.99991], params={"size": 1}),
        create_single_metric_run([0.99994], params={"size": "1"}),
    )
    assert re.search(r"0.99991 +1\n.*0.99994 +'1'$", repr(dashboard))


def test_table_and_summary_average_a_noisy_tail():
    run = create_single_metric_run([0, 2] * 100)
    assert "1 (last 2)\nA noisy metric's final value is" in repr(nbdist.dashboard(run))
    assert format_run_summary(run).endswith("x: [0] 2\n    averaged over the last points: [0] 1")


def test_run_keeps_its_color():
    runs = [create_single_metric_run([index]) for index in range(3)]

    def get_colors(dashboard):
        colors = [line.get_color() for line in dashboard.figure.axes[0].lines]
        html = dashboard._render_fallback()[0]["text/html"]
        assert re.findall(r'color:(#\w+)">●', html) == colors
        return colors

    dashboard = nbdist.dashboard(runs)
    colors = get_colors(dashboard)
    assert len(set(colors)) == 3
    dashboard.runs.value = runs[1:]
    assert get_colors(dashboard) == colors[1:]
    assert get_colors(nbdist.dashboard(runs[::-1])) == colors[::-1]


def test_ranks_have_different_colors():
    assert len({get_rank_color(rank) for rank in range(256)}) == 256


def test_log_scale_marks_non_positive_values():
    dashboard = nbdist.dashboard(create_single_metric_run([0, 10, -1, *[1] * 40]))
    dashboard.log_scale.value = True
    line, markers = dashboard.figure.axes[0].lines
    assert (markers.get_marker(), list(markers.get_xdata())) == ("v", [0, 2])
    assert line.get_markevery()[1]  # it has no drawable neighbour


@pytest.mark.parametrize(
    ("seconds", "straggler", "expected"),
    [
        ([5], None, ""),
        ([5, 5.1, 5.2, 4.9], None, ""),
        ([0.1, 5, 5, 5, 5, 5], None, ""),
        ([121, 149], 1, "Rank 1 is the straggler: it computed for 2 min 29 s, against 2 min 1 s"),
        (
            [1, 4, 5],
            2,
            "Ranks 1-2 are stragglers: they computed for 4.0 s (rank 1) and 5.0 s (rank 2), "
            "against 1.0 s",
        ),
        (
            [1] * 5 + [3, 4, 5, 6, 7],
            9,
            "Ranks 5-9 are stragglers: they computed for 3.0 s to 7.0 s, against 1.0 s",
        ),
    ],
)
def test_every_straggler_is_named(seconds, straggler, expected):
    run = Run(activity=dict(enumerate(map(Activity, seconds))))
    assert run.straggler == straggler
    assert describe_straggler(run.activity).removesuffix(" elsewhere.") == expected


@pytest.mark.parametrize("log_scale", [False, True])
def test_tick_labels_of_narrow_range_are_whole_values(log_scale):
    dashboard = nbdist.dashboard(create_single_metric_run([1.000001, 1.000006]))
    dashboard.log_scale.value = log_scale
    [panel] = dashboard.figure.axes
    labels = [float(label.get_text()) for label in panel.get_yticklabels()]
    np.testing.assert_allclose(labels, panel.get_yticks(), rtol=1e-9)
