"""After the writer closes, threads and tasks wait for each other, and never for themselves."""

import asyncio
import concurrent.futures
import contextlib

import pytest
from support.peers import checked_seq, in_thread, write_next
from support.processes import DEADLINE_S, eventually

import framelane as fl

# Longer than a member may go unread before it passes its frames on.
WHILE_S = 0.4


@pytest.fixture
def closed_lane():
    """Deals frames to members in turn and closes the writer. Gives its counts and the members."""
    with contextlib.ExitStack() as stack:

        def make(frames, members=2):
            with fl.Writer("cam") as writer:
                readers = [fl.Reader("cam", share="detect") for _ in range(members)]
                for reader in readers:
                    stack.enter_context(reader)
                for _ in range(frames):
                    write_next(writer, (8,))
            return lambda: writer.stats().shares[0], *readers

        yield make


def by_loop(reader):
    return [(checked_seq(frame), frame.attempt) for frame in reader]


def by_wait(reader):
    taken = []
    with contextlib.suppress(fl.EndOfStream):
        while fl.wait([reader], DEADLINE_S):
            with reader.read(0) as frame:
                taken.append((checked_seq(frame), frame.attempt))
    return taken


async def by_async_loop(reader):
    return [(checked_seq(frame), frame.attempt) async for frame in reader]


def by_asyncio(reader):
    return asyncio.run(by_async_loop(reader))


each_way = pytest.mark.parametrize("read_all", [by_loop, by_wait, by_asyncio])


def goes_on_waiting(future):
    return not concurrent.futures.wait([future], WHILE_S).done


def assert_all_done(share, frames, retried=0):
    eventually(lambda: share().done == frames)
    assert (share().retried, share().dropped, share().given_up) == (retried, 0, 0)


@each_way
def test_a_thread_takes_over_from_one_that_fails(closed_lane, read_all):
    share, failing, heir = closed_lane(4)
    _kept = failing.read(0)
    taken = in_thread(read_all, heir)
    eventually(lambda: share().done == 2)
    assert goes_on_waiting(taken)
    failing.close()
    assert taken.result(DEADLINE_S) == [(2, 1), (4, 1), (1, 2), (3, 1)]
    assert_all_done(share, 4, retried=1)


def test_a_task_takes_over_from_one_that_fails(closed_lane):
    share, failing, heir = closed_lane(4)

    async def main():
        with failing:
            _kept = await failing.aread()
            taken = asyncio.create_task(by_async_loop(heir))
            assert not (await asyncio.wait([taken], timeout=WHILE_S))[0]
        return await asyncio.wait_for(taken, DEADLINE_S)

    assert sorted(asyncio.run(main())) == [(1, 2), (2, 1), (3, 1), (4, 1)]
    assert_all_done(share, 4, retried=1)


@each_way
def test_one_thread_may_read_its_members_in_turn(closed_lane, read_all):
    share, *readers = closed_lane(9, members=3)
    taken = in_thread(lambda: [read_all(reader) for reader in readers]).result(DEADLINE_S)
    assert [sorted(part) for part in taken] == [[(seq, 1) for seq in range(1, 10)], [], []]
    assert [reader.stats().dropped for reader in readers] == [0, 0, 0]
    assert_all_done(share, 9)


def test_a_member_that_passed_its_frames_on_can_still_take_over(closed_lane):
    share, failing, late = closed_lane(2)
    failing.read(0).done()
    kept = failing.read(DEADLINE_S)
    assert (kept.seq, kept.attempt) == (2, 1)
    failing.close()
    assert in_thread(by_loop, late).result(DEADLINE_S) == [(2, 2)]
    assert_all_done(share, 2, retried=1)


def test_a_retry_finds_the_member_that_is_read(closed_lane):
    share, reader, *_unread = closed_lane(1, members=3)
    reader.read(0)
    assert in_thread(by_loop, reader).result(DEADLINE_S) == [(1, 2)]
    assert_all_done(share, 1, retried=1)


@pytest.mark.parametrize("read_all", [by_loop, by_wait])
def test_a_thread_does_not_wait_for_a_frame_that_it_holds(closed_lane, read_all):
    share, first, second = closed_lane(2)

    def hold_and_read():
        with first.read(0):
            return read_all(second)

    assert in_thread(hold_and_read).result(DEADLINE_S) == [(2, 1)]
    assert_all_done(share, 2)


def test_a_task_does_not_wait_for_a_frame_that_it_holds(closed_lane):
    share, first, second = closed_lane(2)

    async def hold_and_read():
        with await first.aread():
            return await by_async_loop(second)

    assert in_thread(asyncio.run, hold_and_read()).result(DEADLINE_S) == [(2, 1)]
    assert_all_done(share, 2)


def test_a_thread_that_ends_with_a_frame_unfinished_counts_as_dead(closed_lane):
    share, abandoned, heir = closed_lane(4)

    def fail():
        for _frame in abandoned:
            raise ZeroDivisionError

    failed = in_thread(fail)  # Its exception keeps the frame.
    assert isinstance(failed.exception(DEADLINE_S), ZeroDivisionError)
    assert in_thread(by_loop, heir).result(DEADLINE_S) == [(2, 1), (4, 1), (1, 2), (3, 1)]
    assert_all_done(share, 4, retried=1)


def test_a_thread_that_reads_to_the_end_may_leave_its_frames_to_another(closed_lane):
    share, first, second = closed_lane(2)

    def gather():
        frame = first.read(0)
        with pytest.raises(fl.EndOfStream):
            first.read(0)
        return frame

    with in_thread(gather).result(DEADLINE_S):
        taken = in_thread(by_loop, second)
        assert goes_on_waiting(taken)
    assert taken.result(DEADLINE_S) == [(2, 1)]
    assert_all_done(share, 2)
