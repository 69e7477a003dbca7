"""Writers come and go, and readers wait for them."""

import gc

import pytest
from support import gpu
from support.peers import checked_seq, have_written, in_thread, is_blocked, start_writer, write_next
from support.processes import eventually
from support.resources import descriptors, mapped_bytes, private_bytes

import framelane as fl

both_modes = pytest.mark.parametrize("mode", ["fifo", "latest"])


def end(child, how):
    if how == "close":
        child.send(None)
        child.result()
    else:
        child.kill()


@both_modes
@pytest.mark.parametrize("how", ["close", "kill"])
def test_a_reconnecting_reader_waits_for_the_next_writer(spawn, device, mode, how):
    first = start_writer(spawn, device)
    with fl.Reader("cam", mode=mode, reconnect=True) as reader:
        have_written(first, 3)
        end(first, how)
        queued = [reader.read(10) for _ in range(3 if mode == "fifo" else 1)]
        eventually(lambda: not reader.stats().attached)
        with pytest.raises(fl.Timeout, match="no writer"):
            reader.read(0.2)

        read = in_thread(reader.read)
        have_written(start_writer(spawn, device), shape=(5, 7))
        frame = read.result(10)
        assert (checked_seq(frame), frame.shape, frame.dropped) == (1, (5, 7), 0)
        assert frame.epoch != queued[0].epoch
        assert [checked_seq(old) for old in queued] == [1, 2, 3][-len(queued) :]


@pytest.mark.parametrize(
    ("mode", "expected", "dropped"), [("fifo", [1, 2, 3, 1, 2], 0), ("latest", [2], 4)]
)
def test_unread_frames_of_the_last_writer_come_first_or_count_as_dropped(
    spawn, device, mode, expected, dropped
):
    first = start_writer(spawn, device)
    with fl.Reader("cam", mode=mode, reconnect=True) as reader:
        have_written(first, 3)
        first.kill()
        have_written(start_writer(spawn, device), 2)
        eventually(lambda: reader.stats().attached)
        assert [checked_seq(reader.read(10)) for _ in expected] == expected
        assert (reader.stats().received, reader.stats().dropped) == (len(expected), dropped)


def restart_shape(restart):
    return (100 + restart * 37 % 500, 1000)


def restart_on_request(parent, device):
    while (restart := parent.receive()) is not None:
        with fl.Writer("cam", device=device) as writer:
            writer.wait_for_readers(timeout=20)
            write_next(writer, restart_shape(restart))


def holdings(pid):
    return len(descriptors(pid)), mapped_bytes(pid)


@both_modes
def test_200_restarts_leave_memory_and_descriptors_flat(spawn, device, mode):
    child = spawn(restart_on_request, device)
    epochs = set()

    def follow(restarts):
        for restart in restarts:
            child.send(restart)
            with reader.read(20) as frame:
                assert (checked_seq(frame), frame.shape) == (1, restart_shape(restart))
                epochs.add(frame.epoch)
        with pytest.raises(fl.Timeout):  # The last writer closes, and both sides let go.
            reader.read(0.3)
        return gpu.used_bytes() if device == "cuda" else 0

    with fl.Reader("cam", mode=mode, wait=False, reconnect=True) as reader:
        gc.collect()
        gpu_bytes = follow(range(10))
        before = {pid: (*holdings(pid), private_bytes(pid)) for pid in ("self", child.pid)}
        follow(range(10, 210))
        for pid, (open_files, mapped, private) in before.items():
            eventually(lambda p=pid, most=open_files: holdings(p)[0] <= most)
            eventually(lambda p=pid, most=mapped: holdings(p)[1] <= most)
            assert private_bytes(pid) < private + (8 << 20)
        eventually(lambda: follow([]) <= gpu_bytes + (64 << 20))
    assert len(epochs) == 210


def test_killed_writers_leave_memory_and_descriptors_flat(spawn, device):
    def follow_a_writer():
        child = start_writer(spawn, device)
        have_written(child, shape=(32 << 20 if device == "cuda" else 1 << 20,))
        child.kill()
        assert checked_seq(reader.read(10)) == 1
        with pytest.raises(fl.Timeout):
            reader.read(0.01)

    def shared_files():
        return [d for d in descriptors() if d.startswith(("/memfd:", "anon_inode:", "/dev/nvidia"))]

    with fl.Reader("cam", wait=False, reconnect=True) as reader:
        follow_a_writer()
        files, mapped = len(shared_files()), mapped_bytes()
        gpu_bytes = gpu.used_bytes() if device == "cuda" else 0
        for _ in range(20 if device == "cpu" else 5):
            follow_a_writer()
        eventually(lambda: len(shared_files()) <= files and mapped_bytes() <= mapped)
        if device == "cuda":
            eventually(lambda: gpu.used_bytes() < gpu_bytes + (64 << 20))


def test_a_reader_waits_for_a_writer_whose_folder_does_not_exist_yet(spawn, device, lane_folder):
    address = f"{lane_folder}/not/yet/cam.sock"
    joined = in_thread(fl.Reader, address)
    assert is_blocked(joined)
    child = start_writer(spawn, device, address)
    with joined.result(20) as reader:
        assert have_written(child) == [checked_seq(reader.read(10))]


def test_a_reader_that_does_not_wait_keeps_looking_past_connect_timeout(spawn, device):
    with fl.Reader("cam", wait=False, connect_timeout=0) as reader:
        with pytest.raises(fl.Timeout, match="no writer"):
            reader.read(0.3)
        child = start_writer(spawn, device)
        assert have_written(child) == [checked_seq(reader.read(10))]
        end(child, "close")
        with pytest.raises(fl.EndOfStream):
            reader.read(10)


def run_cameras(parent, device, names):
    writers = [fl.Writer(name, device=device) for name in names]
    for writer in writers:
        writer.wait_for_readers(timeout=20)
    for _ in range(20):
        for writer in writers:
            write_next(writer)
    for writer in writers:
        writer.close()


def test_one_offline_camera_holds_up_none_of_the_other_seven(spawn, device):
    names = [f"cam {number}" for number in range(8)]
    seen = {fl.Reader(name, wait=False): [] for name in names}
    watched = list(seen)
    offline = watched[0]
    spawn(run_cameras, device, names[1:])
    while watched != [offline]:
        ready = fl.wait(watched, 20)
        assert ready
        for reader in ready:
            try:
                seen[reader].append(checked_seq(reader.read(0)))
            except fl.EndOfStream:
                watched.remove(reader)
    assert list(seen.values()) == [[]] + [list(range(1, 21))] * 7

    assert fl.wait([offline], 0) == fl.wait([offline], 0.05) == []
    woken = in_thread(fl.wait, [offline])
    have_written(start_writer(spawn, device, names[0]))
    assert woken.result(10) == [offline]
    for reader in seen:
        reader.close()
