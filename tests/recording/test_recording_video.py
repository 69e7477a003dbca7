import contextlib
import time

import av
import numpy as np
import pytest
from recordings import outcome, recorded, recorded_by_command
from support.arrays import pattern
from support.processes import eventually

from framelane.recording import RecordingError
from framelane.sources.video import read_video

ORANGE = (230, 120, 20)


def plain(colour=ORANGE, height=48, width=64):
    return np.full((height, width, 3), colour, np.uint8)


def decode(path):
    with av.open(f"file:{path}") as container:
        return [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]


def assert_close(pixels, colour):
    assert np.abs(pixels.astype(int) - colour).max() <= 8


def test_a_lane_becomes_ordinary_video(tmp_path):
    path = tmp_path / "a b.mp4"
    with recorded_by_command(path) as (writer, recorder):
        for index in range(40):
            writer.write(plain((index * 6, 120, 20)), meta={"pts": 100 + index / 25})
        writer.close()
        assert outcome(recorder)[0] == 0
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert container.duration / av.time_base == pytest.approx(40 / 25, abs=0.01)
    for index, picture in zip(range(40), read_video(path), strict=True):
        assert picture.seconds == pytest.approx(index / 25, abs=1e-3)
        assert_close(picture.pixels, (index * 6, 120, 20))


def test_colours_survive_each_kind_of_picture(tmp_path, device):
    nv12 = av.VideoFrame.from_ndarray(plain(), "rgb24").to_ndarray(format="nv12")
    with recorded(tmp_path / "a.mp4", device=device) as writer:
        writer.write(plain()[..., ::-1], meta={"pix_fmt": "bgr24"})
        writer.write(nv12, meta={"pix_fmt": "nv12"})
        writer.write(np.moveaxis(plain() / 255, -1, 0))
        writer.write({"scores": np.ones(5), "image": plain()})
    pictures = decode(tmp_path / "a.mp4")
    assert len(pictures) == 4
    for _, pixels in pictures:
        assert_close(pixels, ORANGE)


@pytest.mark.parametrize(("size", "padded"), [((47, 63), (48, 64)), ((1, 1), (2, 2))])
def test_an_odd_side_gains_a_pixel(tmp_path, size, padded):
    with recorded(tmp_path / "a.mp4") as writer:
        writer.write(plain(ORANGE, *size))
    ((_, pixels),) = decode(tmp_path / "a.mp4")
    assert pixels.shape[:2] == padded
    assert_close(pixels, ORANGE)


def test_another_size_is_fitted_into_the_first(tmp_path):
    with recorded(tmp_path / "a.mp4") as writer:
        for size in [(48, 96), (96, 192), (101, 101), (1, 999)]:
            writer.write(plain(ORANGE, *size))
    pictures = [pixels for _, pixels in decode(tmp_path / "a.mp4")]
    assert [pixels.shape for pixels in pictures] == [(48, 96, 3)] * 4
    assert_close(pictures[1], ORANGE)
    assert_close(pictures[2][:, 32:64], ORANGE)
    assert_close(pictures[2][:, :16], 0)


def test_the_rate_varies_with_pts_or_else_with_the_time_of_publishing(tmp_path):
    with recorded(tmp_path / "a.mp4") as writer:
        for pts in [5, 5.01, 7.5, 7.6, 0, float("nan"), "soon", 1, float("inf")]:
            if pts == 0:
                time.sleep(0.2)
            writer.write(plain(), meta={"pts": pts})
    times = [seconds for seconds, _ in decode(tmp_path / "a.mp4")]
    assert times[:4] == pytest.approx([0, 0.01, 2.5, 2.6], abs=1e-3)
    assert times[4] - times[3] > 0.199
    assert (len(times), times) == (9, sorted(set(times)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [(np.ones(9), "not a picture"), ({}, "no arrays"), (plain(0, 2, 20_000), "at most 16384")],
)
def test_what_no_video_can_hold_ends_the_recording_and_loses_nothing(tmp_path, data, cause):
    def record(*frames):
        with recorded(tmp_path / "a.mp4") as writer:
            for frame in frames:
                writer.write(frame)

    with pytest.raises(RecordingError, match=cause):
        record(data)
    assert not list(tmp_path.iterdir())
    with pytest.raises(RecordingError, match=rf"{cause}.*\.mcap"):
        record(plain(), plain(), data)
    assert len(decode(tmp_path / "a.mp4")) == 2


def frames_in(path):
    with contextlib.suppress(av.InvalidDataError):  # A fragment is being written.
        return len(decode(path)) if path.read_bytes()[4:8] == b"ftyp" else 0


def test_a_killed_recorder_has_saved_the_frames_of_an_idle_lane(tmp_path):
    (path := tmp_path / "a.mp4").write_text("precious")
    with recorded_by_command(path, "--overwrite") as (writer, recorder):
        count = 0
        for total in (1, 2, 70):
            for index in range(count, total):
                writer.write(plain((index * 3, 120, 20)), meta={"pts": index**2 / 100})
            count = total
            eventually(lambda total=total: frames_in(path) == total)
        recorder.kill()
    for index, picture in zip(range(70), read_video(path), strict=True):
        assert picture.seconds == pytest.approx(index**2 / 100, abs=1e-3)
        assert_close(picture.pixels, (index * 3, 120, 20))


def test_the_old_file_stays_until_the_new_one_holds_a_frame(tmp_path):
    (path := tmp_path / "a.mp4").write_text("precious")
    room_for_the_header = ["prlimit", "--fsize=2000"]
    with recorded_by_command(path, "--overwrite", wrapper=room_for_the_header) as (
        writer,
        recorder,
    ):
        writer.write(pattern(0, (240, 320, 3)))
        assert outcome(recorder)[0] == 1
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_dark_grey_is_never_recorded_as_a_mask(tmp_path):
    path, dark = tmp_path / "a.mp4", np.zeros((48, 64), np.uint8)
    dark[:, 32:] = 3
    with recorded_by_command(path) as (writer, recorder):
        writer.write(dark)
        writer.close()
        assert outcome(recorder)[0] == 0
    assert_close(decode(path)[0][1], (0, 0, 0))
