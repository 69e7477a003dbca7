"""One call, as the server holds it: where its arrays lie in the client's memory."""

from typing import Any, NamedTuple, Protocol

import msgspec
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
    published_ns_of,
)
from framelane.memory.cuda.copies import StridedArray
from framelane.memory.cuda.streams import Stream
from framelane.memory.layout import ArraySpec, layout_of
from framelane.memory.source import GpuSource, HostSource, Source
from framelane.memory.transfer import on_host
from framelane.serving.wire import FLAG, Envelope, Reference

_envelopes = msgspec.msgpack.Decoder(Envelope)


class Sender(Protocol):
    """The client that made a request. ClientConnection says what these are."""

    is_gone: bool
    replied_ns: int
    turnaround_ns: float

    def region_of(self, lease: _native.Lease) -> Region: ...
    def shared_region(self, block_id: int) -> Region: ...
    def reply(self, tag: int, result: Any) -> None: ...
    def fail(self, tag: int, error: BaseException | None) -> None: ...


class Place(NamedTuple):
    """An array of a request. It stays mapped and in use for as long as `owner` lives."""

    region: Region
    address: int
    strides: tuple[int, ...] | None  # None when it is dense.
    owner: object


class Request:
    """The client can still write to this memory, so its content is never trusted to stay put."""

    __slots__ = ("_envelope", "_frame", "_places", "client", "layout", "sent_ns", "tag")

    def __init__(self, client: Sender, frame: Frame) -> None:
        """Raises ProtocolError."""
        self.client = client
        self.tag = frame.timestamp_ns & ~FLAG
        self.sent_ns = published_ns_of(frame)
        self.layout = layout_of_frame(frame)
        if self.layout.is_nested:
            raise ProtocolError("a request is a nested value")
        self._frame = frame
        self._envelope: Envelope | None = None
        self._places: list[Place] | None = None
        if frame.timestamp_ns & FLAG:
            try:
                self._envelope = _envelopes.decode(encoded_meta_of(frame) or b"")
                self.layout = layout_of(self._envelope.specs)
            except (msgspec.DecodeError, ValueError, RecursionError, LimitExceeded) as error:
                raise ProtocolError(f"a request is malformed: {str(error)[:200]!r}") from None
            if len(self._envelope.references) != len(self.layout.specs):
                raise ProtocolError("a request's references do not match its arrays")

    @property
    def meta(self) -> Any:
        """Decoded afresh, since the function may change it and then be run again."""
        encoded = encoded_meta_of(self._frame) if self._envelope is None else self._envelope.meta
        return None if encoded is None else decode_meta(bytes(encoded))

    def place(self, index: int) -> Place:
        """Maps shared blocks on first use, which may raise for this request alone."""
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
