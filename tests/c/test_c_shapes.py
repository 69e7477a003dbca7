"""Recent readers, writable frames, shares and collectors, against Python peers."""

import numpy as np
import pytest
from libframelane import COLLECT, DEADLINE_NS, LATEST, RECENT, RECONNECT, WRITABLE, CError
from support.peers import in_thread, is_blocked
from support.processes import DEADLINE_S

import framelane as fl

ROW = np.arange(100)


def take(lib, reader, *, is_done):
    """The seq and attempt of a member's next frame."""
    frame = lib.read(reader)
    taken = lib.info(frame).seq, lib.info(frame).attempt
    if is_done:
        lib.frame_done(frame)
    lib.frame_release(frame, None)
    return taken


def test_a_recent_reader_gets_the_newest_frames_in_order_and_delays_nobody(lib, address):
    with fl.Writer(address) as writer:
        reader = lib.reader(address, mode=RECENT, depth=3)
        writer.wait_for_readers(1, timeout=DEADLINE_S)
        for seq in range(1, 21):
            writer.write(ROW + seq, timeout=0)
        for seq, dropped in [(18, 17), (19, 0), (20, 0)]:
            frame = lib.read(reader)
            assert (lib.info(frame).seq, lib.info(frame).dropped) == (seq, dropped)
            assert np.array_equal(lib.view(frame), ROW + seq)
            lib.frame_release(frame, None)
        assert lib.reader_stats(reader).dropped == 17


def test_editing_a_writable_frame_leaves_other_readers_alone(lib, address):
    with fl.Writer(address) as writer, fl.Reader(address) as other:
        reader = lib.reader(address, flags=WRITABLE)
        writer.wait_for_readers(2, timeout=DEADLINE_S)
        for seq in range(1, 4):
            writer.write(ROW + seq)
            frame = lib.read(reader)
            lib.view(frame)[:] *= 2
            assert np.array_equal(lib.view(frame), 2 * (ROW + seq))
            lib.frame_release(frame, None)
            assert np.array_equal(other.read(DEADLINE_S).array, ROW + seq)


def test_a_frame_of_a_plain_reader_has_one_attempt_no_writer_and_ignores_done(lib):
    writer, reader = lib.writer(), lib.reader()
    lib.write(writer, ROW)
    frame = lib.read(reader)
    lib.frame_done(frame)
    lib.frame_done(None)
    assert (lib.info(frame).attempt, lib.info(frame).writer) == (1, None)
    lib.frame_release(frame, None)


def test_members_in_c_and_python_split_the_frames(lib):
    with fl.Writer("cam") as writer, fl.Reader("cam", share="detect") as other:
        member = lib.reader(share=b"detect")
        for _ in range(6):
            writer.write(ROW)
        seqs = [take(lib, member, is_done=True)[0] for _ in range(3)]
        for _ in range(3):
            with other.read(DEADLINE_S) as frame:
                seqs.append(frame.seq)
    assert sorted(seqs) == [1, 2, 3, 4, 5, 6]
    with pytest.raises(CError, match="END_OF_STREAM"):
        lib.read(member)


@pytest.mark.parametrize("failure", ["release", "close"])
def test_a_frame_that_is_not_done_goes_to_another_member(lib, failure):
    writer, member = lib.writer(), lib.reader(share=b"detect")
    lib.write(writer, ROW)
    frame = lib.read(member)
    with fl.Reader("cam", share="detect") as other:
        if failure == "close":
            lib.close(member)
            lib.frame_done(frame)  # Too late.
        lib.frame_release(frame, None)
        with other.read(DEADLINE_S) as again:
            assert (again.seq, again.attempt) == (1, 2)
            assert np.array_equal(again.array, ROW)
            assert lib.writer_stats(writer).undone == 1
    stats = lib.writer_stats(writer)
    assert (stats.undone, stats.retried, stats.given_up, stats.dropped) == (0, 1, 0, 0)


def test_a_thread_outlasts_the_close_to_take_over_from_another(lib):
    writer, failing = lib.writer(), lib.reader(share=b"detect")
    lib.write(writer, ROW)
    frame, heir = lib.read(failing), lib.reader(share=b"detect")
    lib.close(writer)
    taken = in_thread(lambda: take(lib, heir, is_done=True))
    assert is_blocked(taken)
    lib.close(failing)
    lib.frame_release(frame, None)
    assert taken.result(DEADLINE_S) == (1, 2)


def test_one_thread_may_read_its_members_in_turn(lib):
    writer = lib.writer()
    members = [lib.reader(share=b"detect") for _ in range(2)]
    for _ in range(2):
        lib.write(writer, ROW)
    lib.close(writer)
    assert [take(lib, members[0], is_done=True) for _ in range(2)] == [(1, 1), (2, 1)]
    for member in members:
        with pytest.raises(CError, match="END_OF_STREAM"):
            lib.read(member)


def test_only_the_last_release_gives_a_frame_back(lib):
    writer, member = lib.writer(), lib.reader(share=b"detect")
    lib.write(writer, ROW)
    frame = lib.read(member)
    lib.frame_retain(frame)
    lib.frame_release(frame, None)
    lib.frame_done(frame)
    lib.frame_done(frame)
    lib.frame_release(frame, None)
    stats = lib.writer_stats(writer)
    assert (stats.readers, stats.undone, stats.retried) == (1, 0, 0)


def test_a_frame_is_given_up_after_three_attempts(lib):
    writer, member = lib.writer(), lib.reader(share=b"detect")
    lib.write(writer, ROW)
    assert [take(lib, member, is_done=False) for _ in range(3)] == [(1, 1), (1, 2), (1, 3)]
    lib.write(writer, ROW)
    assert take(lib, member, is_done=True) == (2, 1)
    stats = lib.writer_stats(writer)
    assert (stats.undone, stats.retried, stats.given_up) == (0, 2, 1)


def test_a_collector_reads_named_writers_until_all_have_closed(lib):
    collector = lib.reader(flags=COLLECT | WRITABLE, writers=2)
    for name in ("left", "right"):
        with fl.Writer("cam", connect=True, name=name) as writer:
            writer.write(ROW, timeout=DEADLINE_S)
            frame = lib.read(collector)
            assert lib.reader_stats(collector).writers >= 1
        assert lib.info(frame).writer == name.encode()
        lib.view(frame)[:] += 1
        assert np.array_equal(lib.view(frame), ROW + 1)
        lib.frame_release(frame, None)
    with pytest.raises(CError, match="END_OF_STREAM"):
        lib.read(collector)
    stats = lib.reader_stats(collector)
    assert (stats.received, stats.writers_ended, stats.writers_failed) == (2, 2, 0)


def test_a_writer_that_connects_waits_for_its_collector(lib):
    writer = lib.writer(connect_as=b"actor")
    with pytest.raises(CError, match=r"TIMEOUT.*no collector"):
        lib.write(writer, ROW, timeout_ns=0)
    with fl.Reader("cam", collect=1) as collector:
        lib.write(writer, ROW)
        lib.close(writer)
        (frame,) = collector
        assert (frame.writer, frame.seq) == ("actor", 1)
        assert np.array_equal(frame.array, ROW)


def test_a_collector_ends_with_the_cause_of_a_writer_that_failed(lib):
    collector, writer = lib.reader(flags=COLLECT, writers=1), lib.writer(connect_as=b"actor")
    lib.writer_wait_for_readers(writer, 1, DEADLINE_NS)
    lib.fail(writer, b"unplugged")
    with pytest.raises(CError, match=r"PEER_DIED.*actor.*unplugged"):
        lib.read(collector)
    assert lib.reader_stats(collector).writers_failed == 1


@pytest.mark.parametrize(
    "options",
    [
        {"share": b""},
        {"share": b"x" * 128},
        {"share": b"detect", "mode": LATEST},
        {"share": b"detect", "flags": COLLECT},
        {"flags": COLLECT, "mode": RECENT},
        {"flags": COLLECT | RECONNECT, "writers": 2},
        {"flags": COLLECT, "writers": 2**64 - 1},
    ],
    ids=lambda options: repr(options)[:50],
)
def test_options_that_cannot_work_are_refused(lib, options):
    with pytest.raises(CError, match="INVALID"):
        lib.reader(**options)


def test_a_region_has_no_shares_and_no_collectors(lib, region):
    for options in ({"share": b"detect"}, {"flags": COLLECT}):
        with pytest.raises(CError, match="INVALID"):
            lib.reader(region, **options)
    with pytest.raises(CError, match="INVALID"):
        lib.writer(region, connect_as=b"actor")
