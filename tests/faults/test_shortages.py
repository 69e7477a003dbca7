"""Running out of something is an error that names it, in that process alone."""

import contextlib
import os
import resource
import shutil
from pathlib import Path

import pytest
from support.cgroups import memory_cgroup
from support.peers import checked_seq, have_written, start_writer, write_next
from support.processes import eventually
from support.programs import Program
from support.resources import allow_all_descriptors

import framelane as fl

MIB = 1 << 20


@contextlib.contextmanager
def lowered(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def descriptors_left(count):
    highest = max(map(int, os.listdir("/proc/self/fd")))
    taken = []
    with lowered(resource.RLIMIT_NOFILE, highest + 32):
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.eventfd(0))
        for _ in range(count):
            os.close(taken.pop())
        try:
            yield
        finally:
            for fd in taken:
                os.close(fd)


def address_space_left(size):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    return lowered(resource.RLIMIT_AS, pages * resource.getpagesize() + size)


def pass_a_large_frame(parent):
    with fl.Writer("cam") as writer, fl.Reader("cam") as reader:
        write_next(writer, (80 * MIB,))
        whole = reader.read(10).array.min() == 1
    parent.send((whole, shutil.disk_usage("/dev/shm").total if os.path.exists("/dev/shm") else 0))


@pytest.mark.root
@pytest.mark.parametrize(("covered", "size"), [("/dev/shm", 64 * MIB), ("/dev", 0)])
def test_the_size_of_dev_shm_does_not_matter(covered, size):
    script = f'mount -t tmpfs -o size=64m none {covered} && exec "$@"'
    wrapper = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, "sh"]
    with Program(pass_a_large_frame, wrapper=wrapper) as program:
        assert program.receive() == (True, size)


def test_a_frame_larger_than_the_memory_names_the_bytes_needed(device):
    with fl.Writer("cam", device=device) as writer, fl.Reader("cam") as reader:
        with pytest.raises(fl.LimitExceeded, match=f"{1 << 44} bytes"):
            writer.loan(1 << 44, "uint8")
        assert write_next(writer) == checked_seq(reader.read(10)) == 1


def test_max_bytes_below_two_frames_names_the_bytes_needed(device):
    with fl.Writer("cam", device=device, max_bytes=1000) as writer:
        with pytest.raises(fl.LimitExceeded, match="4000 bytes"):
            write_next(writer, (2000,))
        assert write_next(writer, (500,)) == 1


def outgrow(parent, cgroup):
    cgroup.enter()
    with fl.Writer("cam") as writer:
        for scarcity in (contextlib.nullcontext(), descriptors_left(1)):
            with scarcity, pytest.raises(fl.LimitExceeded, match=f"{256 * MIB} bytes.*cgroup"):
                writer.loan(256 * MIB, "uint8")
        drafts = []
        with pytest.raises(fl.LimitExceeded, match=f"{16 * MIB} bytes.*cgroup"):
            drafts.extend(writer.loan(16 * MIB, "uint8") for _ in range(100))
        for draft in drafts:
            draft.array[:] = 1
            draft.discard()
        with writer.loan(48 * MIB, "uint8") as draft:  # The pool gives back what is idle.
            draft.array[:] = 1
        return len(drafts)


@pytest.mark.root
def test_a_cgroup_limit_is_an_error_and_never_the_oom_killer(spawn):
    with memory_cgroup(128 * MIB) as cgroup:
        child = spawn(outgrow, cgroup)
        try:
            assert 4 <= child.result() < 8
        finally:
            child.kill()


def open_with_ever_more_descriptors(parent, role):
    for count in range(32):
        try:
            with descriptors_left(count):
                end = fl.Reader("cam", connect_timeout=10) if role == "reader" else fl.Writer("new")
        except fl.LimitExceeded as error:
            assert "RLIMIT_NOFILE" in str(error)  # noqa: PT017
        else:
            end.close()
            return count
    raise AssertionError("it never opened")


@pytest.mark.parametrize("role", ["reader", "writer"])
def test_running_out_of_descriptors_at_any_step_of_set_up_names_the_limit(spawn, role):
    with fl.Writer("cam") as writer, fl.Reader("cam") as other:
        assert spawn(open_with_ever_more_descriptors, role).result() > 2
        eventually(lambda: len(writer.stats().readers) == 1)
        assert write_next(writer) == checked_seq(other.read(10))


SHORTAGES = {
    "RLIMIT_NOFILE": lambda: descriptors_left(0),
    "RLIMIT_AS": lambda: address_space_left(16 * MIB),
}


def write_through_a_shortage(parent, limit):
    with fl.Writer("cam") as writer:
        parent.send()  # A reader that was there first would still have a descriptor to send.
        writer.wait_for_readers(timeout=20)
        write_next(writer)
        with SHORTAGES[limit](), pytest.raises(fl.LimitExceeded, match=limit):
            writer.loan(32 * MIB, "uint8")
        write_next(writer, (32 * MIB,))


@pytest.mark.parametrize("limit", SHORTAGES)
def test_a_writer_that_runs_out_names_the_limit_and_goes_on(spawn, limit):
    child = spawn(write_through_a_shortage, limit)
    child.receive()
    with fl.Reader("cam") as reader:
        assert [checked_seq(frame) for frame in reader] == [1, 2]
    child.result()


def read_through_a_shortage(parent, limit):
    with fl.Reader("cam") as reader:
        reader.stats()  # It waits until the handshake's descriptors are closed.
        with SHORTAGES[limit]():
            parent.send()
            with pytest.raises(fl.LimitExceeded, match=limit):
                reader.read(20)
        if limit == "RLIMIT_AS":  # A descriptor that the kernel had to drop is gone for good.
            assert checked_seq(reader.read(20)) == 1


@pytest.mark.parametrize("limit", SHORTAGES)
def test_a_reader_that_runs_out_names_the_limit_and_harms_nobody(spawn, limit):
    writer, needy = start_writer(spawn), spawn(read_through_a_shortage, limit)
    with fl.Reader("cam") as other:
        needy.receive()
        assert have_written(writer, shape=(32 * MIB,)) == [checked_seq(other.read(10))]
        needy.result()
        for _ in range(10):
            assert have_written(writer) == [checked_seq(other.read(10))]


def admit_through_a_shortage(parent, count):
    with fl.Writer("cam") as writer:
        with descriptors_left(count):
            parent.send()
            with pytest.raises(fl.LimitExceeded, match="RLIMIT_NOFILE"):
                writer.wait_for_readers(timeout=20)
            parent.send()
            parent.receive()
        eventually(lambda: not is_short(writer))
        parent.send()
        writer.wait_for_readers(timeout=20)
        write_next(writer)


def is_short(writer):
    with pytest.raises((fl.LimitExceeded, fl.Timeout)) as raised:
        writer.wait_for_readers(2, timeout=0)
    return raised.type is fl.LimitExceeded


@pytest.mark.parametrize(("count", "stays"), [(0, True), (1, True), (3, True), (2, False)])
def test_a_writer_with_no_descriptor_for_a_newcomer_says_so_and_recovers(spawn, count, stays):
    child = spawn(admit_through_a_shortage, count)
    child.receive()
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(fl.Reader("cam", wait=False))
        child.receive()
        if not stays:
            reader.close()
        child.send()
        child.receive()
        if not stays:
            reader = stack.enter_context(fl.Reader("cam"))
        assert checked_seq(reader.read(10)) == 1


def stay_short(parent, count):
    with fl.Writer("cam"), descriptors_left(count):
        parent.send()
        parent.receive()


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_a_writer_that_is_out_of_descriptors_is_not_called_absent(spawn, count):
    spawn(stay_short, count).receive()
    with pytest.raises(fl.Timeout, match="out of descriptors"):
        fl.Reader("cam", connect_timeout=0.05)


def fill_a_lane_with_readers(parent):
    allow_all_descriptors()
    readers = [fl.Reader("cam") for _ in range(256)]
    with pytest.raises(fl.LimitExceeded, match="at most 256 readers"):
        fl.Reader("cam")
    assert len(eventually(lambda: fl.lanes()[0].stats).readers) == 256
    readers.pop().close()
    eventually(lambda: len(eventually(lambda: fl.lanes()[0].stats).readers) == 255)
    readers.append(fl.Reader("cam"))
    parent.send()
    return [checked_seq(reader.read(20)) for reader in readers]


def test_a_lane_serves_256_readers_and_refuses_the_next(spawn):
    writer, crowd = start_writer(spawn), spawn(fill_a_lane_with_readers)
    crowd.receive()
    have_written(writer)
    assert crowd.result() == [1] * 256
