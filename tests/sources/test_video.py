import itertools
import os
import subprocess
import sys

import av
import numpy as np
import pytest
from support.clips import add_cover_art, add_silence, assert_alike, decoded, make_clip, picture

from framelane.sources.decoding import VideoError
from framelane.sources.pixel_formats import PIXEL_FORMATS, Form, shape_of
from framelane.sources.video import describes_itself, read_video


def assert_shows(pictures, expected):
    assert_alike((pixels for pixels, _ in pictures), expected)


def refusal(path):
    with pytest.raises(VideoError) as caught:
        list(read_video(path))
    assert path.name in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "mov", "avi", "flv", "ts", "h264"])
def test_pictures_are_those_that_pyav_decodes(tmp_path, suffix):
    path = make_clip(tmp_path / f"clip.{suffix}")
    pictures = list(read_video(path))
    assert np.array_equal([pixels for pixels, _ in pictures], decoded(path))
    assert [seconds for _, seconds in pictures] == pytest.approx(np.arange(10) / 25)


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le", "gray", "gray16le", "bgra"])
def test_any_pixel_format_and_odd_size_becomes_rgb(tmp_path, pix_fmt):
    path = make_clip(tmp_path / "clip.mkv", codec="ffv1", pix_fmt=pix_fmt, size=(37, 51))
    assert_shows(read_video(path), [picture(index, 37, 51) for index in range(10)])


@pytest.mark.parametrize(("degrees", "left_turns"), [(90, 1), (180, 2), (-90, 3)])
def test_a_rotation_tag_is_applied(tmp_path, degrees, left_turns):
    path = make_clip(tmp_path / "phone.mp4", rotation=degrees)
    assert_shows(read_video(path), [np.rot90(picture(index), left_turns) for index in range(10)])


@pytest.mark.parametrize("pix_fmt", PIXEL_FORMATS)
def test_a_rotated_clip_takes_any_form(tmp_path, pix_fmt):
    path = make_clip(tmp_path / "phone.mp4", rotation=90)
    pixels, _ = next(read_video(path, Form(pix_fmt, (24, 32))))
    assert (pixels.shape, pixels.dtype) == (shape_of(pix_fmt, 24, 32), PIXEL_FORMATS[pix_fmt].dtype)
    if pix_fmt == "grayf32le":  # FFmpeg would take it for the limited range.
        pixels, pix_fmt = (pixels * 255).round().astype(np.uint8), "gray"
    readable = {"rgbf32le": "gbrpf32le", "rgbaf32le": "gbrapf32le"}.get(pix_fmt, pix_fmt)
    rgb = av.VideoFrame.from_ndarray(pixels, readable).to_ndarray(format="rgb24")
    assert_alike([rgb.copy()], [np.rot90(picture(0))[::2, ::2]])


def test_a_planar_format_refuses_an_odd_size(tmp_path):
    path = make_clip(tmp_path / "clip.mkv", codec="ffv1", size=(37, 51))
    with pytest.raises(VideoError, match="nv12 needs an even width and height, not 51x37"):
        next(read_video(path, Form("nv12")))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_frame_rate_keeps_its_times(tmp_path, suffix):
    times_ms = [0, 40, 400, 440, 2000, 2080]
    path = make_clip(tmp_path / f"clip.{suffix}", times_ms=times_ms)
    assert [seconds * 1000 for _, seconds in read_video(path)] == pytest.approx(times_ms)


def test_the_resolution_may_change_midway(tmp_path):
    sizes = [(48, 64), (96, 80)]
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join(make_clip(tmp_path / "a.ts", size=s).read_bytes() for s in sizes))
    pictures = list(read_video(path))
    assert_shows(pictures, [picture(index, *size) for size in sizes for index in range(10)])
    assert [seconds for _, seconds in pictures] == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_cover_art_and_a_longer_sound_track_are_passed_over(tmp_path, suffix):
    path = make_clip(tmp_path / f"clip.{suffix}", audio_s=3, cover=suffix == "mp4")
    assert_shows(read_video(path), map(picture, range(10)))


@pytest.mark.parametrize(
    "name", ["été à 12:30.mp4", "take:1.mp4", "100%d #?.mp4", os.fsdecode(b"caf\xe9.mp4")]
)
def test_any_file_name_works(tmp_path, monkeypatch, name):
    make_clip(tmp_path / "clip.mp4").rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert len(list(read_video(name))) == 10


@pytest.mark.parametrize("length", [1, 10])
def test_a_loop_repeats_the_pictures_while_time_goes_on(tmp_path, length):
    path = make_clip(tmp_path / "clip.mp4", times_ms=range(0, 40 * length, 40))
    pictures = list(itertools.islice(read_video(path, loop=True), 25))
    assert_shows(pictures, [picture(index % length) for index in range(25)])
    assert [seconds for _, seconds in pictures] == pytest.approx(np.arange(25) / 25)


def test_what_is_no_file_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "does not exist" in refusal(tmp_path / "missing.mp4")
    assert "is a folder" in refusal(tmp_path)
    assert "is a pipe" in refusal(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("clip.mp4", b"", "is empty"),
        ("clip.mp4", b"<html>Not found</html>", "is not a video"),
        ("notes.txt", b"Buy more cameras.\n" * 500, "is not a video"),
        ("words.srt", b"1\n00:00:01,000 --> 00:00:02,000\nHello\n", "is not a video"),
        ("noise.bin", np.random.default_rng(0).bytes(32000), "is not a video"),
    ],
    ids=["empty", "html", "text", "subtitles", "noise"],
)
def test_a_file_that_is_no_video_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in refusal(tmp_path / name)


def test_a_song_with_cover_art_is_no_video(tmp_path):
    with av.open(tmp_path / "song.mp4", "w") as container:
        write_cover, write_silence = add_cover_art(container), add_silence(container)
        write_cover()
        write_silence(1)
    assert "audio but no video" in refusal(tmp_path / "song.mp4")


@pytest.mark.parametrize("kept", [0.02, 0.6, 0.7])
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", None), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", None), ("a.avi", None)],
)
def test_a_truncated_file_is_named(tmp_path, name, options, kept):
    path = make_clip(tmp_path / name, codec="mpeg4", times_ms=range(0, 8000, 40), options=options)
    os.truncate(path, int(path.stat().st_size * kept))
    assert "is truncated" in refusal(path)


def test_pyav_is_needed_only_to_read_and_its_absence_gives_the_remedy():
    program = (
        "import sys; sys.modules['av'] = None\n"
        "from framelane.sources.video import read_video\n"
        "next(read_video('clip.mp4'))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert result.stderr.endswith(b'needs PyAV: pip install "framelane[media]"\n')


def test_a_tag_that_is_not_utf8_does_not_matter(tmp_path):
    path = tmp_path / "old.avi"
    make_clip(path)
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"Caf\xe9"))
    assert len(list(read_video(path))) == 10


@pytest.mark.parametrize(
    ("name", "codec"), [("a.ts", "libx264"), ("a.m2ts", "libx264"), ("a.y4m", "rawvideo")]
)
def test_a_cut_shows_where_the_format_declares_no_length(tmp_path, name, codec):
    path = make_clip(tmp_path / name, codec=codec, times_ms=range(0, 2000, 40))
    assert len(list(read_video(path))) == 50
    os.truncate(path, path.stat().st_size // 2 + 77)
    assert "is truncated" in refusal(path)


@pytest.mark.parametrize("starts_ms", [(0, 3_600_000), (3_600_000, 0)])
def test_joined_mpeg_ts_plays_on_where_its_clock_jumps(tmp_path, starts_ms):
    with (tmp_path / "joined.ts").open("wb") as joined:
        for start in starts_ms:
            part = make_clip(tmp_path / "a.ts", times_ms=range(start, start + 400, 40))
            joined.write(part.read_bytes())
    times = [seconds for _, seconds in read_video(tmp_path / "joined.ts")]
    assert times == pytest.approx(np.arange(20) / 25)


def test_a_time_lapse_in_mpeg_ts_is_no_series_of_jumps(tmp_path):
    clip = make_clip(tmp_path / "a.ts", times_ms=range(0, 150_000, 15_000))
    assert np.diff([seconds for _, seconds in read_video(clip)])[1:] == pytest.approx(15)


def test_a_bare_stream_has_the_rate_that_it_declares(tmp_path):
    with av.open(tmp_path / "a.h264", "w") as container:
        stream = container.add_stream("libx264", 60, height=48, width=64)
        for index in range(10):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(index), "rgb24")))
        container.mux(stream.encode())
    times = [seconds for _, seconds in read_video(tmp_path / "a.h264")]
    assert times == pytest.approx(np.arange(10) / 60)


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "flv", "h264", "hevc", "mjpeg"])
def test_compressed_video_is_not_taken_for_raw_pixels(tmp_path, suffix):
    codec = {"hevc": "libx265", "mjpeg": "mjpeg"}.get(suffix, "libx264")
    pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    clip = make_clip(tmp_path / f"a.{suffix}", codec=codec, pix_fmt=pix_fmt)
    assert describes_itself(clip.read_bytes())
    assert len(list(read_video(clip))) == 10


def test_mpeg_ts_that_gains_a_stream_plays_to_its_end(tmp_path):
    silent = make_clip(tmp_path / "a.ts", times_ms=range(0, 30_000, 40)).read_bytes()
    with av.open(tmp_path / "b.ts", "w", options={"tables_version": "1"}) as container:
        container.add_stream("libx264", 25, width=64, height=48)
        add_silence(container)(1)
    (tmp_path / "c.ts").write_bytes(silent + (tmp_path / "b.ts").read_bytes() + silent)
    assert len(list(read_video(tmp_path / "c.ts"))) == 1500


def test_mpeg_ts_is_told_from_raw_pixels_however_it_begins(tmp_path):
    whole = make_clip(tmp_path / "clip.ts").read_bytes()
    padded_table = b"G@\0\x31\xa6\0".ljust(171, b"\xff")  # As GStreamer writes it.
    for head in whole[:188], whole[188:376], whole[3 * 188 :], padded_table:
        assert describes_itself(head)
    for pixel in b"G", b"G@\0", b"G@\0\xff", b"G@\x11\x10":
        assert not describes_itself(pixel * 4096)
