"""Kills, pauses and restarts, where only heartbeats tell of them."""

import contextlib
import ctypes
import fcntl
import itertools
import os
import time

import pytest
from support.peers import SHAPE, checked_seq, have_written, in_thread, start_writer, write_next
from support.processes import DEADLINE_S, eventually, wait_to_be_killed
from support.regions import (
    MIB,
    OWNER_KERNEL,
    REPLACED_WRITERS,
    BackingFile,
    verified_seq,
    write_checksummed,
)

import framelane as fl

pytestmark = pytest.mark.slow

SHORT_S = 0.5


def stream_for_ever(parent, address):
    with fl.Writer(address) as writer:
        writer.wait_for_readers(timeout=20)
        for seq in itertools.count(1):
            write_checksummed(writer, seq)


def test_a_killed_writer_is_reported_after_its_finished_frames(region, spawn, patience):
    child = start_writer(spawn, address=region.ivshmem)
    patience(SHORT_S)
    with fl.Reader(region.ivshmem) as reader:
        have_written(child, 3)
        child.kill()
        eventually(lambda: not reader.stats().attached)
        assert [checked_seq(reader.read(10)) for _ in range(3)] == [1, 2, 3]
        with pytest.raises(fl.PeerDied, match="silent"):
            reader.read(10)


@pytest.mark.parametrize("new_file", [False, True])
def test_a_reader_goes_on_with_the_next_writer(region, spawn, patience, new_file):
    child = spawn(stream_for_ever, region.ivshmem)
    patience(SHORT_S)
    with fl.Reader(region.ivshmem, reconnect=True) as reader:
        old = [reader.read(20) for _ in range(5)][-1]
        child.kill()
        if new_file:
            os.unlink(region.path)
            BackingFile(region.path)
        spawn(stream_for_ever, region.ivshmem)
        while (frame := reader.read(20)).epoch == old.epoch:
            assert verified_seq(frame) == old.seq + 1
            old = frame
        assert verified_seq(frame) == 1


@pytest.mark.parametrize("killed", [False, True])
def test_a_frame_left_in_the_region_is_never_read(region, spawn, patience, killed):
    child = start_writer(spawn, address=region.ivshmem)
    with fl.Reader(region.ivshmem):
        have_written(child, 2)
    child.kill() if killed else (child.send(None), child.result())
    with pytest.raises(fl.Timeout, match="no live writer"):
        fl.Reader(region.ivshmem, mode="latest", connect_timeout=0.1)
    patience(SHORT_S)
    with fl.Writer(region.ivshmem), fl.Reader(region.ivshmem, mode="latest") as reader:
        assert fl.wait([reader], 0.05) == []


def test_a_new_writer_ends_the_old_stream_truthfully(region):
    writer = fl.Writer(region.ivshmem)
    with fl.Reader(region.ivshmem) as prompt, fl.Reader(region.ivshmem) as tardy:
        write_next(writer)
        assert checked_seq(prompt.read(10)) == 1
        writer.close()
        with fl.Writer(region.ivshmem) as successor:
            write_next(successor)
            with pytest.raises(fl.EndOfStream):
                prompt.read(10)
            with pytest.raises(fl.PeerDied, match="yet to read"):
                tardy.read(10)


def test_a_paused_writer_keeps_its_name_and_its_reconnecting_readers(region, spawn, patience):
    child = start_writer(spawn, address=region.ivshmem)
    patience(SHORT_S)
    with fl.Reader(region.ivshmem, reconnect=True) as reader:
        have_written(child)
        child.pause()
        eventually(lambda: not reader.stats().attached)
        with pytest.raises(fl.NameInUse):
            fl.Writer(region.ivshmem)
        child.resume()
        have_written(child)
        assert [checked_seq(reader.read(10)) for _ in range(2)] == [1, 2]


def move_to_another_kernel(region):
    """For the region's writer. A guest's locks are not the host's, and its boot has another id."""
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}") == str(region.path):
                fcntl.flock(int(fd), fcntl.LOCK_UN)
    region.put(OWNER_KERNEL, bytes(8))


def write_under_another_kernel(parent, region):
    with fl.Writer(region.ivshmem) as writer:
        move_to_another_kernel(region)
        parent.send()
        parent.receive()
        with pytest.raises(fl.NameInUse, match="another writer took"):
            write_next(writer)


def test_a_writer_across_the_boundary_is_replaced_only_when_silent(region, spawn, patience):
    child = spawn(write_under_another_kernel, region)
    child.receive()
    with pytest.raises(fl.NameInUse, match="live writer"):
        fl.Writer(region.ivshmem)
    child.pause()
    patience(SHORT_S)
    with fl.Writer(region.ivshmem) as writer:
        child.resume()
        child.send()
        child.result()
        patience(30)
        with fl.Reader(region.ivshmem, mode="latest") as reader:
            write_next(writer)
            assert checked_seq(reader.read(10)) == 1
    assert region.get(REPLACED_WRITERS, 8) == bytes(8)  # So the next writer needs no checksums.


@pytest.mark.parametrize("copy", [True, False])
def test_a_frame_that_a_replaced_writer_spoils_is_counted_and_never_shown(
    region, spawn, patience, caplog, copy
):
    child = spawn(write_under_another_kernel, region)
    child.receive()
    child.pause()
    patience(SHORT_S)
    with fl.Writer(region.ivshmem) as writer:
        patience(30)
        with fl.Reader(region.ivshmem, copy=copy) as reader:
            write_next(writer)
            frames = 2 * MIB + 384 * 1024  # Where the first frame lies, and the old writer's did.
            with writer.loan(SHAPE, "uint8") as draft:
                draft.array[...] = 2
                region.put(frames, b"\xee" * MIB)  # What the rest of its memcpy would do.
            frame = reader.read(10)
            assert (checked_seq(frame), frame.dropped, reader.stats().dropped) == (2, 1, 1)
            region.put(frames, b"\xee" * MIB)
            assert checked_seq(frame) == 2
    eventually(lambda: "wrote over it" in caplog.text)


def test_a_draft_that_outlives_its_writer_spoils_nothing(region):
    with fl.Writer(region.ivshmem) as old:
        array = (draft := old.loan(SHAPE, "uint8")).array
    with fl.Writer(region.ivshmem) as writer, fl.Reader(region.ivshmem) as reader:
        write_next(writer)
        array[...] = 0xEE
        assert checked_seq(reader.read(10)) == 1
    draft.discard()


def test_a_writer_killed_under_this_kernel_is_replaced_at_once(region, spawn):
    start_writer(spawn, address=region.ivshmem).kill()
    assert in_thread(lambda: fl.Writer(region.ivshmem).close()).result(10) is None
    assert region.get(REPLACED_WRITERS, 8) == bytes(8)


def keep_the_gil(parent, address):
    with fl.Reader(address) as reader:
        parent.send()
        ctypes.PyDLL(None).usleep(int(3e6 * SHORT_S))
        return [checked_seq(frame) for frame in reader]


def test_a_reader_in_a_long_c_call_is_not_silent(region, spawn, patience):
    child = spawn(keep_the_gil, region.ivshmem)
    patience(SHORT_S)
    with fl.Writer(region.ivshmem) as writer:
        child.receive()
        for _ in range(20):
            write_next(writer)
    assert child.result() == list(range(1, 21))


def test_an_evicted_reader_is_told_so_after_its_writer_has_gone(region, spawn, patience):
    child = spawn(hold_a_view, region.ivshmem, False)
    patience(SHORT_S)
    with fl.Writer(region.ivshmem) as writer:
        writer.wait_for_readers(timeout=20)
        write_next(writer)
        child.receive()
        child.pause()
        eventually(lambda: not writer.stats().readers)
    child.resume()
    child.send()
    child.receive()
    assert "evicted this reader" in child.result()


def hold_a_view(parent, address, reconnect):
    with fl.Reader(address, copy=False, reconnect=reconnect) as reader:
        view = reader.read(20)
        parent.send(view.valid())
        parent.receive()
        parent.send(view.valid())
        try:
            frame = reader.read(20)
        except fl.PeerDied as error:
            return str(error)
        return checked_seq(frame), frame.dropped, frame.valid()


@pytest.mark.parametrize("reconnect", [False, True])
def test_an_evicted_reader_finds_out(region, spawn, patience, reconnect, caplog):
    child = spawn(hold_a_view, region.ivshmem, reconnect)
    patience(1)
    with fl.Writer(region.ivshmem) as writer:
        writer.wait_for_readers(timeout=20)
        write_next(writer)
        assert child.receive() is True
        child.pause()
        for _ in range(19):
            write_next(writer)
        eventually(lambda: "evicted" in caplog.text)
        child.resume()
        child.send()
        assert child.receive() is False
        if reconnect:
            writer.wait_for_readers(timeout=20)
            write_next(writer)
            assert child.result() == (21, 19, True)
        else:
            assert "evicted this reader" in child.result()


def read_until_evicted(parent, address):
    with fl.Reader(address, mode="latest", reconnect=True) as reader:
        parent.send()
        while not parent.has_message():
            with contextlib.suppress(fl.Timeout):
                checked_seq(reader.read(0.05))
        return reader.stats().received


def test_a_copy_that_was_overwritten_is_never_handed_out(region, spawn, patience):
    """The reader spends most of its time on frames, so some pause finds it within a copy."""
    child = spawn(read_until_evicted, region.ivshmem)
    patience(0.1)
    with fl.Writer(region.ivshmem) as writer:

        def is_being_read():
            """A reader is listed once it has a grant, which it takes only at its next beat."""
            write_next(writer, (MIB,))
            return any(reader.received for reader in writer.stats().readers)

        child.receive()
        for _ in range(6):
            eventually(is_being_read, DEADLINE_S)
            for _ in range(30):
                write_next(writer, (MIB,))
            child.pause()
            while writer.stats().readers:
                write_next(writer, (MIB,))
            for _ in range(5):
                write_next(writer, (MIB,))
            child.resume()
        child.send()
        assert child.result() > 0


def test_a_slow_reader_is_not_a_silent_one(region, patience):
    patience(SHORT_S)
    with fl.Writer(region.ivshmem) as writer, fl.Reader(region.ivshmem) as reader:
        write_next(writer)
        time.sleep(2 * SHORT_S)
        assert checked_seq(reader.read(10)) == 1


def take_every_seat(parent, address):
    readers = [fl.Reader(address, wait=False) for _ in range(32)]
    eventually(lambda: all(reader.stats().attached for reader in readers))
    with pytest.raises(fl.LimitExceeded, match="at most 32 readers"):
        fl.Reader(address)
    parent.send()
    wait_to_be_killed()


def test_the_seats_of_killed_readers_are_used_again(region, spawn, patience):
    child = spawn(take_every_seat, region.ivshmem)
    patience(1)
    with fl.Writer(region.ivshmem) as writer:
        child.receive()
        child.kill()
        eventually(lambda: not writer.stats().readers)
        with fl.Reader(region.ivshmem) as reader:
            write_next(writer)
            assert checked_seq(reader.read(10)) == 1
