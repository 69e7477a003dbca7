"""Profiles of frames that go to one member of a share, or come from many writers."""

import json
import os
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace
from profiled import chunks_of, outcome, profiler, rows
from report_chunks import MS, chunk, findings, reads, writes
from report_chunks import rows as table
from support.processes import eventually

import framelane as fl
from framelane._native import is_tracing
from framelane.profile.records import Released, ShareCount, Stall
from framelane.profile.report import load
from framelane.profile.report.trace import trace_events


def member_reads(thread, frames, **options):
    return [replace(taken, share="detect") for taken in reads(thread, "worker", frames, **options)]


def test_a_full_share_is_one_finding_and_its_members_drop_nothing():
    frames = writes(1, every=20, wait=10)
    stalls = [Stall("cam", "worker", pid, pid * 99 * MS, "detect") for pid in (2, 3)]
    chunks = [
        chunk(1, published=frames, stalls=stalls),
        *(chunk(pid, taken=member_reads(pid, frames[pid - 2 :: 2], work=39)) for pid in (2, 3)),
    ]
    assert findings(*chunks) == [
        "reader worker holds each frame 39 ms and its share detect stalls cam 50% of the time"
    ]
    assert all(row.startswith("cam worker in detect 25 - ") for row in table("Readers", *chunks))


def test_a_share_that_loses_frames_is_a_finding():
    counts = [
        ShareCount("cam", "detect", 2, 90, 2, 1, 0),
        ShareCount("cam", "detect", 0, 0, 0, 0, 9),
    ]
    chunks = [chunk(1, second, shares=[count]) for second, count in enumerate(counts)]
    assert findings(*chunks) == [
        "share detect of cam gave up 1 frame and dropped 9 frames for want of a member"
    ]
    assert table("Shares", *chunks) == ["cam detect 2 90 2 1 9 0%"]


def test_each_attempt_has_its_own_arrow_and_release():
    frames = writes(1, every=1000)
    first, second = member_reads(2, frames * 2, work=100)
    taken = [first, replace(second, attempt=2, thread=22)]
    released = [Released("cam", "worker", t.epoch, t.seq, t.taken_ns + MS) for t in taken]
    chunks = [chunk(1, published=frames), chunk(2, taken=taken, released=released)]
    events = list(trace_events(chunks))
    attempts = [event.args for event in events if event.name == "taken"]
    assert [(a["attempt"], a["released_after_us"]) for a in attempts] == [(1, 1000), (2, 1000)]
    assert sum(event.ph == "f" for event in events) == 2
    [row] = table("Readers", *chunks)
    assert row.startswith("cam worker in detect 2 - 20 us 20 us ")


def test_a_real_share_is_counted_to_its_writers_end():
    with fl.profile.Profile() as profile, fl.Writer("cam") as writer:
        with fl.Reader("cam", share="detect", name="worker") as member:
            for _ in range(2):
                writer.write(b"frame")
            member.read(20).done()
            for _ in range(3):
                with pytest.raises(KeyError), member.read(20):
                    raise KeyError
        eventually(lambda: not writer.stats().readers)
        writer.write(b"for nobody")
        profile.summary()  # So that the sampler has seen this writer.
    chunks = chunks_of(profile)
    assert [(t.seq, t.attempt) for t in rows(chunks, "taken")] == [(1, 1), (2, 1), (2, 2), (2, 3)]
    [row] = table("Shares", *chunks)
    assert row.split()[3:7] == ["1", "2", "1", "1"]


def test_the_writers_of_a_collector_are_told_apart():
    with (
        fl.profile.Profile() as profile,
        fl.Reader("sink", collect=True, name="learner") as reader,
        fl.Writer("sink", connect=True, name="a") as a,
        fl.Writer("sink", connect=True, name="b") as b,
    ):
        for writer in (a, b, b, a, b):
            writer.write(b"frame")
            reader.read(20)
    chunks = chunks_of(profile)
    assert [row[:13] for row in table("Writers", *chunks)] == ["sink from a 2", "sink from b 3"]
    assert table("Readers", *chunks)[0].startswith("sink learner 5 0% ")
    assert table("Collectors", *chunks) == ["sink learner 2 5 2 3"]
    assert sum(event.ph == "f" for event in trace_events(chunks)) == 5


def send_once_sampled(parent, name):
    with fl.Writer("sink", connect=True, name=name) as writer:
        eventually(is_tracing, 30)
        writer.write(b"frame")
        parent.receive(60)


@pytest.mark.slow
def test_attaching_to_a_collector_reaches_its_writers(spawn, tmp_path):
    trace = tmp_path / "trace.json"
    with fl.Reader("sink", collect=True) as reader:
        early = spawn(send_once_sampled, "early")
        eventually(lambda: reader.stats().writers)
        with profiler("--lane", "sink", "-o", trace) as process:
            assert reader.read(30).writer == "early"
            late = spawn(send_once_sampled, "late")
            assert reader.read(30).writer == "late"
            process.send_signal(signal.SIGINT)
            done = outcome(process)
        assert (done.returncode, reader.stats().writers) == (0, 2), done.stderr
    assert {each.pid for each in load(trace)} == {os.getpid(), early.pid, late.pid}
    assert {frame.writer for frame in rows(load(trace), "published")} == {"early", "late"}


def test_a_saved_profile_with_shares_and_collectors_still_opens():
    """This file must never change: it stands for the profiles that users have kept."""
    path = Path(__file__).with_name("report_shares_and_collectors.json")
    assert json.loads(path.read_bytes())["framelane"]["version"] == 1
    chunks = load(path)
    assert table("Shares", *chunks) == ["cam detect 2 7 1 3 4 25%"]
    assert table("Collectors", *chunks) == ["sink learner 1 1 1 1"]
    assert table("Writers", *chunks)[1].startswith("sink from actor 1 ")
    assert [(t.share, t.attempt) for t in rows(chunks, "taken")] == [("detect", 2), ("", 1)]
