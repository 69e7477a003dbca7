"""The bytes that releases exchange. If one of these has to change, so does the version."""

import struct

import pytest
from toolchain import Program, sources_in

FIFO, LATEST, RECENT = 0, 1, 2


def join(mode, share=b""):
    numbers = 0, 0x1122334455667788, 4321, 250, mode, 5, 8, 0
    return struct.pack("<4Q4I264s128s", *numbers, "détecteur".encode(), share)


JOIN = join(FIFO, b"detect")
READER_STATUS = join(RECENT) + struct.pack("<5Q3q26Q", 1, *range(12, 25), *range(100, 120))
SHARE_STATUS = struct.pack("<7Q128s", *range(31, 38), b"detect")
SENDER_STATUS = struct.pack("<3Q264sQ", 41, 42, 43, b"actor", 44)


def status(count=1, padding=b""):
    """With `count` entries of each kind, and `padding` at the end of each."""
    reader, share, sender = (one + padding for one in (READER_STATUS, SHARE_STATUS, SENDER_STATUS))
    counts = count, len(share), count, len(sender)
    fixed = struct.pack("<8QqiI1024s4IQ", *range(1, 10), -1, len(reader), b"cam", *counts, 1)
    fixed += struct.pack("<q512sq", 10, b"unplugged", 11)
    return 9, fixed, count * reader + count * share + count * sender


# The type, the struct, and what follows it.
MESSAGES = {
    "Join": (0, JOIN, b""),
    "Welcome": (1, struct.pack("<QQII16s", 0, 99, 3, 0, b"0123456789abcdef"), b""),
    "Refusal": (2, struct.pack("<I508s", 7, b"not you"), b""),
    "AddBlock": (3, struct.pack("<IIQ", 7, 1, 4096), b""),
    "DropBlocks": (4, struct.pack("<III244x", 2, 7, 9), b""),
    "GotBlocks": (5, struct.pack("<Q", 3), b""),
    "HeldBackBlocks": (6, bytes(8), b""),
    "Inquiry": (7, struct.pack("<Q", 1), b""),
    "Sample": (8, struct.pack("<dQ", 1.5, 3), b""),
    "Status": status(),
    "ServiceMessage": (10, b"", b"hello"),
    "Introduction": (11, struct.pack("<Q264s", 2, b"actor"), b""),
    "Progress": (12, bytes(8), b""),
    "OwnerState": (13, struct.pack("<Q", 1), b""),
}
LAYOUT = b"".join(
    [
        struct.pack("<HHI", 2, 1, 0),
        struct.pack("<BBHI3q5s", 1, 1, 3, 5, 3, 5, 7, b"image"),
        struct.pack("<BBHI1s", 2, 8, 0, 1, b"t"),
    ]
)


def packet(kind, fixed, rest, oldest=2, newest=2):
    header = struct.pack("<8s4I", b"FRAMLANE", newest, oldest, kind, len(fixed))
    return (header + fixed + rest).hex()


@pytest.fixture(scope="module")
def wire(tmp_path_factory):
    return Program(tmp_path_factory, [[*sources_in("protocol"), "wire.cpp"]], ["-O0"])


def test_every_type_of_message_is_pinned(wire):
    assert int(wire.check("types")) == len(MESSAGES)


@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_keeps_its_bytes(wire, name):
    pinned = packet(*MESSAGES[name])
    assert wire.check("encode", name) == pinned
    assert wire.check("decode", pinned) == pinned


def test_a_layout_keeps_its_bytes_and_its_offsets(wire):
    assert wire.check("layout") == LAYOUT.hex()
    assert wire.check("offsets", LAYOUT.hex()).split() == ["0", "256"]


def test_a_layout_whose_sizes_add_up_to_an_overflow_is_refused(wire):
    arrays = [struct.pack("<BBHIq3s", 1, 1, 1, 3, 2**56, b"%03d" % n) for n in range(256)]
    layout = struct.pack("<HHI", len(arrays), 1, 0) + b"".join(arrays)
    refusal = wire.run("offsets", layout.hex()).stdout
    assert refusal.startswith("protocol:")
    assert "more bytes than any machine has" in refusal


@pytest.mark.parametrize("name", MESSAGES)
def test_a_longer_struct_of_a_later_release_is_accepted(wire, name):
    kind, fixed, rest = MESSAGES[name]
    later = packet(kind, fixed + b"\xff" * 24, rest, newest=3)
    assert wire.check("decode", later) == packet(kind, fixed, rest)


def test_longer_entries_for_readers_shares_and_senders_are_accepted(wire):
    assert wire.check("decode", packet(*status(2, b"\xff" * 8))) == packet(*status(2))


@pytest.mark.parametrize("mode", [LATEST, RECENT])
def test_a_member_of_a_share_that_would_skip_frames_is_refused(wire, mode):
    wire.check("decode", packet(0, join(mode), b""))
    assert "out of range" in wire.run("decode", packet(0, join(mode, b"detect"), b"")).stdout


@pytest.mark.parametrize("name", [name for name in MESSAGES if MESSAGES[name][1]])
def test_a_shorter_struct_is_refused(wire, name):
    kind, fixed, rest = MESSAGES[name]
    refusal = wire.run("decode", packet(kind, fixed[:-1], rest)).stdout
    assert refusal == "protocol: the peer sent a malformed message: it is cut short"


@pytest.mark.parametrize(("oldest", "newest"), [(1, 2), (2, 3), (1, 9)])
def test_releases_whose_versions_overlap_talk(wire, oldest, newest):
    assert wire.check("decode", packet(0, JOIN, b"", oldest, newest)) == packet(0, JOIN, b"")


@pytest.mark.parametrize(
    ("theirs", "versions"),
    [
        (packet(0, JOIN, b"", 3, 3), "version 3"),
        (packet(0, JOIN, b"", 3, 5), "versions 3 to 5"),
        # Version 1 has no range, and its body follows the version at once.
        (
            (struct.pack("<8sI", b"FRAMLANE", 1) + b"\x92\xa5Hello\x81\xa3pid\x01").hex(),
            "version 1",
        ),
        (struct.pack("<8sI", b"FRAMLANE", 1).hex(), "version 1"),
    ],
    ids=["later", "later range", "first", "first, with no body"],
)
def test_a_release_with_no_version_in_common_gets_a_clear_error(wire, theirs, versions):
    assert wire.run("decode", theirs).stdout == (
        f"protocol: the peer speaks {versions} of the protocol, and this process speaks version 2. "
        "Install the same framelane on both sides."
    )
