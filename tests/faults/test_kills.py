"""Any process may die at any instruction."""

import contextlib
import itertools
import random
import statistics
import time
from pathlib import Path

import pytest
from support.arrays import fill
from support.cgroups import memory_cgroup
from support.peers import (
    SHAPE,
    checked_seq,
    have_written,
    hold_frames,
    image,
    in_thread,
    is_blocked,
    read_to_the_end,
    start_writer,
    write_next,
)
from support.processes import eventually, wait_to_be_killed
from support.resources import descriptors
from support.system_calls import count_system_calls, stop_counting

import framelane as fl

BOUND_S = 0.1
FRAME_BYTES = image(0).nbytes


def trials(device, on_host):
    return range(on_host if device == "cpu" else 3)


def kill_after(seconds, victim):
    time.sleep(seconds)
    victim.kill()


def seconds_from_kill_to(future, victim):
    victim.kill()
    gone = time.monotonic()
    future.exception(10)
    return time.monotonic() - gone


@pytest.mark.parametrize("waits_for", ["queue", "slot"])
def test_a_killed_reader_frees_the_writer_and_the_other_readers(spawn, device, waits_for):
    options = {"depth": 1} if waits_for == "queue" else {"mode": "latest"}
    max_bytes = None if waits_for == "queue" else 3 * FRAME_BYTES
    delays = []
    for _ in trials(device, 5):
        with fl.Writer("cam", device=device, max_bytes=max_bytes) as writer:
            victim = spawn(hold_frames, 2, **options)
            victim.receive()
            for held in (1, 2):
                write_next(writer)
                eventually(lambda held=held: writer.stats().readers[0].received == held)
            victim.receive()
            write_next(writer)
            with fl.Reader("cam") as other:
                written, read = in_thread(write_next, writer), in_thread(other.read)
                assert is_blocked(written)
                delays.append(seconds_from_kill_to(read, victim))
                assert written.result(10) == checked_seq(read.result()) == 4
    assert statistics.median(delays) < BOUND_S


def read_and_hold_some(parent, mode):
    held = []
    with fl.Reader("cam", mode=mode) as reader:
        for frame in reader:
            if not held:
                parent.send()
            held = [*held[-3:], frame]


def test_readers_killed_at_random_moments_cost_the_others_nothing(spawn, device):
    chance = random.Random(1)
    witness = spawn(read_to_the_end)
    with fl.Writer("cam", device=device) as writer:
        witness.receive()
        for trial in trials(device, 20):
            victim = spawn(read_and_hold_some, ("fifo", "latest")[trial % 2])
            while not victim.has_message():
                write_next(writer)
            killed = in_thread(kill_after, chance.random() / 50, victim)
            while not killed.done():
                write_next(writer)

        def slots_have_returned():
            write_next(writer)
            return len(writer.stats().readers) == 1 and writer.stats().slots <= 12

        eventually(slots_have_returned)
        sent = writer.stats().frames
    assert witness.result() == (list(range(1, sent + 1)), 0)


def die_filling_a_draft(parent, device):
    writer = fl.Writer("cam", device=device)
    writer.wait_for_readers(timeout=20)
    for _ in range(3):
        write_next(writer)
    draft = writer.loan(SHAPE, "uint8")
    fill(draft.array, image(4))
    parent.send()
    wait_to_be_killed()


@pytest.mark.parametrize(("mode", "queued"), [("fifo", [2, 3]), ("latest", [])])
def test_a_writer_killed_with_an_open_draft_leaves_whole_frames(spawn, device, mode, queued):
    victim = spawn(die_filling_a_draft, device)
    with fl.Reader("cam", mode=mode) as reader:
        victim.receive()
        held = reader.read(10)
        victim.kill()
        assert [checked_seq(reader.read(10)) for _ in queued] == queued
        for _ in range(2):
            with pytest.raises(fl.PeerDied, match=f"pid {victim.pid}"):
                reader.read(10)
        assert checked_seq(held) == (1 if mode == "fifo" else 3)


def test_a_waiting_reader_hears_of_the_writers_death_at_once(spawn, device):
    delays = []
    for _ in trials(device, 5):
        victim = start_writer(spawn, device)
        with fl.Reader("cam") as reader:
            read = in_thread(reader.read)
            assert is_blocked(read)
            delays.append(seconds_from_kill_to(read, victim))
            assert isinstance(read.exception(), fl.PeerDied)
    assert statistics.median(delays) < BOUND_S


def write_for_ever(parent, device):
    with fl.Writer("cam", device=device) as writer:
        writer.wait_for_readers(timeout=20)
        for seq in itertools.count(1):
            writer.write(image(seq, (200 + seq // 5 % 7 * 150, 1000)))


@pytest.mark.parametrize("mode", ["fifo", "latest"])
def test_a_writer_killed_at_a_random_moment_tears_no_frame(spawn, device, mode):
    chance = random.Random(2)
    for _ in trials(device, 10):
        victim = spawn(write_for_ever, device)
        with fl.Reader("cam", mode=mode) as reader:
            first = reader.read(20)
            seen = [first.seq]
            killed = in_thread(kill_after, chance.random() / 30, victim)
            with pytest.raises(fl.PeerDied):
                seen.extend(checked_seq(frame) for frame in reader)
            killed.result(10)
        assert checked_seq(first) == seen[0]
        assert seen == (list(range(1, len(seen) + 1)) if mode == "fifo" else sorted(set(seen)))


def set_up(parent, role):
    parent.send()
    parent.receive()
    with fl.Writer("cam") if role == "writer" else fl.Reader("cam"):
        stop_counting()
        wait_to_be_killed()


def died_in_set_up(spawn, role, step):
    """Kills it at that system call."""
    child = spawn(set_up, role)
    child.receive()
    try:
        return count_system_calls(child, child.send, kill_at=step) is None
    finally:
        child.kill()


def test_a_writer_killed_at_each_step_of_set_up_leaves_the_name_usable(spawn):
    with fl.Reader("cam", wait=False, reconnect=True) as reader:
        for step in itertools.count(1):
            if not died_in_set_up(spawn, "writer", step):
                break
            with fl.Writer("cam") as writer:
                writer.wait_for_readers(timeout=10)
                write_next(writer)
                assert checked_seq(reader.read(10)) == 1
    assert step > 10


def test_a_reader_killed_at_each_step_of_set_up_leaves_nothing_in_the_writer(spawn):
    child = start_writer(spawn)
    baseline = len(descriptors(child.pid))
    for step in itertools.count(1):
        if not died_in_set_up(spawn, "reader", step):
            break
        eventually(lambda: len(descriptors(child.pid)) == baseline)
    with fl.Reader("cam") as reader:
        assert have_written(child) == [checked_seq(reader.read(10))]
    assert step > 5


def fill_memory_in(parent, cgroup):
    cgroup.enter()
    with fl.Writer("cam") as writer:
        writer.wait_for_readers(2, timeout=20)
        for _ in range(4):
            write_next(writer, (8 << 20,))
        parent.send()
        wait_to_be_killed()


@pytest.mark.root
@pytest.mark.parametrize("first", ["writer", "readers"])
def test_no_memory_is_left_when_everything_is_killed(spawn, lane_folder, first):
    with memory_cgroup(1 << 30) as cgroup, contextlib.ExitStack() as children:
        writer = spawn(fill_memory_in, cgroup)
        children.callback(writer.kill)
        paused = spawn(hold_frames, 0)
        paused.receive()
        paused.pause()  # Its blocks stay in the socket.
        holder = spawn(hold_frames, 2)
        writer.receive()
        eventually(lambda: cgroup.shared_bytes() > 30 << 20)
        for child in [writer, holder, paused][:: 1 if first == "writer" else -1]:
            child.kill()
        eventually(lambda: cgroup.shared_bytes() < 1 << 20)
    assert all(path.stat().st_size == 0 for path in Path(lane_folder).iterdir())
    with fl.Writer("cam") as successor, fl.Reader("cam") as reader:
        assert write_next(successor) == checked_seq(reader.read(10))


def race_for_the_name(parent):
    parent.send()
    start = parent.receive()
    while time.monotonic() < start:
        pass
    try:
        with fl.Writer("cam"):
            parent.send("won")
            wait_to_be_killed()
    except fl.NameInUse:
        return "lost"


def test_exactly_one_of_two_racing_writers_wins(spawn):
    for _ in range(10):  # All but the first find what a killed winner left.
        racers = [spawn(race_for_the_name) for _ in range(2)]
        for racer in racers:
            racer.receive()
        start = time.monotonic() + 0.01
        for racer in racers:
            racer.send(start)
        outcomes = {racer.receive(): racer.pid for racer in racers}
        assert sorted(outcomes) == ["lost", "won"]
        assert [lane.pid for lane in fl.lanes()] == [outcomes["won"]]
        for racer in racers:
            racer.kill()
