import os
import pty
import signal
import subprocess

import numpy as np
import pytest
from piping import finish, pixels_of, receiving, times_of
from support.arrays import assert_same, pattern
from support.clips import decoded, make_clip
from support.commands import running
from support.processes import DEADLINE_S

import framelane as fl


def piped(*arguments):
    return running("pub", "cam", "-", *arguments, "--wait-for-readers", 1, stdin=subprocess.PIPE)


@pytest.mark.parametrize(
    ("size", "pix_fmt", "shape", "dtype"),
    [("1001x601", "rgb48le", (601, 1001, 3), "uint16"), ("64x48", "nv12", (72, 64), "uint8")],
)
def test_raw_frames_arrive_as_they_were_written(device, size, pix_fmt, shape, dtype):
    frames = [pattern(seed, shape, dtype) for seed in range(4)]
    arguments = "--size", size, "--pix-fmt", pix_fmt, "--fps", 100, "--device", device
    with receiving() as received, piped(*arguments) as process:
        status, output, errors = finish(process, b"".join(frames))
    assert (status, output[:18], errors) == (0, b"Published 4 frames", [])
    assert times_of(received) == pytest.approx([0, 0.01, 0.02, 0.03])
    for frame, expected in zip(received, frames, strict=True):
        assert_same(frame.pixels, expected)
        assert frame.meta["pix_fmt"] == pix_fmt


def test_a_frame_is_published_at_once_and_a_signal_ends_the_wait_for_more():
    with piped("--size", "64x48") as process, fl.Reader("cam") as reader:
        process.stdin.write(pattern(0).tobytes() + b"half")
        process.stdin.flush()
        assert_same(reader.read(DEADLINE_S).array, pattern(0))
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE_S) == 0
        assert list(reader) == []


def test_a_partial_last_frame_is_an_error_and_is_not_published():
    with receiving() as received, piped("--size", "64x48") as process:
        status, _, (line,) = finish(process, pattern(0).tobytes() + bytes(100))
    assert (status, len(received)) == (1, 1)
    assert "within frame 2, after 100 of its 9216 bytes. Is it really 64x48 rgb24?" in line


def test_no_input_is_an_error():
    with running("pub", "cam", "-", "--size", "64x48") as process:
        assert finish(process) == (1, b"", ["framelane: standard input ended before any frame"])


def test_a_terminal_is_refused():
    keyboard, terminal = pty.openpty()
    with running("pub", "cam", "-", "--size", "64x48", stdin=terminal) as process:
        status, _, (line,) = finish(process)
    os.close(keyboard)
    os.close(terminal)
    assert status == 1
    assert "is a terminal" in line


@pytest.mark.parametrize(
    ("pix_fmt", "shape", "dtype", "planes"),
    [
        ("rgb48le", (4, 6, 3), "uint16", [(4, 40)]),
        ("nv12", (6, 6), "uint8", [(6, 40)]),
        ("yuv420p", (6, 6), "uint8", [(4, 40), (2, 20)]),
    ],
)
def test_padded_rows_lose_their_padding(pix_fmt, shape, dtype, planes):
    frames, data = [pattern(seed, shape, dtype) for seed in range(3)], b""
    for frame in frames:
        for plane, (_, stride) in zip(np.split(frame, [planes[0][0]]), planes, strict=False):
            rows = plane.reshape(len(plane) * 40 // stride, -1)
            data += b"".join(row.tobytes().ljust(stride, b"x") for row in rows)
    arguments = "--size", "6x4", "--pix-fmt", pix_fmt, "--stride", 40
    with receiving() as received, piped(*arguments) as process:
        assert finish(process, data)[0] == 0
    assert np.array_equal(pixels_of(received), frames)


def test_raw_frames_are_thinned():
    frames = [pattern(seed) for seed in range(6)]
    with receiving() as got, piped("--size", "64x48", "--fps", 300, "--max-fps", 100) as process:
        assert finish(process, b"".join(frames))[0] == 0
    assert np.array_equal(pixels_of(got), frames[::3])


PIPES = {"y4m": "rawvideo", "nut": "rawvideo", "ts": "libx264"}


@pytest.mark.parametrize("suffix", PIPES)
@pytest.mark.parametrize("options", [(), ("--size", "64x48")], ids=["alone", "with a size"])
def test_a_pipe_may_describe_itself(tmp_path, suffix, options):
    clip = make_clip(tmp_path / f"clip.{suffix}", codec=PIPES[suffix])
    with receiving() as received, piped(*options) as process:
        assert finish(process, clip.read_bytes())[::2] == (0, [])
    assert np.array_equal(pixels_of(received), decoded(clip))
    assert times_of(received) == pytest.approx(np.arange(10) / 25)


@pytest.mark.parametrize("suffix", PIPES)
def test_a_pipe_that_is_cut_is_an_error(tmp_path, suffix):
    data = make_clip(tmp_path / f"clip.{suffix}", codec=PIPES[suffix]).read_bytes()
    with receiving() as received, piped() as process:
        status, _, (line,) = finish(process, data[:-500])
    assert (status, len(received) > 5) == (1, True)
    assert "truncated" in line


@pytest.mark.parametrize("suffix", ["y4m", "nut"])
def test_a_pipes_frames_are_not_held_back_for_more(tmp_path, suffix):
    clip = make_clip(tmp_path / f"clip.{suffix}", codec="rawvideo", times_ms=[0, 40, 80])
    with piped() as process, fl.Reader("cam") as reader:
        process.stdin.write(clip.read_bytes())
        process.stdin.flush()
        assert [reader.read(DEADLINE_S).seq for _ in range(3)] == [1, 2, 3]
        process.terminate()
        assert process.wait(DEADLINE_S) == 0


def test_raw_frames_without_a_size_are_told_to_give_one():
    with piped() as process, receiving():
        status, _, (line,) = finish(process, pattern(0).tobytes())
    assert (status, "need --size" in line) == (1, True)


def test_nut_from_cat_keeps_its_pixels_times_and_colours():
    meta = {"pix_fmt": "nv12", "color_space": "bt709", "color_range": "limited"}
    frames = [pattern(seed, (72, 64)) for seed in range(3)]
    with running("cat", "in", "--format", "nut") as cat:
        with fl.Writer("in") as writer:
            writer.wait_for_readers(1, DEADLINE_S)
            for index, frame in enumerate(frames):
                writer.write(frame, meta=meta | {"pts": index / 4})
        data = finish(cat)[1]
    with receiving() as received, piped("--pix-fmt", "nv12") as process:
        assert finish(process, data)[0] == 0
    assert np.array_equal(pixels_of(received), frames)
    assert [each.meta for each in received] == [meta | {"pts": index / 4} for index in range(3)]
