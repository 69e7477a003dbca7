"""What a lane does on every back end. The `device` fixture runs each test on each."""

import time

import numpy as np
import pytest
from support.arrays import assert_same, fill, pattern, to_host
from support.processes import eventually

import framelane as fl


def shape_of(seq):
    return (20 + seq * 37 % 300, 30 + seq * 11 % 200, 3)


def write_changing_shapes(parent, device, readers, count):
    with fl.Writer("cam", device=device) as writer:
        writer.wait_for_readers(readers)
        for seq in range(1, count + 1):
            image = pattern(seq, shape_of(seq))
            if seq % 2:
                assert writer.write(image, meta={"n": seq}) == seq
            else:
                with writer.loan(image.shape, image.dtype) as draft:
                    fill(draft.array, image)
                    draft.meta = {"n": seq}


def read_changing_shapes(parent, mode, pause):
    seen, dropped = [], 0
    with fl.Reader("cam", mode=mode) as reader:
        for frame in reader:
            time.sleep(pause)
            assert_same(frame.array, pattern(frame.seq, shape_of(frame.seq)))
            assert frame.meta == {"n": frame.seq}
            seen.append(frame.seq)
            dropped += frame.dropped
    return seen, dropped


def test_fifo_and_latest_readers_share_a_lane_across_processes(spawn, device):
    fifo = spawn(read_changing_shapes, "fifo", 0)
    latest = spawn(read_changing_shapes, "latest", 0.05)
    spawn(write_changing_shapes, device, 2, 200).result()

    assert fifo.result() == (list(range(1, 201)), 0)
    seen, dropped = latest.result()
    assert seen == sorted(set(seen))
    assert seen[-1] == 200
    assert dropped > 0
    assert len(seen) + dropped == 200


def test_a_frame_describes_itself(writer, reader, device):
    before = time.monotonic_ns()
    writer.write(pattern(1, (4, 6), "float32"))
    frame = reader.read(5)

    assert (frame.seq, frame.dropped, frame.meta) == (1, 0, None)
    assert (frame.shape, frame.dtype, frame.nbytes) == ((4, 6), np.float32, 96)
    assert frame.device == writer.device == {"cpu": "cpu", "cuda": "cuda:0"}[device]
    assert before <= frame.timestamp_ns <= time.monotonic_ns()
    assert frame.epoch == writer.stats().epoch
    assert list(frame.keys()) == []


@pytest.mark.parametrize("dtype", "?bhilqBHILQefdgFDG")
def test_every_numpy_number_type_arrives(writer, reader, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    writer.write(array)
    received = to_host(reader.read(5).array)
    assert received.dtype == array.dtype
    np.testing.assert_array_equal(received, array)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (1,) * 16, (1080, 1920, 3)])
def test_any_shape_arrives(writer, reader, shape):
    writer.write(pattern(1, shape, "int16"))
    assert_same(reader.read(5).array, pattern(1, shape, "int16"))


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda a: a[::2, ::3],
        lambda a: a[::-1, :, ::-1],
        lambda a: a.transpose(2, 0, 1),
        lambda a: np.broadcast_to(a[0, 0], (7, 3)),
        np.asfortranarray,
        lambda a: a.astype(a.dtype.newbyteorder()),
    ],
)
def test_any_strides_and_byte_order_arrive_dense(writer, reader, rearrange):
    array = rearrange(pattern(1, dtype="uint16"))
    writer.write(array)
    assert_same(reader.read(5).array, array.astype("=u2"))


def test_named_arrays_arrive_in_order(writer, reader):
    arrays = {"y": pattern(1, (9, 7)), "none": np.empty((0, 4)), "gain": np.float32(2)}
    writer.write(arrays)
    frame = reader.read(5)

    assert list(frame.keys()) == ["y", "none", "gain"]
    for name, copy in frame.copy().items():
        assert_same(frame[name], np.asarray(arrays[name]))
        assert_same(copy, np.asarray(arrays[name]))
    with pytest.raises(TypeError, match="named arrays"):
        _ = frame.array
    with pytest.raises(KeyError, match="uv"):
        frame["uv"]


def test_a_draft_of_named_arrays_is_published_whole(writer, reader):
    with writer.loan({"y": ((8, 6), "uint8"), "uv": ((4, 3, 2), np.int16)}) as draft:
        fill(draft["y"], pattern(1, (8, 6)))
        fill(draft["uv"], pattern(2, (4, 3, 2), "int16"))
        draft.timestamp_ns = 42
    frame = reader.read(5)

    assert frame.timestamp_ns == 42
    assert_same(frame["y"], pattern(1, (8, 6)))
    assert_same(frame["uv"], pattern(2, (4, 3, 2), "int16"))


def test_the_most_and_longest_that_a_frame_may_hold(writer, reader):
    arrays = {f"{i:0256}": np.full((1,) * 16, i) for i in range(64)}
    meta = {"blob": b"x" * ((1 << 20) - 16)}
    writer.write(arrays, meta=meta)
    frame = reader.read(5)

    assert frame.meta == meta
    assert [to_host(frame[name]).item() for name in frame] == list(range(64))


def test_meta_of_every_size_stays_with_its_frame(writer, reader):
    held = []
    for size in [0, 150, 170, 171, 172, 173, 174, 175, 176, 177, 178, 179, 180, 200, 5000, 70000]:
        writer.write(pattern(size), meta="m" * size)
        held = [*held[-3:], (size, reader.read(5))]
        assert [frame.meta for _, frame in held] == ["m" * size for size, _ in held]


def test_a_draft_is_hidden_until_published(writer, reader):
    first, second = writer.loan(3, "int8"), writer.loan(3, "int8")
    fill(first.array, [1, 1, 1])
    fill(second.array, [2, 2, 2])
    with pytest.raises(fl.Timeout):
        reader.read(0.05)

    assert (second.publish(), first.publish()) == (1, 2)
    assert [to_host(reader.read(5).array)[0] for _ in range(2)] == [2, 1]


def test_an_exception_discards_the_draft(writer, reader):
    with pytest.raises(ZeroDivisionError), writer.loan(3, "int8") as draft:
        _ = 1 / 0
    with pytest.raises(fl.Closed, match="discarded"):
        draft.publish()
    assert writer.write(np.int8(5)) == 1
    assert to_host(reader.read(5).array) == 5


def test_the_writer_waits_while_depth_frames_are_unread(writer):
    with fl.Reader("cam", depth=3, name="detector") as reader:
        for seq in range(3):
            writer.write(pattern(seq), timeout=0)
        with pytest.raises(fl.Timeout, match='reader "detector"'):
            writer.write(pattern(3), timeout=0.05)
        reader.read(5)
        assert writer.write(pattern(3), timeout=0) == 4


def test_a_fifo_reader_starts_after_and_a_latest_reader_with_the_last_frame(writer):
    for seq in (1, 2, 3):
        writer.write(pattern(seq))
    with fl.Reader("cam") as fifo, fl.Reader("cam", mode="latest") as latest:
        first = latest.read(5)
        assert (first.seq, first.dropped) == (3, 0)
        with pytest.raises(fl.Timeout):
            latest.read(0)
        writer.write(pattern(4))
        assert fifo.read(5).seq == 4


def test_a_latest_reader_never_delays_the_writer(writer):
    with fl.Reader("cam", mode="latest", max_held=4) as reader:
        held = []
        for seq in range(1, 5001):
            writer.write(np.int32(seq), timeout=0)
            if seq % 1250 == 0:
                held.append(reader.read(0))
        assert [to_host(frame.array) for frame in held] == [1250, 2500, 3750, 5000]
        assert [frame.dropped for frame in held] == [1249] * 4


def test_a_view_keeps_its_slot_after_release_and_close(writer):
    with fl.Reader("cam") as reader:
        writer.write(pattern(0))
        with reader.read(5) as frame:
            view = frame.array
        with pytest.raises(fl.Closed, match="released"):
            _ = frame.array
        for seq in range(1, 300):
            writer.write(pattern(seq))
            reader.read(5)
        assert_same(view, pattern(0))
    for seq in range(300):
        writer.write(pattern(seq + 1), timeout=5)
    writer.close()
    assert_same(view, pattern(0))


def test_holding_too_many_frames_is_an_error_that_consumes_none(writer):
    with fl.Reader("cam", max_held=2) as reader:
        for seq in (1, 2, 3):
            writer.write(pattern(seq))
        held = [reader.read(5), reader.read(5).array]
        with pytest.raises(fl.LimitExceeded, match="already holds 2"):
            reader.read(5)
        held.pop()
        assert reader.read(5).seq == 3


def test_max_bytes_makes_the_writer_wait_for_whoever_holds_a_slot(device):
    image = pattern(0)
    with (
        fl.Writer("cam", device=device, max_bytes=3 * image.nbytes) as writer,
        fl.Reader("cam", mode="latest") as reader,
    ):
        held = []
        for _ in range(3):
            writer.write(image, timeout=0)
            held.append(reader.read(5))
        with pytest.raises(fl.Timeout, match="max_bytes"):
            writer.write(image, timeout=0.05)
        held.pop(0).release()
        assert writer.write(image, timeout=5) == 4


def test_a_capped_pool_follows_a_change_of_resolution(device):
    with fl.Writer("cam", device=device, max_bytes=2_000_000) as writer, fl.Reader("cam") as reader:
        for seq, size in enumerate([1000, 1_000_000, 10, 999_999, 400_000, 1_000_000] * 3):
            writer.write(pattern(seq, size), timeout=5)
            assert_same(reader.read(5).array, pattern(seq, size))
        with pytest.raises(fl.LimitExceeded, match="2000002 bytes"):
            writer.write(pattern(0, 1_000_001))


def test_queued_frames_outlast_a_clean_close(writer, reader):
    for seq in (1, 2):
        with writer.loan((48, 64, 3), "uint8") as draft:
            fill(draft.array, pattern(seq))
    writer.close()

    for seq in (1, 2):
        assert_same(reader.read(0).array, pattern(seq))
    for _ in range(2):
        with pytest.raises(fl.EndOfStream):
            reader.read(0)
    with pytest.raises(fl.Closed):
        writer.write(pattern(3))


@pytest.mark.parametrize(
    ("leaves_by", "ending"),
    [(OSError, fl.PeerDied), (KeyboardInterrupt, fl.EndOfStream), (SystemExit, fl.EndOfStream)],
)
def test_how_the_writer_leaves_its_block_decides_the_ending(writer, reader, leaves_by, ending):
    writer.write(pattern(1))
    with pytest.raises(leaves_by), writer:
        raise leaves_by

    assert reader.read(5).seq == 1
    with pytest.raises(ending):
        reader.read(5)


def test_a_copy_is_private_and_holds_no_slot(writer, reader):
    writer.write(pattern(1))
    frame = reader.read(5)
    copy = frame.copy()
    copy[:] = 0

    assert_same(frame.array, pattern(1))
    assert_same(frame.to("cpu").array, pattern(1))
    del frame
    assert reader.stats().held == 0


def test_a_frame_can_be_written_to_another_lane(writer, reader, device):
    with fl.Writer("relay", device=device) as relay, fl.Reader("relay") as end:
        writer.write({"a": pattern(1), "b": pattern(2)})
        frame = reader.read(5)
        relay.write(frame)
        relay.write(frame["b"])
        assert_same(end.read(5)["a"], pattern(1))
        assert_same(end.read(5).array, pattern(2))


def test_a_steady_stream_reuses_its_slots(writer, reader):
    image = pattern(1, (1080, 1920, 3))
    for _ in range(50):
        writer.write(image)
        reader.read(5)
    assert writer.stats().slots == 2


@pytest.mark.slow
def test_the_pool_gives_back_blocks_that_no_longer_fit(writer, reader):
    for _ in range(5):
        writer.write(pattern(1, 30_000_000))
    for _ in range(20):
        reader.read(5)
        writer.write(pattern(1, 1000))
    eventually(lambda: writer.stats().pool_bytes < 1_000_000, timeout=15)


def test_both_ends_report_the_same_statistics(writer):
    with fl.Reader("cam", mode="latest", name="screen", latency_us=16_000) as reader:
        writer.write(pattern(1))
        writer.loan((48, 64, 3), "uint8").publish()
        eventually(lambda: reader.stats().unread == 2)
        frame = reader.read(5)
        writer.write(pattern(3))
        stats = writer.stats()

        assert (stats.frames, stats.bytes_copied) == (3, 2 * frame.nbytes)
        assert stats.bytes_published == 3 * frame.nbytes
        for seen in (stats.readers[0], reader.stats()):
            assert (seen.name, seen.mode, seen.latency_us) == ("screen", "latest", 16_000)
            assert (seen.received, seen.dropped, seen.unread, seen.held) == (1, 1, 1, 1)
            assert 0 < seen.behind_s < 5
        with pytest.raises(AttributeError):
            stats.frames = 0
