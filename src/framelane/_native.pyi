from collections.abc import Callable, Sequence
from collections.abc import Mapping as AnyMapping
from typing import Any, Generic, Self, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from framelane.lane.draft import Draft
from framelane.lane.frame import Frame
from framelane.memory import layout
from framelane.memory.region import Region

_Tag = TypeVar("_Tag")

LAYOUT_VERSION: int
CONTROL_SIZE: int
PAGE_SIZE: int
ALIGNMENT: int
MAX_NOTE_SIZE: int
MAX_DEPTH: int
MAX_HELD: int
MAX_DRAFTS: int
MAX_UNFINISHED: int
BAR_MAGIC: int
BAR_OFFSET: int
BAR_CONTROL_OFFSET: int
BAR_BLOCKS_OFFSET: int
BAR_PAGE: int
BAR_FIELDS: dict[str, int]
RING_SIZE: int
RECORD_SIZE: int
SEATS: int
MAX_JOIN_SIZE: int

def seat_offset(seat: int, /) -> int: ...
def load_word(address: int, /) -> int: ...
def store_word(address: int, value: int, /) -> None: ...
def swap_word(address: int, expected: int, value: int, /) -> bool: ...

class Mapping:
    def __init__(
        self, fd: int, size: int, offset: int, writable: bool, populate: bool, /
    ) -> None: ...
    @property
    def address(self) -> int: ...

def create_sealable_file(name: str, /) -> int: ...
def copy(to: int, source: int, size: int, /) -> None: ...
def upload_rows(
    to: list[int], sources: list[int], size: int, pinned: bool, stream: int, done: int, /
) -> int: ...
def start_tracing(capacity: int, /) -> None: ...
def stop_tracing() -> None: ...
def is_tracing() -> bool: ...
def drain_trace() -> tuple[list[tuple[int, Any, int, int, int, int, int, int]], int]:
    """The events so far, as (kind, label, thread, *values), and how many found no room."""

def trace_batch(
    label: tuple[str, tuple[int, ...]], times: tuple[int, int, int, int], /
) -> None: ...
def stop_gpu_watcher() -> None: ...

class Layout:
    def __init__(
        self,
        arrays: Sequence[tuple[np.dtype[Any] | None, int, int, int, Sequence[int]]],
        size: int,
        encoded: bytes,
        is_dict: bool,
        /,
    ) -> None: ...
    @property
    def size(self) -> int: ...

class Lease:
    @property
    def address(self) -> int: ...
    @property
    def region(self) -> Region: ...

def lend(
    region: Region, address: int, on_release: Callable[[list[int]], object] | None, /
) -> Lease: ...
def add_stream(lease: Lease, context: int, stream: int, owner: object, /) -> None: ...
def numpy_view(
    owner: object,
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int],
    writable: bool,
    /,
) -> NDArray[Any]: ...
def export_dlpack(
    lease: Lease,
    layout: Layout,
    index: int,
    device_type: int,
    device_id: int,
    writable: bool,
    versioned: bool,
    copied: bool,
    /,
) -> object: ...
def describe_dlpack(capsule: object, /) -> tuple[int, int, int, int, list[int], list[int]]: ...

class _SupportsDLPack:
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

class ViewBase:
    _lease: Lease
    _layout: layout.Layout
    _index: int
    _writable: bool
    def __new__(
        cls, lease: Lease, layout: layout.Layout, index: int, writable: bool, /
    ) -> Self: ...
    def data_ptr(self) -> int:
        """The address of the first element, for a kernel of your own. It holds while the view does.

        Name the kernel's stream with `stream=` when reading, releasing, loaning or publishing.
        """

    @classmethod
    def _serve_frames(cls) -> None: ...

class FrameBase(_SupportsDLPack):
    @property
    def array(self) -> Any: ...
    @property
    def seq(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def dropped(self) -> int: ...
    @property
    def timestamp_ns(self) -> int: ...
    @property
    def device(self) -> str: ...
    def release(self, stream: Any = None) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...
    @property
    def _lease(self) -> Lease | None: ...
    @property
    def _layout(self) -> layout.Layout: ...
    _tag: int
    _published_ns: int
    _timestamp_ns: int
    _seq: int
    _epoch: int
    _dropped: int
    @classmethod
    def _around(cls, lease: Lease, layout: layout.Layout, /) -> Self: ...
    @property
    def _encoded_meta(self) -> bytes | None: ...
    def _relocated(self, lease: Lease, device: str, on_host: bool, /) -> Self: ...

class DraftBase(_SupportsDLPack):
    array: Any
    meta: Any
    timestamp_ns: SupportsIndex | None
    @property
    def device(self) -> str: ...
    def publish(self, stream: Any = None) -> int: ...
    def discard(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...
    _copied: bool
    @property
    def _writer(self) -> Any: ...
    @property
    def _lease(self) -> Lease | None: ...
    @property
    def _layout(self) -> layout.Layout: ...
    @property
    def _writable(self) -> bool: ...
    def _freeze_later(self, array: NDArray[Any], /) -> None: ...

class Ticket:
    fd: int

class Inbox:
    fetches: bool
    def __init__(self, spin_ns: int, label: tuple[str, str] | None, /) -> None: ...
    def poll_with_back_off(self) -> None: ...
    @property
    def held(self) -> int: ...
    @property
    def has_frame(self) -> bool: ...
    def fileno(self) -> int: ...
    def nudge(self) -> None: ...
    def arm(self) -> Ticket: ...
    def disarm(self, ticket: Ticket, /) -> None: ...
    def switch_to(self, attachment: Attachment | None, /) -> None: ...
    def stop(self) -> None: ...

class InboxSet(Generic[_Tag]):
    def add(self, inbox: Inbox, tag: _Tag, /) -> None: ...
    def remove(self, inbox: Inbox, /) -> None: ...
    def wait(self, timeout: float | None, /) -> list[_Tag]: ...
    def interrupt(self) -> None: ...
    def close(self) -> None: ...

class Attachment:
    device: str | None
    moves_frames: bool
    hung_up: bool
    @property
    def skipped_since(self) -> int: ...
    @property
    def latency_ns(self) -> int: ...
    @overload
    def __init__(
        self,
        inbox: Inbox,
        bar_fd: int,
        /,
        *,
        seat: int,
        token: int,
        epoch: int,
        fifo: bool,
        max_held: int,
        start: int,
    ) -> None: ...
    @overload
    def __init__(
        self,
        inbox: Inbox,
        control_fd: int,
        page_fd: int,
        bell_fd: int,
        fifo: bool,
        max_held: int,
        start: int,
        on_host: bool,
        /,
    ) -> None: ...
    @property
    def is_revoked(self) -> bool: ...
    @property
    def has_ended(self) -> bool: ...
    @property
    def has_frame(self) -> bool: ...
    @property
    def closed_cleanly(self) -> bool: ...
    @property
    def head(self) -> int: ...
    @property
    def behind_ns(self) -> int: ...
    @property
    def cursor(self) -> int: ...
    @property
    def received(self) -> int: ...
    def next_blocks(self) -> tuple[int, int] | None: ...
    def add_block(
        self, id: int, region: Region, address: int, size: int, on_host: bool, /
    ) -> None: ...
    def drop_block(self, id: int, /) -> None: ...
    def detach(self) -> None: ...

class ReaderBase:
    def read(self, timeout: float | None = None, *, stream: Any = None) -> Frame: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Frame: ...
    def _bind(self, inbox: Inbox, frame_type: type[FrameBase], /) -> None: ...

class ReaderReport:
    id: int
    faulty: bool
    latency_ns: int
    stalled_ns: int
    received: int
    dropped: int
    unread: int
    held: int
    behind_ns: int

class BlockReport:
    id: int
    busy: int
    retired: bool
    frames_since_use: int

class Totals:
    frames: int
    bytes: int
    bytes_copied: int
    unfinished: int
    waited_ns: int

class WriterCore:
    @staticmethod
    def create(control_fd: int, epoch: int, capped: bool, /) -> WriterCore: ...
    @staticmethod
    def create_in_bar(bar_fd: int, epoch: int, /) -> WriterCore: ...
    @property
    def is_open(self) -> bool: ...
    def nudge(self) -> None: ...
    def listen_to(self, bell_fd: int, /) -> None: ...
    def arm(self) -> Ticket: ...
    def disarm(self, ticket: Ticket, /) -> None: ...
    def wait_until(self, is_done: Callable[[], bool], timeout: float | None, /) -> bool: ...
    def add_block(
        self,
        id: int,
        for_notes: bool,
        region: Region,
        address: int,
        smallest: int,
        largest: int,
        stride: int,
        slot_count: int,
        /,
    ) -> None: ...
    def retire_block(self, id: int, /) -> None: ...
    def sweep_blocks(self) -> list[int]: ...
    def report_blocks(self) -> list[BlockReport]: ...
    def add_reader(
        self, id: int, page_fd: int, epoll_fd: int, socket_fd: int, depth: int, max_held: int, /
    ) -> int: ...
    def add_seated_reader(self, seat: int, bar_fd: int, depth: int, max_held: int, /) -> int: ...
    def remove_reader(self, id: int, /) -> None: ...
    def report_readers(self) -> list[ReaderReport]: ...
    def totals(self) -> Totals: ...
    def close(self, failed: bool, /) -> None: ...

class WriterBase:
    _drafts_only: bool
    _skipped: int
    @property
    def device(self) -> str: ...
    def write(
        self,
        data: Any,
        *,
        meta: Any = None,
        timestamp_ns: SupportsIndex | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> int: ...
    def loan(
        self,
        shape: layout.Shape | AnyMapping[str, tuple[layout.Shape, Any]],
        dtype: Any = None,
        *,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Draft: ...
    def _bind(
        self,
        core: WriterCore,
        draft_type: type[DraftBase],
        device: str,
        context: int,
        label: str | None,
        /,
    ) -> None: ...

def condense_pcs(
    records: int, count: int, reasons: list[int], max_hot: int, /
) -> list[tuple[int, bytes, list[tuple[int, int, int]], list[tuple[int, int]]]]:
    """For each GPU function: its cubin, its symbol, its hot rows and the sums of the others.

    A row is an offset, a stall reason and samples, and a sum is the last two.
    """
