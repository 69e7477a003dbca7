"""framelanesrc, in real pipelines, with Python writers."""

import time

import av
import numpy as np
import pytest
from pipelines import FORMATS, NULL, PAUSED, PLAYING, without_padding
from support.processes import DEADLINE_S, eventually, wait_to_be_killed

import framelane as fl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SOURCE = "framelanesrc name=source lane=cam"
OUT = "appsink name=out sync=false"


@pytest.fixture
def writer():
    with fl.Writer("cam") as writer:
        yield writer


@pytest.fixture
def attach(play, writer):
    def start(description):
        pipeline = play(description)
        writer.wait_for_readers(1, DEADLINE_S)
        return pipeline

    return start


def noise(shape, dtype="uint8", seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype)


def flat(value):
    return np.full((48, 64, 3), value, "uint8")


@pytest.mark.parametrize(("format", "pix_fmt", "shape", "dtype"), FORMATS)
def test_rows_are_padded_for_an_element_without_video_meta(
    attach, writer, format, pix_fmt, shape, dtype
):
    pipeline = attach(f"{SOURCE} ! identity drop-allocation=true ! {OUT}")
    array = noise(shape, dtype)
    writer.write(array, meta={"pix_fmt": pix_fmt})
    sample = pipeline.pull()
    assert f"format=(string){format}, width=(int)854, height=(int)480" in sample.caps
    assert without_padding(sample.data, format, 854, 480) == array.tobytes()
    assert pipeline.copied("source") == (len(sample.data) != array.nbytes)


@pytest.mark.parametrize(("format", "pix_fmt", "shape", "dtype"), FORMATS)
def test_an_element_with_video_meta_gets_no_copy(attach, writer, format, pix_fmt, shape, dtype):
    flips = "videoflip method=rotate-180 ! videoflip method=rotate-180"
    between = "identity" if format == "RGBA64_LE" else flips
    with fl.Reader("back", wait=False) as reader:
        pipeline = attach(f"{SOURCE} ! {between} ! framelanesink lane=back wait-for-readers=1")
        array = noise(shape, dtype)
        writer.write(array, meta={"pix_fmt": pix_fmt})
        assert np.array_equal(reader.read(DEADLINE_S).array, array)
    assert pipeline.copied("source") == 0


def test_plain_arrays_are_known_by_shape_and_type_and_may_change(attach, writer):
    pipeline = attach(f"{SOURCE} ! {OUT}")
    for shape, dtype, format in [
        ((6, 10, 3), "uint8", "RGB"),
        ((7, 9, 3), "uint8", "RGB"),
        ((6, 10, 4), "uint8", "RGBA"),
        ((6, 10), "uint8", "GRAY8"),
        ((5, 3, 1), "uint16", "GRAY16_LE"),
    ]:
        array = noise(shape, dtype)
        writer.write(array)
        sample = pipeline.pull()
        assert f"format=(string){format}," in sample.caps
        assert without_padding(sample.data, format, shape[1], shape[0]) == array.tobytes()


def test_rgb48_gains_an_opaque_alpha(attach, writer):
    pipeline = attach(f"{SOURCE} ! {OUT}")
    array = noise((5, 7, 3), "uint16")
    writer.write(array)
    got = np.frombuffer(pipeline.pull().data, "uint16").reshape(5, 7, 4)
    assert np.array_equal(got[..., :3], array)
    assert got[..., 3].min() == 65535


def test_colours_and_aspect_come_from_meta(attach, writer):
    pipeline = attach(f"{SOURCE} ! {OUT}")
    for meta, expected in [
        ({}, "colorimetry=(string)bt601"),
        ({"color_space": "bt709"}, "colorimetry=(string)bt709"),
        ({"color_space": "bt709", "color_range": "full"}, "colorimetry=(string)1:3:5:1"),
        ({"color_space": "bt2020"}, "colorimetry=(string)bt2020"),
        ({"pixel_aspect": [4, 3]}, "pixel-aspect-ratio=(fraction)4/3"),
    ]:
        writer.write(np.zeros((1080, 1280), "uint8"), meta={"pix_fmt": "nv12", **meta})
        assert expected in pipeline.pull().caps


def test_meta_that_makes_no_sense_counts_as_absent(attach, writer):
    pipeline = attach(f"{SOURCE} ! {OUT}")
    nonsense = [
        None,
        "text",
        b"\xff",
        [1],
        [0, 0],
        [2**40, 1],
        [-4, 3],
        [17, 1],
        {"a": 1},
        1e300,
        "nv12",
    ]
    keys = ["pix_fmt", "pts", "pixel_aspect", "color_space"]
    times = []
    for meta in nonsense + [dict.fromkeys(keys, each) for each in [*nonsense, float("nan"), -1]]:
        writer.write(flat(1), meta=meta)
        sample = pipeline.pull()
        assert "format=(string)RGB," in sample.caps
        assert "pixel-aspect-ratio=(fraction)1/1" in sample.caps
        times.append(sample.pts)
    assert times == sorted(set(times))
    assert times[-1] < 300


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (np.zeros((4, 4), "float32"), "", "float32 of shape (4, 4), which is no picture"),
        (np.zeros((3, 8, 8), "uint8"), "", "uint8 of shape (3, 8, 8), which is no picture"),
        (np.zeros((0, 8), "uint8"), "", "no picture"),
        (np.zeros((), "bool"), "", "bool of shape ()"),
        ({"a": flat(0), "b": flat(1)}, "", '"a", "b". Choose one with array=NAME'),
        (flat(0), "array=a", "Leave out array="),
        (flat(0), "! video/x-raw,format=NV12", "64x48 RGB, which the next element refuses"),
    ],
)
def test_what_cannot_be_played_is_a_clear_error(attach, writer, value, options, message):
    pipeline = attach(f"{SOURCE} {options} ! fakesink")
    writer.write(value)
    assert message in pipeline.outcome()


def test_an_array_is_chosen_by_name(attach, writer):
    pipeline = attach(f"{SOURCE} array=obs/rgb ! {OUT}")
    writer.write({"obs": {"depth": flat(1), "rgb": flat(2)}})
    assert pipeline.pull().data == flat(2).tobytes()


def test_an_element_that_edits_in_place_leaves_the_lane_alone(attach, writer):
    pipeline = attach(f"{SOURCE} ! videobalance brightness=0.5 ! {OUT}")
    with fl.Reader("cam") as reader:
        writer.write(flat(10))
        assert min(pipeline.pull().data) > 100
        assert reader.read(DEADLINE_S).array.max() == 10


def test_downstream_may_hold_more_than_max_held(attach, writer):
    pipeline = attach(f"{SOURCE} max-held=4 ! queue ! {OUT}")
    for value in range(50):
        writer.write(flat(value), timeout=DEADLINE_S)
    eventually(lambda: pipeline.copied("source") == 47, DEADLINE_S)
    assert [pipeline.pull().data for _ in range(50)] == [flat(n).tobytes() for n in range(50)]
    writer.write(flat(50))
    assert pipeline.pull().data == flat(50).tobytes()
    assert pipeline.copied("source") == 47


@pytest.mark.parametrize("rate", ["", "! video/x-raw,framerate=25/1"])
def test_a_recording_keeps_the_writers_times(attach, writer, tmp_path, rate):
    encoding = f"videoconvert ! x264enc ! mp4mux ! filesink location={tmp_path}/out.mp4"
    pipeline = attach(f"{SOURCE} {rate} ! {encoding}")
    for number in range(60):  # So far apart that a busy machine cannot make one late.
        writer.write(flat(4 * number), meta={"pts": number * 8.4}, timeout=DEADLINE_S)
    writer.close()
    assert pipeline.outcome() is None
    with av.open(tmp_path / "out.mp4") as file:
        frames = list(file.decode(video=0))
    assert np.diff([frame.time for frame in frames]) == pytest.approx([8.4] * 59, abs=0.002)
    assert frames[30].to_ndarray(format="rgb24").mean() == pytest.approx(120, abs=4)


def test_a_syncing_sink_shows_frames_at_their_times(attach, writer):
    pipeline = attach(f"{SOURCE} ! appsink name=out")
    for number in range(4):
        writer.write(flat(number), meta={"pts": number * 0.1})
    samples = [pipeline.pull() for _ in range(4)]
    assert all(sample.pulled_at >= sample.pts for sample in samples[1:])
    assert samples[3].pts - samples[0].pts > 0.299


def test_frames_are_not_late_for_ever_after_their_writer_stalls(attach, writer):
    pipeline = attach(f"{SOURCE} ! {OUT}")
    writer.write(flat(0), meta={"pts": 0.0})
    first = pipeline.pull()
    time.sleep(0.5)  # The stall.
    writer.write(flat(1), meta={"pts": 0.04})
    assert pipeline.pull().pts >= first.pts + 0.5


def test_a_latest_reader_does_not_run_ahead_with_a_fast_writer(attach, writer):
    pipeline = attach(f"{SOURCE} mode=latest ! {OUT}")
    for number in range(3):
        writer.write(flat(number), meta={"pts": number * 9.0})
        sample = pipeline.pull()
    assert sample.pts < sample.pulled_at + 0.05


def test_an_empty_lane_stops_no_flush_and_no_change_of_state(play):
    pipeline = play(f"{SOURCE} ! {OUT}")
    pipeline.set_state(NULL)
    pipeline.set_state(PLAYING)
    with fl.Writer("cam") as writer:
        writer.wait_for_readers(1, DEADLINE_S)
        for value in range(3):
            pipeline.flush("source")
            pipeline.set_state(PAUSED)
            pipeline.set_state(PLAYING)
            writer.write(flat(value))
            assert pipeline.pull().data == flat(value).tobytes()
    assert pipeline.outcome() is None


def write_one(parent, value):
    writer = fl.Writer("cam")
    writer.wait_for_readers(1, DEADLINE_S)
    writer.write(flat(value), meta={"pts": 0.0})
    wait_to_be_killed()


def test_a_killed_writer_is_an_error(play, spawn):
    pipeline, child = play(f"{SOURCE} ! {OUT}"), spawn(write_one, 1)
    pipeline.pull()
    child.kill()
    assert "died" in pipeline.outcome()


def test_reconnecting_outlasts_killed_writers(play, spawn):
    pipeline = play(f"{SOURCE} reconnect=true ! {OUT}")
    samples = []
    for value in range(3):
        child = spawn(write_one, value)
        samples.append(pipeline.pull())
        child.kill()
    assert [sample.data[0] for sample in samples] == [0, 1, 2]
    assert samples[0].pts < samples[1].pts < samples[2].pts
