"""Decoding image files to their stored values, each format with a library that keeps them."""

import contextlib
import logging
import math
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane.picture import MAX_PIXELS
from framelane.sources.decoding import VideoError, truncated, unreadable

_ORIENTATION_TAG = 274
_PILLOW_SIGNATURES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|BM|RIFF....WEBP|P[14]\s", re.S)
# AVIF, HEIC and JPEG XL, which FFmpeg takes for video.
_UNSUPPORTED_SIGNATURES = re.compile(rb"....(ftyp(avif|hei[cxms]|mif1)|JXL )|\xff\x0a", re.S)
# Pillow has more, of which some start other programs.
_PILLOW_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP", "PPM")
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*+)++(\d{1,10})" * 3 + rb"\s")
_PFM_HEADER = re.compile(rb"P([Ff])\s+(\d{1,10})\s+(\d{1,10})\s+(\S+)\s")
# The libraries raise the same types for damage as for what they lack.
_LACKING = re.compile(r"unsupported|not supported|cannot handle|requires the|too large for", re.I)
_CMYK_NOTICE = "CMYK becomes RGB, with no colour profile."

Say = Callable[[str], None]


class Page(NamedTuple):
    pixels: NDArray[Any]
    """(height, width, channels). One channel is grey, three are RGB, and four are RGBA."""
    orientation: object = 1
    """As in EXIF."""
    white: int | None = None
    """The largest value, where it is less than that of the type."""


class _TooLarge(Exception):
    pass


def read_pages(path: Path, say: Say) -> Iterator[Page]:
    """The content tells the format, whatever the suffix.

    Raises:
        VideoError: the file is unreadable, too large, unsupported or damaged.
    """
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait.
            raise VideoError(f'"{path}" is not a regular file')
        file = path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from None
    with file:
        if not (head := file.peek(32)):
            raise VideoError(f'"{path}" is empty')
        try:
            yield from _decoder_for(head)(file, say)
        except ModuleNotFoundError as error:
            raise VideoError(f'images need {error.name}: pip install "framelane[media]"') from None
        except _TooLarge:
            limit = f"an image has at most {MAX_PIXELS:,} pixels, or 4 times as many values"
            raise VideoError(f'"{path}" is too large: {limit}') from None
        except MemoryError:
            raise VideoError(f'"{path}" does not fit in memory') from None
        except Exception as error:  # Decoders fail on bad bytes in every way.
            cause = " ".join(str(error).split()) or type(error).__name__
            if isinstance(error, NotImplementedError | ImportError) or _LACKING.search(cause):
                raise VideoError(f'"{path}" is unsupported: {cause}') from None
            raise truncated(path, cause) from None


def begins_as_a_still(path: Path) -> bool:
    """Also of a kind that is unsupported. JPEG and GIF do not count, since videos begin so too."""
    with contextlib.suppress(OSError, NotImplementedError), path.open("rb") as file:
        head = file.read(32)
        if not head.startswith((b"\xff\xd8", b"GIF8")):
            return bool(_UNSUPPORTED_SIGNATURES.match(head) or _decoder_for(head))
    return False


def is_animation(path: Path) -> bool:
    """Whether it is a GIF of several frames. What is wrong with a file is told on reading it."""
    try:
        from PIL import Image

        with Image.open(path, formats=["GIF"]) as image:
            return bool(getattr(image, "is_animated", False))
    except Exception:
        return False


def _decoder_for(head: bytes) -> Callable[[BinaryIO, Say], Iterator[Page]]:
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _tiff_pages
    if head.startswith(b"v/1\x01"):
        return _exr_pages
    if re.match(rb"P[2356][\s#]", head):
        return _netpbm_pages
    if re.match(rb"P[Ff]\s", head):
        return _pfm_pages
    if _PILLOW_SIGNATURES.match(head):
        return _pillow_pages
    raise NotImplementedError("its content is in none of the image formats that can be read")


def _check_size(width: int, height: int, channels: int = 1) -> None:
    if width * height * max(channels, 4) > 4 * MAX_PIXELS:
        raise _TooLarge
    if width < 1 or height < 1:
        raise ValueError(f"its size is {width}x{height}")


def _grey_alpha_to_rgba(pixels: NDArray[Any]) -> NDArray[Any]:
    return pixels[..., [0, 0, 0, 1]] if pixels.shape[2] == 2 else pixels


def _pillow_pages(file: BinaryIO, say: Say) -> Iterator[Page]:
    from PIL import Image, ImageSequence, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # It warns above this, and refuses twice as many.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors store a lot there.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    head = file.read(32)
    file.seek(0)
    png_bits = head[24] if head.startswith(b"\x89PNG") and head[24:] else 8
    try:
        if head.startswith(b"\xff\xd8"):
            # Image.open would hide why it fails, and take a phone's previews for pages.
            image: Image.Image = JpegImagePlugin.JpegImageFile(file)
        else:
            image = Image.open(file, formats=_PILLOW_FORMATS)
        for frame in ImageSequence.Iterator(image):
            _check_size(*frame.size)
            if (pixels := _whole_jpeg(file, frame)) is not None:
                yield Page(pixels, _orientation_of(frame, say))
                continue
            frame.load()
            orientation = _orientation_of(frame, say)
            is_plain_grey = frame.mode in ("L", "I;16") and not frame.has_transparency_data
            if png_bits != 8 and frame.mode not in ("1", "P") and not is_plain_grey:
                yield Page(_whole_png(file, frame), orientation)
                continue
            if frame.mode == "CMYK":
                say(_CMYK_NOTICE)
            mode = {"1": "L", "L": "L", "I;16": "I;16"}.get(frame.mode, "RGB")
            mode = "RGBA" if frame.has_transparency_data else mode
            pixels = np.asarray(frame if frame.mode == mode else frame.convert(mode))
            yield Page(np.atleast_3d(pixels), orientation)
        if image.format == "GIF":  # Pillow takes a cut between two frames for the end.
            file.seek(0)
            if not file.read().rstrip(b"\0").endswith(b"\0;"):
                say("A GIF does not end with its end mark, so it may be cut short.")
    except Image.DecompressionBombError:
        raise _TooLarge from None
    except UnidentifiedImageError:
        raise ValueError("its header cannot be read") from None


def _orientation_of(image: Any, say: Say) -> object:
    try:
        return image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # The pixels are whole.
        say("An image's EXIF data cannot be read, so it is not turned.")
        return None


def _whole_jpeg(file: BinaryIO, image: Any) -> NDArray[Any] | None:
    """Pillow's values in half its time. None if it may be cut, which only Pillow would tell."""
    if (image.format, image.mode) != ("JPEG", "RGB"):
        return None
    import imagecodecs

    file.seek(0)
    data = file.read()
    return imagecodecs.jpeg8_decode(data) if data.endswith(b"\xff\xd9") else None


def _whole_png(file: BinaryIO, image: Any) -> NDArray[Any]:
    """Pillow cuts 16-bit colour to 8 bits, and loses the transparency of grey that is not 8."""
    import imagecodecs

    if image.is_animated:
        raise NotImplementedError("it is an animation whose colour or alpha is not of 8 bits")
    logging.getLogger("imagecodecs").disabled = True  # It warns of harmless colour profiles.
    file.seek(0)
    return _grey_alpha_to_rgba(np.atleast_3d(imagecodecs.png_decode(file.read())))


def _netpbm_pages(file: BinaryIO, say: Say) -> Iterator[Page]:
    """PGM and PPM, which Pillow would rescale unless their largest value is 255."""
    data, start = file.read(), 0
    while header := _NETPBM_HEADER.match(data, start):
        kind, width, height, white = map(int, header.groups())
        shape = height, width, 3 if kind in (3, 6) else 1
        _check_size(width, height)
        if not 0 < white < 1 << 16:
            raise ValueError(f"its largest value is {white}")
        dtype, count = np.dtype("u1" if white < 256 else ">u2"), math.prod(shape)
        if kind in (2, 3):  # As text, which holds one image.
            words = re.sub(rb"#[^\r\n]*", b"", data[header.end() :]).split()
            values, start = np.array([int(word) for word in words[:count]], dtype), len(data)
        else:
            start = header.end() + count * dtype.itemsize
            values = np.frombuffer(data[header.end() : start] if start <= len(data) else b"", dtype)
        if values.size < count:
            raise ValueError("it ends before its last pixel")
        yield Page(values.reshape(shape), white=white)
    if start == 0 or data[start:].strip(b"\0").strip():
        raise ValueError("a header cannot be read")


def _pfm_pages(file: BinaryIO, say: Say) -> Iterator[Page]:
    """Pillow lacks those in colour. Rows go upwards, and the scale's sign is the byte order."""
    data = file.read()
    if (header := _PFM_HEADER.match(data)) is None:
        raise ValueError("its header cannot be read")
    shape = int(header[3]), int(header[2]), 3 if header[1] == b"F" else 1
    _check_size(shape[1], shape[0])
    if len(data) < header.end() + 4 * math.prod(shape):
        raise ValueError("it ends before its last pixel")
    dtype = "<f4" if float(header[4]) < 0 else ">f4"
    yield Page(np.frombuffer(data, dtype, math.prod(shape), header.end()).reshape(shape)[::-1])


def _tiff_pages(file: BinaryIO, say: Say) -> Iterator[Page]:
    import tifffile

    logging.getLogger("tifffile").disabled = True  # What matters of it is checked here.
    with tifffile.TiffFile(file) as tiff:
        pages: Any = tiff.pages
        if len(pages) == 1 and tiff.series[0].is_truncated:
            raise NotImplementedError("it is a stack with one header for all of its pages")
        has_full_page = any(not page.aspage().is_reduced for page in pages)
        if pages and not has_full_page and pages[0].subifds:
            raise NotImplementedError("it is a camera's raw file, whose pages are only previews")
        for page in (each.aspage() for each in pages):
            if not (page.is_mask or (page.is_reduced and has_full_page)):
                _check_size(
                    page.imagewidth, page.imagelength * page.imagedepth, page.samplesperpixel
                )
                ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
                if max(ends) > tiff.filehandle.size:
                    raise ValueError("it ends before its last pixel")
                is_plain_ycbcr = page.photometric == 6 and page.compression not in (6, 7)
                if is_plain_ycbcr and page.bitspersample == 8:
                    yield _ycbcr_page(file, page.index)
                else:
                    yield from _tiff_slices(page, say)
        # tifffile takes a link to a missing page for the end.
        file.seek(pages.next_page_offset if pages else 0)
        if file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
            raise ValueError("a page is missing")


def _ycbcr_page(file: BinaryIO, index: int) -> Page:
    """FFmpeg writes video so. tifffile cannot convert it, and Pillow also turns it upright."""
    from PIL import TiffImagePlugin

    file.seek(0)
    image = TiffImagePlugin.TiffImageFile(file)
    image.seek(index)
    return Page(np.asarray(image.convert("RGB")))


def _tiff_slices(page: Any, say: Say) -> Iterator[Page]:
    """A page of a volume has several."""
    import tifffile

    model = getattr(page.photometric, "name", page.photometric)
    if model == "YCBCR" and page.compression in (6, 7) and page.planarconfig == 1:
        model = "RGB"  # The JPEG decoder converts it.
    is_cmyk = model == "SEPARATED" and page.samplesperpixel - len(page.extrasamples) == 4
    if not is_cmyk and model not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "CFA"):
        raise NotImplementedError(f"its colour model is {model}")
    if page.dtype is None or page.dtype.kind == "c" or not isinstance(page.bitspersample, int):
        raise NotImplementedError("its values are complex, or of an unusual size")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise NotImplementedError(f"its compression is {name}")
    is_unsigned = page.dtype.kind in "bu"
    white = (1 << page.bitspersample) - 1 if is_unsigned else None
    has_alpha = any(page.extrasamples)
    # The axes are planes, slices, rows, columns and interleaved channels.
    for planes in page.asarray().reshape(page.shaped).swapaxes(0, 1):
        pixels = np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], -1)
        pixels, top = pixels.astype(np.uint8) if pixels.dtype == bool else pixels, white
        if model == "PALETTE":
            pixels, top = _looked_up(pixels, page.colormap), None
        elif is_cmyk:
            say(_CMYK_NOTICE)
            paper = (white or 1) - pixels[..., :4].astype(np.float32)
            rgb = paper[..., :3] * paper[..., 3:] / (white or 1) + (0.5 if white else 0)
            pixels = np.dstack([rgb.astype(pixels.dtype), pixels[..., 4:5]])
        elif white:
            if model == "MINISWHITE":
                pixels[..., 0] = white - pixels[..., 0]
            if white in (1, 3, 15):  # As PNG's decoders do it.
                pixels, top = pixels * (255 // white), None
        pixels = _grey_alpha_to_rgba(pixels) if has_alpha else pixels
        yield Page(pixels, page.tags.valueof(_ORIENTATION_TAG), top)


def _looked_up(pixels: NDArray[Any], colormap: NDArray[Any]) -> NDArray[Any]:
    """TIFF's palettes have 16 bits, and programs widen 8 to them in three ways."""
    if pixels.shape[2] > 1:
        raise NotImplementedError("it has both a palette and alpha")
    if colormap.max() < 256:
        colormap = colormap.astype(np.uint8)
    elif not (colormap % 257).any() or not (colormap % 256).any():
        colormap = (colormap >> 8).astype(np.uint8)
    return colormap.T.take(pixels[..., 0], 0)


def _exr_pages(file: BinaryIO, say: Say) -> Iterator[Page]:
    import OpenEXR

    parts = OpenEXR.File(file, header_only=True).parts
    for part in parts:
        (left, top), (right, bottom) = (map(int, corner) for corner in part.header["dataWindow"])
        channels = part.header["channels"]
        _check_size(right - left + 1, bottom - top + 1, len(channels) * len(parts))
        if part.type() in (OpenEXR.deepscanline, OpenEXR.deeptile):
            raise NotImplementedError("it has deep pixels")
        if any(channel.xSampling * channel.ySampling != 1 for channel in channels):
            raise NotImplementedError("it has subsampled channels")
    file.seek(0)
    decoded = OpenEXR.File(file, separate_channels=True).parts
    if len(decoded) < max(len(parts), 1):  # It leaves out a part that it cannot read.
        raise ValueError("its pixels cannot be decoded")
    for part in decoded:
        names = _exr_channels(list(part.channels))
        if others := [name for name in part.channels if name not in names]:
            say(f"Passing over the EXR channels {others!r}.")
        pixels = np.dstack([part.channels[name].pixels for name in names])
        yield Page(_in_display_window(pixels, part.header))


def _in_display_window(pixels: NDArray[Any], header: Any) -> NDArray[Any]:
    """A renderer leaves out what is empty. Pixels beyond the window are kept too."""
    (first, last), (begin, end) = (
        np.array(header[key], np.int64) for key in ("dataWindow", "displayWindow")
    )
    (left, top), (right, bottom) = np.maximum([first - begin, end - last], 0).tolist()
    _check_size(left + pixels.shape[1] + right, top + len(pixels) + bottom, pixels.shape[2])
    return np.pad(pixels, [(top, bottom), (left, right), (0, 0)])


def _exr_channels(names: list[str]) -> list[str]:
    """Those that make the picture: of the unnamed layer, or of the only one."""
    layers = {name[: name.rfind(".") + 1] for name in names}
    layer = layers.pop() if len(layers) == 1 else ""
    for letters in ("RGBA", "RGB", "YYYA", "Y", "Z"):
        wanted = [layer + letter for letter in letters]
        if set(wanted) <= set(names):
            return wanted
    if len(names) > 1:
        raise NotImplementedError(f"its channels {names!r} are not RGB, Y or Z")
    return names
