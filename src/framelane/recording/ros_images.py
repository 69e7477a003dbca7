"""ROS's image encodings: the one that an array has, and the array that an image message holds."""

import io
import re
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane.memory.layout import ArraySpec
from framelane.picture import MAX_PIXELS, is_picture

# The type, the channels and the pix_fmt. Of those that fit an array, the first is its default.
_NAMED = {
    "mono8": ("uint8", 1, "gray"),
    "rgb8": ("uint8", 3, "rgb24"),
    "rgba8": ("uint8", 4, "rgba"),
    "rgb16": ("uint16", 3, "rgb48le"),
    "rgba16": ("uint16", 4, "rgba64le"),
    "16UC1": ("uint16", 1, None),
    "mono16": ("uint16", 1, "gray16le"),
    "bgr8": ("uint8", 3, "bgr24"),
    "bgra8": ("uint8", 4, "bgra"),
    "bgr16": ("uint16", 3, "bgr48le"),
    "bgra16": ("uint16", 4, "bgra64le"),
    "yuv422_yuy2": ("uint8", 2, "yuyv422"),
    "yuv422": ("uint8", 2, "uyvy422"),
    "yuyv": ("uint8", 2, "yuyv422"),
    "uyvy": ("uint8", 2, "uyvy422"),
}
_SEMI_PLANAR = ("nv12", "nv21")
_BAYER = re.compile(r"bayer_[rgb]{4}(8|16)")
_WITHOUT_ENCODING = ("yuv420p", "yuvj420p", "argb", "abgr")
_OPENCV_TYPES = {
    "8U": "uint8",
    "8S": "int8",
    "16U": "uint16",
    "16S": "int16",
    "32S": "int32",
    "32F": "float32",
    "64F": "float64",
}
_DEPTH_HEADER = struct.Struct("<iff")  # Of compressedDepth: a codec, and two terms of 1 / depth.


class Unsupported(Exception):
    """A message is well formed, but cannot become a frame. The text says what it holds."""


class ImageFormat(NamedTuple):
    encoding: str
    height: int
    width: int


def image_format_of(spec: ArraySpec, pix_fmt: str) -> ImageFormat | None:
    """None unless the array, as it lies in memory, is a picture that ROS has an encoding for."""
    if len(spec.shape) not in (2, 3) or not spec.nbytes:
        return None
    height, width, channels = (*spec.shape, 1)[:3]
    if spec.dtype == "uint8" and pix_fmt in _WITHOUT_ENCODING:
        return None
    if (spec.dtype, channels, height % 3, width % 2) == ("uint8", 1, 0, 0) and (
        pix_fmt in _SEMI_PLANAR
    ):
        return ImageFormat(pix_fmt, height * 2 // 3, width)
    bayer = _BAYER.fullmatch(pix_fmt.removesuffix("le"))
    if bayer and (spec.dtype, channels) == (f"uint{bayer[1]}", 1):
        return ImageFormat(bayer[0], height, width)
    fitting = [name for name, kind in _NAMED.items() if kind[:2] == (spec.dtype, channels)]
    if declared := [name for name in fitting if _NAMED[name][2] == pix_fmt]:
        return ImageFormat(declared[0], height, width)
    if channels not in (1, 3, 4) or not is_picture(spec):
        return None
    fitting += [f"{code}C{channels}" for code, name in _OPENCV_TYPES.items() if name == spec.dtype]
    return ImageFormat(fitting[0], height, width) if fitting else None


def from_image(image: Any) -> tuple[NDArray[Any], str | None]:
    """A dense array in native byte order, and its pix_fmt. Raises ValueError or Unsupported."""
    encoding, rows, width, step = image.encoding, image.height, image.width, image.step
    if encoding in _NAMED:
        name, channels, pix_fmt = _NAMED[encoding]
    elif encoding in _SEMI_PLANAR:
        name, channels, pix_fmt, rows = "uint8", 1, encoding, rows * 3 // 2
    elif match := _BAYER.fullmatch(encoding):
        name, channels, pix_fmt = (
            f"uint{match[1]}",
            1,
            encoding + ("le" if "16" in match[1] else ""),
        )
    elif match := re.fullmatch(rf"({'|'.join(_OPENCV_TYPES)})C([1-9][0-9]{{0,2}})?", encoding):
        name, channels, pix_fmt = _OPENCV_TYPES[match[1]], int(match[2] or 1), None
    else:
        raise Unsupported(f'images in the encoding "{encoding[:40]}"')
    dtype = np.dtype(name).newbyteorder(">" if image.is_bigendian else "<")
    row_bytes = width * channels * dtype.itemsize
    if step < row_bytes or len(image.data) < rows * step:
        raise ValueError("an image's bytes do not match its size")
    padded = image.data[: rows * step].reshape(rows, step)
    pixels = np.ascontiguousarray(padded[:, :row_bytes]).view(dtype).astype(name, copy=False)
    return pixels.reshape((rows, width) if channels == 1 else (rows, width, channels)), pix_fmt


def from_compressed_image(image: Any) -> tuple[NDArray[Any], str | None]:
    """Like `from_image`. Whatever order the camera had, a JPEG or PNG file holds RGB."""
    data, is_depth = image.data.tobytes(), "compressedDepth" in image.format
    file = data[_DEPTH_HEADER.size :] if is_depth and not data.startswith(b"\x89PNG") else data
    if not file.startswith((b"\x89PNG", b"\xff\xd8")):
        raise Unsupported(f'images in the format "{image.format[:60]}"')
    pixels = _decompress(file)
    if image.format.startswith("32FC1") and is_depth:
        _, scale, shift = _DEPTH_HEADER.unpack_from(data)
        with np.errstate(all="ignore"):
            depth = np.float32(scale) / (pixels.astype(np.float32) - np.float32(shift))
        return np.where(pixels == 0, np.float32("nan"), depth), None
    if is_depth or image.format.startswith("16UC1"):
        return pixels, None
    kind = pixels.dtype.name, (*pixels.shape, 1)[2]
    return pixels, next((f for *k, f in _NAMED.values() if f and tuple(k) == kind), None)


def _decompress(file: bytes) -> NDArray[Any]:
    import imagecodecs
    from PIL import JpegImagePlugin, PngImagePlugin

    is_png = file.startswith(b"\x89PNG")
    try:
        opener = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
        with opener(io.BytesIO(file)) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            if is_png:  # Pillow would cut colour to 8 bits.
                return np.asarray(imagecodecs.png_decode(file))
            return np.asarray(picture if picture.mode == "L" else picture.convert("RGB"))
    except Exception as error:  # Decoders fail on bad bytes in every way.
        raise ValueError(f"an image cannot be decoded: {error}") from None
