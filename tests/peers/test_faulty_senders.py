"""A collector drops a writer that breaks the protocol, and goes on with the others."""

import pytest
from peers.faulty import BLOCK_CONTENT, BLOCK_SIZE, JOIN, WELCOME, FaultySender, Record
from peers.messages import PROTOCOL_ERROR, AddBlock, Introduction
from support.arrays import assert_same, pattern
from support.processes import eventually

import framelane as fl

FAULTS = {
    "a frame outside its block": lambda sender: sender.publish(Record(offset=BLOCK_SIZE)),
    "a garbled layout": lambda sender: sender.publish(Record(layout=b"\xff" * 20)),
    "garbage": lambda sender: sender.send(b"SSH-2.0\r\n"),
    "a second introduction": lambda sender: sender.send(Introduction()),
    "a block with no descriptor": lambda sender: sender.send(AddBlock(2, True, 4096)),
}


@pytest.fixture
def collector():
    with fl.Reader("cam", collect=2) as collector:
        yield collector


@pytest.fixture
def sound(collector):
    with fl.Writer("cam", connect=True, name="sound") as writer:
        yield writer


def carry(sound, collector):
    for index in range(5):
        sound.write(pattern(index, (8, 8)), timeout=5)
        with collector.read(5) as frame:
            assert frame.writer == "sound"
            assert_same(frame.array, pattern(index, (8, 8)))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_writer_is_dropped_and_counted_as_failed(collector, sound, fault, caplog):
    with FaultySender() as faulty:
        faulty.admit()
        faulty.publish(Record())
        kept = collector.read(5)
        FAULTS[fault](faulty)
        carry(sound, collector)
        faulty.await_hang_up()
    eventually(lambda: 'dropped writer "faulty"' in caplog.text)
    carry(sound, collector)
    assert (kept.writer, kept.array.tobytes()) == ("faulty", BLOCK_CONTENT[:16])
    sound.close()
    with pytest.raises(fl.PeerDied, match=r'1 of the 2 writers.*"faulty" broke the protocol'):
        collector.read(5)


@pytest.mark.parametrize(
    "first", [Introduction(state=3), Introduction(name=b"\x1b[2J"), JOIN, WELCOME], ids=repr
)
def test_a_writer_that_does_not_introduce_itself_is_refused(collector, sound, first):
    with FaultySender() as faulty:
        faulty.send(first)
        assert faulty.await_hang_up().kind == PROTOCOL_ERROR
    carry(sound, collector)


def test_a_writer_whose_welcome_lacks_a_descriptor_is_turned_away(collector, sound, caplog):
    with FaultySender() as faulty:
        faulty.accept()
        faulty.send(WELCOME, faulty.shared_fds[:2])
        faulty.await_hang_up()
    eventually(lambda: 'dropped writer "faulty"' in caplog.text)
    carry(sound, collector)
