"""libframelane through ctypes. A failure raises CError, and everything else is left as in C."""

import ctypes as c
import enum

import numpy as np

FOREVER, NOW = -1, -(2**63)
SECOND = 10**9
DEADLINE_NS = 20 * SECOND
FIFO, LATEST, RECENT = 0, 1, 2
RECONNECT, NO_WAIT, NO_COPY, WRITABLE, COLLECT = 1, 2, 4, 8, 16
CPU, CUDA = 1, 2
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}

Status = enum.IntEnum(
    "Status",
    "OK INVALID TIMEOUT END_OF_STREAM PEER_DIED CLOSED NAME_IN_USE ACCESS_DENIED LIMIT_EXCEEDED "
    "DEVICE_ERROR PROTOCOL_ERROR INTERRUPTED SYSTEM_ERROR",
    start=0,
)


class CError(Exception):
    """Its text is the name of the status, a colon, and fl_last_error()."""


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_int),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )

    def view(self):
        """As NumPy, for a dense array on the host."""
        assert self.device_type == CPU
        (kind,) = (kind for kind, code in _TYPE_CODES.items() if code == self.code)
        dtype, shape = np.dtype(f"{kind}{self.bits // 8}"), self.shape[: self.ndim]
        size = int(np.prod(shape)) * dtype.itemsize
        return np.frombuffer((c.c_char * size).from_address(self.data), dtype).reshape(shape)


class Array(c.Structure):
    _fields_ = ("name", c.c_char_p), ("tensor", Tensor)


class FrameInfo(c.Structure):
    _fields_ = (
        *((name, c.c_uint64) for name in ("seq", "epoch", "dropped")),
        ("timestamp_ns", c.c_int64),
        ("meta", c.c_void_p),
        ("meta_size", c.c_size_t),
        ("array_count", c.c_size_t),
        ("attempt", c.c_uint64),
        ("writer", c.c_char_p),
    )


def _sized(*members):
    """A struct that begins with its size. Each member has a name, a type and a default."""

    class Sized(c.Structure):
        _fields_ = ("size", c.c_size_t), *(member[:2] for member in members)

        def __init__(self, **given):
            defaults = {name: default for name, _, default in members}
            super().__init__(**{"size": c.sizeof(self), **defaults, **given})

    return Sized


WriterOptions = _sized(
    ("device", c.c_char_p, None),
    ("max_bytes", c.c_uint64, 0),
    ("group", c.c_char_p, None),
    ("connect_as", c.c_char_p, None),
)
PublishOptions = _sized(
    ("meta", c.c_char_p, None),
    ("meta_size", c.c_size_t, 0),
    ("timestamp_ns", c.c_int64, NOW),
    ("stream", c.c_void_p, None),
    ("is_copy", c.c_uint64, 0),
)
ReaderOptions = _sized(
    ("name", c.c_char_p, None),
    ("mode", c.c_int, FIFO),
    ("flags", c.c_uint32, 0),
    ("depth", c.c_uint32, 5),
    ("max_held", c.c_uint32, 8),
    ("connect_timeout_ns", c.c_int64, DEADLINE_NS),
    ("spin_ns", c.c_int64, -1),
    ("latency_us", c.c_int64, 0),
    ("share", c.c_char_p, None),
    ("writers", c.c_uint64, 0),
)
WriterStats = _sized(
    *((name, c.c_uint64, 0) for name in ("epoch", "frames", "readers", "pool_bytes", "waited_ns")),
    *((name, c.c_uint64, 0) for name in ("undone", "retried", "given_up", "dropped")),
)
ReaderStats = _sized(
    *((name, c.c_uint64, 0) for name in ("is_attached", "received", "dropped", "unread", "held")),
    *((name, c.c_uint64, 0) for name in ("writers", "writers_ended", "writers_failed")),
)
LogHandler = c.CFUNCTYPE(None, c.c_char_p)

_P, _SIZE, _NS = c.c_void_p, c.c_size_t, c.c_int64
# The result, and then the arguments.
SIGNATURES = {
    "last_error": [c.c_char_p],
    "version": [c.c_char_p],
    "set_log_handler": [None, _P],
    "writer_open": [Status, c.c_char_p, _P, _P],
    "writer_wait_for_readers": [Status, _P, c.c_uint32, _NS],
    "writer_write": [Status, _P, _P, _SIZE, _P, _NS, _P],
    "writer_loan": [Status, _P, _P, _SIZE, _NS, _P],
    "draft_array": [c.POINTER(Array), _P, _SIZE],
    "draft_publish": [Status, _P, _P, _P],
    "draft_publish_and_keep": [Status, _P, _P, _P],
    "draft_discard": [None, _P, _P],
    "writer_get_stats": [Status, _P, _P],
    "writer_interrupt": [None, _P],
    "writer_close": [None, _P],
    "writer_fail": [None, _P, c.c_char_p],
    "reader_open": [Status, c.c_char_p, _P, _P],
    "reader_read": [Status, _P, _NS, _P],
    "reader_fd": [c.c_int, _P],
    "wait": [Status, _P, _SIZE, _NS, _P],
    "reader_get_stats": [Status, _P, _P],
    "reader_interrupt": [None, _P],
    "reader_close": [None, _P],
    "frame_get_info": [c.POINTER(FrameInfo), _P],
    "frame_array": [c.POINTER(Array), _P, _SIZE],
    "frame_find": [c.POINTER(Tensor), _P, c.c_char_p],
    "frame_is_valid": [c.c_int, _P],
    "frame_done": [None, _P],
    "frame_retain": [None, _P],
    "frame_release": [None, _P, _P],
}


def tensor_of(array, **changes):
    """For NumPy or CuPy. The caller keeps the array alive."""
    on_host = isinstance(array, np.ndarray)
    numbers = c.c_int64 * array.ndim
    members = {
        "data": array.ctypes.data if on_host else array.data.ptr,
        "device_type": CPU if on_host else CUDA,
        "ndim": array.ndim,
        "code": _TYPE_CODES[array.dtype.kind],
        "bits": 8 * array.itemsize,
        "lanes": 1,
        "shape": numbers(*array.shape),
        "strides": numbers(*(stride // array.itemsize for stride in array.strides)),
    }
    return Tensor(**members | changes)


def arrays_of(data):
    """The pointer and count for an array or a Tensor, a dict of them, or a list of pairs."""
    pairs = data.items() if isinstance(data, dict) else data
    if not isinstance(data, dict | list):
        pairs = [(None, data)]
    arrays = [
        Array(
            name.encode() if isinstance(name, str) else name,
            array if isinstance(array, Tensor) else tensor_of(array),
        )
        for name, array in pairs
    ]
    return (Array * len(arrays))(*arrays), len(arrays)


def _publish_options(meta=b"", **options):
    return c.byref(PublishOptions(**{"meta": meta or None, "meta_size": len(meta)} | options))


class Library:
    """Has each function without its `fl_`, and shorter ways to call those with out-arguments.

    It closes the ends that are still open when its `with` block ends.
    """

    def __init__(self, path):
        library = c.CDLL(str(path))
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, f"fl_{name}")
            function.restype = self._check if result is Status else result
            function.argtypes = arguments
            setattr(self, name, function)
        self._closers = {}

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close(*self._closers)

    def _check(self, status):
        if status != Status.OK:
            raise CError(f"{Status(status).name}: {self.last_error().decode()}")

    def _open(self, opener, closer, address, options):
        handle = _P()
        opener(address.encode(), c.byref(options), c.byref(handle))
        self._closers[handle.value] = closer
        return handle.value

    def writer(self, address="cam", options=None, **members):
        options = options or WriterOptions(**members)
        return self._open(self.writer_open, self.writer_close, address, options)

    def reader(self, address="cam", options=None, **members):
        options = options or ReaderOptions(**members)
        return self._open(self.reader_open, self.reader_close, address, options)

    def close(self, *ends):
        for end in ends:
            self._closers.pop(end)(end)

    def fail(self, writer, cause):
        del self._closers[writer]
        self.writer_fail(writer, cause)

    def write(self, writer, data, timeout_ns=DEADLINE_NS, **options):
        seq, options = c.c_uint64(), _publish_options(**options)
        self.writer_write(writer, *arrays_of(data), options, timeout_ns, c.byref(seq))
        return seq.value

    def loan(self, writer, like, timeout_ns=DEADLINE_NS):
        draft = _P()
        self.writer_loan(writer, *arrays_of(like), timeout_ns, c.byref(draft))
        return draft.value

    def publish(self, draft, **options):
        seq = c.c_uint64()
        self.draft_publish(draft, _publish_options(**options), c.byref(seq))
        return seq.value

    def read(self, reader, timeout_ns=DEADLINE_NS):
        frame = _P()
        self.reader_read(reader, timeout_ns, c.byref(frame))
        return frame.value

    def read_copy(self, reader, timeout_ns=DEADLINE_NS):
        frame = self.read(reader, timeout_ns)
        copy = self.view(frame).copy()
        self.frame_release(frame, None)
        return copy

    def ready(self, readers, timeout_ns=DEADLINE_NS):
        flags = (c.c_uint8 * len(readers))(*[7] * len(readers))
        self.wait((_P * len(readers))(*readers), len(readers), timeout_ns, flags)
        return list(flags)

    def view(self, frame, name=None):
        return self.frame_find(frame, name and name.encode()).contents.view()

    def info(self, frame):
        return self.frame_get_info(frame).contents

    def meta(self, frame):
        return c.string_at(self.info(frame).meta, self.info(frame).meta_size)

    def writer_stats(self, writer):
        self.writer_get_stats(writer, c.byref(stats := WriterStats()))
        return stats

    def reader_stats(self, reader):
        self.reader_get_stats(reader, c.byref(stats := ReaderStats()))
        return stats
