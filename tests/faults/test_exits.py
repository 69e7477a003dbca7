"""Ends that nobody closes, and threads that are still at work when the interpreter exits."""

import gc
import sys
import time

import pytest
from support.peers import checked_seq, in_thread, is_blocked, write_next
from support.processes import eventually
from support.programs import Program

import framelane as fl


def test_a_collected_writer_closes_and_a_collected_reader_leaves(device):
    writer = fl.Writer("cam", device=device)
    with fl.Reader("cam") as reader:
        forgotten = fl.Reader("cam")
        write_next(writer)
        frame = forgotten.read(10)
        del forgotten
        eventually(lambda writer=writer: len(writer.stats().readers) == 1)
        del writer
        gc.collect()
        assert [checked_seq(frame) for frame in reader] == [checked_seq(frame)]
    fl.Writer("cam").close()


def write_and_never_close(parent, device, error):
    writer = fl.Writer("cam", device=device)
    writer.wait_for_readers(timeout=20)
    write_next(writer)
    if error is not None:
        raise error
    return writer


@pytest.mark.parametrize(
    ("error", "ending"),
    [
        (None, fl.EndOfStream),
        (SystemExit(0), fl.EndOfStream),
        (SystemExit(3), fl.PeerDied),
        (KeyboardInterrupt(), fl.EndOfStream),
        (RuntimeError("a bug"), fl.PeerDied),
    ],
)
def test_how_the_program_exits_decides_the_ending_of_an_open_lane(device, error, ending):
    with Program(write_and_never_close, device, error) as program, fl.Reader("cam") as reader:
        errors = program.outcome()[1]
        assert checked_seq(reader.read(10)) == 1
        with pytest.raises(ending):
            reader.read(10)
    assert "framelane/lane" not in errors


class SlowToGo:
    """Keeps the interpreter exiting for long enough that sleeping threads wake up in it."""

    def __del__(self, sleep=time.sleep):
        sleep(0.25)


def exit_with_daemon_threads(parent, device):
    def write_for_ever():
        while True:
            write_next(busy, (1000 << busy.stats().frames % 9,))

    idle, busy = fl.Writer("idle", device=device), fl.Writer("busy", device=device)
    waits = [
        in_thread(fl.Reader("cam").read),
        in_thread(fl.wait, [fl.Reader("cam")]),
        in_thread(fl.Reader, "nobody"),
        in_thread(idle.wait_for_readers),
        in_thread(lambda: [checked_seq(frame) for frame in fl.Reader("busy")]),
        in_thread(write_for_ever),
    ]
    assert all(map(is_blocked, waits))
    sys.slow_to_go = SlowToGo()


def test_daemon_threads_in_a_lane_do_not_spoil_the_exit(device):
    with fl.Writer("cam", device=device), Program(exit_with_daemon_threads, device) as program:
        assert program.outcome() == (0, "")


def leave_a_generator_open(parent):
    def frames():
        with fl.Reader("cam", mode="latest") as reader:
            yield from reader

    generator = frames()
    parent.send(checked_seq(next(generator)))
    return generator


def test_a_reader_can_be_closed_while_the_interpreter_exits(device):
    with fl.Writer("cam", device=device) as writer, Program(leave_a_generator_open) as program:
        write_next(writer)
        assert program.receive() == 1
        assert program.outcome(10) == (0, "")


_left_open = []


def leave_a_writer_open(parent):
    _left_open.append(fl.Writer("cam"))
    _left_open[0].wait_for_readers(timeout=30)
    _left_open[0].write(b"x")


def test_a_multiprocessing_child_that_ends_well_closes_its_writer(spawn):
    child = spawn(leave_a_writer_open)
    with fl.Reader("cam") as reader:
        assert [frame.seq for frame in reader] == [1]
    child.result()
