"""A reader that breaks the protocol is dropped, and the lane goes on for the others."""

import contextlib
import os
import random

import pytest
from peers import messages
from peers.faulty import (
    JOIN,
    WELCOME,
    FaultyReader,
    leaving_nothing_behind,
)
from peers.messages import (
    ACCESS_DENIED,
    LATEST,
    AddBlock,
    DropBlocks,
    GotBlocks,
    Inquiry,
    Refusal,
    Welcome,
    encode,
    packet_of,
)
from support.arrays import assert_same, pattern
from support.processes import eventually
from support.resources import descriptors

import framelane as fl

GARBAGE = {
    "another protocol": b"GET / HTTP/1.1\r\n\r\n",
    "half a prefix": b"FRAMLANE\x01",
    "no body": packet_of(0, b""),
    "a cut body": encode(JOIN)[:-3],
    "noise": packet_of(0, random.Random(1).randbytes(500)),
    "an unknown type": packet_of(99, bytes(8)),
    "an oversized packet": encode(JOIN, padding=bytes(40_000)),
}
IMPOSSIBLE_JOINS = [
    {"depth": 0},
    {"depth": 1025},
    {"max_held": 1},
    {"max_held": (1 << 32) - 1},
    {"mode": 77},
    {"name": b""},
    {"name": b"\x1b[2J"},
    {"name": b"\xff"},
    {"share": b"\xff"},
    {"share": b"detect", "mode": LATEST},
    {"pid": (1 << 64) - 1},
]
NEVER_FROM_A_READER = [
    WELCOME,
    AddBlock(1, True, 4096),
    DropBlocks.of(1),
    Refusal(ACCESS_DENIED),
]


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("kind", GARBAGE)
def test_a_reader_that_sends_garbage_is_dropped(lane, faulty, kind, joined):
    if joined:
        faulty.join()
    faulty.send(GARBAGE[kind], [faulty.new_epoll()])
    lane.assert_drops(faulty)


@pytest.mark.parametrize("changes", IMPOSSIBLE_JOINS, ids=repr)
def test_an_impossible_request_to_join_is_refused(lane, faulty, changes):
    faulty.send(JOIN._replace(**changes), [faulty.new_epoll()])
    lane.assert_drops(faulty, "malformed")


def test_a_reader_of_a_later_release_joins_while_the_versions_overlap(lane, faulty):
    later = encode(JOIN._replace(features=0xFF), padding=b"more", versions=(messages.VERSION, 77))
    faulty.send(later, [faulty.new_epoll()])
    assert isinstance(faulty.receive()[0], Welcome)


def test_a_reader_of_the_first_release_is_refused_in_words_that_it_can_check(lane, faulty):
    faulty.send(b"FRAMLANE\x01\0\0\0\x87\xa4type\xa4Join", [faulty.new_epoll()])
    lane.assert_drops(faulty, "version 1 of the protocol")


def test_a_reader_of_another_version_is_told_both_versions(lane, faulty):
    faulty.send(encode(JOIN, versions=(77, 77)), [faulty.new_epoll()])
    lane.assert_drops(
        faulty, f"version 77 of the protocol, and this process speaks version {messages.VERSION}"
    )


@pytest.mark.parametrize("count", [0, 2, 3, 4, 200])
def test_a_join_with_missing_or_surplus_descriptors_is_refused(lane, faulty, count):
    faulty.send(JOIN, [faulty.new_epoll()] * count)
    lane.assert_drops(faulty)


@pytest.mark.parametrize("kind", ["file", "pipe", "socket"])
def test_a_join_with_the_wrong_kind_of_descriptor_is_refused(lane, faulty, kind):
    fds = {"file": faulty.new_file(64), "pipe": faulty.new_pipe()[1]}
    faulty.send(JOIN, [fds.get(kind, faulty.socket.fileno())])
    lane.assert_drops(faulty, "not an epoll")


@pytest.mark.parametrize("message", [*NEVER_FROM_A_READER, GotBlocks(1)], ids=repr)
def test_a_first_message_out_of_turn_is_refused(lane, faulty, message):
    faulty.send(message, [faulty.new_file(4096)])
    lane.assert_drops(faulty, "out of turn")


@pytest.mark.parametrize("message", [*NEVER_FROM_A_READER, JOIN, Inquiry()], ids=repr)
def test_a_later_message_out_of_turn_drops_the_reader(lane, faulty, message):
    faulty.join().send(message, [faulty.new_file(4096)])
    lane.assert_drops(faulty, "out of turn")


@pytest.mark.parametrize("total", [0, 2, 1 << 62])
def test_confirming_blocks_that_were_never_sent_drops_the_reader(lane, faulty, total):
    faulty.join().send(GotBlocks(total))
    lane.assert_drops(faulty, "never sent")


def test_descriptors_that_come_with_a_sound_message_are_not_kept(lane, faulty):
    faulty.join()
    read_end, write_end = os.pipe2(os.O_NONBLOCK)
    faulty.own(read_end)
    faulty.send(GotBlocks(1), [write_end] * 3)
    os.close(write_end)

    def every_copy_is_closed():
        with contextlib.suppress(BlockingIOError):
            return os.read(read_end, 1) == b""

    eventually(every_copy_is_closed)
    lane.carry(2)


def test_readers_that_stall_in_the_handshake_hold_up_nobody_and_are_dropped(lane):
    with leaving_nothing_behind(), contextlib.ExitStack() as stack:
        before = len(descriptors())
        stalled = [stack.enter_context(FaultyReader()) for _ in range(200)]
        with fl.Reader("cam", mode="latest", connect_timeout=10) as newcomer:
            assert newcomer.read(5).seq == lane.writer.stats().frames
        lane.carry()
        assert len(descriptors()) - before - len(stalled) < 100  # The writer's share is bounded.

        assert [peer.await_hang_up() for peer in stalled] == [None] * len(stalled)
        eventually(lambda: len(lane.log_lines) == len(stalled))
        assert all("stalled in the handshake" in line for line in lane.log_lines)


def test_a_latest_reader_that_never_listens_holds_up_nobody(lane):
    with FaultyReader() as faulty:
        faulty.join(mode=LATEST)
        for side in range(100, 400, 3):
            lane.writer.write(pattern(side, (side, side)), timeout=0)
            assert_same(lane.reader.read(5).array, pattern(side, (side, side)))
        assert lane.reader_names() == ["sound", "faulty"]
