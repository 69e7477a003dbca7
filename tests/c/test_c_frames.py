"""What a frame carries between C and Python."""

import ctypes
import time

import ml_dtypes
import msgspec
import numpy as np
import pytest
from libframelane import CPU, DEADLINE_NS, LATEST, NO_COPY, CError, tensor_of
from support.processes import DEADLINE_S

import framelane as fl

CUBE = np.arange(4 * 5 * 6, dtype="int16").reshape(4, 5, 6)
TYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float64", "complex128"]


@pytest.fixture
def to_python(lib, address):
    writer = lib.writer(address)
    with fl.Reader(address) as reader:
        lib.writer_wait_for_readers(writer, 1, DEADLINE_NS)
        yield writer, reader


@pytest.fixture
def from_python(lib, address):
    with fl.Writer(address) as writer:
        reader = lib.reader(address)
        writer.wait_for_readers(timeout=DEADLINE_S)
        yield writer, reader


def described(arrays):
    return [(name, array.dtype, array.shape, array.tolist()) for name, array in arrays]


def test_named_arrays_of_every_type_reach_python(lib, to_python):
    writer, reader = to_python
    sent = {name: CUBE.astype(name) for name in TYPES}
    sent |= {"größe": np.array(2.5), "": np.zeros((3, 0))}
    assert lib.write(writer, sent) == 1
    assert described(reader.read(DEADLINE_S).copy().items()) == described(sent.items())


@pytest.mark.parametrize("meta", [None, {"step": 3}])
def test_a_nested_value_comes_as_arrays_named_by_their_paths(lib, from_python, meta):
    writer, reader = from_python
    writer.write({"obs": {"rgb": CUBE, 2: [CUBE]}, "reward": 1.0, "obs/rgb": CUBE}, meta=meta)
    frame = lib.read(reader)
    info = lib.info(frame)
    names = [lib.frame_array(frame, i).contents.name for i in range(info.array_count)]
    assert names == [b"obs/rgb", b"obs/2/0", b"obs/rgb#2"]
    assert np.array_equal(lib.view(frame, "obs/2/0"), CUBE)
    expected = b"" if meta is None else msgspec.msgpack.encode(meta)
    assert ctypes.string_at(info.meta, info.meta_size) == expected
    lib.frame_release(frame, None)


def test_named_arrays_of_every_type_come_from_python(lib, from_python):
    writer, reader = from_python
    sent = {name: CUBE.astype(name) for name in TYPES} | {"größe": np.array(2.5)}
    writer.write(sent)
    frame = lib.read(reader)
    arrays = [lib.frame_array(frame, i).contents for i in range(lib.info(frame).array_count)]
    assert described((a.name.decode(), a.tensor.view()) for a in arrays) == described(sent.items())
    assert all(array.tensor.data % 64 == 0 for array in arrays)
    assert lib.view(frame, "größe") == 2.5
    assert not lib.frame_array(frame, len(sent))
    assert not lib.frame_find(frame, b"absent")
    assert not lib.frame_find(frame, None)
    lib.frame_release(frame, None)


def test_a_lone_array_has_no_name_and_dense_strides(lib, from_python):
    writer, reader = from_python
    writer.write(CUBE.T)
    frame = lib.read(reader)
    array = lib.frame_array(frame, 0).contents
    tensor = array.tensor
    assert (array.name, tensor.device_type, tensor.byte_offset) == (None, CPU, 0)
    assert (tensor.shape[:3], tensor.strides[:3]) == ([6, 5, 4], [20, 4, 1])
    assert np.array_equal(lib.view(frame), CUBE.T)
    assert not lib.frame_find(frame, b"")
    lib.frame_release(frame, None)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.longdouble])
def test_c_forwards_types_that_it_has_no_name_for(lib, dtype):
    sent = np.arange(6).astype(dtype)
    with fl.Writer("in") as source:
        incoming, outgoing = lib.reader("in"), lib.writer("out")
        with fl.Reader("out") as sink:
            source.write(sent)
            frame = lib.read(incoming)
            lib.writer_write(outgoing, lib.frame_array(frame, 0), 1, None, DEADLINE_NS, None)
            lib.frame_release(frame, None)
            assert described([("", sink.read(DEADLINE_S).copy())]) == described([("", sent)])


def test_write_follows_any_strides(lib, to_python):
    writer, reader = to_python
    repeated = np.broadcast_to(CUBE[0, 0], (3, 6))
    for sent in CUBE.T, CUBE[::-1], CUBE[:, 1:3], CUBE[..., ::2], CUBE[1:2, :, ::-1], repeated:
        lib.write(writer, sent)
        assert np.array_equal(reader.read(DEADLINE_S).array, sent)


def test_write_takes_null_strides_and_a_byte_offset(lib, to_python):
    writer, reader = to_python
    lib.write(writer, tensor_of(CUBE[0], strides=None, byte_offset=CUBE[0].nbytes))
    assert np.array_equal(reader.read(DEADLINE_S).array, CUBE[1])


def test_each_change_of_layout_arrives(lib, to_python):
    writer, reader = to_python
    flat = CUBE.ravel()
    for sent in CUBE, flat, flat.view("uint16"), {"a": flat}, {"b": flat}, {}, flat:
        lib.write(writer, sent)
        got = reader.read(DEADLINE_S).copy()
        got, sent = (x.items() if isinstance(x, dict) else [(None, x)] for x in (got, sent))
        assert described(got) == described(sent)


@pytest.mark.parametrize("meta", [None, {"camera": 3, "raw": b"\0\1"}, ["long"] * 5000], ids=type)
def test_meta_is_messagepack_both_ways(lib, meta):
    encoded = b"" if meta is None else msgspec.msgpack.encode(meta)
    with fl.Writer("in") as source:
        incoming, outgoing = lib.reader("in"), lib.writer("out")
        with fl.Reader("out") as sink:
            source.write(CUBE, meta=meta)
            frame = lib.read(incoming)
            assert lib.meta(frame) == encoded
            assert (lib.info(frame).meta is None) == (meta is None)
            lib.frame_release(frame, None)
            lib.write(outgoing, CUBE, meta=encoded)
            lib.publish(lib.loan(outgoing, CUBE), meta=encoded)
            assert [sink.read(DEADLINE_S).meta for _ in range(2)] == [meta, meta]


def test_meta_that_is_not_messagepack_reaches_c_and_costs_python_no_frame(lib, to_python, address):
    writer, python_reader = to_python
    reader = lib.reader(address)
    lib.write(writer, CUBE, meta=b"\xc1\0raw")
    frame = lib.read(reader)
    assert lib.meta(frame) == b"\xc1\0raw"
    lib.frame_release(frame, None)
    python_frame = python_reader.read(DEADLINE_S)
    assert np.array_equal(python_frame.array, CUBE)
    with pytest.raises(fl.ProtocolError, match="meta"):
        _ = python_frame.meta


def test_a_timestamp_is_the_given_one_or_the_time_of_publishing(lib, to_python):
    writer, reader = to_python
    lib.write(writer, CUBE, timestamp_ns=0)
    draft = lib.loan(writer, CUBE)
    before = time.monotonic_ns()
    lib.publish(draft)
    assert reader.read(DEADLINE_S).timestamp_ns == 0
    assert before <= reader.read(DEADLINE_S).timestamp_ns <= time.monotonic_ns()


def test_a_latest_reader_learns_what_it_dropped(lib, address):
    with fl.Writer(address) as writer:
        reader = lib.reader(address, mode=LATEST)
        for stamp in -1, -2, -3:
            writer.write(CUBE, timestamp_ns=stamp)
        frame = lib.read(reader)
        info = lib.info(frame)
        assert (info.seq, info.dropped, info.timestamp_ns) == (3, 2, -3)
        assert info.epoch == writer.stats().epoch
        lib.frame_release(frame, None)


def test_drafts_are_filled_in_place_and_numbered_as_they_are_published(lib, to_python):
    writer, reader = to_python
    like = {"y": tensor_of(CUBE, data=None, device_type=0), "uv": CUBE[0]}
    first, discarded, last = (lib.loan(writer, like) for _ in range(3))
    assert [lib.draft_array(first, i).contents.name for i in (0, 1)] == [b"y", b"uv"]
    assert not lib.draft_array(first, 2)
    for value, draft in enumerate([first, discarded, last]):
        for i in 0, 1:
            lib.draft_array(draft, i).contents.tensor.view()[...] = 10 * value + i
    lib.draft_discard(discarded, None)
    assert [lib.publish(last), lib.publish(first)] == [1, 2]
    frames = [reader.read(DEADLINE_S) for _ in range(2)]
    assert [np.unique(f[name]).item() for f in frames for name in like] == [20, 21, 0, 1]


def test_a_frame_outlives_its_reader_and_its_writer(lib, address):
    writer, reader = lib.writer(address), lib.reader(address)
    lib.write(writer, {"cube": CUBE}, meta=b"kept")
    frame = lib.read(reader)
    lib.close(reader)
    for _ in range(20):
        lib.write(writer, {"cube": -CUBE}, meta=b"lost")
    lib.close(writer)
    assert np.array_equal(lib.view(frame, "cube"), CUBE)
    assert (lib.meta(frame), lib.frame_is_valid(frame)) == (b"kept", 1)
    lib.frame_release(frame, None)


def test_a_view_of_a_region_turns_invalid_with_the_next_writer(lib, region):
    writer, reader = lib.writer(region), lib.reader(region, flags=NO_COPY)
    lib.write(writer, CUBE)
    frame = lib.read(reader)
    assert np.array_equal(lib.view(frame), CUBE)
    assert lib.frame_is_valid(frame)
    lib.close(writer)
    lib.writer(region)
    assert not lib.frame_is_valid(frame)
    lib.frame_release(frame, None)


def lengths(*numbers):
    return {"ndim": len(numbers), "shape": (ctypes.c_int64 * len(numbers))(*numbers)}


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (tensor_of(CUBE, data=None), "INVALID: data"),
        (tensor_of(CUBE, shape=None), "INVALID: shape"),
        (tensor_of(CUBE, ndim=-1), "INVALID: ndim"),
        (tensor_of(CUBE, **lengths(2, -1)), "INVALID: .*negative"),
        (tensor_of(CUBE, **lengths(2**40, 2**40)), "LIMIT_EXCEEDED"),
        (tensor_of(CUBE, **lengths(*[1] * 17)), "LIMIT_EXCEEDED: .*dimensions"),
        (tensor_of(CUBE, bits=4), "INVALID: .*4 bits"),
        (tensor_of(CUBE, bits=24), "INVALID: .*not supported"),
        (tensor_of(CUBE, lanes=2), "INVALID: .*2 lanes"),
        (tensor_of(CUBE, code=99), "INVALID: .*99"),
        (tensor_of(CUBE, device_type=4), "INVALID: .*device type 4"),
        ([("a", CUBE), ("a", CUBE)], "INVALID: .*name of its own"),
        ([("a", CUBE), (None, CUBE)], "INVALID: .*name of its own"),
        ([(b"\xff", CUBE)], "INVALID: .*UTF-8"),
        ({str(i): CUBE for i in range(4097)}, "LIMIT_EXCEEDED: .*4096 arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_array_costs_no_seq(lib, data, error):
    writer = lib.writer()
    assert lib.write(writer, CUBE) == 1
    with pytest.raises(CError, match=error):
        lib.write(writer, data)
    assert lib.write(writer, CUBE) == 2


def test_failed_calls_and_discards_give_their_slots_back(lib):
    writer = lib.writer(max_bytes=2 * CUBE.nbytes)
    for _ in range(3):
        with pytest.raises(CError, match="INVALID: data"):
            lib.write(writer, tensor_of(CUBE, data=None), 0)
        with pytest.raises(CError, match="LIMIT_EXCEEDED: meta"):
            lib.publish(lib.loan(writer, CUBE, 0), meta=bytes(2 << 20))
        with pytest.raises(CError, match="INVALID: meta"):
            lib.publish(lib.loan(writer, CUBE, 0), meta_size=1)
        lib.draft_discard(lib.loan(writer, CUBE, 0), None)
    assert lib.write(writer, CUBE, 0) == 1


def test_a_kept_draft_holds_its_slot_and_is_published_only_once(lib, to_python):
    writer, reader = to_python
    draft = lib.loan(writer, CUBE)
    kept = lib.draft_array(draft, 0).contents.tensor.view()
    kept[...] = CUBE
    lib.draft_publish_and_keep(draft, None, None)
    assert np.array_equal(reader.read(DEADLINE_S).array, CUBE)
    for _ in range(600):
        other = lib.loan(writer, CUBE)
        lib.draft_array(other, 0).contents.tensor.view()[...] = 0
        lib.draft_publish_and_keep(other, None, None)
        lib.draft_discard(other, None)
        reader.read(DEADLINE_S)
    assert lib.writer_stats(writer).pool_bytes < 1 << 18
    with pytest.raises(CError, match="only once"):
        lib.draft_publish_and_keep(draft, None, None)
    lib.close(writer)
    assert np.array_equal(kept, CUBE)
    with pytest.raises(CError, match="only once"):
        lib.publish(draft)


def test_a_draft_counts_as_copied_only_if_its_writer_says_so(lib, patient_listing):
    writer = lib.writer()
    for is_copy in [0, 1]:
        lib.publish(lib.loan(writer, CUBE), is_copy=is_copy)
        assert fl.lanes()[0].stats.bytes_copied == is_copy * CUBE.nbytes
