import http.server
import io
import itertools
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image
from piping import finish, lasting_lines, pixels_of, published, times_of
from support.clips import assert_alike, decoded, make_clip, picture
from support.commands import refusal, run_here, running
from support.processes import DEADLINE_S, eventually

import framelane as fl
from framelane.sources.decoding import Settings, VideoError
from framelane.sources.streams import Stream, keep_playing


class Handler(http.server.BaseHTTPRequestHandler):
    """Sends a file with no length, as a camera would. /stall and /drop do not end it."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.asked.set()
        folder, _, name = self.path.partition("?")[0].rpartition("/")
        if not (path := self.server.folder / name).exists():
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Connection", "close")
        if folder == "/drop":
            self.end_headers()
            self.wfile.write(path.read_bytes())
            return
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if content := path.read_bytes():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(content), content))
        if folder == "/stall":
            self.server.closing.wait(DEADLINE_S)
        else:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.url = tmp_path, f"http://127.0.0.1:{server.server_port}"
        server.asked, server.closing = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_file_at_a_url_plays_at_its_own_pace_and_loops(server, tmp_path):
    clip = make_clip(tmp_path / "clip.mkv")
    received = published(f"{server.url}/clip.mkv", "--loop", "--frames", 12)
    assert np.array_equal(pixels_of(received), (decoded(clip) * 2)[:12])
    assert times_of(received) == pytest.approx(np.arange(12) / 25)
    assert received[-1].timestamp_ns - received[0].timestamp_ns > 0.25e9
    eventually(lambda: all(each.name != "framelane-source" for each in threading.enumerate()))


def test_a_live_stream_is_published_as_it_comes(server, tmp_path, capsys):
    clip = make_clip(tmp_path / "live.ts", times_ms=range(0, 200_000, 2000))  # Too long to wait.
    assert np.array_equal(pixels_of(published(f"{server.url}/live.ts")), decoded(clip))
    assert run_here("pub", "cam", f"{server.url}/live.ts", "--fps", 5) == 2
    assert "sets its own pace" in capsys.readouterr().err


def test_a_live_stream_goes_on_after_damage(server, tmp_path):
    first, second = (make_clip(tmp_path / name) for name in ("a.ts", "b.ts"))
    start = first.read_bytes()
    (tmp_path / "live.ts").write_bytes(start[:1000] + start[1300:] + second.read_bytes())
    assert np.array_equal(pixels_of(published(f"{server.url}/live.ts"))[-10:], decoded(second))


@pytest.mark.parametrize(("name", "cause"), [("gone.ts", "404"), ("page.html", "not a video")])
def test_a_wrong_url_is_named_without_its_secrets(server, tmp_path, capsys, name, cause):
    (tmp_path / "page.html").write_text("<html>Sign in</html>")
    url = f"{server.url}/{name}"
    assert run_here("pub", "cam", url.replace("://", "://admin:secret@") + "?key=secret") == 1
    (line,) = lasting_lines(capsys.readouterr().err)
    assert f'"{url}"' in line
    assert cause in line
    assert "secret" not in line


@pytest.mark.parametrize("password", ["secret?x", "x?secret", "secret/x", "secret@x", "x#secret"])
def test_no_password_shows_whatever_is_in_it(capsys, password):
    url = f"unknown://admin:{password}@127.0.0.1/cam"
    assert "secret" not in refusal(capsys, "pub", "cam", url)
    assert "secret" not in refusal(capsys, "pub", url, "cam", status=2)
    for mistyped in f" {url}", f"door={url}":
        assert "secret" not in refusal(capsys, "pub", "cam", mistyped)


def test_a_dropped_connection_is_an_error(server, tmp_path, capsys):
    make_clip(tmp_path / "live.ts", times_ms=range(0, 12_000, 40))
    assert len(published(f"{server.url}/drop/live.ts", status=1)) > 200
    assert "the connection failed or broke off" in capsys.readouterr().err


@pytest.mark.parametrize("length", [1, 300])
def test_a_stream_that_falls_silent_is_an_error(server, tmp_path, length):
    make_clip(tmp_path / "live.ts", times_ms=range(0, 40 * length, 40))
    with pytest.raises(VideoError, match=r"has sent no(thing| picture) for 0\.5 s"):
        list(Stream(f"{server.url}/stall/live.ts", Settings(), silence_s=0.5).play())


def test_a_signal_ends_the_wait_for_a_stream_and_no_library_is_torn_down_under_it(server, tmp_path):
    (tmp_path / "live.ts").touch()
    program = """if True:
        import ctypes, runpy, sys
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.abort, None, None)
        del sys.argv[1:4]
        runpy.run_module("framelane", run_name="__main__")
    """
    wrapper = [sys.executable, "-c", program]
    with running("pub", "cam", f"{server.url}/stall/live.ts", wrapper=wrapper) as process:
        assert server.asked.wait(DEADLINE_S)
        process.send_signal(signal.SIGTERM)
        process.wait(8)  # Before the silence ends it.
        assert finish(process) == (0, b"Published 0 frames.\n", [])


def test_ffmpeg_may_still_log_once_python_has_ended():
    """libc's exit handlers run after Python's, as a thread that is stuck in a stream may."""
    program = """if True:
        import ctypes, av.format
        from framelane.sources.ffmpeg_log import watching_log

        unfinished = watching_log("stream")
        unfinished.__enter__()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(unfinished))
        log = ctypes.CDLL(av.format.__file__).av_log
        ctypes.CDLL(None).__cxa_atexit(log, None, None)
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=DEADLINE_S).returncode == 0


def test_reconnect_goes_on_after_breaks_with_few_lines(server, tmp_path, capsys):
    make_clip(tmp_path / "live.ts")
    received = published(f"{server.url}/live.ts", "--reconnect", "--frames", 75)
    assert np.all(np.diff(times_of(received)) > 0)
    lines = lasting_lines(capsys.readouterr().err)
    assert (len(lines), "keeps breaking" in lines[-1]) == (11, True)


def test_a_recording_that_broke_off_goes_on_where_it_was(server, tmp_path):
    path = make_clip(tmp_path / "clip.mkv", codec="mpeg4", times_ms=range(0, 8000, 40))
    whole, expected = path.read_bytes(), decoded(path)
    path.write_bytes(whole[: len(whole) // 2])
    stream = Stream(f"{server.url}/clip.mkv", Settings())
    frames = keep_playing(
        stream,
        loop=False,
        reconnect=True,
        on_outage=lambda cause: cause and path.write_bytes(whole),
        stop=threading.Event(),
    )
    assert np.array_equal([each.frame.to_ndarray(format="rgb24") for each in frames], expected)


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [("unknown://cam", [], "Protocol not found"), ("{}/live.ts", ["-o", "seekable=x"], "value")],
)
def test_what_no_retry_can_cure_ends_it(server, capsys, url, options, cause):
    assert cause in refusal(capsys, "pub", "cam", url.format(server.url), "--reconnect", *options)


def write_playlist(folder, count, end=""):
    """Live, with segments that last twice the silence that the tests allow."""
    make_clip(folder / "a.ts", times_ms=range(0, 1000, 40))
    text = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n" + "#EXTINF:1,\na.ts\n" * count + end
    (folder / "next").write_text(text)
    (folder / "next").rename(folder / "live.m3u8")


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("ends", None),
        ("vanishes", "broke off"),
        pytest.param("rests", "sent no", marks=pytest.mark.slow),
    ],
)
def test_a_live_playlist_may_outwait_the_silence_and_ends_only_by_its_end_tag(
    server, tmp_path, then, cause
):
    write_playlist(tmp_path, 3)
    frames = Stream(f"{server.url}/live.m3u8", Settings(), silence_s=0.5).play()
    next(frames)
    if then == "vanishes":
        (tmp_path / "live.m3u8").unlink()
    if then == "ends":
        write_playlist(tmp_path, 4, "#EXT-X-ENDLIST\n")
        assert 1 + sum(1 for _ in frames) == 100
    else:
        with pytest.raises(VideoError, match=cause):
            list(frames)


def test_reconnect_waits_for_a_live_playlist_that_has_ended_and_does_not_replay_it(
    server, tmp_path
):
    def on_outage(cause):
        outages.append((cause, len(times)))
        if len(outages) == 3:
            write_playlist(tmp_path, 3)

    write_playlist(tmp_path, 3)
    outages, times = [], []
    stream, stop = Stream(f"{server.url}/live.m3u8", Settings()), threading.Event()
    for each in keep_playing(stream, loop=False, reconnect=True, on_outage=on_outage, stop=stop):
        times.append(each.seconds)
        assert not each.is_live
        if len(times) == 1:
            write_playlist(tmp_path, 3, "#EXT-X-ENDLIST\n")
        if outages:
            break
    assert outages == [(f'"{stream.name}" has ended', 75)] * 3 + [(None, 75)]
    assert times[75] - times[74] >= 0.7  # The waits between the tries.


def mjpeg_part(damage=lambda jpeg: jpeg):
    Image.fromarray(picture(0)).save(file := io.BytesIO(), "jpeg")
    jpeg = damage(file.getvalue())
    head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
    return head + jpeg + b"\r\n"


def odd_sampling(jpeg):
    """FFmpeg calls this a feature that it lacks."""
    return jpeg.replace(b"\x03\x01\x22\x00\x02\x11", b"\x03\x01\x32\x00\x02\x23")


def test_a_live_stream_goes_on_after_a_damaged_header(server, tmp_path):
    (tmp_path / "video").write_bytes(mjpeg_part() * 3 + mjpeg_part(odd_sampling) + mjpeg_part() * 3)
    assert len(published(f"{server.url}/video")) == 6


def test_a_decoders_wrong_option_is_not_taken_for_damage(server, tmp_path, capsys):
    (tmp_path / "video").write_bytes(mjpeg_part() * 3)
    url = f"{server.url}/video"
    assert "value" in refusal(capsys, "pub", "cam", url, "-o", "skip_frame=x", "--reconnect")


def test_a_stream_that_flows_but_cannot_be_decoded_has_broken(server, tmp_path, monkeypatch):
    (tmp_path / "video").write_bytes(mjpeg_part() * 3 + mjpeg_part(odd_sampling) * 100)
    seconds = itertools.count()
    clock = SimpleNamespace(monotonic=lambda: next(seconds), monotonic_ns=time.monotonic_ns)
    monkeypatch.setattr("framelane.sources.decoding.time", clock)
    with pytest.raises(VideoError, match="nothing that can be decoded for 60 s"):
        list(Stream(f"{server.url}/video", Settings()).play())


def test_a_live_stream_without_stamps_is_timed_as_it_arrives(server, tmp_path):
    (tmp_path / "video").write_bytes(mjpeg_part() * 5)
    frames = Stream(f"{server.url}/video", Settings()).play()
    assert next(frames).seconds == 0
    time.sleep(0.2)
    assert next(frames).seconds >= 0.2
    frames.close()


def test_a_password_in_the_path_stays_out_of_messages(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"rtsp://127.0.0.1:{unused.getsockname()[1]}/user=admin&password=hush&channel=1"
        line = refusal(capsys, "pub", "cam", url)
    assert "password=...&channel=1" in line
    assert "hush" not in line


def test_a_live_playlist_does_not_wait_out_the_segments_that_it_missed(server, tmp_path):
    text = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n"
    for start in (0, 9000, 18_000):
        make_clip(tmp_path / f"{start}.ts", times_ms=range(start, start + 400, 40))
        text += f"#EXTINF:0.4,\n{start}.ts\n"
    (tmp_path / "live.m3u8").write_text(text)
    received = published(f"{server.url}/live.m3u8", "--frames", 21)
    assert times_of(received)[::10] == pytest.approx([0, 9, 18], abs=0.1)
    assert received[-1].timestamp_ns - received[0].timestamp_ns < 15e9


def test_a_live_stream_begins_at_a_key_frame_whatever_its_codec(server, tmp_path):
    frame = av.VideoFrame.from_ndarray(picture(15), "rgb24")
    with av.open(tmp_path / "late.mkv", "w", options={"live": "1"}) as late:
        stream = late.add_stream("mpeg4", 25, {"g": "10"}, height=48, width=64)
        packets = []
        for frame.pts in range(20):
            packets += stream.encode(frame)
        late.mux([*packets[1:], *stream.encode()])
    assert_alike(pixels_of(published(f"{server.url}/late.mkv")), [picture(15)] * 10)


@pytest.mark.parametrize("route", ["tcp", "pipe"])
def test_a_bare_stream_is_not_held_back(route):
    noise = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
    Image.fromarray(noise).save(jpeg := io.BytesIO(), "JPEG")
    with socket.create_server(("127.0.0.1", 0)) as listener, fl.Reader("cam", wait=False) as reader:
        source = f"tcp://127.0.0.1:{listener.getsockname()[1]}" if route == "tcp" else "-"
        with running("pub", "cam", source, stdin=subprocess.PIPE) as pub:
            listener.settimeout(DEADLINE_S)
            with listener.accept()[0].makefile("wb") if route == "tcp" else pub.stdin as sender:
                sender.write(jpeg.getvalue() * 30)
                sender.flush()
                patience_s = 9 if route == "tcp" else DEADLINE_S  # Silence ends the look at 10.
                assert reader.read(patience_s).array.shape == noise.shape
