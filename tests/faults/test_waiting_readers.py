"""A reader that was waiting gets a writer's first frame, and what it ever misses is counted."""

import contextlib
import os
from pathlib import Path

import pytest
from support.peers import checked_seq, write_next
from support.processes import eventually, wait_to_be_killed
from support.regions import BackingFile

import framelane as fl

SHAPE = (8,)


@pytest.fixture(params=["name", "path in a missing folder", "ivshmem"])
def address(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMELANE_SILENCE_S", "30")
    if request.param == "ivshmem":
        return BackingFile(tmp_path / "bar").ivshmem
    return "cam" if request.param == "name" else str(tmp_path / "not/yet/cam.sock")


def write_and_close(address, count):
    with fl.Writer(address) as writer:
        for _ in range(count):
            write_next(writer, SHAPE)


def read_all(reader, written):
    """Until so many frames have come or were counted as dropped, and no more follow."""

    def read_on():
        with contextlib.suppress(fl.Timeout, fl.EndOfStream):
            while True:
                with reader.read(0.2) as frame:
                    frames.append((checked_seq(frame), frame.dropped))
        stats = reader.stats()
        return stats.received + stats.dropped >= written and not stats.unread

    frames = []
    eventually(read_on, 30)
    return frames


def read_when_told(parent, address, **options):
    with fl.Reader(address, wait=False, **options) as reader:
        parent.send()
        return read_all(reader, written=parent.receive()), reader.stats().dropped


@pytest.mark.parametrize("reconnect", [False, True])
@pytest.mark.parametrize(("mode", "expected"), [("fifo", [(1, 0), (2, 0)]), ("latest", [(2, 1)])])
def test_a_paused_reader_gets_the_frames_of_a_writer_that_came_and_went(
    spawn, address, mode, expected, reconnect
):
    child = spawn(read_when_told, address, mode=mode, reconnect=reconnect)
    child.receive()
    child.pause()
    write_and_close(address, 2)
    child.resume()
    child.send(2)
    assert child.result()[0] == expected


def write_and_die(parent, address):
    writer = fl.Writer(address)
    write_next(writer, SHAPE)
    parent.send()
    wait_to_be_killed()


def test_a_waiting_reader_gets_the_frame_of_a_writer_that_was_killed_at_once(spawn, address):
    with fl.Reader(address, wait=False) as reader:
        child = spawn(write_and_die, address)
        child.receive()
        child.kill()
        assert checked_seq(reader.read(10)) == 1


def test_a_reconnecting_reader_gets_the_first_frame_of_each_writer(address):
    with fl.Reader(address, wait=False, reconnect=True) as reader:
        for _ in range(10):
            write_and_close(address, 1)
            frame = reader.read(10)
            assert (checked_seq(frame), frame.dropped) == (1, 0)


def test_a_busy_reader_gets_the_frames_of_many_writers_in_their_order():
    with fl.Reader("cam", wait=False, reconnect=True) as reader:
        for count in [1, 2, 3] * 4:
            write_and_close("cam", count)
        assert read_all(reader, 24) == [(seq, 0) for seq in [1, 1, 2, 1, 2, 3] * 4]


def write_for_a_reader(parent):
    with fl.Writer("cam") as writer:
        parent.send()
        writer.wait_for_readers()
        for _ in range(3):
            write_next(writer, SHAPE)


def test_a_reader_paused_in_its_handshake_gets_two_writers_in_their_order(spawn):
    first = spawn(write_for_a_reader)
    first.receive()
    first.pause()
    child = spawn(read_when_told, "cam", reconnect=True)
    child.receive()
    child.pause()
    first.resume()
    first.result()
    write_and_close("cam", 2)
    child.resume()
    child.send(5)
    assert child.result() == ([(1, 0), (2, 0), (3, 0), (1, 0), (2, 0)], 0)


@pytest.mark.parametrize("paused", [False, True])
def test_frames_of_more_writers_than_can_be_kept_are_counted(spawn, address, paused):
    child = spawn(read_when_told, address, reconnect=True)
    child.receive()
    if paused:
        child.pause()
    for _ in range(60):
        write_and_close(address, 2)
    child.resume()
    child.send(120)
    frames, dropped = child.result()
    assert frames[0][0] == 1
    assert 0 < dropped == 120 - len(frames)


def test_a_reader_that_joins_a_running_writer_has_missed_nothing(address):
    with fl.Writer(address) as writer:
        write_next(writer, SHAPE)
        with fl.Reader(address) as reader:
            write_next(writer, SHAPE)
            assert (reader.read(10).dropped, reader.stats().dropped) == (0, 0)


def test_a_reader_whose_announcement_was_deleted_counts_what_it_missed(spawn, lane_folder):
    child = spawn(read_when_told, "cam")
    child.receive()
    child.pause()
    for file in Path(lane_folder).iterdir():
        file.unlink()
    with fl.Writer("cam") as writer:
        for _ in range(3):
            write_next(writer, SHAPE)
        child.resume()
        writer.wait_for_readers(timeout=10)
        write_next(writer, SHAPE)
    child.send(4)
    assert child.result() == ([(4, 3)], 3)


def test_a_reader_that_died_while_waiting_holds_up_no_writer_and_leaves_no_file(spawn, lane_folder):
    child = spawn(read_when_told, "cam")
    child.receive()
    child.kill()
    assert os.listdir(lane_folder)
    write_and_close("cam", 20)
    assert os.listdir(lane_folder) == []


def test_a_reader_that_is_both_invited_and_connecting_is_one_reader():
    with fl.Reader("cam", wait=False, reconnect=True, name="only") as reader:
        for _ in range(100):
            with fl.Writer("cam") as writer:
                write_next(writer, SHAPE)
                assert checked_seq(reader.read(10)) == 1
                assert [one.name for one in writer.stats().readers] == ["only"]
        eventually(lambda: not reader.stats().attached)
        assert (reader.stats().received, reader.stats().dropped) == (100, 0)


@pytest.mark.parametrize("mode", ["fifo", "latest"])
def test_a_live_writer_comes_after_a_full_backlog_of_earlier_ones(spawn, mode):
    child = spawn(read_when_told, "cam", reconnect=True, mode=mode)
    child.receive()
    child.pause()
    for _ in range(30):
        write_and_close("cam", 1)
    with fl.Writer("cam") as writer:
        write_next(writer, SHAPE)
        child.resume()
        writer.wait_for_readers(timeout=10)
        write_next(writer, SHAPE)
        child.send(32)
        frames, dropped = child.result()
    assert frames[-1][0] == 2
    assert dropped == 32 - len(frames) == sum(missed for _, missed in frames)
    assert len(frames) > 16 or mode == "latest"


def test_a_reader_that_waits_on_a_hung_writer_gets_all_of_its_replacement(spawn, lane_folder):
    hung = spawn(write_and_die, "cam")
    hung.receive()
    hung.pause()
    with fl.Reader("cam", wait=False) as reader:
        eventually(lambda: list(Path(lane_folder).glob(".*.wait")))
        hung.kill()
        write_and_close("cam", 3)
        assert [checked_seq(frame) for frame in reader] == [1, 2, 3]


def test_a_reader_that_opened_before_the_folder_was_made_loses_no_writer(spawn, tmp_path):
    address = str(tmp_path / "not/yet/cam.sock")
    child = spawn(read_when_told, address, reconnect=True)
    child.receive()
    for round_number in range(20):
        if round_number == 15:
            child.pause()
        write_and_close(address, 1)
    child.resume()
    child.send(20)
    assert child.result() == ([(1, 0)] * 20, 0)


def test_a_reader_that_waited_for_a_backing_file_counts_what_it_missed(spawn, tmp_path):
    child = spawn(read_when_told, f"ivshmem:{tmp_path / 'bar'}")
    child.receive()
    child.pause()
    with fl.Writer(BackingFile(tmp_path / "bar").ivshmem) as writer:
        write_next(writer, SHAPE)
        child.resume()
        writer.wait_for_readers(timeout=10)
        write_next(writer, SHAPE)
        child.send(2)
        assert child.result() == ([(2, 1)], 1)
