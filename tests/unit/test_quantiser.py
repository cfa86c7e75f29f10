"""Accuracy of the 8-bit min-max quantiser."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nbdist.torch import dequantise, quantise


def quantise_and_dequantise(values):
    codes = quantise(torch.from_numpy(values))
    assert codes.shape == (values.size + 12,)
    return dequantise(codes).numpy()


@given(arrays(np.float32, st.integers(0, 99), elements=st.floats(width=32)))
def test_round_trip_error_is_at_most_half_a_level(values):
    """Includes very large, subnormal, infinite and NaN values."""
    decoded, is_finite = quantise_and_dequantise(values), np.isfinite(values)
    np.testing.assert_array_equal(decoded[~is_finite], values[~is_finite])
    if len(finite := values[is_finite].astype(float)):
        half_level = np.ptp(finite) / (255 if is_finite.all() else 252) / 2
        rounding_error = 3e-7 * abs(finite).max() + 2e-45
        assert abs(decoded[is_finite] - finite).max() <= half_level + rounding_error


@pytest.mark.parametrize("value", [0, -1e-42, 0.1, -3e38])
def test_constant_chunk_round_trips_exactly(value):
    assert (quantise_and_dequantise(np.full(77, value, "f4")) == np.float32(value)).all()


def test_all_256_levels_are_used():
    assert (quantise_and_dequantise(np.arange(256, dtype="f4") - 9) == np.arange(256) - 9).all()
