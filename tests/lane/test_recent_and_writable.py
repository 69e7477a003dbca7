"""Readers that keep the newest few frames, and readers that edit theirs."""

import numpy as np
import pytest
from support.peers import checked_seq, read_to_the_end, write_next
from support.regions import BackingFile

import framelane as fl

SMALL = (8,)


@pytest.fixture(params=["socket", "ivshmem"])
def address(request, tmp_path):
    return "cam" if request.param == "socket" else BackingFile(tmp_path / "bar").ivshmem


def test_a_recent_reader_keeps_the_newest_frames_and_never_delays_the_writer(address):
    with fl.Writer(address) as writer, fl.Reader(address, mode="recent", depth=3) as reader:
        for count, expected in [(2, [(1, 0), (2, 0)]), (50, [(50, 47), (51, 0), (52, 0)])]:
            for _ in range(count):
                write_next(writer, timeout=0)
            frames = [reader.read(20) for _ in expected]
            assert [(checked_seq(frame), frame.dropped) for frame in frames] == expected
        assert (reader.stats().dropped, reader.stats().mode) == (47, "recent")
        assert writer.stats().slots < 16


def test_a_recent_reader_that_races_the_writer_gets_whole_frames_in_order(spawn, device):
    with fl.Writer("cam", device=device) as writer:
        child = spawn(read_to_the_end, mode="recent", depth=4)
        child.receive()
        for _ in range(3000):
            write_next(writer, (64, 64), timeout=0 if device == "cpu" else 20)
    seen, dropped = child.result()
    assert seen == sorted(set(seen))
    assert (seen[-4:], len(seen) + dropped) == ([2997, 2998, 2999, 3000], 3000)


def test_a_paused_recent_reader_gets_its_whole_window_after_the_writer_has_gone(spawn):
    with fl.Writer("cam") as writer:
        child = spawn(read_to_the_end, mode="recent", depth=20)
        child.receive()
        child.pause()
        for _ in range(100):
            write_next(writer, timeout=0)
    child.resume()
    assert child.result() == (list(range(81, 101)), 80)


def test_a_recent_reader_that_reconnects_reads_each_writers_last_frames():
    with fl.Reader("cam", mode="recent", depth=2, wait=False, reconnect=True) as reader:
        for _ in range(2):
            with fl.Writer("cam") as writer:
                for _ in range(3):
                    write_next(writer, SMALL)
        assert [checked_seq(reader.read(20)) for _ in range(4)] == [2, 3, 2, 3]


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"copy": False}])
def test_edits_stay_with_the_reader_that_made_them(address, options):
    with fl.Writer(address) as writer:
        editor, plain = fl.Reader(address, writable=True, **options), fl.Reader(address)
        writer.write({"a": np.ones(4)})
        writer.write(np.ones(4))
        named, single = editor.read(20), editor.read(20)
        named["a"][:] = 2
        np.from_dlpack(single)
        single.array[:] = 3
        assert (named["a"][0], single.array[0]) == (2, 3)
        assert (plain.read(20)["a"][0], plain.read(20).array[0]) == (1, 1)


def test_copies_reuse_their_buffers_but_never_one_that_is_in_view():
    with fl.Writer("cam") as writer, fl.Reader("cam", writable=True) as reader:
        write_next(writer)
        kept, addresses = reader.read(0).array, set()
        for _ in range(20):
            write_next(writer)
            addresses.add(reader.read(0).array.ctypes.data)
        assert len(addresses) == 1
        assert (kept == 1).all()


def test_a_collector_edits_in_place():
    with fl.Reader("cam", collect=True, writable=True) as reader:
        with fl.Writer("cam", connect=True) as writer, writer.loan(4, "uint8", timeout=20) as draft:
            writers_view = draft.array
            writers_view[:] = 1
        frame = reader.read(20)
        frame.array[:] = 2
        assert writers_view.tolist() == [2] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("collects", [False, True])
def test_gpu_frames_may_be_edited_in_place(torch, collects):
    with fl.Writer("cam", device="cuda", connect=collects) as writer:
        editor = fl.Reader("cam", writable=True, collect=collects)
        plain = None if collects else fl.Reader("cam")
        sums = []
        for value in range(20):
            writer.write(torch.full((1 << 20,), value, device="cuda"), timeout=20)
            with editor.read(20) as frame:
                tensor = torch.from_dlpack(frame).add_(1)
                torch.cuda._sleep(2_000_000)
                sums.append(tensor.max())
                del tensor
            assert plain is None or (plain.read(20).copy() == value).all()
        assert torch.stack(sums).tolist() == list(range(1, 21))


def test_readers_and_frames_say_where_they_are_from(address):
    with fl.Writer(address) as writer, fl.Reader(address) as reader:
        write_next(writer, SMALL)
        frame = reader.read(20)
        assert (reader.address, frame.lane, frame.writer, frame.attempt) == (
            address,
            address,
            None,
            1,
        )
        frame.done()
