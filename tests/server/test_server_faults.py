"""Kills, hangs, Ctrl-C and forks, on either side of a call."""

import asyncio
import concurrent.futures
import contextlib
import os
import random
import signal
import threading
import time

import pytest
from servers import HOLD, PATIENCE_S, Served, assert_doubles, double, firsts_of, number
from support.peers import in_thread, is_blocked
from support.processes import eventually, wait_to_be_killed

import framelane as fl


def submit_and_wait(parent):
    with fl.Client("model") as client, fl.Memory.create(32) as memory:
        client.submit(number(HOLD))
        client.submit(memory.array(4, "int64"), copy=False)
        parent.send()
        wait_to_be_killed()


def test_a_client_killed_in_the_middle_of_a_batch_harms_nobody(spawn, device):
    server = Served(spawn, device=device, max_batch=4, max_wait_us=600e6)
    with fl.Client("model") as client:
        victim = spawn(submit_and_wait)
        victim.receive()
        futures = [client.submit(number(1)), client.submit(number(2))]
        eventually(server.seen, PATIENCE_S)
        victim.kill()
        eventually(lambda: server.stats().clients == 1)
        server.open_gate()
        assert firsts_of(futures) == [2, 4]
        assert firsts_of([client.submit(number(v)) for v in range(4)]) == [0, 2, 4, 6]
    assert server.stats().batch_sizes == {4: 2}


def call_for_ever(parent):
    parent.send()
    while True:
        with fl.Client("model") as client, fl.Memory.create(32) as memory:
            for data in [number(1), memory.array(4, "int64")] * 10:
                client.submit(data, copy=False)
            assert_doubles(client)


def test_clients_killed_at_any_moment_harm_nobody(spawn):
    server = Served(spawn, max_batch=8, workers=2)
    with fl.Client("model") as client:
        for calls in range(0, 150, 10):
            victim = spawn(call_for_ever)
            victim.receive()
            for value in range(calls):
                assert_doubles(client, value)
            victim.kill()
        eventually(lambda: server.stats().clients == 1)
        assert_doubles(client)


@pytest.mark.parametrize("reconnect", [False, True])
def test_a_killed_server_fails_every_call_in_flight(spawn, reconnect):
    server = Served(spawn)
    with fl.Client("model", reconnect=reconnect) as client:
        calls = [
            server.hold(client),
            in_thread(client.call, number(1)),
            in_thread(client.call_frame, number(2)),
            in_thread(lambda: asyncio.run(client.acall(number(3)))),
        ]
        eventually(lambda: server.stats().queued == 3)
        server.child.kill()
        assert [type(call.exception(PATIENCE_S)) for call in calls] == [fl.PeerDied] * 4
        with pytest.raises(fl.Timeout if reconnect else fl.PeerDied):
            client.call(number(4), timeout=0.02)


def test_reconnect_resumes_with_each_new_server_and_shares_memory_again(spawn):
    with fl.Client("model", wait=False, reconnect=True) as client, fl.Memory.create(32) as memory:
        shared = memory.array(4, "int64")
        for value, ending in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]):
            shared[...] = value
            waiting = in_thread(client.call, shared)
            server = Served(spawn)
            assert firsts_of([waiting]) == [2 * value]
            assert server.seen() == [[value]]
            os.kill(server.pid, ending)
            eventually(lambda: not client.connected)
            server.child.kill()  # Until it is gone, it may hold the name.


def test_calls_to_a_hung_function_time_out_and_late_replies_answer_nothing(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        server.hold(client)
        assert isinstance(client.submit(number(1), timeout=0.02).exception(PATIENCE_S), fl.Timeout)
        for call in (client.call, client.call_frame):
            with pytest.raises(fl.Timeout):
                call(number(2), timeout=0.02)
        with pytest.raises(fl.Timeout):
            asyncio.run(client.acall(number(3), timeout=0.02))
        newer = in_thread(client.call, number(4))
        assert is_blocked(newer)
        server.open_gate()
        assert firsts_of([newer]) == [8]
        assert_doubles(client)


def test_a_paused_server_loses_no_call(spawn):
    server = Served(spawn)
    with fl.Client("model") as client:
        server.child.pause()
        futures = [client.submit(number(value, 50_000)) for value in range(20)]
        assert is_blocked(futures[0])
        server.child.resume()
        assert firsts_of(futures) == list(range(0, 40, 2))


def call_until_interrupted(parent):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with fl.Client("model") as client:
        with pytest.raises(KeyboardInterrupt):
            client.call(number(HOLD))
        parent.send()
        assert_doubles(client)


def test_ctrl_c_ends_a_call_and_the_client_goes_on(spawn):
    server = Served(spawn)
    child = spawn(call_until_interrupted)
    eventually(server.seen, PATIENCE_S)
    os.kill(child.pid, signal.SIGINT)
    child.receive()
    server.open_gate()
    child.result()


def be_interrupted_again_and_again(parent):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays = random.Random(0)
    with fl.Client("model") as client:
        assert firsts_of([client.submit(number(1))]) == [2]
        for _ in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(20e-6, 300e-6))
                for value in range(20_000):  # Bounded, since a finalizer may swallow it.
                    assert_doubles(client, value)
            except KeyboardInterrupt:
                assert_doubles(client)
        eventually(lambda: not client._state.connection.calls.in_flight)


def test_ctrl_c_at_any_step_of_a_call_leaves_the_client_whole(spawn):
    Served(spawn)
    spawn(be_interrupted_again_and_again).result()


def time_out_within_a_signal_handler(parent, has_server):
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.3))
    begun, done = threading.Event(), threading.Event()
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(fl.Client("model", wait=False))
        if has_server:  # Another thread then reads the replies.
            stack.enter_context(fl.Server("model", lambda _: begun.set() or done.wait()))
            stack.callback(done.set)
            in_thread(client.call, 0)
            assert begun.wait(PATIENCE_S)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(fl.Timeout):
            client.call(1, timeout=0.2)


@pytest.mark.parametrize("has_server", [False, True])
def test_a_timeout_holds_if_it_runs_out_within_a_signal_handler(spawn, has_server):
    spawn(time_out_within_a_signal_handler, has_server).result()


def be_interrupted_with_no_server(parent, method):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays = random.Random(0)
    with fl.Client("model", wait=False) as client:
        for _ in range(1000):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(20e-6, 300e-6))
                for _ in range(1000):
                    try:  # noqa: SIM105  # Ctrl-C could strike within suppress().
                        getattr(client, method)(1, timeout=1e-4)
                    except fl.Timeout:
                        pass
            except KeyboardInterrupt:
                pass
        futures = [client.submit(number(1)), in_thread(client.call, number(2))]
        with fl.Server("model", double):
            assert firsts_of(futures) == [2, 4]


@pytest.mark.parametrize("method", ["call", "submit"])
def test_ctrl_c_at_any_step_of_a_call_that_must_wait_leaves_no_lock_held(spawn, method):
    spawn(be_interrupted_with_no_server, method).result()


def fork_and_misuse(parent):
    with fl.Server("model", double) as server, fl.Client("model") as client:
        concurrent.futures.wait([client.submit(number(1))])
        if (pid := os.fork()) == 0:
            status = 1
            try:
                uses = [client.call, client.submit, lambda _: server.stats()]
                for use in [*uses, lambda _: server.serve_forever()]:
                    with pytest.raises(fl.Closed, match="fork"):
                        use(number(1))
                client.close()
                server.close()
                with fl.Client("model") as own:
                    assert_doubles(own)
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(pid, 0)[1] == 0
        assert_doubles(client)


def test_a_fork_inherits_no_server_or_client_and_disturbs_neither(spawn):
    spawn(fork_and_misuse).result()


def serve_and_fork(parent):
    with fl.Server("model", double):
        parent.receive()
        if os.fork() == 0:
            parent.receive()
            os._exit(0)
        parent.send()
        wait_to_be_killed()


def test_a_fork_does_not_hide_the_death_of_a_server(spawn):
    child = spawn(serve_and_fork)
    with fl.Client("model") as client:
        child.send()
        child.receive()
        assert_doubles(client)
        os.kill(child.pid, signal.SIGKILL)
        with pytest.raises(fl.PeerDied):
            client.call(number(HOLD), timeout=PATIENCE_S)
        child.send()
