"""Views of leased memory: NumPy arrays where NumPy can, and DLPack everywhere."""

from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane.memory import transfer
from framelane.memory.cuda import streams
from framelane.memory.device import device_name
from framelane.memory.layout import ArraySpec, Layout

_DLPACK_HOST = (1, 0)


def array_at(lease: _native.Lease, layout: Layout, index: int, *, writable: bool) -> Any:
    """A NumPy array if the memory is on the host and NumPy has the type, and else a View."""
    spec = layout.specs[index]
    if lease.gpu is not None or spec.element.numpy is None:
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
    moved = dl_device is not None and tuple(dl_device) != _native.dlpack_device(lease)
    if moved and (copy is False or dl_device != _DLPACK_HOST):
        raise BufferError(
            f"this array is on {device_name(lease.gpu)}. Move it with frame.to(device)."
        )
    if _is_published_on_gpu(lease) and copy is False:
        raise BufferError("readers have this draft's memory by now, so only a copy can be taken")
    if copied := bool(moved or copy or _is_published_on_gpu(lease)):
        lease = transfer.relocate(lease, layout, None if moved else lease.gpu)
        writable = True
    if lease.gpu is not None and stream == -1:  # The consumer does its own ordering.
        _native.add_unknown_user(lease, lease.gpu.context)
    elif lease.gpu is not None:
        _native.add_consumer(lease, streams.as_stream(stream or streams.DEFAULT).handle)
    # JAX asks only for legacy capsules, so it gets one although that cannot say "read-only".
    versioned = max_version is not None and max_version[0] >= 1
    return _native.export_dlpack(lease, layout, index, writable, versioned, copied)


def _is_published_on_gpu(lease: _native.Lease) -> bool:
    """Then a library gets a copy, since nothing could keep its writes from the readers."""
    return lease.is_sealed and lease.gpu is not None


class ReadOnlyArray(np.ndarray[Any, Any]):
    """A NumPy array that also goes through legacy DLPack, which is all that JAX asks for.

    NumPy refuses that for a read-only array. What is computed from this one is a plain ndarray.
    """

    def __dlpack__(self, **options: Any) -> Any:
        try:
            return super().__dlpack__(**options)
        except BufferError:  # Writes stay private, so the missing flag does no harm.
            place = self.ctypes.data, self.dtype, self.shape, self.strides
            return _native.numpy_view(self, *place, True).__dlpack__(**options)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: Any = None) -> Any:
        is_scalar = array.ndim == 0 if return_scalar is None else return_scalar
        return array[()] if is_scalar else np.asarray(array)

    def copy(self, order: Any = "C") -> Any:
        return np.asarray(self).copy(order)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


@_native.specialize
class View(_native.ViewBase):
    """An array that NumPy cannot stand for: one on a GPU, or one of bfloat16 or float8.

    Pass it to `torch.from_dlpack`, `cupy.from_dlpack` or `jax.dlpack.from_dlpack`.
    """

    __slots__ = ("_copy",)

    _copy: "View"  # What libraries get once its draft is published.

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
        return device_name(self._lease.gpu)

    def copy(self) -> NDArray[Any]:
        """A private, writable NumPy array."""
        return transfer.to_numpy(self._lease, self._layout, self._index)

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
        return _native.dlpack_device(self._lease)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        gpu, dtype = self._lease.gpu, self._spec.element.numpy
        if gpu is None or dtype is None:
            raise AttributeError("only GPU arrays of NumPy's types have __cuda_array_interface__")
        if _is_published_on_gpu(self._lease):
            if not hasattr(self, "_copy"):
                lease = transfer.relocate(self._lease, self._layout, gpu)
                self._copy = View(lease, self._layout, self._index, True)
            return self._copy.__cuda_array_interface__
        streams.add_current_consumers(self._lease, gpu)
        self._note_borrower()  # The consumer keeps this object, and the address with it.
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": dtype.str,
            # torch refuses a read-only array here. The mapping enforces it instead.
            "data": (self._address if self.nbytes else 0, False),
            "strides": None,
            "stream": None,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self._lease.gpu is not None:
            raise TypeError(f"this array is on {self.device}. Use .copy() to bring it to the host.")
        own_dtype = self._spec.element.require_numpy()
        array = _native.numpy_view(self._lease, self._address, own_dtype, self.shape, (), False)
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __repr__(self) -> str:
        return f"<View {self.shape} {self.dtype} on {self.device}>"

    @property
    def _spec(self) -> ArraySpec:
        return self._layout.specs[self._index]


View._serve_frames()  # Their `array` makes its views in native code.
