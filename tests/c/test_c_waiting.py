"""Timeouts, interrupts, event loops and waiting for many readers."""

import select
import time

import numpy as np
import pytest
from libframelane import DEADLINE_NS, FOREVER, NO_WAIT, RECONNECT, CError
from support.peers import in_thread, is_blocked
from support.processes import DEADLINE_S, eventually

ROW = np.arange(100)


@pytest.fixture(params=["read", "wait", "write", "loan", "wait_for_readers"])
def blocking(request, lib, address):
    """A call that has to wait, given its timeout, and the function that interrupts it."""
    writer, reader = lib.writer(address), lib.reader(address, depth=1)
    if request.param in ("read", "wait"):
        idle = lib.reader("idle", flags=NO_WAIT)
        calls = {"read": lambda ns: lib.read(reader, ns)}
        calls["wait"] = lambda ns: lib.ready([idle, reader], ns)
        return calls[request.param], lambda: lib.reader_interrupt(reader)
    lib.write(writer, ROW)
    calls = {
        "write": lambda ns: lib.write(writer, ROW, ns),
        "loan": lambda ns: lib.loan(writer, ROW, ns),
        "wait_for_readers": lambda ns: lib.writer_wait_for_readers(writer, 2, ns),
    }
    return calls[request.param], lambda: lib.writer_interrupt(writer)


def test_a_call_waits_out_its_timeout(blocking):
    call, _ = blocking
    for timeout_ns in 0, 10_000_000:
        began = time.monotonic_ns()
        with pytest.raises(CError, match="TIMEOUT"):
            call(timeout_ns)
        assert time.monotonic_ns() - began >= timeout_ns
    with pytest.raises(CError, match="INVALID: a timeout"):
        call(-2)


@pytest.mark.parametrize("timeout_ns", [FOREVER, 2**63 - 2])
def test_an_interrupt_ends_one_wait(blocking, timeout_ns):
    call, interrupt = blocking
    waiting = in_thread(call, timeout_ns)
    was_blocked = is_blocked(waiting)
    interrupt()
    with pytest.raises(CError, match="INTERRUPTED"):
        waiting.result(DEADLINE_S)
    assert was_blocked
    with pytest.raises(CError, match="TIMEOUT"):
        call(1_000_000)


def test_an_early_interrupt_is_kept_for_the_next_call_that_waits(blocking):
    call, interrupt = blocking
    interrupt()
    with pytest.raises(CError, match="TIMEOUT"):
        call(0)
    with pytest.raises(CError, match="INTERRUPTED"):
        call(DEADLINE_NS)


def test_an_interrupt_loses_no_frame(lib, address):
    writer, reader = lib.writer(address), lib.reader(address)
    lib.reader_interrupt(reader)
    lib.writer_interrupt(writer)
    assert lib.write(writer, ROW) == 1
    assert np.array_equal(lib.read_copy(reader), ROW)


def test_opening_a_reader_times_out_without_a_writer(lib, address):
    with pytest.raises(CError, match="TIMEOUT: could not join"):
        lib.reader(address, connect_timeout_ns=1_000_000)


def test_holding_too_many_frames_consumes_nothing(lib):
    writer, reader = lib.writer(), lib.reader(max_held=2)
    for value in range(3):
        lib.write(writer, ROW + value)
    first, second = lib.read(reader), lib.read(reader)
    with pytest.raises(CError, match="LIMIT_EXCEEDED"):
        lib.read(reader)
    lib.frame_release(first, None)
    assert lib.read_copy(reader)[0] == 2
    lib.frame_release(second, None)


def test_only_the_last_release_returns_the_slot(lib):
    writer, reader = lib.writer(max_bytes=2 * ROW.nbytes), lib.reader()
    lib.write(writer, ROW)
    lib.write(writer, ROW)
    frame = lib.read(reader)
    lib.frame_retain(frame)
    in_thread(lib.frame_release, frame, None).result(DEADLINE_S)
    waiting = in_thread(lib.write, writer, ROW)
    was_blocked = is_blocked(waiting)
    in_thread(lib.frame_release, frame, None).result(DEADLINE_S)
    assert (was_blocked, waiting.result(DEADLINE_S)) == (True, 3)


def test_wait_tells_which_readers_have_a_frame_or_have_ended(lib, region):
    addresses = "a", "b", region
    writers, readers = list(map(lib.writer, addresses)), list(map(lib.reader, addresses))
    for index in 1, 2:
        waiting = in_thread(lib.ready, readers)
        assert is_blocked(waiting)
        lib.write(writers[index], ROW)
        assert waiting.result(DEADLINE_S) == [i == index for i in range(3)]
        assert np.array_equal(lib.read_copy(readers[index], 0), ROW)
    lib.close(writers[0])
    lib.write(writers[1], ROW)
    assert lib.ready(readers, 0) == [1, 1, 0]
    with pytest.raises(CError, match="INVALID"):
        lib.ready([])


def is_readable(fd, timeout=0):
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return [events for _, events in poll.poll(1000 * timeout)] == [select.POLLIN]


def event_loop(lib, reader, count):
    """The first values of the next `count` frames, or of fewer and then how the lane ended."""
    seen = []
    while len(seen) < count:
        try:
            seen.append(lib.read_copy(reader, 0)[0])
        except CError as error:
            if not str(error).startswith("TIMEOUT"):
                return [*seen, str(error).partition(":")[0]]
            assert is_readable(lib.reader_fd(reader), 20)
    return seen


@pytest.mark.parametrize("ending", ["END_OF_STREAM", "PEER_DIED"])
def test_an_event_loop_gets_every_frame_and_the_end(lib, address, ending):
    reader = lib.reader(address, flags=NO_WAIT, depth=2)
    assert lib.reader_fd(reader) == lib.reader_fd(reader) >= 0
    loop = in_thread(event_loop, lib, reader, 1000)
    writer = lib.writer(address)
    lib.writer_wait_for_readers(writer, 1, DEADLINE_NS)
    for value in range(300):
        lib.write(writer, np.full(1 + 50 * value, value))  # So that new blocks keep coming.
    lib.close(writer) if ending == "END_OF_STREAM" else lib.fail(writer, None)
    assert loop.result(DEADLINE_S) == [*range(300), ending]


def test_the_descriptor_serves_one_writer_after_another(lib, address):
    reader = lib.reader(address, flags=NO_WAIT | RECONNECT)
    lib.reader_fd(reader)
    for value in range(3):
        loop = in_thread(event_loop, lib, reader, 1)
        writer = lib.writer(address)
        lib.writer_wait_for_readers(writer, 1, DEADLINE_NS)
        lib.write(writer, ROW + value)
        assert loop.result(DEADLINE_S) == [value]
        lib.close(writer)


def test_the_descriptor_is_quiet_until_there_is_news(lib):
    def is_quiet():
        with pytest.raises(CError, match="TIMEOUT"):
            lib.read(reader, 0)
        return not is_readable(fd, 0.02)

    writer, reader = lib.writer(), lib.reader()
    fd = lib.reader_fd(reader)
    for _ in range(3):
        assert eventually(is_quiet)
        lib.write(writer, ROW)
        assert is_readable(fd, 20)
        lib.read_copy(reader, 0)


def test_a_reader_that_has_ended_still_has_a_descriptor(lib):
    writer, reader = lib.writer(), lib.reader()
    lib.close(writer)
    with pytest.raises(CError, match="END_OF_STREAM"):
        lib.read(reader)
    assert lib.reader_fd(reader) >= 0
    assert event_loop(lib, reader, 1) == ["END_OF_STREAM"]
