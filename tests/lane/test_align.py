"""fl.align matches by timestamp, stalls no writer, and never hangs."""

import asyncio
import contextlib
import sys
import threading

import numpy as np
import pytest
from support.peers import in_thread, is_blocked
from support.processes import eventually, wait_to_be_killed

import framelane as fl
from framelane.lane import align

MS = 1_000_000


def send(writer, *times_ms):
    for time_ms in times_ms:
        writer.write(np.full(4, time_ms), timestamp_ns=time_ms * MS, meta=time_ms, timeout=20)


def times(item):
    """The times in a tuple, from frames that prove to be whole."""
    if isinstance(item, fl.Frame):
        assert (item.copy() == item.meta).all()
        assert item.timestamp_ns == item.meta * MS
        return item.meta
    return type(item)(map(times, item))


def soon(function, *args):
    return in_thread(function, *args).result(30)


def play(parent, name, times_ms, device="cpu", dies=False):
    with fl.Writer(name, device=device) as writer:
        writer.wait_for_readers(timeout=20)
        send(writer, *times_ms)
        if dies:
            parent.send()
            wait_to_be_killed()


@pytest.fixture
def lane():
    """`lane(name, **options)` gives a writer and its reader."""
    with contextlib.ExitStack() as stack:
        yield lambda name, **options: (
            stack.enter_context(fl.Writer(name)),
            stack.enter_context(fl.Reader(name, **options)),
        )


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(align, "PATIENCE_S", 0.1)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(align, "PATIENCE_S", 60)


async def gather(aligned):
    return [one async for one in aligned]


@pytest.mark.parametrize("collect", [list, lambda aligned: asyncio.run(gather(aligned))])
@pytest.mark.parametrize("options", [{}, {"max_held": 2, "depth": 1}])
def test_each_leader_frame_gets_the_nearest_and_those_between(spawn, device, collect, options):
    colour, depth, imu = range(100, 3000, 100), range(3, 3100, 33), range(3100)
    for name, times_ms in {"colour": colour, "depth": depth, "imu": imu}.items():
        spawn(play, name, times_ms, device)
    readers = [fl.Reader(name, wait=False, **options) for name in ("colour", "depth", "imu")]
    aligned = fl.align(*readers[:2], tolerance=0.02, between=readers[2:])
    tuples = soon(collect, aligned)
    assert {frame.device[:3] for one in tuples for frame in (*one[:2], *one[2])} == {device[:3]}
    assert [times(one) for one in tuples] == [
        (t, min(depth, key=lambda d: abs(d - t)), list(range(0 if t == 100 else t - 99, t + 1)))
        for t in colour
    ]
    assert (aligned.skipped, aligned.overflowed) == (0, 0)


def test_no_writer_waits_while_the_loop_body_runs(lane):
    (camera, leader), (ranger, other), (imu, samples) = map(lane, "abc")
    with fl.align(leader, other, tolerance=0.001, between=[samples]) as aligned:
        send(imu, *range(1001))
        send(camera, *range(10, 1001, 10))
        send(ranger, *range(10, 1001, 10))
        camera.close()
        assert [len(one[2]) for one in soon(list, aligned)] == [11] + [10] * 99


def test_it_waits_for_a_frame_that_may_be_nearer(lane):
    (camera, leader), (ranger, other) = map(lane, "ab")
    with fl.align(leader, other, tolerance=1) as aligned:
        send(ranger, 90)
        send(camera, 100)
        asked = in_thread(next, aligned)
        assert is_blocked(asked)
        send(ranger, 101)
        assert times(asked.result(10)) == (100, 101)


def test_a_frame_with_no_match_is_counted_and_its_samples_carry_over(lane):
    (camera, leader), (ranger, other), (imu, samples) = map(lane, "abc")
    with fl.align(leader, other, tolerance=0.005, between=[samples]) as aligned:
        for writer, times_ms in (camera, (10, 20, 30, 50)), (ranger, (9, 35)), (imu, (5, 15, 25)):
            send(writer, *times_ms)
            writer.close()
        assert times(soon(list, aligned)) == [(10, 9, [5]), (30, 35, [15, 25])]
        assert aligned.skipped == 2


def test_a_frame_in_two_tuples_may_be_released_from_the_first(lane):
    (camera, leader), (ranger, other) = map(lane, "ab")
    with fl.align(leader, other, tolerance=1) as aligned:
        send(ranger, 30)
        send(camera, 10, 20)
        soon(next, aligned)[1].release()
        assert times(soon(next, aligned)) == (20, 30)


def test_a_silent_lane_is_given_up_until_it_returns(lane, impatient):
    (camera, leader), (ranger, other) = map(lane, "ab")
    with fl.align(leader, other, tolerance=0.005) as aligned:
        send(ranger, 9)
        send(camera, *range(10, 510, 10))
        assert times(soon(next, aligned)) == (10, 9)
        eventually(lambda: aligned.skipped == 49)
        send(ranger, 600, 610)
        eventually(lambda: other.stats().received == 3)  # So the one before is in the buffer.
        send(camera, 600)
        assert times(soon(next, aligned)) == (600, 600)


def test_a_busy_lane_on_another_clock_is_given_up(lane, impatient):
    (camera, leader), (ranger, other) = map(lane, "ab")
    with fl.align(leader, other, tolerance=0.005) as aligned:
        send(camera, 10**9, 10**9 + 10)
        eventually(lambda: send(ranger, 1) or aligned.skipped == 2)


def test_a_full_buffer_drops_its_oldest_and_counts_them(lane, monkeypatch):
    monkeypatch.setattr(align, "MAX_FRAMES", 10)
    (camera, leader), (imu, samples) = map(lane, "ab")
    with fl.align(leader, tolerance=0, between=[samples]) as aligned:
        send(imu, *range(1, 31))
        eventually(lambda: aligned.overflowed == 20)
        send(camera, 30)
        assert times(soon(next, aligned)) == (30, list(range(21, 31)))


def test_a_leader_that_is_far_ahead_waits_and_loses_nothing(spawn, monkeypatch):
    monkeypatch.setattr(align, "MAX_FRAMES", 10)
    spawn(play, "cam", range(100))
    with fl.Reader("cam") as leader, fl.align(leader, tolerance=0) as aligned:
        eventually(lambda: leader.stats().unread == 5 and leader.stats().received == 10)
        assert times(soon(list, aligned)) == [(t,) for t in range(100)]


def test_a_writer_with_max_bytes_does_not_wait_for_buffered_frames(lane):
    camera, leader = lane("a")
    with (
        fl.Writer("b", max_bytes=3 * np.full(4, 0).nbytes) as imu,
        fl.Reader("b") as samples,
        fl.align(leader, tolerance=0, between=[samples]) as aligned,
    ):
        send(imu, *range(20))
        send(camera, 19)
        assert times(soon(next, aligned)) == (19, list(range(20)))


def test_a_signals_handler_may_close_it_while_it_hands_out_a_tuple(lane, monkeypatch):
    camera, leader = lane("a")
    aligned, take = fl.align(leader, tolerance=0), align._Matcher._take_or_ask

    def interrupted(*arguments):
        send(camera, 1)  # The thread that reads it will want the lock.
        aligned.close()
        return take(*arguments)

    monkeypatch.setattr(align._Matcher, "_take_or_ask", interrupted)
    with pytest.raises(fl.Closed):
        soon(list, aligned)


def test_a_latest_leader_is_not_read_ahead(lane):
    (camera, leader), (ranger, other) = lane("a", mode="latest"), lane("b")
    with fl.align(leader, other, tolerance=0) as aligned:
        for time_ms in range(20):
            send(camera, time_ms)
            send(ranger, time_ms)
        assert times(soon(next, aligned)) == (19, 19)


@pytest.mark.parametrize("order", ["abc", "cba", "bac"])
def test_timestamps_may_restart_with_the_writers(order):
    readers = {name: fl.Reader(name, wait=False, reconnect=True) for name in "abc"}
    with fl.align(readers["a"], readers["b"], tolerance=0.002, between=[readers["c"]]) as aligned:
        for run in range(3):
            for name in order:
                write_run(name, *(t + run for t in (10, 20, 30 if name == "a" else 31)))
            first, second, third = (t + run for t in (10, 20, 30))
            assert [times(soon(next, aligned)) for _ in range(3)] == [
                (first, first, [third, first] if run else [first]),
                (second, second, [second]),
                (third, third + 1, []),
            ]


def write_run(name, *times_ms):
    with fl.Writer(name) as writer:
        writer.wait_for_readers(timeout=20)
        send(writer, *times_ms)
        eventually(lambda: not writer.stats().readers[0].unread)


def test_the_leaders_last_old_frames_do_not_use_up_a_new_run():
    leader, other = (fl.Reader(name, wait=False, reconnect=True) for name in "ab")
    with fl.align(leader, other, tolerance=0) as aligned:
        for name, *times_ms in ("b", 1, 2), ("b", 1, 2), ("a", 1, 2, 3), ("a", 1, 2):
            write_run(name, *times_ms)
        assert [times(soon(next, aligned)) for _ in range(4)] == [(1, 1), (2, 2)] * 2
        assert aligned.skipped == 1


def test_a_lane_that_restarts_alone_matches_again_when_it_has_caught_up():
    leader, other = (fl.Reader(name, wait=False, reconnect=True) for name in "ab")
    with fl.align(leader, other, tolerance=0) as aligned:
        for name, *times_ms in ("b", 1, 2), ("b", 1, 2, 3, 4), ("a", 1, 2, 3, 4):
            write_run(name, *times_ms)
        assert [times(soon(next, aligned)) for _ in range(4)] == [(t, t) for t in (1, 2, 3, 4)]


@pytest.mark.parametrize("victim", ["a", "b"])
def test_a_death_is_raised_after_the_tuples_before_it(spawn, victim):
    written = {"a": (10, 20) if victim == "a" else (10, 20, 30), "b": (10, 20)}
    children = {name: spawn(play, name, written[name], dies=name == victim) for name in "ab"}
    with fl.align(fl.Reader("a"), fl.Reader("b"), tolerance=0) as aligned:
        children[victim].receive()
        children[victim].kill()
        assert [times(soon(next, aligned)) for _ in range(2)] == [(10, 10), (20, 20)]
        with pytest.raises(fl.PeerDied, match=f'lane "{victim}"'):
            soon(next, aligned)


def test_a_death_is_raised_while_the_leader_is_silent(spawn, lane, impatient):
    child = spawn(play, "b", (), dies=True)
    with fl.align(lane("a")[1], fl.Reader("b"), tolerance=0) as aligned:
        child.receive()
        child.kill()
        with pytest.raises(fl.PeerDied):
            soon(next, aligned)


def test_a_cancelled_wait_loses_nothing(lane):
    camera, leader = lane("a")

    async def main(aligned):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(aligned), 0.02)
        send(camera, 10)
        return await asyncio.wait_for(anext(aligned), 20)

    assert times(asyncio.run(main(fl.align(leader, tolerance=0)))) == (10,)


def test_closing_ends_a_wait_in_another_thread(lane):
    aligned = fl.align(lane("a")[1], tolerance=0)
    asked = in_thread(next, aligned)
    assert is_blocked(asked)
    aligned.close()
    with pytest.raises(fl.Closed):
        asked.result(10)


def switch_intervals(parent):
    with fl.Writer("a"), fl.Reader("a") as one, fl.Reader("a") as two:
        usual = sys.getswitchinterval()
        with fl.align(one, tolerance=0):
            eventually(lambda: sys.getswitchinterval() < usual)
            fl.align(two, tolerance=0).close()
            assert sys.getswitchinterval() < usual
        assert sys.getswitchinterval() == usual


def test_the_gil_changes_hands_sooner_only_while_one_is_open(spawn):
    spawn(switch_intervals).result()


def test_dropping_it_gives_the_readers_back(lane):
    (camera, leader), (imu, samples) = map(lane, "ab")
    send(camera, 1)
    send(imu, 1, 2, 3)
    for _ in fl.align(leader, tolerance=0, between=[samples]):
        break
    del _
    eventually(lambda: all(t.name != "framelane-align" for t in threading.enumerate()))
    assert leader.stats().held == samples.stats().held == 0
    send(camera, 2)
    assert times(leader.read(10)) == 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: fl.align([r], tolerance=1), TypeError, "takes Readers"),
        (lambda r: fl.align(r, tolerance=1, between=r), TypeError, "list of Readers"),
        (lambda r: fl.align(r, r, tolerance=1), ValueError, "each reader once"),
        (lambda r: fl.align(r, fl.Reader("b", collect=True), tolerance=1), ValueError, "collector"),
        (lambda r: fl.align(r, tolerance=None), TypeError, "number of seconds"),
        (lambda r: fl.align(r, tolerance=float("nan")), ValueError, "0 or more"),
    ],
)
def test_wrong_arguments_are_refused(lane, call, error, message):
    with pytest.raises(error, match=message):
        call(lane("a")[1])
