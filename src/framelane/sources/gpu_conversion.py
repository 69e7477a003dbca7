"""Converting a frame that NVDEC left on the GPU, straight into a draft."""

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from framelane.lane.frame import Draft
from framelane.lane.writer import Writer
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.kernel import Kernel
from framelane.memory.cuda.streams import DEFAULT
from framelane.sources.conversion import Plan
from framelane.sources.pixel_formats import PIXEL_FORMATS, shape_of

if TYPE_CHECKING:
    from av import VideoFrame

# The shares of red and blue in brightness.
_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
_RGB, _BGR, _GREY, _NV12, _I420 = range(5)
_ARRANGEMENTS = {
    **dict.fromkeys(["rgb24", "rgba", "rgb48le", "rgba64le"], _RGB),
    **dict.fromkeys(["bgr24", "bgra"], _BGR),
    **dict.fromkeys(["gray", "gray16le", "grayf32le"], _GREY),
    "nv12": _NV12,
    "yuv420p": _I420,
}


class _Plane(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("width", "height", "pitch", "step", "is_wide")),
    ]


class _Target(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("width", "height", "arrangement", "channels", "size")),
        *((name, ctypes.c_int) for name in ("transpose", "mirror_x", "mirror_y", "is_full")),
        *((name, ctypes.c_float) for name in ("red", "blue")),
    ]


_CONVERT = Kernel(
    "convert",
    """
    struct Plane { const unsigned char* data; int width, height, pitch, step, is_wide; };
    struct Target {
      unsigned char* data;
      int width, height, arrangement, channels, size, transpose, mirror_x, mirror_y, is_full;
      float red, blue;
    };
    enum { RGB, BGR, GREY, NV12, I420 };

    // On the scale of 8 bits. NVDEC puts deeper samples into the high bits of 16.
    __device__ float at(const Plane& plane, int x, int y) {
      const unsigned char* sample = plane.data + (long long)y * plane.pitch + x * plane.step;
      return plane.is_wide ? *(const unsigned short*)sample / 256.f : *sample;
    }

    // The plane, stretched to width x height, at (x, y). As with FFmpeg's bilinear filter, the
    // triangle widens when it shrinks a picture, so that no pixel is left out.
    __device__ float stretched(const Plane& plane, int x, int y, int width, int height) {
      if (width == plane.width && height == plane.height) return at(plane, x, y);
      const float across = (float)plane.width / width, down = (float)plane.height / height;
      const float mid_x = (x + .5f) * across - .5f, mid_y = (y + .5f) * down - .5f;
      const float reach_x = fmaxf(across, 1), reach_y = fmaxf(down, 1);
      float sum = 0, weights = 0;
      for (int row = ceilf(mid_y - reach_y); row < mid_y + reach_y; ++row) {
        for (int column = ceilf(mid_x - reach_x); column < mid_x + reach_x; ++column) {
          const float weight = (reach_x - fabsf(column - mid_x)) * (reach_y - fabsf(row - mid_y));
          sum += weight * at(plane, min(max(column, 0), plane.width - 1),
                             min(max(row, 0), plane.height - 1));
          weights += weight;
        }
      }
      return sum / weights;
    }

    __device__ void store(const Target& to, long long index, float value) {
      value = __saturatef(value);
      if (to.size == 1) to.data[index] = value * 255 + .5f;
      if (to.size == 2) ((unsigned short*)to.data)[index] = value * 65535 + .5f;
      if (to.size == 4) ((float*)to.data)[index] = value;
    }

    extern "C" __global__ void convert(Plane luma, Plane cb, Plane cr, Target to) {
      const int count = to.width * to.height;
      const int width = to.transpose ? to.height : to.width, height = count / width;
      for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const int column = i % to.width, row = i / to.width;
        const int across = to.mirror_x ? to.width - 1 - column : column;
        const int down = to.mirror_y ? to.height - 1 - row : row;
        const int x = to.transpose ? down : across, y = to.transpose ? across : down;
        const float coded = stretched(luma, x, y, width, height);
        const float light = to.is_full ? coded / 255 : (coded - 16) / 219;
        const float span = to.is_full ? 255 : 224;
        if (to.arrangement >= NV12) {
          store(to, i, (light * 219 + 16) / 255);
          if (column % 2 || row % 2) continue;
          const int place = row / 2 * (to.width / 2) + column / 2;
          for (int k = 0; k < 2; ++k) {
            const float colour = stretched(k ? cr : cb, x / 2, y / 2, width / 2, height / 2);
            const int index = to.arrangement == NV12 ? 2 * place + k : place + k * (count / 4);
            store(to, count + index, ((colour - 128) / span * 224 + 128) / 255);
          }
        } else {
          float colour[2];
          // At the same size FFmpeg repeats colour samples, and blends none.
          const bool repeats = width == luma.width && height == luma.height;
          const int near_x = cb.width < width ? x / 2 : x, near_y = cb.height < height ? y / 2 : y;
          for (int k = 0; k < 2; ++k) {
            const Plane& plane = k ? cr : cb;
            colour[k] = repeats ? at(plane, near_x, near_y) : stretched(plane, x, y, width, height);
          }
          const float blue = light + (2 - 2 * to.blue) * (colour[0] - 128) / span;
          const float red = light + (2 - 2 * to.red) * (colour[1] - 128) / span;
          const float green = (light - to.red * red - to.blue * blue) / (1 - to.red - to.blue);
          if (to.arrangement == GREY) {  // By BT.601's weights whatever the source's, as in FFmpeg.
            store(to, i, .299f * red + .587f * green + .114f * blue);
            continue;
          }
          const long long first = (long long)i * to.channels;
          store(to, first, to.arrangement == BGR ? blue : red);
          store(to, first + 1, green);
          store(to, first + 2, to.arrangement == BGR ? red : blue);
          if (to.channels == 4) store(to, first + 3, 1);
        }
      }
    }
    """,
)


def is_on_gpu(frame: "VideoFrame") -> bool:
    return frame.format.name == "cuda"


def can_convert(plan: Plan) -> bool:
    return plan.source_space in _WEIGHTS and plan.pix_fmt in _ARRANGEMENTS


def convert_into_draft(frame: "VideoFrame", plan: Plan, writer: Writer, gpu: Gpu) -> Draft:
    """It does not wait. FFmpeg uses the default stream too, which orders the frame's reuse."""
    shape, dtype = shape_of(plan.pix_fmt, *plan.size), np.dtype(PIXEL_FORMATS[plan.pix_fmt].dtype)
    draft = writer.loan(shape, dtype, stream=DEFAULT, protect=False)
    target = _Target(
        draft.array.data_ptr(),
        *plan.size,
        _ARRANGEMENTS[plan.pix_fmt],
        shape[2] if shape[2:] else 1,
        dtype.itemsize,
        *plan.turn,
        plan.source_range == "full",
        *_WEIGHTS[plan.source_space or ""],
    )
    _CONVERT.launch(gpu, DEFAULT, plan.size[0] * plan.size[1], [*_planes_of(frame), target])
    return draft


def _planes_of(frame: Any) -> list[_Plane]:
    """Brightness and the two colours, which share a plane unless there are three."""
    luma, *colours = frame.planes
    size = 1 if frame.sw_format.components[0].bits <= 8 else 2
    if len(colours) == 1:
        places = [(luma, 0, size), (colours[0], 0, 2 * size), (colours[0], size, 2 * size)]
    else:
        places = [(plane, 0, size) for plane in (luma, *colours)]
    return [
        _Plane(one.buffer_ptr + offset, one.width, one.height, one.line_size, step, size > 1)
        for one, offset, step in places
    ]
