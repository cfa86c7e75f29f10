"""The frames that the browser gets, against NumPy on all points, and the live widget's memory."""

import gc
import weakref
from array import array

import numpy as np
import pytest
from support import wait_until

import nbdist
from nbdist import Run
from nbdist.display import live_display
from nbdist.display.charts import live_plot
from nbdist.display.charts.data.frames import TailEncoder, encode_frame
from nbdist.display.charts.data.lines import ANCHOR, NAN, SEGMENT_START
from nbdist.display.charts.data.specs import LineSpec, PanelSpec, RunPoints, build_run_panels
from nbdist.display.charts.live_widget import LiveWidget
from nbdist.tracking.activity import Activity

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def create_points(values, steps=None):
    steps = np.arange(len(values)) if steps is None else np.asarray(steps)
    return array("d", np.column_stack([steps, steps / 100, values]).tobytes())


def create_panel(*lines):
    """Each line is a list of runs, and each run a list of its ranks' points."""
    specs = [
        LineSpec(str(index), "red", [RunPoints(series, 0) for series in runs])
        for index, runs in enumerate(lines)
    ]
    return PanelSpec("x", specs)


def decode_lines(header, data):
    numbers, lines = np.frombuffer(data), []
    for line in (line for panel in header["panels"] for line in panel["lines"]):
        names = ["step", "time", "flags", "value", *["low", "high"] * line["hasBand"]]
        lengths = dict.fromkeys(names, line["pointCount"])
        lengths |= dict.fromkeys(header["windows"], line["smoothedCount"])
        *columns, numbers = np.split(numbers, np.cumsum(list(lengths.values())))
        lines.append(dict(zip(lengths, columns, strict=True)))
        lines[-1]["flags"] = lines[-1]["flags"].astype(int)
    assert not len(numbers)
    return lines


def get_anchor_steps(line):
    return line["step"][line["flags"] & ANCHOR > 0].astype(int)


def test_group_is_the_mean_of_run_means_with_smoothing_of_all_points():
    values = np.random.default_rng(0).exponential(size=(3, 30_000))
    first, second, third = map(create_points, values)
    [line] = decode_lines(*encode_frame([create_panel([[first, second], [third]])]))
    run_means = np.array([values[:2].mean(axis=0), values[2]])
    steps, mean = line["step"].astype(int), run_means.mean(axis=0)
    np.testing.assert_allclose(line["value"], mean[steps])
    np.testing.assert_allclose([line["low"], line["high"]], np.sort(run_means, 0)[:, steps])
    for window, weights in (5, [1] * 5), (200, [0.5, *[1] * 199, 0.5]):
        expected = np.convolve(mean, weights, "same") / np.convolve(mean * 0 + 1, weights, "same")
        np.testing.assert_allclose(line[window], expected[get_anchor_steps(line)])


def test_lines_of_different_lengths_share_their_anchors():
    lines = ([[create_points(np.sin(np.arange(count)))]] for count in (40_000, 100_000))
    short, long = map(get_anchor_steps, decode_lines(*encode_frame([create_panel(*lines)])))
    assert len(shared := long[long < 40_000]) > 50
    assert set(shared) <= set(short)


@pytest.mark.parametrize("rank_count", [1, 2])
@pytest.mark.parametrize(("axis", "scale"), [("step", 1), ("time", 0.01)])
def test_detail_has_every_point_of_every_segment(rank_count, axis, scale):
    values, steps = np.random.default_rng(0).random(40_000), np.arange(40_000) % 20_000
    panels = [create_panel([[create_points(values, steps)] * rank_count])]
    zoom = {"axis": axis, "min": 100.5 * scale, "max": 110.5 * scale}
    [line] = decode_lines(*encode_frame(panels, zoom))
    indices = np.flatnonzero(np.isin(steps, line["step"]))
    assert set(range(100, 112)) <= set(line["step"]) <= set(range(99, 113))
    np.testing.assert_array_equal(line["value"], values[indices])
    np.testing.assert_allclose(line[5], [values[i - 2 : i + 3].mean() for i in indices])
    assert list(np.flatnonzero(line["flags"] & SEGMENT_START)) == [len(indices) // 2]
    [line] = decode_lines(*encode_frame(panels, {"axis": axis, "min": 1e6, "max": 2e6}))
    assert not len(line["step"])


def test_frame_size_is_bounded_for_unordered_and_constant_steps():
    rng = np.random.default_rng(0)
    for steps in rng.permutation(50_000), np.zeros(50_000):
        for rank_count in 1, 2:
            points = create_points(rng.random(50_000), steps)
            [line] = decode_lines(*encode_frame([create_panel([[points] * rank_count])]))
            assert 100 < len(line["step"]) < 3000


def test_tail_has_the_new_points_that_all_ranks_have_reached():
    ranks = [create_points([1, 2]), create_points([3, 4])]
    encoder = TailEncoder([create_panel([ranks])])
    ranks[0].extend(create_points([5, np.nan, 9], [2, 0, 1]))
    assert encoder.encode_tail() is None
    ranks[1].extend(create_points([7, 8], [2, 0]))
    [line] = decode_lines(*encoder.encode_tail())
    assert list(line["value"]) == [3, 6, 8]
    assert list(line["flags"] & ~ANCHOR) == [0, 0, NAN | SEGMENT_START]
    assert (encoder.encode_tail(), encoder.needs_overview) == (None, False)
    ranks[1].extend(create_points([1], [5]))
    assert (encoder.encode_tail(), encoder.needs_overview) == (None, True)


def test_many_ranks_keep_an_outlier_in_frames():
    run = Run(points={("x", rank): create_points([1, 1 + (rank == 3)]) for rank in range(9)})
    [panel] = encode_frame(build_run_panels(run)).header["panels"]
    assert [(line["label"], line["latest"]) for line in panel["lines"]] == [
        ("mean of 8", "1"),
        ("rank 3", "2"),
    ]


def test_ended_widget_reads_only_its_own_points_from_the_store(monkeypatch):
    run = nbdist.start_run()
    for value in 1, 2:
        nbdist.log(x=value)
    widget, replies = LiveWidget(run), []
    widget.send_final_overview(run)
    nbdist.log(x=3)
    nbdist.end_run()
    nbdist.start_run()
    nbdist.log(x=0)
    reference, run = weakref.ref(run), None

    def is_run_collected():
        gc.collect()
        return reference() is None

    wait_until(is_run_collected)  # the saver holds it until it is saved
    monkeypatch.setattr(widget, "send", lambda header, buffers: replies.append((header, *buffers)))
    widget._answer_request(widget, {"zoom": {"axis": "step", "min": 0, "max": 9}}, [])
    assert list(decode_lines(*replies[0])[0]["value"]) == [1, 2]
    widget.close()


def test_old_widgets_are_closed_and_no_ended_plot_keeps_its_run(monkeypatch):
    class InteractiveArea:
        is_interactive = True
        retain_outputs = publish_display = lambda *_: None

    monkeypatch.setattr(live_display, "_MAX_RETAINED_WIDGETS", 1)
    references = []
    for _ in range(2):
        run = Run(points={("x", 0): create_points([1])}, activity={0: Activity()})
        live_plot.LivePlot(run, InteractiveArea()).show_final_image()
        references += [weakref.ref(run), weakref.ref(live_display._retained_displays[-1]._widget)]
    del run
    gc.collect()
    assert [bool(reference()) for reference in references] == [False, False, False, True]
