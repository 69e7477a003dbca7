"""`framelane profile --lane`."""

import contextlib
import os
import re
import signal
import socket
import threading
import time

import pytest
from profiled import burn, outcome, pids_in, profiler, rows, run_profiler, samplers
from support.processes import eventually

import framelane as fl
from framelane.lane.address import parse_address
from framelane.profile import sampler
from framelane.profile.attach import Attachment, Request
from framelane.profile.collector import Collector
from framelane.profile.report import load
from framelane.profile.sender import Sender

pytestmark = pytest.mark.slow

CAMERAS, GUEST = 61003, 61002


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.json"


def write(parent, group=None):
    with fl.Writer("cam", group=group) as writer:
        parent.send()
        while True:
            writer.write(b"frame")
            time.sleep(0.002)


def read(parent, name, mode="fifo", work_s=0.0, interval_us=None):
    threading.Thread(target=tell_when_sampled, args=(parent,), daemon=True).start()
    with (
        fl.Reader("cam", name=name, mode=mode) as reader,
        fl.profile.Profile(interval_us) if interval_us else contextlib.nullcontext(),
    ):
        parent.send()
        for _ in reader:
            burn(work_s)


def tell_when_sampled(parent):
    while True:
        wanted = parent.receive(600)
        parent.send(eventually(lambda: bool(samplers()) == wanted, 30))  # noqa: B023


def wait_until_sampled(reader, wanted=True):
    reader.send(wanted)
    reader.receive()


def started(*children):
    for child in children:
        child.receive()
    return children


def test_attaching_finds_the_slow_reader_and_leaves_all_as_they_were(spawn, trace):
    writer, slow = started(spawn(write), spawn(read, "detector", work_s=0.02))
    with profiler("--lane", "cam", "-o", trace) as process:
        wait_until_sampled(slow)
        [late] = started(spawn(read, "late", "latest"))
        wait_until_sampled(late)
        time.sleep(0.7)
        process.send_signal(signal.SIGINT)
        done = outcome(process)
    assert done.returncode == 0, done.stderr
    assert re.match(
        r"reader detector holds .* \d+ ms and stalls cam \d+% of the time; "
        r"(around then, )?\d+% of its time is in burn \(profiled.py:\d+\), running\n",
        done.stdout,
    ), done.stdout
    assert {chunk.pid for chunk in load(trace)} == {writer.pid, slow.pid, late.pid}
    assert {frame.reader for frame in rows(load(trace), "taken")} == {"detector", "late"}
    wait_until_sampled(slow, False)

    with profiler("--lane", "cam") as process:
        wait_until_sampled(slow)
        process.kill()
        wait_until_sampled(slow, False)


def test_readers_that_cannot_take_part_are_named_and_hang_nothing(spawn, trace):
    writer, paused, busy = started(
        spawn(write),
        spawn(read, "paused", "latest"),
        spawn(read, "profiled already", "latest", interval_us=5000),
    )
    paused.pause()
    done = run_profiler("--lane", "cam", "--seconds", 1, "--interval-us", 2000, "-o", trace)
    assert done.returncode == 0, done.stderr
    assert f'Not profiled: reader "paused" (pid {paused.pid})' in done.stderr
    assert "every 5000 microseconds, so it cannot be every 2000" in done.stdout
    assert {chunk.pid for chunk in load(trace) if chunk.ticks} == {writer.pid}
    assert {chunk.pid for chunk in load(trace)} == {writer.pid, busy.pid}
    paused.resume()
    wait_until_sampled(paused, False)


def test_a_paused_writer_is_named_and_hangs_nothing(spawn, trace):
    [writer] = started(spawn(write))
    writer.pause()
    done = run_profiler("--lane", "cam", "--seconds", 0.1, "-o", trace)
    assert done.returncode == 1
    assert f'Not profiled: the owner of "cam" (pid {writer.pid})' in done.stderr
    assert not trace.exists()


def serve(parent):
    with fl.Server("model", lambda array: burn(0.01) or array), fl.Client("model") as client:
        parent.send()
        while True:
            client.call(b"image")


def test_a_server_can_be_attached_to(spawn, trace):
    [server] = started(spawn(serve))
    done = run_profiler("--lane", "model", "--seconds", 1, "-o", trace)
    assert done.returncode == 0, done.stderr
    assert {batch.server for batch in rows(load(trace), "batches")} == {"model"}
    assert pids_in(load(trace), "burn") == {server.pid}


def wedge(parent):
    parent.send()
    threading.Event().wait()


def serve_a_call_that_hangs(parent):
    with fl.Server("model", lambda _: wedge(parent)), fl.Client("model") as client:
        client.call(b"image")


def test_a_server_that_hangs_is_named_with_the_place(spawn):
    [server] = started(spawn(serve_a_call_that_hangs))
    done = run_profiler("--lane", "model", "--seconds", 2)
    assert re.match(
        rf"a server in .* \({server.pid}\) has not finished a call after \d\.\d s; "
        r"\d+% of its time is in wedge \(test_attaching.py:\d+\), blocked in Condition.wait ",
        done.stdout,
    ), done.stdout


def attach_as_a_guest(parent):
    address, read_lane = parse_address("cam"), fl.Reader  # The guest may be unable to import.
    os.setgroups([CAMERAS])
    os.setuid(GUEST)
    with read_lane("cam") as reader, Collector() as collector:
        reader.read(10)
        attachment = Attachment(address, Request(None), collector)
        with pytest.raises(fl.AccessDenied) as denial, attachment:
            eventually(lambda: attachment.gather(0.01))
    return str(denial.value), collector.pids


@pytest.mark.root
def test_a_user_who_may_read_a_lane_may_not_profile_it(spawn, lane_folder):
    os.chmod(lane_folder, 0o755)
    started(spawn(write, CAMERAS))
    denial, heard_from = spawn(attach_as_a_guest).result()
    assert f"only user 0 may profile this process, and not user {GUEST}" in denial
    assert heard_from == set()


def outrun_a_paused_profiler(parent):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    sender = Sender(lambda: contextlib.nullcontext(theirs))
    with fl.Writer("cam") as writer, Collector() as collector:
        collector.listen_to(ours)
        sampler.start(sender, None, gpu=False)
        for _ in range(50):
            sampler.flush()
            writer.write(b"frame")
        sampler.flush()
        collector.gather()
        sampler.stop(sender)
        sampler.flush()
        collector.gather()
        return collector.store.chunks()


def test_a_profiler_that_does_not_listen_blocks_nobody_and_learns_what_it_missed(spawn):
    chunks = spawn(outrun_a_paused_profiler).result()
    lost = sum(chunk.lost.get("lanes", 0) for chunk in chunks)
    assert lost > 0
    assert len(rows(chunks, "published")) + lost == 50
