import itertools
import signal
import time
from pathlib import Path

import av
import numpy as np
import pytest
from mcap.reader import make_reader
from recordings import outcome, played, read, recorded, recorded_by_command
from support.arrays import assert_same, pattern
from support.commands import refusal, run_here, running
from support.processes import DEADLINE_S, eventually, wait_to_be_killed

import framelane as fl


def make_clip(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, width=320, height=180)
        for seed in range(12):
            picture = av.VideoFrame.from_ndarray(pattern(seed, (180, 320, 3)), "rgb24")
            container.mux(stream.encode(picture))
        container.mux(stream.encode())


def log_times(path):
    """As the stock reader finds them through the index, which only a finished file has."""
    with path.open("rb") as file:
        messages = make_reader(file, validate_crcs=True).iter_messages(["/cam"])
        return [message.log_time for *_, message in messages]


def test_a_clip_comes_through_pub_record_and_play_as_pyav_decodes_it(tmp_path):
    clip, path = tmp_path / "clip.mp4", tmp_path / "a déjà vu: 1.MCAP"
    make_clip(clip)
    with running("record", "cam", path) as recorder:
        assert run_here("pub", "cam", clip, "--wait-for-readers", 1, "--fps", 0) == 0
        status, said = outcome(recorder)
    assert status == 0
    assert "Recorded 12 frames" in said
    assert len(log_times(path)) == 12

    with played(path) as (reader, player), av.open(str(clip)) as container:
        for frame, expected in zip(reader, container.decode(video=0), strict=True):
            assert_same(frame.array, expected.to_ndarray(format="rgb24"))
            assert frame.meta["pts"] == pytest.approx(expected.time)
        status, said = outcome(player)
    assert status == 0
    assert "Played 12 frames" in said
    assert "Warning" not in said


def test_timing_is_that_of_publishing_whatever_the_timestamps_and_the_recorders_delays(tmp_path):
    path, stamps, spans = tmp_path / "a.mcap", [10**18, -5, 7], []
    with recorded_by_command(path, "--frames", 3) as (writer, recorder):
        recorder.send_signal(signal.SIGSTOP)
        for stamp in [*stamps, 8]:
            before = time.time_ns()
            writer.write(pattern(0), timestamp_ns=stamp)
            spans.append((before, time.time_ns()))
            time.sleep(0.1)
        recorder.send_signal(signal.SIGCONT)
        assert outcome(recorder)[0] == 0
    times = log_times(path)
    for log_time, (before, after) in zip(times, spans[:3], strict=True):
        assert before - 50e6 < log_time < after + 50e6

    with played(path, "--speed", 0.5, "--wait-for-readers", 2) as (reader, _):
        began_ns = time.monotonic_ns()  # The first frame's own time could be late.
        with fl.Reader("replay"):
            frames = list(reader)
    assert [frame.timestamp_ns for frame in frames] == stamps
    assert frames[2]._published_ns - began_ns > 1.99 * (times[2] - times[0])


def test_a_loop_goes_on_until_it_is_stopped_and_may_be_restamped(tmp_path):
    path, start_ns = tmp_path / "a.mcap", time.monotonic_ns()
    with recorded(path) as writer:
        for index in range(3):
            writer.write(pattern(index), meta=index, timestamp_ns=0)
    with played(path, "--loop", "--restamp", "--speed", 0) as (reader, player):
        frames = list(itertools.islice(reader, 7))
        assert [frame.meta for frame in frames] == [0, 1, 2, 0, 1, 2, 0]
        assert all(start_ns < frame.timestamp_ns < time.monotonic_ns() for frame in frames)
        player.terminate()
        assert outcome(player)[0] == 0
        assert len(list(reader)) <= 5  # The end is clean.


def test_playing_to_an_fmvk_lane_leaves_meta_out(tmp_path, capsys):
    path, region = tmp_path / "a.mcap", tmp_path / "region"
    region.write_bytes(bytes(2 << 20))
    with recorded(path) as writer:
        writer.write(pattern(1, (8, 8, 4)), meta={"pix_fmt": "rgba"})
    assert run_here("play", path, f"fmvk:{region}") == 0
    assert "no room for meta" in capsys.readouterr().err
    with fl.Reader(f"fmvk:{region}") as reader:
        assert_same(reader.read(DEADLINE_S).array, pattern(1, (8, 8, 4)))


def test_seconds_end_the_recording_of_a_lane_that_goes_idle(tmp_path):
    with recorded_by_command(tmp_path / "a.mcap", "--seconds", 1) as (writer, recorder):
        writer.write(pattern(0))
        assert outcome(recorder)[0] == 0
    assert len(log_times(tmp_path / "a.mcap")) == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stop_at_full_speed_finishes_the_file_with_all_that_was_published(tmp_path, stop):
    path, picture = tmp_path / "a.mcap", pattern(0, (300, 300, 3))
    with recorded_by_command(path, wrapper=["env", "--default-signal=HUP"]) as (writer, recorder):
        for _ in range(20):
            writer.write(picture)
        recorder.send_signal(stop)
        while writer.stats().readers:
            writer.write(picture)
        status, said = outcome(recorder)
    assert status == 0
    assert len(log_times(path)) >= 20
    assert f"Recorded {len(log_times(path)):,} frames" in said


def test_a_stop_that_comes_twice_as_from_timeout_still_finishes_the_file(tmp_path):
    path = tmp_path / "a.mcap"
    with recorded_by_command(path) as (writer, recorder):
        writer.write(pattern(0))
        eventually(path.exists, DEADLINE_S)
        recorder.terminate()
        time.sleep(0.01)  # Or the kernel would merge the two.
        recorder.terminate()
        outcome(recorder)
    assert len(log_times(path)) == 1


def write_three_frames(parent):
    with fl.Writer("cam") as writer:
        writer.wait_for_readers()
        for seed in range(3):
            writer.write(pattern(seed))
        parent.send()
        wait_to_be_killed()


def test_the_writers_death_finishes_the_file_and_is_reported(tmp_path, spawn):
    with running("record", "cam", tmp_path / "a.mcap") as recorder:
        child = spawn(write_three_frames)
        child.receive()
        eventually((tmp_path / "a.mcap").exists, DEADLINE_S)
        child.kill()
        status, said = outcome(recorder)
    assert status == 1
    assert "died" in said
    assert "is finished, with 3 frames" in said
    assert len(log_times(tmp_path / "a.mcap")) == 3


def assert_plays_with_a_warning(path, expected):
    with played(path, "--speed", 0) as (reader, player):
        for frame, array in zip(reader, expected, strict=True):
            assert_same(frame.array, array)
        status, said = outcome(player)
    assert (status, "cut short" in said) == (0, True)


def test_a_killed_recorder_has_saved_the_frames_of_an_idle_lane(tmp_path):
    path, pictures = tmp_path / "a.mcap", [pattern(seed) for seed in range(5)]
    with recorded_by_command(path) as (writer, recorder):
        for picture in pictures:
            writer.write(picture)
        eventually(lambda: path.exists() and path.stat().st_size > 5 * pictures[0].nbytes)
        eventually(lambda: len(read(path)) == 5)
        recorder.kill()
    assert_plays_with_a_warning(path, pictures)


def test_a_file_that_cannot_grow_ends_the_recording_and_still_plays(tmp_path):
    path, pictures = tmp_path / "a.mcap", [pattern(seed, (300_000,)) for seed in range(9)]
    with recorded_by_command(path, wrapper=["prlimit", "--fsize=1000000"]) as (writer, recorder):
        for picture in pictures:
            writer.write(picture, timeout=DEADLINE_S)
        status, said = outcome(recorder)
    assert status == 1
    assert "File too large. It plays up to" in said.splitlines()[-1]
    assert_plays_with_a_warning(path, pictures[:3])


def test_a_failed_start_keeps_the_old_file_and_leaves_no_other(tmp_path):
    path = tmp_path / "a.mcap"
    path.write_text("precious")
    limit = ["prlimit", "--fsize=1000000"]
    with recorded_by_command(path, "--overwrite", wrapper=limit) as (writer, recorder):
        writer.write(np.zeros(2_000_000, np.uint8))
        assert outcome(recorder)[0] == 1
    with running("record", "nobody", path, "--overwrite") as recorder:
        assert b"once it has a writer" in recorder.stderr.readline()
        recorder.send_signal(signal.SIGINT)
        assert outcome(recorder) == (0, "Stopped before any frame.\n")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_an_existing_file_is_refused_before_the_lane_is_joined(tmp_path, capsys):
    (tmp_path / "a.mcap").write_text("precious")
    assert "--overwrite" in refusal(capsys, "record", "nobody", tmp_path / "a.mcap")
    assert (tmp_path / "a.mcap").read_text() == "precious"


def test_play_points_a_video_to_pub(tmp_path, capsys):
    make_clip(tmp_path / "clip.mp4")
    assert "framelane pub" in refusal(capsys, "play", tmp_path / "clip.mp4", "cam")


def private_kib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0])


def test_play_takes_no_second_recording_for_a_lane(capsys):
    assert "one at a time" in refusal(capsys, "play", "log-1.mcap", "log-2.mcap", status=2)


def test_ten_times_the_frames_take_no_more_memory(tmp_path):
    """Every frame is a chunk. An index of them in memory would take about 1 MiB."""
    path, picture, sizes = tmp_path / "a.mcap", np.zeros(256 << 10, np.uint8), []
    with recorded_by_command(path) as (writer, recorder):
        for count in (200, 900, 900):
            for _ in range(count):
                writer.write(picture)
            sizes.append(private_kib(recorder))
        writer.close()
        assert outcome(recorder)[0] == 0
    with path.open("rb") as file:
        assert len(make_reader(file).get_summary().chunk_indexes) == 2000
    path.unlink()
    assert min(np.diff(sizes)) < 200  # The allocator may take one step, but a leak shows in both.
    assert sizes[-1] - sizes[0] < 2048
