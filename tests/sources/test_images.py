import os
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import OpenEXR
import pytest
import tifffile
from PIL import Image, ImageOps
from support import commands
from support.arrays import assert_same, pattern
from support.clips import assert_alike, picture

from framelane.sources.decoding import VideoError
from framelane.sources.images import is_image, list_images, read_images
from framelane.sources.pixel_formats import RGB, Form
from framelane.sources.video import read_video

ORIENTATION_TAG = 274
OWN = Form(None)
DEPTH = np.tile(np.float32([0.25, 1, 2.5, 80, -3, np.inf]), (10, 2))


def read_all(path, form=OWN, say=pytest.fail):
    return list(read_images(path, form, say))


def read_image(path, form=OWN, say=lambda _: None):
    (page,) = read_all(path, form, say)
    return page.pixels


def noise(shape, dtype="uint8", seed=0):
    values = np.random.default_rng(seed).integers(0, 1 << 32, shape)
    return values.astype(dtype) if np.dtype(dtype).kind != "f" else (values / 1e7).astype(dtype)


def as_rgb(grey):
    return np.dstack([grey] * 3)


def write_exr(path, channels, **header):
    channels = {name: np.ascontiguousarray(values) for name, values in channels.items()}
    OpenEXR.File({"type": OpenEXR.scanlineimage, **header}, channels).write(str(path))
    return path


def png_bytes(width, height, depth, kind, rows=b"", others=()):
    header = struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0)
    chunks = b"IHDR" + header, *others, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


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


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "gif", "tif", "ppm"])
def test_a_truncated_image_is_named(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(pattern(0)).save(path)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(VideoError, match=f'a.{suffix}" is truncated'):
        read_image(path, RGB)


@pytest.mark.parametrize(
    "stems",
    [
        ["1700000000.05", "1700000000.1166", "1700000000.15", "1700000000.2", "1700000001.0"],
        ["t_0", "t_0.125", "t_0.25", "t_0.5", "t_2", "t_10.5"],
        ["9.050", "9.100", "10.000"],
        ["take1.2", "take1.9", "take1.10", "take1.11", "take2.1"],
        ["2026.9.30", "2026.10.2", "2026.10.11"],
    ],
)
def test_names_with_points_are_in_the_order_of_time(tmp_path, stems):
    for stem in stems:
        (tmp_path / f"{stem}.png").touch()
    assert [path.stem for path in list_images(tmp_path)[0]] == stems


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("channels", "dtype", "pix_fmt"),
    [(1, "u2", "gray16le"), (3, "u2", "rgb48le"), (4, "u2", "rgba64le"), (4, "u1", "rgba")],
)
def test_an_image_keeps_its_depth_and_alpha(tmp_path, suffix, channels, dtype, pix_fmt):
    values, path = noise((9, 11, channels), dtype), tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), values[..., [2, 1, 0, 3][:channels]] if channels > 1 else values)
    ((pixels, meta),) = read_all(path)
    assert_same(pixels, values.squeeze())
    assert meta == {"pix_fmt": pix_fmt}


def test_grey_with_alpha_is_rgba(tmp_path):
    values = noise((9, 11, 2), "u2")
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    (tmp_path / "a.png").write_bytes(png_bytes(11, 9, 16, 4, rows))
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", extrasamples=[2])
    for name in "a.png", "a.tif":
        assert_same(read_image(tmp_path / name), values[..., [0, 0, 0, 1]])


@pytest.mark.parametrize(
    ("name", "mode", "options", "expected"),
    [
        ("a.png", "LA", {}, "RGBA"),
        ("a.png", "P", {"transparency": bytes(range(200))}, "RGBA"),
        ("a.gif", "P", {"transparency": 3, "optimize": False}, "RGBA"),
        ("a.webp", "RGBA", {"lossless": True, "exact": True}, "RGBA"),
        ("a.png", "L", {}, "RGB"),
        ("a.png", "1", {}, "RGB"),
        ("a.pbm", "1", {}, "RGB"),
        ("a.bmp", "P", {}, "RGB"),
        ("a.tif", "P", {}, "RGB"),
        ("a.tif", "1", {"compression": "group4"}, "RGB"),
        ("a.tif", "CMYK", {}, "RGB"),
        ("a.tif", "RGB", {"compression": "jpeg"}, "RGB"),
    ],
)
def test_an_8_bit_image_is_rgb_or_rgba(tmp_path, name, mode, options, expected):
    image = Image.fromarray(noise((16, 24, 4)))
    (image if "A" in mode else image.convert("RGB")).convert(mode).save(tmp_path / name, **options)
    with Image.open(tmp_path / name) as saved:
        assert_same(read_image(tmp_path / name), np.asarray(saved.convert(expected)))


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (16, 16)},
        {"compression": "lzw", "predictor": True},
        {"compression": "zstd", "tile": (16, 32), "bigtiff": True},
        {"byteorder": ">"},
        {"planarconfig": "separate"},
    ],
)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_any_layout_of_tiff_is_exact(tmp_path, options, dtype):
    values = noise((37, 51, 3), dtype)
    stored = np.moveaxis(values, 2, 0) if "planarconfig" in options else values
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **options)
    assert_same(read_image(tmp_path / "a.tif"), values)


def test_a_tiff_in_which_0_is_white_is_shown_so(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", noise((9, 11)), photometric="miniswhite")
    assert_same(read_image(tmp_path / "a.tif"), as_rgb(255 - noise((9, 11))))


@pytest.mark.parametrize(("shape", "dtype"), [((9, 11), "i2"), ((9, 11), "f8"), ((9, 11, 5), "u2")])
def test_values_that_no_pixel_format_holds_come_without_one(tmp_path, shape, dtype):
    values = noise(shape, dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="minisblack", planarconfig="contig")
    ((pixels, meta),) = read_all(tmp_path / "a.tif")
    assert_same(pixels, values)
    assert meta == {}


def test_float_depth_keeps_its_values(tmp_path):
    Image.fromarray(DEPTH).save(tmp_path / "a.tif")
    Image.fromarray(DEPTH).save(tmp_path / "a.pfm")
    for names in "Y", "Z", ["depth.V"]:
        write_exr(tmp_path / f"{names[0]}.exr", dict.fromkeys(names, DEPTH))
    write_exr(tmp_path / "half.exr", {"Y": DEPTH.astype("f2")})
    for path in list_images(tmp_path)[0]:
        assert_same(read_image(path), DEPTH)
    path = write_exr(tmp_path / "rgb.exr", dict.fromkeys("RGB", DEPTH))
    assert_same(read_image(path, Form("grayf32le")), DEPTH)
    path = write_exr(tmp_path / "far.exr", {"Z": np.full((8, 8), 80, "f4")})
    assert_same(read_image(path, Form(None, (4, 2))), np.full((2, 4), 80, "f4"))


def test_an_exr_gives_its_colour_and_names_the_channels_left(tmp_path):
    values, said = noise((9, 11, 5), "f4"), []
    path = write_exr(tmp_path / "a.exr", dict(zip("RGBAZ", np.moveaxis(values, 2, 0), strict=True)))
    ((pixels, meta),) = read_all(path, say=said.append)
    assert_same(pixels, values[..., :4])
    assert (meta, said) == ({"pix_fmt": "rgbaf32le"}, ["Passing over the EXR channels ['Z']."])


def test_a_pgm_is_not_rescaled_unless_its_type_changes(tmp_path):
    values = np.uint16([[0, 1, 500, 1023]])
    (tmp_path / "a.pgm").write_bytes(b"P5\n# 10 bits\n4 1\n1023\n" + values.astype(">u2").tobytes())
    (tmp_path / "b.pgm").write_bytes(b"P2\r\n4 1\r\n1023\r\n0 1 # dark\r\n500 1023\r\n")
    for path in list_images(tmp_path)[0]:
        assert_same(read_image(path), values)
        assert_same(read_image(path, Form("gray16le")), values)
        assert read_image(path, Form("gray")).tolist() == [[0, 0, 125, 255]]


@pytest.mark.parametrize(
    ("stored", "pix_fmt", "expected", "is_clipped"),
    [
        (np.uint8([0, 255]), "grayf32le", [0, 1], False),
        (np.uint8([1, 255]), "gray16le", [257, 65535], False),
        (np.uint8([1, 255]), "bgra", [[1, 1, 1, 255], [255] * 4], False),
        (np.uint16([257, 9]), "rgba64le", [[257, 257, 257, 65535], [9, 9, 9, 65535]], False),
        (np.int32([7, 4000]), "gray16le", [7, 4000], False),
        (np.int32([-7, 70000]), "gray16le", [0, 65535], True),
        (np.float32([np.nan, 80]), "gray", [0, 255], True),
    ],
)
def test_an_asked_format_keeps_white(tmp_path, stored, pix_fmt, expected, is_clipped):
    said = []
    tifffile.imwrite(tmp_path / "a.tif", stored[None])
    assert read_image(tmp_path / "a.tif", Form(pix_fmt), said.append)[0].tolist() == expected
    assert ["clipped" in line for line in said] == [True] * is_clipped


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "gif"])
def test_every_page_is_read(tmp_path, suffix):
    pages = [as_rgb(noise((9, 11), seed=seed)) for seed in range(3)]
    first, *rest = map(Image.fromarray, pages)
    path = tmp_path / f"a.{suffix}"
    first.save(path, save_all=True, append_images=rest, lossless=True)
    assert_same(np.stack([pixels[..., :3] for pixels, _ in read_all(path)]), np.stack(pages))
    assert is_image(path) == (suffix != "gif")


def test_previews_are_no_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(picture(0)[::4, ::4], subfiletype=1)
        tiff.write(picture(0))
    photo = Image.fromarray(picture(0))
    photo.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[photo.reduce(4)])
    for name in "a.tif", "a.jpg":
        assert_alike([read_image(tmp_path / name)], [picture(0)])


@pytest.mark.parametrize("suffix", ["tif", "png", "webp"])
def test_other_formats_are_turned_too(tmp_path, suffix):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    Image.fromarray(picture(0)).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert_same(read_image(tmp_path / f"a.{suffix}"), np.rot90(picture(0), -1))


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "exr"])
def test_a_file_cut_anywhere_is_whole_or_called_damaged(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    first, *rest = (Image.fromarray(noise((8, 8, 3), seed=seed)) for seed in range(3))
    if suffix == "exr":
        write_exr(path, {"Y": noise((40, 8), "f4")})
    else:
        first.save(path, save_all=True, append_images=rest)
    whole = [page.pixels.tobytes() for page in read_all(path)]
    for size in range(path.stat().st_size - 1, 16, -7):
        os.truncate(path, size)
        try:
            outcome = [page.pixels.tobytes() for page in read_all(path)]
        except VideoError as error:
            outcome = str(error)
        assert outcome == whole or "is truncated or damaged" in outcome, size


def test_what_is_valid_but_cannot_be_read_is_not_called_damaged(tmp_path):
    Image.fromarray(picture(0)).convert("LAB").save(tmp_path / "lab.tif")
    tifffile.imwrite(tmp_path / "complex.tif", np.zeros((8, 8), "c8"))
    write_exr(tmp_path / "flow.exr", dict.fromkeys("UV", DEPTH))
    (tmp_path / "heic.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    Image.fromarray(picture(0)).save(path := tmp_path / "12 bits.jpg")
    path.write_bytes(path.read_bytes().replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"))
    for path in list_images(tmp_path)[0]:
        with pytest.raises(VideoError, match="is unsupported: "):
            read_all(path)


def test_a_huge_declared_size_is_refused_before_decoding(tmp_path):
    side = 60_000
    (tmp_path / "a.png").write_bytes(png_bytes(side, side, 8, 2))
    (tmp_path / "a.pgm").write_bytes(b"P5 %d %d 255\n" % (side, side))
    tifffile.imwrite(tmp_path / "a.tif", noise((8, 8)), metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in "ImageWidth", "ImageLength":
            tiff.pages[0].tags[tag].overwrite(side)
    Image.new("L", (8, 8)).save(tmp_path / "a.jpg")
    write_exr(tmp_path / "a.exr", {"Y": noise((8, 8), "f4")})
    for name, old, new in [
        ("a.jpg", struct.pack(">BHH", 8, 8, 8), struct.pack(">BHH", 8, side, side)),
        ("a.exr", struct.pack("<4i", 0, 0, 7, 7), struct.pack("<4i", 0, 0, side, side)),
    ]:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(old, new, 1))
    for path in list_images(tmp_path)[0]:
        with pytest.raises(VideoError, match="too large: an image has at most 268,435,456 pixels"):
            read_all(path)


@pytest.mark.parametrize(
    ("bits", "row", "chunk", "expected"),
    [
        (4, b"\x3f", b"tRNS\0\x03", [[51, 51, 51, 0], [255] * 4]),
        (16, b"\3\0\0\7", b"tRNS\3\0", [[768, 768, 768, 0], [7, 7, 7, 65535]]),
        (8, b"\1\2", b"zTXtnotes\0\0" + zlib.compress(bytes(1 << 21)), [[1] * 3, [2] * 3]),
        (8, b"\1\2", b"eXIfnot EXIF data", [[1] * 3, [2] * 3]),
    ],
    ids=["4-bit key", "16-bit key", "long text", "bad EXIF"],
)
def test_the_other_chunks_of_a_grey_png(tmp_path, bits, row, chunk, expected):
    (tmp_path / "a.png").write_bytes(png_bytes(2, 1, bits, 0, b"\0" + row, [chunk]))
    assert read_image(tmp_path / "a.png")[0].tolist() == expected


def test_a_gif_without_its_end_gets_a_notice(tmp_path):
    Image.fromarray(picture(0)).save(path := tmp_path / "a.gif")
    os.truncate(path, path.stat().st_size - 1)
    read_all(path, say=(said := []).append)
    assert ["may be cut short" in line for line in said] == [True]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True}])
def test_a_jpeg_has_pillows_values_whatever_follows_its_end(tmp_path, options):
    Image.fromarray(noise((37, 51, 3))).save(path := tmp_path / "a.jpg", **options)
    with Image.open(path) as image:
        expected = np.asarray(image)
    assert_same(read_image(path), expected)
    path.write_bytes(path.read_bytes() + b"a motion photo's video")
    assert_same(read_image(path), expected)


def test_a_pfm_may_have_colour_and_either_byte_order(tmp_path):
    values, path = noise((5, 7, 3), "float32"), tmp_path / "a.pfm"
    cv2.imwrite(str(path), values[..., ::-1])
    assert_same(read_image(path), values)
    path.write_bytes(b"PF\n7 5\n1.0\n" + values[::-1].astype(">f4").tobytes())
    assert_same(read_image(path), values)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(VideoError, match="truncated"):
        read_image(path)


def test_an_image_is_known_by_its_content_whatever_its_suffix(tmp_path):
    depth = noise((64, 96), "uint16")
    tifffile.imwrite(tmp_path / "a.svs", depth, tile=(32, 32))
    Image.fromarray(depth).save(tmp_path / "b", "PNG")
    for path in (tmp_path / "a.svs", tmp_path / "b"):
        assert is_image(path)
        assert_same(read_image(path), depth)


@pytest.mark.parametrize("suffix", ["tga", "jp2", "avif", "jxl", "dng"])
def test_other_stills_are_refused_and_not_left_to_ffmpeg(tmp_path, capsys, suffix):
    path, pixels = tmp_path / f"a.{suffix}", noise((48, 64, 4))
    if suffix == "dng":
        with tifffile.TiffWriter(path) as tiff:
            tiff.write(pixels[::8, ::8, :3], subfiletype=1, subifds=1)
            tiff.write(pixels[..., 0], photometric="cfa")
    elif suffix == "tga":
        Image.fromarray(pixels).save(path)
    else:
        imagecodecs.imwrite(path, pixels)
    assert "is unsupported" in commands.refusal(capsys, "pub", "cam", path)


def test_joined_images_are_a_video(tmp_path):
    with (tmp_path / "film.bin").open("wb") as file:
        for index in range(3):
            Image.fromarray(picture(index)).save(file, "PNG")
    assert not is_image(tmp_path / "film.bin")
    assert_alike(
        (each.pixels for each in read_video(tmp_path / "film.bin")), map(picture, range(3))
    )


def test_every_page_of_a_tiff_in_ycbcr_becomes_rgb(tmp_path):
    colours = [np.full((8, 12, 3), rgb, np.uint8) for rgb in ((200, 30, 90), (10, 99, 250))]
    first, second = (Image.fromarray(each).convert("YCbCr") for each in colours)
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second], compression="packbits")
    assert_alike((page.pixels for page in read_all(tmp_path / "a.tif")), colours)


def test_a_cropped_exr_keeps_its_place_in_the_display_window(tmp_path):
    depth, corners = noise((2, 3), "float32"), np.array([[[4, 1], [6, 2]], [[0, 0], [9, 5]]], "i4")
    windows = dict(zip(["dataWindow", "displayWindow"], map(tuple, corners), strict=True))
    path = write_exr(tmp_path / "a.exr", {"Z": depth}, **windows)
    assert_same(read_image(path), np.pad(depth, [(1, 3), (4, 3)]))
