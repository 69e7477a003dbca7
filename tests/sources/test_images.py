import os

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.arrays import assert_same, pattern
from support.clips import assert_alike, picture

from framelane.sources.decoding import VideoError
from framelane.sources.images import list_images, read_image
from framelane.sources.pixel_formats import RGB, Form

ORIENTATION_TAG = 274


def test_images_are_listed_as_a_person_counts(tmp_path):
    images = ["2.png", "10.png", "img.png", "img1.png", "IMG2.JPG", "img03.jpeg", "img10.png"]
    for name in [*images, "labels.txt", "._img1.png", ".DS_Store"]:
        (tmp_path / name).touch()
    (tmp_path / "old.png").mkdir()
    listed = [[path.name for path in paths] for paths in list_images(tmp_path)]
    assert listed == [images, ["labels.txt", "old.png"]]


@pytest.mark.parametrize("suffix", ["png", "bmp", "tiff", "ppm"])
def test_a_lossless_image_of_odd_size_is_exact(tmp_path, suffix):
    Image.fromarray(pattern(0, (37, 51, 3))).save(tmp_path / f"a.{suffix}")
    assert_same(read_image(tmp_path / f"a.{suffix}", RGB), pattern(0, (37, 51, 3)))


@pytest.mark.parametrize(
    ("name", "kind", "mode", "options"),
    [
        ("a.JPG", "JPEG", "RGB", {"progressive": True}),
        ("grey.jpg", "JPEG", "L", {}),
        ("print.jpg", "JPEG", "CMYK", {}),
        ("palette.png", "PNG", "P", {}),
        ("alpha.png", "PNG", "RGBA", {}),
        ("a.webp", "WEBP", "RGB", {}),
        ("really a png.jpg", "PNG", "RGB", {}),
        ("really a jpeg.png", "JPEG", "RGB", {}),
        ("été 12:30 %03d [*].jpg", "JPEG", "RGB", {}),
    ],
)
def test_any_kind_of_image_becomes_rgb(tmp_path, name, kind, mode, options):
    image = Image.fromarray(picture(3)).convert(mode)
    image.save(tmp_path / name, kind, **options)
    assert_alike([read_image(tmp_path / name, RGB)], [np.asarray(image.convert("RGB"))])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_and_mirrored_as_its_tag_says(tmp_path, orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    Image.fromarray(picture(0)).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as photo:
        upright = np.asarray(ImageOps.exif_transpose(photo))
    assert_alike([read_image(tmp_path / "a.jpg", RGB)], [upright])


def test_a_depth_image_keeps_its_16_bits(tmp_path):
    depth = pattern(0, (37, 51), "uint16")
    Image.fromarray(depth).save(tmp_path / "depth.png")
    assert_same(read_image(tmp_path / "depth.png", Form("gray16le")), depth)


def test_a_jpeg_in_yuv_has_the_range_of_video(tmp_path):
    Image.fromarray(picture(0)).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg", Form("yuv420p"))[4, 4] == pytest.approx(235, abs=1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp"])
def test_a_truncated_image_is_named(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(pattern(0)).save(path)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(VideoError, match=f'a.{suffix}" is truncated'):
        read_image(path, RGB)
