"""The examples, built with the flags of `framelane config`, against Python."""

import os
import signal

import numpy as np
import pytest
from support.processes import DEADLINE_S

import framelane as fl

WRITER, READER, JULIA = "examples/c/writer.c", "examples/c/reader.c", "examples/cuda/julia.cu"


def test_python_reads_the_writer(start, address):
    writer = start(WRITER, address)
    with fl.Reader(address) as reader:
        seen = [(f.seq, f.shape, f.dtype, f.array.min(), f.array.max(), f.meta) for f in reader]
    assert seen == [(i + 1, (480, 640, 3), np.uint8, i, i, None) for i in range(100)]
    assert (*writer.communicate(timeout=DEADLINE_S), writer.returncode) == ("", "", 0)


def test_the_reader_prints_what_python_writes(start, address):
    reader = start(READER, address)
    with fl.Writer(address) as writer:
        writer.wait_for_readers(timeout=DEADLINE_S)
        assert [each.name for each in writer.stats().readers] == ["reader"]
        writer.write(np.full((480, 640, 3), 7, "uint8"))
        writer.write({"y": np.full((4, 6), 1, "uint8"), "none": np.zeros((0, 2))})
    output, errors = reader.communicate(timeout=DEADLINE_S)
    assert output.splitlines() == [
        "frame 1: [480x640x3] first byte 7",
        "frame 2: y[4x6] first byte 1 none[0x2]",
    ]
    assert (errors, reader.returncode) == ("", 0)


def test_the_two_need_no_python(start, address):
    reader, writer = start(READER, address), start(WRITER, address)
    lines = reader.communicate(timeout=DEADLINE_S)[0].splitlines()
    assert lines == [f"frame {i + 1}: [480x640x3] first byte {i}" for i in range(100)]
    assert (reader.returncode, writer.wait(DEADLINE_S)) == (0, 0)


def test_a_killed_writer_leaves_whole_frames_and_then_peer_died(start, address, monkeypatch):
    monkeypatch.setenv("FRAMELANE_SILENCE_S", "0.5")
    writer = start(WRITER, address)
    with fl.Reader(address, depth=2) as reader:
        frames = [reader.read(DEADLINE_S)]
        writer.kill()
        writer.wait(DEADLINE_S)
        with pytest.raises(fl.PeerDied):
            frames.extend(reader)
        assert [np.unique(f.array).tolist() for f in frames] == [[i] for i in range(len(frames))]


def test_a_killed_reader_frees_the_writer(start):
    reader = start(READER, "cam")
    with fl.Writer("cam") as writer:
        writer.wait_for_readers(timeout=DEADLINE_S)
        reader.send_signal(signal.SIGSTOP)
        os.waitpid(reader.pid, os.WUNTRACED)
        for _ in range(5):
            writer.write(np.zeros(4))
        with pytest.raises(fl.Timeout, match='reader "reader"'):
            writer.write(np.zeros(4), timeout=0)
        reader.kill()
        assert writer.write(np.zeros(4), timeout=DEADLINE_S) == 6


def test_the_reader_tells_why_its_writer_failed(start):
    reader = start(READER, "cam")
    with pytest.raises(OSError, match="unplugged"), fl.Writer("cam") as writer:  # noqa: PT012
        writer.wait_for_readers(timeout=DEADLINE_S)
        raise OSError("unplugged")
    assert "unplugged" in reader.communicate(timeout=DEADLINE_S)[1]
    assert reader.returncode == 1


@pytest.mark.parametrize("source", [WRITER, READER, pytest.param(JULIA, marks=pytest.mark.slow)])
def test_an_example_explains_a_wrong_call(start, source):
    no_lane, wrong_lane = start(source), start(source, "a/b")
    assert no_lane.communicate(timeout=DEADLINE_S)[1].startswith("usage:")
    assert len(wrong_lane.communicate(timeout=DEADLINE_S)[1].splitlines()) == 1
    assert (no_lane.returncode, wrong_lane.returncode) == (2, 1)
