"""Wrong addresses, other protocols' regions, and headers that lie."""

import contextlib
import os
import random
import struct
from pathlib import Path

import pytest
from support.peers import checked_seq, write_next
from support.processes import eventually
from support.programs import Program
from support.regions import FIRST_SEAT, MIB, BackingFile, fmvk_header

import framelane as fl
from framelane.lane import fmvk

both_ends = pytest.mark.parametrize("end", [fl.Writer, fl.Reader])
both_schemes = pytest.mark.parametrize("scheme", ["ivshmem", "fmvk"])
FIRST_RECORD = MIB + 256 + 384 + 256
EDGES = [0, 1, 3, 4, 255, 511, 512, 2047, 2048, 1 << 20, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]


def add_device(name, device="0x1110"):
    folder = Path("/sys/bus/pci/devices", name)
    folder.mkdir(parents=True)
    (folder / "vendor").write_text("0x1af4\n")
    (folder / "device").write_text(f"{device}\n")
    BackingFile(folder / "resource2")


@pytest.mark.root
def test_a_guest_finds_its_device_or_learns_why_not():
    script = 'mount -t tmpfs none /sys/bus && exec "$@"'
    wrapper = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, "sh"]
    with Program(look_for_devices, wrapper=wrapper) as program:
        assert program.outcome()[0] == 0


def look_for_devices(parent):
    add_device("0000:00:02.0", device="0x1000")
    with pytest.raises(fl.DeviceError, match="no ivshmem device"):
        fl.Reader("ivshmem:auto")
    add_device("0000:00:03.0")
    with fl.Writer("ivshmem:auto") as writer, fl.Reader("ivshmem:0000:00:03.0") as reader:
        write_next(writer)
        assert checked_seq(reader.read(10)) == 1
    with pytest.raises(fl.DeviceError, match=r'not ivshmem. Choose from "fmvk:0000:00:03.0"'):
        fl.Writer("fmvk:0000:00:02.0")
    add_device("0000:00:04.0")
    with pytest.raises(fl.DeviceError, match="several"):
        fl.Writer("ivshmem:auto")


def test_wrong_arguments_are_named(region, patience):
    for text in ("ivshmem:", "ivshmem:vm1", "fmvk:00:03", "fmvk:/a\0"):
        with pytest.raises(ValueError, match="PCI address"):
            fl.Writer(text)
    with pytest.raises(ValueError, match="host memory"):
        fl.Writer(region.ivshmem, device="cuda")
    with pytest.raises(ValueError, match="group of its file"):
        fl.Writer(region.ivshmem, group=0)
    patience("soon")
    with pytest.raises(ValueError, match="FRAMELANE_SILENCE_S"):
        fl.Reader(region.ivshmem)


@both_schemes
def test_a_missing_or_small_file_is_named(tmp_path, scheme):
    lane = f"{scheme}:{tmp_path}/bar"
    with pytest.raises(fl.DeviceError, match="there is no"):
        fl.Writer(lane)
    with pytest.raises(fl.Timeout, match="there is no"):
        fl.Reader(lane, connect_timeout=0)
    BackingFile(tmp_path / "bar", MIB)
    for end in (fl.Writer, fl.Reader):
        with pytest.raises(fl.LimitExceeded, match="larger size"):
            end(lane)


def open_without_permission(parent, lane):
    if os.geteuid() == 0:
        os.seteuid(65534)
    for end in (fl.Writer, fl.Reader):
        with pytest.raises(fl.AccessDenied, match="owner or mode"):
            end(lane)


def test_a_forbidden_file_is_named(region, spawn):
    region.path.chmod(0)
    spawn(open_without_permission, region.ivshmem).result()


def test_a_frame_that_is_too_large_names_a_size_that_is_enough(region):
    with fl.Writer(region.ivshmem) as writer:
        with pytest.raises(fl.LimitExceeded, match="32 MiB or more"):
            writer.loan((1080, 1920, 4), "uint8")
        assert write_next(writer) == 1


@both_ends
@both_schemes
@pytest.mark.parametrize(
    ("offset", "content", "named"),
    [(0, b"LGMP", "Looking Glass"), (8064, b"LGMP", "Looking Glass"), (MIB, b"what", "magic")],
)
def test_a_region_of_another_protocol_is_left_alone(region, end, scheme, offset, content, named):
    region.put(offset, content)
    before = region.get(0, 3 * MIB)
    with pytest.raises((fl.NameInUse, fl.ProtocolError), match=named):
        end(f"{scheme}:{region.path}")
    assert region.get(0, 3 * MIB) == before


@both_ends
def test_the_two_formats_refuse_each_other(region, end):
    refusal = fl.NameInUse if end is fl.Writer else fl.ProtocolError
    fl.Writer(region.ivshmem).close()
    with pytest.raises(refusal, match=r'by framelane. Open it with "ivshmem:"'):
        end(region.fmvk)
    region.put(MIB, fmvk_header(4, 4, seq=1))
    with pytest.raises(refusal, match=r'by FMVK. Open it with "fmvk:"'):
        end(region.ivshmem)


@both_ends
@pytest.mark.parametrize("version", [1, 99])
def test_another_version_is_refused(region, end, version):
    region.put(MIB, struct.pack("<8sQ", b"FRLANBAR", version))
    with pytest.raises(fl.ProtocolError, match=f"version {version} "):
        end(region.ivshmem)


@pytest.mark.parametrize(
    ("header", "named"),
    [
        (fmvk_header(4, 4, seq=1, version=2), "version 2"),
        (fmvk_header(4, 4, seq=1, pixel_format=1), "pixel format 1"),
        (fmvk_header(4, 4, seq=1, stride=15), "stride of 15"),
        (fmvk_header(0, 4, seq=1), "0x4 pixels"),
        (fmvk_header(1 << 14, 1 << 16, seq=1), "larger size"),
    ],
)
def test_a_bad_fmvk_header_is_named(region, header, named):
    region.put(MIB, header)
    with fl.Reader(region.fmvk) as reader, pytest.raises(fl.ProtocolError, match=named):
        reader.read(10)


def mutated(raw, rng):
    words = list(struct.unpack(f"<{len(raw) // 4}I", raw))
    for _ in range(rng.randint(1, 3)):
        words[rng.randrange(len(words))] = rng.choice([*EDGES, rng.getrandbits(32)])
    return struct.pack(f"<{len(words)}I", *words)


def test_fuzzed_fmvk_headers_never_reach_outside_the_region():
    rng, size, accepted = random.Random(1), 2 * MIB, 0
    for _ in range(20_000):
        with contextlib.suppress(fl.ProtocolError):
            header = fmvk.parse_header(mutated(fmvk_header(16, 16, seq=1), rng), size)
            last_row = MIB + 40 + (header.height - 1) * header.stride
            assert MIB + 40 <= last_row < last_row + 4 * header.width <= size
            accepted += 1
    assert 1000 < accepted < 19_000


def test_fuzzed_records_give_a_frame_or_a_protocol_error(region):
    rng, outcomes = random.Random(3), set()
    for _ in range(4):
        with fl.Writer(region.ivshmem) as writer:
            readers = [fl.Reader(region.ivshmem, wait=False) for _ in range(30)]
            writer.wait_for_readers(30, timeout=20)
            eventually(lambda readers=readers: all(r.stats().attached for r in readers))
            write_next(writer)
            record = region.get(FIRST_RECORD + 32, 64)
            for reader in readers:
                region.put(FIRST_RECORD + 32, mutated(record, rng))
                try:
                    outcomes.add(reader.read(10).seq)
                except fl.ProtocolError:
                    outcomes.add("refused")
                reader.close()
    assert outcomes == {1, "refused"}


def test_a_reader_with_an_impossible_cursor_is_evicted_alone(region, caplog):
    with fl.Writer(region.ivshmem) as writer, fl.Reader(region.ivshmem) as faulty:
        with fl.Reader(region.ivshmem) as sound:
            region.put(FIRST_SEAT + 128, struct.pack("<Q", 1 << 40))
            for seq in range(1, 11):
                write_next(writer)
                assert checked_seq(sound.read(10)) == seq
        eventually(lambda: "impossible cursor" in caplog.text)
        with pytest.raises(fl.PeerDied, match="evicted"):
            faulty.read(10)
