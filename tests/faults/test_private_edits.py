"""An in-place edit of a host frame works, and nobody else sees it."""

import ctypes
import faulthandler
import os
import resource
import signal
import threading
import time

import numpy as np
import pytest
from support.arrays import overwrite
from support.peers import SHAPE, checked_seq, write_next
from support.programs import Program
from support.regions import BackingFile
from support.resources import mapped_bytes, private_bytes

import framelane as fl

SHAPES = [SHAPE, (10,)]  # Small frames share pages.


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("take", ["from_dlpack", "from_numpy"])
def test_torch_edits_a_frame_privately(torch, shape, take):
    with fl.Writer("cam") as writer, fl.Reader("cam") as editor, fl.Reader("cam") as other:
        for seq in range(1, 30):
            write_next(writer, shape)
            frame = editor.read(10)
            assert checked_seq(frame) == seq
            getattr(torch, take)(frame.array).add_(100)
            assert not frame.array.flags.writeable
            assert (frame.copy() == seq + 100).all()
            assert checked_seq(other.read(10)) == seq


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("address", ["cam", "ivshmem"])
def test_edits_stay_with_their_frame_while_its_neighbours_are_reused(shape, address, tmp_path):
    address = BackingFile(tmp_path / "bar").ivshmem if address == "ivshmem" else address
    rng = np.random.default_rng(0)
    with fl.Writer(address) as writer, fl.Reader(address, copy=False) as reader:
        held = {}
        for seq in range(1, 1000):
            write_next(writer, shape)
            held[reader.read(10)] = seq % 251
            frames = list(held)
            if rng.random() < 0.2:
                held[edited := frames[rng.integers(len(frames))]] = 255
                overwrite(edited.array)
                del edited
            assert all((frame.array == value).all() for frame, value in held.items())
            while held and (len(held) > 5 or rng.random() < 0.45):
                del held[list(held)[rng.integers(len(held))]]


def edit_many_frames(parent):
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        sizes = []
        for _ in range(2):
            for _ in range(100):
                write_next(writer)
                overwrite(reader.read(10).array)
            sizes.append((private_bytes(), mapped_bytes()))
    assert sizes[1][0] - sizes[0][0] < 512 << 10
    assert sizes[1][1] == sizes[0][1]


def test_edits_leave_no_memory_behind(spawn):
    spawn(edit_many_frames).result()


def test_threads_may_begin_to_edit_at_once():
    def edit(part):
        start.wait()
        overwrite(part)

    start = threading.Barrier(4)
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        for seq in range(1, 50):
            write_next(writer)
            with reader.read(10) as frame:
                assert checked_seq(frame) == seq
                threads = [
                    threading.Thread(target=edit, args=[p]) for p in np.split(frame.array, 4)
                ]
                [thread.start() for thread in threads]
                [thread.join() for thread in threads]
                assert (frame.array == 255).all()


def test_an_edited_frame_is_forwarded_as_edited():
    with (
        fl.Writer("cam") as writer,
        fl.Reader("cam") as reader,
        fl.Writer("next") as onward,
        fl.Reader("next") as last,
    ):
        onward.write(np.zeros(1))
        last.read(10)
        writer.write(np.zeros(4, "int32"))
        frame = reader.read(10)
        ctypes.c_int32.from_address(frame.array.ctypes.data).value = 7
        onward.write(frame)
        assert last.read(10).array.tolist() == [7, 0, 0, 0]


def edit_then_crash(parent, faulthandler_comes, crash):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if faulthandler_comes == "first":
        faulthandler.enable()
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        write_next(writer)
        frame = reader.read(10)
        if faulthandler_comes in ("between reads", "last"):
            faulthandler.enable()
        if faulthandler_comes == "between reads":
            time.sleep(0.05)
            write_next(writer)
            frame = reader.read(10)
        overwrite(frame.array)
        parent.send(frame.array.min())
        os.write(2, b"edited\n")
        ctypes.string_at(8) if crash == "fault" else os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(20)


@pytest.mark.parametrize(
    ("faulthandler_comes", "crash"),
    [
        ("never", "fault"),
        ("never", "signal"),
        ("first", "fault"),
        ("between reads", "fault"),
        ("last", "fault"),
    ],
)
def test_real_crashes_still_reach_other_handlers_and_end_the_process(faulthandler_comes, crash):
    with Program(edit_then_crash, faulthandler_comes, crash) as program:
        assert program.receive() == 255
        status, errors = program.outcome(10)
    assert status == -signal.SIGSEGV
    before, after = errors.split("edited\n")
    if faulthandler_comes != "last":  # It then reports the edit, which goes on all the same.
        assert before == ""
        assert ("Fatal Python error" in after) == (faulthandler_comes != "never")


def edit_a_read_only_memory(parent):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with fl.Memory.create(100) as memory:
        overwrite(fl.Memory.from_fd(memory.fileno(), 100).array(100, "uint8"))


def test_a_write_to_a_read_only_memory_says_why_it_crashes():
    with Program(edit_a_read_only_memory) as program:
        status, errors = program.outcome()
    assert status == -signal.SIGSEGV
    assert "writable=True" in errors
