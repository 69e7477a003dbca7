"""An animated Julia set, rendered in place by NumPy on the host and by a CUDA kernel on a GPU."""

import cmath
import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane.memory.cuda import streams
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.kernel import Kernel
from framelane.memory.view import View

_PERIOD_S = 24
_SHORTER_SIDE = 2.2  # In the complex plane.
_LONGEST_SIDE = 8.0  # So that a thin strip starts no point far enough out to overflow.
_MAX_STEPS = 64
# Escape is tested once a round. Four squarings from within the bound still fit in a float32.
_STEPS_PER_ROUND = 4
_ESCAPE_NORM = 16.0
_PHASES = (0.38, 0.46, 0.62)  # Of red, green and blue along the palette.
_SHADES = 1024
_BAND_PIXELS = 1 << 15  # NumPy works on bands that stay in the cache.

_KERNEL_SOURCE = f"""
extern "C" __global__ void julia(unsigned char* pixels, long long height, long long width,
                                 int channels, float pitch, float c_real, float c_imag) {{
  const float phases[3] = {{{", ".join(f"{phase}f" for phase in _PHASES)}}};
  const long long stride = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < height * width;
       i += stride) {{
    const long long row = i / width, column = i - row * width;
    float x = (column - 0.5f * (width - 1)) * pitch, y = (row - 0.5f * (height - 1)) * pitch;
    float depth = 1.0f;
    for (int steps = {_STEPS_PER_ROUND}; steps <= {_MAX_STEPS}; steps += {_STEPS_PER_ROUND}) {{
      #pragma unroll
      for (int step = 0; step < {_STEPS_PER_ROUND}; ++step) {{
        const float next_x = x * x - y * y + c_real;
        y = 2.0f * x * y + c_imag;
        x = next_x;
      }}
      const float norm = x * x + y * y;
      if (norm > {_ESCAPE_NORM}f) {{
        depth = __saturatef((steps + 1 - __log2f(__log2f(norm))) / {_MAX_STEPS});
        break;
      }}
    }}
    const float glow = 255.0f * __saturatef(16.0f * depth * (1.0f - depth));
    unsigned char* pixel = pixels + i * channels;
    #pragma unroll
    for (int channel = 0; channel < 3; ++channel) {{
      const float wave = __cosf({math.tau}f * (phases[channel] + depth));
      pixel[channel] = (unsigned char)(glow * __saturatef(0.5f + 0.5f * wave));
    }}
    if (channels == 4) pixel[3] = 255;
  }}
}}
"""
_KERNEL = Kernel("julia", _KERNEL_SOURCE)


def render_julia(array: NDArray[np.uint8] | View, seconds: float, *, stream: Any = None) -> None:
    """Fill `array` with the picture at `seconds` into the animation.

    `array` is uint8 of shape (height, width, 3) for RGB or (height, width, 4) for RGBA, such as
    `draft.array`. On a GPU the kernel is only queued, on `stream` or else the default stream, and
    the draft is published behind it. The first call there also compiles the kernel.
    """
    if len(array.shape) != 3 or array.shape[2] not in (3, 4) or array.dtype != np.uint8:
        raise ValueError(
            "a Julia set needs a uint8 array of shape (height, width, 3 or 4), "
            f"not {array.dtype} of shape {array.shape}"
        )
    height, width, _ = array.shape
    if height == 0 or width == 0:
        return
    pitch = min(_SHORTER_SIDE / min(height, width), _LONGEST_SIDE / max(height, width))
    c = _constant_at(seconds)
    if isinstance(array, View) and (gpu := array._lease.gpu) is not None:
        _render_on_gpu(array, gpu, pitch, c, stream)
    else:
        _render_on_host(np.asarray(array), pitch, c)


def _constant_at(seconds: float) -> complex:
    """A path just outside the Mandelbrot set's cardioid, where the sets have the most detail."""
    turn = cmath.rect(1.06, math.tau * (0.4 + seconds / _PERIOD_S))
    return turn / 2 - turn * turn / 4


def _render_on_gpu(view: View, gpu: Gpu, pitch: float, c: complex, stream: Any) -> None:
    if not view._writable:  # The kernel would fault, and take the process's CUDA context with it.
        raise ValueError("this array is read-only. Render into an open draft.")
    queue, _ = streams.borrow(view._lease, gpu, stream)
    height, width, channels = view.shape
    arguments = [
        ctypes.c_void_p(view._address),
        ctypes.c_longlong(height),
        ctypes.c_longlong(width),
        ctypes.c_int(channels),
        ctypes.c_float(pitch),
        ctypes.c_float(c.real),
        ctypes.c_float(c.imag),
    ]
    _KERNEL.launch(gpu, queue.handle, height * width, arguments)


def _render_on_host(pixels: NDArray[np.uint8], pitch: float, c: complex) -> None:
    height, width, channels = pixels.shape
    xs = ((np.arange(width) - (width - 1) / 2) * pitch).astype(np.complex64)
    ys = ((np.arange(height) - (height - 1) / 2) * pitch * 1j).astype(np.complex64)
    palette = _palette(channels)
    # The set is the same when turned by half a circle, so each band is used twice.
    half, band_rows = (height + 1) // 2, max(_BAND_PIXELS // width, 1)
    for top in range(0, half, band_rows):
        bottom = min(top + band_rows, half)
        depths = _escape_depths((ys[top:bottom, None] + xs).ravel(), c).reshape(-1, width)
        shades = (depths * (_SHADES - 1) + 0.5).astype(np.intp)
        palette.take(shades, 0, pixels[top:bottom], "clip")
        palette.take(shades[::-1, ::-1], 0, pixels[height - bottom : height - top], "clip")


def _escape_depths(z: NDArray[np.complex64], c: complex) -> NDArray[np.float32]:
    """How long each point stays near the origin, on a smooth scale where 1 is for ever."""
    depths = np.ones(z.size, np.float32)
    places = np.arange(z.size)
    for steps in range(_STEPS_PER_ROUND, _MAX_STEPS + 1, _STEPS_PER_ROUND):
        for _ in range(_STEPS_PER_ROUND):
            z *= z
            z += np.complex64(c)
        norms = np.square(z.real) + np.square(z.imag)
        escaped = norms > _ESCAPE_NORM
        depths[places[escaped]] = (steps + 1 - np.log2(np.log2(norms[escaped]))) / _MAX_STEPS
        z, places = z[~escaped], places[~escaped]
        if z.size == 0:
            break
    return depths


def _palette(channels: int) -> NDArray[np.uint8]:
    depths = np.linspace(0, 1, _SHADES)[:, None]
    glow = 255 * np.minimum(16 * depths * (1 - depths), 1)
    palette = np.full((_SHADES, channels), 255, np.uint8)
    palette[:, :3] = glow * (0.5 + 0.5 * np.cos(math.tau * (depths + _PHASES)))
    return palette
