import contextlib
import os
import socket
import struct
import time
from pathlib import Path

import pytest
from monitored import FRAME, hold_addresses, ls_json, read_for_ever, started, write_for_ever
from support.commands import run
from support.peers import in_thread
from support.processes import eventually

import framelane as fl
from framelane.lane.discovery import PATIENCE_S
from framelane.monitor.stalls import explain_stalls
from framelane.monitor.watcher import watching


def test_the_json_agrees_with_the_ends_own_statistics():
    with (
        fl.Writer("cam") as writer,
        fl.Reader("cam", name="all", depth=7) as fifo,
        fl.Reader("cam", name="newest", mode="latest") as latest,
        fl.Server("detect", abs) as server,
        fl.Client("detect") as client,
    ):
        for _ in range(4):
            writer.write(FRAME)
        held = [fifo.read(5), fifo.read(5), latest.read(5)]
        client.call(FRAME, timeout=10)
        found = ls_json(interval=0.05)
        (lane,), (served,) = found["lanes"], found["servers"]
        assert (lane["name"], lane["pid"], lane["frames"]) == ("cam", os.getpid(), 4)
        assert (lane["bytes_published"], lane["frames_per_s"]) == (4 * FRAME.nbytes, 0)
        fields = "name", "mode", "unread", "dropped", "held"
        assert [[reader[field] for field in fields] for reader in lane["readers"]] == [
            ["all", "fifo", 2, 0, 2],
            ["newest", "latest", 0, 3, 1],
        ]
        assert lane["readers"][1]["latency_s"] == latest.stats().latency_s > 0
        assert (served["name"], served["clients"], served["calls"]) == ("detect", 1, 1)
        assert (len(writer.stats().readers), server.stats().clients, len(held)) == (2, 1, 3)


def test_servers_lists_those_that_answer_by_their_name_in_the_folder(spawn, lane_folder):
    started(spawn, hold_addresses, [], ["paused"]).pause()
    with fl.Writer("cam"), fl.Server("é" * 64, abs), fl.Server(Path(lane_folder, "by.sock"), abs):
        assert [(s.name, s.pid) for s in fl.servers()] == [
            (n, os.getpid()) for n in ("by", "é" * 64)
        ]
        assert [(lane.name, bool(lane.stats)) for lane in fl.lanes()] == [
            ("cam", True),
            ("paused", False),
        ]


def test_rates_are_the_change_between_two_looks_and_forget_a_former_writer():
    with watching([]) as watcher, fl.Server("detect", abs), fl.Client("detect") as client:
        with fl.Writer("cam") as writer, fl.Reader("cam", mode="latest") as reader:
            writer.write(FRAME)
            reader.read(5)
            start = time.monotonic()
            assert watcher.look().lanes[0].frames_per_s is None
            inner_start = time.monotonic()
            for _ in range(10):
                writer.write(FRAME)
                client.call(FRAME, timeout=10)
            reader.read(5)
            least = time.monotonic() - inner_start
            overview = watcher.look()
            most = time.monotonic() - start
        (lane,), (server,) = overview.lanes, overview.servers
        for rate, throughput in (
            (lane.frames_per_s, lane.bytes_per_s),
            (server.calls_per_s, server.bytes_per_s),
        ):
            assert 10 / most <= rate <= 10 / least
            assert throughput == pytest.approx(rate * FRAME.nbytes)
        assert lane.readers[0].drops_per_s == pytest.approx(9 * lane.readers[0].frames_per_s)
        assert server.mean_batch == 1
        with fl.Writer("cam") as writer:
            for _ in range(20):
                writer.write(FRAME)
            assert watcher.look().lanes[0].frames_per_s is None


def test_a_stall_is_traced_to_the_reader_at_the_end_of_a_chain(spawn):
    started(spawn, write_for_ever, "cam")
    started(spawn, read_for_ever, "cam", "innocent")
    detector = started(spawn, read_for_ever, "cam", "detector", "boxes")
    with fl.Reader("boxes", name="logger"):
        eventually(lambda: all(lane.stats and lane.stats.waited_s > 0.2 for lane in fl.lanes()))
        lines = run("ls", "--interval", "0.5").stdout.splitlines()
    cause, effect = sorted((line for line in lines if "stalls" in line), reverse=True)
    assert cause.startswith(f'Reader "logger" (pid {os.getpid()}) stalls "boxes" ')
    assert effect.startswith(f'Reader "detector" (pid {detector.pid}) stalls "cam" ')
    assert effect.endswith('Its process waits to write "boxes".')
    shares = {line.split()[0]: int(line.split()[-1][:-1]) for line in lines if line.endswith("%")}
    assert shares.pop("innocent") == 0
    assert shares.keys() == {"cam", "detector", "boxes", "logger"}
    assert all(50 < share <= 100 for share in shares.values())


def test_a_latest_reader_that_fills_a_capped_pool_is_named():
    with (
        fl.Writer("cam", max_bytes=2 * FRAME.nbytes) as writer,
        fl.Reader("cam", mode="latest", name="hoarder") as reader,
        watching(["cam"]) as watcher,
    ):
        held = [(writer.write(FRAME), reader.read(5))[1] for _ in range(2)]
        writing = in_thread(writer.write, FRAME)
        (sentence,) = eventually(lambda: list(explain_stalls(watcher.look().lanes)))
        assert sentence.startswith('Reader "hoarder"')
        held.clear()
        assert writing.result(10) == 3


def test_stopped_processes_are_listed_once_and_waited_for_once(spawn):
    names = [f"cam {number:02}" for number in range(60)]
    stopped = started(spawn, hold_addresses, names, ["detect"])
    stopped.pause()
    with fl.Writer("awake"), watching([]) as watcher:
        start = time.monotonic()
        for _ in range(40):
            overview = watcher.look()
        assert time.monotonic() - start < 20 * PATIENCE_S
        assert [(each.name, each.pid, each.state) for each in overview.unreachable] == [
            (name, stopped.pid, "not answering") for name in [*names, "detect"]
        ]
        assert ([lane.name for lane in overview.lanes], overview.servers) == (["awake"], [])
        stopped.resume()
        eventually(lambda: not watcher.look().unreachable)
        stopped.pause()
        assert len(watcher.look().unreachable) == 61
        stopped.kill()
        assert not watcher.look().unreachable


def fill_backlog(path):
    """How many connections it took."""
    count = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as one:
                one.connect(str(path))
            count += 1
    return count


def test_watching_leaves_a_backlog_free_and_a_full_one_is_still_listed(spawn, lane_folder):
    started(spawn, hold_addresses, ["watched", "alone"]).pause()
    with watching(["watched"]) as watcher:
        for _ in range(100):
            watcher.look()
    watched, alone = (fill_backlog(Path(lane_folder, f"{n}.sock")) for n in ("watched", "alone"))
    assert watched == alone - 1
    assert [each["state"] for each in ls_json()["unreachable"]] == ["not answering"] * 2
    assert [(lane.name, lane.stats) for lane in fl.lanes()] == [("alone", None), ("watched", None)]


def test_more_lanes_than_the_soft_limit_on_descriptors(spawn):
    started(spawn, hold_addresses, [f"cam {number}" for number in range(40)])
    result = run("ls", "--interval=0", wrapper=["prlimit", "--nofile=20:"])
    assert result.stdout.count("\ncam ") == 40, result.stderr


def test_addresses_select_and_a_missing_one_fails(tmp_path):
    path = str(tmp_path / "elsewhere.sock")
    with fl.Writer("cam"), fl.Writer("door"), fl.Writer(path):
        result = run("ls", "--interval=0", path, "cam", "cam", "cma")
    assert [line.split()[0] for line in result.stdout.splitlines()[1:3]] == [path, "cam"]
    assert "door" not in result.stdout
    (line,) = result.stderr.splitlines()
    assert (result.returncode, '"cma": there is no lane or server' in line) == (1, True)


def test_leftovers_of_a_kill_are_not_listed(spawn, lane_folder):
    started(spawn, hold_addresses, ["cam"]).kill()
    Path(lane_folder, "notes.sock").write_text("no socket")
    result = run("ls")
    assert (result.returncode, result.stdout) == (
        0,
        f"There is no lane or server in {lane_folder}.\n",
    )


def test_a_lane_of_another_version_is_listed_with_the_reason(lane_folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, watching([]) as watcher:
        listener.bind(f"{lane_folder}/future.sock")
        listener.listen()

        def answer():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as connection:
                        connection.recv(100)
                        connection.send(struct.pack("<8sI", b"FRAMLANE", 999))

        in_thread(answer)
        eventually(lambda: "version 999" in watcher.look().unreachable[0].reason)
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_names_stay_text(encoding, spawn, lane_folder, monkeypatch):
    started(spawn, hold_addresses, ["plain"])
    os.rename(f"{lane_folder}/plain.sock", os.fsencode(lane_folder) + b"/\x1b[2J\xff.sock")
    monkeypatch.setenv("PYTHONIOENCODING", encoding)
    with fl.Writer("[bold]caméra"), fl.Reader("[bold]caméra", name="[/x] \u202e"):
        output = run("ls", "--interval=0").stdout
    assert "\x1b" not in output
    for name in (r"\x1b[2J\udcff", "[bold]caméra", r"[/x] \u202e"):
        assert name.encode(encoding, "backslashreplace").decode() in output
