"""Opening, options, statistics and endings."""

import ctypes as c
import grp
import os
import unicodedata

import numpy as np
import pytest
from c_programs import installed
from libframelane import (
    DEADLINE_NS,
    LATEST,
    NO_WAIT,
    RECONNECT,
    CError,
    Library,
    LogHandler,
    ReaderOptions,
    ReaderStats,
    WriterOptions,
    WriterStats,
    arrays_of,
)
from support.peers import have_written, in_thread, start_writer
from support.processes import DEADLINE_S, eventually

import framelane as fl

ROW = np.arange(100)


def test_a_clean_end_follows_the_queued_frames_and_stays(lib, address):
    writer, reader = lib.writer(address), lib.reader(address)
    lib.write(writer, ROW)
    lib.close(writer)
    assert np.array_equal(lib.read_copy(reader), ROW)
    for _ in range(2):
        with pytest.raises(CError, match="END_OF_STREAM"):
            lib.read(reader)


@pytest.mark.parametrize(("cause", "told"), [(b"unplugged", "unplugged"), (None, "the writer")])
def test_a_failure_reaches_c_and_python_with_its_cause(lib, address, cause, told):
    writer, reader = lib.writer(address), lib.reader(address)
    with fl.Reader(address) as python_reader:
        lib.write(writer, ROW)
        lib.fail(writer, cause)
        assert lib.read_copy(reader).size == python_reader.read(DEADLINE_S).array.size == 100
        with pytest.raises(CError, match=f"PEER_DIED: .*{told}"):
            lib.read(reader)
        with pytest.raises(fl.PeerDied, match=told):
            python_reader.read(DEADLINE_S)


def test_a_killed_writers_frames_are_read_before_its_death(lib, spawn):
    child = start_writer(spawn)
    reader = lib.reader()
    have_written(child, 2)
    child.kill()
    assert [np.unique(lib.read_copy(reader)).item() for _ in range(2)] == [1, 2]
    with pytest.raises(CError, match="PEER_DIED"):
        lib.read(reader)


def test_a_reconnecting_reader_gets_each_writers_first_frame(lib, address):
    reader = lib.reader(address, flags=NO_WAIT | RECONNECT)
    assert not lib.reader_stats(reader).is_attached
    epochs = set()
    for _ in range(3):
        writer = lib.writer(address)
        lib.writer_wait_for_readers(writer, 1, DEADLINE_NS)
        lib.write(writer, ROW)
        frame = lib.read(reader)
        assert (lib.info(frame).seq, lib.info(frame).epoch) == (1, lib.writer_stats(writer).epoch)
        epochs.add(lib.info(frame).epoch)
        lib.frame_release(frame, None)
        lib.fail(writer, None)
    assert len(epochs) == 3


def test_a_draft_outlives_its_writer(lib, address):
    writer = lib.writer(address)
    published, discarded = lib.loan(writer, ROW), lib.loan(writer, ROW)
    lib.close(writer)
    lib.draft_array(published, 0).contents.tensor.view()[...] = 1
    with pytest.raises(CError, match="CLOSED"):
        lib.publish(published)
    lib.draft_discard(discarded, None)


def test_a_name_in_nfc_meets_pythons_in_any_form(lib):
    lib.writer(unicodedata.normalize("NFC", "Tür"))
    with fl.Reader(unicodedata.normalize("NFD", "Tür"), connect_timeout=DEADLINE_S) as reader:
        assert reader.stats().attached


def test_a_socket_path_is_an_address(lib, lane_folder):
    writer, reader = lib.writer(f"{lane_folder}/a.sock"), lib.reader(f"{lane_folder}/a.sock")
    lib.write(writer, ROW)
    assert np.array_equal(lib.read_copy(reader), ROW)


@pytest.mark.parametrize("end", ["writer", "reader"])
@pytest.mark.parametrize("wrong", ["", "a/b", "a\nb", "x" * 65, "ivshmem:what", "fmvk:./vm1"])
def test_a_wrong_address_is_invalid(lib, end, wrong):
    with pytest.raises(CError, match="INVALID"):
        getattr(lib, end)(wrong)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": b"gpu"}, "INVALID: .*'gpu'"),
        ({"device": b"cuda:"}, "INVALID"),
        ({"device": b"cuda:-1"}, "INVALID"),
        ({"device": b"cuda:999"}, "DEVICE_ERROR"),
        ({"group": b"no such group"}, "INVALID: .*no such group"),
    ],
    ids=str,
)
def test_a_wrong_writer_option_is_refused_and_leaves_the_name_free(spawn, options, error):
    assert spawn(open_wrongly, options, error).result() == 1


def open_wrongly(parent, options, error):
    """In a child, so that this process never starts CUDA."""
    with Library(installed("lib/libframelane.so.0")) as lib:
        with pytest.raises(CError, match=error):
            lib.writer(**options)
        return lib.write(lib.writer(device=b"cpu"), ROW)


def test_a_group_is_given_the_socket(lib, lane_folder):
    os.chmod(lane_folder, 0o755)
    lib.writer(f"{lane_folder}/a.sock", group=grp.getgrgid(os.getegid()).gr_name.encode())
    assert os.stat(f"{lane_folder}/a.sock").st_mode & 0o066 == 0o060


@pytest.mark.parametrize(
    "options",
    [
        {"mode": 3},
        {"flags": 32},
        {"writers": 2},
        {"depth": 0},
        {"depth": 2000},
        {"max_held": 1},
        {"latency_us": -1},
        {"connect_timeout_ns": -2},
        {"name": b""},
        {"name": b"\xff"},
    ],
    ids=str,
)
def test_a_wrong_reader_option_is_invalid(lib, options):
    lib.writer()
    with pytest.raises(CError, match="INVALID"):
        lib.reader(**options)


def test_a_readers_options_reach_the_writer(lib):
    with fl.Writer("cam") as writer:
        lib.reader(name=b"display", mode=LATEST, latency_us=16_000)
        writer.wait_for_readers(timeout=DEADLINE_S)
        (seen,) = writer.stats().readers
    assert (seen.name, seen.mode, seen.latency_us) == ("display", "latest", 16_000)


def test_members_that_an_older_header_lacks_keep_their_defaults(lib):
    writer = lib.writer(size=WriterOptions.device.offset, device=b"not read")
    reader = lib.reader(size=ReaderOptions.depth.offset, depth=0, max_held=0)
    assert [lib.write(writer, ROW, 0, size=8, meta=b"not read") for _ in range(5)][-1] == 5
    with pytest.raises(CError, match="TIMEOUT"):
        lib.write(writer, ROW, 0)
    frame = lib.read(reader)
    assert lib.meta(frame) == b""
    lib.frame_release(frame, None)


def lengthened(struct, value):
    class Longer(c.Structure):
        _fields_ = ("known", struct), ("later", c.c_uint64)

    return Longer(struct(size=c.sizeof(Longer)), value)


def test_members_of_a_newer_header_are_accepted_only_as_zeros(lib):
    for opener, struct in (lib.writer, WriterOptions), (lib.reader, ReaderOptions):
        with pytest.raises(CError, match=r"INVALID: .*newer"):
            opener(options=lengthened(struct, 1))
        assert opener(options=lengthened(struct, 0))


@pytest.mark.parametrize("size", [0, 12, 1 << 40])
def test_options_without_their_size_are_invalid(lib, size):
    writer = lib.writer()
    for call in lib.writer, lib.reader, lambda **options: lib.write(writer, ROW, **options):
        with pytest.raises(CError, match=r"INVALID: .*_INIT"):
            call(size=size)


def test_statistics_count_what_happened(lib, address):
    writer, reader = lib.writer(address), lib.reader(address, depth=3)
    lib.writer_wait_for_readers(writer, 1, DEADLINE_NS)
    for _ in range(3):
        lib.write(writer, ROW)
    with pytest.raises(CError, match="TIMEOUT"):
        lib.write(writer, ROW, 1_000_000)
    frame = lib.read(reader)
    ours, theirs = lib.writer_stats(writer), lib.reader_stats(reader)
    assert (ours.frames, ours.readers) == (3, 1)
    assert ours.pool_bytes >= 3 * ROW.nbytes
    assert ours.waited_ns > 0
    assert (theirs.is_attached, theirs.received, theirs.dropped, theirs.unread) == (1, 1, 0, 2)
    assert theirs.held == (address == "cam")  # A copy holds no slot.
    lib.frame_release(frame, None)


def test_statistics_fill_only_what_both_sides_know(lib):
    writer, reader = lib.writer(), lib.reader()
    shorter = WriterStats(size=WriterStats.frames.offset, frames=77)
    lib.writer_get_stats(writer, c.byref(shorter))
    assert (shorter.epoch, shorter.frames) == (lib.writer_stats(writer).epoch, 77)
    longer = lengthened(ReaderStats, 77)
    lib.reader_get_stats(reader, c.byref(longer))
    assert (longer.known.size, longer.known.is_attached) == (c.sizeof(ReaderStats), 1)
    assert longer.later == 77
    with pytest.raises(CError, match="INVALID"):
        lib.reader_get_stats(reader, c.byref(ReaderStats(size=0)))


def test_a_needed_argument_that_is_null_is_invalid(lib):
    writer, reader, out = lib.writer(), lib.reader(), c.byref(c.c_void_p())
    arrays, readers = arrays_of(ROW)[0], (c.c_void_p * 2)(reader, None)
    for function, *arguments in [
        (lib.writer_open, None, None, out),
        (lib.writer_open, b"other", None, None),
        (lib.writer_wait_for_readers, None, 1, 0),
        (lib.writer_write, None, arrays, 1, None, 0, None),
        (lib.writer_write, writer, None, 1, None, 0, None),
        (lib.writer_loan, None, arrays, 1, 0, out),
        (lib.writer_loan, writer, None, 1, 0, out),
        (lib.writer_loan, writer, arrays, 1, 0, None),
        (lib.draft_publish, None, None, None),
        (lib.writer_get_stats, None, c.byref(WriterStats())),
        (lib.writer_get_stats, writer, None),
        (lib.reader_open, None, None, out),
        (lib.reader_open, b"cam", None, None),
        (lib.reader_read, None, 0, out),
        (lib.reader_read, reader, 0, None),
        (lib.reader_get_stats, None, c.byref(ReaderStats())),
        (lib.reader_get_stats, reader, None),
        (lib.wait, None, 1, 0, out),
        (lib.wait, readers, 1, 0, None),
        (lib.wait, readers, 2, 0, out),
    ]:
        with pytest.raises(CError, match=r"INVALID: .* must not be NULL"):
            function(*arguments)


def test_calls_without_a_status_accept_null(lib):
    for function in lib.writer_interrupt, lib.reader_interrupt, lib.frame_retain:
        function(None)
    for function in lib.writer_close, lib.reader_close:
        function(None)
    for function in lib.writer_fail, lib.draft_discard, lib.frame_release:
        function(None, None)
    assert not any([lib.draft_array(None, 0), lib.frame_array(None, 0), lib.frame_find(None, None)])
    assert not any([lib.frame_get_info(None), lib.frame_is_valid(None)])
    assert lib.reader_fd(None) == -1


def test_a_failed_call_sets_its_handle_to_null(lib):
    lib.writer()
    for function, *arguments in [
        (lib.writer_open, b"cam", None),
        (lib.writer_loan, None, None, 0, 0),
        (lib.reader_open, b"a/b", None),
        (lib.reader_read, lib.reader(), 0),
    ]:
        with pytest.raises(CError):
            function(*arguments, c.byref(handle := c.c_void_p(1)))
        assert handle.value is None


def test_each_thread_has_its_own_last_error(lib):
    with pytest.raises(CError):
        lib.writer("here/")
    with pytest.raises(CError, match="there/"):
        in_thread(lib.writer, "there/").result(DEADLINE_S)
    assert b"here/" in lib.last_error()
    assert b"there/" not in lib.last_error()


def test_a_dropped_peer_is_logged_to_the_handler_or_else_to_stderr(
    lib, region, start, monkeypatch, capfd
):
    def kill_a_reader():
        reader = start("examples/c/reader.c", region)
        lib.writer_wait_for_readers(writer, 1, DEADLINE_NS)
        reader.kill()
        eventually(lambda: lib.writer_stats(writer).readers == 0)

    monkeypatch.setenv("FRAMELANE_SILENCE_S", "0.3")
    writer, lines = lib.writer(region), []
    lib.set_log_handler(handler := LogHandler(lines.append))  # noqa: F841
    try:
        kill_a_reader()
    finally:
        lib.set_log_handler(None)
    assert b'evicted reader "reader"' in lines[0]
    assert capfd.readouterr().err == ""
    kill_a_reader()
    assert 'evicted reader "reader"' in capfd.readouterr().err


def test_closed_ends_leave_no_descriptor(lib, address):
    def use_a_lane():
        writer, reader = lib.writer(address), lib.reader(address)
        assert lib.reader_fd(reader) >= 0
        lib.write(writer, ROW)
        lib.read_copy(reader)
        with pytest.raises(CError, match="TIMEOUT"):
            lib.read(reader, 0)
        lib.close(reader, writer)

    use_a_lane()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        use_a_lane()
    assert len(os.listdir("/proc/self/fd")) <= before
