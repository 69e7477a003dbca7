"""Other tools read our recordings, and we play their bags."""

import io
import json
import struct
import subprocess
import sys
import time

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from recordings import outcome, read, recorded_lanes
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore
from support.arrays import assert_same, pattern
from support.commands import running

import framelane as fl
from framelane.recording import RecordingError

COUNT = 5
# By topic: the encoding, and the pictures.
PICTURES = {
    "/robot/cam/image": ("bgr8", [pattern(i, (200, 301, 3)) for i in range(COUNT)]),
    "/robot/depth/obs/mm": ("16UC1", [pattern(i, (9, 11), "uint16") for i in range(COUNT)]),
    "/robot/depth/obs/m": ("32FC1", [pattern(i, (9, 11), "float32") for i in range(COUNT)]),
    "/robot/depth/yuv": ("nv12", [pattern(i, (12, 10)) for i in range(COUNT)]),
}


@pytest.fixture(params=["", "zstd", "lz4"])
def three_lanes(request, tmp_path):
    path, lanes = tmp_path / "run.mcap", ("robot.cam", "robot.depth", "robot.imu")
    with recorded_lanes(path, *lanes, compression=request.param) as (cam, depth, imu):
        columns = (pictures for _, pictures in PICTURES.values())
        for index, (colour, mm, m, yuv) in enumerate(zip(*columns, strict=True)):
            cam.write(colour, meta={"pix_fmt": "bgr24"}, timestamp_ns=-index)
            normals = np.stack([m] * 3, -1)  # Rerun cannot show 32FC3, and must show the rest.
            value = {"obs": {"mm": mm, "m": m}, "yuv": yuv, "normals": normals}
            depth.write(value, meta={"pix_fmt": "nv12"})
            value = {"accel": np.array([index, 0.5, 9.75]), "ok": np.array(True), "°C": 20 + index}
            imu.write(value, meta={"unit": "m/s²", "gains": [1.5, 2]})
    return path


def decoded(path):
    with AnyReader([path]) as bag:
        return [(c.topic, bag.deserialize(data, c.msgtype)) for c, _, data in bag.messages()]


def check_decoded(messages):
    """They are topics, log times and decoded messages."""
    for topic, (encoding, pictures) in PICTURES.items():
        images = [(time_ns, message) for name, time_ns, message in messages if name == topic]
        for (time_ns, image), picture in zip(images, pictures, strict=True):
            assert (image.encoding, bytes(image.data)) == (encoding, picture.tobytes())
            assert (image.width, image.step) == (picture.shape[1], picture[0].nbytes)
            stamp = image.header.stamp
            assert abs(stamp.sec * 10**9 + stamp.nanosec - time_ns) < 1e9
    assert [m.timestamp_ns for name, _, m in messages if name == "/robot/cam"] == [
        0,
        -1,
        -2,
        -3,
        -4,
    ]
    samples = [message for name, _, message in messages if name == "/robot/imu"]
    assert len(samples) == COUNT
    for index, sample in enumerate(samples):
        accel, ok = sample.arrays
        assert (sample.header.frame_id, accel.name) == ("robot.imu", "accel")
        assert (list(accel.f64), list(ok.u8)) == ([index, 0.5, 9.75], [1])
        assert [(each.name, each.number) for each in sample.scalars] == [("°C", 20 + index)]
        assert [(m.name, m.text or m.number) for m in sample.meta] == [
            ("unit", "m/s²"),
            ("gains/0", 1.5),
            ("gains/1", 2),
        ]


def test_scalars_decode_whatever_the_lengths_of_their_names_and_texts(tmp_path):
    metas = [{"k" * n: n, "z": last} for n in range(9) for last in (0.5, 2.0, "t" * (n + 1))]
    with recorded_lanes(tmp_path / "run.mcap", "imu") as (imu,):
        for index, meta in enumerate(metas):
            imu.write({"a": np.zeros(index // 2, "uint8"), **meta}, meta=meta)
    for (_, frame), meta in zip(decoded(tmp_path / "run.mcap"), metas, strict=True):
        for scalars in (frame.scalars, frame.meta):
            assert {each.name: each.text or each.number for each in scalars} == meta


def test_scalars_stop_at_their_limits_and_meta_stays_whole(tmp_path):
    deep = 1
    for _ in range(300):
        deep = [deep]
    meta = {"deep": deep, "é" * 300: {"x": "€" * 300}, 7: [None, b"x", True, *range(300)]}
    with recorded_lanes(tmp_path / "run.mcap", "imu") as (imu,):
        imu.write(np.zeros(1), meta=meta)
    ((_, frame),) = decoded(tmp_path / "run.mcap")
    assert [(each.name, each.text or each.number) for each in frame.meta] == [
        ("é" * 256, "€" * 256),
        *((f"7/{i}", item) for i, item in enumerate(["None", "b'x'", 1, *range(252)])),
    ]
    with fl.open_recording(tmp_path / "run.mcap") as recording:
        assert [frame.meta for _, frame in recording] == [meta]


@pytest.mark.parametrize(
    ("pix_fmt", "shapes", "images"),
    [
        ("nv12", [(12, 8), (6, 4, 2)], [("mono8", 12)]),
        ("nv12", [(12, 8), (6, 8)], [("mono8", 12), ("mono8", 6)]),
        ("yuv420p", [(12, 8), (6, 4), (6, 4)], [("mono8", 12), ("mono8", 6), ("mono8", 6)]),
        ("nv12", [(18, 8), (12, 8)], [("nv12", 12), ("mono8", 12)]),
        ("nv12", [(18, 8), (18, 8), (9, 4)], [("nv12", 12), ("nv12", 12), ("nv12", 6)]),
        ("bayer_rggb8", [(12, 8)], [("bayer_rggb8", 12)]),
    ],
)
def test_each_array_has_the_encoding_that_fits_it(tmp_path, pix_fmt, shapes, images):
    with recorded_lanes(tmp_path / "run.mcap", "cam") as (cam,):
        cam.write([np.zeros(shape, "uint8") for shape in shapes], meta={"pix_fmt": pix_fmt})
    found = {topic: each for topic, each in decoded(tmp_path / "run.mcap") if topic != "/cam"}
    assert [(each.encoding, each.height) for _, each in sorted(found.items())] == images


def test_a_stamp_may_lie_ahead_of_publishing(tmp_path):
    with recorded_lanes(tmp_path / "run.mcap", "plan") as (plan,):
        now = time.monotonic_ns()
        for ahead_s in (0, 5):
            plan.write(np.zeros(1), timestamp_ns=now + ahead_s * 10**9)
    first, second = (each.header.stamp for _, each in decoded(tmp_path / "run.mcap"))
    assert second.sec - first.sec + (second.nanosec - first.nanosec) / 1e9 == pytest.approx(5)


def test_segments_that_ros_has_indexed_as_a_bag_play_whole(tmp_path):
    topics, files = {}, [tmp_path / "0.mcap", tmp_path / "1.mcap"]
    for index, path in enumerate(files):
        with recorded_lanes(path, "robot.cam") as (cam,):
            cam.write({"rgb": pattern(index, (8, 8, 3)), "n": index})
        with AnyReader([path]) as bag:
            topics |= {each.topic: each.msgtype for each in bag.connections}
    kind = {"serialization_format": "cdr", "offered_qos_profiles": ""}
    information = {
        "version": 5,
        "storage_identifier": "mcap",
        "relative_file_paths": [path.name for path in files],
        "starting_time": {"nanoseconds_since_epoch": 0},
        "duration": {"nanoseconds": time.time_ns()},
        "message_count": 4,
        "topics_with_message_count": [
            {"message_count": 2, "topic_metadata": {"name": topic, "type": name, **kind}}
            for topic, name in topics.items()
        ],
    }
    (tmp_path / "metadata.yaml").write_text(
        json.dumps({"rosbag2_bagfile_information": information})
    )
    with fl.open_recording(tmp_path) as recording:
        assert recording.lanes == ("robot.cam",)
    for index, frame in zip(range(2), read(tmp_path), strict=True):
        assert frame.value["n"] == index
        assert_same(frame["rgb"], pattern(index, (8, 8, 3)))


def test_rosbags_reads_a_recording(three_lanes):
    with AnyReader([three_lanes]) as bag:
        check_decoded([(c.topic, t, bag.deserialize(d, c.msgtype)) for c, t, d in bag.messages()])
        theirs, name = get_typestore(Stores.ROS2_JAZZY), "sensor_msgs/msg/Image"
        assert bag.typestore.hash_rihs01(name) == theirs.hash_rihs01(name)


@pytest.mark.slow
def test_mcap_ros2_support_reads_a_recording(three_lanes):
    found = pytest.importorskip("mcap_ros2.reader").read_ros2_messages(three_lanes)
    check_decoded([(each.channel.topic, each.log_time_ns, each.ros_msg) for each in found])


@pytest.mark.slow
def test_rerun_reads_a_recording(three_lanes, monkeypatch):
    pytest.importorskip("rerun")
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(three_lanes.parent))
    subprocess.run([sys.executable, "-m", "rerun", "analytics", "disable"], check=True)
    assert not pytest.importorskip("rerun_bindings").analytics_allowed()
    columns = {}
    for chunk in pytest.importorskip("rerun.chunk").McapReader(three_lanes).stream():
        batch = chunk.to_record_batch()
        for name in (name for name in batch.column_names if ":" in name):  # Not the timelines.
            columns.setdefault((chunk.entity_path, name), []).extend(batch[name].to_pylist())
    for topic, (encoding, pictures) in PICTURES.items():
        kind = "DepthImage" if "C1" in encoding else "Image"
        buffers = [bytes(cell[0]) for cell in columns[topic, f"{kind}:buffer"]]
        assert buffers == [picture.tobytes() for picture in pictures]
        height, width = pictures[0].shape[:2]
        found = columns[topic, f"{kind}:format"][0][0]
        assert (found["height"], found["width"]) == (8 if encoding == "nv12" else height, width)
    (samples,) = (v for (at, name), v in columns.items() if at == "/robot/imu" and "Frame" in name)
    assert [cell[0]["arrays"][0]["f64"] for cell in samples] == [
        [index, 0.5, 9.75] for index in range(COUNT)
    ]


STORE = get_typestore(Stores.ROS2_JAZZY)
HEADER = STORE.types["std_msgs/msg/Header"](
    STORE.types["builtin_interfaces/msg/Time"](12, 34), "optical"
)


def image(pixels, encoding, padding=0, **changes):
    rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, padding)))
    fields = {"height": len(pixels), "width": pixels.shape[1], "step": rows.shape[1], **changes}
    return STORE.types["sensor_msgs/msg/Image"](
        header=HEADER,
        encoding=encoding,
        is_bigendian=pixels.dtype.byteorder == ">",
        data=rows.reshape(-1),
        **fields,
    )


def compressed(kind, data):
    return STORE.types["sensor_msgs/msg/CompressedImage"](HEADER, kind, np.frombuffer(data, "u1"))


def write_bag(folder, messages, storage=StoragePlugin.MCAP):
    with Writer(folder, version=9, storage_plugin=storage) as bag:
        for index, (topic, message) in enumerate(messages.items()):
            kind = message.__msgtype__
            data = STORE.serialize_cdr(message, kind, little_endian=index % 2 == 0)
            bag.write(bag.add_connection(topic, kind, typestore=STORE), 10**18 + index * 1000, data)
    (file,) = (path for path in folder.iterdir() if path.suffix != ".yaml")
    return file


@pytest.mark.parametrize("is_folder", [True, False])
@pytest.mark.parametrize("storage", [StoragePlugin.MCAP, StoragePlugin.SQLITE3])
def test_the_images_of_a_bag_play_and_the_rest_is_named(tmp_path, storage, is_folder):
    rgb, depth, jpeg = pattern(1, (6, 7, 3)), pattern(2, (6, 7), "uint16"), io.BytesIO()
    Image.fromarray(rgb).save(jpeg, "JPEG")
    deep = pattern(3, (6, 7, 3), "uint16")
    inverse = struct.pack("<iff", 0, 8, 1) + imagecodecs.png_encode(np.array([[0, 3, 5]], "u2"))
    cases = {
        "/camera/raw": (image(rgb, "bgr8", padding=3), rgb, "bgr24"),
        "/depth": (image(depth.astype(">u2"), "16UC1", padding=1), depth, None),
        "/jpeg": (
            compressed("bgr8; jpeg compressed bgr8", jpeg.getvalue()),
            np.asarray(Image.open(jpeg)),
            "rgb24",
        ),
        "/png": (compressed("png", imagecodecs.png_encode(deep)), deep, "rgb48le"),
        "/mm": (
            compressed("16UC1; compressedDepth png", bytes(12) + imagecodecs.png_encode(depth)),
            depth,
            None,
        ),
        "/m": (compressed("32FC1; compressedDepth", inverse), np.float32([[np.nan, 4, 2]]), None),
    }
    others = {
        "/chatter": STORE.types["std_msgs/msg/String"]("hello"),
        "/rvl": compressed("16UC1; compressedDepth rvl", bytes(40)),
    }
    file = write_bag(tmp_path / "bag", {t: case[0] for t, case in cases.items()} | others, storage)
    readers = [fl.Reader(topic[1:].replace("/", "."), wait=False) for topic in cases]
    with running("play", file.parent if is_folder else file) as player:
        status, said = outcome(player)
    assert status == 0, said
    for reader, (_, pixels, pix_fmt) in zip(readers, cases.values(), strict=True):
        (frame,) = reader
        assert_same(frame.array, pixels)
        assert (frame.meta.get("pix_fmt"), frame.meta["frame_id"]) == (pix_fmt, "optical")
        assert frame.timestamp_ns == 12_000_000_034
    assert "Skipping /chatter, which holds std_msgs/msg/String" in said
    assert 'Skipping /rvl, which holds images in the format "16UC1; compressedDepth rvl"' in said
    part = read(file.parent if is_folder else file, start=1e-6, seconds=2e-6)
    assert [frame.lane for frame in part] == ["depth", "jpeg"]


def test_choosing_no_lane_of_a_bag_gives_no_frame(tmp_path):
    write_bag(tmp_path / "bag", {"/cam": image(np.zeros((2, 2), "uint8"), "mono8")})
    assert read(tmp_path / "bag", lanes=[]) == []


def huge_png():
    file = bytearray(imagecodecs.png_encode(pattern(0)))
    file[16:24] = struct.pack(">II", 60_000, 60_000)
    file[29:33] = struct.pack(">I", imagecodecs.zlib_crc32(bytes(file[12:29])))
    return bytes(file)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (image(pattern(0), "rgb8", height=2**32 - 1), "do not match its size"),
        (image(pattern(0), "rgb8", step=5), "do not match its size"),
        (compressed("jpeg", b"\xff\xd8 and no more"), "cannot be decoded"),
        (compressed("png", huge_png()), "more than 268,435,456 pixels"),
    ],
)
def test_a_bad_image_in_a_bag_is_damage(tmp_path, message, cause):
    with pytest.raises(RecordingError, match=cause):
        read(write_bag(tmp_path / "bag", {"/cam": message}))


def test_a_folder_that_is_no_bag_is_refused(tmp_path):
    (tmp_path / "metadata.yaml").write_text("[")
    with pytest.raises(RecordingError, match="is damaged"):
        read(tmp_path)
