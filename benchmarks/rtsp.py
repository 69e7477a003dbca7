"""A real RTSP server on loopback, and cameras that publish to it. It needs `mediamtx`."""

import contextlib
import json
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import av
import numpy as np

RATE = 30
_START_TIMEOUT_S = 30
_OTHER_LISTENERS = ("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt")


class Server:
    """MediaMTX with one listener: RTSP over TCP. Readers need `password`, if there is one."""

    def __init__(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.process: subprocess.Popen[bytes] | None = None
        self._folder = tempfile.TemporaryDirectory()

    def url(self, name: str, password: str | None = None) -> str:
        return f"rtsp://{f'viewer:{password}@' if password else ''}127.0.0.1:{self.port}/{name}"

    def start(self, password: str | None = None) -> None:
        """Returns once it listens."""
        reader = {"user": "viewer", "pass": password} if password else {"user": "any"}
        config = dict.fromkeys(_OTHER_LISTENERS, False) | {
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                reader | {"permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
        }
        path = Path(self._folder.name, "mediamtx.yml")
        path.write_text(json.dumps(config))  # JSON is YAML.
        self.process = subprocess.Popen(["mediamtx", path], cwd=self._folder.name)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.005)
        raise RuntimeError("mediamtx did not start")

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._folder.cleanup()


@contextlib.contextmanager
def camera(url: str, size: tuple[int, int], codec: str = "libx264") -> Iterator[None]:
    """Publishes whenever the server is there, with a key frame each second."""
    stop = threading.Event()

    def run() -> None:
        while not stop.wait(0.05):
            with contextlib.suppress(av.FFmpegError):
                _publish(url, size, codec, stop)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_START_TIMEOUT_S)


def _publish(url: str, size: tuple[int, int], codec: str, stop: threading.Event) -> None:
    width, height = size
    planes = np.add.outer(np.arange(height * 3 // 2), np.arange(width)).astype(np.uint8)
    options = {"preset": "ultrafast", "tune": "zerolatency"} if codec == "libx264" else {}
    with av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as output:
        stream = output.add_stream(codec, RATE, options, width=width, height=height)
        stream.codec_context.gop_size, stream.codec_context.thread_count = RATE, 1
        output.start_encoding()
        index, started = 0, time.monotonic()
        while not stop.wait(started + index / RATE - time.monotonic()):
            frame = av.VideoFrame.from_ndarray(planes + np.uint8(index % 256), "yuv420p")
            frame.pts = index
            output.mux(stream.encode(frame))
            index += 1
