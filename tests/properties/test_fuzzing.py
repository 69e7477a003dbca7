"""Mutations of valid input give every parser's one error, or a result within the limits.

tests/protocol fuzzes the native parsers under sanitizers.
For a longer search, set FUZZ_SECONDS to the time for each test, and FUZZ_SEED to any number.
"""

import collections
import os
import random
import time

import numpy as np
import pytest
from peers.faulty import (
    BLOCK_CONTENT,
    BLOCK_SIZE,
    JOIN,
    FaultyReader,
    FaultyWriter,
    Record,
)
from peers.messages import (
    encode,
    layout_bytes,
)

import framelane as fl
from framelane.lane.meta import decode_meta, encode_meta
from framelane.memory.layout import MAX_ARRAYS, MAX_DIMENSIONS, decode_layout

EDGES = [0, 1, 127, 128, 192, 193, 255, 256, BLOCK_SIZE, 1 << 31, 1 << 56, 1 << 63, -1, -256]
# MessagePack's headers: containers, text, bytes, extensions, timestamps, and wide numbers.
TOKENS = [bytes([first]) for first in (0x80, 0x81, 0x90, 0x91, 0xA1, *range(0xC0, 0xE0))]
TOKENS += [b"\xd6\xff", b"\xd7\xff", b"\xc7\x0c\xff", b"\xcf" + b"\xff" * 8, b"\xd3\x80" + bytes(7)]

LAYOUTS = [
    layout_bytes([4, 6, 3]),
    layout_bytes((b"", 2, 8, [])),
    layout_bytes((b"", 5, 8, [0, 70_000])),
    layout_bytes((b"", 0, 2, [1] * 16)),
    layout_bytes((b"y", 1, 1, [16, 16]), (b"uv", 2, 4, [8, 8, 2]), is_named=True),
]
METAS = [
    encode_meta({"exposure": 0.01, "tags": ["é", None, True], "raw": b"\0\1", "n": {"m": -1}}),
    encode_meta([1 << 63, [[[]]], "x" * 40]),
]


def mutate(rng, valid):
    data = bytearray(rng.choice(valid))
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        match rng.randrange(7):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1:
                data[at : at + 1] = bytes(b ^ 1 << rng.randrange(8) for b in data[at : at + 1])
            case 2:
                data[at : at + rng.randrange(2)] = rng.choice(TOKENS)
            case 3:
                width = rng.choice([1, 4, 8])
                at -= at % width
                data[at : at + width] = (rng.choice(EDGES) % 256**width).to_bytes(width, "little")
            case 4:
                del data[at : at + rng.choice([1, 4, len(data)])]
            case 5:
                data[at:at] = data[at : at + rng.randint(1, 4)] * rng.choice([1, 20, 2000])
            case 6:
                other = rng.choice(valid)
                data[at:] = other[rng.randrange(len(other)) :]
    return bytes(data)


def fuzz(valid, accepts, rounds):
    """`accepts` says whether its input was taken. A search that sees one answer only is blind."""
    rng = random.Random(int(os.environ.get("FUZZ_SEED", "0")))
    deadline = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", "0"))
    outcomes = collections.Counter()
    while outcomes.total() < rounds or time.monotonic() < deadline:
        data = mutate(rng, valid)
        try:
            outcomes[accepts(data)] += 1
        except Exception as error:
            error.add_note(f"the input was {data!r}")
            raise
    print(f"{outcomes[True]} inputs accepted and {outcomes[False]} rejected")
    assert outcomes.keys() == {True, False}


def test_a_mutated_layout_is_within_the_limits_or_a_protocol_error():
    def accepts(encoded):
        try:
            layout = decode_layout(encoded)
        except fl.ProtocolError:
            return False
        assert len(layout.specs) <= MAX_ARRAYS
        end = 0
        for spec, offset in zip(layout.specs, layout.offsets, strict=True):
            assert len(spec.shape) <= MAX_DIMENSIONS
            assert min(spec.shape, default=0) >= 0
            assert offset >= end
            end = offset + spec.nbytes
        assert end == layout.size
        return True

    fuzz(LAYOUTS, accepts, 20_000)


def test_mutated_meta_is_data_or_a_protocol_error():
    def accepts(encoded):
        try:
            decode_meta(encoded)
        except fl.ProtocolError:
            return False
        return True

    fuzz(METAS, accepts, 20_000)


def test_a_writer_survives_every_mutated_join(caplog):
    caplog.set_level("ERROR", "framelane")

    def accepts(packet):
        with FaultyReader() as faulty:
            faulty.send(packet or b"\0", [faulty.new_epoll()])
            answer = faulty.socket.recv(1 << 16)  # None comes to a token that is there already.
        return bool(answer) and answer[16] == 1  # The type of a Welcome.

    with fl.Writer("cam"):
        fuzz([encode(JOIN)], accepts, 500)
        fl.Reader("cam").close()
    assert not caplog.records


@pytest.mark.parametrize("mode", ["fifo", "latest"])
def test_a_mutated_record_is_a_frame_within_its_block_or_an_error(mode):
    notes = LAYOUTS[-1] + METAS[0]
    records = [Record(offset=256, layout=layout, layout_id=2) for layout in LAYOUTS]
    records += [
        Record(offset=BLOCK_SIZE - 256, layout=layout_bytes([256]), meta=METAS[0], layout_id=2),
        Record(layout=LAYOUTS[-1], meta=METAS[0], notes_block=2, layout_id=2),
        Record(offset=BLOCK_SIZE - 256, layout_id=1),
    ]

    def accepts(record):
        with FaultyWriter() as faulty, fl.Reader("cam", mode=mode, wait=False) as reader:
            faulty.admit()
            faulty.add_block(2, notes)
            faulty.publish(Record())
            reader.read(5)
            faulty.publish(record)
            try:
                frame = reader.read(0)
                _ = frame.meta
            except (fl.ProtocolError, fl.Timeout):  # A block of any other id may be on its way.
                return False
            copied = frame.copy()
        for array in copied.values() if isinstance(copied, dict) else [copied]:
            content = np.asarray(array).tobytes()
            assert content in BLOCK_CONTENT or content in notes
        return True

    fuzz([record.pack(2) for record in records], accepts, 400)
