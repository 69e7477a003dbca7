import dataclasses

import numpy as np
import pytest
from monitored import FRAME, hold_addresses, ls_json, started
from support.commands import refusal
from support.processes import eventually
from support.regions import MIB, BackingFile, fmvk_header

import framelane as fl
from framelane.monitor.stalls import explain_stalls
from framelane.monitor.watcher import watching


@pytest.fixture
def region(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMELANE_SILENCE_S", "30")
    return BackingFile(tmp_path / "bar")


@pytest.mark.parametrize("meta", [None, "too long for a record" * 50])
def test_a_region_shows_what_its_writer_knows(region, meta):
    with (
        fl.Writer(region.ivshmem) as writer,
        fl.Reader(region.ivshmem, name="all", depth=3, copy=False) as fifo,
        fl.Reader(region.ivshmem, name="newest", mode="latest") as latest,
        watching([region.ivshmem]) as watcher,
    ):
        watcher.look()
        for _ in range(3):
            writer.write({"left": FRAME, "right": FRAME}, meta=meta)
        held = fifo.read(5)
        writer.write({"left": FRAME, "right": FRAME}, meta=meta)
        latest.read(5)
        (lane,) = watcher.look().lanes
        assert (lane.frames, lane.epoch, lane.pool_bytes) == (4, held.epoch, 8 * MIB)
        assert lane.bytes_per_s == lane.frames_per_s * 2 * FRAME.nbytes > 0
        for seen, known in zip(lane.readers, writer.stats().readers, strict=True):
            for field in dataclasses.asdict(known).keys() & seen.__struct_fields__:
                assert getattr(seen, field) in (getattr(known, field), None), field
        assert [(r.unread, r.held, r.dropped) for r in lane.readers] == [(3, 1, 0), (0, 0, 3)]
        (sentence,) = explain_stalls([lane])
        assert sentence.startswith('Reader "all"')


def test_looking_writes_nothing_and_notices_a_silent_writer(region, spawn):
    writer = started(spawn, hold_addresses, [region.ivshmem, "cam"])
    writer.pause()
    before = region.get(0, 8 * MIB)
    # The wait for "cam" must not shorten the time between the two looks at the region.
    silent = ls_json(region.ivshmem, "cam", interval=0.5)["unreachable"]
    assert [each["state"] for each in silent] == ["not answering"] * 2
    assert region.get(0, 8 * MIB) == before
    with watching([region.ivshmem]) as watcher:
        eventually(lambda: watcher.look().unreachable)
        writer.resume()
        eventually(lambda: watcher.look().lanes)


def test_fmvk_shows_its_rate(region):
    with watching([region.fmvk]) as watcher:
        assert watcher.look().unreachable[0].state == "absent"
        region.put(MIB, fmvk_header(64, 48, seq=7))
        assert watcher.look().lanes[0].frames == 7
        region.put(MIB, fmvk_header(64, 48, seq=9))
        (lane,) = watcher.look().lanes
        assert lane.bytes_per_s == lane.frames_per_s * 64 * 48 * 4 > 0


def test_another_format_gets_one_line(region, capsys):
    region.put(MIB, fmvk_header(64, 48, seq=1))
    assert "in use by FMVK" in refusal(capsys, "ls", region.ivshmem)


def test_noise_behind_a_sound_header_breaks_nothing(region):
    with fl.Writer(region.ivshmem) as writer, fl.Reader(region.ivshmem):
        writer.write(FRAME)
        sound = np.frombuffer(region.get(MIB, MIB), np.uint8)
    for seed in range(20):
        random, spoilt = np.random.default_rng(seed), sound.copy()
        places = random.integers(24, MIB, MIB >> seed % 10)
        spoilt[places] = random.integers(0, 256, len(places))
        region.put(MIB, spoilt.tobytes())
        with watching([region.ivshmem]) as watcher:
            assert len(watcher.look().lanes) == 1
