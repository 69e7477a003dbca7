"""A fork inherits no end of a lane, and disturbs none. Its views keep their content."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import time

import pytest
from support.arrays import values_in
from support.peers import SHAPE, checked_seq, image, in_thread, is_blocked, write_next
from support.processes import eventually, wait_to_be_killed
from support.programs import Program

import framelane as fl


def exit_status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fork_and_misuse(parent, device):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:
        write_next(writer)
        held, draft = reader.read(10), writer.loan(SHAPE, "uint8")
        write_next(writer)
        if (pid := os.fork()) == 0:
            for call in (
                reader.read,
                lambda: asyncio.run(reader.aread()),
                lambda: writer.write(b"x"),
                lambda: writer.loan(1, "uint8"),
                lambda: asyncio.run(writer.awrite(b"x")),
                writer.wait_for_readers,
                writer.stats,
                draft.publish,
            ):
                with pytest.raises(fl.Closed, match="fork"):
                    call()
            assert fl.wait([reader]) == [reader]
            held.release()
            if device == "cpu":
                sys.exit()  # Through the with block, the exit handlers and the finalizers.
            writer.close()
            reader.close()
            os._exit(0)  # CUDA's own exit handlers must not run in a fork.
        assert exit_status(pid) == 0
        for seq in range(2, 30):
            assert checked_seq(reader.read(10)) == seq
            write_next(writer)
        assert checked_seq(held) == 1
        assert [lane.pid for lane in fl.lanes()] == [os.getpid()]


def test_a_fork_gets_closed_and_its_exit_leaves_the_parent_untouched(device):
    with Program(fork_and_misuse, device) as program:
        assert program.outcome()[0] == 0


def fork_and_linger(parent):
    if (pid := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    parent.send(pid)
    wait_to_be_killed()


@contextlib.contextmanager
def lingering_fork_of(child):
    pid = child.receive()
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)  # This raises if it did not outlive its parent.


def write_then_fork(parent, device):
    with fl.Writer("cam", device=device) as writer:
        writer.wait_for_readers(timeout=20)
        write_next(writer)
        fork_and_linger(parent)


def test_a_writers_death_is_noticed_while_its_fork_lives(spawn, device):
    victim = spawn(write_then_fork, device)
    with fl.Reader("cam") as reader, lingering_fork_of(victim):
        victim.kill()
        assert checked_seq(reader.read(10)) == 1
        with pytest.raises(fl.PeerDied):
            reader.read(10)
        with fl.Writer("cam") as successor:
            assert successor.write(image(1)) == 1


def read_then_fork(parent):
    with fl.Reader("cam", depth=1) as reader, reader.read(20):
        fork_and_linger(parent)


def test_a_readers_death_is_noticed_while_its_fork_lives(spawn, device):
    victim = spawn(read_then_fork)
    with fl.Writer("cam", device=device) as writer:
        writer.wait_for_readers(timeout=20)
        write_next(writer)
        with lingering_fork_of(victim):
            write_next(writer)
            written = in_thread(write_next, writer)
            assert is_blocked(written)
            victim.kill()
            assert written.result(10) == 3
            eventually(lambda: not writer.stats().readers)


def fork_amid_traffic(parent):
    def write_changing_shapes():
        while not finished:
            write_next(writer, (1000 << writer.stats().frames // 20 % 9,))
        writer.close()

    finished = False
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        read = in_thread(lambda: [checked_seq(frame) for frame in reader])
        written = in_thread(write_changing_shapes)
        for _ in range(20):
            if (pid := os.fork()) == 0:
                signal.alarm(20)
                with fl.Reader("cam", mode="latest") as own, fl.Writer("other") as other:
                    other.write(own.read(10))
                os._exit(0)
            assert exit_status(pid) == 0
        finished = True
        written.result(10)
        assert read.result(10) == list(range(1, writer.stats().frames + 1))


def test_forks_amid_traffic_can_open_lanes_of_their_own(spawn):
    spawn(fork_amid_traffic).result()


def in_fork(function, *args):
    """Forks now. The result is a function that lets the child go on, and returns what it made."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(theirs.recv() or function(*args)))
    child.start()

    def finish():
        ours.send(None)
        child.join(20)
        assert child.exitcode == 0
        return ours.recv()

    return finish


def pass_views_to_forks(parent, shape, mode, max_bytes):
    with fl.Writer("cam", max_bytes=max_bytes) as writer, fl.Reader("cam", mode=mode) as reader:
        forks = []
        for _ in range(12):  # More than max_held, toward which a fork's views do not count.
            write_next(writer, shape)
            forks.append(in_fork(values_in, reader.read(10).array))
        for _ in range(300):
            assert write_next(writer, shape) == checked_seq(reader.read(10))
        assert [finish() for finish in forks] == [[seq] for seq in range(1, 13)]
        eventually(lambda: writer.stats().pool_bytes < 1 << 20)


@pytest.mark.parametrize(
    ("shape", "mode", "max_bytes"),
    [(SHAPE, "fifo", None), ((64,), "latest", None), (SHAPE, "fifo", 2 * 256 * 256 * 3)],
)
def test_a_view_that_a_fork_inherits_keeps_its_content(spawn, shape, mode, max_bytes):
    spawn(pass_views_to_forks, shape, mode, max_bytes).result()


def fork_then_close_the_reader(parent):
    with fl.Writer("cam") as writer:
        with fl.Reader("cam") as reader:
            write_next(writer)
            finish = in_fork(values_in, reader.read(10).array)
        eventually(lambda: not writer.stats().readers)
        for _ in range(10):
            write_next(writer)
        assert finish() == [1]


def test_a_forks_view_outlasts_the_reader_that_released_it(spawn):
    spawn(fork_then_close_the_reader).result()


def pass_drafts_to_forks(parent):
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        with writer.loan(SHAPE, "uint8") as draft:
            in_fork(draft.array.fill, 1)()
            write_late = in_fork(lambda inherited: inherited.array.fill(9), draft)
        frame = reader.read(10)
        write_late()
        assert checked_seq(frame) == 1

        with writer.loan(SHAPE, "uint8") as draft:
            draft.array[...] = 2
        read_late = in_fork(values_in, draft.array)
        del draft
        for _ in range(10):
            reader.read(10)
            write_next(writer)
        assert read_late() == [2]


def test_a_fork_may_fill_a_draft_but_not_change_it_once_published(spawn):
    spawn(pass_drafts_to_forks).result()
