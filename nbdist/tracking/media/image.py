"""`nbdist.Image`."""

import io
import os
import sys
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
lazy from PIL import Image as pillow
lazy from PIL import ImageOps

from .arrays import convert_to_array
from .pixels import check_pixel_count, convert_to_pixels, resolve_layout

_COMPRESSION_LEVEL = 1  # several times as fast as the default, for files about 15% larger


class Image:
    """An image for `nbdist.log`, captured now as a PNG of at most 8192 x 8192 pixels.

    Floats in 0..1 and integers in 0..255 keep their brightness. Other values are scaled from their
    minimum to their maximum. NaN is black. `numpy.asarray(image)` gives the pixels as uint8, with
    the shape (height, width) or (height, width, channels).

    Args:
        data: An array or tensor on any device, a PIL image, a matplotlib figure, or the path or
            bytes of an image file. A batch, or a list of images, becomes a grid.
        layout: The axes of an array: "HW", "HWC", "CHW", or for a batch "NHW", "NHWC" or "NCHW".
            By default, the channels are the axis of length 1, 3 or 4.
        value_range: The values of black and white, such as (-1, 1). Others are clipped.

    Attributes:
        png: The content of the PNG file.

    Example:
        nbdist.log(samples=nbdist.Image(batch, value_range=(-1, 1)), step=step)
    """

    file_suffix = ".png"

    def __init__(
        self,
        data: Any,
        *,
        layout: str | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        if isinstance(data, list | tuple):
            arrays = list(map(_decode_image, data))
            shapes = {getattr(item, "shape", None) for item in data}
            if len(shapes) > 1 or any(array is not None for array in arrays):
                item_layout = layout and layout.strip().upper().removeprefix("N")
                images = [
                    Image(item, layout=item_layout, value_range=value_range)
                    if array is None
                    else Image(array, layout="HWC"[: array.ndim], value_range=value_range)
                    for item, array in zip(data, arrays, strict=True)
                ]
                data, layout, value_range = _stack_images(images), "NHWC", None
            elif data and getattr(data[0], "ndim", None) == 2:  # images, not channels
                layout = layout or "NHW"
        elif (array := _decode_image(data)) is not None:
            data, layout = array, layout or "HWC"[: array.ndim]
        if not hasattr(data, "shape"):
            data = convert_to_array(data, "Image")
        layout = resolve_layout(tuple(data.shape), layout)  # before a large tensor is copied
        pixels = convert_to_pixels(convert_to_array(data, "Image"), layout, value_range)
        buffer = io.BytesIO()
        pillow.fromarray(pixels).save(buffer, "PNG", compress_level=_COMPRESSION_LEVEL)
        self.png = buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        image = cls.__new__(cls)
        image.png = data
        return image

    def to_bytes(self) -> bytes:
        return self.png

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(pillow.open(io.BytesIO(self.png)), dtype)

    def __repr__(self) -> str:
        image = pillow.open(io.BytesIO(self.png))
        return f"<Image {image.width}x{image.height} {image.mode}>"

    def _repr_png_(self) -> bytes:
        return self.png


def _stack_images(images: list[Image]) -> NDArray[np.uint8]:
    """Pads them to one size, in the mode with the most channels. Returns the layout NHWC."""
    decoded = [pillow.open(io.BytesIO(image.png)) for image in images]
    mode = max((item.mode for item in decoded), key=len)  # of L, RGB and RGBA
    width, height = max(item.width for item in decoded), max(item.height for item in decoded)
    check_pixel_count(len(decoded) * width * height)
    return np.stack(
        [np.atleast_3d(item.convert(mode).crop((0, 0, width, height))) for item in decoded]
    )


def is_figure(value: object) -> bool:
    """It does not import matplotlib."""
    module = sys.modules.get("matplotlib.figure")
    return module is not None and isinstance(value, module.Figure)


def _decode_image(data: Any) -> NDArray[Any] | None:
    """Returns the layout HW or HWC, or None if `data` is not a figure, a path or an image."""
    if is_figure(figure := getattr(data, "figure", data)):  # also that of axes
        check_pixel_count(figure.bbox.width * figure.bbox.height)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi="figure", bbox_inches="tight")  # as a notebook's
        data = pillow.open(buffer)
    if isinstance(data, str | os.PathLike | bytes):
        source = io.BytesIO(data) if isinstance(data, bytes) else os.path.expanduser(data)
        with pillow.open(source) as image:
            check_pixel_count(image.width * image.height)
            return _decode_image(ImageOps.exif_transpose(image))
    if isinstance(data, pillow.Image):
        check_pixel_count(data.width * data.height)
        if data.has_transparency_data:
            data = data.convert("RGBA")
        elif data.mode[0] not in "1IF" and data.mode != "L":  # the others are grayscale
            data = data.convert("RGB")
        return np.asarray(data)
    return np.asarray(data) if isinstance(data, Image) else None
