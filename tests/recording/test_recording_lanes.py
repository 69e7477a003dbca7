"""Many lanes in one recording, and rolling archives."""

import contextlib
import itertools
import os
import signal
import threading
import time

import av
import numpy as np
import pytest
from mcap.writer import MCAP0_MAGIC
from recordings import outcome, read, recorded_by_command, recorded_lanes
from support.arrays import assert_holds, pattern
from support.commands import refusal, running
from support.peers import have_written, start_writer
from support.processes import DEADLINE_S, eventually

import framelane as fl
from framelane.recording import mcap_sink
from framelane.recording.archive import Archive


@contextlib.contextmanager
def recording(*arguments):
    with running("record", *arguments) as process:
        assert b"has a writer" in process.stderr.readline()
        yield process


def stopped(process):
    process.terminate()
    return outcome(process)


def metas(path):
    return [(frame.lane, frame.meta) for frame in read(path)]


def write_once_joined(lane, meta):
    with fl.Writer(lane) as writer:
        writer.wait_for_readers(timeout=DEADLINE_S)
        writer.write(np.zeros(1), meta=meta)


def test_named_lanes_keep_their_first_frames_and_the_last_to_close_ends_it(tmp_path):
    path, lanes = tmp_path / "a.mcap", ["cam", "depth", "imu"]
    with recording(*lanes, "cam", path) as recorder:
        for lane in lanes:
            with fl.Writer(lane) as writer:
                writer.write(np.zeros(1), meta=lane)
        status, said = outcome(recorder)
    assert (status, "depth: 1 frame" in said) == (0, True)
    assert metas(path) == [(lane, lane) for lane in lanes]


def test_a_pattern_takes_later_lanes_and_leaves_servers_and_collectors_alone(tmp_path, caplog):
    path = tmp_path / "a.mcap"
    with (
        fl.Reader("robot.logs", collect=True),
        fl.Server("robot.model", abs),
        fl.Writer("other") as other,
        recording("robot.*", path) as recorder,
    ):
        for index, lane in enumerate(["robot.cam", "robot.imu", "robot.cam"]):
            write_once_joined(lane, index)
        assert not other.stats().readers
        status, said = stopped(recorder)
    assert (status, "Warning" in said, caplog.text) == (0, False, "")
    assert metas(path) == [("robot.cam", 0), ("robot.imu", 1), ("robot.cam", 2)]


def test_a_writers_death_does_not_end_the_other_lanes(tmp_path, spawn):
    path = tmp_path / "a.mcap"
    with recording("cam", "imu", path) as recorder:
        child = start_writer(spawn)
        have_written(child, 2)
        child.kill()
        assert b"died" in recorder.stderr.readline()
        write_once_joined("imu", "later")
        status, said = outcome(recorder)
    assert (status, "is finished, with 3 frames" in said) == (1, True)
    assert metas(path)[2] == ("imu", "later")


def test_reconnect_outlives_writers(tmp_path, spawn):
    path = tmp_path / "a.mcap"
    with recording("cam", path, "--reconnect", "--frames", 4) as recorder:
        child = start_writer(spawn)
        have_written(child, 2)
        child.kill()
        for _ in range(2):
            with fl.Writer("cam") as writer:
                writer.write(np.zeros(1))
        assert outcome(recorder)[0] == 0
    frames = read(path)
    assert [frame.seq for frame in frames] == [1, 2, 1, 1]
    assert len({frame.epoch for frame in frames}) == 3


def test_lanes_that_never_return_do_not_pile_up_and_one_that_does_is_found(tmp_path):
    lanes = [f"job.{number}" for number in range(100)]
    with recording("job.*", tmp_path / "run.mcap", "--reconnect") as recorder:
        for lane in lanes:
            write_once_joined(lane, 1)
        eventually(lambda: len(os.listdir(f"/proc/{recorder.pid}/task")) < 64 + 10)
        for lane in (lanes[0], lanes[-1]):
            write_once_joined(lane, 2)
        assert stopped(recorder)[0] == 0
    expected = [*((lane, 1) for lane in lanes), (lanes[0], 2), (lanes[-1], 2)]
    assert metas(tmp_path / "run.mcap") == expected


def test_drop_never_delays_the_writer_and_counts_what_it_skips(tmp_path):
    path = tmp_path / "a.mcap"
    with recorded_by_command(path, "--drop") as (writer, recorder):
        recorder.send_signal(signal.SIGSTOP)
        for index in range(500):
            writer.write(np.array(index), timeout=0)
        writer.close()
        recorder.send_signal(signal.SIGCONT)
        status, said = outcome(recorder)
    frames = read(path)
    missed = sum(frame.dropped for frame in frames)
    assert (status, frames[-1].seq, len(frames) + missed) == (0, 500, 500)
    assert f"{missed} missed" in said


@pytest.mark.parametrize("stuck_in", ["zlib.crc32", "os.writev"])
def test_a_small_lane_goes_on_while_a_large_frame_is_stuck(tmp_path, monkeypatch, stuck_in):
    is_stuck, may_go_on = threading.Event(), threading.Event()
    real = mcap_sink.zlib.crc32 if stuck_in == "zlib.crc32" else os.writev

    def slow(*arguments):
        if max(map(len, arguments[1] if real.__name__ == "writev" else arguments[:1])) > 1e6:
            is_stuck.set()
            assert may_go_on.wait(DEADLINE_S)
        return real(*arguments)

    monkeypatch.setattr(stuck_in, slow)
    with recorded_lanes(tmp_path / "a.mcap", "cam", "imu") as (cam, imu):
        imu.write(np.zeros(500))
        eventually((tmp_path / "a.mcap").exists)
        cam.write(pattern(0, (1000, 1000, 3)))
        assert is_stuck.wait(DEADLINE_S)
        for _ in range(500):
            imu.write(np.zeros(500), timeout=DEADLINE_S)
        may_go_on.set()
    assert len(read(tmp_path / "a.mcap")) == 502


def test_pixels_are_written_from_the_lanes_memory_and_stored_once(tmp_path, monkeypatch):
    picture, sources, writev = pattern(0, (400, 400, 3)), [], os.writev

    def spy(fd, pieces):
        sources.extend(np.asarray(p).ctypes.data for p in pieces if len(p) == picture.nbytes)
        with open("/proc/self/maps") as maps:
            shared = [line.split()[0].split("-") for line in maps if "memfd:" in line]
        assert all(any(int(a, 16) <= at < int(b, 16) for a, b in shared) for at in sources)
        return writev(fd, pieces)

    monkeypatch.setattr(os, "writev", spy)
    with recorded_lanes(tmp_path / "a.mcap", "cam") as (cam,):
        cam.write({"obs": [picture]})
        eventually((tmp_path / "a.mcap").exists)
        monkeypatch.undo()
    assert len(sources) == 1
    assert (tmp_path / "a.mcap").stat().st_size < picture.nbytes + 10_000


def test_play_publishes_every_lane_in_the_recorded_order(tmp_path, capsys):
    path, lanes = tmp_path / "a.mcap", ["cam", "depth", "imu"]
    values = [pattern(i, (400, 400, 3) if i % 3 < 2 else (6,)) for i in range(30)]
    with recorded_lanes(path, *lanes) as writers:
        for writer, (index, value) in zip(itertools.cycle(writers), enumerate(values)):
            writer.write(value, meta=index)
    readers = [fl.Reader(lane, wait=False) for lane in lanes]
    with running("play", path, "--speed", 0) as player:
        times = []
        for reader, (index, value) in zip(itertools.cycle(readers), enumerate(values)):
            frame = reader.read(DEADLINE_S)
            assert frame.meta == index
            assert_holds(frame, value)
            times.append(frame._published_ns)
        assert outcome(player)[0] == 0
    assert times == sorted(times)
    assert [list(reader) for reader in readers] == [[], [], []]

    assert "with --lane" in refusal(capsys, "play", path, "replay")
    assert "no frame to play there" in refusal(capsys, "play", path, "--start", 1000)
    with fl.Reader("replay", wait=False) as reader, running("play", path, "replay", "--lane", "i*"):
        assert [frame.meta for frame in reader] == list(range(2, 30, 3))


def test_a_stop_ends_a_replay_whose_reader_is_stuck(tmp_path):
    path = tmp_path / "a.mcap"
    with recorded_lanes(path, "cam", "imu") as writers:
        for writer in writers * 10:
            writer.write(pattern(0, (400, 400, 3)))
    with fl.Reader("cam", wait=False) as reader, running("play", path, "--speed", 0) as player:
        eventually(lambda: reader.stats().unread == 5, DEADLINE_S)
        assert stopped(player)[0] == 0
        assert len([frame.seq for frame in reader]) == 5


def test_a_file_cannot_make_play_write_to_a_path(tmp_path):
    path, address = tmp_path / "a.mcap", str(tmp_path / "cam.sock")
    with recorded_lanes(path, address) as (writer,):
        writer.write(np.zeros(1))
    with running("play", path, "--wait-for-readers", 1) as player:
        name = player.stderr.readline().decode().removeprefix("Playing ").partition(",")[0]
        assert ("/" in name, os.path.exists(address)) == (False, False)
        with fl.Reader(name) as reader:
            assert len(list(reader)) == 1


def segments_in(folder, suffix=".mcap"):
    return sorted(folder.glob(f"log-*{suffix}"))


def test_segments_stand_alone_and_hold_each_frame_once(tmp_path):
    count = 0
    with recorded_lanes(tmp_path / "log.mcap", "cam", "imu", "idle", segment_s=0.05) as writers:
        while len(segments_in(tmp_path)) < 6:
            count += 1
            writers[0].write(pattern(0, (150, 150, 3)))
            writers[1].write(np.zeros(6))
            time.sleep(0.001)
        eventually(lambda: segments_in(tmp_path)[0].read_bytes().endswith(b"MCAP0\r\n"))
    for lane in ("cam", "imu"):
        frames = itertools.chain(*map(read, segments_in(tmp_path)))
        assert [frame.seq for frame in frames if frame.lane == lane] == list(range(1, count + 1))
    assert sorted(tmp_path.iterdir()) == segments_in(tmp_path)


def test_each_segment_of_a_video_plays_alone(tmp_path):
    count = 0
    with recorded_lanes(tmp_path / "log.mp4", "cam", segment_s=0.1) as (writer,):
        while len(segments_in(tmp_path, ".mp4")) < 3:
            count = writer.write(pattern(count))
            time.sleep(0.005)
    for path in segments_in(tmp_path, ".mp4"):
        with av.open(str(path)) as video:
            count -= len(list(video.decode(video=0)))
    assert count == 0


def test_a_segment_from_the_future_does_not_stop_the_removal_of_others(tmp_path):
    path = tmp_path / "log.mcap"
    with recorded_lanes(path, "cam", segment_s=0.1, keep_s=3600) as (writer,):
        while len(segments_in(tmp_path)) < 3:
            writer.write(np.zeros(1))
            time.sleep(0.01)
    first, *others = segments_in(tmp_path)
    os.utime(first, (0, time.time() + 10**6))
    for file in others:
        os.utime(file, (0, 0))
    with Archive(path, mcap_sink.McapSink, segment_s=0.1, keep_s=3600):
        assert segments_in(tmp_path) == [first]


def test_an_archive_outlives_its_hidden_folder_and_ages_while_no_frame_comes(tmp_path):
    claims = tmp_path / ".log.mcap.segments"
    with recorded_lanes(tmp_path / "log.mcap", "cam", segment_s=0.1, keep_s=3600) as (writer,):
        claims.rmdir()
        writer.write(np.zeros(1))
        (segment,) = eventually(lambda: segments_in(tmp_path))
        eventually(lambda: segment.read_bytes().endswith(MCAP0_MAGIC))
        os.utime(segment, (0, 0))
        eventually(lambda: not segment.exists())


def test_many_lanes_are_played_beyond_the_soft_limit_on_descriptors(tmp_path):
    with recorded_lanes(tmp_path / "a.mcap", *(f"lane{n}" for n in range(30))) as writers:
        for writer in writers:
            writer.write(np.zeros(1))
    with running("play", tmp_path / "a.mcap", wrapper=["prlimit", "--nofile=64:1024"]) as player:
        status, errors = outcome(player)
    assert (status, "Played 30 frames" in errors) == (0, True)


def test_an_archive_removes_only_its_own_old_files_also_after_a_kill(tmp_path, capsys):
    path, options = tmp_path / "log.mcap", ("--segment", 0.1, "--keep", "1h")

    def write_segments(writer, count):
        before = set(segments_in(tmp_path))
        while len(set(segments_in(tmp_path)) - before) < count:
            writer.write(np.zeros(1))
            time.sleep(0.01)

    with recorded_by_command(path, *options) as (writer, recorder):
        write_segments(writer, 6)
        assert "another framelane record" in refusal(capsys, "record", "cam", path, *options)
        recorder.kill()
    ours, replaced, linked, renamed, young, *_ = segments_in(tmp_path)
    lookalike = tmp_path / "log-20200101T000000.000Z.mcap"
    lookalike.write_bytes(ours.read_bytes())
    replaced.write_bytes(ours.read_bytes())
    linked.symlink_to(linked.rename(tmp_path / "elsewhere.mcap"))
    renamed = renamed.rename(tmp_path / "log-crash.mcap")
    others = [lookalike, replaced, linked, renamed]
    for file in (ours, *others):
        os.utime(file, (0, 0), follow_symlinks=False)

    with recorded_by_command(path, *options) as (writer, recorder):
        assert (ours.exists(), young.exists()) == (False, True)
        os.utime(young, (0, 0))
        write_segments(writer, 1)
        eventually(lambda: not young.exists())
        assert stopped(recorder)[0] == 0
    assert all(file.exists() for file in others)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a", "b", "x.mp4"], "holds one lane"),
        (["a*", "x.mp4"], "holds one lane"),
        (["a", "x.mp4", "--compress", "lz4"], "compressed already"),
        (["a", "x.mcap", "--keep", "1h"], "add --segment"),
        (["a", "x.mcap", "--segment", "1", "--keep", "soon"], "not a duration"),
        (["a", "x.mcap", "--segment", "0.001"], "at least"),
    ],
)
def test_options_that_do_not_go_together_are_refused(capsys, arguments, cause):
    assert cause in refusal(capsys, "record", *arguments, status=2)


def test_a_file_that_cannot_grow_ends_all_lanes_and_has_only_whole_frames(tmp_path):
    path, value = tmp_path / "a.mcap", {"left": pattern(0, (400, 400)), "right": pattern(1)}
    with (
        running("record", "cam", "imu", path, wrapper=["prlimit", "--fsize=500000"]) as recorder,
        fl.Writer("cam") as cam,
    ):
        cam.wait_for_readers(timeout=DEADLINE_S)
        for _ in range(9):
            cam.write(value, timeout=DEADLINE_S)
        status, said = outcome(recorder)
    assert (status, "File too large" in said, "is finished" in said) == (1, True, False)
    first, second = read(path)
    assert_holds(first, value)
    assert_holds(second, value)
