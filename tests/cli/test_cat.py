import io
import os
import pty
import signal
from fractions import Fraction

import av
import numpy as np
import pytest
from piping import finish, lasting_lines
from support.arrays import pattern
from support.clips import decoded, make_clip
from support.commands import run_here, running
from support.peers import in_thread
from support.processes import DEADLINE_S
from support.regions import BackingFile

import framelane as fl
from framelane.sources.pixel_formats import PIXEL_FORMATS, shape_of


@pytest.fixture
def cat(capfdbinary):
    """`cat(frames, *arguments)` gives the status, the output and the lines of error."""

    def run(frames, *arguments, meta=None, lane="cam", device="cpu"):
        def write():
            with fl.Writer(lane, device=device) as writer:
                writer.wait_for_readers(timeout=DEADLINE_S)
                for index, frame in enumerate(frames):
                    writer.write(frame, meta=meta(index) if callable(meta) else meta)

        writing = in_thread(write)
        status = run_here("cat", lane, *arguments)
        writing.result(DEADLINE_S)
        output, errors = capfdbinary.readouterr()
        return status, output, lasting_lines(errors.decode())

    return run


def test_a_clip_goes_through_pub_and_cat_and_pub_and_cat_unchanged(tmp_path):
    clip = make_clip(tmp_path / "clip.mp4", size=(600, 800))  # A frame is larger than a pipe.
    options = "--fps", 0, "--wait-for-readers", 1
    with (
        running("cat", "first") as first,
        running("pub", "second", "-", "--size", "800x600", *options, stdin=first.stdout),
        running("cat", "second") as second,
        running("pub", "first", clip, *options),
    ):
        status, output, (line,) = finish(second)
    assert status == 0
    assert output == b"".join(pixels.tobytes() for pixels in decoded(clip))
    assert line.endswith("-f rawvideo -pixel_format rgb24 -video_size 800x600")


@pytest.mark.parametrize(
    ("shape", "dtype", "meta", "told"),
    [
        ((37, 51, 3), "uint8", {"pix_fmt": "bgr24"}, "-pixel_format bgr24 -video_size 51x37"),
        ((72, 64), "uint8", {"pix_fmt": "nv12"}, "-pixel_format nv12 -video_size 64x48"),
        ((48, 64, 4), "uint8", {"pix_fmt": "nv12"}, "-pixel_format rgba -video_size 64x48"),
        ((72, 64, 1), "uint8", ["no", "dict"], "-pixel_format gray -video_size 64x72"),
        ((48, 64), "uint16", None, "-pixel_format gray16le -video_size 64x48"),
        ((3, 8, 8), "float32", None, "float32 of shape (3, 8, 8)"),
        ((), "int64", None, "int64 of shape ()"),
    ],
)
def test_the_bytes_are_written_and_their_format_is_told(cat, device, shape, dtype, meta, told):
    frames = [pattern(seed, shape, dtype) for seed in range(3)]
    status, output, (line,) = cat(frames, meta=meta, device=device)
    assert (status, output) == (0, b"".join(frame.tobytes() for frame in frames))
    assert told in line


def test_an_ivshmem_lane_is_read_up_to_the_given_count(cat, tmp_path):
    lane = BackingFile(tmp_path / "bar").ivshmem
    frames = [pattern(seed) for seed in range(4)]
    assert cat(frames, "--frames", 2, lane=lane)[:2] == (0, b"".join(frames[:2]))


def test_a_change_of_shape_ends_the_output_at_a_whole_frame(cat):
    status, output, (_, line) = cat([pattern(0), pattern(1, (64, 48, 3))])
    assert (status, output) == (1, pattern(0).tobytes())
    assert "frame 2 is 48x64 rgb24, unlike the earlier ones of 64x48 rgb24" in line


def test_one_of_several_arrays_must_be_chosen(cat):
    frame = {"colour": pattern(0), "depth": pattern(1, (48, 64), "uint16")}
    assert cat([frame], "--array", "depth")[:2] == (0, frame["depth"].tobytes())
    assert cat([{"only": pattern(2)}])[:2] == (0, pattern(2).tobytes())
    choose = 'framelane: the frames have the arrays "colour", "depth". Choose one with --array.'
    assert cat([frame]) == cat([frame], "--array", "color") == (1, b"", [choose])
    assert "Leave out --array" in cat([pattern(0)], "--array", "depth")[2][0]
    assert cat([{}]) == (1, b"", ["framelane: frame 1 has no array to write"])


def test_an_array_of_a_nested_value_is_chosen_by_its_path(cat):
    value = {"obs": {"rgb": pattern(0), "depth": [pattern(1)]}, "reward": 1.0}
    assert cat([value], "--array", "obs/depth/0")[:2] == (0, pattern(1).tobytes())
    assert '"obs/rgb", "obs/depth/0". Choose one' in cat([value])[2][0]
    assert cat([(pattern(2), "label")])[:2] == (0, pattern(2).tobytes())


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_closed_pipe_is_a_quiet_end_even_with_no_next_frame(goes_on):
    frame = pattern(0, (1000, 1000, 3) if goes_on else (8, 8, 3))
    with fl.Writer("cam") as writer, running("cat", "cam") as process:
        writer.wait_for_readers(timeout=DEADLINE_S)
        writer.write(frame)
        assert process.stdout.read(10) == frame.tobytes()[:10]
        process.stdout.close()
        assert process.wait(DEADLINE_S) == 0
        (line,) = lasting_lines(process.stderr.read().decode())
    assert line.startswith("The frames are")


def test_latest_never_holds_up_the_writer_and_a_signal_ends_a_blocked_write():
    frame = np.zeros((1000, 1000, 3), np.uint8)
    with fl.Writer("cam") as writer, running("cat", "cam", "--latest") as process:
        writer.wait_for_readers(timeout=DEADLINE_S)
        for _ in range(20):
            writer.write(frame, timeout=0)
        assert process.stdout.read(1) == b"\0"
        process.send_signal(signal.SIGTERM)
        assert process.wait(DEADLINE_S) == 0


def test_a_killed_writer_is_an_error():
    with running("pub", "cam", "julia", "--size", "8x8") as pub, running("cat", "cam") as process:
        assert process.stdout.read(1)
        pub.kill()
        status, _, (_, line) = finish(process)
    assert status == 1
    assert "died" in line


def test_a_full_disk_is_named():
    with open("/dev/full", "wb") as full, running("cat", "cam", stdout=full) as process:
        with fl.Writer("cam") as writer:
            writer.wait_for_readers(timeout=DEADLINE_S)
            writer.write(pattern(0))
        status, _, (_, line) = finish(process)
    assert status == 1
    assert line.endswith("No space left on device")


def test_a_terminal_is_refused():
    screen, terminal = pty.openpty()
    with running("cat", "cam", stdout=terminal) as process:
        status, _, (line,) = finish(process)
    os.close(screen)
    os.close(terminal)
    assert status == 1
    assert "terminal" in line


@pytest.mark.parametrize("pix_fmt", [n for n, f in PIXEL_FORMATS.items() if f.dtype != "float32"])
def test_nut_holds_the_pixels_their_format_and_their_times(cat, pix_fmt):
    times = [0, 0.04, 0.05, 1.5]
    shape, dtype = shape_of(pix_fmt, 50, 38), PIXEL_FORMATS[pix_fmt].dtype
    frames = [pattern(seed, shape, dtype) for seed in range(4)]
    status, output, _ = cat(
        frames, "--format", "nut", meta=lambda index: {"pix_fmt": pix_fmt, "pts": times[index]}
    )
    with av.open(io.BytesIO(output)) as file:
        got = list(file.decode(video=0))
    assert (status, got[0].format.name) == (0, pix_fmt)
    assert [frame.time for frame in got] == pytest.approx(times)
    assert np.array_equal([frame.to_ndarray() for frame in got], frames)


@pytest.mark.parametrize("aspect", [[4, 3], [1280, 1281]])
def test_nut_holds_the_tags_and_lets_readers_find_the_rate(cat, aspect):
    tags = {"color_space": "bt709", "color_range": "full"}
    meta = {"pix_fmt": "nv12", "pixel_aspect": aspect, **tags}
    frames = [pattern(seed, (720, 640)) for seed in range(30)]  # Enough for a second header.
    _, output, (line,) = cat(frames, "--format", "nut", meta=lambda i: meta | {"pts": i / 50})
    with av.open(io.BytesIO(output)) as file:
        stream = file.streams.video[0]
        assert (stream.sample_aspect_ratio, stream.guessed_rate) == (Fraction(*aspect), 50)
        assert stream.metadata == tags
        assert np.array_equal([frame.to_ndarray() for frame in file.decode(stream)], frames)
    assert line.endswith("-vf setparams=colorspace=bt709:range=full")


@pytest.mark.parametrize(("shape", "dtype"), [((8, 8), "float32"), ((5,), "uint8")])
def test_nut_refuses_what_it_cannot_name(cat, shape, dtype):
    status, output, (line,) = cat([pattern(0, shape, dtype)], "--format", "nut")
    assert (status, output) == (1, b"")
    assert "NUT holds pictures of 8 or 16 bits" in line


def test_raw_output_tells_the_tags_and_stops_when_they_change(cat):
    def meta(index):
        return {
            "pix_fmt": "nv12",
            "color_space": ["bt2020", "bt709"][index],
            "pixel_aspect": [4, 3],
        }

    status, _, (told, error) = cat([pattern(0, (72, 64))] * 2, meta=meta)
    assert told.endswith("-vf setparams=colorspace=bt2020nc:range=limited,setsar=4/3")
    assert (status, "frame 2 is 64x48 nv12 (bt709, limited range)" in error) == (1, True)
