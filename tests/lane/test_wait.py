"""fl.wait is fair, and right however its readers change between calls."""

import collections
import os
import random
import weakref

import pytest
from support.peers import in_thread, is_blocked
from support.processes import eventually

import framelane as fl

MANY = 12  # Enough for a thread to keep an epoll of them.


@pytest.fixture
def lanes():
    writers = [fl.Writer(f"lane {index}") for index in range(MANY)]
    readers = [fl.Reader(f"lane {index}") for index in range(MANY)]
    yield writers, readers
    for end in (*readers, *writers):
        end.close()


@pytest.mark.parametrize("busy", [range(MANY), (0, 1, 7), (3, 9)])
@pytest.mark.parametrize("rebuild", [lambda r: r, iter, lambda r: random.sample(r, len(r))])
def test_the_first_reader_is_each_ready_one_in_turn(lanes, busy, rebuild):
    writers, readers = lanes
    for index in busy:
        writers[index].write(b"x")
    served = []
    for _ in range(5 * len(busy)):
        ready = fl.wait(rebuild(readers), 10)
        assert sorted(map(readers.index, ready)) == list(busy)
        ready[0].read(0)
        served.append(readers.index(ready[0]))
        writers[served[-1]].write(b"x")
    assert collections.Counter(served) == dict.fromkeys(busy, 5)


def test_two_lists_that_are_used_in_turn_are_both_fair(lanes):
    writers, readers = lanes
    for writer in writers:
        writer.write(b"x")
    firsts = [fl.wait(part, 0)[0] for _ in range(2) for part in (readers[:2], readers[2:4])]
    assert set(firsts) == set(readers[:4])


def test_a_reader_is_ready_only_until_its_frames_are_read(lanes):
    writers, readers = lanes
    for _ in range(3):
        assert fl.wait(readers, 0) == []
        writers[4].write(b"x")
        assert fl.wait(readers, 0) == fl.wait(readers, 0) == [readers[4]]
        in_thread(readers[4].read).result(10)


def test_a_frame_that_went_with_its_writer_leaves_the_reader_idle():
    with fl.Reader("cam", mode="latest", wait=False, reconnect=True) as reader:
        with fl.Writer("cam") as writer:
            writer.wait_for_readers(timeout=10)
            writer.write(b"x")
            assert fl.wait([reader], 10) == [reader]
        with fl.Writer("cam"):
            eventually(lambda: fl.wait([reader], 0) == [])


def answer_on_lanes(parent):
    writers = [fl.Writer(f"lane {index}") for index in range(MANY)]
    while (index := parent.receive()) is not None:
        writers[index].write(b"x")


def sleep_often(readers):
    for _ in range(40):
        assert fl.wait(readers, 0.0005) == []


def test_a_thread_that_keeps_waiting_follows_its_changing_list(spawn):
    child = spawn(answer_on_lanes)
    readers = [fl.Reader(f"lane {index}") for index in range(MANY)]
    for index in range(MANY):
        sleep_often(readers)
        readers[index].close()
        assert fl.wait(readers, 10) == [readers[index]]
        readers[index] = fl.Reader(f"lane {index}")
        for _ in range(20):
            child.send(index)
            assert fl.wait(readers, 10) == [readers[index]]
            readers[index].read(0)


def test_threads_may_wait_on_the_same_readers_while_another_reads(lanes):
    writers, readers = lanes

    def wait_for(some):
        sleep_often(some)
        return fl.wait(some, 20)

    reading = in_thread(readers[1].read, 20)
    waits = [in_thread(wait_for, some) for some in (readers, readers[2:], readers[2:], readers[:2])]
    assert all(map(is_blocked, waits))
    writers[5].write(b"x")
    assert [one.result(10) for one in waits[:3]] == [[readers[5]]] * 3
    readers[0].close()
    assert waits[3].result(10) == [readers[0]]
    writers[1].write(b"x")
    assert reading.result(10).seq == 1


def test_waiting_keeps_no_reader_alive(lanes):
    writers, readers = lanes
    sleep_often(readers)
    references = [weakref.ref(reader) for reader in readers]
    readers.clear()
    assert not any(reference() for reference in references)
    eventually(lambda: not any(writer.stats().readers for writer in writers))


def fork_after_waiting(parent):
    def open_lanes(prefix):
        writers = [fl.Writer(f"{prefix} {index}") for index in range(MANY)]
        return writers, [fl.Reader(f"{prefix} {index}") for index in range(MANY)]

    writers, readers = open_lanes("parent")
    sleep_often(readers)
    if (pid := os.fork()) == 0:
        own_writers, own = open_lanes("child")
        sleep_often(own)
        own_writers[2].write(b"x")
        os._exit(set(fl.wait(own + readers, 10)) != {own[2], *readers})
    assert os.waitpid(pid, 0)[1] == 0
    writers[3].write(b"x")
    assert fl.wait(readers, 10) == [readers[3]]


def test_a_fork_waits_on_its_own_readers(spawn):
    spawn(fork_after_waiting).result()


@pytest.mark.parametrize("item", ["cam", None, 3])
def test_anything_but_readers_is_refused(lanes, item):
    with pytest.raises(TypeError, match="list of Readers"):
        fl.wait([*lanes[1], item], 0)
