"""Pictures that are decoded and converted on the GPU agree with the CPU's."""

import signal
import socket
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
from support.clips import make_clip
from support.commands import running
from support.peers import in_thread

import framelane as fl
from framelane.memory.cuda.driver import gpu_by_ordinal
from framelane.sources import gpu_conversion
from framelane.sources.conversion import convert, plan_conversion
from framelane.sources.decoding import Settings
from framelane.sources.pixel_formats import Form
from framelane.sources.video import decode_file

pytestmark = pytest.mark.gpu
HEIGHT, WIDTH = 180, 322


def colourful_clip(path, codec="libx264", pix_fmt="yuv420p", space=2, is_full=False, rotation=0):
    """Smooth, since the CPU and the GPU need not filter an edge alike. No two corners are equal."""
    down, across = np.mgrid[0 : 1 : HEIGHT * 1j, 0 : 1 : WIDTH * 1j]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, height=HEIGHT, width=WIDTH, pix_fmt=pix_fmt)
        stream.codec_context.colorspace = space
        stream.codec_context.color_range = 2 if is_full else 1
        if rotation:
            stream.set_display_rotation(rotation % 360, hflip=rotation >= 360)
        for index in range(6):
            planes = across, down, (across + down + index / 3) / 4
            pixels = (np.stack(planes, -1) * 200 + 25).astype(np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = index, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def converted_on_gpu(path, form):
    gpu = gpu_by_ordinal(0)
    with fl.Writer("cam", device="cuda") as writer, fl.Reader("cam") as reader:
        for frame, *_ in decode_file(path, Settings(gpu=gpu)):
            plan = plan_conversion(frame, form)
            assert gpu_conversion.is_on_gpu(frame)
            gpu_conversion.convert_into_draft(frame, plan, writer, gpu).publish()
            yield reader.read(10).copy(), plan.meta


def assert_gpu_agrees(path, form):
    """FFmpeg rounds down at each step: its RGB is up to 7 of 255 too dark, and 3 on average."""
    with av.open(str(path)) as container:
        expected = [convert(frame, form) for frame in container.decode(video=0)]
    for (actual, meta), wanted in zip(converted_on_gpu(path, form), expected, strict=True):
        pixels = wanted.pixels
        assert (actual.shape, actual.dtype, meta) == (pixels.shape, pixels.dtype, wanted.meta)
        white = 1 if actual.dtype.kind == "f" else np.iinfo(actual.dtype).max
        errors = np.abs(actual.astype(float) - pixels) * 255 / white
        assert errors.max() <= 8
        assert errors.mean() <= 3.5


def test_colours_are_those_of_the_standard(tmp_path):
    path = colourful_clip(tmp_path / "a.mp4", space=1)
    with av.open(str(path)) as container:
        coded = [frame.to_ndarray().astype(float) for frame in container.decode(video=0)]
    for (actual, _), planes in zip(converted_on_gpu(path, Form("rgb24")), coded, strict=True):
        y = (planes[:HEIGHT] - 16) / 219
        u, v = (planes[HEIGHT:].reshape(2, HEIGHT // 2, -1).repeat(2, 1).repeat(2, 2) - 128) / 224
        rgb = np.stack([y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u], -1)
        assert np.abs(actual - rgb.clip(0, 1) * 255).max() < 0.6


@pytest.mark.parametrize("pix_fmt", gpu_conversion._ARRANGEMENTS)
@pytest.mark.parametrize("size", [None, (64, 48), (640, 400)])
def test_each_format_and_size(tmp_path, pix_fmt, size):
    assert_gpu_agrees(colourful_clip(tmp_path / "a.mp4", space=1), Form(pix_fmt, size))


@pytest.mark.parametrize("pix_fmt", ["rgb24", "nv12"])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("space", [1, 2, 6, 9])
def test_each_matrix_and_range(tmp_path, space, is_full, pix_fmt):
    path = colourful_clip(tmp_path / "a.mp4", space=space, is_full=is_full)
    assert_gpu_agrees(path, Form(pix_fmt))


@pytest.mark.parametrize("form", [Form("rgb24"), Form("nv12", (100, 60))], ids=str)
@pytest.mark.parametrize("rotation", [90, 180, 270, 360, 450])
def test_each_turn(tmp_path, rotation, form):
    assert_gpu_agrees(colourful_clip(tmp_path / "a.mp4", rotation=rotation), form)


@pytest.mark.parametrize(
    ("codec", "pix_fmt"),
    [
        ("libx265", "yuv420p"),
        ("libx265", "yuv420p10le"),
        ("libx265", "yuv444p"),
        ("libvpx-vp9", "yuv420p"),
        ("mjpeg", "yuvj420p"),
    ],
)
def test_each_codec_and_depth(tmp_path, codec, pix_fmt):
    path = colourful_clip(tmp_path / "a.mkv", codec, pix_fmt, is_full=codec == "mjpeg")
    assert_gpu_agrees(path, Form("rgb24"))


def published(*arguments, lanes=("cam",), count=6, **options):
    """The first frames of each lane, and what `pub` said."""
    readers = [fl.Reader(lane, wait=False, depth=64) for lane in lanes]
    common = "--device", "cuda", "--wait-for-readers", 1, "--frames", count
    with running("pub", *arguments, *common, **options) as process:
        try:
            said = process.communicate(timeout=60)[1].decode()
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)  # It prints the stack of each thread.
            said = process.communicate()[1].decode()
        assert process.returncode == 0, said
    frames = [[(frame.device, frame.copy()) for frame in reader] for reader in readers]
    assert {device for lane in frames for device, _ in lane} == {"cuda:0"}
    return [[pixels for _, pixels in lane] for lane in frames], said


def assert_like_the_file(frames, path):
    with av.open(str(path)) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.abs(np.array(frames, int) - expected).max() <= 8


def test_pub_decodes_many_sources_and_names_those_that_the_cpu_decodes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONFAULTHANDLER", "1")
    paths = {
        "usual": colourful_clip(tmp_path / "usual.mp4"),
        "lossless": colourful_clip(tmp_path / "lossless.mkv", "ffv1"),
        "deep": colourful_clip(tmp_path / "deep.mp4", pix_fmt="yuv444p10le"),
        "rare": colourful_clip(tmp_path / "rare.mp4", space=7),
    }
    lanes, said = published(*(f"{name}={path}" for name, path in paths.items()), lanes=paths)
    for frames, path in zip(lanes, paths.values(), strict=True):
        assert_like_the_file(frames, path)
    about = [line.partition(":")[0] for line in said.splitlines() if "CPU" in line]
    assert sorted(about) == ["deep", "lossless", "rare"]


def test_a_live_stream_may_change_its_size(tmp_path):
    first = make_clip(tmp_path / "first.ts", size=(96, 128))
    second = colourful_clip(tmp_path / "second.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as client:
                client.sendall(first.read_bytes() + second.read_bytes())

        in_thread(serve)
        (frames,), said = published("cam", f"tcp://127.0.0.1:{server.getsockname()[1]}", count=16)
    assert "CPU" not in said
    assert [frame.shape for frame in frames[:10]] == [(96, 128, 3)] * 10
    assert_like_the_file(frames[10:], second)
