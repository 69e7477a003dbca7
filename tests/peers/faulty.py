"""Hand-made peers, which speak the protocol step by step and so can get any step wrong."""

import contextlib
import itertools
import mmap
import os
import select
import socket
import struct
from typing import NamedTuple

from peers import messages
from peers.messages import (
    AddBlock,
    Introduction,
    Join,
    Refusal,
    Welcome,
    decode,
    encode,
    layout_bytes,
)
from support.processes import eventually
from support.resources import descriptors, mapped_bytes
from support.seals import anonymous_file, forbid_shrinking

from framelane.lane.address import parse_address

_tokens = itertools.count(2)
PATIENCE_S = 10
BLOCK_SIZE = 8192
BLOCK_CONTENT = bytes(i % 251 for i in range(BLOCK_SIZE))
JOIN, WELCOME = Join(), Welcome()

# Byte offsets, as pinned in native/protocol/layout.h.
MAGIC, VERSION, STATE, WRITER_NAP, HEAD, HORIZON, RING = 0, 8, 32, 128, 256, 264, 384
READER_NAP, CURSOR, RECEIVED, MARKS = 0, 128, 136, 144
RECORD_SIZE, INLINE_NOTES, RING_SIZE = 256, 192, 2048
CONTROL_SIZE, PAGE_SIZE = 896 + RING_SIZE * RECORD_SIZE, 8704
OUTCOME_COUNT, OUTCOMES = PAGE_SIZE, PAGE_SIZE + 8  # Of a MemberPage, in shares.h.


def store(memory, offset, value):
    struct.pack_into("<Q", memory, offset, value)


@contextlib.contextmanager
def leaving_nothing_behind():
    """This process must have used a lane before, since the link thread keeps two descriptors."""
    open_before, mapped_before = len(descriptors()), mapped_bytes()
    yield
    eventually(lambda: len(descriptors()) <= open_before and mapped_bytes() <= mapped_before)


class Peer(contextlib.ExitStack):
    """Everything that it opens or is sent is closed with it."""

    socket: socket.socket

    def own(self, fd):
        self.callback(os.close, fd)
        return fd

    def new_file(self, size, *, sealed=True):
        fd = self.own(anonymous_file("framelane-faulty"))
        os.ftruncate(fd, size)
        if sealed:
            forbid_shrinking(fd)
        return fd

    def new_pipe(self):
        return [self.own(fd) for fd in os.pipe()]

    def new_socket(self):
        connection = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.settimeout(PATIENCE_S)
        return connection

    def send(self, message, fds=()):
        packet = encode(message)
        if fds:
            socket.send_fds(self.socket, [packet], fds)
        else:
            self.socket.send(packet)

    def receive(self):
        """The message is None once the other side has hung up."""
        try:
            packet, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, 8)
        except ConnectionResetError:  # Reported ahead of the messages that are still queued.
            return self.receive()
        return decode(packet) if packet else None, [self.own(fd) for fd in fds]

    def await_hang_up(self):
        """Returns the refusal that came before it, if any."""
        refusal = None
        while (message := self.receive()[0]) is not None:
            refusal = message if isinstance(message, Refusal) else refusal
        return refusal


class FaultyReader(Peer):
    def __init__(self, lane="cam"):
        super().__init__()
        self.socket = self.new_socket()
        self.socket.connect(os.fspath(parse_address(lane).path))

    def new_epoll(self):
        return self.enter_context(select.epoll()).fileno()

    def join(self, **changes):
        self.send(JOIN._replace(token=next(_tokens), **changes), [self.new_epoll()])
        welcome, fds = self.receive()
        self.control_fd, self.page_fd, self.bell_fd = fds[:3]
        assert isinstance(welcome, Welcome)
        self.page = self.enter_context(mmap.mmap(self.page_fd, 0))
        return self


class Record(NamedTuple):
    """By default, 16 bytes at the start of block 1. A size of None is the true one."""

    block: int = 1
    offset: int = 0
    layout: bytes = layout_bytes([16])
    meta: bytes = b""
    layout_id: int | None = None
    layout_size: int | None = None
    meta_size: int | None = None
    notes_block: int = 0
    notes_offset: int = 0

    def pack(self, seq):
        layout_id = seq if self.layout_id is None else self.layout_id
        words = seq, 0, 0, 0, self.offset, layout_id, self.notes_offset
        layout_size = len(self.layout) if self.layout_size is None else self.layout_size
        meta_size = len(self.meta) if self.meta_size is None else self.meta_size
        head = struct.pack("<5Q6I", *words, self.block, self.notes_block, layout_size, meta_size)
        return head + (self.layout + self.meta)[:INLINE_NOTES]


class FaultyWriter(Peer):
    def __init__(self, lane="cam"):
        super().__init__()
        self._open_socket(parse_address(lane).path)
        self.control_fd = self.new_file(CONTROL_SIZE)
        self.page_fd = self.new_file(PAGE_SIZE)
        self.bell_fd = self.own(os.eventfd(0, os.EFD_NONBLOCK))
        self.control = self.enter_context(mmap.mmap(self.control_fd, CONTROL_SIZE))
        self.control[MAGIC : MAGIC + 8] = b"FRAMLANE"
        store(self.control, VERSION, messages.VERSION)
        self.seq = 0

    def _open_socket(self, path):
        self._listener = self.new_socket()
        self._listener.bind(os.fspath(path))
        self.callback(path.unlink)
        self._listener.listen()

    @property
    def shared_fds(self):
        return [self.control_fd, self.page_fd, self.bell_fd]

    def accept(self):
        """Returns the newcomer's first message."""
        self.socket = self.enter_context(self._listener.accept()[0])
        self.socket.settimeout(PATIENCE_S)
        return self.receive()[0]

    def admit(self):
        """Does all that a sound writer does before its first frame."""
        assert isinstance(self.accept(), Join)
        self.send(WELCOME, self.shared_fds)
        self.add_block(1, BLOCK_CONTENT)

    def add_block(self, block_id, content):
        fd = self.new_file(len(content))
        os.pwrite(fd, content, 0)
        self.send(AddBlock(block_id, True, len(content)), [fd])
        self.receive()  # The confirmation.

    def publish(self, record):
        """Takes a Record or its bytes. It wakes nobody, so publish first and read after."""
        self.seq += 1
        packed = record if isinstance(record, bytes) else record.pack(self.seq)
        packed, at = packed[:RECORD_SIZE], RING + self.seq % RING_SIZE * RECORD_SIZE
        self.control[at : at + len(packed)] = packed
        store(self.control, at, self.seq)
        store(self.control, HEAD, self.seq)


class FaultySender(FaultyWriter):
    """A writer that connects to a collector."""

    def _open_socket(self, path):
        self.socket = self.new_socket()
        self.socket.connect(os.fspath(path))

    def accept(self):
        self.send(Introduction())
        return self.receive()[0]
