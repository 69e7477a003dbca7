"""Readers that split a lane's frames: each at least once, and exactly once when nothing fails."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.peers import checked_seq, image, in_thread, is_blocked, write_next
from support.processes import eventually, wait_to_be_killed
from support.regions import BackingFile

import framelane as fl

SMALL = (8,)


def member(**options):
    return fl.Reader("cam", share="detect", **options)


def share_of(writer):
    [share] = writer.stats().shares
    return share


def work(parent, poison=None, **options):
    """Reports each frame as it takes it, and None at the end."""
    with member(**options) as reader:
        parent.send()
        for frame in reader:
            parent.send((checked_seq(frame), frame.attempt))
            if frame.seq == poison:
                os.kill(os.getpid(), signal.SIGKILL)
    parent.send()


def take_one_and_hang(parent):
    with member() as reader:
        parent.send()
        frame = reader.read(20)
        parent.send(frame.seq)
        wait_to_be_killed()


def started(child):
    child.receive()
    return child


def test_members_split_the_frames_and_others_get_them_all(spawn, device):
    with fl.Writer("cam", device=device) as writer:
        workers = [started(spawn(work)) for _ in range(3)]
        plain, other = fl.Reader("cam"), fl.Reader("cam", share="track")
        rest = [in_thread(lambda r=r: [checked_seq(f) for f in r]) for r in (plain, other)]
        for _ in range(90):
            write_next(writer)
    parts = [list(iter(worker.receive, None)) for worker in workers]
    assert sorted(frame for part in parts for frame in part) == [(n, 1) for n in range(1, 91)]
    assert all(part and part == sorted(part) for part in parts)
    assert [future.result(20) for future in rest] == [list(range(1, 91))] * 2
    eventually(lambda: [share.done for share in writer.stats().shares] == [90, 90])


def test_the_member_that_owes_least_is_dealt_the_next_frame():
    with fl.Writer("cam") as writer, member() as busy, member() as free:
        write_next(writer, SMALL)
        kept = busy.read(0)
        for seq in range(2, 30):
            write_next(writer, SMALL)
            with free.read(0) as frame:
                assert (frame.seq, frame.dropped, frame.attempt) == (seq, 0, 1)
        assert (checked_seq(kept), busy.stats().owed, free.stats().owed) == (1, 1, 0)


def test_a_killed_members_frames_go_to_another_while_the_writer_is_idle(spawn, device):
    with fl.Writer("cam", device=device) as writer:
        victim = started(spawn(take_one_and_hang))
        for _ in range(3):
            write_next(writer)
        assert victim.receive() == 1
        with member() as heir:
            victim.kill()
            frames = [heir.read(20) for _ in range(3)]
            assert [(checked_seq(f), f.attempt) for f in frames] == [(1, 2), (2, 1), (3, 1)]


@pytest.mark.parametrize("failure", ["error", "close", "forgotten", "break"])
def test_a_frame_that_is_not_done_goes_to_another_member(failure):
    with fl.Writer("cam") as writer, member() as first, member() as second:
        write_next(writer, SMALL)
        if failure == "error":
            with pytest.raises(ZeroDivisionError), first.read(0) as _kept:
                raise ZeroDivisionError
        elif failure == "close":
            _kept = first.read(0)
            first.close()
        elif failure == "break":
            for _kept in first:
                break
            first.close()
        else:
            first.read(0)
        with second.read(20) as frame:
            assert (checked_seq(frame), frame.attempt) == (1, 2)
        assert (share_of(writer).done, share_of(writer).retried) == (1, 1)


def test_frames_may_be_done_in_any_order_after_release_and_through_a_copy():
    with fl.Writer("cam") as writer, member() as reader:
        for _ in range(3):
            write_next(writer, SMALL)
        frames = [reader.read(0) for _ in range(3)]
        frames[2].done()
        frames[2].done()
        frames[0].release()
        frames[0].done()
        frames.pop(1)._moved_to(None).done()
        share = share_of(writer)
        assert (share.done, share.owed, share.retried) == (3, 0, 0)


def test_a_done_frames_view_keeps_its_content():
    with fl.Writer("cam") as writer, member() as reader:
        write_next(writer)
        with reader.read(0) as frame:
            view = frame.array
        for _ in range(50):
            write_next(writer)
            reader.read(0).done()
        assert (view == 1).all()
        assert writer.stats().slots < 8


@pytest.mark.parametrize("closes_first", [False, True])
def test_a_frame_that_kills_every_worker_is_given_up(spawn, caplog, closes_first):
    with fl.Writer("cam") as writer:
        workers = [started(spawn(work, poison=2)) for _ in range(4)]
        for worker in workers if closes_first else ():
            worker.pause()
        for _ in range(8):
            write_next(writer, SMALL)
        if closes_first:
            writer.close()
            for worker in workers:
                worker.resume()
        eventually(lambda: (share_of(writer).given_up, share_of(writer).done) == (1, 7))
    eventually(lambda: 'share "detect" gave up frame 2 after 3 attempts' in caplog.text)
    assert share_of(writer).retried == 2


def test_the_writer_waits_when_every_member_is_full_and_names_one():
    with fl.Writer("cam") as writer, member(depth=2, name="a") as a, member(depth=2, name="b"):
        for _ in range(4):
            write_next(writer, SMALL)
        with pytest.raises(fl.Timeout, match=r'reader "a" .* has 2 unread frames'):
            write_next(writer, SMALL, timeout=0)
        waiting = in_thread(write_next, writer, SMALL)
        assert is_blocked(waiting)
        a.read(0).done()
        assert waiting.result(20) == 5


def test_a_member_that_never_calls_done_is_named():
    with fl.Writer("cam") as writer, member(depth=1, max_held=2) as reader:
        kept = []
        for _ in range(3):
            write_next(writer, SMALL)
            kept.append(reader.read(0))
            kept[-1].release()
        with pytest.raises(fl.Timeout, match=r"called done\(\) on none"):
            write_next(writer, SMALL, timeout=0)
        with pytest.raises(fl.LimitExceeded, match=r"3 unfinished frames. Call frame.done"):
            reader.read(20)
        kept[0].done()
        assert write_next(writer, SMALL) == reader.read(20).seq


def test_a_member_that_fails_at_everything_costs_each_frame_one_attempt():
    def fail_at_everything(reader):
        with contextlib.suppress(fl.EndOfStream):
            while True:
                reader.read(20)

    with fl.Writer("cam") as writer:
        healthy, broken = member(depth=1), in_thread(fail_at_everything, member())
        writing = in_thread(lambda: [write_next(writer, SMALL) for _ in range(100)])
        assert is_blocked(writing)
        for _ in range(100):
            healthy.read(20).done()
        assert (share_of(writer).done, share_of(writer).given_up) == (100, 0)
    broken.result(20)


def test_the_writer_goes_on_while_a_new_member_catches_up():
    with fl.Writer("cam") as writer:
        member().close()
        eventually(lambda: share_of(writer).members == 0)
        for _ in range(300):
            write_next(writer, SMALL)
        with member() as reader:
            for _ in range(50):
                reader.read(20).done()
                reader.read(20).done()
                write_next(writer, SMALL, timeout=5)
            assert share_of(writer).waiting < 250


def test_a_paused_member_that_cannot_be_sent_more_blocks_holds_up_nobody(spawn):
    with fl.Writer("cam") as writer, member() as healthy:
        started(spawn(work)).pause()
        for _ in range(700):  # A reader that leaves with a frame in hand has its block replaced.
            with fl.Reader("cam") as passer:
                write_next(writer, timeout=5)
                _kept = passer.read(20)
            with contextlib.suppress(fl.Timeout):
                healthy.read(0).done()
        assert share_of(writer).done > 690


def test_a_share_with_no_member_keeps_the_newest_frames_and_counts_the_rest(caplog):
    with fl.Writer("cam") as writer:
        member().close()
        eventually(lambda: share_of(writer).members == 0)
        for _ in range(1100):
            write_next(writer, SMALL, timeout=0)
        assert (share_of(writer).waiting, share_of(writer).dropped) == (1024, 76)
        with member() as reader:
            for seq in range(77, 1101):
                with reader.read(20) as frame:
                    assert checked_seq(frame) == seq
    eventually(lambda: "has no member, and drops its oldest frames" in caplog.text)


def test_a_share_with_no_member_does_not_stop_a_capped_writer():
    with fl.Writer("cam", max_bytes=4 * image(0).nbytes) as writer:
        member().close()
        eventually(lambda: share_of(writer).members == 0)
        for _ in range(20):
            write_next(writer, timeout=5)
        share = share_of(writer)
        assert share.waiting + share.dropped == 20 > share.dropped


def test_frames_that_no_member_can_take_after_closing_are_counted(caplog):
    caplog.set_level(logging.WARNING)
    with fl.Writer("cam") as writer:
        reader = member()
        for _ in range(3):
            write_next(writer, SMALL)
    reader.close()
    eventually(lambda: share_of(writer).dropped == 3)
    eventually(lambda: "dropped 3 frames: the writer has closed" in caplog.text)


def test_an_idle_member_outlasts_the_close_to_take_over_from_another(spawn):
    with fl.Writer("cam") as writer:
        victim = started(spawn(take_one_and_hang))
        write_next(writer)
        victim.receive()
        heir = started(spawn(work))
    victim.kill()
    assert list(iter(heir.receive, None)) == [(1, 2)]


def test_a_program_that_has_closed_its_writer_stays_for_the_retries(spawn):
    code = """if True:
        import framelane as fl, numpy as np
        with fl.Writer("cam") as writer:
            writer.wait_for_readers(1)
            writer.write(np.ones(1, "uint8"))
            writer.wait_for_readers(2)
        print(flush=True)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as program:
        victim = started(spawn(take_one_and_hang))
        victim.receive()
        heir = started(spawn(work))
        program.stdout.readline()
        victim.kill()
        assert list(iter(heir.receive, None)) == [(1, 2)]
    assert program.returncode == 0


def test_a_member_that_gathers_a_batch_sees_the_end_and_can_still_finish_it():
    with fl.Writer("cam") as writer:
        reader, batch = member(), []
        for _ in range(3):
            write_next(writer, SMALL)
    with contextlib.suppress(fl.EndOfStream):
        while True:
            batch.append(reader.read(20))
    for frame in batch:
        frame.done()
    eventually(lambda: share_of(writer).done == 3)
    with pytest.raises(fl.EndOfStream):
        reader.read(20)


def write_and_hang(parent):
    writer = fl.Writer("cam")
    writer.wait_for_readers(timeout=20)
    parent.send(write_next(writer))
    wait_to_be_killed()


def test_members_get_their_frames_of_a_killed_writer_and_then_peer_died(spawn):
    with member(wait=False) as reader:
        writer = spawn(write_and_hang)
        writer.receive()
        writer.kill()
        frame = reader.read(20)
        with pytest.raises(fl.PeerDied):
            reader.read(20)
        assert checked_seq(frame) == 1
        frame.done()


def test_a_member_that_reconnects_may_keep_frames_undone_across_writers():
    with member(wait=False, reconnect=True) as reader:
        writers, frames = [], []
        for _ in range(3):
            with fl.Writer("cam") as writer:
                write_next(writer, SMALL)
            writers.append(writer)
            frames.append(reader.read(20))
        for frame in frames:
            frame.done()
        eventually(lambda: [share_of(writer).done for writer in writers] == [1] * 3)


def test_async_for_finishes_each_frame():
    async def main(writer):
        async def produce():
            for seq in range(1, 41):
                await writer.awrite(image(seq, SMALL))
            writer.close()

        async def consume(reader):
            return [checked_seq(frame) async for frame in reader]

        tasks = consume(member(depth=1)), consume(member(depth=1)), produce()
        return await asyncio.wait_for(asyncio.gather(*tasks), 20)

    writer = fl.Writer("cam")
    a, b, _ = asyncio.run(main(writer))
    assert sorted(a + b) == list(range(1, 41))
    assert share_of(writer).retried == 0


def test_large_meta_survives_a_retry():
    with fl.Writer("cam") as writer, member() as reader:
        writer.write(np.zeros(1), meta="a" * 5000)
        first = reader.read(0)
        for _ in range(20):
            writer.write(np.zeros(1), meta="b" * 5000)
            reader.read(0).done()
        del first
        assert reader.read(20).meta == "a" * 5000


def test_a_fork_neither_finishes_nor_gives_back_its_parents_frame():
    with fl.Writer("cam") as writer, member() as reader:
        write_next(writer, SMALL)
        frame = reader.read(0)
        if (pid := os.fork()) == 0:
            frame.done()
            os._exit(0)
        os.waitpid(pid, 0)
        assert (share_of(writer).owed, share_of(writer).done) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [{"mode": "latest"}, {"mode": "recent"}, {"collect": True}, {"share": ""}, {"share": "é" * 64}],
)
def test_options_that_do_not_fit_are_refused(options):
    with pytest.raises(ValueError, match="share"):
        fl.Reader("cam", **{"share": "detect", **options}, wait=False)


def test_vm_lanes_have_no_shares_or_collectors(tmp_path):
    address = BackingFile(tmp_path / "bar").ivshmem
    for place in (address, address.replace("ivshmem:", "fmvk:")):
        for options in ({"share": "detect"}, {"collect": True}):
            with pytest.raises(ValueError, match="no shares or collectors"):
                fl.Reader(place, wait=False, **options)
        with pytest.raises(ValueError, match="no shares or collectors"):
            fl.Writer(place, connect=True)


def test_members_cannot_be_aligned():
    with member(wait=False) as reader, pytest.raises(ValueError, match="whole lanes"):
        fl.align(reader, tolerance=0)
