from fractions import Fraction

import av
import numpy as np
import pytest
from support.clips import make_clip

from framelane.picture import COLOR_SPACES, render
from framelane.sources.conversion import convert
from framelane.sources.pixel_formats import Form

WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
COLOURS = (220, 30, 30), (30, 200, 30), (30, 30, 220), (20, 20, 20), (235, 235, 235)


def yuv420p(rgb, space, color_range):
    """Worked out here, so that FFmpeg is not its own judge."""
    (kr, kb), (r, g, b) = WEIGHTS[space], np.divide(rgb, 255)
    y = kr * r + (1 - kr - kb) * g + kb * b
    black, luma, chroma = (0, 255, 255) if color_range == "full" else (16, 219, 224)
    u, v = (b - y) / (2 - 2 * kb) * chroma + 128, (r - y) / (2 - 2 * kr) * chroma + 128
    return (
        np.repeat(np.round([black + y * luma, u, v]), [1024, 256, 256]).astype("u1").reshape(48, 32)
    )


def assert_colour(pixels, rgb):
    assert np.abs(pixels.astype(int) - rgb).max() <= 4


@pytest.mark.parametrize("color_range", ["limited", "full"])
@pytest.mark.parametrize("space", COLOR_SPACES)
def test_colours_survive_by_way_of_any_format(space, color_range):
    tags = {"color_space": space, "color_range": color_range}
    for rgb in COLOURS:
        planes = yuv420p(rgb, space, color_range)
        assert_colour(render(planes, {"pix_fmt": "yuv420p", **tags}).pixels, rgb)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        frame.colorspace, frame.color_range = COLOR_SPACES[space], 1 + (color_range == "full")
        for pix_fmt in None, "bgra", "rgba64le", "rgbf32le", "rgbaf32le", "nv12", "yuv420p":
            assert_colour(render(*convert(frame, Form(pix_fmt))).pixels, rgb)
        meta = {"pix_fmt": "nv12", "color_space": space, "color_range": "limited"}
        assert convert(frame, Form("nv12")).meta == meta


@pytest.mark.parametrize("code", [0, 2, 4, 7], ids=["rgb", "untagged", "fcc", "smpte240m"])
def test_any_other_source_becomes_bt601(code):
    frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), COLOURS[0], "u1"), "rgb24")
    if code:
        frame = frame.reformat(format="yuv420p", dst_colorspace=5 if code == 2 else code)
    frame.colorspace = code
    pixels, meta = convert(frame, Form("nv12"))
    assert meta["color_space"] == "bt601"
    assert_colour(render(pixels, {"pix_fmt": "nv12"}).pixels, COLOURS[0])


@pytest.mark.parametrize(
    ("pix_fmt", "white"), [("gray", 255), ("gray16le", 65535), ("grayf32le", 1)]
)
def test_grey_has_the_full_range(pix_fmt, white):
    for level in 0, 1:
        frame = av.VideoFrame.from_ndarray(
            yuv420p([255 * level] * 3, "bt601", "limited"), "yuv420p"
        )
        assert convert(frame, Form(pix_fmt)).pixels[5, 5] / white == pytest.approx(level, abs=0.01)


@pytest.mark.parametrize(
    ("rotation", "size", "aspect", "told"),
    [
        (0, None, Fraction(8, 6), [4, 3]),
        (90, None, Fraction(4, 3), [3, 4]),
        (0, (32, 18), Fraction(4, 3), None),
        (0, None, Fraction(1), None),
        (0, None, Fraction(0), None),
    ],
)
def test_the_pixel_aspect_is_that_of_the_result(tmp_path, rotation, size, aspect, told):
    with av.open(make_clip(tmp_path / "a.mp4", rotation=rotation)) as file:
        meta = convert(next(file.decode(video=0)), Form(None, size), aspect).meta
    assert meta.get("pixel_aspect") == told


@pytest.mark.parametrize(
    ("aspect", "max_size", "shape"),
    [
        ([4, 3], None, (108, 192)),
        ([3, 4], None, (144, 144)),
        ([4, 3], (150, 150), (54, 96)),
        *((bad, None, (108, 144)) for bad in ([0, 0], [-4, -3], [10**9, 1], "43", [4, 3, 1], None)),
    ],
)
def test_a_picture_is_shown_with_square_pixels(aspect, max_size, shape):
    pixels = render(np.zeros((108, 144, 3), "u1"), {"pixel_aspect": aspect}, max_size).pixels
    assert pixels.shape[:2] == shape


def test_grey_has_the_same_weights_whatever_the_matrix():
    red = av.VideoFrame.from_ndarray(np.full((32, 32, 3), (255, 0, 0), np.uint8))
    frame = red.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
    frame.colorspace = 1
    assert convert(frame, Form("gray")).pixels[5, 5] == pytest.approx(0.299 * 255, abs=1)
