"""The charts' curves, smoothing and final values, against NumPy on all points."""

from array import array
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist import Run
from nbdist.display.charts.data.curves import build_curves, find_off_scale_points
from nbdist.display.charts.data.final_values import compute_final_value
from nbdist.display.charts.data.series import Series
from nbdist.display.charts.data.smoothing import SMOOTHING_WINDOWS, compute_moving_averages
from nbdist.display.charts.data.specs import LineSpec, PanelSpec, RunPoints, build_run_panels
from nbdist.tracking.summaries import compute_mean

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SEEDS = st.integers(0, 2**32)
STEP_PATTERNS = {
    "equal": lambda rng, count: np.arange(count),
    "shorter": lambda rng, count: np.arange(rng.integers(1, count + 1)),
    "irregular": lambda rng, count: rng.integers(1, 5, count).cumsum(),
    "repeated": lambda rng, count: np.arange(count) // rng.integers(2, 4),
    "restarted": lambda rng, count: np.arange(count) % rng.integers(count // 3 + 1, count + 2),
}


def create_points(steps, values):
    return array(
        "d", np.column_stack([steps, np.arange(len(steps)), values]).astype(float).tobytes()
    )


def create_run(series):
    return Run(points={("x", rank): create_points(*pair) for rank, pair in enumerate(series)})


def generate_series(rng, pattern, count):
    steps = STEP_PATTERNS[pattern](rng, count)
    values = rng.normal(size=len(steps))
    values[rng.integers(len(steps), size=2)] = rng.choice([np.nan, np.inf, -np.inf, 50, -50], 2)
    return steps, values


def split_segments(steps, values):
    starts = np.flatnonzero(np.diff(steps) < 0) + 1
    finite = np.where(np.isfinite(values), values, np.nan)
    return list(zip(np.split(steps, starts), np.split(finite, starts), strict=True))


def compute_expected_points(series):
    """Returns the step, mean, minimum and maximum wherever a rank has a finite value, in order."""
    ranks = [split_segments(*pair) for pair in series]
    expected = []
    for index in range(max(map(len, ranks))):
        segments = [segments[index] for segments in ranks if index < len(segments)]
        counts = Counter()
        for steps, _ in segments:
            counts |= Counter(steps.tolist())
        for step, count in sorted(counts.items()):
            table = np.full((len(segments), count), np.nan)
            for row, (steps, values) in zip(table, segments, strict=True):
                logged = values[steps == step]
                row[: len(logged)] = logged
                if not len(logged):
                    row[:] = np.interp(step, steps, values, np.nan, np.nan)
            finite_columns = [column[np.isfinite(column)] for column in table.T]
            expected += [(step, y.mean(), y.min(), y.max()) for y in finite_columns if len(y)]
    return np.reshape(expected, (-1, 4))


def build_mean_curve(series):
    points = RunPoints([create_points(*pair) for pair in series], time_origin=0)
    return build_curves(PanelSpec("x", [LineSpec("run", "red", [points])]))[0]


def build_run_curves(run, **view):
    return build_curves(build_run_panels(run)[-1], **view)


def get_drawn_points(curve):
    return np.column_stack([curve.x, curve.y, *curve.band])[~np.isnan(curve.y)]


@settings(max_examples=60)
@given(SEEDS, st.sampled_from(list(STEP_PATTERNS)), st.integers(1, 60), st.integers(2, 4))
def test_short_mean_equals_numpy(seed, pattern, count, rank_count):
    rng = np.random.default_rng(seed)
    series = [generate_series(rng, pattern, count) for _ in range(rank_count)]
    drawn = get_drawn_points(build_mean_curve(series))
    np.testing.assert_allclose(drawn, compute_expected_points(series), atol=1e-12)


@pytest.mark.parametrize("pattern", STEP_PATTERNS)
def test_long_mean_is_a_subsequence_of_numpy_with_its_extremes(pattern):
    rng = np.random.default_rng(0)
    series = [generate_series(rng, pattern, 1500) for _ in range(3)]
    drawn, expected = get_drawn_points(build_mean_curve(series)), compute_expected_points(series)
    remaining = iter(expected.round(9).tolist())
    assert all(point in remaining for point in drawn.round(9).tolist())
    assert 150 < len(drawn) < 1000
    assert (drawn[:, 2].min(), drawn[:, 3].max()) == (expected[:, 2].min(), expected[:, 3].max())


@pytest.mark.parametrize("period", [2, 3, 64])
@pytest.mark.parametrize("constants", [[], [-100, 100]])
def test_periodic_mean_is_not_aliased(period, constants):
    steps = np.arange(100_000)
    values = np.array([steps % period] * 2 + [np.full(len(steps), value) for value in constants])
    curve, mean = build_mean_curve([(steps, row) for row in values]), values.mean(axis=0)
    np.testing.assert_allclose(curve.y, mean[curve.x.astype(int)])
    for part in np.array_split(curve.y, 20):
        assert np.ptp(part) == np.ptp(mean)


@pytest.mark.parametrize("count", [50, 40_000])
@pytest.mark.parametrize("repeat", [np.tile, np.repeat])
def test_equal_ranks_with_repeated_steps_have_no_band(count, repeat):
    steps, values = repeat(np.arange(count), 2), np.arange(2 * count)
    [curve] = build_run_curves(create_run([(steps, values)] * 9))
    x, y, low, high = get_drawn_points(curve).T
    np.testing.assert_array_equal([low, high], [y, y])
    np.testing.assert_array_equal(x, steps[y.astype(int)])


def test_line_has_a_gap_where_steps_decrease():
    [curve] = build_run_curves(create_run([([0, 1, 2, 1, 2], [5, 4, 3, 2, 1])]))
    np.testing.assert_array_equal(curve.y, [5, 4, 3, np.nan, 2, 1])
    assert find_off_scale_points(curve, log_scale=False) == {}


def test_sparse_steps_after_dense_steps_are_all_drawn():
    steps = np.append(np.arange(100_000), np.arange(1, 51) * 200_000)
    [curve] = build_run_curves(create_run([(steps, np.sin(steps))]))
    assert set(steps[-50:]) <= set(curve.x)


def test_rank_that_differs_on_odd_steps_is_an_outlier():
    steps = np.arange(50_000)
    run = create_run([(steps, steps % 2 * (rank == 3)) for rank in range(9)])
    assert [curve.label for curve in build_run_curves(run)] == ["mean of 8", "rank 3"]


@settings(max_examples=60)
@given(SEEDS, st.sampled_from(["equal", "restarted"]), st.sampled_from(SMOOTHING_WINDOWS))
def test_smoothing_equals_weighted_mean_within_segment(seed, pattern, window):
    steps, values = generate_series(np.random.default_rng(seed), pattern, 460)
    values[7] = 1e100  # a cumulative sum would lose all later values
    series, segments = (
        Series(np.column_stack([steps, steps, values])),
        split_segments(steps, values),
    )
    smoothed = compute_moving_averages(series, np.arange(460))[SMOOTHING_WINDOWS.index(window)]
    window, expected = min(window, max(len(segment) for _, segment in segments) // 3), []
    for _, segment in segments:
        indices, is_finite = np.arange(len(segment)), np.isfinite(segment)
        weights = np.clip((window + 1) / 2 - abs(indices - indices[:, None])[:, is_finite], 0, 1)
        with np.errstate(invalid="ignore"):
            means = weights @ segment[is_finite] / weights.sum(axis=1)
        expected += np.where(is_finite, means, np.nan).tolist()
    np.testing.assert_allclose(smoothed, expected, atol=1e-12)


def test_smoothing_does_not_mark_infinity_as_nan():
    run = create_run([(np.arange(30), np.where(np.arange(30) == 9, np.inf, 1))])
    curves = build_run_curves(run, smoothing=5)
    assert [list(find_off_scale_points(curve, False)) for curve in curves] == [["above"], []]


def test_time_origin_does_not_depend_on_selected_metrics():
    run = Run(points={("a", 0): array("d", [0, 100, 1]), ("b", 0): array("d", [0, 160, 1])})
    [curve] = build_curves(build_run_panels(run, ["b"])[0], axis="time")
    assert list(curve.x) == [60]


@settings(max_examples=40)
@given(SEEDS, st.integers(100, 3000))
def test_final_value_is_mean_of_tail(seed, count):
    values = np.random.default_rng(seed).normal(size=count)
    values[-3] = np.nan
    expected = np.nanmean(values[-min(100, count // 10) :])
    assert compute_final_value(create_points(np.arange(count), values)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("steps", "values", "expected"),
    [
        (range(1000), range(1000), 999),
        (range(100), [0.1] * 100, 0.1),
        (range(100), [1] * 99 + [np.nan], np.nan),
        (range(100), [1] * 99 + [-np.inf], -np.inf),
        ([*range(100), 0, 1], [9] * 100 + [1, 2], 2),
    ],
)
def test_final_value_without_noise_is_last_value(steps, values, expected):
    np.testing.assert_equal(compute_final_value(create_points(steps, values)), expected)


def test_mean_does_not_overflow():
    assert compute_mean([1e308, 1.5e308]) == 1.25e308
