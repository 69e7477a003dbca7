"""A client that breaks the protocol is refused or dropped, and the others go on."""

import contextlib
import os
import socket

import msgspec
import pytest
from peers import messages
from peers.faulty import CONTROL_SIZE, PAGE_SIZE, WELCOME, Peer
from peers.messages import (
    PROTOCOL_ERROR,
    AddBlock,
)
from servers import PATIENCE_S, Served, assert_doubles, firsts_of, number
from support.processes import eventually
from support.resources import descriptors

import framelane as fl
from framelane._native import Channel, Descriptor
from framelane.lane.address import parse_address
from framelane.lane.internal import PrivateReader, PrivateWriter
from framelane.serving.wire import FLAG, Accepted, Connect, ShareBlock, Stopping

SPEC = [None, "int64", [4]]
SHARE = ShareBlock(id=1, size=4096, offset=0, gpu_uuid=None)


class FaultyClient(Peer):
    """Its lanes are real. What it sends on them and on its socket is up to the test."""

    def __init__(self):
        super().__init__()
        self._address = parse_address("model")
        self.socket = self.new_socket()
        self.socket.connect(os.fspath(self._address.path))
        self.send(Connect())
        answer, self.lane_fds = self.receive()
        assert isinstance(answer, Accepted)

    def join(self):
        requests, replies = (Channel(Descriptor.duplicate(fd)) for fd in self.lane_fds)
        self.requests = self.enter_context(
            PrivateWriter(self._address, requests, self._note_change)
        )
        self.replies = self.enter_context(
            PrivateReader(self._address, replies, self._note_change, depth=128, max_held=8)
        )
        self.requests.wait_for_readers(timeout=PATIENCE_S)
        return self

    def request(self, envelope):
        self.requests.write({}, meta=envelope, timestamp_ns=2 | FLAG)

    def _note_change(self):
        self.lanes_changed = True


@pytest.fixture
def server(spawn):
    """A sound client calls it before and after the test, and is then its only client."""
    served = Served(spawn, max_batch=4)
    with fl.Client("model") as sound:
        assert_doubles(sound)
        yield served
        served.open_gate()
        assert_doubles(sound)
        eventually(lambda: served.stats().clients == 1)


def test_a_flood_of_requests_is_dropped(server):
    with fl.Client("model") as sound, FaultyClient().join() as faulty:
        with contextlib.suppress(fl.Timeout):
            for tag in range(0, 4000, 2):
                faulty.requests.write(number(1), timestamp_ns=tag, timeout=PATIENCE_S)
                if tag % 100 == 0:
                    assert_doubles(sound)
        assert "dropped this client" in faulty.await_hang_up().reason


def test_a_malformed_envelope_is_dropped(server):
    for envelope in [
        None,
        "text",
        [[SPEC], [], None],
        [[[None, "object", [4]]], [None], None],
        [[[None, "int64", [-4]]], [None], None],
        [[[None, "int64", [1 << 62, 1 << 62]]], [None], None],
        [[SPEC, SPEC], [None, None], None],
        [[SPEC], [[1, 1 << 63, [8]]], None],
    ]:
        with FaultyClient().join() as faulty:
            faulty.request(envelope)
            assert faulty.await_hang_up().kind == PROTOCOL_ERROR, envelope


def test_a_bad_reference_fails_alone(server):
    cases = [
        (SPEC, None, "lacks one"),
        (SPEC, [2, 0, [8]], "not shared"),
        (SPEC, [1, 4096 - 31, [8]], "outside"),
        (SPEC, [1, -1, [8]], "outside"),
        (SPEC, [1, 0, [-8]], "outside"),
        (SPEC, [1, 0, [1 << 62]], "outside"),
        (SPEC, [1, 0, []], "malformed"),
        ([None, "int64", [0]], [1, 0, [8]], "malformed"),
        ([None, "int64", [1 << 20]], [1, 0, [0]], "larger than its block"),
    ]
    with fl.Client("model") as sound, FaultyClient().join() as faulty:
        faulty.send(SHARE, [faulty.new_file(4096)])
        server.hold(sound)
        futures = []
        for value, (spec, reference, _) in enumerate(cases):
            faulty.request([[spec], [reference], None])
            futures.append(sound.submit(number(value)))
        server.open_gate()
        assert firsts_of(futures) == list(range(0, 2 * len(cases), 2))
        texts = [faulty.replies.read(PATIENCE_S).meta[1] for _ in cases]
        for text, (_, _, cause) in zip(texts, cases, strict=True):
            assert cause in text


def test_a_bad_block_or_message_is_dropped(server):
    for send in [
        lambda faulty: faulty.send(SHARE, [faulty.new_file(4096, sealed=False)]),
        lambda faulty: faulty.send(SHARE, [faulty.new_file(4095)]),
        lambda faulty: faulty.send(
            msgspec.structs.replace(SHARE, offset=1), [faulty.new_file(4096)]
        ),
        lambda faulty: faulty.send(
            msgspec.structs.replace(SHARE, size=-1), [faulty.new_file(4096)]
        ),
        lambda faulty: faulty.send(SHARE, faulty.new_pipe()[:1]),
        lambda faulty: faulty.send(SHARE),
        lambda faulty: faulty.send(Stopping()),
        lambda faulty: faulty.send(b"noise"),
    ]:
        with FaultyClient().join() as faulty:
            send(faulty)
            assert faulty.await_hang_up().kind == PROTOCOL_ERROR
    eventually(lambda: not any("faulty" in target for target in descriptors(server.pid)))


def test_a_flood_of_shared_blocks_is_dropped(server):
    with FaultyClient().join() as faulty:
        file = faulty.new_file(4096)
        for block_id in range(1, 258):
            faulty.send(msgspec.structs.replace(SHARE, id=block_id), [file])
        assert faulty.await_hang_up().kind == PROTOCOL_ERROR


def test_a_flood_of_blocks_on_the_lane_of_requests_is_dropped(server):
    with FaultyClient() as faulty, Peer() as lane:
        lane.socket = lane.enter_context(socket.socket(fileno=os.dup(faulty.lane_fds[0])))
        lane.socket.settimeout(PATIENCE_S)
        lane.receive()
        control = lane.new_file(CONTROL_SIZE)
        os.pwrite(control, b"FRAMLANE" + messages.VERSION.to_bytes(8, "little"), 0)
        lane.send(WELCOME, [control, lane.new_file(PAGE_SIZE), lane.own(os.eventfd(0))])
        block = lane.new_file(4096)
        with contextlib.suppress(ConnectionError):
            for block_id in range(1, 2100):
                lane.send(AddBlock(block_id, True, 4096), [block])
        assert "more blocks" in faulty.await_hang_up().reason


def test_a_client_that_never_joins_its_lanes_holds_up_nobody(server):
    with FaultyClient(), fl.Client("model") as sound:
        assert_doubles(sound)
