"""Threads that really run at once, as they do on free-threaded Python. All of it holds on any."""

import contextlib
import queue
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.peers import in_thread, is_blocked
from support.processes import eventually

import framelane as fl

THREADS = 4
PATIENCE_S = 60

USING_EVERYTHING = """
import sys
has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
before = has_gil()
import framelane as fl, numpy as np
with fl.profile.Profile(), fl.Writer("cam") as writer, fl.Reader("cam") as reader:
    writer.write(np.ones(4), meta={"exposure": 3})
    assert reader.read(20).meta == {"exposure": 3}
    with fl.Server("model", np.negative) as server, fl.Client("model") as client:
        assert client.call(np.ones(1))[0] == -1
assert has_gil() == before
"""


def together(function):
    start = threading.Barrier(THREADS)

    def run(index):
        start.wait(PATIENCE_S)
        return function(index)

    return [in_thread(run, index) for index in range(THREADS)]


def results(futures):
    return [future.result(PATIENCE_S) for future in futures]


def test_framelane_leaves_the_gil_as_it_was(monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)  # It would hide a module that asks for the GIL.
    subprocess.run([sys.executable, "-c", USING_EVERYTHING], check=True, timeout=PATIENCE_S)


def test_threads_share_a_writer_and_a_reader():
    def send(index):
        for number in range(500):
            if number % 2:
                writer.write(np.full(8 + index, index), meta=index)
                continue
            with writer.loan((8 + index,), "int64") as draft:
                draft.array[:], draft.meta = index, index

    def receive(_):
        seqs = []
        for frame in reader:
            assert frame.array.tolist() == [frame.meta] * (8 + frame.meta)
            seqs.append(frame.seq)
        return seqs

    with fl.Writer("cam") as writer, fl.Reader("cam", max_held=4 * THREADS) as reader:
        received = together(receive)
        results(together(send))
        writer.close()
        seqs = sorted(seq for part in results(received) for seq in part)
        assert seqs == list(range(1, 500 * THREADS + 1))
        assert reader.stats().held == 0


def test_threads_use_a_frame_while_one_releases_it():
    takes = [lambda: frame.array, lambda: np.from_dlpack(frame), lambda: frame.copy()]
    turn = threading.Barrier(THREADS + 1, timeout=PATIENCE_S)

    def use(index):
        for number in range(200):
            turn.wait()
            with contextlib.suppress(fl.Closed):
                for _ in range(20):
                    assert (takes[index % len(takes)]()[0], frame.meta) == (number, [number])
                frame.release()
            turn.wait()

    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        users = together(use)
        with contextlib.suppress(threading.BrokenBarrierError):  # A user says why.
            for number in range(200):
                writer.write(np.full(8, number), meta=[number])
                frame = reader.read(PATIENCE_S)
                turn.wait()
                turn.wait()
                assert reader.stats().held == 0
        results(users)


def test_threads_share_a_client():
    def call(index):
        for number in range(25 * index, 25 * index + 25):
            future = client.submit(np.full(4, number), timeout=PATIENCE_S)
            assert client.call(np.full(2, number), timeout=PATIENCE_S).tolist() == [-number] * 2
            assert future.result(PATIENCE_S).tolist() == [-number] * 4

    with fl.Server("model", np.negative, workers=2) as server, fl.Client("model") as client:
        results(together(call))
        assert server.stats().calls == 50 * THREADS


@pytest.mark.parametrize("take", [lambda frame: frame, lambda frame: frame.array])
def test_a_slot_returns_while_the_thread_that_read_it_sleeps(take):
    taken, done = queue.SimpleQueue(), threading.Event()
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        writer.write(np.ones(4))
        in_thread(lambda: (taken.put(take(reader.read(PATIENCE_S))), done.wait()))
        eventually(taken.qsize)
        try:
            taken.get()
            eventually(lambda: reader.stats().held == 0)
        finally:
            done.set()


def test_so_does_that_of_a_slice_while_the_thread_waits_for_the_next_frame():
    taken = queue.SimpleQueue()
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        writer.write(np.ones(4))
        last = in_thread(lambda: (taken.put([reader.read(PATIENCE_S).array[1:]]), reader.read()))
        kept = taken.get(timeout=PATIENCE_S)
        assert is_blocked(last)
        del kept
        eventually(lambda: reader.stats().held == 0)
        writer.write(np.ones(4))
        last.result(PATIENCE_S)


def test_a_writer_ends_on_the_thread_that_drops_it():
    made, done = queue.SimpleQueue(), threading.Event()
    in_thread(lambda: (made.put(fl.Writer("cam")), done.wait()))
    try:
        with fl.Reader("cam") as reader:
            eventually(made.qsize)
            made.get()
            with pytest.raises(fl.EndOfStream):
                reader.read(PATIENCE_S)
    finally:
        done.set()


def test_frames_that_another_thread_dropped_do_not_count_toward_max_held():
    with fl.Writer("cam") as writer, fl.Reader("cam", max_held=2) as reader:
        jobs, taken = queue.SimpleQueue(), queue.SimpleQueue()

        def read_on_request():
            while jobs.get():
                taken.put([reader.read(PATIENCE_S).array[1:] for _ in range(2)])

        helper = in_thread(read_on_request)
        for _ in range(5):
            for _ in range(3):
                writer.write(np.ones(4))
            jobs.put(True)
            eventually(taken.qsize)
            taken.get()
            reader.read(PATIENCE_S)
        jobs.put(False)
        helper.result(PATIENCE_S)
