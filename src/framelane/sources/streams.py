"""Stream URLs and V4L2 cameras, and opening them again when they break.

FFmpeg waits for these without answering signals, so a command reads them on another thread.
"""

import errno
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from framelane._text import without_secrets
from framelane.sources.decoding import (
    LOW_DELAY,
    SEGMENTED_FORMATS,
    SHORT_LOOK,
    Decoded,
    Refused,
    Settings,
    Timeline,
    VideoError,
    decode_live,
    decode_whole,
    open_video,
    require_pyav,
    usual_gap,
)
from framelane.sources.ffmpeg_log import watching_log
from framelane.sources.tls import require_certificates

_SILENCE_S = 10.0
_PLAYLIST_PATIENCE = 9  # Times the silence. A playlist may rest for 1.5 of its segments.
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.1, 0.5
_RETRY_AFTER_REFUSAL_S = 30.0  # Cameras lock an account after a few wrong passwords in a row.
_OPTIONS = LOW_DELAY | {
    "rtsp_flags": "prefer_tcp",  # RTSP over UDP loses packets of large frames.
    "http_persistent": "0",  # Or PyAV 19 aborts the process if a playlist's last segment fails.
    # Or a playlist that no longer grows passes for one that has ended.
    "max_reload": "1000000",
    "m3u8_hold_counters": "1000000",
}
_RTSP_OPTIONS = {"analyzeduration": "1"}  # The server names the codecs, so no look is needed.
_SKIP_S = 0.25
# With these, FFmpeg reports a lost server as it does the end of a live stream.
_ENDLESS_SCHEMES = ("rtsp", "rtmp", "rtp", "srt", "udp")
_NO_CONNECTION = "the connection failed or broke off, or the server cannot seek in the file"
_CAMERA_CAUSES = {
    errno.ENOTTY: "it is not a V4L2 camera",
    errno.ENODEV: "it captures no video. Many cameras have a second device: try the other one.",
    errno.ENOENT: "it does not exist. Is it plugged in?",
    errno.EACCES: 'permission denied. Join the group "video".',
    errno.EBUSY: "another program is using it",
    errno.EINVAL: "it does not offer this format, or an option is wrong",
}


class Stream:
    """A URL. Times go on growing from one `play` to the next."""

    def __init__(self, url: str, settings: Settings, silence_s: float = _SILENCE_S) -> None:
        self.name = without_secrets(url)
        self.is_recording = False
        """Whether it declared a duration when it was last opened."""
        self.is_live = False
        """Whether it sets the pace."""
        self._is_live_playlist = False
        self._url, self._settings, self._silence_s = url, settings, silence_s
        self._timeline = Timeline()
        self._played = 0  # The frames of a recording that broke off.

    def play(self) -> Iterator[Decoded]:
        """Yield the frames of one connection. A recording that broke off goes on where it was.

        Raises:
            VideoError: it cannot be opened, breaks off or falls silent.
            Refused: its certificate, its password or an option is wrong.
        """
        require_pyav()
        import av.error

        try:
            yield from self._play()
        except (av.error.ExitError, av.error.TimeoutError):
            raise VideoError(f'"{self.name}" has sent nothing for {self._silence_s:g} s') from None
        except av.error.InvalidDataError:
            raise VideoError(f'"{self.name}" is not a video, or is damaged') from None
        except av.error.FFmpegError as error:
            is_lost = error.errno == errno.EIO or isinstance(error, EOFError)
            refusals = (
                av.error.HTTPUnauthorizedError,
                av.error.HTTPForbiddenError,
                av.error.ProtocolNotFoundError,
            )
            kind = Refused if isinstance(error, refusals) else VideoError
            cause = _NO_CONNECTION if is_lost else error.strerror
            raise kind(f'"{self.name}" cannot be read: {cause}') from None

    def _play(self) -> Iterator[Decoded]:
        name, settings, silence_s = self.name, self._settings, self._silence_s
        scheme = self._url.partition(":")[0].lower()
        defaults, patience_s = _OPTIONS | require_certificates(settings.ca_file), silence_s
        if scheme.startswith("rtsp"):
            defaults |= _RTSP_OPTIONS
        elif scheme in ("tcp", "tls"):
            defaults |= SHORT_LOOK
        elif scheme.startswith("http"):  # It may be a playlist, so time each connection instead.
            defaults["rw_timeout"] = str(round(silence_s * 1e6))
            patience_s *= _PLAYLIST_PATIENCE
        with (
            watching_log(name) as log,
            open_video(
                name, self._url, settings, defaults, timeout=(silence_s, patience_s)
            ) as video,
        ):
            if self._is_live_playlist and video.container.duration:  # Only what it left behind.
                raise VideoError(f'"{name}" has ended')
            self.is_recording = bool(video.container.duration)
            is_segmented = video.container.format.name in SEGMENTED_FORMATS
            self._is_live_playlist = is_segmented and not self.is_recording
            self.is_live = not (self.is_recording or is_segmented)
            frames = (
                itertools.islice(decode_whole(video), self._played, None)
                if self.is_recording
                else decode_live(video, patience_s if is_segmented else silence_s)
            )
            step_s, last_s = float(usual_gap(video)), None
            for decoded in self._timeline.place(video, frames, is_live=not self.is_recording):
                log.check()
                if self.is_recording and log.lost_segment:
                    break
                self._played += self.is_recording
                # While a gap of expired segments was waited out, as many more would expire.
                limit_s = _SKIP_S + 2 * step_s
                step_s = step_s if last_s is None else decoded.seconds - last_s
                has_skipped, last_s = self._is_live_playlist and step_s > limit_s, decoded.seconds
                yield decoded._replace(is_live=self.is_live or has_skipped)
            log.check()
            if log.lost_playlist or (self.is_recording and log.lost_segment):
                raise VideoError(f'"{name}" broke off: a part of it cannot be fetched')
            if self.is_live and scheme.startswith(_ENDLESS_SCHEMES):
                raise VideoError(f'"{name}" broke off: its server hung up')
        self._played = 0


class Camera:
    """A V4L2 device, which is asked for `size` and `rate`."""

    is_recording, is_live = False, True

    def __init__(
        self, path: Path, settings: Settings, size: tuple[int, int] | None, rate: float | None
    ) -> None:
        self.name, self._settings, self._timeline = str(path), settings, Timeline()
        self._defaults = LOW_DELAY | ({"framerate": f"{rate:g}"} if rate else {})
        if size is not None:
            self._defaults["video_size"] = "{}x{}".format(*size)

    def play(self) -> Iterator[Decoded]:
        """Raises VideoError if it is not available or fails, and Refused if it is no camera."""
        require_pyav()
        from av import FFmpegError

        name, video = self.name, None
        try:
            with (
                watching_log(name) as log,
                open_video(name, name, self._settings, self._defaults, format="v4l2") as video,
            ):
                for decoded in self._timeline.place(video, decode_live(video), is_live=True):
                    log.check()
                    yield decoded
        except FFmpegError as error:
            if video is not None:
                raise VideoError(f'"{name}" failed or was unplugged: {error.strerror}') from None
            kind = Refused if error.errno in (errno.ENOTTY, errno.EINVAL) else VideoError
            cause = _CAMERA_CAUSES.get(error.errno or 0, error.strerror)
            raise kind(f'"{name}" cannot be read: {cause}') from None


def keep_playing(
    source: Stream | Camera,
    *,
    loop: bool,
    reconnect: bool,
    on_outage: Callable[[str | None], None],
    stop: threading.Event,
) -> Iterator[Decoded]:
    """Its frames, through outages if `reconnect`, or if `loop` and it is no recording.

    `on_outage` gets the cause after each try that fails, and None before the next frame.

    Raises:
        VideoError: it fails and is not tried again, or is refused before it has ever played.
    """
    has_played, is_down, delay_s = False, False, _FIRST_RETRY_S
    while not stop.is_set():
        began = None
        try:
            for decoded in source.play():
                if began is None:
                    began, has_played = time.monotonic(), True
                    if is_down:
                        is_down = False
                        on_outage(None)
                yield decoded
            if not source.is_recording and (loop or reconnect):
                raise VideoError(f'"{source.name}" has ended')
            if not loop:
                return
        except VideoError as error:
            is_refused = isinstance(error, Refused)
            is_retried = reconnect or (loop and not source.is_recording)
            if not is_retried or (is_refused and not has_played):
                raise
            is_down = True
            on_outage(str(error))
            if began is not None and time.monotonic() - began > _LONGEST_RETRY_S:
                delay_s = _FIRST_RETRY_S
            stop.wait(_RETRY_AFTER_REFUSAL_S if is_refused else delay_s)
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S)
