"""One call, as the server holds it: where its arrays lie in the client's memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane._native import Region
from framelane.errors import LimitExceeded, ProtocolError
from framelane.lane.frame import Frame
from framelane.lane.internal import (
    decode_meta,
    encoded_meta_of,
    layout_of_frame,
    lease_of,
    notes_of,
    published_ns_of,
)
from framelane.lane.values import ArrayAt, build, join_notes, template_of
from framelane.memory.cuda.copies import StridedArray
from framelane.memory.cuda.streams import Stream
from framelane.memory.layout import ArraySpec, layout_of
from framelane.memory.source import GpuSource, HostSource, Source
from framelane.memory.transfer import on_host
from framelane.serving.wire import (
    FLAG,
    NUMBER,
    WRAPPED,
    Envelope,
    Failure,
    Reference,
    timeout_ns_in,
)

_envelopes = msgspec.msgpack.Decoder(Envelope)
_ONE_ARRAY = ArrayAt(0)
_NO_TIMEOUT = NUMBER | FLAG | WRAPPED  # The largest tag without one.


class Sender(Protocol):
    """The client that made a request. ClientConnection says what these are."""

    is_gone: bool
    replied_ns: int
    turnaround_ns: float

    def region_of(self, lease: _native.Lease) -> Region: ...
    def shared_region(self, block_id: int) -> Region: ...
    def reply(self, tag: int, result: Any) -> None: ...
    def fail(self, tag: int, error: BaseException | Failure) -> None: ...


class Place(NamedTuple):
    """An array of a request. It stays mapped and in use for as long as `owner` lives."""

    region: Region
    address: int
    strides: tuple[int, ...] | None  # None when it is dense.
    owner: object


class Request:
    """The client can still write to this memory, so its content is never trusted to stay put."""

    __slots__ = (
        "_envelope",
        "_frame",
        "_numbers",
        "_places",
        "client",
        "deadline_ns",
        "is_cancelled",
        "kind",
        "layout",
        "sent_ns",
        "tag",
        "template",
        "tries",
    )

    def __init__(self, client: Sender, frame: Frame) -> None:
        """Raises ProtocolError."""
        bits = frame.timestamp_ns
        self.client = client
        self.tag = bits & NUMBER
        self.sent_ns = published_ns_of(frame)
        self.deadline_ns = self.sent_ns + timeout_ns_in(bits) if bits > _NO_TIMEOUT else math.inf
        self.is_cancelled = False
        self.tries = 0  # How often it went to a process that had died.
        self.layout = layout = layout_of_frame(frame)
        self.template: Any = _ONE_ARRAY  # The value, with an ArrayAt for each of `layout`'s arrays.
        self._frame = frame
        self._envelope: Envelope | None = None
        self._places: list[Place] | None = None
        self._numbers: Sequence[NDArray[Any]] = ()  # The last arrays of `layout`.
        if layout.is_dict or bits & (FLAG | WRAPPED):
            self._find_template(bits)
        self.kind: object = self.layout.specs  # Equal for requests that can share a batch.

    def _find_template(self, bits: int) -> None:
        notes = notes_of(self._frame)
        if bits & FLAG:
            try:
                envelope = self._envelope = _envelopes.decode(notes or b"")
                self.layout = layout_of(envelope.specs, envelope.outline is not None)
                notes = join_notes(envelope.outline, None)
            except (msgspec.DecodeError, ValueError, RecursionError, LimitExceeded) as error:
                raise ProtocolError(f"a request is malformed: {str(error)[:200]!r}") from None
            if len(envelope.references) != len(self.layout.specs):
                raise ProtocolError("a request's references do not match its arrays")
        self.template = template_of(self.layout, notes)
        if bits & WRAPPED:
            if type(self.template) is not tuple or len(self.template) != 1:
                raise ProtocolError("a request lacks its scalar")
            (self.template,) = self.template

    def prepare_for_batching(self) -> None:
        """For a nested value. Its numbers become arrays. Raises LimitExceeded for too many."""
        specs, numbers = self.layout.specs, list[NDArray[Any]]()

        def as_array(leaf: Any) -> Any:
            if leaf is None or type(leaf) in (str, ArrayAt):
                return leaf
            numbers.append(np.asarray(leaf))
            return ArrayAt(len(specs) + len(numbers) - 1)

        self.template = _zipped([self.template], lambda leaves: as_array(leaves[0]))
        described = [*(spec[1:] for spec in specs), *((n.dtype.name, ()) for n in numbers)]
        self.layout = layout_of(tuple(ArraySpec(str(i), *one) for i, one in enumerate(described)))
        self._numbers = numbers
        form = _zipped([self.template], lambda leaves: "" if type(leaves[0]) is str else leaves[0])
        self.kind = self.layout.specs, repr(form)

    @property
    def meta(self) -> Any:
        """Decoded afresh, since the function may change it and then be run again."""
        encoded = encoded_meta_of(self._frame) if self._envelope is None else self._envelope.meta
        return None if encoded is None else decode_meta(bytes(encoded))

    def place(self, index: int) -> Place:
        """Maps shared blocks on first use, which may raise for this request alone."""
        if self._numbers and (at := index - len(self.layout.specs)) >= -len(self._numbers):
            number = self._numbers[at]
            lease = _native.lend_foreign(number.ctypes.data, number.nbytes, -1, number)
            return Place(lease.region, lease.address, None, lease)
        if self._envelope is None:
            return self._in_frame(index)
        if self._places is None:
            pairs = zip(self._envelope.specs, self._envelope.references, strict=True)
            self._places = [self._locate(i, *pair) for i, pair in enumerate(pairs)]
        return self._places[index]

    def source(self, index: int) -> Source:
        """On a GPU, it is ready in the order of that GPU's own stream."""
        spec, (region, address, strides, owner) = self.layout.specs[index], self.place(index)
        element, shape = spec.element, spec.shape
        if region.gpu is None:
            view = _native.numpy_view(owner, address, element.storage, shape, strides or (), False)
            return HostSource(element, shape, view)
        array = StridedArray.of(address, element.itemsize, shape, strides)
        return GpuSource(element, shape, array, region.gpu, Stream(region.gpu.own_stream), owner)

    def host_array(self, index: int) -> NDArray[Any]:
        """In the element's storage type. It is a read-only view, unless it was on a GPU."""
        if self._envelope is None and self.layout.is_one_numpy_array:
            array: NDArray[Any] = self._frame.array
            return array
        return on_host(self.source(index)).array

    def _in_frame(self, index: int) -> Place:
        lease = lease_of(self._frame)
        return Place(
            self.client.region_of(lease),
            lease.address + layout_of_frame(self._frame).offsets[index],
            None,
            lease,
        )

    def _locate(self, index: int, spec: ArraySpec, reference: Reference | None) -> Place:
        if reference is None:
            sent = layout_of_frame(self._frame)
            at = sent.indices.get(str(index))
            if at is None or sent.specs[at][1:] != spec[1:]:
                raise ProtocolError("a request lacks one of its arrays")
            return self._in_frame(at)
        if len(reference.strides) != len(spec.shape) or spec.nbytes == 0:
            raise ProtocolError("a request has a malformed reference")
        region = self.client.shared_region(reference.block)
        address, itemsize = region.address + reference.offset, spec.element.itemsize
        array = StridedArray(address, itemsize, spec.shape, reference.strides)
        start, end = array.extent()
        if start < region.address or end > region.address + region.size:
            raise ProtocolError("a request refers to memory outside its block")
        if spec.nbytes > region.size:  # Strides of 0 could make a few bytes fill all our memory.
            raise ProtocolError("a request refers to an array larger than its block")
        return Place(region, address, reference.strides if array.runs()[1] else None, region)


def value_for(batch: Sequence[Request], arrays: list[Any], *, batched: bool) -> Any:
    """What the function gets. `arrays` are the layout's. In a batch, text becomes a list."""
    template = batch[0].template
    if type(template) is ArrayAt:
        return arrays[0]
    if not batched:
        return build(template, arrays.__getitem__)

    def join(leaves: list[Any]) -> Any:
        first = leaves[0]
        return (
            arrays[first.position] if type(first) is ArrayAt else None if first is None else leaves
        )

    return _zipped([request.template for request in batch], join)


def _zipped(templates: list[Any], join: Callable[[list[Any]], Any]) -> Any:
    """They have one form. So has the result, with what `join` makes of the leaves at each place."""
    first = templates[0]
    if type(first) is dict:
        return {key: _zipped([one[key] for one in templates], join) for key in first}
    if type(first) in (list, tuple):
        return type(first)([_zipped(list(items), join) for items in zip(*templates, strict=True)])
    return join(templates)
