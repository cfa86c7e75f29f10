"""Turns an array of any layout and value range into the pixels of one image."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_PIXEL_COUNT = 8192 * 8192
_LAYOUTS = ("HW", "HWC", "CHW", "NHW", "NHWC", "NCHW")
_CHANNEL_COUNTS = (1, 3, 4)
_GRID_GAP_PIXELS = 2
_ROUNDING_TOLERANCE = 1e-3  # by which a float may leave 0..1, as after resizing


def check_pixel_count(pixel_count: float) -> None:
    if pixel_count > MAX_PIXEL_COUNT:
        raise ValueError(
            f"an Image is limited to {MAX_PIXEL_COUNT:,} pixels (8192 x 8192), got "
            f"{int(pixel_count):,}. Downscale it, or save it to a file and call "
            "nbdist.log_artifact(path)."
        )


def resolve_layout(shape: tuple[int, ...], layout: str | None) -> str:
    """Validates `layout`, or infers it from the position of the channels, and checks the size."""
    if len(shape) not in (2, 3, 4) or 0 in shape:
        raise ValueError(f"Image needs a non-empty array of 2, 3 or 4 axes, got shape {shape}")
    layouts = [name for name in _LAYOUTS if len(name) == len(shape)]
    if layout is None:
        layout = _infer_layout(shape, layouts)
    elif (layout := str(layout).strip().upper()) not in layouts:
        raise ValueError(f"layout must be one of {layouts} for shape {shape}, got {layout!r}")
    if (channel_count := _get_channel_count(shape, layout)) not in _CHANNEL_COUNTS:
        raise ValueError(
            f"Image needs 1, 3 or 4 channels, but shape {shape} in layout {layout!r} has "
            f"{channel_count}"
        )
    check_pixel_count(math.prod(shape) // channel_count)
    return layout


def convert_to_pixels(
    array: NDArray[Any], layout: str, value_range: tuple[float, float] | None
) -> NDArray[np.uint8]:
    """Returns the layout HW for one channel, and else HWC."""
    axes = "".join(axis for axis in "NC" if axis not in layout) + layout
    array = array.reshape((1,) * (4 - array.ndim) + array.shape)
    pixels = _arrange_grid(_scale_values(array.transpose([*map(axes.index, "NHWC")]), value_range))
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def _get_channel_count(shape: tuple[int, ...], layout: str) -> int:
    return shape[layout.index("C")] if "C" in layout else 1


def _infer_layout(shape: tuple[int, ...], layouts: list[str]) -> str:
    matches = [
        name
        for name in layouts
        if name != "NHW" and _get_channel_count(shape, name) in _CHANNEL_COUNTS
    ]
    if len(matches) > 1 and shape[-3:] != (1, 1, 1):
        raise ValueError(
            f"shape {shape} is ambiguous, since two axes could be the channels. "
            f"Pass layout={matches[0]!r} or layout={matches[1]!r} to Image."
        )
    if not matches:
        raise ValueError(
            f"Image needs 1, 3 or 4 channels before or after the height and width, got shape "
            f"{shape}. For a batch of grayscale images, pass 3 axes and layout='NHW'."
        )
    return matches[0]


def _scale_values(
    array: NDArray[Any], value_range: tuple[float, float] | None
) -> NDArray[np.uint8]:
    if array.dtype == np.uint8 and value_range is None:
        return array
    low, high = _infer_range(array) if value_range is None else map(float, value_range)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"value_range must be finite and increasing, got {value_range}")
    # In halves, since the width of the range may overflow.
    fractions = (array / 2 - low / 2) / (high / 2 - low / 2)
    pixels: NDArray[np.uint8] = np.rint(np.nan_to_num(fractions.clip(0, 1)) * 255).astype(np.uint8)
    return pixels


def _infer_range(array: NDArray[Any]) -> tuple[float, float]:
    """The data type's usual range, or else that of the finite values."""
    usual_high = 255 if array.dtype.kind in "iu" else 1
    finite = array if (is_finite := np.isfinite(array)).all() else array[is_finite]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    is_usual = low >= -_ROUNDING_TOLERANCE and high <= usual_high + _ROUNDING_TOLERANCE
    return (0, usual_high) if is_usual or low == high else (low, high)


def _arrange_grid(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Row by row, in a grid that is as near to square as the number of images allows."""
    count, height, width, channel_count = images.shape
    column_count = math.ceil(math.sqrt(count))
    row_count = math.ceil(count / column_count)
    cell_height, cell_width = height + _GRID_GAP_PIXELS, width + _GRID_GAP_PIXELS
    check_pixel_count(
        (row_count * cell_height - _GRID_GAP_PIXELS)
        * (column_count * cell_width - _GRID_GAP_PIXELS)
    )
    cells = np.zeros((row_count * column_count, cell_height, cell_width, channel_count), np.uint8)
    cells[:count, :height, :width] = images
    grid = cells.reshape(row_count, column_count, *cells.shape[1:]).swapaxes(1, 2)
    grid = grid.reshape(row_count * cell_height, column_count * cell_width, channel_count)
    return grid[:-_GRID_GAP_PIXELS, :-_GRID_GAP_PIXELS]
