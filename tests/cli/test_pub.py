import json
import os
import pty
import re
import signal
import sys

import av
import numpy as np
import pytest
from PIL import Image
from piping import finish, lasting_lines, pixels_of, published, receiving, times_of
from support.clips import assert_alike, decoded, make_clip, picture
from support.commands import refusal, run, run_here, running
from support.processes import DEADLINE_S, eventually
from support.regions import BackingFile

import framelane as fl
from framelane.sources.julia import render_julia


@pytest.fixture
def clip(tmp_path):
    return make_clip(tmp_path / "clip.mp4")


def julia(shape, seconds):
    render_julia(pixels := np.empty(shape, np.uint8), seconds)
    return pixels


def span_s(received):
    return (received[-1].timestamp_ns - received[0].timestamp_ns) / 1e9


def test_a_clip_arrives_as_pyav_decodes_it_and_at_its_own_pace(clip, device, capsys):
    received = published(clip, "--device", device)
    errors = np.abs(np.array(pixels_of(received), int) - decoded(clip))
    assert errors.max() <= (0 if device == "cpu" else 8)  # Only FFmpeg rounds down.
    expected = [{"pix_fmt": "rgb24", "pts": index / 25} for index in range(10)]
    assert [frame.meta for frame in received] == expected
    assert span_s(received) > 0.2
    count = r"Published 10 frames in [0-9.]+ s, [0-9.]+ ms per frame\.\n"
    assert re.fullmatch(count, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("odd.mkv", {"codec": "ffv1", "size": (37, 51)}),
        ("ten bits.mkv", {"codec": "ffv1", "pix_fmt": "yuv420p10le"}),
        ("grey.mkv", {"codec": "ffv1", "pix_fmt": "gray"}),
        ("sound.mp4", {"audio_s": 3}),
        ("été à 12:30.mp4", {}),
    ],
)
def test_ordinary_files_arrive_as_pyav_decodes_them(tmp_path, name, options):
    path = make_clip(tmp_path / name, **options)
    assert np.array_equal(pixels_of(published(path, "--fps", 0)), decoded(path))


def test_a_phone_clip_is_upright_and_its_cover_art_is_passed_over(tmp_path):
    path = make_clip(tmp_path / "phone.mp4", rotation=-90, cover=True)
    upright = [np.rot90(picture(index), -1) for index in range(10)]
    assert_alike(pixels_of(published(path, "--fps", 0)), upright)


def test_fps_0_keeps_the_times_of_a_variable_frame_rate_but_does_not_wait(tmp_path):
    times_ms = [0, 40, 400, 1_000_000]  # Longer than a test may take.
    path = make_clip(tmp_path / "clip.mkv", times_ms=times_ms)
    assert times_of(published(path, "--fps", 0)) == pytest.approx(np.divide(times_ms, 1000))


def test_the_resolution_changes_midway_unless_a_size_is_given(tmp_path):
    sizes = [(48, 64), (96, 80)]
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join(make_clip(tmp_path / "a.ts", size=s).read_bytes() for s in sizes))
    expected = [picture(index, *size) for size in sizes for index in range(10)]
    assert_alike(pixels_of(published(path, "--fps", 0)), expected)
    scaled = published(path, "--fps", 0, "--size", "32x20", "--pix-fmt", "nv12")
    assert [(f.pixels.shape, f.meta["pix_fmt"]) for f in scaled] == [((30, 32), "nv12")] * 20


def test_a_loop_goes_on_at_the_given_rate_up_to_the_given_count(clip):
    received = published(clip, "--loop", "--frames", 25, "--fps", 80)
    assert np.array_equal(pixels_of(received), (decoded(clip) * 3)[:25])
    assert times_of(received) == pytest.approx(np.arange(25) / 80)
    assert span_s(received) > 0.15


def test_a_folder_plays_in_counting_order(tmp_path, capsys):
    for index, name in enumerate(["img1.png", "img2.JPG", "img10.png"]):
        Image.fromarray(picture(index)).save(tmp_path / name)
    (tmp_path / "img3.heic").touch()
    received = published(tmp_path, "--loop", "--frames", 4)
    assert_alike(pixels_of(received), map(picture, [0, 1, 2, 0]))
    assert times_of(received) == pytest.approx(np.arange(4) / 30)
    assert 'what is no image: "img3.heic".' in capsys.readouterr().err
    assert_alike(pixels_of(published(tmp_path / "img2.JPG")), [picture(1)])


def test_julia_has_the_given_size_and_needs_no_pyav(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    received = published("julia", "--size", "161x91", "--frames", 3, "--device", device)
    assert_alike(pixels_of(received), [julia((91, 161, 3), index / 30) for index in range(3)])


def test_an_ivshmem_lane_gets_every_frame(tmp_path, clip):
    received = published(clip, "--fps", 0, lane=BackingFile(tmp_path / "bar").ivshmem)
    assert np.array_equal(pixels_of(received), decoded(clip))
    assert received[0].meta == {"pix_fmt": "rgb24", "pts": 0}


def test_an_fmvk_lane_gets_rgba(tmp_path, clip, device):
    lane = BackingFile(tmp_path / "bar").fmvk
    sources = {
        (clip, "--fps", 0): decoded(clip, "rgba")[2],
        ("julia", "--size", "160x120", "--device", device): julia((120, 160, 4), 2 / 30),
    }
    for arguments, expected in sources.items():
        assert run_here("pub", lane, *arguments, "--frames", 3) == 0
        with fl.Reader(lane) as reader:
            frame = reader.read(DEADLINE_S)
            assert (frame.seq, frame.meta) == (3, None)
            assert_alike([frame.array], [expected])


def test_a_truncated_file_gives_its_frames_and_then_its_cause(tmp_path, capsys):
    path = make_clip(tmp_path / "cut.mkv", codec="mpeg4", times_ms=range(0, 8000, 40))
    whole = decoded(path)
    os.truncate(path, path.stat().st_size // 2)
    received = published(path, "--fps", 0, status=1)
    assert len(received) > 50
    assert np.array_equal(pixels_of(received), whole[: len(received)])
    (line,) = lasting_lines(capsys.readouterr().err)
    assert f"is truncated or damaged: it breaks off after {len(received)} frames" in line


@pytest.mark.parametrize(
    ("name", "cause"),
    [("notes.txt", "is not a video"), ("gone\n.mp4", "does not exist"), (".", "has no images")],
)
def test_a_wrong_source_is_named_without_waiting_for_readers(
    tmp_path, lane_folder, capsys, name, cause
):
    (tmp_path / "notes.txt").write_text("Buy more cameras.\n" * 500)
    assert cause in refusal(capsys, "pub", "cam", tmp_path / name, "--wait-for-readers", 1)
    assert os.listdir(lane_folder) == []


def test_swapped_arguments_are_pointed_out(clip, capsys):
    assert "the lane, which comes first" in refusal(capsys, "pub", clip, "cam")


def test_a_device_that_is_no_camera_is_named(capsys):
    assert "not a V4L2 camera" in refusal(capsys, "pub", "cam", os.devnull, "--size", "64x48")


def test_a_missing_pyav_gives_the_remedy(clip, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert refusal(capsys, "pub", "cam", clip).endswith('pip install "framelane[media]"')


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("a/b julia", "LANE"),
        ("cam julia --fps -1", "--fps"),
        ("cam julia --fps nan", "--fps"),
        ("cam julia --frames 0", "--frames"),
        ("cam julia --size 720p", "such as 1280x720"),
        ("cam julia --size 0x10", "such as 1280x720"),
        ("cam julia --size 99999x10", "1 to 16384"),
        ("cam julia --pix-fmt gray", "rgb24 or rgba"),
        ("cam julia --device gpu", "--device"),
        ("cam - --size 64x48 --pix-fmt yuv", "yuv420p"),
        ("cam - --size 63x48 --pix-fmt nv12", "even"),
        ("cam - --size 64x48 --loop", "--loop"),
        ("cam - --reconnect", "--reconnect"),
        ("cam - --size 64x48 --stride 191", "a row alone has 192 bytes"),
        ("cam julia --stride 200", "for raw frames"),
        ("cam julia --max-fps 0", "--max-fps"),
        ("cam a.mp4 -o mjpeg", "KEY=VALUE"),
        ("cam a.mp4 -o input_fromat=mjpeg", 'no input option "input_fromat"'),
        ("cam a.mp4 -o tls_verify=0", "--ca-file"),
        ("cam a.mp4 -o verify=0", "--ca-file"),
        ("cam", "LANE SOURCE"),
        ("a=julia b julia", "NAME=SOURCE"),
        ("a=julia a=julia", "twice"),
        ("a=- b=-", "standard input"),
        ("a=", "empty"),
        ("fmvk:./bar - --size 64x48 --pix-fmt rgb24", "takes: rgba"),
        ("ivshmem:./bar clip.mp4 --device cuda", "host memory"),
    ],
)
def test_a_wrong_argument_is_named(capsys, arguments, named):
    assert named in refusal(capsys, "pub", *arguments.split(), status=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_a_clean_end_with_a_true_count(clip, number):
    arguments = "pub", "cam", clip, "--loop", "--fps", 0, "--wait-for-readers", 1
    with running(*arguments) as process, fl.Reader("cam") as reader:
        reader.read(DEADLINE_S)
        process.send_signal(number)
        status, output, errors = finish(process)
        assert (status, errors) == (0, [])
        assert output.startswith(f"Published {1 + sum(1 for _ in reader)} frame".encode())


def test_a_terminal_shows_the_milliseconds_per_frame_in_place(monkeypatch):
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "w") as errors:
        monkeypatch.setattr(sys, "stderr", errors)
        assert run_here("pub", "cam", "julia", "--size", "8x8", "--frames", 10) == 0
        text = shown.read(4096)
    assert re.match(rb"\r\x1b\[K\d+ frames? in [0-9.]+ s, [0-9.]+ ms per frame", text)
    assert b"\n" not in text


def test_max_fps_thins_any_source_and_keeps_its_times(tmp_path):
    clip = make_clip(tmp_path / "clip.mkv", times_ms=range(0, 1000, 40))
    received = published(clip, "--fps", 0, "--max-fps", 5)
    assert times_of(received) == pytest.approx(np.arange(5) / 5)
    assert np.array_equal(pixels_of(received), decoded(clip)[::5])
    received = published("julia", "--size", "8x8", "--fps", 0, "--max-fps", 2, "--frames", 3)
    assert times_of(received) == [0, 0.5, 1]


def test_an_option_reaches_ffmpeg_or_is_named(tmp_path, capsys):
    raw = make_clip(tmp_path / "clip.h264", times_ms=range(0, 120, 40))
    assert len(published(raw, "--fps", 0, "-o", "skip_frame=nokey")) == 1
    assert lasting_lines(capsys.readouterr().err) == []
    assert run_here("pub", "cam", raw, "--fps=0", "--loop", "--frames=9", "-oinput_format=x") == 0
    (line,) = lasting_lines(capsys.readouterr().err)
    assert 'no use for "-o input_format"' in line
    for key in "probesize", "skip_frame":
        line = refusal(capsys, "pub", "cam", raw, "-o", f"{key}=secret")
        assert line.endswith(f'does not take the value of "-o {key}"')


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_a_transparent_webm_keeps_its_alpha(tmp_path, codec):
    pixels = np.full((64, 64, 4), 200, np.uint8)
    pixels[:, :32, 3] = 0
    with av.open(tmp_path / "a.webm", "w") as output:
        options = {"auto-alt-ref": "0"}
        stream = output.add_stream(codec, 25, options, width=64, height=64, pix_fmt="yuva420p")
        for _ in range(3):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        output.mux(stream.encode())
    received = published(tmp_path / "a.webm", "--pix-fmt", "rgba", "--fps", 0)
    assert_alike(pixels_of(received), [pixels] * 3)
    assert times_of(received) == pytest.approx([0, 0.04, 0.08])
    deep = published(tmp_path / "a.webm", "--pix-fmt", "rgba64le", "--fps", 0)
    assert_alike([(each >> 8).astype(np.uint8) for each in pixels_of(deep)], [pixels] * 3)


@pytest.mark.parametrize(("width", "aspect"), [(64, [16, 15]), (96, None)])
def test_the_pixel_aspect_changes_midway_with_the_very_frame(tmp_path, width, aspect):
    with (tmp_path / "tv.ts").open("wb") as file:
        for columns, sides in (64, [64, 45]), (width, aspect or [1, 1]):
            options = {"x264-params": "sar={}/{}".format(*sides)}
            with av.open(file, "w", "mpegts") as output:
                stream = output.add_stream("libx264", 25, options, width=columns, height=48)
                for index in range(10):
                    output.mux(stream.encode(av.VideoFrame.from_ndarray(picture(index))))
                output.mux(stream.encode())
    aspects = [each.meta.get("pixel_aspect") for each in published(file.name, "--fps", 0)]
    assert aspects == [[64, 45]] * 10 + [aspect] * 10


def test_one_failure_among_many_sources_spares_the_rest(tmp_path, clip, device, capsys):
    odd = clip.rename(tmp_path / "take=1.mp4")
    sources = f"a={odd}", "b=/dev/video999", f"c={odd}", f"d={tmp_path}/gone.mp4"
    with receiving("a") as a, receiving("b") as b, receiving("c") as c:
        assert run_here("pub", *sources, "--wait-for-readers", 1, "--device", device) == 1
    assert b == []
    assert_alike(pixels_of(a), decoded(odd))
    assert np.array_equal(pixels_of(a), pixels_of(c))
    output, errors = capsys.readouterr()
    assert output.startswith("Published 20 frames on 4 lanes")
    *causes, last = lasting_lines(errors)
    assert [line[:3] for line in sorted(causes)] == ["b: ", "d: "]
    assert last == "framelane: 2 of 4 sources failed: b, d"


def test_an_equals_sign_in_a_path_makes_no_pair(tmp_path, clip, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clip.rename("take=1.mp4")
    for lane in "cam", "./a=b":
        assert len(published("take=1.mp4", "--fps", 0, lane=lane)) == 10


def test_a_signal_closes_every_lane_cleanly_even_one_that_a_reader_stalls(clip):
    arguments = "pub", f"a={clip}", "b=julia", "--loop", "--size", "64x48", "--fps", 0
    with running(*arguments) as process, fl.Reader("a") as a, fl.Reader("b") as b:
        a.read(DEADLINE_S), b.read(DEADLINE_S)
        process.terminate()
        status, _, errors = finish(process)
        assert (status, errors) == (0, [])
        for reader in a, b:
            with pytest.raises(fl.EndOfStream):
                [reader.read(DEADLINE_S).seq for _ in range(1000)]


def test_reconnect_waits_for_a_camera_to_be_plugged_in_and_ls_shows_why():
    with running("pub", "cam", "/dev/video999", "--reconnect") as process:
        eventually(lambda: [lane for lane in fl.lanes() if lane.stats and lane.stats.outage], 60)
        (lane,) = json.loads(run("ls", "--json").stdout)["lanes"]
        assert ("plugged in" in lane["outage"], lane["outage_s"] > 0) == (True, True)
        assert re.search(r'"cam" has been down for [0-9.]+ s: "/dev/video999"', run("ls").stdout)
        process.terminate()
        status, _, errors = finish(process)
    assert (status, len(errors)) == (0, 1)  # However many tries there were.
