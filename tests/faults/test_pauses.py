"""Slow is not dead."""

import ctypes
import os
import re
import resource
import time

import pytest
from support.peers import checked_seq, have_written, read_to_the_end, start_writer, write_next
from support.processes import eventually, wait_to_be_killed
from support.resources import descriptors

import framelane as fl


def growing_and_shrinking(step):
    return (50 * 3 ** (step // 10 % 4), 1000)


def read_twice(parent):
    with fl.Reader("cam", mode="latest") as reader:
        parent.send()
        for _ in range(2):
            parent.receive()
            parent.send(checked_seq(reader.read(20)))
        return reader.stats()


def test_nobody_notices_a_stopped_latest_reader(spawn, device):
    stopped, witness = spawn(read_twice), spawn(read_to_the_end)
    with fl.Writer("cam", device=device) as writer:
        stopped.receive()
        witness.receive()
        write_next(writer)
        stopped.send()
        assert stopped.receive() == 1
        stopped.pause()
        open_files = len(descriptors())
        for step in range(600):
            sent = write_next(writer, growing_and_shrinking(step))
        assert writer.stats().pool_bytes < 40 << 20
        assert len(descriptors()) < open_files + 40

        stopped.resume()
        stopped.send()
        assert stopped.receive() == sent
        stats = stopped.result()
        assert (stats.received, stats.received + stats.dropped) == (2, sent)
    assert witness.result() == (list(range(1, sent + 1)), 0)


@pytest.mark.slow
def test_a_fifo_reader_stopped_for_5_s_loses_nothing_and_is_named(spawn, device):
    child = spawn(read_to_the_end, depth=3, name="recorder")
    with fl.Writer("cam", device=device) as writer:
        child.receive()
        child.pause()
        for _ in range(3):
            write_next(writer)
        with pytest.raises(fl.Timeout, match=rf'"recorder" \(pid {child.pid}\)') as timeout:
            write_next(writer, timeout=5)
        assert 5 <= float(re.search(r"behind for ([\d.]+) s", str(timeout.value))[1]) < 15
        child.resume()
        for _ in range(10):
            write_next(writer)
    assert child.result() == (list(range(1, 14)), 0)


@pytest.mark.parametrize(("mode", "expected"), [("fifo", range(1, 401)), ("latest", [400])])
def test_a_reader_stopped_while_the_writer_closes_gets_its_frames(spawn, device, mode, expected):
    child = spawn(read_to_the_end, mode=mode, depth=400)
    with fl.Writer("cam", device=device) as writer:
        child.receive()
        child.pause()
        for step in range(400):
            write_next(writer, (70_000 << max(step - 390, 0) // 2,))
    child.resume()
    assert child.result()[0] == list(expected)


def test_a_paused_writer_keeps_its_name_its_readers_and_its_listing(spawn):
    paused, awake = start_writer(spawn), start_writer(spawn, address="door")
    with fl.Reader("cam") as reader:
        paused.pause()
        cam, door = fl.lanes()
        assert (cam.name, cam.pid, cam.stats) == ("cam", paused.pid, None)
        assert (door.name, door.pid) == ("door", awake.pid)
        with pytest.raises(fl.NameInUse):
            fl.Writer("cam")
        with pytest.raises(fl.Timeout, match="paused"):
            fl.Reader("cam", connect_timeout=0)
        with fl.Reader("cam", wait=False) as newcomer:
            paused.resume()
            eventually(lambda: newcomer.stats().attached)
            have_written(paused)
            assert checked_seq(reader.read(10)) == checked_seq(newcomer.read(10)) == 1
    assert eventually(lambda: fl.lanes()[0].stats).frames == 1
    paused.kill()
    assert [lane.name for lane in fl.lanes()] == ["door"]


def measure_a_stalled_read(parent):
    with fl.Reader("cam", mode="latest") as reader:
        parent.send()
        parent.receive()
        before = time.process_time()
        with pytest.raises(fl.Timeout):
            reader.read(0.5)
        parent.send(time.process_time() - before)
        return checked_seq(reader.read(20))


def test_waiting_for_a_block_from_a_paused_writer_costs_no_cpu(spawn):
    writer, reader = start_writer(spawn), spawn(measure_a_stalled_read)
    reader.receive()
    reader.pause()
    writer.send([(2**power * 1000,) for power in range(3, 13)])  # More blocks than it is sent.
    last = writer.receive()[-1]
    writer.pause()
    reader.resume()
    reader.send()
    assert reader.receive() < 0.05
    writer.resume()
    assert reader.result() == last


def read_one_when_told(parent):
    with fl.Reader("cam", mode="latest") as reader:
        parent.send()
        parent.receive()
        return checked_seq(reader.read(10))


def test_a_paused_latest_reader_gets_the_last_frame_of_a_killed_writer(spawn, device):
    writer, reader = start_writer(spawn, device), spawn(read_one_when_told)
    reader.receive()
    reader.pause()
    writer.send([(200_000 * step,) for step in range(1, 40)])
    last = writer.receive()[-1]
    writer.kill()
    reader.resume()
    reader.send()
    assert reader.result() == last


def count_until_the_writer_dies(parent):
    seen = []
    with fl.Reader("cam", depth=1024) as reader, pytest.raises(fl.PeerDied):  # noqa: PT012
        parent.send()
        seen.extend(checked_seq(frame) for frame in reader)
    return seen


def fill_the_deepest_queue(parent, readers):
    """Root is exempt from the cap on descriptors in flight, which is the limit for open ones."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with fl.Writer("cam") as writer, fl.Writer("door") as door, fl.Reader("door") as healthy:
        parent.send()
        writer.wait_for_readers(readers, timeout=20)
        if os.geteuid() == 0:
            os.seteuid(61001)
        parent.receive()
        for seq in range(1, 1025):
            write_next(writer, (70_000 + 50 * seq,))
        assert write_next(door) == checked_seq(healthy.read(10))
        os.seteuid(os.getuid())
        parent.send()
        wait_to_be_killed()


def test_paused_readers_of_the_deepest_queue_lose_nothing_and_stall_no_other_lane(spawn):
    writer = spawn(fill_the_deepest_queue, 3)
    writer.receive()
    readers = [spawn(count_until_the_writer_dies) for _ in range(3)]
    for reader in readers:
        reader.receive()
        reader.pause()
    writer.send()
    writer.receive()
    writer.kill()
    for reader in readers:
        reader.resume()
        assert reader.result() == list(range(1, 1025))


def keep_the_gil(parent):
    with fl.Writer("cam"):
        parent.send()
        ctypes.PyDLL(None).sleep(600)


def test_a_writer_in_a_long_c_call_lets_readers_in_and_is_listed(spawn):
    spawn(keep_the_gil).receive()
    time.sleep(0.1)
    with fl.Reader("cam", connect_timeout=10, name="prompt"):
        assert eventually(lambda: fl.lanes()[0].stats).readers[0].name == "prompt"
