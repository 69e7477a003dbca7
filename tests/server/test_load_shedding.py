"""Calls that nobody waits for do not run, and too many are refused."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time

import numpy as np
import pytest
from servers import PATIENCE_S, interrupted_once_blocked
from support.processes import eventually

import framelane as fl
from framelane.serving.control_thread import ControlThread
from framelane.serving.server.connection import ClientConnection
from framelane.serving.server.scheduler import Scheduler
from framelane.serving.server.worker import Worker


class Gate:
    """A function that records its calls, and holds the call "hold" until it is opened."""

    def __init__(self):
        self.seen, self.opened = [], threading.Event()

    def __call__(self, value):
        self.seen.append(value)
        if "hold" in value:
            self.opened.wait(PATIENCE_S)
        return value

    def hold(self, client):
        future = client.submit("hold")
        eventually(lambda: self.seen)
        return future


@contextlib.contextmanager
def held(**options):
    gate = Gate()
    with fl.Server("m", gate, **options) as server, fl.Client("m") as client:
        gate.hold(client)
        try:
            yield gate, server, client
        finally:
            gate.opened.set()


@pytest.mark.parametrize("max_batch", [None, 4])
def test_expired_and_cancelled_calls_never_start(max_batch):
    async def cancel_a_task(client):
        task = asyncio.create_task(client.acall("task"))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    with held(max_batch=max_batch) as (gate, server, client):
        cancelled, expiring = client.submit("cancelled"), client.submit("expiring", timeout=0.01)
        kept = client.submit("kept", timeout=PATIENCE_S)
        assert cancelled.cancel()
        asyncio.run(cancel_a_task(client))
        with pytest.raises(fl.Timeout):
            client.call("late", timeout=0.02)
        assert isinstance(expiring.exception(PATIENCE_S), fl.Timeout)
        time.sleep(0.021)  # The server counts the timeout from the sending, and rounds it up.
        gate.opened.set()
        assert kept.result() == "kept"
        stats = server.stats()
        assert (stats.expired, stats.cancelled, stats.calls, stats.queued) == (2, 2, 2, 0)
        assert gate.seen == (["hold", "kept"] if max_batch is None else [["hold"], ["kept"]])


def test_only_calls_that_are_still_wanted_count_as_queued_behind_a_busy_worker():
    with held() as (_, server, client):
        futures = [client.submit("call") for _ in range(5)]
        assert server.stats().queued == 5
        assert all(future.cancel() for future in futures[2:])
        assert (server.stats().queued, server.stats().cancelled) == (2, 3)
        client.submit("expiring", timeout=0.01).exception(PATIENCE_S)
        eventually(lambda: [stats.queued for stats in fl.servers()] == [2])


def test_a_call_that_was_slow_to_copy_never_starts_after_its_timeout():
    class SlowToCopy:
        def __array__(self, *args, **kwargs):
            time.sleep(0.5)
            return np.zeros(1)

    with held() as (gate, _, client):
        with pytest.raises(fl.Timeout):
            client.call(SlowToCopy(), timeout=0.6)
        gate.opened.set()
        assert client.call("next", timeout=PATIENCE_S) == "next"
        assert len(gate.seen) == 2


def interrupt_a_queued_call(parent):
    with held() as (gate, server, client):
        with interrupted_once_blocked():
            client.call("interrupted")
        gate.opened.set()
        assert client.call("next", timeout=PATIENCE_S) == "next"
        assert (gate.seen, server.stats().cancelled) == (["hold", "next"], 1)


def test_an_interrupted_call_never_starts(spawn):
    spawn(interrupt_a_queued_call).result()


def test_calls_beyond_max_queue_fail_while_the_worker_is_busy():
    with held(max_queue=2) as (gate, server, client):
        futures = [client.submit(f"call {n}") for n in range(5)]
        for future in futures[2:]:
            with pytest.raises(fl.LimitExceeded, match="2 calls waiting"):
                future.result(PATIENCE_S)
        assert (server.stats().refused, server.stats().queued) == (3, 2)
        gate.opened.set()
        assert [future.result(PATIENCE_S) for future in futures[:2]] == ["call 0", "call 1"]


def test_with_no_queue_a_call_needs_an_idle_worker():
    with held(max_queue=0) as (gate, _, client):
        with pytest.raises(fl.LimitExceeded):
            client.call("busy", timeout=PATIENCE_S)
        gate.opened.set()
        eventually(lambda: client.submit("idle").exception(PATIENCE_S) is None)


def test_calls_in_turn_are_never_refused():
    with fl.Server("m", lambda x: x, max_queue=0), fl.Client("m") as client:
        assert [client.call(n, timeout=PATIENCE_S) for n in range(2000)] == list(range(2000))


@pytest.mark.parametrize("divisor", [0, 1])
def test_a_worker_that_has_replied_counts_as_free(monkeypatch, divisor):
    def reply_and_stall(*arguments, reply=ClientConnection.reply):
        reply(*arguments)
        time.sleep(0.02)

    monkeypatch.setattr(ClientConnection, "reply", reply_and_stall)
    with fl.Server("m", lambda n: 1 / n, max_queue=0) as server, fl.Client("m") as client:
        for _ in range(5):
            client.submit(divisor).exception(PATIENCE_S)
        assert (server.stats().calls, server.stats().refused) == (5, 0)


def test_a_worker_that_has_yet_to_ask_for_work_counts_as_free(monkeypatch):
    def start_late(worker, run=Worker.run):
        eventually(lambda: is_sent)
        run(worker)

    is_sent = False
    monkeypatch.setattr(Worker, "run", start_late)
    with fl.Server("m", abs, max_queue=0) as server, fl.Client("m") as client:
        future = client.submit(-1)
        refused, is_sent = server.stats().refused, True
        assert (refused, future.result(PATIENCE_S)) == (0, 1)


def test_the_queues_thread_ends_though_a_worker_comes_after_the_stop():
    scheduler = Scheduler(None, None, 1)
    guard = threading.Thread(target=scheduler.guard_queue, daemon=True)
    guard.start()
    scheduler.stop()
    assert scheduler.next_batch("worker", lambda _: None) == []
    guard.join(PATIENCE_S)
    assert not guard.is_alive()
    scheduler.readers.close()


@pytest.mark.parametrize("max_queue", [None, 8])
def test_a_greedy_client_starves_no_other(max_queue):
    with held(max_queue=max_queue) as (gate, server, greedy), fl.Client("m") as modest:
        flood = [greedy.submit("greedy") for _ in range(100)]
        eventually(lambda: server.stats().queued == (max_queue or 100))
        future = modest.submit("modest")
        eventually(lambda: server.stats().refused == (93 if max_queue else 0))
        gate.opened.set()
        assert future.result(PATIENCE_S) == "modest"
        concurrent.futures.wait(flood, PATIENCE_S)
        assert gate.seen.index("modest") == 1


@pytest.mark.parametrize("max_queue", [None, 4])
def test_a_greedy_client_does_not_take_the_turn_of_a_call_that_can_still_finish(max_queue):
    with held(max_queue=max_queue) as (gate, server, greedy), fl.Client("m") as modest:
        scheduler = server._state._scheduler
        scheduler._run_ns = scheduler._last_took_ns = 60 * 10**9
        scheduler.expect_again = lambda *_: None  # So that it goes on believing that.
        future = modest.submit("modest", timeout=110)
        flood = [greedy.submit("greedy") for _ in range(10)]
        eventually(lambda: (s := server.stats()).queued + s.refused == 11)
        gate.opened.set()
        assert future.result(PATIENCE_S) == "modest"
        concurrent.futures.wait(flood, PATIENCE_S)
        assert gate.seen.index("modest") == 1


def test_a_call_that_could_not_finish_in_time_makes_way():
    seen, all_sent = [], threading.Event()

    def work(name):
        seen.append(name)
        all_sent.wait(PATIENCE_S)
        time.sleep(0.3)

    with fl.Server("m", work), fl.Client("m") as client:
        futures = [client.submit("first"), client.submit("second")]
        futures += [client.submit("hopeless", timeout=0.8), client.submit("patient")]
        all_sent.set()
        concurrent.futures.wait(futures, PATIENCE_S)
    assert seen == ["first", "second", "patient"]


def test_submit_keeps_calls_while_there_is_no_server():
    with fl.Client("m", wait=False, reconnect=True) as client:
        for _ in range(2):
            assert not client.connected
            value = {"n": [0]}
            futures = []
            for value["n"][0] in range(300):
                futures.append(client.submit(value))
            expiring, cancelled = client.submit("x", timeout=0.01), client.submit("x")
            assert isinstance(expiring.exception(PATIENCE_S), fl.Timeout)
            assert cancelled.cancel()
            with fl.Server("m", gate := Gate()):
                eventually(lambda: client.connected)
                futures.append(client.submit({"n": [300]}))
                assert [f.result(PATIENCE_S) for f in futures] == [{"n": [n]} for n in range(301)]
                assert gate.seen == [{"n": [n]} for n in range(301)]
            eventually(lambda: not client.connected)
        left = client.submit("x")
    assert isinstance(left.exception(PATIENCE_S), fl.Closed)


def test_ctrl_c_in_the_first_kept_call_harms_no_later_one(monkeypatch):
    def call_and_interrupt(control, function, call=ControlThread.call):
        call(control, function)
        raise KeyboardInterrupt

    with fl.Client("m", wait=False) as client:
        with monkeypatch.context() as patch:
            patch.setattr(ControlThread, "call", call_and_interrupt)
            with pytest.raises(KeyboardInterrupt):
                client.submit("interrupted")
        futures = [client.submit(str(n)) for n in range(200)]
        with fl.Server("m", gate := Gate()):
            replies = [future.result(PATIENCE_S) for future in futures]
        assert replies == gate.seen == [str(n) for n in range(200)]


def test_a_kept_call_is_safe_from_changes_whatever_copy_says():
    with fl.Client("m", wait=False) as client:
        future = client.submit(value := {"x": np.ones(1)}, copy=False)
        value["x"][0] = 7
        with fl.Server("m", lambda x: x):
            assert future.result(PATIENCE_S)["x"] == 1


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x, "name": "door"}])
def test_a_kept_call_outlasts_its_frame(wrap, device):
    with (
        fl.Writer("cam", device=device) as writer,
        fl.Reader("cam") as reader,
        fl.Client("m", wait=False) as client,
    ):
        writer.write(wrap(np.int8(7)), meta="the frame's")
        with reader.read(PATIENCE_S) as frame:
            futures = [client.submit(frame), client.submit(frame, meta="its own")]
        assert reader.stats().held == 0
        with fl.Server("m", lambda *both: both, with_meta=True):
            replies = [future.result(PATIENCE_S) for future in futures]
    assert replies == [(wrap(7), "the frame's"), (wrap(7), "its own")]


@pytest.mark.parametrize("max_queue", [None, 0])
def test_map_keeps_every_worker_busy_and_the_order(max_queue):
    all_busy = threading.Barrier(3)

    def work(n):
        all_busy.wait(PATIENCE_S)
        return n * n

    with fl.Server("m", work, workers=3, max_queue=max_queue), fl.Client("m") as client:
        assert list(client.map(range(300))) == [n * n for n in range(300)]


def test_map_is_lazy_stays_within_max_queue_and_ends_at_an_error():
    with fl.Server("m", lambda n: 6 // (50 - n), max_queue=2) as server, fl.Client("m") as client:
        results = []
        with pytest.raises(fl.RemoteError) as caught:
            results.extend(client.map(range(1 << 40), timeout=PATIENCE_S))
        assert (len(results), caught.value.type_name) == (50, "ZeroDivisionError")
        assert server.stats().refused == 0


def test_a_call_of_map_has_its_whole_timeout_behind_the_others():
    with fl.Server("m", time.sleep) as server, fl.Client("m") as client:
        assert list(client.map([0.4] * 4, timeout=1.5)) == [None] * 4
        assert server.stats().expired == 0
    with held() as (_, _, client), pytest.raises(fl.Timeout):
        next(client.map("abc", timeout=0.05))
