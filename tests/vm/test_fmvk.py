"""The FMVK format, against a producer and a parser that share no code with framelane."""

import asyncio
import contextlib
import os
import struct
import time

import numpy as np
import pytest
from support.peers import in_thread, is_blocked
from support.regions import MIB, BackingFile, fmvk_header

import framelane as fl
from framelane import _native

PIXELS_AT = MIB + 40


def picture(seed, height=12, width=16):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)


def produce(region, pixels, seq, *, padding=0, timestamp_ns=0):
    height, width, _ = pixels.shape
    region.put(PIXELS_AT, b"".join(row.tobytes() + b"\xee" * padding for row in pixels))
    stride = 4 * width + padding
    region.put(MIB, fmvk_header(width, height, seq=seq, stride=stride, timestamp_ns=timestamp_ns))


def produce_in_steps(region, pixels, seq, timestamp_ns):
    """As existing producers do, leaving the reserved word alone."""
    region.put(PIXELS_AT, pixels.tobytes())
    region.put(MIB + 32, struct.pack("<q", timestamp_ns))
    region.put(MIB + 24, struct.pack("<I", seq))


def write_and_stall(parent, address, whole_frames, timestamp_ns=None):
    """Stops halfway through the pixels of the frame after these, until it is told to go on."""
    real_copy = _native.copy

    def stalling_copy(to, source, size):
        real_copy(to, source, size // 2)
        parent.send()
        parent.receive()
        real_copy(to, source, size)

    with fl.Writer(address) as writer:
        for seq in range(1, whole_frames + 1):
            writer.write(picture(seq))
        with writer.loan((12, 16, 4), "uint8") as draft:
            draft.array[...] = picture(100)
            draft.timestamp_ns = timestamp_ns
            _native.copy = stalling_copy


def assert_no_frame(reader):
    with pytest.raises(fl.Timeout):
        reader.read(0.2)
    assert reader.stats().unread == 0


def parse_by_the_table(region):
    """From the table in docs/vms.md."""
    raw = region.get(0x100000, 40)
    names = "magic", "version", "width", "height", "stride", "format", "seq", "reserved"
    fields = {n: int.from_bytes(raw[4 * i : 4 * i + 4], "little") for i, n in enumerate(names)}
    fields["timestamp_ns"] = int.from_bytes(raw[32:], "little")
    rows = [
        region.get(0x100000 + 40 + y * fields["stride"], 4 * fields["width"])
        for y in range(fields["height"])
    ]
    return fields, b"".join(rows)


def test_written_frames_follow_the_format_table(region):
    region.put(0, b"\x55" * MIB)
    with fl.Writer(region.fmvk) as writer:
        writer.wait_for_readers(timeout=0)
        assert writer.write(picture(1), timestamp_ns=77) == 1
        fields, pixels = parse_by_the_table(region)
        assert list(fields.values()) == [0x4B564D46, 1, 16, 12, 64, 0, 1, 0, 77]
        assert pixels == picture(1).tobytes()
        with writer.loan((5, 7, 4), "uint8") as draft:
            draft.array[...] = picture(2, 5, 7)
            assert parse_by_the_table(region) == (fields, pixels)
        writer.loan((5, 7, 4), "uint8").discard()
    fields, pixels = parse_by_the_table(region)
    assert (fields["width"], fields["height"], fields["seq"]) == (7, 5, 2)
    assert pixels == picture(2, 5, 7).tobytes()
    assert region.get(0, MIB) == b"\x55" * MIB


@pytest.mark.parametrize("padding", [0, 3, 64])
def test_a_producers_frame_is_read_as_a_private_copy(region, padding):
    produce(region, picture(1), 3, padding=padding, timestamp_ns=99)
    with fl.Reader(region.fmvk) as reader:
        frame = reader.read(10)
    produce(region, picture(2), 4)
    assert (frame.seq, frame.dropped, frame.timestamp_ns, frame.meta) == (3, 0, 99, None)
    assert frame.valid()
    np.testing.assert_array_equal(frame.array, picture(1), strict=True)


def test_each_frame_is_read_once_and_gaps_are_counted(region):
    produce(region, picture(0), 0)
    with fl.Reader(region.fmvk) as reader:
        with pytest.raises(fl.Timeout):
            reader.read(0.02)
        produce(region, picture(1), 1)
        first = reader.read(10)
        assert fl.wait([reader], 0.02) == []
        produce(region, picture(2), 2)
        assert fl.wait([reader], 10) == [reader]
        produce(region, picture(5), 5)
        frame = next(reader)
        assert (frame.seq, frame.dropped, frame.epoch) == (5, 3, first.epoch)
        stats = reader.stats()
        assert (stats.attached, stats.received, stats.dropped, stats.unread) == (True, 2, 3, 0)
        produce(region, picture(6), 1)
        restarted = reader.read(10)
        assert (restarted.seq, restarted.dropped) == (1, 0)
        assert restarted.epoch != first.epoch
    with pytest.raises(fl.Closed):
        reader.read(0)


def test_waiting_readers_are_woken_by_a_later_writer(region):
    with fl.Reader(region.fmvk, wait=False) as one, fl.Reader(region.fmvk, wait=False) as other:
        frames = in_thread(one.read, 20), in_thread(asyncio.run, other.aread(20))
        assert all(map(is_blocked, frames))
        with fl.Writer(region.fmvk) as writer:
            writer.write(picture(1)[:, ::-1])
        for frame in frames:
            np.testing.assert_array_equal(frame.result(20).array, picture(1)[:, ::-1])


def test_a_reader_follows_a_backing_file_that_is_made_anew(region):
    produce(region, picture(1), 1)
    with fl.Reader(region.fmvk) as reader:
        first = reader.read(10)
        os.unlink(region.path)
        produce(BackingFile(region.path), picture(2), 1)
        frame = reader.read(10)
    assert frame.epoch != first.epoch
    np.testing.assert_array_equal(frame.array, picture(2))


@pytest.mark.parametrize("seq", [1, 2], ids=["pixels only", "a whole frame"])
def test_a_frame_that_changes_while_it_is_copied_is_rejected(region, monkeypatch, seq):
    real_copy = np.copyto

    def overtaken_copy(to, source):
        monkeypatch.setattr(np, "copyto", real_copy)
        real_copy(to[:6], source[:6])
        produce(region, picture(2), seq)
        real_copy(to[6:], source[6:])

    produce(region, picture(1), 1)
    with fl.Reader(region.fmvk) as reader:
        monkeypatch.setattr(np, "copyto", overtaken_copy)
        frame = reader.read(10)
    assert frame.seq == seq
    np.testing.assert_array_equal(frame.array, picture(2))


def test_a_writer_that_stalls_gives_no_torn_frame(region, spawn):
    writer = spawn(write_and_stall, region.fmvk, 1)
    writer.receive()
    assert parse_by_the_table(region)[0]["seq"] == 1  # Other consumers see no new frame either.
    with fl.Reader(region.fmvk) as reader:
        assert_no_frame(reader)
        writer.send()
        frame = reader.read(10)
    assert frame.seq == 2
    np.testing.assert_array_equal(frame.array, picture(100))


def test_a_frame_appears_only_with_its_own_seq_and_timestamp(region, monkeypatch):
    real_store, seen = _native.store_word, set()

    def store_and_look(address, word):
        real_store(address, word)
        with fl.Reader(region.fmvk) as reader, contextlib.suppress(fl.Timeout):
            frame = reader.read(0)
            seen.add((frame.seq, frame.timestamp_ns, frame.array.tobytes()))

    with fl.Writer(region.fmvk) as writer:
        writer.write(picture(1), timestamp_ns=10)
        monkeypatch.setattr(_native, "store_word", store_and_look)
        writer.write(picture(2, 5, 7), timestamp_ns=20)
    assert seen == {(2, 20, picture(2, 5, 7).tobytes())}


@pytest.mark.parametrize("whole_frames", [0, 1, 2])
@pytest.mark.parametrize("successor", ["ours", "leaves the mark", "clears the mark"])
def test_any_producer_can_follow_a_writer_killed_in_a_frame(region, spawn, whole_frames, successor):
    doomed = spawn(write_and_stall, region.fmvk, whole_frames)
    doomed.receive()
    doomed.kill()
    with fl.Reader(region.fmvk) as reader, contextlib.ExitStack() as stack:
        assert_no_frame(reader)
        if successor == "ours":
            writer = stack.enter_context(fl.Writer(region.fmvk))
        elif successor == "clears the mark":
            region.put(MIB, fmvk_header(16, 12, seq=whole_frames))
        assert_no_frame(reader)
        for seq in (1, 2, 3):
            if successor == "ours":
                writer.write(picture(10 + seq))
            else:
                produce_in_steps(region, picture(10 + seq), seq, time.monotonic_ns())
            frame = reader.read(10)
            assert (frame.seq, frame.dropped) == (seq, 0)
            np.testing.assert_array_equal(frame.array, picture(10 + seq))


@pytest.mark.parametrize("garbage", [1, 2, 0x80000000, 0xDEADBEEF, 0xFFFFFFFF])
def test_garbage_in_the_reserved_word_hides_no_frame_and_makes_none(region, garbage):
    region.put(MIB, fmvk_header(16, 12, seq=0))
    with fl.Reader(region.fmvk) as reader:
        for seq in (1, 2):
            region.put(MIB + 28, struct.pack("<I", garbage))
            produce_in_steps(region, picture(seq), seq, seq)
            assert reader.read(10).seq == seq
        region.put(MIB + 28, struct.pack("<I", garbage - 1))
        assert_no_frame(reader)


def test_a_restart_that_reuses_a_seq_is_a_new_epoch(region):
    frames = []
    with fl.Reader(region.fmvk, wait=False) as reader:
        for seed in (1, 2):
            with fl.Writer(region.fmvk) as writer:
                writer.write(picture(seed))
            frames.append(reader.read(10))
            np.testing.assert_array_equal(frames[-1].array, picture(seed))
    assert [(frame.seq, frame.dropped) for frame in frames] == [(1, 0)] * 2
    assert frames[0].epoch != frames[1].epoch


def test_a_timestamp_just_ahead_of_its_seq_is_no_restart(region):
    produce(region, picture(1), 1, timestamp_ns=10)
    with fl.Reader(region.fmvk) as reader:
        first = reader.read(10)
        produce(region, picture(2), 1, timestamp_ns=20)
        with pytest.raises(fl.Timeout):
            reader.read(0)
        produce(region, picture(2), 2, timestamp_ns=20)
        second = reader.read(10)
    assert (second.seq, second.epoch) == (2, first.epoch)


def test_a_reader_paused_across_a_restart_with_the_same_header_gets_no_torn_frame(
    region, spawn, monkeypatch
):
    real_copy, real_equal, writers = np.copyto, np.array_equal, []

    def copy_after_a_pause(to, source):
        monkeypatch.setattr(np, "copyto", real_copy)
        writers.append(spawn(write_and_stall, region.fmvk, 0, 7))
        writers[0].receive()
        real_copy(to, source)

    def compare_before_a_pause(copy, shared):
        is_equal = real_equal(copy, shared)
        writers[0].send()
        writers[0].result()
        return is_equal

    produce(region, picture(1), 1, timestamp_ns=7)
    with fl.Reader(region.fmvk) as reader:
        monkeypatch.setattr(np, "copyto", copy_after_a_pause)
        monkeypatch.setattr(np, "array_equal", compare_before_a_pause)
        assert_no_frame(reader)
    assert writers


def test_a_writer_refuses_what_the_format_cannot_carry(region):
    with fl.Writer(region.fmvk) as writer:
        for data in (picture(1)[..., :3], picture(1).astype("f4"), {"a": picture(1)}):
            with pytest.raises(ValueError, match=r"\(height, width, 4\) uint8"):
                writer.write(data)
        with pytest.raises(ValueError, match="no room for meta"):
            writer.write(picture(1), meta={})
        with pytest.raises(fl.LimitExceeded, match="larger size"):
            writer.loan((1080, 1920, 4), "uint8")
        with pytest.raises(fl.NameInUse):
            fl.Writer(region.fmvk)
        assert region.get(MIB, 40) == bytes(40)
        assert writer.write(picture(1)) == 1


def test_a_producer_at_work_keeps_a_writer_out(region, monkeypatch):
    produce(region, picture(1), 1)
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: produce(region, picture(2), 2))
        with pytest.raises(fl.NameInUse):
            fl.Writer(region.fmvk)
    with fl.Writer(region.fmvk):
        assert parse_by_the_table(region)[0]["seq"] == 2
