import av
import ml_dtypes
import numpy as np
import pytest
from support.arrays import pattern

import framelane as fl
from framelane.picture import History, NotAPicture, render

pytestmark = pytest.mark.filterwarnings("error")

RGB = pattern(1, (30, 44, 3))
ALPHA = np.zeros((30, 44, 1), np.uint8)
CHW = RGB.transpose(2, 0, 1)
RAMP = np.linspace(500, 4000, 44) * np.ones((30, 1))


@pytest.mark.parametrize(
    ("array", "pix_fmt", "reading"),
    [
        (RGB, None, "RGB"),
        (RGB[..., ::-1], "bgr24", "BGR"),
        (np.dstack([RGB, ALPHA]), "rgba", "RGBA"),
        (np.dstack([RGB[..., ::-1], ALPHA]), "bgra", "BGRA"),
        (np.dstack([ALPHA, RGB]), "argb", "ARGB"),
        (RGB.astype(np.uint16) * 257, "rgb48le", "RGB"),
        (RGB.astype(np.int64), None, "RGB"),
        (RGB.astype(np.float32), None, "RGB"),
        (RGB / 255, None, "RGB"),
        (CHW, None, "RGB, channels first"),
        ((CHW / 255).astype(np.float16)[None], None, "RGB, channels first"),
        ((CHW / 255 - 0.45) / 0.22, None, "RGB, channels first"),
        (CHW / 127.5 - 1, None, "RGB, channels first"),
        (np.stack([CHW, CHW // 2]), None, "RGB, channels first, first of 2"),
        (np.stack([RGB, RGB // 2, RGB]), None, "RGB, first of 3"),
        (RGB, "nv12", "RGB"),
        (RGB, "argb", "RGB"),
        (RGB, ["bgr24"], "RGB"),
    ],
)
def test_every_form_of_a_colour_picture_gives_the_same_pixels(array, pix_fmt, reading):
    rendering = render(array, {"pix_fmt": pix_fmt})
    assert rendering.reading == reading
    np.testing.assert_array_equal(rendering.pixels, RGB, strict=True)
    assert rendering.pixels.flags.c_contiguous
    assert not np.shares_memory(rendering.pixels, array)


@pytest.mark.parametrize("shape", [(30, 44), (30, 44, 1), (1, 30, 44), (1, 1, 30, 44)])
def test_grey_stays_grey(shape):
    grey = RGB[..., 0]
    expected = np.dstack([grey] * 3)
    np.testing.assert_array_equal(render(grey.reshape(shape), "any meta").pixels, expected)
    np.testing.assert_array_equal(render(grey.reshape(shape) > 99).pixels, (expected > 99) * 255)
    for white in (1023, 65535):
        deep = np.round(grey.reshape(shape) / 255 * white).astype(np.uint16)
        np.testing.assert_array_equal(render(deep, {"pix_fmt": "gray16le"}).pixels, expected)


@pytest.mark.parametrize("pix_fmt", ["nv12", "yuv420p", "yuvj420p"])
@pytest.mark.parametrize("step", [1, 3])
def test_yuv_gives_the_colours_that_it_was_made_from(pix_fmt, step):
    y, x = np.mgrid[:66, :90]
    smooth = np.dstack([40 + 2 * x, 220 - 2 * y, 60 + x + y]).astype(np.uint8)
    packed = av.VideoFrame.from_ndarray(smooth, "rgb24").to_ndarray(format=pix_fmt)
    pixels = render(packed, {"pix_fmt": pix_fmt}, (90 // step, 66)).pixels
    np.testing.assert_allclose(pixels.astype(int), smooth[::step, ::step], atol=6)


@pytest.mark.parametrize(
    "depth", [RAMP.astype(np.uint16), RAMP / 1000, RAMP * 1e30, -RAMP[:, ::-1]]
)
def test_depth_runs_from_bright_to_dark_with_black_holes(depth):
    depth = depth.copy()
    holes = [0, 0, 0] if depth.dtype == np.uint16 else [0, np.nan, np.inf]
    depth[0, :3] = holes
    depth[1, 0] = depth.max(initial=0, where=np.isfinite(depth)) * 10  # An outlier.
    brightness = render(depth).pixels.sum(-1, int)
    assert brightness[0, :3].tolist() == [0, 0, 0]
    assert (np.diff(brightness[5]) < 0).all()
    assert brightness[5].min() > 0


@pytest.mark.parametrize("value", [0, 7, -7, np.nan, -np.inf, 1e300, 1e-44])
@pytest.mark.parametrize("shape", [(9, 9), (9, 9, 3)])
def test_a_constant_gives_one_colour(value, shape):
    assert len(np.unique(render(np.full(shape, value)).pixels.reshape(-1, 3), axis=0)) == 1


def test_a_max_size_takes_every_nth_pixel():
    np.testing.assert_array_equal(render(RGB, None, (15, 100)).pixels, RGB[::3, ::3])
    np.testing.assert_array_equal(render(RGB, None, (44, 30)).pixels, RGB)
    assert render(RAMP, None, (1, 1)).pixels.shape == (1, 1, 3)


@pytest.mark.parametrize(
    "array",
    [
        np.float32(1),
        np.zeros(1000, np.uint8),
        np.zeros((1, 1000)),
        np.zeros((100, 6)),
        np.zeros((1, 100, 4)),
        np.zeros((540, 960, 2), np.uint8),
        np.zeros((0, 44, 3), np.uint8),
        np.zeros((30, 44), np.complex64),
    ],
)
def test_other_arrays_are_refused_by_shape_and_type(array):
    with pytest.raises(NotAPicture) as refusal:
        render(array)
    assert f"{array.dtype} of shape {array.shape} is not a picture" in str(refusal.value)


def test_a_view_is_read_on_any_device(device):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:
        writer.write(CHW.astype(ml_dtypes.bfloat16))
        view = reader.read(10).array
        assert isinstance(view, fl.View)
        np.testing.assert_array_equal(render(view).pixels, RGB)


@pytest.mark.parametrize(("pix_fmt", "unit"), [("gray16le", 1), ("grayf32le", 0.001), (None, 1)])
def test_depth_is_bright_and_does_not_flash_as_its_range_jumps(pix_fmt, unit):
    history, shades = History(), []
    for index in range(200):
        depth = RAMP * unit
        depth[:3] = (9000 if index % 20 > 9 else 4000) * unit  # A door opens and shuts.
        depth = depth.astype(np.uint16 if unit == 1 else np.float32)
        shades.append(render(depth, {"pix_fmt": pix_fmt}, None, history).pixels[10:].mean())
    assert min(shades) > 50
    assert np.abs(np.diff(shades)).max() < 10
    assert np.ptp(shades[100:]) < 2


def test_one_picture_of_depth_is_spread_over_the_greys():
    depth = (RAMP + 2000).astype(np.uint16)
    depth[0], depth[1] = 0, 65535
    grey = render(depth, {"pix_fmt": "gray16le"}).pixels[..., 0]
    assert (grey[0, 0], grey[1, 0], grey[5, -1]) == (0, 255, 255)
    assert 20 < grey[5, 0] < 40


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
@pytest.mark.parametrize("pix_fmt", [None, "gray"])
@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2, 3], [0, 15, 7, 1, 12, 20, 3, 80]])
def test_each_class_of_a_mask_has_its_own_colour(dtype, pix_fmt, classes):
    mask = np.tile(np.repeat(classes, 9), (20, 1)).astype(dtype)
    mask[0] = -1 if dtype[0] == "i" else 255
    pixels, reading, _ = render(mask, {"pix_fmt": pix_fmt})
    colours = np.vstack([pixels[5, ::9], pixels[0, 0]]).astype(int)
    distances = np.abs(colours[:, None] - colours).sum(-1)
    assert (reading, colours[0].tolist()) == ("classes", [0, 0, 0])
    assert distances[np.triu_indices(len(colours), 1)].min() > 40


@pytest.mark.parametrize(
    "dark",
    [
        RGB[..., 0] // 16,
        RGB[..., 0] > 245,
        np.linspace(0, 20, 400) * np.ones((30, 1)),
        np.linspace(0, 20, 400)[:, None] * np.ones(30),
        np.hypot(*np.mgrid[-99:99, -99:99]) / 5,
        np.full((30, 44), 3),
        np.repeat([20, 40], 20) * np.ones((30, 1)),
    ],
)
def test_a_dark_grey_picture_is_no_mask(dark):
    np.testing.assert_array_equal(
        render(dark.astype(np.uint8)).pixels[..., 0], dark.astype(np.uint8)
    )


def test_a_film_that_fades_out_does_not_become_a_mask():
    history, scene = History(), np.hypot(*np.mgrid[-99:99, -99:99])
    for gain in np.linspace(1, 0, 100):
        assert render((scene * gain).astype(np.uint8), None, None, history).reading == "grey"
