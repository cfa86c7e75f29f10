"""`nbdist.Histogram`."""

import io
from collections.abc import Iterator, ValuesView
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .arrays import convert_to_array

MAX_BIN_COUNT = 100_000
_SVG_WIDTH, _SVG_BAR_HEIGHT = 400, 100


class Histogram:
    """The distribution of some values for `nbdist.log`, computed now as by `numpy.histogram`.

    Args:
        values: An array or tensor of any shape, on any device, or an iterable of those, such as
            `model.parameters()`.
        bins: The number of bins, at most 100,000, or their edges, or a rule such as "auto".
        range: The lowest and the highest edge. By default, those of the finite values.

    Attributes:
        counts: The number of values in each bin.
        edges: The bins' edges, of which there is one more than there are bins.
        nonfinite_count: The number of NaN and infinite values, which are in no bin.

    Example:
        nbdist.log(weights=nbdist.Histogram(model.fc.weight), step=step)
    """

    file_suffix = ".npy"

    def __init__(
        self, values: Any, bins: ArrayLike = 64, range: tuple[float, float] | None = None
    ) -> None:
        bins = bins if np.isscalar(bins) else convert_to_array(bins, "bins")[()]
        _check_bin_count(bins if isinstance(bins, int | np.integer) else np.size(bins) - 1)
        array = _flatten_values(values)
        finite = array.astype(np.uint8) if array.dtype == bool else array[np.isfinite(array)]
        counts, edges = _count_values(finite, bins, range)
        _check_bin_count(len(counts))
        self.counts: NDArray[np.int64] = counts.astype(np.int64)
        self.edges: NDArray[np.float64] = edges.astype(np.float64)
        self.nonfinite_count = array.size - finite.size

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        histogram, record = cls.__new__(cls), np.load(io.BytesIO(data))
        histogram.counts, histogram.edges = record["counts"].copy(), record["edges"].copy()
        histogram.nonfinite_count = int(record["nonfinite_count"])
        return histogram

    def to_bytes(self) -> bytes:
        fields = [
            ("counts", "<i8", self.counts.shape),
            ("edges", "<f8", self.edges.shape),
            ("nonfinite_count", "<i8", ()),
        ]
        buffer = io.BytesIO()
        np.save(buffer, np.array((self.counts, self.edges, self.nonfinite_count), fields))
        return buffer.getvalue()

    def __repr__(self) -> str:
        return (
            f"<Histogram of {self._describe_counts()}, {self.edges[0]:.4g} to {self.edges[-1]:.4g}>"
        )

    def _repr_svg_(self) -> str:
        halves = np.nan_to_num(self.edges) / 2  # whose differences cannot overflow
        offsets = (halves - halves[0]) / (halves[-1] - halves[0] or 1) * _SVG_WIDTH
        tops = _SVG_BAR_HEIGHT * (1 - self.counts / max(int(self.counts.max()), 1))
        outline = "".join(
            f"V{top:.1f}H{offset:.1f}" for top, offset in zip(tops, offsets[1:], strict=True)
        )
        labels = [
            (0, "start", f"{self.edges[0]:.4g}"),
            (_SVG_WIDTH / 2, "middle", self._describe_counts()),
            (_SVG_WIDTH, "end", f"{self.edges[-1]:.4g}"),
        ]
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_SVG_WIDTH}" '
            f'height="{_SVG_BAR_HEIGHT + 20}" font-family="sans-serif" font-size="12" fill="gray">'
            f'<path d="M0 {_SVG_BAR_HEIGHT}{outline}V{_SVG_BAR_HEIGHT}Z" fill="#4c8fd6" '
            'stroke="#4c8fd6"/>'
            + "".join(
                f'<text x="{x}" y="{_SVG_BAR_HEIGHT + 15}" text-anchor="{anchor}">{text}</text>'
                for x, anchor, text in labels
            )
            + "</svg>"
        )

    def _describe_counts(self) -> str:
        nonfinite = f" and {self.nonfinite_count:,} not finite" if self.nonfinite_count else ""
        return f"{self.counts.sum():,} values{nonfinite}"


def _flatten_values(values: Any) -> NDArray[Any]:
    if isinstance(values, list | tuple | Iterator | ValuesView):
        values = list(values)
        if not all(map(np.isscalar, values)):
            return np.concatenate([_flatten_values(item) for item in values])
    return convert_to_array(values, "Histogram").ravel()


def _check_bin_count(bin_count: Any) -> None:
    if bin_count > MAX_BIN_COUNT:
        raise ValueError(f"a Histogram is limited to {MAX_BIN_COUNT:,} bins, got {bin_count:,}")


def _count_values(
    values: NDArray[Any], bins: Any, value_range: tuple[float, float] | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """NumPy fails if the values' own range is too narrow or too wide for their data type."""
    if value_range is not None or not isinstance(bins, int | np.integer) or bins < 1:
        return np.histogram(values, bins, value_range)
    with suppress(ValueError, FloatingPointError), np.errstate(over="raise", invalid="raise"):
        return np.histogram(values, bins)
    low, high = float(values.min()), float(values.max())
    fractions = np.linspace(0, 1, bins + 1)
    margin = bins * np.spacing(max(-low, high) / 2) * 4  # so that the edges are distinct
    limit = np.finfo(np.float64).max
    with np.errstate(over="ignore"):
        low, high = np.clip([low - margin, high + margin], -limit, limit)
    return np.histogram(values.astype(np.float64), low * (1 - fractions) + high * fractions)
