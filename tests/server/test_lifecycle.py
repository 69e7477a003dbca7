"""Workers, starting, stopping, and who may connect."""

import os
import resource
import signal
import threading
from pathlib import Path

import pytest
from servers import HOLD, PATIENCE_S, Served, assert_doubles, double, echo, firsts_of, number
from support.peers import in_thread, is_blocked
from support.processes import eventually, wait_to_be_killed
from support.programs import Program

import framelane as fl


def test_workers_run_calls_side_by_side(spawn):
    server = Served(spawn, workers=3)
    with fl.Client("model") as client:
        held = [server.hold(client), server.hold(client)]
        assert_doubles(client)
        server.open_gate()
        assert firsts_of(held) == [2 * HOLD] * 2


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"workers": 0}, len(os.sched_getaffinity(0))),
        ({"device": ["cpu", "cpu"]}, 2),
        ({"device": ["cpu", "cpu"], "workers": 3}, 3),
    ],
)
def test_there_is_a_worker_for_each_cpu_or_device(options, count):
    with fl.Server("model", double, **options) as server, fl.Client("model") as client:
        assert_doubles(client)
        assert server.stats().workers == count


def start_with_room_for_two_workers(parent):
    fl.Server("model", echo).close()
    threads = threading.active_count()
    threading.stack_size(1 << 30)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (5 << 29), resource.RLIM_INFINITY))
    with pytest.raises(fl.LimitExceeded, match=r"worker [23] of 4 could not start"):
        fl.Server("model", echo, workers=4)
    assert threading.active_count() == threads
    with pytest.raises(fl.Timeout):
        fl.Client("model", connect_timeout=0)


def test_a_worker_that_cannot_start_stops_the_others(spawn):
    spawn(start_with_room_for_two_workers).result()


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch": 0},
        {"max_wait_us": 5},
        {"workers": -1},
        {"device": []},
        {"arrays": "cupy"},
        {"stream": 0},
    ],
)
def test_wrong_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fl.Server("model", echo, **options)


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "close"])
def test_stopping_finishes_running_calls_and_refuses_queued_ones(spawn, how):
    server = Served(spawn)
    with fl.Client("model") as client, fl.Client("model") as other:
        running = server.hold(client)
        queued = [client.submit(number(1)), other.submit(number(2))]
        queued.append(in_thread(other.call, number(3)))
        eventually(lambda: server.stats().queued == 3)
        if how == "close":
            server.start_closing()
        else:
            os.kill(server.pid, getattr(signal, how))
        assert [type(call.exception(PATIENCE_S)) for call in queued] == [fl.ServerStopped] * 3
        assert is_blocked(running)
        server.open_gate()
        assert firsts_of([running]) == [2 * HOLD]
        with pytest.raises(fl.ServerStopped):
            client.call(number(1), timeout=PATIENCE_S)
    server.child.result()


def test_only_a_later_signal_ends_a_server_whose_call_hangs(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        running, queued = server.hold(client), client.submit(number(1))
        os.kill(server.pid, signal.SIGTERM)
        assert isinstance(queued.exception(PATIENCE_S), fl.ServerStopped)
        os.kill(server.pid, signal.SIGTERM)  # As `timeout` repeats it.
        with pytest.raises(TimeoutError):
            running.exception(1.2)
        os.kill(server.pid, signal.SIGTERM)
        assert isinstance(running.exception(PATIENCE_S), fl.PeerDied)


def test_sighup_is_ignored(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        os.kill(server.pid, signal.SIGHUP)
        assert is_blocked(server.hold(client))
        server.open_gate()
        assert_doubles(client)


def call_until_stopped(client):
    with pytest.raises(fl.ServerStopped):
        any(assert_doubles(client, value) for value in range(10**9))


def test_closing_under_load_leaves_no_caller_waiting():
    for _ in range(10):
        with fl.Server("model", double, max_batch=4, workers=2) as server:
            clients = [fl.Client("model") for _ in range(2)]
            loops = [in_thread(call_until_stopped, client) for client in clients * 2]
            eventually(lambda: server.stats().calls > 20)
        assert [loop.exception(PATIENCE_S) for loop in loops] == [None] * 4


def test_the_function_may_close_its_own_server():
    def close_and_echo(x):
        server.close()
        return x

    with fl.Server("model", close_and_echo) as server, fl.Client("model") as client:
        assert client.call(number(1), timeout=PATIENCE_S)[0] == 1
        in_thread(server.serve_forever).result(PATIENCE_S)


def leave_both_open(parent):
    server, client = fl.Server("model", double), fl.Client("model")
    assert firsts_of([client.submit(number(1))]) == [2]
    parent.send()
    parent.receive()
    return server, client


def test_a_program_that_never_closes_its_server_exits_cleanly():
    with Program(leave_both_open) as program:
        program.receive()
        with fl.Client("model") as client:
            program.send()
            assert program.outcome() == (0, "")
            with pytest.raises(fl.ServerStopped):
                client.call(number(1), timeout=PATIENCE_S)


def test_a_client_may_start_before_its_server(spawn):
    with pytest.raises(fl.Timeout, match="there is no server"):
        fl.Client("model", connect_timeout=0.02)
    with fl.Client("model", wait=False) as client:
        with pytest.raises(fl.Timeout):
            client.call(number(1), timeout=0.02)
        early = in_thread(client.call, number(4))
        Served(spawn)
        assert firsts_of([early]) == [8]


def test_closing_a_client_ends_its_calls(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        calls = [server.hold(client), in_thread(client.call, number(1))]
        eventually(lambda: server.stats().queued == 1)
    assert [type(call.exception(PATIENCE_S)) for call in calls] == [fl.Closed] * 2
    with pytest.raises(fl.Closed):
        client.call(number(1))


def test_servers_and_lanes_tell_a_visitor_of_the_wrong_kind():
    with fl.Server("model", double), fl.Writer("cam"):
        with pytest.raises(fl.ProtocolError, match="with a Client"):
            fl.Reader("model")
        with pytest.raises(fl.ProtocolError, match="with a Reader"):
            fl.Client("cam")
        with pytest.raises(fl.NameInUse):
            fl.Server("model", echo)
        assert [lane.name for lane in fl.lanes()] == ["cam"]


OWNER, GUEST, CAMERAS = 61001, 61002, 61003


def become(user, groups):
    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)


def serve_as_owner(parent, group):
    become(OWNER, [CAMERAS])
    with fl.Server("model", double, group=group):
        parent.send()
        wait_to_be_killed()


def is_admitted_as_guest(parent, groups):
    become(GUEST, groups)
    try:
        with fl.Client("model") as client:
            assert_doubles(client)
    except fl.AccessDenied:
        return False
    return True


@pytest.mark.root
@pytest.mark.parametrize("group", [None, CAMERAS])
def test_only_a_group_lets_other_users_call(spawn, lane_folder, monkeypatch, group):
    Path(lane_folder).chmod(0o1777)
    monkeypatch.setenv("FRAMELANE_DIR", f"{lane_folder}/lanes")
    spawn(serve_as_owner, group).receive()
    assert spawn(is_admitted_as_guest, [CAMERAS]).result() == (group is not None)
    assert not spawn(is_admitted_as_guest, []).result()
