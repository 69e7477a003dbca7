"""GStreamer pipelines in a child process, driven through its C library."""

import ctypes as c
import os
import time
from typing import NamedTuple

from support.processes import DEADLINE_S, eventually

NULL, PAUSED, PLAYING = 1, 3, 4
_EOS, _ERROR = 1, 2
_SECOND = 10**9
_P, _TEXT, _INT, _U64 = c.c_void_p, c.c_char_p, c.c_int, c.c_uint64
_SIGNATURES = {
    "gst_init": [None, _P, _P],
    "gst_parse_launch": [_P, _TEXT, _P],
    "gst_bin_get_by_name": [_P, _P, _TEXT],
    "gst_element_set_state": [_INT, _P, _INT],
    "gst_element_get_state": [_INT, _P, _P, _P, _U64],
    "gst_element_get_bus": [_P, _P],
    "gst_element_get_current_running_time": [_U64, _P],
    "gst_element_seek_simple": [_INT, _P, _INT, _INT, c.c_int64],
    "gst_element_send_event": [_INT, _P, _P],
    "gst_event_new_flush_start": [_P],
    "gst_event_new_flush_stop": [_P, _INT],
    "gst_bus_timed_pop_filtered": [_P, _P, _U64, _INT],
    "gst_message_parse_error": [None, _P, _P, _P],
    "gst_util_set_object_arg": [None, _P, _TEXT, _TEXT],
    "gst_app_sink_try_pull_sample": [_P, _P, _U64],
    "gst_sample_get_buffer": [_P, _P],
    "gst_sample_get_caps": [_P, _P],
    "gst_caps_to_string": [_TEXT, _P],
    "gst_buffer_get_size": [_U64, _P],
    "gst_buffer_extract": [_U64, _P, _U64, _P, _U64],
    "gst_element_get_static_pad": [_P, _P, _TEXT],
    "gst_pad_peer_query": [_INT, _P, _P],
    "gst_caps_from_string": [_P, _TEXT],
    "gst_query_new_allocation": [_P, _P, _INT],
    "gst_query_parse_nth_allocation_pool": [None, _P, _INT, _P, _P, _P, _P],
    "gst_buffer_pool_set_active": [_INT, _P, _INT],
    "gst_buffer_pool_acquire_buffer": [_INT, _P, _P, _P],
    "gst_buffer_memset": [_U64, _P, _U64, c.c_uint8, _U64],
    "gst_buffer_map": [_INT, _P, _P, _INT],
    "gst_app_src_push_buffer": [_INT, _P, _P],
    "gst_mini_object_ref": [_P, _P],
    "gst_mini_object_unref": [None, _P],
    "g_object_get": [None, _P, _TEXT, _P, _P],
}


class _Error(c.Structure):
    _fields_ = (("domain", c.c_uint32), ("code", _INT), ("message", _TEXT))


class _Message(c.Structure):
    _fields_ = (("mini_object", _P * 8), ("type", _INT))


class _Buffer(c.Structure):
    _fields_ = (("type", _P), ("references", _INT), ("others", _P * 7), ("pts", _U64))


class Sample(NamedTuple):
    data: bytes
    caps: str
    pts: float
    pulled_at: float
    """The pipeline's running time."""


class Pipeline:
    def __init__(self, description):
        self._gst = gst = c.CDLL("libgstapp-1.0.so.0")
        for name, (result, *arguments) in _SIGNATURES.items():
            getattr(gst, name).restype, getattr(gst, name).argtypes = result, arguments
        gst.gst_init(None, None)
        error = c.POINTER(_Error)()
        self._pipeline = gst.gst_parse_launch(description.encode(), c.byref(error))
        assert not error, error.contents.message
        self._bus = gst.gst_element_get_bus(self._pipeline)

    def _element(self, name):
        return self._gst.gst_bin_get_by_name(self._pipeline, name.encode())

    def set_state(self, state):
        self._gst.gst_element_set_state(self._pipeline, state)

    def settle(self):
        """Waits until a change of state, or a seek, is complete."""
        result = self._gst.gst_element_get_state(self._pipeline, None, None, 30 * _SECOND)
        assert result in (1, 3), "the pipeline did not reach its state"

    def outcome(self):
        """None at the end of the stream, or the error."""
        message = self._gst.gst_bus_timed_pop_filtered(self._bus, 50 * _SECOND, _EOS | _ERROR)
        assert message, "the pipeline did not end"
        if _Message.from_address(message).type == _EOS:
            return None
        error = c.POINTER(_Error)()
        self._gst.gst_message_parse_error(message, c.byref(error), None)
        return error.contents.message.decode()

    def seek(self, seconds):
        in_time, flushing = 3, 1
        position = int(seconds * _SECOND)
        assert self._gst.gst_element_seek_simple(self._pipeline, in_time, flushing, position)

    def flush(self, name):
        gst = self._gst
        assert gst.gst_element_send_event(self._element(name), gst.gst_event_new_flush_start())
        assert gst.gst_element_send_event(self._element(name), gst.gst_event_new_flush_stop(0))

    def set(self, name, key, value):
        self._gst.gst_util_set_object_arg(self._element(name), key.encode(), value.encode())

    def copied(self, name):
        count = _U64()
        self._gst.g_object_get(self._element(name), b"copied", c.byref(count), None)
        return count.value

    def pull(self):
        """The next sample of the appsink named "out"."""
        gst = self._gst
        sample = gst.gst_app_sink_try_pull_sample(self._element("out"), 30 * _SECOND)
        assert sample, "no sample came"
        now = gst.gst_element_get_current_running_time(self._pipeline)
        buffer = gst.gst_sample_get_buffer(sample)
        data = c.create_string_buffer(gst.gst_buffer_get_size(buffer))
        gst.gst_buffer_extract(buffer, 0, data, len(data))
        caps = gst.gst_caps_to_string(gst.gst_sample_get_caps(sample)).decode()
        pts = _Buffer.from_address(buffer).pts
        gst.gst_mini_object_unref(sample)
        return Sample(data.raw, caps, pts / _SECOND, now / _SECOND)

    def acquire(self, caps):
        """A buffer for the appsrc named "in", from downstream's pool. It has no GstVideoMeta."""
        gst, pool, buffer = self._gst, _P(), _P()
        query = gst.gst_query_new_allocation(gst.gst_caps_from_string(caps.encode()), True)
        assert gst.gst_pad_peer_query(
            gst.gst_element_get_static_pad(self._element("in"), b"src"), query
        )
        gst.gst_query_parse_nth_allocation_pool(query, 0, c.byref(pool), None, None, None)
        assert gst.gst_buffer_pool_set_active(pool, True)
        assert gst.gst_buffer_pool_acquire_buffer(pool, c.byref(buffer), None) == 0
        return buffer.value

    def fill(self, buffer, value):
        """Waits until the buffer is ours alone, as an element must."""
        eventually(lambda: _Buffer.from_address(buffer).references == 1)
        size = self._gst.gst_buffer_get_size(buffer)
        assert self._gst.gst_buffer_memset(buffer, 0, value, size) == size
        return size

    def map_for_writing(self, buffer):
        info, read_and_write = (_U64 * 16)(), 3
        assert self._gst.gst_buffer_map(buffer, info, read_and_write)
        return info[2], info[3]

    def fill_mapped(self, mapping, value):
        c.memset(mapping[0], value, mapping[1])

    def push_and_keep(self, buffer):
        self._gst.gst_app_src_push_buffer(
            self._element("in"), self._gst.gst_mini_object_ref(buffer)
        )

    def footprint(self):
        """Descriptors and shared mappings, once they have stopped changing."""
        last, deadline = None, time.monotonic() + DEADLINE_S / 2
        while time.monotonic() < deadline:
            with open("/proc/self/maps") as maps:
                now = len(os.listdir("/proc/self/fd")), sum("memfd:framelane" in m for m in maps)
            if now == last:
                break
            last = now
            time.sleep(0.1)
        return now


def serve(parent, description):
    pipeline = Pipeline(description)
    while True:
        method, arguments = parent.receive()
        parent.send(getattr(pipeline, method)(*arguments))


class Remote:
    """Has the methods of the `Pipeline` that `child` serves."""

    def __init__(self, child):
        self.child = child

    def __getattr__(self, method):
        def call(*arguments):
            self.child.send((method, arguments))
            return self.child.receive()

        return call


def rows(format, width, height):
    """The bytes in each of a picture's rows, from the first to the last."""
    if format == "NV12":
        return [width] * (height * 3 // 2)
    if format == "I420":
        return [width] * height + [width // 2] * height
    pixel = {"GRAY8": 1, "GRAY16_LE": 2, "RGB": 3, "BGR": 3, "RGBA64_LE": 8}.get(format, 4)
    return [width * pixel] * height


def without_padding(data, format, width, height):
    """Of a picture in GStreamer's default layout."""
    parts, start = [], 0
    for size in rows(format, width, height):
        parts.append(data[start : start + size])
        start += -(-size // 4) * 4
    assert start == len(data)
    return b"".join(parts)


def raw(format="RGB", width=64, height=48, more=""):
    return f"video/x-raw,format={format},width={width},height={height}{more}"


# GStreamer's name, FFmpeg's, and the array of 854x480. Most of these rows are padded there.
FORMATS = [
    ("RGB", "rgb24", (480, 854, 3), "uint8"),
    ("BGR", "bgr24", (480, 854, 3), "uint8"),
    ("RGBA", "rgba", (480, 854, 4), "uint8"),
    ("BGRA", "bgra", (480, 854, 4), "uint8"),
    ("RGBA64_LE", "rgba64le", (480, 854, 4), "uint16"),
    ("GRAY8", "gray", (480, 854), "uint8"),
    ("GRAY16_LE", "gray16le", (480, 854), "uint16"),
    ("NV12", "nv12", (720, 854), "uint8"),
    ("I420", "yuv420p", (720, 854), "uint8"),
]
