"""framelanesink, in real pipelines, with Python readers."""

import numpy as np
import pytest
from pipelines import FORMATS, NULL, PAUSED, PLAYING, raw, without_padding
from support.processes import DEADLINE_S, eventually

import framelane as fl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.usefixtures("patient_listing"),
]

SINK = "framelanesink name=sink lane=cam sync=false wait-for-readers=1"
MOVING = "videotestsrc horizontal-speed=3 pattern=smpte75"


@pytest.fixture
def reader():
    with fl.Reader("cam", wait=False, max_held=64) as reader:
        yield reader


def read(reader, count):
    return [reader.read(DEADLINE_S) for _ in range(count)]


def lane_stats():
    (lane,) = fl.lanes()
    return lane.stats


def reference(play, upstream, count, *size):
    pipeline = play(f"{upstream} ! appsink name=out sync=false max-buffers=2")
    return [without_padding(pipeline.pull().data, *size) for _ in range(count)]


def wait_until_full(reader):
    eventually(lambda: reader.stats().unread >= 5, DEADLINE_S)


@pytest.mark.parametrize(("format", "pix_fmt", "shape", "dtype"), FORMATS)
@pytest.mark.parametrize("has_pool", [True, False])
def test_python_gets_dense_arrays(play, reader, format, pix_fmt, shape, dtype, has_pool):
    upstream = f"{MOVING} ! {raw(format, 854, 480, ',framerate=25/1')}"
    pipeline = play(f"{upstream} ! identity drop-allocation={not has_pool} ! {SINK}")
    frames = read(reader, 3)
    assert {(frame.shape, frame.array.dtype.name) for frame in frames} == {(shape, dtype)}
    assert [f.array.tobytes() for f in frames] == reference(play, upstream, 3, format, 854, 480)
    assert [frame.meta["pts"] for frame in frames] == [0, 0.04, 0.08]
    assert frames[0].meta["pix_fmt"] == pix_fmt
    assert (pipeline.copied("sink") == 0) == (lane_stats().bytes_copied == 0) == has_pool


@pytest.mark.parametrize("between", ["queue", "videoconvert ! video/x-raw,format=NV12 ! queue"])
def test_nothing_is_copied_for_a_slow_reader(play, reader, between):
    pipeline = play(f"{MOVING} ! {raw('RGB', 854, 480)} ! {between} ! {SINK}")
    for _ in range(40):
        wait_until_full(reader)
        reader.read(DEADLINE_S)
    assert lane_stats().bytes_copied == pipeline.copied("sink") == 0


def test_nothing_is_copied_when_the_lane_fills_during_a_loan(play):
    """Large frames take long to allocate, and meanwhile the queue empties into the lane."""
    queue = "queue max-size-bytes=0 max-size-time=0 max-size-buffers=30"
    pipeline = play(f"videotestsrc pattern=black ! {raw('RGB', 1920, 1080)} ! {queue} ! {SINK}")
    for _ in range(10):
        pipeline.set_state(PLAYING)
        eventually(lambda: lane_stats().slots >= 8, DEADLINE_S)
        with fl.Reader("cam") as reader:
            for _ in range(35):
                wait_until_full(reader)
                reader.read(DEADLINE_S)
            assert pipeline.copied("sink") == 0
            pipeline.set_state(NULL)


def test_the_writer_counts_the_copies_of_foreign_buffers(play, reader):
    play(f"{MOVING} ! {raw()} ! identity drop-allocation=true ! {SINK}")
    read(reader, 3)
    assert lane_stats().bytes_copied >= 3 * 64 * 48 * 3


@pytest.mark.parametrize(
    ("caps", "meta"),
    [
        ("RGB", {}),
        ("RGB,pixel-aspect-ratio=32/24", {"pixel_aspect": [4, 3]}),
        ("NV12,colorimetry=bt601", {"color_space": "bt601", "color_range": "limited"}),
        ("NV12,colorimetry=bt709", {"color_space": "bt709", "color_range": "limited"}),
        ("I420,colorimetry=bt2020", {"color_space": "bt2020", "color_range": "limited"}),
        ("I420,colorimetry=1:4:0:0", {"color_space": "bt601", "color_range": "full"}),
    ],
)
def test_meta_tells_colours_and_aspect(play, reader, caps, meta):
    play(f"videotestsrc ! video/x-raw,format={caps} ! {SINK}")
    got = reader.read(DEADLINE_S).meta
    assert got == {"pix_fmt": got["pix_fmt"], "pts": 0.0, **meta}
    assert isinstance(got["pts"], float)


@pytest.mark.parametrize(
    "repeater",
    [
        "imagefreeze ! video/x-raw,framerate=30/1",
        "videorate ! video/x-raw,framerate=30/1",
        "x264enc bframes=2 ref=3 threads=1 ! avdec_h264",
        "vp8enc deadline=1 ! vp8dec",
        "jpegenc ! jpegdec",
        "videocrop left=2 right=6 ! videobox left=-8",
    ],
)
def test_elements_that_keep_or_resend_buffers_change_no_frame(play, reader, repeater):
    upstream = f"{MOVING} ! {raw('I420', 214, 120, ',framerate=10/1')} ! {repeater}"
    play(f"{upstream} ! {SINK}")
    frames = read(reader, 40)
    assert len({frame.array.ctypes.data for frame in frames}) == 40
    assert [f.array.tobytes() for f in frames] == reference(play, upstream, 40, "I420", 214, 120)


def by_hand(play, caps):
    pipeline = play(f"appsrc name=in format=time caps={caps},framerate=1/1 ! {SINK} async=false")
    pipeline.settle()
    return pipeline, pipeline.acquire(caps)


def value_of(frame):
    (value,) = np.unique(frame.array)
    return value


def test_a_kept_buffer_keeps_its_content_and_is_sent_again_as_a_copy(play, reader):
    caps = raw(width=640, height=480)
    pipeline, kept = by_hand(play, caps)
    pipeline.fill(kept, 100)
    pipeline.push_and_keep(kept)
    assert value_of(reader.read(DEADLINE_S)) == 100
    for value in range(10):
        other = pipeline.acquire(caps)
        pipeline.fill(other, value)
        pipeline.push_and_keep(other)
        assert value_of(reader.read(DEADLINE_S)) == value
    assert lane_stats().bytes_copied == 0
    for _ in range(2):
        pipeline.push_and_keep(kept)
    first, second = read(reader, 2)
    assert value_of(first) == value_of(second) == 100
    assert lane_stats().bytes_copied == 2 * first.nbytes


def test_refilling_a_pushed_buffer_changes_no_frame(play, reader):
    pipeline, buffer = by_hand(play, raw())
    frames = []
    for value in range(3):
        pipeline.fill(buffer, value)
        pipeline.push_and_keep(buffer)
        frames += read(reader, 1)
    assert [value_of(frame) for frame in frames] == [0, 1, 2]
    assert lane_stats().bytes_copied == 2 * frames[0].nbytes


def test_a_buffer_that_is_still_mapped_for_writing_is_copied(play, reader):
    pipeline, buffer = by_hand(play, raw())
    mapping = pipeline.map_for_writing(buffer)
    pipeline.fill_mapped(mapping, 1)
    pipeline.push_and_keep(buffer)
    frame = reader.read(DEADLINE_S)
    pipeline.fill_mapped(mapping, 2)
    assert value_of(frame) == 1


def test_an_element_without_video_meta_gets_padded_rows_from_the_pool(play, reader):
    pipeline, buffer = by_hand(play, raw("RGB", 854, 480))
    assert pipeline.fill(buffer, 7) == 2564 * 480
    pipeline.push_and_keep(buffer)
    frame = reader.read(DEADLINE_S)
    assert (frame.shape, value_of(frame)) == ((480, 854, 3), 7)


def test_another_branch_cannot_edit_a_published_frame(play, reader):
    upstream = f"{MOVING} ! {raw('RGBA')}"
    branches = f"t. ! {SINK} async=false t. ! videobalance brightness=0.5 ! fakesink async=false"
    play(f"{upstream} ! tee name=t {branches}")
    frames = read(reader, 20)
    assert [f.array.tobytes() for f in frames] == reference(play, upstream, 20, "RGBA", 64, 48)


def test_caps_change_midway(play, reader):
    pipeline = play(f"videotestsrc pattern=white ! capsfilter name=caps caps={raw()} ! {SINK}")
    for caps, shape in [(raw("BGR", 30, 20), (20, 30, 3)), (raw("GRAY8", 90, 20), (20, 90))]:
        reader.read(DEADLINE_S)
        pipeline.set("caps", "caps", caps)
        frame = next(frame for frame in reader if frame.shape == shape)
        assert frame.array.min() == frame.array.max() >= 235
    assert pipeline.copied("sink") == 0


@pytest.mark.parametrize("between", ["identity", "identity drop-allocation=true", "queue"])
def test_a_full_lane_stops_no_seek_and_no_change_of_state(play, reader, between):
    pipeline = play(f"videotestsrc ! {raw(more=',framerate=25/1')} ! {between} ! {SINK}")
    wait_until_full(reader)
    for state in [PAUSED, PLAYING]:
        pipeline.set_state(state)
        pipeline.settle()
    pipeline.seek(100)
    pipeline.settle()
    times = [reader.read(DEADLINE_S).meta["pts"] for _ in range(300)]
    assert min(np.diff(times)) > 0.039
    assert times[-1] < 100
    wait_until_full(reader)
    pipeline.set_state(NULL)
    assert all(frame.shape == (48, 64, 3) for frame in reader)


def test_pausing_on_a_full_lane_loses_no_frame(play, reader):
    upstream = f"videotestsrc num-buffers=30 ! {raw(more=',framerate=1/1')}"
    pipeline = play(f"{upstream} ! identity drop-allocation=true ! {SINK}")
    times = []
    for _ in range(5):
        wait_until_full(reader)
        for state in [PAUSED, PLAYING]:
            pipeline.set_state(state)
            pipeline.settle()
        times += [frame.meta["pts"] for frame in read(reader, 2)]
    assert times + [frame.meta["pts"] for frame in reader] == list(range(30))


def test_waiting_for_readers_holds_the_first_frame_and_can_be_stopped(play):
    pipeline = play(f"videotestsrc num-buffers=3 ! {SINK}")
    pipeline.set_state(NULL)
    pipeline.set_state(PLAYING)
    with fl.Reader("cam") as reader:
        assert [frame.seq for frame in reader] == [1, 2, 3]
    assert pipeline.outcome() is None


def test_a_seek_after_the_end_opens_the_lane_again(play, tmp_path):
    (tmp_path / "raw").write_bytes(bytes(range(3)) * 64 * 48)
    parser = "rawvideoparse format=gray8 width=64 height=48"
    with fl.Reader("cam", wait=False, reconnect=True) as reader:
        pipeline = play(f"filesrc location={tmp_path}/raw ! {parser} ! {SINK}")
        assert pipeline.outcome() is None
        pipeline.seek(0)
        assert [frame.seq for frame in read(reader, 6)] == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("between", ["identity", "queue"])
def test_an_error_upstream_is_a_dead_peer(play, reader, between):
    pipeline = play(f"videotestsrc ! identity name=faulty error-after=4 ! {between} ! {SINK}")
    assert pipeline.outcome()
    with pytest.raises(fl.PeerDied, match="faulty: Failed after"):
        read(reader, 4)


def test_a_kill_is_a_dead_peer(play, reader):
    pipeline = play(f"videotestsrc ! {SINK}")
    wait_until_full(reader)
    pipeline.child.kill()
    with pytest.raises(fl.PeerDied):
        read(reader, 20)


def test_a_taken_or_missing_name_is_an_error(play):
    with fl.Writer("cam"):
        assert '"cam"' in play(f"videotestsrc ! {SINK}").outcome()
    assert "Set lane=NAME" in play("videotestsrc ! framelanesink").outcome()


def test_restarts_leak_nothing(play):
    source = "framelanesrc lane=cam ! queue ! appsink name=out sync=false max-buffers=2"
    pipeline = play(f"videotestsrc ! {raw()} ! queue ! {SINK} async=false {source}")
    footprints = []
    for _ in range(2):
        for _ in range(15):
            pipeline.set_state(PLAYING)
            pipeline.pull()
            pipeline.set_state(NULL)
        footprints.append(pipeline.footprint())
    assert footprints[0] == footprints[1]
    assert footprints[1][1] <= 1  # The appsink of GStreamer 1.22 keeps its last sample.
