"""`framelane pub` against a real RTSP server."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from piping import finish
from support.commands import refusal, running
from support.processes import DEADLINE_S, eventually

import framelane as fl
from benchmarks import rtsp
from framelane.sources.decoding import Settings, VideoError
from framelane.sources.streams import Stream

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx"),
]

ROOT = Path(__file__).parents[2]


@pytest.fixture
def server():
    with rtsp.Server() as server:
        yield server


@pytest.fixture
def url(server):
    """That of a camera which is playing."""
    server.start()
    with rtsp.camera(url := server.url("door"), (64, 48)):
        eventually(lambda: plays(url), DEADLINE_S)
        yield url


def plays(url):
    try:
        return bool(next(Stream(url, Settings()).play()))
    except VideoError:
        return False


def outage():
    return next((lane.stats.outage for lane in fl.lanes() if lane.stats), None)


def read_until(reader, condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition(frame := reader.read(deadline - time.monotonic())):
        frame.release()
    return frame


def test_a_killed_server_is_a_failure(server, url):
    with running("pub", "cam", url) as process, fl.Reader("cam") as reader:
        reader.read(DEADLINE_S)
        server.kill()
        with pytest.raises(fl.PeerDied, match="broke off"):
            read_until(reader, lambda _: False)
        assert finish(process)[0] == 1


def test_a_paused_server_is_a_failure(server, url):
    frames = Stream(url, Settings(), silence_s=2).play()
    next(frames)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(VideoError, match=r"has sent no(thing| picture) for 2 s"):
        list(frames)
    server.kill()


def test_the_first_frames_come_in_no_burst(url):
    """Held back for a look at the stream, a second of them would come at once."""
    with running("pub", "cam", url, "--wait-for-readers", 1), fl.Reader("cam") as reader:
        first = reader.read(DEADLINE_S).timestamp_ns
        later = read_until(reader, lambda frame: frame.meta["pts"] >= 1).timestamp_ns
    assert later - first > 0.3e9


@pytest.mark.parametrize("option", ["--reconnect", "--loop"])
def test_the_lane_outlasts_outages_and_a_change_of_size_and_codec(server, option):
    arguments = "pub", "cam", server.url("door", "secret"), option
    with running(*arguments) as process, fl.Reader("cam", mode="latest") as reader:
        times = []
        for size, codec in ((64, 48), "libx264"), ((96, 80), "mpeg4"):
            eventually(outage, DEADLINE_S)
            assert "secret" not in (outage() or "")
            server.start("secret")
            with rtsp.camera(server.url("door"), size, codec):
                frame = read_until(reader, lambda frame, size=size: frame.shape[1::-1] == size)
                times.append((frame.meta["pts"], frame.timestamp_ns / 1e9))
                assert outage() is None
                server.kill()
        (pts, clock), (later_pts, later_clock) = times
        assert later_pts - pts > (later_clock - clock) / 2  # The outage counts.
        process.terminate()
        status, _, errors = finish(process)
    assert (status, "secret" in str(errors)) == (0, False)


def test_frames_resume_after_a_paused_server_and_a_signal_ends_the_wait(server, url):
    with (
        running("pub", "cam", url, "--reconnect") as process,
        fl.Reader("cam", mode="latest") as cam,
    ):
        cam.read(DEADLINE_S)
        server.process.send_signal(signal.SIGSTOP)
        eventually(outage, DEADLINE_S)
        server.process.send_signal(signal.SIGCONT)
        woken_ns = time.monotonic_ns()
        read_until(cam, lambda frame: frame.timestamp_ns > woken_ns)
        server.process.send_signal(signal.SIGSTOP)
        process.terminate()
        assert process.wait(8) == 0  # Before the silence ends it.
        server.kill()


def test_a_wrong_password_is_not_tried_again(server, capsys):
    server.start("secret")
    line = refusal(capsys, "pub", "cam", server.url("door", "guess"), "--reconnect")
    assert ("401" in line, "guess" in line) == (True, False)


def test_three_cameras_run_through_kills_of_their_server():
    command = [sys.executable, "-m", "benchmarks.cameras", "--kills=6", "--outage=1", "--resume=20"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=110)
