"""What crosses the bridge, on loopback."""

import random
import signal
import time

import ml_dtypes
import numpy as np
import pytest
from bridges import (
    PATIENCE_S,
    Bridges,
    assert_a_frame_crosses,
    free_endpoint,
    write_until_blocked,
)
from support.arrays import assert_holds, nested_value, pattern
from support.peers import checked_seq, have_written, in_thread, start_writer, write_next
from support.processes import eventually

import framelane as fl
from framelane.bridge.wire import PULL_HOLD_S
from framelane.lane.internal import fail
from framelane.memory.dtypes import BY_NAME

pytestmark = pytest.mark.slow

MEBIBYTE = (1024, 1024)


@pytest.fixture
def bridges():
    with Bridges(free_endpoint()) as bridges:
        yield bridges


def test_arrays_of_every_type_and_shape_arrive_with_their_meta(bridges):
    bridges.exporter()
    bridges.importer()
    writer, reader = bridges.ends()
    every_type = {
        name: pattern(1, (3, 5), getattr(ml_dtypes, name) if element.numpy is None else name)
        for name, element in BY_NAME.items()
    }
    mixed = {"": pattern(2, (7,)), "none": np.zeros((0, 3)), "large": pattern(3, (700, 1001))}
    frames = [
        (every_type, {"exposure": 0.01, "raw": b"\xff", 3: [None, True]}),
        (mixed, "text"),
        (nested_value(1), {"step": 1}),
        (nested_value(2), None),
        ([1, "no array"], None),
        ({}, bytes((1 << 20) - 5)),
        (pattern(4, (2160, 3840, 3)), None),
        (np.array(1.5), 0),
        (np.zeros((4, 0), "int16"), []),
    ]
    for data, meta in frames:
        writer.write(data, meta=meta)
        frame = reader.read(PATIENCE_S)
        assert (frame.meta, frame.dropped) == (meta, 0)
        assert_holds(frame, data)


@pytest.mark.parametrize("failure", [None, "broken"])
def test_a_burst_of_unlike_frames_arrives_whole_and_ahead_of_the_end(bridges, failure):
    def write_all():
        for number, (data, meta) in enumerate(frames):
            writer.write(data, meta=meta, timestamp_ns=number, timeout=PATIENCE_S)
        fail(writer, failure)

    bridges.exporter()
    bridges.importer()
    writer, reader = bridges.ends()
    kinds = [
        lambda seed: pattern(seed, (64, 64, 3)),
        lambda seed: pattern(seed, (seed % 7, 2), "float16"),
        lambda seed: pattern(seed, (3,), ml_dtypes.bfloat16),
        lambda seed: np.array(seed, "complex64"),
        lambda seed: {"a": pattern(seed, (5,)), "b": pattern(seed, (2, 3), "int64")},
        lambda seed: pattern(seed, (seed % 4 * 100_000,)),
        nested_value,
    ]
    chance, frames = random.Random(1), []
    for _ in range(60):
        kind = chance.choice(kinds)
        for seed in range(chance.choice([1, 2, 10, 70])):
            frames.append((kind(seed), chance.choice([None, None, {"seed": seed}])))
    writing = in_thread(write_all)
    for number, (data, meta) in enumerate(frames):
        frame = reader.read(PATIENCE_S)
        assert (frame.seq, frame.timestamp_ns, frame.meta) == (number + 1, number, meta)
        assert_holds(frame, data)
    writing.result(PATIENCE_S)
    with pytest.raises(fl.PeerDied if failure else fl.EndOfStream):
        reader.read(PATIENCE_S)


@pytest.mark.root
def test_default_timestamps_move_to_the_local_clock_and_chosen_ones_stay(bridges):
    day_s = 86400
    bridges.exporter()
    options = ("far", "--name", "cam", "--connect", bridges.endpoint)
    bridges.start("import", *options, wrapper=("unshare", "--time", f"--monotonic={day_s}"))
    writer, reader = bridges.ends()
    with fl.Reader("cam") as near:
        shifts = set()
        for _ in range(2):
            writer.write(b"x")
            shifts.add(reader.read(PATIENCE_S).timestamp_ns - near.read(PATIENCE_S).timestamp_ns)
        writer.write(b"x")
        first = near.read(PATIENCE_S)
        writer.write(first)  # A forwarded default timestamp is still one.
        shifts |= {reader.read(PATIENCE_S).timestamp_ns - first.timestamp_ns for _ in range(2)}
    (shift,) = shifts  # Intervals stay exact.
    assert abs(shift - day_s * 10**9) < PATIENCE_S * 10**9
    for chosen in (0, -(2**63), 2**63 - 1, time.time_ns(), time.monotonic_ns()):
        writer.write(b"x", timestamp_ns=chosen)
        assert reader.read(PATIENCE_S).timestamp_ns == chosen


def test_a_slow_reader_holds_up_the_source_but_a_latest_one_does_not(bridges):
    bridges.exporter()
    bridges.importer()
    bridges.importer("--latest", lane="newest")
    writer, reader = bridges.ends()
    with fl.Reader("newest") as stalled:
        writer.wait_for_readers(2, PATIENCE_S)
        ahead = write_until_blocked(writer, MEBIBYTE)
        assert ahead < 30
        for seq in range(1, 61):
            assert checked_seq(reader.read(PATIENCE_S)) == seq
            if seq > ahead // 2:
                write_next(writer, MEBIBYTE)
        assert stalled.stats().received == 0


def test_latest_mode_counts_every_frame_that_it_skips(bridges):
    bridges.exporter()
    bridges.importer("--latest")
    writer, reader = bridges.ends()
    writer.write(np.array(1), meta=["not a dict"])
    assert reader.read(PATIENCE_S).meta == ["not a dict"]
    for seq in range(2, 201):
        writer.write(np.array(seq), meta={"seq": seq})
    writer.close()
    last = 1
    for frame in reader:
        assert frame.array == frame.meta["seq"] == frame.seq == last + frame.dropped + 1
        last = frame.seq
    assert frame.array == 200
    assert reader.stats().dropped == 200 - reader.stats().received > 150


def test_the_end_or_death_of_the_source_reaches_the_far_readers(bridges, spawn):
    bridges.importer()
    bridges.exporter()
    writer, reader = bridges.ends()
    write_next(writer)
    writer.close()
    assert [checked_seq(frame) for frame in reader] == [1]

    doomed = start_writer(spawn)
    with fl.Reader("far") as reader:
        have_written(doomed, 3)
        doomed.kill()
        assert [checked_seq(reader.read(PATIENCE_S)) for _ in range(3)] == [1, 2, 3]
        with pytest.raises(fl.PeerDied):
            reader.read(PATIENCE_S)


def test_an_idle_lane_keeps_its_stream(bridges):
    bridges.exporter()
    bridges.importer()
    writer, reader = bridges.ends()
    with pytest.raises(fl.Timeout):
        reader.read(1.25 * PULL_HOLD_S)
    assert_a_frame_crosses(writer, reader)


def test_a_killed_importer_frees_the_source(bridges):
    bridges.exporter()
    importer = bridges.importer()
    writer, reader = bridges.ends()
    assert_a_frame_crosses(writer, reader)
    write_until_blocked(writer, MEBIBYTE)
    importer.kill()
    write_next(writer)
    eventually(lambda: not writer.stats().readers)


def test_an_importer_that_is_paused_for_less_than_the_lease_loses_nothing(bridges, tmp_path):
    config = tmp_path / "zenoh.json5"
    config.write_text("{transport: {link: {tx: {lease: 30000}}}}")
    bridges.exporter("--config", config)
    importer = bridges.importer("--config", config)
    writer, reader = bridges.ends()
    assert_a_frame_crosses(writer, reader)
    importer.process.send_signal(signal.SIGSTOP)
    write_next(writer, (16, *MEBIBYTE))  # More than the sockets hold.
    time.sleep(6)  # Zenoh's own patience with a blocked send is 5 s.
    importer.process.send_signal(signal.SIGCONT)
    assert checked_seq(reader.read(PATIENCE_S)) == 2
