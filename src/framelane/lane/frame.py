"""Frame, what a reader gets, and Draft, a frame that the writer is still filling."""

import contextlib
import functools
import reprlib
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane.errors import Closed, ProtocolError
from framelane.lane.meta import decode_meta
from framelane.lane.values import ArrayAt, build, split_notes, template_of
from framelane.memory import transfer, view
from framelane.memory.cuda import streams
from framelane.memory.cuda.driver import Gpu
from framelane.memory.device import resolve_device
from framelane.memory.layout import ArraySpec, Layout

_LISTED = 16  # Arrays or keys, in a message.

_brief = reprlib.Repr()
_brief.maxlist, _brief.maxstring = _LISTED, 80


class Contents:
    """What frames and drafts have in common: access to their arrays."""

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

    def keys(self) -> KeysView[Any]:
        """The keys of the dict. There are none when a single array was written."""
        return self._entries().keys()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    def __getitem__(self, key: str | int) -> Any:
        """That item of the dict. Arrays come with no copy, and of the same kind as `.array`."""
        entries = self._entries()
        if not self._layout.is_dict and not isinstance(key, str):
            raise TypeError(f"only names go in these brackets. For elements use .array[{key!r}].")
        if key not in entries:
            known = _brief.repr(list(entries)) if self._layout.is_dict else ".array"
            raise KeyError(f"there is no array {key!r}, only {known}")
        return build(entries[key], self._named_array_at)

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

    def _template(self) -> Any:
        return template_of(self._layout, None)

    def _entries(self) -> dict[Any, Any]:
        template = self._template()
        if type(template) is dict:
            return template
        if type(template) is ArrayAt:
            return {}
        raise TypeError(f"this frame holds a {type(template).__name__}, not a dict. Use .value.")

    def _only_spec(self) -> ArraySpec:
        if self._layout.is_nested:
            raise TypeError("this frame holds a nested value, not one array. Use .value.")
        if self._layout.is_dict:
            raise TypeError(
                f"this {type(self).__name__.lower()} holds the named arrays "
                f'{_brief.repr(list(self.keys()))}. Choose one with ["name"].'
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

    def _named_array_at(self, index: int) -> Any:
        return self._array_at(index, named=True)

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
        streams.name(lease, lease.gpu, streams.as_stream(stream))

    def _describe(self) -> str:
        specs = self._layout.specs
        parts = [
            f"{'' if name is None else f'{name!r}: '}{shape} {dtype}"
            for name, dtype, shape in specs[:_LISTED]
        ]
        if len(specs) > _LISTED:
            parts.append(f"and {len(specs) - _LISTED} more")
        return ", ".join(parts) or "no array"


@_native.specialize
class Frame(_native.FrameBase, Contents):
    """One published value, whose arrays lie in the writer's memory. That of a dict is a Mapping.

    The frame is held until it is released or collected and every view taken from it has died.
    A view keeps its content for as long as it lives, whatever happens to the lane. Only
    views of an ivshmem lane need `valid()`.
    """

    __slots__ = ()

    @property
    def value(self) -> Any:
        """What was written, in the same form, with views for its arrays."""
        if not self._layout.is_dict:
            return self.array
        return build(self._template(), self._named_array_at)

    def get(self, key: str | int, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> ItemsView[Any, Any]:
        return ItemsView(self._as_mapping())

    def values(self) -> ValuesView[Any]:
        return ValuesView(self._as_mapping())

    def __len__(self) -> int:
        return len(self._as_mapping().keys())

    def __bool__(self) -> bool:
        return True

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            """isinstance() asks this too, so that only the frames of dicts are Mappings."""
            with contextlib.suppress(ProtocolError):
                if self._layout is not None and type(self._template()) is dict:
                    return _DictFrame
            return type(self)

    def valid(self) -> bool:
        """Whether all that was taken from this frame so far is right. Ask after using it.

        It is False only for a view from `Reader("ivshmem:...", copy=False)`, once that reader has
        been evicted or closed, or another writer has started.
        """
        return self._connection is None or not self._connection.is_revoked

    def copy(self) -> Any:
        """The value, with private, writable NumPy arrays. It holds no slot."""
        copy_at = functools.partial(transfer.to_numpy, self._held(), self._layout)
        return build(self._template(), copy_at)

    def to(self, device: str, *, stream: Any = None) -> Self:
        """This frame if it is on `device`, and otherwise a copy there, which holds no slot.

        `stream` is the CUDA stream that will use the result. An upload then does not block.
        """
        gpu = resolve_device(device)
        moved = self if gpu is self._held().gpu else self._moved_to(gpu, stream)
        if stream is not None:
            moved._use_on(stream)
        return moved

    def __repr__(self) -> str:
        state = "" if self._lease else ", released"
        return f"<Frame {self.seq}: {self._describe()} on {self.device}{state}>"

    def _template(self) -> Any:
        return template_of(self._layout, self._encoded_meta)

    def _as_mapping(self) -> Any:
        if type(self._template()) is not dict:
            raise TypeError("this frame holds no dict. Use .value.")
        return self

    def _decode_meta(self, notes: bytes) -> Any:
        encoded = split_notes(self._layout, notes)[1] if self._layout.is_nested else notes
        return None if encoded is None else decode_meta(encoded)

    def _moved_to(self, gpu: Gpu | None, stream: Any = None) -> Self:
        held, may_change = self._held(), self._writable or self._connection is not None
        if stream is None or gpu is None or held.gpu is not None or may_change:
            lease = transfer.relocate(held, self._layout, gpu)
        else:
            lease = transfer.queue_upload(held, self._layout, gpu, streams.as_stream(stream))
        moved = self._relocated(lease)
        if not self.valid():
            moved._connection = self._connection
        return moved

    def _gone(self) -> Closed:
        return Closed(f"frame {self.seq} was released. Take its array, or a copy, before that.")


@Mapping.register
class _DictFrame(Frame):
    """What the frame of a dict gives as its `__class__`. It has no instances."""

    __slots__ = ()


@_native.specialize
class Draft(_native.DraftBase, Contents):
    """A slot to fill in place. As a context manager it publishes, or discards on an exception.

    Its arrays turn read-only when it is published. A slice or tensor cannot, so if one is alive
    then, readers get a copy. The slot is not reused while the draft or any view of it lives.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        state = "open" if self._writable else "published" if self._lease else "discarded"
        return f"<Draft {self._describe()} on {self.device}, {state}>"

    def __setitem__(self, name: str, array: Any) -> None:
        """Only for `draft[name] += 1`, which stores the same array back."""
        interface = getattr(array, "__array_interface__", None)
        if interface is None or interface != getattr(self[name], "__array_interface__", None):
            raise TypeError(f"an array cannot be replaced. Fill it: draft[{name!r}][...] = data")

    def _array_at(self, index: int, *, named: bool = False) -> Any:
        array = super()._array_at(index, named=named)
        if self._writable and isinstance(array, np.ndarray):
            self._freeze_later(array)
        return array

    def _gone(self) -> Closed:
        return Closed("this draft was discarded. Loan another.")

    def _finished(self) -> Closed:
        return Closed("this draft is published. Loan another.") if self._lease else self._gone()
