"""Reads the arrays that users pass to `Image` and `Histogram`."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def convert_to_array(data: Any, class_name: str) -> NDArray[Any]:
    """Returns booleans, integers, or floats of at least 32 bits. Masked values become NaN.

    The result may share memory with `data`.
    """
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
        if hasattr(data, "full_tensor"):  # gathering it here would be a hidden collective
            raise TypeError(
                f"{class_name} got a DTensor. Pass to_local(), or on all ranks full_tensor()."
            )
        data = data.detach().cpu().to_dense()
        is_narrow_float = data.is_floating_point() and data.element_size() < 4
        data = (data.float() if is_narrow_float else data).numpy(force=True)
    elif isinstance(data, list | tuple) and data and not np.isscalar(data[0]):
        data = [convert_to_array(item, class_name) for item in data]
        if len(shapes := {item.shape for item in data}) > 1:
            raise ValueError(f"{class_name} needs items of one shape, got {sorted(shapes)[:4]}")
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{class_name} needs an array or tensor of real numbers, got "
            f"{type(data).__name__} with dtype {array.dtype}"
        )
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        return data.astype(np.float64).filled(np.nan)
    return array.astype(np.float32) if array.dtype == np.float16 else array
