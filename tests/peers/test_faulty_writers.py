"""A writer that breaks the protocol gives its reader a ProtocolError, and does no other harm."""

import concurrent.futures
import contextlib
import os
import random

import msgspec
import pytest
from peers.faulty import (
    BLOCK_CONTENT,
    BLOCK_SIZE,
    CONTROL_SIZE,
    HEAD,
    HORIZON,
    JOIN,
    MAGIC,
    PAGE_SIZE,
    STATE,
    VERSION,
    WELCOME,
    WRITER_NAP,
    FaultyWriter,
    Record,
    leaving_nothing_behind,
    store,
)
from peers.messages import (
    PROTOCOL_ERROR,
    AddBlock,
    DropBlocks,
    GotBlocks,
    Inquiry,
    Refusal,
    encode,
    layout_bytes,
    packet_of,
)
from support.arrays import assert_same, pattern

import framelane as fl

U32, U64 = (1 << 32) - 1, (1 << 64) - 1
BAD_MESSAGES = {
    "another protocol": b"SSH-2.0\r\n",
    "noise": packet_of(1, random.Random(1).randbytes(500)),
    "another version": encode(WELCOME, versions=(77, 77)),
    "the first release": b"FRAMLANE\x01\0\0\0\x83\xa4type\xa7Refusal",
    "an oversized packet": encode(WELCOME, padding=bytes(40_000)),
    "an impossible start": WELCOME._replace(start=U64),
    "a feature that was not offered": WELCOME._replace(features=1),
    "an unknown error": Refusal(77),
    "a join": JOIN,
    "an inquiry": Inquiry(),
    "a confirmation": GotBlocks(1),
}
BAD_DESCRIPTORS = {
    "none": lambda w: [],
    "too few": lambda w: w.shared_fds[:2],
    "too many": lambda w: [*w.shared_fds, w.bell_fd],
    "swapped": lambda w: [w.page_fd, w.control_fd, w.bell_fd],
    "unsealed control": lambda w: [
        w.new_file(CONTROL_SIZE, sealed=False),
        *w.shared_fds[1:],
    ],
    "short control": lambda w: [w.new_file(CONTROL_SIZE - 1), *w.shared_fds[1:]],
    "pipe for control": lambda w: [w.new_pipe()[0], *w.shared_fds[1:]],
    "unsealed page": lambda w: [
        w.control_fd,
        w.new_file(PAGE_SIZE, sealed=False),
        w.bell_fd,
    ],
    "short page": lambda w: [w.control_fd, w.new_file(64), w.bell_fd],
    "read-only page": lambda w: [w.control_fd, reopen(w, w.page_fd, os.O_RDONLY), w.bell_fd],
}
BAD_BLOCKS = {
    "unsealed": lambda w: (AddBlock(2, True, 4096), [w.new_file(4096, sealed=False)]),
    "short": lambda w: (AddBlock(2, True, 4097), [w.new_file(4096)]),
    "a pipe": lambda w: (AddBlock(2, True, 4096), [w.new_pipe()[0]]),
    "no descriptor": lambda w: (AddBlock(2, True, 4096), []),
    "two descriptors": lambda w: (AddBlock(2, True, 4096), [w.new_file(4096)] * 2),
    "a repeated id": lambda w: (AddBlock(1, True, 4096), [w.new_file(4096)]),
    "id 0": lambda w: (AddBlock(0, True, 4096), [w.new_file(4096)]),
    "on a GPU": lambda w: (AddBlock(2, False, 4096), [w.new_file(4096)]),
    "unreadable": lambda w: (AddBlock(2, True, 4096), [reopen(w, w.new_file(4096), os.O_WRONLY)]),
}
BAD_RECORDS = {
    "one byte too far": Record(offset=BLOCK_SIZE - 256, layout=layout_bytes([257])),
    "offset past the end": Record(offset=BLOCK_SIZE + 256),
    "offset that wraps": Record(offset=U32 - 255, layout=layout_bytes([512])),
    "larger than its block": Record(layout=layout_bytes((b"", 1, 2, [BLOCK_SIZE]))),
    "size that wraps": Record(layout=layout_bytes([1 << 32, 1 << 32])),
    "strides that wrap": Record(layout=layout_bytes([0, 1 << 62, 4])),
    "negative shape": Record(layout=layout_bytes([-4, -4])),
    "17 dimensions": Record(layout=layout_bytes([1] * 17)),
    "an unknown type": Record(layout=layout_bytes((b"", 3, 8, [1]))),
    "repeated names": Record(layout=layout_bytes(*[(b"a", 1, 1, [1])] * 2, is_named=True)),
    "no layout": Record(layout=b"", layout_id=0),
    "noise for a layout": Record(layout=b"\xc1\xff\xfe"),
    "layout past its record": Record(layout_size=193),
    "meta past its record": Record(meta_size=192),
    "notes whose size wraps": Record(layout_size=U32, meta_size=2),
    "notes past their block": Record(notes_block=1, notes_offset=BLOCK_SIZE - 1),
    "notes whose offset wraps": Record(notes_block=1, notes_offset=U32),
    "meta past its block": Record(notes_block=1, meta_size=U32),
    "a known layout, too far": Record(layout_id=1, offset=BLOCK_SIZE),
}


def reopen(writer, fd, flags):
    return writer.own(os.open(f"/proc/self/fd/{fd}", flags))


@pytest.fixture
def faulty(caplog):
    """Beside it runs a sound lane, which shares the link thread and must not notice."""
    with fl.Writer("sound") as writer, fl.Reader("sound") as reader:
        writer.write(pattern(1))
        reader.read(5)
        with leaving_nothing_behind(), FaultyWriter() as faulty:
            yield faulty
        writer.write(pattern(2))
        assert_same(reader.read(5).array, pattern(2))
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture(params=["fifo", "latest"])
def reader(faulty, request):
    with fl.Reader("cam", mode=request.param, wait=False) as reader:
        faulty.admit()
        yield reader


@pytest.fixture
def newcomer(faulty):
    """A reader that has asked to join, and has had no answer yet."""
    with fl.Reader("cam", wait=False) as reader:
        faulty.accept()
        yield reader


def assert_drops_its_writer(reader, faulty, reason=None):
    for _ in range(2):
        with pytest.raises(fl.ProtocolError, match=reason):
            reader.read(5)
    assert fl.wait([reader], 5) == [reader]
    faulty.await_hang_up()


def test_the_hand_made_writer_is_believed_while_it_keeps_the_rules(faulty, reader):
    faulty.publish(Record(offset=BLOCK_SIZE - 256, layout=layout_bytes([256]), meta=b"\x07"))
    frame = reader.read(5)
    assert (frame.array.tobytes(), frame.meta) == (BLOCK_CONTENT[-256:], 7)


@pytest.mark.parametrize("kind", BAD_MESSAGES)
def test_a_bad_answer_to_a_join_is_rejected(faulty, newcomer, kind):
    faulty.send(BAD_MESSAGES[kind], faulty.shared_fds)
    assert_drops_its_writer(newcomer, faulty)


@pytest.mark.parametrize("kind", [*BAD_MESSAGES, "a second welcome"])
def test_a_bad_message_later_on_is_rejected(faulty, reader, kind):
    faulty.send(BAD_MESSAGES.get(kind, WELCOME), faulty.shared_fds)
    assert_drops_its_writer(reader, faulty)


@pytest.mark.parametrize("kind", BAD_DESCRIPTORS)
def test_a_welcome_with_wrong_descriptors_is_rejected(faulty, newcomer, kind):
    faulty.send(WELCOME, BAD_DESCRIPTORS[kind](faulty))
    assert_drops_its_writer(newcomer, faulty)


@pytest.mark.parametrize("word", [MAGIC, VERSION])
def test_a_control_block_of_another_layout_is_rejected(faulty, newcomer, word):
    store(faulty.control, word, 77)
    faulty.send(WELCOME, faulty.shared_fds)
    assert_drops_its_writer(newcomer, faulty, "another layout")


def test_a_refusal_cannot_put_control_characters_on_a_terminal(faulty, newcomer):
    faulty.send(Refusal(PROTOCOL_ERROR, b"\x1b[2J"))
    assert_drops_its_writer(newcomer, faulty, r"\\x1b\[2J")


def test_a_writer_that_stalls_in_the_handshake_times_the_reader_out(faulty):
    with pytest.raises(fl.Timeout, match="does not answer"):
        fl.Reader("cam", connect_timeout=0.1)


@pytest.mark.parametrize("kind", BAD_BLOCKS)
def test_a_block_that_is_unsafe_to_map_is_rejected(faulty, reader, kind):
    faulty.send(*BAD_BLOCKS[kind](faulty))
    faulty.publish(Record(block=2))
    assert_drops_its_writer(reader, faulty)


@pytest.mark.parametrize("kind", BAD_RECORDS)
def test_a_record_out_of_range_is_rejected_and_earlier_views_stay_true(faulty, reader, kind):
    faulty.publish(Record())
    earlier = reader.read(5).array
    faulty.publish(BAD_RECORDS[kind])
    assert_drops_its_writer(reader, faulty)
    assert earlier.tobytes() == BLOCK_CONTENT[:16]


@pytest.mark.parametrize("meta", [b"\xc1", b"\x92\x01", b"\x01\x02", b"\xa1\xff", b"\x81\x80\x01"])
def test_malformed_meta_is_an_error_for_that_frame_alone(faulty, reader, meta):
    faulty.publish(Record(meta=meta))
    frame = reader.read(5)
    with pytest.raises(fl.ProtocolError, match="malformed meta"):
        _ = frame.meta
    faulty.publish(Record(meta=b"\x01"))
    assert reader.read(5).meta == 1


@pytest.mark.parametrize("record", [Record(block=9), Record(notes_block=9)])
def test_a_frame_in_a_block_that_never_comes_is_never_shown(faulty, reader, record):
    faulty.publish(record)
    with pytest.raises(fl.Timeout):
        reader.read(0.02)
    assert fl.wait([reader], 0) == []
    faulty.socket.close()
    with pytest.raises(fl.PeerDied):
        reader.read(5)


def outlined(outline):
    encoded = outline if isinstance(outline, bytes) else msgspec.msgpack.encode(outline)
    return len(encoded).to_bytes(4, "little") + encoded


@pytest.mark.parametrize(
    "notes",
    [
        b"",
        b"\x01",
        b"\xff\xff\xff\xff\x80",
        outlined(b"\xc1"),
        outlined(["array", 0]),
        outlined({}),
        outlined({"a": ["array", 1]}),
        outlined({"a": ["array", False]}),
        outlined(["list", ["array", 0], ["array", 0]]),
        outlined(["list", ["array", 0], ["array", 1]]),
        outlined(["set", ["array", 0]]),
        outlined(["list", ["array", 0], b"bytes"]),
        outlined(["list", ["array", 0], []]),
        outlined({1.5: ["array", 0]}),
        outlined(b"\x81\x01" * 33 + msgspec.msgpack.encode(["array", 0])),
    ],
)
def test_a_malformed_value_is_an_error_for_that_frame_alone(faulty, reader, notes):
    layout = layout_bytes((b"a", 1, 1, [1]), is_named=2)
    faulty.publish(Record(layout=layout, meta=notes))
    frame = reader.read(5)
    for use in (lambda: frame.value, frame.copy, frame.keys, lambda: frame["a"]):
        with pytest.raises(fl.ProtocolError, match="malformed value"):
            use()
    faulty.publish(Record(layout=layout, meta=outlined(["tuple", ["array", 0], 5])))
    assert reader.read(5).value[1] == 5


def test_a_view_outlives_a_block_that_is_dropped_too_early(faulty, reader):
    faulty.publish(Record())
    view = reader.read(5).array
    faulty.send(DropBlocks.of(1, 1, 99))
    faulty.add_block(1, bytes(4096))
    faulty.publish(Record())
    assert reader.read(5).array.tobytes() == bytes(16)
    assert view.tobytes() == BLOCK_CONTENT[:16]


@pytest.mark.parametrize("word", [HEAD, HORIZON, STATE, WRITER_NAP])
@pytest.mark.parametrize("value", [0, 1 << 40, U64])
def test_a_scribbled_control_word_gives_a_true_frame_or_an_error(faulty, reader, word, value):
    faulty.publish(Record())
    store(faulty.control, word, value)
    assert reader.stats().received == 0
    with contextlib.suppress(fl.Timeout, fl.ProtocolError, fl.PeerDied):
        assert reader.read(0.01).array.tobytes() == BLOCK_CONTENT[:16]


@pytest.mark.parametrize(
    "status",
    [
        packet_of(9, bytes(100)),
        packet_of(9, b"\xff" * 1104),
        packet_of(10, b"", b"\x81\xa4name\xa1\xff"),
        packet_of(10, b"", b"\x81\xa1x" + b"\x91" * 100_000 + b"\x01"),
    ],
    ids=["cut short", "noise", "bad text", "deep nesting"],
)
def test_listing_lanes_passes_over_a_malformed_status(faulty, status, patient_listing):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        listing = pool.submit(fl.lanes)
        assert faulty.accept() == Inquiry()
        faulty.send(status)
        assert [(lane.name, lane.stats.frames) for lane in listing.result(20)] == [("sound", 1)]
