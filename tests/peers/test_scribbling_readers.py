"""A reader can write only to its own page, and the writer believes none of that unchecked."""

import ctypes
import errno
import mmap
import os
import random

import pytest
from peers.faulty import (
    CURSOR,
    MARKS,
    PAGE_SIZE,
    READER_NAP,
    RECEIVED,
    FaultyReader,
    store,
)
from peers.messages import (
    FIFO,
    LATEST,
)
from support.arrays import assert_same, pattern

import framelane as fl
from framelane import _native


@pytest.mark.parametrize("mode", [FIFO, LATEST])
@pytest.mark.parametrize("cursor", [1, 1000, (1 << 64) - 1], ids=["behind", "ahead", "wrapping"])
def test_a_reader_with_an_impossible_cursor_is_dropped(lane, faulty, mode, cursor):
    store(faulty.join(mode=mode).page, CURSOR, cursor)
    lane.carry()  # More than its depth.
    lane.assert_drops(faulty, "impossible cursor")


@pytest.mark.parametrize("seed", range(3))
def test_a_page_full_of_noise_drops_the_reader(lane, faulty, seed):
    faulty.join(max_held=_native.MAX_HELD)
    faulty.page[:] = random.Random(seed).randbytes(PAGE_SIZE)
    lane.carry()
    lane.assert_drops(faulty, "impossible cursor")


def test_scribbled_marks_hold_no_more_than_max_held_slots_and_free_none(lane):
    rng = random.Random(1)
    lane.writer.write(pattern(0, (8, 8)))
    kept, slots = lane.reader.read(5).array, lane.writer.stats().slots
    with FaultyReader() as faulty:
        faulty.join(mode=LATEST, max_held=4)
        for _ in range(2 * slots):
            head = lane.writer.stats().frames
            for offset in (READER_NAP, RECEIVED, *range(MARKS, MARKS + 8 * 64, 8)):
                store(faulty.page, offset, rng.choice([rng.getrandbits(64), rng.randint(0, head)]))
            lane.carry(1)
        stats = lane.writer.stats()

    assert stats.slots == slots
    assert stats.readers[1].held <= 4
    assert stats.readers[1].received <= stats.frames
    assert_same(kept, pattern(0, (8, 8)))


@pytest.mark.parametrize("size", [0, 1 << 30])
def test_a_reader_cannot_resize_its_page_under_the_writer(lane, faulty, size):
    with pytest.raises(PermissionError):
        os.ftruncate(faulty.join(mode=LATEST).page_fd, size)
    lane.carry()


@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize("target", ["control", "block"])
def test_a_reader_cannot_change_the_writers_memory(lane, faulty, target, reopened):
    faulty.join(mode=LATEST)
    _, (block_fd,) = faulty.receive()
    fd = {"control": faulty.control_fd, "block": block_fd}[target]
    if reopened:
        fd = faulty.own(os.open(f"/proc/self/fd/{fd}", os.O_RDWR))
    size = os.fstat(fd).st_size
    before = os.pread(fd, size, 0)

    with pytest.raises(PermissionError):
        mmap.mmap(fd, size)
    with pytest.raises(PermissionError):
        os.pwrite(fd, b"x", 0)
    with pytest.raises(PermissionError):
        os.ftruncate(fd, 0)
    with pytest.raises(fl.AccessDenied):
        fl.Memory.from_fd(fd, size, writable=True)
    libc = ctypes.CDLL(None, use_errno=True)
    punch_hole = 3
    assert libc.fallocate(fd, punch_hole, ctypes.c_long(0), ctypes.c_long(size)) == -1
    assert ctypes.get_errno() == errno.EPERM
    read_only = fl.Memory.from_fd(fd, size).array(size, "uint8")
    address = ctypes.c_void_p(read_only.ctypes.data)
    assert libc.mprotect(address, ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE) == -1
    assert ctypes.get_errno() == errno.EACCES

    assert read_only.tobytes() == before
    lane.carry()
