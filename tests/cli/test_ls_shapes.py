"""Shares, collectors and recent readers in `ls` and `top`."""

import contextlib
import os

from monitored import FRAME, ls_json, started, write_for_ever
from support.commands import run
from support.processes import eventually, wait_to_be_killed

import framelane as fl
from framelane.monitor.stalls import explain_stalls
from framelane.monitor.watcher import watching


def ls_lines():
    return [" ".join(line.split()) for line in run("ls", "--interval", "0").stdout.splitlines()]


def take_one(parent):
    with fl.Reader("cam", share="detect") as reader:
        parent.send()
        with reader.read(20):
            parent.send()
            wait_to_be_killed()


def send(parent, name, count):
    with fl.Writer("sink", connect=True, name=name) as writer:
        for _ in range(count):
            writer.write(FRAME)
        parent.send()
        parent.receive(60)


def send_one_and_later_another(parent, name):
    with fl.Writer("sink", connect=True, name=name) as writer:
        for _ in range(2):
            writer.write(FRAME)
            parent.send()
            parent.receive(60)


def relay(parent):
    with (
        fl.Writer("sink", connect=True, name="relay") as writer,
        fl.Reader("cam", share="detect") as reader,
    ):
        parent.send()
        for frame in reader:
            writer.write(frame)


def test_a_share_shows_its_members_and_what_became_of_its_frames(spawn):
    with fl.Writer("cam") as writer, watching([]) as watcher:
        doomed = started(spawn, take_one)
        writer.write(FRAME)
        doomed.receive()
        doomed.kill()
        eventually(lambda: writer.stats().shares[0].retried)
        assert "detect cam 0 - 1 0 1 0 0 -" in ls_lines()
        with fl.Reader("cam", share="detect", name="[b]\u202e") as member:
            watcher.look()
            member.read(20).done()
            writer.write(FRAME)
            assert watcher.look().lanes[0].shares[0].done_per_s > 0
            (lane,), lines = ls_json()["lanes"], ls_lines()
    assert [(reader["share"], reader["owed"]) for reader in lane["readers"]] == [("detect", 1)]
    counts = {"members": 1, "waiting": 0, "owed": 1, "done": 1, "retried": 1, "given_up": 0}
    assert lane["shares"][0].items() >= counts.items()
    assert lines[2].startswith("[b]")
    assert f"{os.getpid()} fifo detect 1 " in lines[2]
    assert "\u202e" not in lines[2]


def test_a_share_is_full_only_when_all_its_members_are():
    with fl.Writer("cam") as writer, contextlib.ExitStack() as members:
        for depth in (1, 2):
            members.enter_context(fl.Reader("cam", share="detect", depth=depth))
        for _ in range(2):
            writer.write(FRAME)
        assert not any("full" in line for line in ls_lines())
        writer.write(FRAME)
        assert ls_lines()[-1].startswith('Share "detect" (2 members) is full, so "cam" cannot')


def test_a_recent_reader_shows_its_drops_and_stalls_nobody():
    with fl.Writer("imu") as writer, fl.Reader("imu", mode="recent", depth=3, name="log") as reader:
        for _ in range(10):
            writer.write(FRAME)
        reader.read(20)
        writer.write(FRAME)
        assert ls_lines()[-1].startswith(f"log {os.getpid()} recent - 3/3 7 ")


def test_a_collector_shows_its_writers_and_is_behind_only_when_one_is_full(spawn):
    with fl.Reader("sink", collect=True, name="learner", depth=3) as reader:
        started(spawn, send, "doomed", 1).kill()
        reader.read(20)

        def has_noticed():
            with contextlib.suppress(fl.Timeout):
                reader.read(0)
            return reader.stats().writers_failed

        eventually(has_noticed)
        a, b = (started(spawn, send_one_and_later_another, name) for name in "ab")
        assert {reader.read(20).writer for _ in "ab"} == {"a", "b"}
        for writer in a, b:
            writer.send()
            writer.receive()
        c = started(spawn, send, "c", 2)
        assert ls_lines()[-4:] == [
            f"sink {os.getpid()} 3 - 4 1 1",
            f"a {a.pid} - 1/3",
            f"b {b.pid} - 1/3",
            f"c {c.pid} - 2/3",
        ]
        (lane,) = ls_json(interval=0.05)["lanes"]
        assert (lane["is_collector"], lane["waited_s"], lane["bytes_per_s"]) == (True, None, None)
        assert [(s["frames"], s["frames_per_s"]) for s in lane["senders"]] == [(2, 0)] * 3
        started(spawn, send, "d", 3)
        assert ls_lines()[-1] == (
            f'Collector "learner" (pid {os.getpid()}) is behind, so "d" cannot write "sink" until '
            "it reads."
        )


def test_a_stall_is_traced_through_a_share_to_a_collector(spawn):
    with fl.Reader("sink", collect=True, name="logger"), watching([]) as watcher:
        started(spawn, write_for_ever, "cam")
        for _ in range(2):
            started(spawn, relay)

        def sentences():
            found = list(explain_stalls(watcher.look().lanes))
            return found if len(found) == 2 and "stalls" in found[0] and "2 w" in found[1] else None

        effect, cause = eventually(sentences)
    assert effect.startswith('Share "detect" (2 members) stalls "cam" ')
    assert effect.endswith('A member\'s process waits to write "sink".')
    assert cause.endswith('is behind, so 2 writers cannot write "sink" until it reads.')
