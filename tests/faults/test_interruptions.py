"""Ctrl-C, and close() from another thread, end any wait and lose nothing."""

import asyncio
import contextlib
import os
import random
import signal
import statistics
import threading
import time

import pytest
from support.peers import SHAPE, checked_seq, image, in_thread, is_blocked, write_next
from support.processes import DEADLINE_S, eventually
from support.regions import BackingFile
from support.resources import descriptors

import framelane as fl

READER_WAITS = {
    "read": lambda reader: reader.read(),
    "next": next,
    "aread": lambda reader: asyncio.run(reader.aread()),
    "wait": lambda reader: fl.wait([reader])[0].read(0),
}
WRITER_WAITS = {
    "write": lambda writer: writer.write(image(0)),
    "write a dict": lambda writer: writer.write({"y": image(0)}),
    "loan": lambda writer: writer.loan(SHAPE, "uint8"),
    "awrite": lambda writer: asyncio.run(writer.awrite(image(0))),
    "aloan": lambda writer: asyncio.run(writer.aloan(SHAPE, "uint8")),
    "wait_for_readers": lambda writer: writer.wait_for_readers(2),
}


def press_ctrl_c(is_expected):
    assert is_expected.wait(DEADLINE_S)
    time.sleep(0.04)
    pressed = time.monotonic()
    os.kill(os.getpid(), signal.SIGINT)
    return pressed


def assert_answers_ctrl_c(call, *args):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    delays = []
    for _ in range(3):
        pressed = in_thread(press_ctrl_c, is_expected := threading.Event())
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            is_expected.set()
            call(*args)
        delays.append(time.monotonic() - pressed.result(10))
    assert statistics.median(delays) < 0.2


def interrupt_every_wait(parent, device):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam", depth=1) as reader:
        for wait in READER_WAITS.values():
            assert_answers_ctrl_c(wait, reader)
        write_next(writer)
        slots = writer.stats().slots
        for wait in WRITER_WAITS.values():
            assert_answers_ctrl_c(wait, writer)
        assert (writer.stats().frames, writer.stats().slots) == (1, slots)
        assert checked_seq(reader.read(10)) == 1
        assert write_next(writer) == checked_seq(reader.read(10)) == 2
        assert reader.stats().held == 0

        open_files = len(descriptors())
        assert_answers_ctrl_c(fl.Reader, "nobody")
        eventually(lambda: len(descriptors()) <= open_files)


def test_ctrl_c_ends_every_blocking_call_and_loses_nothing(spawn, device):
    spawn(interrupt_every_wait, device).result()


def interrupt_anywhere(step):
    """After each interruption, another thread must be able to take a whole step."""

    def interrupt(*_):
        has_struck.set()  # Within a finalizer, the error is ignored.
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    chance = random.Random(1)
    for _ in range(600):
        has_struck = threading.Event()
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(10e-6, 400e-6))
            while not has_struck.is_set():
                step()
        in_thread(step).result(20)


def interrupt_an_alignment(parent, mode):
    with fl.Writer("cam") as writer, fl.Reader("cam", mode=mode) as reader:
        aligned = fl.align(reader, tolerance=0)
        interrupt_anywhere(lambda: (writer.write(b"x"), next(aligned)))


@pytest.mark.parametrize("mode", ["fifo", "latest"])
def test_ctrl_c_at_any_instruction_leaves_an_alignment_working(spawn, mode):
    spawn(interrupt_an_alignment, mode).result()


def interrupt_fmvk(parent, address):
    pixels = image(0, (2, 2, 4))
    with fl.Writer(address) as writer, fl.Reader(address, wait=False) as reader:
        interrupt_anywhere(lambda: (writer.write(pixels), reader.read(), reader.stats()))


def test_ctrl_c_at_any_instruction_leaves_an_fmvk_lane_working(spawn, tmp_path):
    spawn(interrupt_fmvk, BackingFile(tmp_path / "bar").fmvk).result()


@pytest.mark.parametrize("wait", READER_WAITS)
@pytest.mark.parametrize("has_writer", [True, False])
def test_closing_a_reader_ends_every_thread_that_waits_on_it(device, wait, has_writer):
    with fl.Writer("cam" if has_writer else "other", device=device):
        reader = fl.Reader("cam", wait=has_writer)
        waits = [in_thread(READER_WAITS[wait], reader) for _ in range(3)]
        assert is_blocked(waits[-1])
        reader.close()
        assert [type(wait.exception(5)) for wait in waits] == [fl.Closed] * 3


@pytest.mark.parametrize("wait", WRITER_WAITS)
def test_closing_a_writer_ends_every_thread_that_waits_on_it(device, wait):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam", depth=1) as reader:
        write_next(writer)
        waits = [in_thread(WRITER_WAITS[wait], writer) for _ in range(3)]
        assert is_blocked(waits[-1])
        writer.close()
        assert [type(wait.exception(5)) for wait in waits] == [fl.Closed] * 3
        assert [checked_seq(frame) for frame in reader] == [1]


@pytest.mark.parametrize("wait", READER_WAITS)
def test_the_end_of_a_lane_reaches_every_thread_that_waits_on_it(wait):
    for _ in range(10):
        with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
            waits = [in_thread(READER_WAITS[wait], reader) for _ in range(4)]
            time.sleep(0.01)
            writer.close()
            assert all(isinstance(w.exception(5), fl.EndOfStream | StopIteration) for w in waits)
