"""ivshmem lanes at work, with both ends on the host."""

import asyncio
import os
import time

import numpy as np
import pytest
from support.peers import checked_seq, image, in_thread, is_blocked, write_next
from support.processes import eventually
from support.regions import MIB, BackingFile, verified_seq, write_checksummed

import framelane as fl


def read_all(parent, address, **options):
    with fl.Reader(address, **options) as reader:
        return [verified_seq(frame) for frame in reader]


def test_fifo_readers_get_every_frame_and_latest_ones_whole_frames(region, spawn):
    copying = spawn(read_all, region.ivshmem)
    viewing = spawn(read_all, region.ivshmem, copy=False)
    latest = spawn(read_all, region.ivshmem, mode="latest")
    with fl.Writer(region.ivshmem) as writer:
        writer.wait_for_readers(3, timeout=20)
        for seq in range(1, 301):
            write_checksummed(writer, seq)
    assert copying.result() == viewing.result() == list(range(1, 301))
    seen = latest.result()
    assert seen == sorted(set(seen))
    assert seen[-1] == 300


def test_the_first_mib_is_never_written(region):
    theirs = np.random.default_rng(0).bytes(MIB)
    region.put(0, theirs)
    with fl.Writer(region.ivshmem) as writer, fl.Reader(region.ivshmem) as reader:
        write_next(writer)
        assert checked_seq(reader.read(10)) == 1
    assert region.get(0, MIB) == theirs


def test_drafts_named_arrays_and_large_meta_cross(region):
    with fl.Writer(region.ivshmem) as writer, fl.Reader(region.ivshmem) as reader:
        with writer.loan({"y": ((4, 6), "uint8"), "depth": ((3,), "float32")}) as draft:
            draft["y"][...], draft["depth"][...] = 7, 0.5
            draft.meta, draft.timestamp_ns = {"note": "x" * 5000}, 42
        frame = reader.read(10)
    assert (frame["y"] == 7).all()
    assert frame["depth"].tolist() == [0.5] * 3
    assert (frame.meta, frame.timestamp_ns) == ({"note": "x" * 5000}, 42)


def test_copies_outlast_the_lane_and_views_say_that_they_do_not(region):
    writer = fl.Writer(region.ivshmem)
    with fl.Reader(region.ivshmem) as copying, fl.Reader(region.ivshmem, copy=False) as viewing:
        write_next(writer)
        copy, view = copying.read(10), viewing.read(10)
        assert [r.held for r in writer.stats().readers] == [0, 1]
        writer.close()
        assert view.valid()
        with fl.Writer(region.ivshmem) as successor:
            successor.write(image(99))
        assert (view.array == 99).all()
        assert not view.valid()
    assert copy.valid()
    assert checked_seq(copy) == 1


def test_frames_of_socket_lanes_are_always_valid():
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        write_next(writer)
        frame = reader.read(10)
    assert frame.valid()


def test_a_full_region_makes_the_writer_wait(region):
    shape = (2 * MIB,)
    with fl.Writer(region.ivshmem) as writer, fl.Reader(region.ivshmem) as reader:
        assert [write_next(writer, shape) for _ in range(2)] == [1, 2]
        with pytest.raises(fl.Timeout, match="fill the region"):
            write_next(writer, shape, timeout=0.05)
        third = in_thread(write_next, writer, shape)
        assert is_blocked(third)
        assert [checked_seq(reader.read(10)) for _ in range(3)] == [1, 2, 3]


def test_frames_of_any_size_up_to_a_third_of_the_room_keep_flowing(region):
    with fl.Writer(region.ivshmem) as writer, fl.Reader(region.ivshmem) as reader:
        for size in np.random.default_rng(1).integers(0, 1600 << 10, 150):
            seq = write_next(writer, (size,))
            assert checked_seq(reader.read(10)) == seq


def test_a_latest_reader_starts_with_the_newest_frame_and_counts_gaps(region):
    with fl.Writer(region.ivshmem) as writer:
        write_next(writer)
        with fl.Reader(region.ivshmem, mode="latest", name="viewer", latency_us=9) as reader:
            assert checked_seq(reader.read(10)) == 1
            before = time.monotonic_ns()
            for _ in range(50):
                write_next(writer, timeout=0)
            assert 0 < reader.stats().behind_s < 20
            frame = reader.read(10)
            assert (checked_seq(frame), frame.dropped, reader.stats().dropped) == (51, 49, 49)
            assert before <= frame.timestamp_ns <= time.monotonic_ns()
            (seen,) = writer.stats().readers
            assert (seen.name, seen.latency_us, seen.received) == ("viewer", 9, 2)
        eventually(lambda: not writer.stats().readers)


def test_wait_and_asyncio_notice_frames_and_room(region):
    async def stream(writer, reader):
        async def produce():
            for seq in range(1, 21):
                await writer.awrite(image(seq), timeout=10)
            writer.close()

        producer = asyncio.create_task(produce())
        seen = [checked_seq(frame) async for frame in reader]
        await producer
        return seen

    with fl.Reader(region.ivshmem, wait=False, depth=1) as reader:
        assert fl.wait([reader], 0.02) == []
        ready = in_thread(fl.wait, [reader], 20)
        with fl.Writer(region.ivshmem) as writer:
            writer.wait_for_readers(timeout=10)
            assert asyncio.run(stream(writer, reader)) == list(range(1, 21))
        assert ready.result(20) == [reader]


def test_a_reader_waits_for_a_backing_file_that_is_not_there_yet(tmp_path):
    with fl.Reader(f"ivshmem:{tmp_path}/bar", wait=False) as reader:
        with fl.Writer(BackingFile(tmp_path / "bar").ivshmem) as writer:
            writer.wait_for_readers(timeout=10)
            write_next(writer)
        assert [checked_seq(frame) for frame in reader] == [1]


def test_a_fork_leaves_its_parents_ends_alone(region, spawn):
    assert spawn(fork_between_frames, region.ivshmem).result() == [1, 2]


def fork_between_frames(parent, address):
    with fl.Writer(address) as writer, fl.Reader(address) as reader:
        write_next(writer)
        if (pid := os.fork()) == 0:
            reader.close()
            writer.close()
            os._exit(0)
        os.waitpid(pid, 0)
        time.sleep(0.1)  # Some beats, in which a lost seat would be noticed.
        write_next(writer)
        return [checked_seq(reader.read(10)) for _ in range(2)]
