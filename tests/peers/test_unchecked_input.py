"""What a faulty peer hands over that looks harmless, but is not."""

import contextlib
import os

import pytest
from peers.faulty import (
    BLOCK_CONTENT,
    JOIN,
    WELCOME,
    WRITER_NAP,
    FaultyReader,
    FaultyWriter,
    Record,
    leaving_nothing_behind,
    store,
)
from peers.messages import (
    PROTOCOL_ERROR,
    layout_bytes,
)
from support.processes import eventually

import framelane as fl
from framelane.lane.meta import MAX_META_BYTES


def read_one(parent):
    with contextlib.suppress(fl.ProtocolError), fl.Reader("cam") as reader:
        parent.receive()
        reader.read(5)
    return "returned"


def full_pipe(faulty):
    _, write_end = faulty.new_pipe()
    os.set_blocking(write_end, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(write_end, bytes(4096))
    os.set_blocking(write_end, True)
    return write_end


def full_eventfd(faulty):
    fd = faulty.own(os.eventfd(0))
    os.eventfd_write(fd, (1 << 64) - 2)
    return fd


@pytest.mark.parametrize("make_bell", [full_pipe, full_eventfd])
def test_a_bell_that_would_block_does_not_hang_the_reader(spawn, make_bell):
    with FaultyWriter() as faulty:
        reader = spawn(read_one)
        faulty.accept()
        faulty.send(WELCOME, [faulty.control_fd, faulty.page_fd, make_bell(faulty)])
        with contextlib.suppress(ConnectionError):  # The reader may have left already.
            faulty.add_block(1, BLOCK_CONTENT)
            faulty.publish(Record())
            store(faulty.control, WRITER_NAP, 1)
            reader.send()
        assert reader.result() == "returned"


def test_a_misaligned_frame_is_rejected():
    with FaultyWriter() as faulty, fl.Reader("cam", wait=False) as reader:
        faulty.admit()
        faulty.publish(Record(offset=1, layout=layout_bytes((b"", 2, 8, [16]))))
        with pytest.raises(fl.ProtocolError):
            reader.read(5)


def test_meta_beyond_the_limit_is_rejected():
    layout, size = layout_bytes([16]), 2 * MAX_META_BYTES
    meta = b"\xc6" + size.to_bytes(4) + bytes(size)
    with FaultyWriter() as faulty, fl.Reader("cam", wait=False) as reader:
        faulty.admit()
        faulty.add_block(2, layout + meta)
        faulty.publish(Record(notes_block=2, layout=layout, meta=meta))
        with pytest.raises(fl.ProtocolError):
            _ = reader.read(5).meta


def test_a_frame_in_block_zero_is_rejected():
    with FaultyWriter() as faulty, fl.Reader("cam", wait=False) as reader:
        faulty.admit()
        faulty.publish(Record(block=0))
        assert fl.wait([reader], 5) == [reader]
        with pytest.raises(fl.ProtocolError):
            reader.read(0)


def test_a_kept_log_record_keeps_no_descriptor_of_a_dropped_reader(caplog):
    with fl.Writer("cam"), leaving_nothing_behind(), FaultyReader() as faulty:
        faulty.send(JOIN, [faulty.new_file(4096)])
        assert faulty.await_hang_up().kind == PROTOCOL_ERROR
    assert len(eventually(lambda: caplog.records)) == 1
