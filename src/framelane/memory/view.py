"""Views of leased memory: NumPy arrays where NumPy can, and DLPack everywhere."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane.memory import transfer
from framelane.memory.cuda import streams
from framelane.memory.device import device_name
from framelane.memory.layout import ArraySpec, Layout
from framelane.memory.region import DLPACK_HOST


def array_at(lease: _native.Lease, layout: Layout, index: int, *, writable: bool) -> Any:
    """A NumPy array if the memory is on the host and NumPy has the type, and else a View."""
    spec = layout.specs[index]
    if lease.region.gpu is not None or spec.element.numpy is None:
        return View(lease, layout, index, writable)
    address = lease.address + layout.offsets[index]
    return _native.numpy_view(lease, address, spec.element.numpy, spec.shape, (), writable)


def dtype_of(spec: ArraySpec) -> np.dtype[Any] | str:
    return spec.dtype if spec.element.numpy is None else spec.element.numpy


def export_dlpack(
    lease: _native.Lease,
    layout: Layout,
    index: int,
    writable: bool,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    spec = layout.specs[index]
    if spec.element.dlpack_code is None:
        raise BufferError(f"DLPack has no {spec.dtype}. Use the NumPy array.")
    device = lease.region.dlpack_device
    moved = dl_device is not None and tuple(dl_device) != device
    if moved and (copy is False or dl_device != DLPACK_HOST):
        raise BufferError(
            f"this array is on {device_name(lease.region.gpu)}. Move it with frame.to(device)."
        )
    if copied := bool(moved or copy):
        lease = transfer.relocate(lease, layout, None if moved else lease.region.gpu, writable)
        device, writable = lease.region.dlpack_device, True
    gpu = lease.region.gpu
    # The consumer's stream has nothing to wait for: readers see finished frames only.
    if gpu is not None and stream != -1:
        streams.use_consumer_stream(lease, gpu, stream)
    # JAX asks only for legacy capsules, so it gets one although that cannot say "read-only".
    versioned = max_version is not None and max_version[0] >= 1
    return _native.export_dlpack(lease, layout, index, *device, writable, versioned, copied)


class View(_native.ViewBase):
    """An array that NumPy cannot stand for: one on a GPU, or one of bfloat16 or float8.

    Pass it to `torch.from_dlpack`, `cupy.from_dlpack` or `jax.dlpack.from_dlpack`.
    """

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any] | str:
        """A NumPy dtype, or the name of a type that NumPy lacks."""
        return dtype_of(self._spec)

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @property
    def device(self) -> str:
        return device_name(self._lease.region.gpu)

    def copy(self) -> NDArray[Any]:
        """A private, writable NumPy array."""
        return transfer.to_numpy(self._lease, self._layout, self._index, self._writable)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        place = self._lease, self._layout, self._index
        return export_dlpack(*place, self._writable, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._lease.region.dlpack_device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        gpu, dtype = self._lease.region.gpu, self._spec.element.numpy
        if gpu is None or dtype is None:
            raise AttributeError("only GPU arrays of NumPy's types have __cuda_array_interface__")
        streams.use_current_streams(self._lease, gpu)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": dtype.str,
            # torch refuses a read-only array here. The mapping enforces it instead.
            "data": (self.data_ptr() if self.nbytes else 0, False),
            "strides": None,
            "stream": None,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self._lease.region.gpu is not None:
            raise TypeError(f"this array is on {self.device}. Use .copy() to bring it to the host.")
        own_dtype = self._spec.element.require_numpy()
        array = _native.numpy_view(self._lease, self.data_ptr(), own_dtype, self.shape, (), False)
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __repr__(self) -> str:
        return f"<View {self.shape} {self.dtype} on {self.device}>"

    @property
    def _spec(self) -> ArraySpec:
        return self._layout.specs[self._index]


View._serve_frames()  # Their `array` makes its views in native code.
