"""What the Python and lane methods see in one process, and what they count as lost."""

import ctypes
import operator
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from profiled import burn, chunks_of, rows, samples
from support.processes import eventually

import framelane as fl
from framelane.profile import Profile
from framelane.profile.report import summarize
from framelane.profile.store import Store

MS = 1_000_000


def count_to(number):
    for _ in range(number):
        pass


def look_at_the_disk():
    os.stat("/")


def alternate(parent):
    start = time.thread_time()
    count_to(2_000_000)
    in_3_ms = round(2_000_000 * 0.003 / (time.thread_time() - start))
    with Profile(2000) as profile:
        for _ in range(500):
            count_to(in_3_ms)
            look_at_the_disk()
    return chunks_of(profile)


def test_a_call_that_frees_the_gil_does_not_draw_the_samples(spawn):
    chunks = spawn(alternate).result()
    counts, summary = samples(chunks), summarize(chunks)
    assert counts["count_to"] > 0.9 * counts.total(), counts
    assert summary.startswith("function count_to (test_methods.py:")
    seconds = sum(chunk.end_ns - chunk.start_ns for chunk in chunks if chunk.ticks) / 1e9
    achieved = sum(chunk.ticks for chunk in chunks) / seconds
    assert f"Sampled Python {achieved:.0f} times a second, of 500 asked for." in summary


def keep_the_gil():
    sum(range(5_000_000))


def in_a_comprehension():
    return [None for _ in range(3_000_000) if None]


def nap(until):
    until.acquire()


def work_beside_a_sleeper(parent):
    kept_ns, over = 0, threading.Lock()
    with Profile(1000) as profile, over:
        threading.Thread(target=nap, args=(over,), name="sleeper").start()
        for _ in range(5):  # One may begin during the sampler's chores, and be missed.
            start = time.thread_time_ns()
            keep_the_gil()
            kept_ns += time.thread_time_ns() - start
            in_a_comprehension()
    return chunks_of(profile), kept_ns


def run_brief_threads(parent):
    with Profile(1000) as profile:
        for number in range(10):
            thread = threading.Thread(target=time.sleep, args=(0.03,), name=f"brief {number}")
            thread.start()
            thread.join()
    return chunks_of(profile)


def test_threads_that_live_briefly_keep_their_names(spawn):
    names = {name for chunk in spawn(run_brief_threads).result() for name in chunk.threads.values()}
    assert len(names - {"MainThread"}) >= 8  # A busy machine may leave one with no sample.


def running_ns(chunks, function):
    return sum(
        samples([chunk])[function] * (chunk.end_ns - chunk.start_ns) / chunk.ticks
        for chunk in chunks
        if chunk.ticks
    )


def test_every_thread_is_sampled_as_running_or_blocked(spawn):
    chunks, kept_ns = spawn(work_beside_a_sleeper).result()
    running, waiting = samples(chunks), samples(chunks, "waiting")
    assert waiting["nap"] > 10 * running["nap"]
    assert {"MainThread", "sleeper"} <= {name for c in chunks for name in c.threads.values()}
    assert running["in_a_comprehension"] > waiting["in_a_comprehension"]
    # The sampler gets in only once, as the call returns.
    assert running_ns(chunks, "keep_the_gil") > kept_ns / 2


def block_and_then_work():
    """Both under the GIL, with no bytecode between them at which the sampler could get it."""
    steps = partial(ctypes.PyDLL(None).usleep, 20_000), partial(sum, range(5_000_000))
    list(map(operator.call, steps))


def work_after_blocking(parent):
    with Profile(1000) as profile:
        start = time.thread_time_ns()
        for _ in range(5):
            time.sleep(0.01)
            block_and_then_work()
        used_ns = time.thread_time_ns() - start
    return chunks_of(profile), used_ns


def test_a_thread_that_was_blocked_and_then_kept_the_gil_counts_as_running(spawn):
    chunks, used_ns = spawn(work_after_blocking).result()
    assert running_ns(chunks, "block_and_then_work") > used_ns / 2


def test_each_step_of_a_frame_is_timed():
    with fl.Writer("cam") as writer, fl.Reader("cam", name="eye") as reader:
        clock = []

        def note():
            clock.append(time.monotonic_ns())

        with Profile() as profile:
            note()
            with writer.loan((4,), "uint8"):
                note()
            note()
            frame = reader.read()
            note()
            frame.release()
            note()
    chunks = chunks_of(profile)
    [published], [taken], [released] = (rows(chunks, f) for f in ("published", "taken", "released"))
    assert {(e.lane, e.epoch, e.seq) for e in (published, taken, released)} == {
        ("cam", frame.epoch, 1)
    }
    assert (taken.reader, taken.thread) == ("eye", threading.get_native_id())
    steps = [
        *(clock[0], published.asked_ns, published.drafted_ns, clock[1], published.published_ns),
        *(clock[2], taken.asked_ns, taken.taken_ns, clock[3], released.released_ns, clock[4]),
    ]
    assert steps == sorted(steps)


def ponder(array):
    time.sleep(0.03)
    return array


def call_a_slow_server(parent):
    def call_often(client):
        return [client.call(np.ones(1 << 20, "uint8")) for _ in range(6)]

    with fl.Server("slow", ponder), ThreadPoolExecutor(3) as pool:
        clients = [fl.Client("slow") for _ in range(3)]
        with Profile(2000) as profile:
            list(pool.map(call_often, clients))
            # The last reply leaves before its batch is noted.
            eventually(lambda: len(rows(chunks_of(profile), "batches")) == 18)
    return chunks_of(profile)


def test_a_slow_server_is_ranked_first_with_its_calls_times(spawn):
    chunks = spawn(call_a_slow_server).result()
    assert re.match(
        r"server slow queues each call \d+ ms, computes for \d+ ms and is busy \d+% of the time; "
        r"\d+% of its time is in ponder \(test_methods.py:\d+\), blocked\n",
        summarize(chunks),
    )
    batches = rows(chunks, "batches")
    for batch in batches:
        assert batch.sent_ns[0] < batch.start_ns < batch.called_ns
        assert batch.called_ns + 30 * MS <= batch.computed_ns < batch.replied_ns
    assert max(batch.start_ns - batch.sent_ns[0] for batch in batches) > 30 * MS
    assert rows(chunks, "published") == rows(chunks, "taken") == []  # Calls' lanes stay private.


def flood(parent, count):
    with fl.Writer("cam") as writer, Profile(100_000) as profile:
        sys.setswitchinterval(100)  # The sampler cannot empty its buffer without the GIL.
        list(map(writer.write, [np.zeros(1)] * count))
    return chunks_of(profile)


def test_events_that_find_the_buffer_full_are_counted(spawn):
    chunks = spawn(flood, 50_000).result()
    lost = sum(chunk.lost.get("lanes", 0) for chunk in chunks)
    assert lost > 0
    assert len(rows(chunks, "published")) + lost == 50_000
    assert f"Lost {lost:,} lane events" in summarize(chunks)


@pytest.fixture(scope="module")
def chunk():
    with Profile(1000) as profile:
        burn(0.05)
    return max(chunks_of(profile), key=lambda chunk: chunk.ticks)


def test_a_full_store_keeps_the_newest_and_counts_the_rest(chunk):
    store = Store(max_bytes=50_000)
    for pid in range(1000):
        chunk.pid = pid
        store.add(chunk)
    kept = store.chunks()
    assert 1 < len(kept) < 1000
    assert [chunk.pid for chunk in kept] == list(range(1000 - len(kept), 1000))
    in_each = sum(stack.running + stack.waiting for stack in chunk.stacks)
    assert kept[0].lost == {"python": (1000 - len(kept)) * in_each}
