"""Lanes between this process and a real guest."""

import time

import numpy as np
import pytest
from support.guest import DEADLINE_S, Guest, skip_without_guest
from support.regions import MIB, BackingFile, verified_seq, write_checksummed

import framelane as fl

FRAMES = 100
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * DEADLINE_S)]

PRELUDE = f"""
import ctypes, itertools, os
import framelane as fl
from support.regions import verified_seq, write_checksummed

os.environ["FRAMELANE_SILENCE_S"] = "30"
FRAMES = {FRAMES}
"""

THERE_AND_BACK = """
with fl.Writer("ivshmem:auto") as writer:
    writer.wait_for_readers(timeout=60)
    for seq in range(1, FRAMES + 1):
        write_checksummed(writer, seq)
print("written")
input()
with fl.Reader("ivshmem:auto", copy=False) as reader:
    seen = []
    for frame in reader:
        seen += [verified_seq(frame)] if frame.valid() else []
        if frame.seq == FRAMES // 2:  # An edit in place, which later frames must not show.
            ctypes.memset(frame.array.ctypes.data, 0, frame.nbytes)
            assert not frame.array.any()
    print(seen)
input()
with fl.Reader("fmvk:auto") as reader:
    frame = reader.read(30)
with fl.Writer("fmvk:auto") as writer:
    writer.write(frame.array[::-1])
"""

FOR_EVER = """
os.environ["FRAMELANE_SILENCE_S"] = "4"
with fl.Writer("ivshmem:auto") as writer:
    writer.wait_for_readers(timeout=60)
    for seq in itertools.count(1):
        write_checksummed(writer, seq)
"""


@pytest.fixture
def region(tmp_path):
    skip_without_guest()
    return BackingFile(tmp_path / "bar", 16 * MIB)


def test_a_guest_streams_to_the_host_and_back_with_nothing_torn_or_lost(region):
    everything, began_ns = list(range(1, FRAMES + 1)), time.monotonic_ns()
    with Guest(PRELUDE + THERE_AND_BACK, backing_file=region.path) as guest:
        with fl.Reader(region.ivshmem, connect_timeout=DEADLINE_S) as reader:
            seen = [(verified_seq(frame), frame.timestamp_ns) for frame in reader]
        assert [seq for seq, _ in seen] == everything
        # The guest's own clock began at its boot.
        assert all(began_ns < stamp <= time.monotonic_ns() for _, stamp in seen)
        assert guest.read_line() == "written"

        with fl.Writer(region.ivshmem) as writer:
            guest.send_line()
            writer.wait_for_readers(timeout=DEADLINE_S)
            for seq in everything:
                write_checksummed(writer, seq)
        assert guest.read_line() == str(everything)

        region.put(MIB, bytes(MIB))
        picture = np.random.default_rng(0).integers(0, 256, (48, 64, 4), np.uint8)
        with fl.Writer(region.fmvk) as writer:
            writer.write(picture)
        guest.send_line()
        assert guest.wait() == 0
        with fl.Reader(region.fmvk) as reader:
            np.testing.assert_array_equal(reader.read(10).array, picture[::-1])


def test_the_host_recovers_from_a_guest_that_is_killed_mid_stream(region):
    with fl.Reader(region.ivshmem, wait=False, reconnect=True) as reader:
        with Guest(PRELUDE + FOR_EVER, backing_file=region.path) as guest:
            for seq in range(1, 31):
                last = reader.read(DEADLINE_S)
                assert verified_seq(last) == seq
            with pytest.raises(fl.NameInUse):
                fl.Writer(region.ivshmem)
            guest.kill()
        with Guest(PRELUDE + FOR_EVER, backing_file=region.path):
            while (frame := reader.read(DEADLINE_S)).epoch == last.epoch:
                assert verified_seq(frame) == last.seq + 1
                last = frame
            assert verified_seq(frame) == 1
            assert [verified_seq(reader.read(DEADLINE_S)) for _ in range(29)] == list(range(2, 31))
