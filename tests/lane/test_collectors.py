"""One reader of many writers."""

import asyncio
import collections
import resource

import numpy as np
import pytest
from support.peers import checked_seq, image, in_thread, is_blocked, write_next
from support.processes import eventually, wait_to_be_killed

import framelane as fl

SMALL = (8,)


def sender(name=None, **options):
    return fl.Writer("sink", connect=True, name=name, **options)


def send(parent, name, count, device="cpu", *, hangs=False):
    with sender(name, device=device) as writer:
        for _ in range(count):
            write_next(writer)
        if hangs:
            parent.send()
            wait_to_be_killed()


def test_it_reads_each_writer_in_order_and_ends_after_the_last(spawn, device):
    for name in "ab":
        spawn(send, name, 40, device)
    seen = collections.defaultdict(list)
    with fl.Reader("sink", collect=3) as reader:
        spawn(send, "c", 40, device)
        for frame in reader:
            assert (frame.lane, frame.dropped) == ("sink", 0)
            seen[frame.writer].append(checked_seq(frame))
        stats = reader.stats()
    assert seen == {name: list(range(1, 41)) for name in "abc"}
    assert (stats.received, stats.writers_ended, stats.writers_failed) == (120, 3, 0)


def test_writers_take_turns():
    with fl.Reader("sink", collect=True) as reader, sender("a") as a, sender("b") as b:
        for writer in (a, b):
            for _ in range(4):
                write_next(writer, SMALL)
        eventually(lambda: reader.stats().writers == 2)
        assert "".join(reader.read(20).writer for _ in range(8)) in ("abababab", "babababa")


def test_writing_waits_for_a_collector():
    with sender() as writer:
        with pytest.raises(fl.Timeout, match="no collector"):
            write_next(writer, timeout=0.01)
        waiting = in_thread(write_next, writer)
        assert is_blocked(waiting)
        with fl.Reader("sink", collect=True) as reader:
            assert checked_seq(reader.read(20)) == waiting.result(20) == 1


def collect_one(parent):
    with fl.Reader("sink", collect=True) as reader:
        frame = reader.read(20)
        parent.send(frame.seq)
        wait_to_be_killed()


def test_what_a_killed_collector_had_not_read_goes_to_the_next(spawn, device):
    first = spawn(collect_one)
    with sender(device=device) as writer:
        for _ in range(4):
            write_next(writer)
        assert first.receive() == 1
        first.kill()
        with fl.Reader("sink", collect=True) as reader:
            write_next(writer)
            assert [checked_seq(reader.read(20)) for _ in range(4)] == [2, 3, 4, 5]


@pytest.mark.parametrize("reconnect", [False, True])
def test_a_writers_death_is_counted_and_is_no_error(spawn, reconnect):
    with fl.Reader("sink", collect=True, reconnect=reconnect) as reader:
        child = spawn(send, "doomed", 2, hangs=True)
        child.receive()
        child.kill()
        assert [checked_seq(reader.read(20)) for _ in range(2)] == [1, 2]
        with pytest.raises(fl.Timeout):
            reader.read(0.05)
        eventually(lambda: reader.stats().writers_failed == 1)
        with sender("next") as writer:
            write_next(writer)
        assert reader.read(20).writer == "next"


def test_a_counting_collector_names_the_writer_that_failed(spawn):
    with fl.Reader("sink", collect=2) as reader:
        child = spawn(send, "doomed", 1, hangs=True)
        child.receive()
        child.kill()
        spawn(send, "fine", 1)
        assert {reader.read(20).writer for _ in range(2)} == {"doomed", "fine"}
        with pytest.raises(fl.PeerDied, match=r'1 of the 2 writers .* "doomed"'):
            reader.read(20)


def test_writers_that_send_nothing_are_counted_too():
    early = sender()
    with fl.Reader("sink", collect=50) as reader:
        early.close()
        for _ in range(49):
            sender().close()
        with pytest.raises(fl.EndOfStream):
            reader.read(20)


def test_frames_that_no_collector_took_are_logged(caplog):
    with sender() as writer:
        with fl.Reader("sink", collect=True):
            write_next(writer)
        eventually(lambda: not writer.stats().readers)
    eventually(lambda: "lost 1 frames" in caplog.text)


def test_a_closing_writer_hands_its_frames_to_a_collector_that_it_has_not_met(spawn):
    with sender() as writer:
        with fl.Reader("sink", collect=True):
            write_next(writer)
        eventually(lambda: not writer.stats().readers)
        paused = spawn(collect_all_of_one)
        paused.receive()
        paused.pause()
    paused.resume()
    assert paused.result() == [1]


def collect_all_of_one(parent):
    with fl.Reader("sink", collect=1) as reader:
        parent.send()
        return [checked_seq(frame) for frame in reader]


def test_a_closing_collector_counts_the_frames_that_go_with_it(caplog):
    with fl.Reader("sink", collect=True) as reader:
        send(None, "gone", 2)
        eventually(lambda: reader.stats().unread == 2)
    assert reader.stats().dropped == 2
    eventually(lambda: "2 unread frames of writers that had ended" in caplog.text)


def collect_from_many(parent):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    with fl.Reader("sink", collect=300) as reader:
        parent.receive()
        return len([frame.seq for frame in reader])


def test_writers_beyond_the_limit_wait_until_ended_ones_have_been_read(spawn):
    collector = spawn(collect_from_many)
    for _ in range(256):
        send(None, "short", 2)
    rest = in_thread(lambda: [send(None, "late", 2) for _ in range(44)])
    assert is_blocked(rest)
    collector.send()
    assert collector.result() == 600


def test_a_paused_writer_holds_up_no_other(spawn):
    with fl.Reader("sink", collect=True) as reader, sender("live") as writer:
        paused = spawn(send, "paused", 1, hangs=True)
        paused.receive()
        paused.pause()
        assert reader.read(20).writer == "paused"
        for seq in range(1, 20):
            write_next(writer)
            assert checked_seq(reader.read(20)) == seq


def test_asyncio_and_wait_wake_for_any_writer():
    async def main(reader, writers):
        for writer in writers * 3:
            frame = asyncio.ensure_future(reader.aread(20))
            await asyncio.sleep(0.005)
            await writer.awrite(image(0, SMALL))
            yield (await frame).writer

    async def gather(*arguments):
        return "".join([name async for name in main(*arguments)])

    with fl.Reader("sink", collect=True) as reader, sender("a") as a, sender("b") as b:
        assert asyncio.run(gather(reader, [a, b])) == "ababab"
        waiting = in_thread(fl.wait, [reader])
        assert is_blocked(waiting)
        b.write(np.zeros(1))
        assert waiting.result(20) == [reader]


def test_it_is_listed_with_its_writers(patient_listing):
    with fl.Reader("sink", collect=True, name="learner"), sender("actor") as writer:
        write_next(writer, SMALL)
        eventually(lambda: fl.lanes()[0].stats.senders)
        [lane] = fl.lanes()
        assert (lane.name, lane.stats.is_collector) == ("sink", True)
        assert [(s.name, s.frames, s.unread) for s in lane.stats.senders] == [("actor", 1, 1)]
        assert [reader.name for reader in lane.stats.readers] == ["learner"]


def test_ends_that_do_not_match_are_told_so():
    with fl.Reader("sink", collect=True):
        with pytest.raises(fl.ProtocolError, match="connect=True"):
            fl.Reader("sink")
        for open_end in (fl.Writer, lambda address: fl.Reader(address, collect=True)):
            with pytest.raises(fl.NameInUse):
                open_end("sink")
    with fl.Writer("sink"), pytest.raises(fl.ProtocolError, match="no collector"), sender() as one:
        write_next(one)


@pytest.mark.parametrize(
    "open_end",
    [
        lambda: fl.Reader("sink", collect=0),
        lambda: fl.Reader("sink", collect=2, reconnect=True),
        lambda: fl.Reader("sink", collect=True, mode="latest"),
        lambda: fl.Writer("sink", name="a"),
        lambda: sender(""),
    ],
)
def test_options_that_do_not_fit_are_refused(open_end):
    with pytest.raises(ValueError, match=r"collect|name"):
        open_end()
