"""`Image`, `Histogram` and `Text`. The oracles are NumPy, Pillow and the inputs themselves."""

import io
import warnings
from xml.dom import minidom

import numpy as np
import PIL.Image
import pytest
from IPython.lib.pretty import pretty
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal

from nbdist import Histogram, Image, Text
from nbdist.tracking.media.values import convert_to_media

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
GRAY = PIXELS[..., 0]
RGBA = np.dstack([PIXELS, GRAY])


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (PIXELS, {}, PIXELS),
        (RGBA, {}, RGBA),
        (GRAY, {}, GRAY),
        (GRAY.tolist(), {}, GRAY),
        (GRAY[None], {}, GRAY),
        (GRAY[..., None].astype(np.int64), {}, GRAY),
        (PIXELS.transpose(2, 0, 1) / 255, {}, PIXELS),
        (PIXELS[None], {}, PIXELS),
        (PIXELS[:3], {"layout": " hwc "}, PIXELS[:3]),
        (PIXELS / 127.5 - 1, {"value_range": (-1, 1)}, PIXELS),
        (GRAY > 99, {}, (GRAY > 99) * 255),
        ([[-2.0, -1.0, 3.0]], {}, [[0, 51, 255]]),
        ([[-1e308, 1e308]], {}, [[0, 255]]),
        ([[0, 200, 1000]], {}, [[0, 51, 255]]),
        ([[0.2, 1.0001]], {}, [[51, 255]]),
        ([[7.0, 7.0]], {}, [[255, 255]]),
        ([[np.nan, np.inf, -np.inf, 0.2]], {}, [[0, 255, 0, 51]]),
        (np.ma.array([[0.2, 9.0]], mask=[[0, 1]]), {}, [[51, 0]]),
        (PIL.Image.fromarray(PIXELS[:3]), {}, PIXELS[:3]),
        (PIL.Image.fromarray(RGBA), {}, RGBA),
        (PIL.Image.fromarray(GRAY).convert("P"), {}, np.dstack([GRAY] * 3)),
        (PIL.Image.fromarray(GRAY > 99), {}, (GRAY > 99) * 255),
        (Image(PIXELS), {}, PIXELS),
        (Image(PIXELS).png, {}, PIXELS),
    ],
)
def test_image_has_expected_pixels(data, options, expected):
    image = Image(data, **options)
    assert_array_equal(np.asarray(image), np.array(expected, np.uint8), strict=True)
    assert_array_equal(PIL.Image.open(io.BytesIO(image._repr_png_())), expected)


def test_batch_becomes_grid():
    batch = np.stack([PIXELS, PIXELS // 2, PIXELS // 3])
    expected = np.zeros((12, 16, 3), np.uint8)
    expected[:5, :7], expected[:5, 9:], expected[7:, :7] = batch
    for data in batch, batch.transpose(0, 3, 1, 2), list(map(PIL.Image.fromarray, batch)):
        assert_array_equal(Image(data), expected)
    assert_array_equal(Image(batch[..., 0], layout="NHW"), expected[..., 0])
    assert_array_equal(Image(list(batch[..., 0])), expected[..., 0])  # not three channels


def test_list_of_different_images_becomes_grid():
    expected = np.zeros((12, 16, 3), np.uint8)
    expected[:5, :7], expected[:5, 9:], expected[7:9, :7] = PIXELS, RGBA[..., 3:], PIXELS[:2]
    items = [PIXELS.transpose(2, 0, 1) / 255, GRAY, PIL.Image.fromarray(PIXELS[:2])]
    assert_array_equal(Image(items), expected)
    assert_array_equal(convert_to_media(items[2]), PIXELS[:2])


def test_histogram_takes_iterable_of_different_shapes():
    expected, edges = np.histogram([*PIXELS.flat, *GRAY.flat, 7], 64)
    for values in [7, PIXELS, GRAY], iter([PIXELS, [GRAY, 7]]), {0: PIXELS, 1: GRAY, 2: 7}.values():
        assert_array_equal(Histogram(values, edges).counts, expected)


def test_image_reads_paths_and_figures(tmp_path):
    PIL.Image.fromarray(PIXELS).save("a.bmp")
    assert_array_equal(Image("a.bmp"), PIXELS)
    assert_array_equal(Image(tmp_path / "a.bmp"), PIXELS)
    axes = Figure(figsize=(2, 1)).add_subplot(facecolor="red")
    for data in axes.figure, axes:
        pixels = np.asarray(Image(data))
        assert pixels[len(pixels) // 2, pixels.shape[1] // 2].tolist() == [255, 0, 0, 255]


@pytest.mark.parametrize(
    ("create_value", "error", "message"),
    [
        (lambda: Image(np.zeros((3, 8, 4))), ValueError, "ambiguous.*layout='HWC' or layout='CHW'"),
        (lambda: Image(np.zeros((8, 9, 9))), ValueError, "layout='NHW'"),
        (lambda: Image(np.zeros(9)), ValueError, r"got shape \(9,\)"),
        (lambda: Image(np.zeros((0, 9))), ValueError, "non-empty"),
        (lambda: Image(PIXELS, layout="CHW"), ValueError, "has 5"),
        (lambda: Image(PIXELS, layout="HW"), ValueError, "layout must be one of"),
        (lambda: Image(PIXELS, value_range=(1, 1)), ValueError, "value_range"),
        (lambda: Image([[1, 2], [3]]), ValueError, "one shape"),
        (lambda: Image(GRAY * 1j), TypeError, "complex"),
        (lambda: Image(None), TypeError, "NoneType"),
        (lambda: Image("absent.png"), FileNotFoundError, "absent.png"),
        (lambda: Image(np.broadcast_to(0.0, (10**6, 10**6))), ValueError, "8192 x 8192"),
        (lambda: Image(Figure(figsize=(500, 500))), ValueError, "8192 x 8192"),
        (lambda: Histogram(["a"]), TypeError, "real numbers"),
        (lambda: Histogram([1], bins=10**10), ValueError, "100,000 bins"),
        (lambda: Text(["a"]), TypeError, "got list"),
        (lambda: Text("a" * 10_000_001), ValueError, "10,000,000 characters"),
    ],
)
def test_invalid_input_names_its_cause(create_value, error, message):
    with pytest.raises(error, match=message):
        create_value()


@pytest.mark.parametrize("options", [{}, {"bins": "auto"}, {"bins": [0, 1, 5]}, {"range": (0, 1)}])
def test_histogram_agrees_with_numpy(options):
    normal = np.random.default_rng(0).normal(size=(20, 50))
    for values in normal, normal.astype(np.float32), GRAY, [], [3.0, 3.0], 5:
        counts, edges = np.histogram(values, **{"bins": 64} | options)
        histogram = Histogram.from_bytes(Histogram(values, **options).to_bytes())
        assert_array_equal(histogram.counts, counts)
        assert_array_equal(histogram.edges, edges)


@pytest.mark.parametrize(
    ("values", "finite_count"),
    [
        ([1, np.nan, np.inf, -np.inf, 2], 2),
        ([np.nan], 0),
        ([True, False], 2),
        ([1e20, 1e20], 2),
        ([2**62, 2**62], 2),
        (np.float32([1, 1.0000001]), 2),
        (np.float32([-3e38, 3e38]), 2),
        ([-1.7e308, 1.7e308], 2),
        ([0, 5e-324], 2),
    ],
)
def test_histogram_counts_extreme_values(values, finite_count):
    with warnings.catch_warnings(action="error"):
        histogram = Histogram(values)
        svg = minidom.parseString(histogram._repr_svg_())
    assert histogram.counts.sum() == finite_count == len(values) - histogram.nonfinite_count
    assert (histogram.edges[1:] > histogram.edges[:-1]).all()
    assert "nan" not in svg.getElementsByTagName("path")[0].getAttribute("d")


def test_text_displays_lines_and_escapes_control_characters():
    assert pretty(Text("<b>é\n\x1b[31m\ud800")) == "<b>é\n\\x1b[31m\\ud800"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_are_accepted(device):
    import torch

    values = torch.tensor(PIXELS / 255, device=device).permute(2, 0, 1).requires_grad_()
    for tensor in values, values.half(), values.bfloat16():
        exact = tensor.detach().cpu().double().numpy()
        assert_array_equal(Image(tensor), np.rint(exact * 255).transpose(1, 2, 0))
        assert np.asarray(Image([tensor, tensor])).shape == (5, 16, 3)
        assert Histogram(tensor, 4, (0, 1)).counts.tolist() == [*np.histogram(exact, 4, (0, 1))[0]]
    assert Histogram([values.sum(), values.mean()]).counts.sum() == 2
