"""What frames and drafts have in common: access to their arrays."""

from collections.abc import Iterator, KeysView
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane.errors import Closed
from framelane.memory import view
from framelane.memory.cuda import streams
from framelane.memory.layout import ArraySpec, Layout


class Contents:
    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def _lease(self) -> _native.Lease | None: ...
        @property
        def _layout(self) -> Layout: ...
        @property
        def _writable(self) -> bool: ...
        def _gone(self) -> Closed: ...

    @property
    def shape(self) -> tuple[int, ...]:
        return self._only_spec().shape

    @property
    def dtype(self) -> np.dtype[Any] | str:
        """A NumPy dtype, or the name of a type that NumPy lacks."""
        return view.dtype_of(self._only_spec())

    @property
    def nbytes(self) -> int:
        """The size of all the arrays together."""
        return self._layout.nbytes

    def keys(self) -> KeysView[str]:
        """The names of the arrays. There are none when a single array was written."""
        return self._layout.indices.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, name: str) -> Any:
        """The array of that name, with no copy, of the same kind as `.array`."""
        if not isinstance(name, str):
            raise TypeError(f"only names go in these brackets. For elements use .array[{name!r}].")
        if name not in self._layout.indices:
            raise KeyError(f"there is no array {name!r}, only {list(self.keys()) or '.array'}")
        return self._array_at(self._layout.indices[name], named=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self._only_array()
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __reduce__(self) -> str:
        raise TypeError(
            f"a {type(self).__name__} is valid only in this process. Open a Reader in the other "
            "one, or pickle a copy of the array."
        )

    def _held(self) -> _native.Lease:
        if (lease := self._lease) is None:
            raise self._gone()
        return lease

    def _only_spec(self) -> ArraySpec:
        if self._layout.is_dict:
            raise TypeError(
                f"this {type(self).__name__.lower()} holds the named arrays {list(self.keys())}. "
                'Choose one with ["name"].'
            )
        return self._layout.specs[0]

    def _only_array(self) -> Any:
        self._only_spec()
        return self._array_at(0)

    def _array_at(self, index: int, *, named: bool = False) -> Any:
        array = view.array_at(self._held(), self._layout, index, writable=self._writable)
        # A single array can go through DLPack as its frame, and so stays a plain ndarray.
        is_read_only = named and type(array) is np.ndarray and not self._writable
        return array.view(view.ReadOnlyArray) if is_read_only else array

    def _export(
        self,
        stream: int | None,
        max_version: tuple[int, int] | None,
        dl_device: tuple[int, int] | None,
        copy: bool | None,
    ) -> object:
        """The cases of __dlpack__ that the native method leaves."""
        self._only_spec()
        return view.export_dlpack(
            self._held(), self._layout, 0, self._writable, stream, max_version, dl_device, copy
        )

    def _use_on(self, stream: object) -> None:
        lease = self._held()
        streams.name(lease, lease.region.gpu, streams.as_stream(stream))

    def _describe(self) -> str:
        parts = (
            f"{'' if name is None else f'{name!r}: '}{shape} {dtype}"
            for name, dtype, shape in self._layout.specs
        )
        return ", ".join(parts)
