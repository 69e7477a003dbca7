import datetime
import os
import re
import struct
import zlib
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import pytest
import zstandard
from mcap.reader import NonSeekingReader, make_reader
from mcap.writer import CompressionType, Writer
from recordings import played, read, recorded, recorded_lanes
from support.arrays import assert_holds, assert_same, nested_value, pattern

import framelane as fl
from framelane._output import OutputFile
from framelane.memory.dtypes import BY_NAME
from framelane.recording import RecordingError

# Written by the first release. It must open for ever, so never make it again.
VERSION_1 = Path(__file__).with_name("version1.mcap")
NESTED = Path(__file__).with_name("version1_nested.mcap")  # The first with "value". Keep it too.
VERSION_2 = Path(__file__).with_name("version2.mcap")  # And this.
MANUAL = Path(__file__).parents[2] / "docs" / "recording.md"


def contents(path):
    with fl.open_recording(path) as recording:
        return [(f.time_ns, *f.contents) for f in recording.recorded_frames()]


def write_with_stock_mcap(path, messages, *, profile="framelane", versions=("1",), **options):
    with path.open("wb") as file:
        writer = Writer(file, **options)
        writer.start(profile)
        other = writer.register_channel("/other", "json", 0)
        for version in versions:
            channel = writer.register_channel("cam", "msgpack", 0, {"framelane.version": version})
        for log_time, data in messages:
            writer.add_message(other, log_time, b"{}", log_time)
            writer.add_message(channel, log_time, data, log_time)
        writer.finish()


def message(array=(), **changes):
    arrays = [{"name": None, "dtype": "uint8", "shape": [2], "data": b"ab", **dict(array)}]
    fields = {"seq": 1, "epoch": 1, "dropped": 0, "timestamp_ns": 0, "meta": None, "arrays": arrays}
    return 1, msgspec.msgpack.encode({**fields, **changes})


def test_whatever_a_lane_carries_is_played_unchanged(tmp_path, device):
    types = {name: pattern(1, (3, 5), t.require_numpy()) for name, t in BY_NAME.items()}
    when = datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)
    frames = [
        (types, {"raw": b"\xff\x00", "gain": np.float32(0.5), 7: [np.int64(-1), None], "at": when}),
        (types["bfloat16"], "é"),
        (np.array(2.5), 0),
        (np.zeros((0, 3), np.int16), []),
        ({}, None),
        ({"": np.zeros(0), "b": pattern(2, (600, 600, 3)), "c": np.array(True)}, False),
        (pattern(3, (1,) * 16), b"x" * 1_000_000),
        (pattern(4)[::2, ::-1], 2**64 - 1),
    ]
    stamps = [-(2**63), 2**63 - 1, 0, 5, 4, 3, 2, 1]
    with recorded(tmp_path / "a.mcap", device=device) as writer:
        for (data, meta), stamp in zip(frames, stamps, strict=True):
            writer.write(data, meta=meta, timestamp_ns=stamp)

    with played(tmp_path / "a.mcap") as (reader, _):
        for frame, (data, meta), stamp in zip(reader, frames, stamps, strict=True):
            assert (frame.meta, frame.timestamp_ns) == (meta, stamp)
            assert_holds(frame, data)


def test_a_file_of_version_1_opens():
    with played(VERSION_1, "--speed", 0) as (reader, _):
        first, second, third = reader
    assert_same(first.array, np.arange(12, dtype=np.uint8).reshape(2, 2, 3))
    assert (first.meta, first.timestamp_ns) == ({"pix_fmt": "rgb24", "pts": 0.5}, 1000)
    assert list(second.keys()) == ["weights", "count", "none"]
    assert_same(second["weights"], np.array([1, -2.5], ml_dtypes.bfloat16))
    assert_same(second["count"], np.array(258, np.int32))
    assert_same(second["none"], np.zeros((0, 4), np.float32))
    assert (second.meta, second.timestamp_ns) == ({1: b"\xff"}, -7)
    assert (third.copy(), third.meta) == ({}, None)


def test_a_file_of_version_2_opens():
    with fl.open_recording(VERSION_2) as recording:
        assert recording.lanes == ("robot.cam", "robot.imu")
        (_, first), (_, second), (lane, third) = recording
    assert_holds(first, pattern(1, (2, 4, 3)))
    assert (first.meta, first.timestamp_ns) == ({"pix_fmt": "bgr24", "pts": 0.5}, 1000)
    assert_holds(second, {"accel": np.array([0, 0.5, 9.75], "float32")})
    assert (second.lane, second.meta, second.timestamp_ns) == ("robot.imu", None, -7)
    assert_holds(third, nested_value(1))
    assert (lane, third.seq, third.meta) == ("robot.cam", 2, {1: b"\xff"})


def test_the_manuals_example_reads_a_recording(tmp_path, monkeypatch, capsys):
    with recorded_lanes(tmp_path / "run.mcap", "cam", "imu") as (cam, imu):
        cam.write(pattern(1), meta={"exposure": 0.01})
        imu.write(np.ones(3))
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], {})
    assert "{'exposure': 0.01}" in capsys.readouterr().out


def test_the_indexes_and_checksums_hold_for_the_stock_reader(tmp_path):
    path = tmp_path / "a.mcap"
    with recorded(path) as writer:
        for seed in range(40):
            writer.write(pattern(seed, (400_000 if seed % 10 == 5 else 50_000,)))
    data = path.read_bytes()
    with path.open("rb") as file:
        messages = [m for *_, m in NonSeekingReader(file, validate_crcs=True).iter_messages()]
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        assert [m for *_, m in reader.iter_messages(["/cam"])] == messages
        summary = reader.get_summary()
    assert [m.sequence for m in messages] == list(range(1, 41))
    totals = summary.statistics
    assert (totals.message_count, totals.chunk_count) == (40, len(summary.chunk_indexes))
    assert totals.message_start_time == messages[0].log_time
    assert totals.message_end_time == messages[-1].log_time

    # Readers in other languages use these parts too.
    summary_start, offsets_start, crc = struct.unpack("<QQI", data[-28:-8])
    assert zlib.crc32(data[summary_start:-12]) == crc
    groups = list(struct.iter_unpack("<9xBQQ", data[offsets_start:-37]))
    assert [data[start] for _, start, _ in groups] == [opcode for opcode, _, _ in groups]
    assert sum(length for *_, length in groups) == offsets_start - summary_start
    indexed = []
    for chunk in summary.chunk_indexes:
        end = chunk.chunk_start_offset + chunk.chunk_length
        entries = data[chunk.message_index_offsets[1] + 15 : end + chunk.message_index_length]
        for log_time, offset in struct.iter_unpack("<QQ", entries):
            at = end - chunk.uncompressed_size + offset
            indexed.append((log_time, *struct.unpack_from("<11xI", data, at)))
    assert indexed == [(m.log_time, m.sequence) for m in messages]


@pytest.mark.parametrize(
    "options",
    [
        {"compression": CompressionType.ZSTD},
        {"compression": CompressionType.LZ4},
        {"use_chunking": False},
    ],
)
def test_a_recording_that_another_tool_rewrote_reads_the_same(tmp_path, options):
    with VERSION_1.open("rb") as file:
        messages = [(m.log_time, m.data) for *_, m in make_reader(file).iter_messages()]
    write_with_stock_mcap(tmp_path / "a.mcap", messages, **options)
    assert contents(tmp_path / "a.mcap") == contents(VERSION_1)


def test_a_chunk_may_be_several_zstandard_frames(tmp_path, monkeypatch):
    def compress_in_parts(data, compress=zstandard.compress):
        return b"".join(compress(data[start : start + 50]) for start in range(0, len(data), 50))

    monkeypatch.setattr(zstandard, "compress", compress_in_parts)
    write_with_stock_mcap(tmp_path / "a.mcap", [message()] * 3, compression=CompressionType.ZSTD)
    assert [[f.array.tobytes()] for f in read(tmp_path / "a.mcap")] == [[b"ab"]] * 3


def test_keys_that_a_later_release_adds_are_ignored(tmp_path):
    write_with_stock_mcap(tmp_path / "a.mcap", [message({"unit": "m"}, origin="cuda")])
    assert [[f.array.tobytes()] for f in read(tmp_path / "a.mcap")] == [[b"ab"]]


def is_in(chunk, time_ns):
    return chunk.message_start_time <= time_ns <= chunk.message_end_time


@pytest.mark.parametrize("source", [VERSION_1, pytest.param(VERSION_2, marks=pytest.mark.slow)])
def test_a_cut_at_any_byte_leaves_the_whole_chunks(tmp_path, source):
    data, whole, path = source.read_bytes(), contents(source), tmp_path / "a.mcap"
    with source.open("rb") as file:
        chunks = make_reader(file).get_summary().chunk_indexes
    path.write_bytes(data)
    for size in reversed(range(1, len(data))):
        os.truncate(path, size)
        kept = [c for c in chunks if c.chunk_start_offset + c.chunk_length <= size]
        if kept:
            assert contents(path) == [f for f in whole if any(is_in(c, f[0]) for c in kept)]
        else:
            with pytest.raises(RecordingError, match="cut short before its first frame"):
                read(path)
    for size in range(chunks[0].chunk_start_offset + chunks[0].chunk_length, len(data) - 8):
        path.write_bytes(zeroed := data[:size] + bytes(len(data) - size))  # As by a power cut.
        ends = ((c, c.chunk_start_offset + c.chunk_length) for c in chunks)
        kept = [c for c, end in ends if zeroed[:end] == data[:end]]
        assert contents(path) == [f for f in whole if any(is_in(c, f[0]) for c in kept)]


@pytest.mark.parametrize("source", [VERSION_1, pytest.param(VERSION_2, marks=pytest.mark.slow)])
def test_damage_to_any_byte_is_reported_or_harmless(tmp_path, source):
    data, whole = source.read_bytes(), contents(source)
    for place in range(len(data)):
        path = tmp_path / f"{place}.mcap"
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x81]) + data[place + 1 :])
        try:
            found = contents(path)
        except RecordingError:
            continue
        assert found == whole, place


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([message()], {"versions": ["3"]}, "has version 3 .* Upgrade framelane"),
        ([message()], {"versions": ["2"]}, 'no lanes and no ROS 2 images, only "/other", "cam"'),
        ([], {}, "holds no frame"),
        ([(1, b"\xc1")], {}, "malformed"),
        ([message(), message({"shape": [3]})], {}, "after 1 frames: .* do not match"),
        ([message({"shape": [1 << 40]})], {}, "do not match"),
        ([message({"shape": [1] * 17})], {}, "at most 16 dimensions"),
        ([message({"dtype": "object"})], {}, "unknown dtype"),
        ([message(timestamp_ns=2**63)], {}, "timestamp_ns"),
        ([message(meta=bytes(2 << 20))], {}, "meta takes more"),
        ([message(meta=msgspec.Raw(b"\x91" * 100_000 + b"\0"))], {}, "malformed"),
    ],
)
def test_a_file_that_breaks_the_format_is_refused(tmp_path, messages, options, cause):
    write_with_stock_mcap(tmp_path / "a.mcap", messages, **options)
    with pytest.raises(RecordingError, match=cause):
        read(tmp_path / "a.mcap")


def test_long_doubles_play_only_on_their_own_kind_of_cpu(tmp_path, monkeypatch):
    for name, dtype in [("plain.mcap", np.float64), ("long.mcap", np.longdouble)]:
        with recorded(tmp_path / name) as writer:
            writer.write(np.ones(3, dtype))
        assert len(read(tmp_path / name)) == 1
    monkeypatch.setattr("platform.machine", lambda: "another")
    assert len(read(tmp_path / "plain.mcap")) == 1
    with pytest.raises(RecordingError, match="long doubles"):
        read(tmp_path / "long.mcap")


def test_a_chunk_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.mcap").open("wb") as file:
        Writer(file).start("framelane")
        file.write(struct.pack("<BQ", 6, 5 << 30))
        file.truncate(6 << 30)  # Sparse.
    with pytest.raises(RecordingError, match="the limit is 4294967296"):
        read(tmp_path / "a.mcap")


def test_what_is_no_file_is_refused_on_both_sides(tmp_path):
    (tmp_path / "empty").touch()
    for name, cause in [("empty", "is empty"), (".", "a folder"), ("gone", "No such file")]:
        with pytest.raises(RecordingError, match=cause):
            read(tmp_path / name)
    for name, cause in [(".", "a folder"), ("gone/a.mcap", "No such file")]:
        with pytest.raises(fl.Error, match=cause):
            OutputFile(tmp_path / name, overwrite=True)


def test_a_file_is_replaced_only_if_asked_even_if_it_appears_late(tmp_path):
    path = tmp_path / "a.mcap"

    def record_past_another_file():
        with recorded(path) as writer:
            path.write_text("precious")
            writer.write(pattern(0))

    with pytest.raises(fl.Error, match="has appeared meanwhile") as caught:
        record_past_another_file()
    (spare,) = tmp_path.glob(".framelane-*")
    assert str(spare) in str(caught.value)
    spare.unlink()
    assert path.read_text() == "precious"
    with recorded(path, overwrite=True) as writer:
        writer.write(pattern(0))
    assert (len(read(path)), list(tmp_path.iterdir())) == (1, [path])


def test_nested_values_are_played_as_they_were_recorded(tmp_path, device):
    many = [pattern(i, (2,)) for i in range(4096)]
    frames = [(nested_value(1), {"step": 1}), (nested_value(2), None), ((), 0), (many, None)]
    with recorded(tmp_path / "run.mcap", device=device) as writer:
        for value, meta in frames:
            writer.write(value, meta=meta)
    with played(tmp_path / "run.mcap", "--speed", 0) as (reader, _):
        for frame, (value, meta) in zip(reader, frames, strict=True):
            assert_holds(frame, value)
            assert frame.meta == meta


def test_the_first_recording_of_a_nested_value_still_plays():
    with played(NESTED) as (reader, _):
        (frame,) = reader
    assert frame.meta == {"step": 1}
    ramp = np.arange(6, dtype="uint8").reshape(2, 3)
    assert_holds(frame, {"obs": {"rgb": ramp}, 7: (0.5, [None, True, "é", 1j, ramp[0]])})


@pytest.mark.parametrize("value", [None, {}, ["list", ["array", 1]], ["array", 0]])
def test_a_value_that_does_not_match_its_arrays_is_damage(tmp_path, value):
    write_with_stock_mcap(tmp_path / "run.mcap", [message({"name": "a"}, value=value)])
    with pytest.raises(RecordingError, match="malformed value"):
        read(tmp_path / "run.mcap")


def rewrite(source, path, keeps=lambda channel: True, order=1, **options):
    with source.open("rb") as original, path.open("wb") as file:
        writer, channels = Writer(file, chunk_size=1, **options), {}
        writer.start("ros2")
        for schema, channel, old in list(make_reader(original).iter_messages())[::order]:
            if channel.id not in channels:
                number = writer.register_schema(schema.name, schema.encoding, schema.data)
                new = writer.register_channel(channel.topic, "cdr", number, channel.metadata)
                channels[channel.id] = new
            if keeps(channel):
                writer.add_message(channels[channel.id], old.log_time, old.data, old.publish_time)
        writer.finish()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": CompressionType.LZ4}, {"use_chunking": False}, {"repeat_channels": False}],
)
def test_a_frame_whose_messages_another_tool_has_scattered_is_whole(tmp_path, options, order):
    rewrite(VERSION_2, tmp_path / "a.mcap", order=order, **options)
    assert contents(tmp_path / "a.mcap") == contents(VERSION_2)


def test_a_filtered_recording_gives_what_is_left(tmp_path):
    path = tmp_path / "a.mcap"
    rewrite(VERSION_2, path, lambda channel: channel.topic == "/robot/cam/image")
    (frame,) = read(path)
    assert (frame.lane, frame.meta["pix_fmt"]) == ("robot.cam", "bgr24")
    assert_holds(frame, pattern(1, (2, 4, 3)))

    rewrite(VERSION_2, path, lambda channel: channel.topic != "/robot/cam/image")
    with fl.open_recording(path) as recording:
        assert [(lane, f.seq) for lane, f in recording] == [("robot.imu", 1), ("robot.cam", 2)]
        assert "pictures on /robot/cam/image are missing" in recording.skipped["/robot/cam"]


@pytest.mark.parametrize("compression", ["", "lz4", "zstd"])
def test_a_recording_opens_as_real_frames_in_time_order(tmp_path, compression):
    path, lanes, written = tmp_path / "a.mcap", ["a.b", "a/../b", "a_b", "7 é", "a-b"], []
    lanes[1] = str(tmp_path / "b.sock")
    with recorded_lanes(path, *lanes, compression=compression) as writers:
        for index in range(40):
            large = {"left": pattern(index, (300, 300, 3)), "right": pattern(index, (9, 9))}
            value = [large, nested_value(index), pattern(index, (5,), "float64")][index % 3]
            writers[index % 5].write(value, meta={"index": index}, timestamp_ns=-index)
            written.append((lanes[index % 5], index // 5 + 1, value))
    frames = read(path)
    for index, (frame, (lane, seq, value)) in enumerate(zip(frames, written, strict=True)):
        assert isinstance(frame, fl.Frame)
        assert (frame.lane, frame.seq, frame.timestamp_ns) == (lane, seq, -index)
        assert frame.meta == {"index": index}
        assert_holds(frame, value)
    with fl.Writer("again") as writer, fl.Reader("again") as reader:
        for index in range(3):
            writer.write(frames[index])
            again = reader.read(0)
            assert (again.meta, again.timestamp_ns) == ({"index": index}, -index)
            assert_holds(again, written[index][2])
    with path.open("rb") as file:
        summary = make_reader(file, validate_crcs=True).get_summary()
    topics = [channel.topic for channel in summary.channels.values()]
    assert len(set(topics)) == len(topics)
    assert all(re.fullmatch(r"(/[A-Za-z](_?[A-Za-z0-9])*)+", topic) for topic in topics)
    assert {chunk.compression for chunk in summary.chunk_indexes} == {compression}


def test_a_frame_from_a_file_keeps_its_meta_on_another_device(device):
    moved = read(VERSION_2)[2].to(device)
    assert moved.meta == {1: b"\xff"}
    assert_holds(moved, nested_value(1))


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_part_is_found_without_reading_the_rest(tmp_path, is_cut):
    path = tmp_path / "a.mcap"
    with recorded_lanes(path, "cam.left", "imu") as (cam, imu):
        for index in range(8):
            cam.write(pattern(index, (300, 300, 3)))
            imu.write(np.array(index))
    times = [frame[0] for frame in contents(path)]
    data = bytearray(path.read_bytes())
    for index in (0, 7):
        data[data.index(pattern(index, (300, 300, 3)).tobytes()) + 9] ^= 1
    path.write_bytes(data[:-10] if is_cut else data)
    span = {"start": (times[4] - times[0]) / 1e9, "seconds": (times[8] - times[4]) / 1e9}
    assert [frame.seq for frame in read(path, **span)] == [3, 3, 4, 4]
    assert [frame.seq for frame in read(path, lanes=["cam.*"], **span)] == [3, 4]
    if not is_cut:
        assert len(read(path, lanes=["imu"])) == 8
    with pytest.raises(RecordingError, match="checksum"):
        read(path)
    with pytest.raises(RecordingError, match=r'no lane "gps", only "cam\.left", "imu"'):
        read(path, lanes=["gps"])


def test_messages_of_the_time_0_are_not_lost(tmp_path):
    data = message()[1]
    write_with_stock_mcap(tmp_path / "a.mcap", [(0, data), (5, data)], chunk_size=1)
    assert len(read(tmp_path / "a.mcap")) == 2


def test_a_small_file_that_unpacks_to_countless_records_is_refused(tmp_path):
    packed = zstandard.compress(records := struct.pack("<BQ", 0x80, 0) * 5_000_000)
    chunk = struct.pack("<QQQII4sQ", 1, 1, len(records), 0, 4, b"zstd", len(packed)) + packed
    with (tmp_path / "a.mcap").open("wb") as file:
        Writer(file).start("ros2")
        file.write(struct.pack("<BQ", 6, len(chunk)) + chunk)
    with pytest.raises(RecordingError, match="1,000,000 records or more"):
        read(tmp_path / "a.mcap")
